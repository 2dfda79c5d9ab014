"""All that the second release stored still opens and resumes. Mend the code, never the fixtures."""

import pytest

from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.speedup import load_bench
from tests.release import surface
from tests.release.surface import SECOND, SECOND_RUNS

ROUNDING = 1e-3  # between CPUs, which Muon magnifies


def test_the_fixtures_are_unchanged():
    assert surface.checksums(SECOND) == SECOND.with_suffix(".sha256").read_text()


def test_a_finished_run_is_left_as_it_is_with_its_bench_result(cli, second, second_expected):
    before = surface.checksums(second / "finished")
    result = cli(*SECOND_RUNS["finished"], "--out", "finished", "--json").json
    assert result["acceptance_length"] == second_expected["held_out"]["finished"]
    assert surface.checksums(second / "finished") == before

    assert load_bench(second / "finished").speedup == second_expected["bench"]["speedup"]
    assert cli("report", "finished", "--json").json["steps"] == 8
    assert cli("export", "finished", "--out", "exported", "--step", 8).status == 0
    weights = [second / name / "model.safetensors" for name in ("exported", "drafters/dspark")]
    assert weights[0].read_bytes() == weights[1].read_bytes()


@pytest.mark.parametrize("name", ["stopped", "answered", "answering"])
def test_a_run_resumes_with_the_losses_of_the_release(cli, second, second_expected, name):
    done = cli(*SECOND_RUNS[name], "--out", name, "--json")
    assert done.json["status"] == "finished"
    assert ("resuming after step 4 of 8" in done.err) == (name != "answering")
    assert surface.losses(name) == pytest.approx(second_expected["losses"][name], rel=ROUNDING)


def test_a_new_run_with_every_setting_named_has_the_releases_losses(cli, second, second_expected):
    newer = "train.lr_hold=0", "train.first_block_size=8", "train.muon_rows=1000000000"
    newer += ("data.images=false",)
    settings = [word for key in newer for word in ("--set", key)]
    assert cli("train", "stopped/config.toml", "--out", "named", *settings).status == 0
    losses = second_expected["losses"]["stopped"]
    assert surface.losses("named") == pytest.approx(losses, rel=ROUNDING)
    ours, theirs = (RunFolder(second / name).record()["identity"] for name in ("named", "stopped"))
    assert ours == theirs | {"train.minutes": None}


@pytest.mark.parametrize("name", ["half", "whole"])
def test_answers_are_finished_and_none_is_written_twice(cli, second, second_expected, name):
    result = cli(*surface.ANSWERS, "--out", f"{name}/answers.jsonl", "--json").json
    assert surface.conversations(f"{name}/answers.jsonl") == second_expected["answers"]
    assert result["tokens"] == (second_expected["tokens_left_to_write"] if name == "half" else 0)


@pytest.mark.parametrize("kind", surface.SECOND_DRAFTERS)
def test_a_drafter_decodes_as_it_did(cli, second, second_expected, kind):
    measured = cli("eval", f"drafters/{kind}", *surface.EVAL, "--json").json
    assert measured["identical"]
    assert measured["acceptance_length"] == pytest.approx(
        second_expected["acceptance_length"][kind]
    )


def test_a_signed_bundle_is_pulled_and_verified(cli, second):
    local = ["--dir", "pulled", "--json"]
    assert cli("cache", "pull", "store", "--trust", "release.pub", *local).status == 0
    assert [one["ok"] for one in cli("cache", "verify", *local).json] == [True]
