"""A warm start's verdict, `eval --against`, and `train --from`."""

import math
import random
import shutil
import stat

import numpy as np
import orjson
import pytest
import safetensors.torch

from asyncdflash.config import load_config
from asyncdflash.data.store.prompts import usual_holdout
from asyncdflash.generate.engines.transformers_engine import complete
from asyncdflash.outputs.figures import compare
from asyncdflash.training.refresh import refreshed
from tests.release import surface
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import save_letter_target, tiny_tokenizer

SMALL = {"workers.targets": ["cpu"], "workers.drafters": ["cpu"], "data.max_length": 64}
SMALL |= {"generate.max_new_tokens": 24, "data.holdout": None, "data.regenerate": None}
SMALL |= {"drafter.block_size": 4, "train.steps": 30, "train.lr": 0.01, "seed": 7}


def prompts(path, word, count, answer=()):
    return write_rows(path, [chat(f"{word} {n * 37}.", *answer) for n in range(count)])


def read(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


def asked(rows):
    return [row["messages"][0]["content"] for row in rows]


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """A finished run on 60 prompts, of which it held out 6."""
    folder = tmp_path_factory.mktemp("old")
    target = save_letter_target(folder / "letters")
    return Run(target, prompts(folder / "old.jsonl", "Tell", 60), folder / "run", SMALL).train()


@pytest.fixture(scope="module")
def young(old, tmp_path_factory):
    """A run that has learned nothing from the same prompts."""
    return old.but({"train.steps": 1, "train.lr": 1e-9}, tmp_path_factory.mktemp("young")).train()


@pytest.fixture
def new(tmp_path):
    return prompts(tmp_path / "new.jsonl", "Why", 40)


@pytest.fixture
def written(monkeypatch):
    """The prompts that the target is asked to answer from now on, but for the held-out ones."""
    seen = []

    def counted(model, tokens, *rest, **options):
        seen.extend(tokens)
        return complete(model, tokens, *rest, **options)

    monkeypatch.setattr("asyncdflash.generate.engines.transformers_engine.complete", counted)
    return seen


def draw(rng, count, gain, spread=0.08):
    """Prompts that differ far more from each other than two drafters do on one of them."""
    for _ in range(count):
        tokens, length = rng.randint(40, 128), rng.uniform(1.5, 4)
        yield tokens, tokens / length / math.exp(rng.gauss(gain, spread)), tokens / length


@pytest.mark.parametrize("count", [3, 8, 96, 2000])
def test_equal_drafters_are_the_same_at_any_number_of_prompts(count):
    rng = random.Random(count)
    lucks = (rng.gauss(0.08**2 / 2, 0.01) for _ in range(200))  # of each pair of seeds
    verdicts = [compare(draw(rng, count, luck)).verdict for luck in lucks]
    assert verdicts.count("same") >= 180


def test_the_error_is_that_of_the_difference_and_a_gain_of_3_percent_shows():
    rng = random.Random(0)
    found = [compare(draw(rng, usual_holdout(5000, warm=True), 0.033)) for _ in range(400)]
    spread, error = np.std([one.value for one in found]), np.mean([one.error for one in found])
    assert error == pytest.approx(spread, rel=0.1)
    assert [one.verdict for one in found].count("better") > 300
    assert [usual_holdout(count, warm=True) for count in (50, 700, 2000)] == [10, 96, 200]
    assert compare(draw(rng, 96, -0.1)).verdict == "worse"
    assert (compare([(0, 0, 0)]), compare([(9, 3, 9)])) == ((None,) * 3, (2, None, "same"))


def test_against_gives_what_decoding_with_each_drafter_would(cli, old, young):
    words = "--data", old.data, "--limit", 8, "--max-new-tokens", 24, "--json"
    ours, theirs = (cli("eval", run.out, *words).json["acceptance_length"] for run in (old, young))
    done = cli("eval", old.out, "--against", young.out, *words).json
    assert (done["acceptance_length"], done["other_acceptance_length"]) == (ours, theirs)
    assert (done["difference"], done["verdict"]) == (pytest.approx(ours - theirs), "better")
    assert 0 < done["difference_error"] < done["difference"]
    assert "worse, -" in cli("eval", young.out, "--against", old.out, *words[:-1]).out


def test_sampled_drafts_have_the_same_luck_and_the_right_mean(cli, old, new):
    words = "--data", new, "--temperature", 1, "--max-new-tokens", 24, "--json"
    done = cli("eval", old.out, "--against", old.out, *words).json
    assert (done["difference"], done["difference_error"], done["verdict"]) == (0, 0, "same")
    near = pytest.approx(done["acceptance_length"], abs=4 * done["acceptance_error"])
    assert done["other_acceptance_length"] == near


def test_against_names_what_the_other_has_learned_and_refuses_a_misfit(cli, old, young, tmp_path):
    words = "--data", old.data, "--limit", 4, "--max-new-tokens", 2
    assert (
        "other drafter's figure is too high"
        in cli("eval", old.out, "--against", young.out, *words).out
    )
    other = shutil.copytree(young.out / "drafter", tmp_path / "other")
    config = orjson.loads((other / "config.json").read_bytes())
    (other / "config.json").write_bytes(orjson.dumps(config | {"num_target_layers": 9}))
    done = cli("eval", old.out, "--against", other, *words)
    assert done.status == 2 and "another target" in done.err and "loading" not in done.err


def test_a_warm_start_ends_with_the_verdict_that_eval_gives(cli, old, young, tmp_path):
    run = old.but({"drafter.init": str(young.out)}, tmp_path / "run")
    assert "against its start: better, +" in cli(*run.arguments).out
    summary, kept = run.summary, orjson.loads((run.out / "holdout.json").read_bytes())
    assert len(kept["prompts"]) == 6  # Its start has learned all the others.
    texts = [
        tiny_tokenizer().decode(prompt).split("\n")[1].split("<")[0] for prompt in kept["prompts"]
    ]
    data = write_rows(tmp_path / "held.jsonl", [chat(text) for text in texts])
    length = 64 - max(map(len, kept["prompts"]))
    done = cli(
        "eval",
        run.out,
        "--against",
        young.out,
        "--data",
        data,
        "--max-new-tokens",
        length,
        "--json",
    )
    assert summary["gain"] == pytest.approx(done.json["difference"], abs=summary["gain_error"])
    initial = summary["initial_acceptance_length"]
    assert summary["gain"] == pytest.approx(summary["acceptance_length"] - initial, abs=2e-4)
    assert "against its start: better" in (run.out / "drafter/README.md").read_text()
    assert old.summary["verdict"] is old.summary["gain"] is None


@pytest.mark.parametrize("interrupted", [False, True])
def test_a_run_that_only_gets_worse_leaves_its_start(cli, old, tmp_path, monkeypatch, interrupted):
    # It climbs the gradient, since after too high a rate a drafter may guess well by luck.
    monkeypatch.setattr("asyncdflash.plan.schedule.Schedule.rate", lambda *_: -0.02)
    start = shutil.copytree(old.out, tmp_path / "start")
    changes = {"drafter.init": str(start), "train.steps": 4}
    run = old.but(
        changes | {"train.checkpoint_every": 1, "train.keep_checkpoints": 1}, tmp_path / "run"
    )
    if interrupted:
        broken_at(run, 3)
        shutil.rmtree(start)
    summary = run.train().summary
    assert run.events("holdout")[-1]["gain"] < 0
    assert (summary["best_step"], summary["gain"], summary["verdict"]) == (0, 0, "same")
    assert "this is that drafter unchanged" in " ".join(summary["findings"])
    assert cli("export", run.out, "--out", tmp_path / "again", "--json").json["step"] == 0
    for folder in (run.out / "drafter", tmp_path / "again"):
        assert (folder / "model.safetensors").read_bytes() == old.result["model.safetensors"]
    reported = cli("report", run.out, "--json").json
    assert reported["acceptance_length"] == summary["initial_acceptance_length"]


def test_a_refresh_takes_the_users_settings_and_mixes_in_old_prompts(
    cli, old, new, tmp_path, written
):
    words = "train", "--from", old.out, "--data", new, "--out", tmp_path / "run"
    summary = cli(*words, "--set", "train.steps=6", "--json").json
    config, before = (load_config(out / "config.toml") for out in (tmp_path / "run", old.out))
    assert (config.seed, config.train.anchors, config.train.steps) == (7, 16, 6)
    assert (before.train.vocabulary, config.train.vocabulary) == ("seen", "full")
    assert summary["verdict"] and not any("trained on" in one for one in summary["findings"])
    (earlier,) = (tmp_path / "run").glob("earlier-*.jsonl")
    assert len(read(earlier)) == 6 + 20 and {*asked(read(earlier))} < {*asked(read(old.data))}
    assert len(written) == 40
    assert [(one["prompts"], bool(one["verdict"])) for one in summary["by_source"].values()] == [
        (6, True),
        (7, True),
    ]
    assert "had already finished" in cli(*words, "--set", "train.steps=6").out
    assert cli("report", tmp_path / "run").status == 0
    page = tmp_path / "both.html"
    assert not cli("report", old.out, tmp_path / "run", "--out", page, "--json").json["comparable"]
    html = page.read_text()
    assert f"{summary['gain']:+.2f}, {summary['verdict']}" in html and "--against" in html
    assert (
        f">{summary['acceptance_length']:.2f}<" not in html and "Acceptance length, by" not in html
    )


def test_runs_on_the_same_answers_are_set_side_by_side(cli, old, young, tmp_path):
    page = tmp_path / "both.html"
    assert cli("report", old.out, young.out, "--out", page, "--json").json["comparable"]
    assert f">{old.summary['acceptance_length']:.2f}<" in page.read_text()


def test_only_answers_that_are_not_the_targets_own_are_written(cli, old, tmp_path, written):
    def count(name, *words):
        written.clear()
        words = "--from", old.out, "--out", tmp_path / name, "--set=train.steps=1", *words
        assert cli("train", *words, "--json").json["status"] == "finished"
        return len(written)

    tuned = shutil.copytree(old.target, tmp_path / "tuned")
    weights = safetensors.torch.load_file(tuned / "model.safetensors")
    weights["model.norm.weight"] *= 1.01
    safetensors.torch.save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    foreign = prompts(tmp_path / "foreign.jsonl", "Why", 10, ["0123456789"])
    assert count("same") == 0
    assert count("grown", "--data", prompts(tmp_path / "grown.jsonl", "Tell", 70)) == 10
    assert count("foreign", "--data", foreign) == 10
    assert count("asked", "--data", foreign, "--set=data.regenerate=true") == 10
    assert count("checkpoint", "--target", tuned) == 60
    assert count("both", "--target", tuned, "--data", foreign) == 10 + 6 + 5


def test_a_limit_and_weights_are_for_the_new_data_and_private_text_stays_so(
    cli, old, new, tmp_path
):
    start = shutil.copytree(old.out, tmp_path / "start")
    (start / "answers.jsonl").chmod(0o600)
    keys = "data.limit=10", f"data.weights.{new}=2", "train.steps=1"
    words = "--from", start, "--data", new, "--out", tmp_path / "run"
    sources = cli("train", *words, *(f"--set={key}" for key in keys), "--json").json["by_source"]
    assert [one["share"] for one in sources.values()] == pytest.approx([11 / 21, 10 / 21], abs=1e-3)
    answers = asked(read(tmp_path / "run/answers.jsonl"))
    assert [sum(word in one for one in answers) for word in ("Tell", "Why")] == [11, 10]
    for path in (*(tmp_path / "run").glob("*.jsonl.journal"), *(tmp_path / "run").glob("earlier*")):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_trust_and_a_server_stay_with_their_target(old, tmp_path):
    start = old.but(
        {"target.trust_remote_code": True, "train.steps": 1}, tmp_path / "start"
    ).train()
    other = shutil.copytree(old.target, tmp_path / "other")
    trusted = [
        refreshed(start.out, tmp_path / "run", [], {"target.model": name}).target.trust_remote_code
        for name in (None, str(old.target), str(other))
    ]
    assert trusted == [True, True, False]


@pytest.mark.parametrize("how", ["deleted", "replaced"])
def test_old_prompts_that_have_gone_are_named(cli, old, new, tmp_path, how):
    data = shutil.copy(old.out / "answers.jsonl", tmp_path / "log.jsonl")
    start = Run(old.target, data, tmp_path / "start", SMALL | {"train.steps": 1}).train()
    data.unlink() if how == "deleted" else shutil.copy(new, data)
    done = cli("train", "--from", start.out, "--data", new, "--out", tmp_path / "run")
    assert done.status == 0 and done.err.count("cannot be mixed in") == 1


def test_a_bad_refresh_is_refused_and_writes_nothing(cli, old, new, tmp_path):
    stopped = broken_at(old.but({"train.checkpoint_every": 1}, tmp_path / "stopped"), 3)
    out = "--out", tmp_path / "run"
    for words, message in (
        ([old.out, "--out", old.out], "is the run that --from names"),
        ([old.out], "needs a new --out"),
        ([old.out, *out, old.out / "config.toml"], "takes the place of a config file"),
        ([tmp_path, *out], "is not a run's folder"),
        ([stopped.out, *out], "has no drafter yet"),
        ([old.out, *out, "--target", tmp_path / "absent"], "does not exist"),
    ):
        done = cli("train", "--data", new, "--from", *words)
        assert (done.status, message in done.err) == (2, True), done.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("release", [surface.FIXTURES, surface.SECOND], ids=["first", "second"])
def test_a_released_run_can_be_refreshed(cli, release, new, tmp_path, monkeypatch):
    shutil.copytree(surface.FIXTURES, tmp_path / "copy", ignore=shutil.ignore_patterns("finished"))
    shutil.copytree(release / "finished", tmp_path / "copy/finished")
    monkeypatch.chdir(tmp_path / "copy")
    words = "--from", "finished", "--data", new, "--out", "next", "--set=generate.max_new_tokens=8"
    done = cli("train", *words, "--json")
    assert done.json["verdict"] and "mixing in" in done.err
    ours, theirs = (
        load_config(tmp_path / f"copy/{out}/config.toml") for out in ("next", "finished")
    )
    assert (ours.train.anchors, ours.train.steps) == (theirs.train.anchors, theirs.train.steps)
    assert (ours.train.vocabulary, ours.data.regenerate) == ("full", "auto")
