"""How long a run is: by its minutes, and when a finished one goes on."""

import shlex
import shutil
import time
from collections import Counter
from types import SimpleNamespace

import orjson
import pytest
import safetensors.torch

from asyncdflash.errors import InputError
from asyncdflash.plan.minutes import Prices
from asyncdflash.training import clock
from asyncdflash.training.optimiser import Shard
from tests.runs import Run, broken_at, chat, contents, write_rows
from tests.targets import save_letter_target

TIMED = {"train.steps": None, "train.minutes": 1.0}


@pytest.fixture
def ticking(monkeypatch):
    """A clock that only steps and answers move, by as many seconds as its fields say."""
    from asyncdflash.generate.prompts import Prompter

    state = SimpleNamespace(now=0.0, step=1.0, answer=0.25)
    fake = SimpleNamespace(monotonic=lambda: state.now, time=time.time)
    for module in ("clock", "loop"):
        monkeypatch.setattr(f"asyncdflash.training.{module}.time", fake)
    update, answer = Shard.update, Prompter.answer

    def updating(shard, *arguments):
        state.now += state.step * (shard._index == 0)
        return update(shard, *arguments)

    def answering(prompter, request, ids):
        state.now += state.answer * (request.prompt is not None)
        return answer(prompter, request, ids)

    monkeypatch.setattr(Shard, "update", updating)
    monkeypatch.setattr(Prompter, "answer", answering)
    # A tiny model's arithmetic takes no time at all, so the estimate is set to a wrong, fair one.
    monkeypatch.setattr(Prices, "learning", 0.05)
    return state


def decided(run):
    return orjson.loads((run.out / "run.json").read_bytes())["decided"]


def state_of(run, step):
    return safetensors.torch.load_file(run.out / f"checkpoints/step-{step:08d}/state.safetensors")


@pytest.mark.parametrize("later", [1.0, 0.5, 3.0])
def test_a_run_ends_on_time_even_if_the_machines_speed_changes(tiny_run, ticking, later):
    update = Shard.update

    def drifting(*arguments):
        ticking.step = later if ticking.now >= 20 else 1.0
        return update(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Shard, "update", drifting)
        run = tiny_run.but(TIMED).train()
    assert ticking.now == pytest.approx(60, rel=0.1)
    rates = [line["lr"] for line in run.lines if "loss" in line]
    assert max(rates) == 0.01 and rates[-1] < 0.001
    assert run.steps[-1] == decided(run)["legs"][-1][2] == run.summary["steps"]


def test_the_first_limit_that_is_reached_ends_the_run(tiny_run, ticking, tmp_path):
    assert tiny_run.but({"train.minutes": 1.0}).train().steps[-1] == 8
    run = tiny_run.but({"train.minutes": 0.25, "train.steps": 100}, tmp_path / "short").train()
    assert 13 <= run.steps[-1] <= 16


def test_a_resume_takes_the_steps_that_were_decided_whatever_its_clock_says(
    tiny_run, ticking, tmp_path
):
    timed = tiny_run.but(TIMED | {"train.checkpoint_every": 4, "train.minutes": 0.5})
    first = broken_at(timed, 12)
    losses, total = first.losses, decided(first)["legs"][-1][2]
    second = timed.but({}, shutil.copytree(first.out, tmp_path / "copy"))
    first.train()
    ticking.step = 7.0
    second.train()
    assert first.steps[-1] == total and first.losses[: len(losses)] == losses
    assert first.result == second.result


def test_more_minutes_are_spent_on_more_steps(tiny_run, ticking):
    before = tiny_run.but(TIMED | {"train.minutes": 0.25}).train().losses
    after = tiny_run.but(TIMED).train().losses
    assert after[: len(before)] == before and ticking.now == pytest.approx(60, rel=0.1)
    unchanged = contents(tiny_run.out)
    assert contents(tiny_run.but(TIMED).train().out) == unchanged


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return save_letter_target(tmp_path_factory.mktemp("letters"))


def answering(writer, data, out):
    keys = {"generate.max_new_tokens": 12, "generate.batch_size": 8, "data.holdout": 2}
    return Run(writer, data, out, TIMED | keys | {"data.regenerate": None})


def rows_of(run):
    lines = (run.out / "answers.jsonl").read_bytes().splitlines()
    return [[turn["content"] for turn in orjson.loads(line)["messages"]] for line in lines]


def test_the_time_is_divided_and_each_source_gives_its_share_of_first_prompts(
    writer, ticking, tmp_path, cli
):
    for name, count in (("a", 900), ("b", 300)):
        write_rows(tmp_path / f"{name}.jsonl", [chat(f"{name} {n}") for n in range(count)])
    run = answering(writer, tmp_path / "a.jsonl", tmp_path / "run")
    assert cli(*run.arguments, "--data", tmp_path / "b.jsonl").status == 0
    asked = [row[0].split() for row in rows_of(run)]
    own = {name: [int(n) for one, n in asked if one == name] for name in "ab"}
    assert all(numbers == [*range(len(numbers))] for numbers in own.values())
    assert len(own["a"]) == pytest.approx(3 * len(own["b"]), abs=3)
    assert 0.5 * 60 < len(asked) * ticking.answer <= 0.7 * 60
    assert ticking.now == pytest.approx(60, rel=0.1)


def test_when_the_prompts_run_out_they_get_sampled_answers_too(writer, ticking, tmp_path):
    data = write_rows(tmp_path / "few.jsonl", [chat(f"ask {n}") for n in range(20)])
    run = answering(writer, data, tmp_path / "run").but({"train.checkpoint_every": 2})
    rows = rows_of(broken_at(run, 4))
    plain = run.but({"train.minutes": None, "train.steps": 1}, tmp_path / "plain").train()
    assert rows[:20] == rows_of(plain) and len(rows) > 100
    counts = Counter(prompt for prompt, _ in rows).values()
    assert max(counts) - min(counts) <= 1 and len({*map(tuple, rows)}) > 0.8 * len(rows)
    held_out = [orjson.loads((one.out / "holdout.json").read_bytes()) for one in (run, plain)]
    assert held_out[0]["answers"] == held_out[1]["answers"]
    (run.out / "answers.jsonl").unlink()
    assert rows_of(run.train()) == rows


def test_too_few_minutes_still_leave_a_drafter_and_say_so(tiny_run, ticking):
    ticking.step = 30.0
    run = tiny_run.but(TIMED | {"train.minutes": 0.01}).train()
    assert len(run.steps) <= clock.FEWEST_STEPS and (run.out / "drafter/config.json").exists()
    assert any("train.minutes is too few" in one for one in run.summary["findings"])


def test_the_flag_sets_the_key_and_a_short_run_on_a_cpu_does_not_stop_to_compile(tiny_run, cli):
    run = tiny_run.but({"compile.enabled": None, "drafter.mlp_size": 24})
    done = cli(*run.arguments, "--minutes", 5, "--json")
    assert done.json["cache"] == "off" and "too short to gain" in done.err
    assert "minutes = 5" in (run.out / "config.toml").read_text()
    assert "train.minutes = 0.0" in cli(*run.arguments, "--minutes", 0).err


def test_a_finished_run_goes_on_from_its_optimisers_state(tiny_run, tmp_path, monkeypatch):
    before, restored = tiny_run.train().losses, []
    last, restore = state_of(tiny_run, 8), Shard.restore
    copy = shutil.copytree(tiny_run.out, tmp_path / "copy")
    monkeypatch.setattr(
        Shard, "restore", lambda *given: restored.append(given[1]) or restore(*given)
    )
    longer = tiny_run.but({"train.steps": 20, "train.checkpoint_every": 3}).train()
    assert any("second_moments" in name for name in last)
    assert all(restored[0][name].equal(tensor) for name, tensor in last.items())
    assert longer.steps == [*range(1, 21)] and longer.losses[:8] == before
    rates = [line["lr"] for line in longer.lines if "loss" in line]
    assert rates[7] < rates[8] == 0.01 and rates[-1] < 0.001
    assert longer.summary["best_step"] == 20
    assert broken_at(longer.but({}, copy), 6).train().result == longer.result


def test_epochs_can_follow_steps_but_no_run_gets_shorter(tiny_run):
    tiny_run.train()
    before = contents(tiny_run.out)
    for keys in ({"train.steps": 7}, {"train.steps": None, "train.epochs": 1}):
        with pytest.raises(InputError, match=r"train\.steps is (7|unset) now, and was 8"):
            tiny_run.but(keys).train()
        assert contents(tiny_run.out) == before
    longer = tiny_run.but({"train.steps": None, "train.epochs": 3}).train()
    assert max(line.get("epoch", 0) for line in longer.lines) == 3 and longer.steps[-1] > 8


def test_with_its_checkpoints_gone_a_run_keeps_its_drafter(tiny_run):
    shutil.rmtree(tiny_run.train().out / "checkpoints")
    before = contents(tiny_run.out)
    with pytest.raises(InputError, match="no whole checkpoint left to go on from"):
        tiny_run.but({"train.steps": 20}).train()
    assert contents(tiny_run.out) == before


@pytest.mark.parametrize("memorised", [100.0, 0.0])
def test_the_advice_is_a_command_that_works(tiny_run, cli, tmp_path, monkeypatch, memorised):
    monkeypatch.setattr("asyncdflash.training.measure._MEMORISED", memorised)
    monkeypatch.chdir(tmp_path)
    run = tiny_run.but({"data.holdout": 2}, tmp_path / "my run").train()
    write_rows(tmp_path / "more.jsonl", [chat(f"more {n}", "an answer") for n in range(5)])
    program, *arguments = shlex.split(run.summary["advice"].splitlines()[-1])
    done = cli(*arguments, "--json")
    assert program == "asyncdflash" and done.json["steps"] == (16 if memorised else 8)
    assert done.json["drafter"] == f"{run.out}{'' if memorised else '-2'}/drafter"
