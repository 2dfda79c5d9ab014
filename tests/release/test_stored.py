"""All that release 0.1.0 stored still opens and resumes. Mend the code, never the fixtures."""

import shutil

import pytest

from tests.release import surface
from tests.release.surface import FIXTURES

ROUNDING = 1e-3  # between CPUs, which Muon magnifies


def test_the_fixtures_are_unchanged():
    assert surface.checksums(FIXTURES) == FIXTURES.with_name("fixtures.sha256").read_text()


def test_a_finished_run_is_left_as_it_is_and_can_be_reported_and_exported(cli, copy):
    before = surface.checksums(copy / "finished")
    result = cli(*surface.FINISHED, "--out", "finished", "--json").json
    assert (result["status"], result["steps"]) == ("finished", 8)
    assert surface.checksums(copy / "finished") == before

    assert cli("report", "finished", "--json").json["steps"] == 8
    assert cli("export", "finished", "--out", "exported", "--json").json["step"] == 8
    weights = [copy / name / "model.safetensors" for name in ("exported", "drafters/dflash")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize("name", ["stopped", "finished"])
@pytest.mark.parametrize("given_by", ["flags", "its config.toml"])
def test_a_run_resumes_with_the_losses_of_the_release(cli, copy, expected, name, given_by):
    words = surface.STOPPED
    if name == "finished":  # cut back to its first checkpoint, which holds AdamW's moments
        words = surface.FINISHED
        shutil.rmtree(copy / "finished/checkpoints/step-00000008")
        (copy / "finished/summary.json").unlink()
    if given_by != "flags":
        words = ["train", f"{name}/config.toml"]
    done = cli(*words, "--out", name, "--json")
    assert done.json["status"] == "finished"
    assert "resuming after step 4 of 8" in done.err
    assert surface.losses(name) == pytest.approx(expected["losses"][name], rel=ROUNDING)


def test_half_written_answers_are_finished_and_none_is_written_twice(cli, copy, expected):
    begun = (copy / "half/answers.jsonl").read_bytes()
    result = cli(*surface.ANSWERS, "--out", "half/answers.jsonl", "--json").json
    assert begun and (copy / "half/answers.jsonl").read_bytes().startswith(begun)
    assert surface.conversations("half/answers.jsonl") == expected["answers"]
    assert result["tokens"] == expected["tokens_left_to_write"]


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_drafter_decodes_as_it_did_and_starts_a_new_run(cli, copy, expected, kind):
    measured = cli("eval", f"drafters/{kind}", *surface.EVAL, "--json").json
    assert measured["identical"]
    assert measured["acceptance_length"] == pytest.approx(expected["acceptance_length"][kind])

    words = surface.FINISHED if kind == "dflash" else surface.STOPPED
    warm = ["--set", f"drafter.init=drafters/{kind}", "--set", "train.steps=1"]
    if kind == "dflash2":  # The losses can be compared only on the same answers and softmax.
        warm += ["--set", "data.regenerate=false", "--set", "train.vocabulary=seen"]
    assert cli(*words, *warm, "--out", "warm").status == 0
    from_scratch = expected["losses"]["finished" if kind == "dflash" else "stopped"]
    assert surface.losses("warm")[0] < from_scratch[0]


def test_the_data_gives_the_counts_that_it_gave(cli, copy, expected):
    counts = cli(*surface.TOKENS, "--json").json
    assert {key: counts[key] for key in expected["data"]} == expected["data"]


def test_a_signed_bundle_is_pulled_listed_and_verified_and_is_a_clean_miss(cli, copy):
    (bundle,) = (copy / "store").glob("*.bundle")
    local = ["--dir", "pulled", "--json"]
    cli("cache", "keygen", "stranger")
    assert cli("cache", "pull", "store", "--trust", "stranger.pub", *local).status == 1
    assert cli("cache", "pull", "store", "--trust", "release.pub", *local).status == 0
    (listed,) = cli("cache", "list", *local).json
    assert (listed["key"], len(listed["signed_by"]), listed["problem"]) == (bundle.stem, 1, None)
    assert [one["ok"] for one in cli("cache", "verify", *local).json] == [True]

    for source in (["cache.dir=pulled"], ["cache.dir=empty", "cache.remote=store"]):
        pairs = [*source, "cache.trust=release.pub", "compile.target=false"]
        done = cli("plan", *surface.SHAPE, *(f"--set={pair}" for pair in pairs), "--json")
        assert done.json["cache"] == "miss" and "in the bundle" in done.json["why"]
        assert "warning" not in done.err
