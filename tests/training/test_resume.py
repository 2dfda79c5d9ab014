import fcntl
import os
import random
import shutil
import signal
import termios
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import torch

from asyncdflash.config import load_config
from asyncdflash.errors import InputError
from asyncdflash.plan.planner import make_plan
from asyncdflash.train import train
from asyncdflash.training.resume import of_process
from tests.faults import fail
from tests.runs import Run, broken_at, chat, contents, follow_advice, write_chats, write_rows
from tests.targets import CHAT_TEMPLATE, save_tiny_target, tiny_tokenizer

EVERY_2 = {"train.checkpoint_every": 2}


def killed_and_resumed(run, moments):
    for moment in moments:
        process = run.start(f"{moment}:kill")
        _, err = process.communicate()
        assert process.returncode == -signal.SIGKILL, (moment, err)
    return run.train()


def test_killed_in_warmup_a_step_a_checkpoint_and_the_export(tiny_run, unbroken):
    moments = ["warmup:2", "drafter:9", "checkpoint:2", "export:1"]
    run = killed_and_resumed(tiny_run.but(EVERY_2), moments)
    assert (run.steps, run.losses) == (unbroken.steps, unbroken.losses)
    assert run.result == unbroken.result
    assert run.summary["status"] == "finished"


@pytest.mark.parametrize(
    "changes",
    [
        {"train.optimizer": "muon", "train.weight_decay": 0.1},
        {"drafter.kind": "dflash", "train.loss": "decay", "train.vocabulary": "full"},
        {"train.keep_features_gb": 0.0},
        {"drafter.init": True, "train.optimizer": "muon"},
    ],
    ids=str,
)
def test_every_option_resumes_to_the_same_bytes(tiny_run, unbroken, tmp_path, changes):
    if "drafter.init" in changes:
        changes = changes | {"drafter.init": str(unbroken.out)}
    run = broken_at(tiny_run.but(EVERY_2 | changes), 6).train()
    assert run.events("resume")[0]["after_step"] == 4
    assert run.result == tiny_run.but(changes, tmp_path / "whole").train().result
    assert run.result != unbroken.result


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_killed_at_twenty_seeded_moments(tiny_run, tmp_path):
    changes = EVERY_2 | {"train.steps": 90, "data.holdout": 2, "compile.enabled": True}
    changes |= {"train.optimizer": "muon"}
    whole = tiny_run.but(changes, tmp_path / "whole").train()
    rng = random.Random(0)
    calls = {"load": 1, "warmup": 2, "target": 20, "drafter": 14, "sum": 12, "update": 12}
    calls |= {"copy": 12, "log": 8, "holdout": 5, "snapshot": 5, "checkpoint": 3}
    stages = [*calls, "prune", *rng.choices(list(calls), k=7)]
    rng.shuffle(stages)
    moments = [f"{s}:{rng.randint(1, calls[s]) if s in calls else 3}" for s in stages]

    run = killed_and_resumed(tiny_run.but(changes), [*moments, "export:1"])

    assert len({line["after_step"] for line in run.events("resume")}) >= 8
    assert whole.lines[-1]["after_step"] == 90
    assert (run.steps, run.losses) == (list(range(1, 91)), whole.losses)
    assert run.result == whole.result


@pytest.mark.slow
def test_resuming_past_step_256_in_bf16_does_not_drift(tiny_run, tmp_path):
    changes = {"train.steps": 262, "train.checkpoint_every": 258, "target.dtype": "bfloat16"}
    changes |= {"train.step_tokens": 1, "drafter.layers": 1, "drafter.target_layers": [0]}
    changes |= {"workers.drafters": ["cpu"], "train.anchors": 2}
    run = broken_at(tiny_run.but(changes), 261).train()
    assert run.events("resume")[0]["after_step"] == 258
    assert run.result == tiny_run.but(changes, tmp_path / "whole").train().result
    state = safetensors.torch.load(run.result["state.safetensors"])
    assert {tensor.dtype for tensor in state.values()} == {torch.float32}
    weights = state["weights/fc.weight"]
    assert not torch.equal(weights, weights.bfloat16().float())


def test_resumes_with_other_workers_and_moved_inputs(tiny_run, unbroken, tmp_path):
    broken_at(tiny_run.but(EVERY_2), 6)
    moved = shutil.copytree(tiny_run.target, tmp_path / "moved")
    data = shutil.copy(tiny_run.data, tmp_path / "renamed.jsonl")
    changes = {"workers.drafters": ["cpu"] * 3, "train.micro_tokens": 50}
    run = Run(moved, data, tiny_run.out, changes).train()
    assert run.events("resume")[0]["after_step"] == 4
    assert run.losses == pytest.approx(unbroken.losses, rel=1e-5)


def test_the_runs_own_config_resumes_it(tiny_run, unbroken):
    broken_at(tiny_run.but(EVERY_2), 6)
    train(load_config(tiny_run.out / "config.toml"), tiny_run.out)
    assert tiny_run.result == unbroken.result


def test_a_change_that_would_alter_the_run_is_refused_by_name(tiny_run, tmp_path):
    before = contents(broken_at(tiny_run.but(EVERY_2), 4).out)
    changes = {"seed": 1, "train.lr": 0.5, "train.steps": 7, "train.step_tokens": 99}
    changes |= {"drafter.layers": 3, "drafter.block_size": 4, "drafter.mask_token_id": 9}
    changes |= {"data.holdout": 1, "data.max_length": 200, "train.anchors": 3}
    changes |= {"drafter.kind": "dflash", "drafter.selector_rank": 8, "train.loss": "decay"}
    changes |= {"train.optimizer": "muon", "train.vocabulary": "full"}
    others = {key: tiny_run.but({key: value}) for key, value in changes.items()}
    tuned, data = (
        save_tiny_target(tmp_path / "tuned", seed=1),
        write_chats(tmp_path / "d.jsonl", seed=1),
    )
    others["target.model: weights"] = Run(tuned, tiny_run.data, tiny_run.out)
    others["data.paths: content"] = Run(tiny_run.target, data, tiny_run.out)
    for name, other in others.items():
        with pytest.raises(InputError, match=f"{name} is "):
            other.train()
    assert contents(tiny_run.out) == before


@pytest.mark.parametrize("damage", ["flip", "truncate", "record", "missing"])
def test_a_damaged_newest_checkpoint_falls_back(tiny_run, unbroken, damage, caplog):
    run = broken_at(tiny_run.but(EVERY_2), 8)
    assert run.checkpoints == [2, 4, 6]
    state, record = (
        run.out / "checkpoints/step-00000006" / n for n in ("state.safetensors", "checkpoint.json")
    )
    raw = state.read_bytes()
    if damage == "record":
        record.write_text(record.read_text().replace('"updates": 6', '"updates": 5'))
    elif damage == "missing":
        state.unlink()
    else:
        state.write_bytes(
            raw[:-9] + bytes([raw[-9] ^ 1]) + raw[-8:] if damage == "flip" else raw[:99]
        )
    run.train()
    assert "falling back to step 4" in caplog.text
    assert (run.steps, run.result) == (unbroken.steps, unbroken.result)


def test_a_finished_run_is_left_alone_and_can_be_trained_further(tiny_run, cli, tmp_path):
    before = contents(tiny_run.train().out)
    again = cli(*tiny_run.arguments)
    assert again.status == 0
    assert "To train further, raise train.epochs" in again.out
    assert contents(tiny_run.out) == before

    further = tiny_run.but({"drafter.init": str(tiny_run.out / "drafter")}, tmp_path / "further")
    assert further.train().losses[0] < tiny_run.losses[0] - 1
    with pytest.raises(InputError, match=r"drafter\.layers is 3 here and 2"):
        further.but({"drafter.layers": 3}, tmp_path / "other").train()


def test_a_finished_run_needs_no_free_memory(tiny_run, unbroken, cli, monkeypatch):
    def full(*_):
        raise InputError("a server holds the GPU")

    monkeypatch.setattr("asyncdflash.plan.planner.check_free", full)
    assert "a server holds" in cli(*tiny_run.arguments).err
    shutil.copytree(unbroken.out, tiny_run.out, dirs_exist_ok=True)
    for processes in (None, 2):
        done = cli(*tiny_run.but({"workers.processes": processes}).arguments)
        assert "had already finished" in done.out, done.err


def test_keeps_the_last_few_and_the_best_and_exports_any(tiny_run, cli, tmp_path, monkeypatch):
    scores = iter([1.0, 1.1, 1.9, 1.2, 1.3, 1.2, 1.1, 1.4, 1.5])
    monkeypatch.setattr(
        "asyncdflash.training.holdout.acceptance_length", lambda _: next(scores, 1.0)
    )
    changes = {"train.checkpoint_every": 1, "train.keep_checkpoints": 2, "data.holdout": 1}
    run = tiny_run.but(changes).train()
    assert run.checkpoints == [2, 7, 8]

    best = cli("export", run.out, "--out", tmp_path / "best", "--step", 2, "--json").json
    assert (best["step"], best["acceptance_length"]) == (2, 1.9)
    assert cli("export", run.out, "--out", tmp_path / "last", "--step", 8).status == 0
    weights = [(tmp_path / name / "model.safetensors").read_bytes() for name in ("best", "last")]
    assert weights[1] != weights[0] == run.result["model.safetensors"]
    assert (run.summary["best_step"], run.summary["acceptance_length"]) == (2, 1.9)
    assert "fell from 1.90 at step 2 to 1.50" in run.summary["advice"]
    assert "[2, 7, 8]" in cli("export", run.out, "--out", tmp_path / "x", "--step", 3).err
    assert "not a drafter" in cli("export", run.out, "--out", run.target).err


def test_checkpoints_by_time(tiny_run):
    run = tiny_run.but({"train.checkpoint_minutes": 1e-9, "train.keep_checkpoints": 9}).train()
    assert run.checkpoints[0] == 1


@pytest.mark.parametrize(
    ("fault", "status", "saved"),
    [
        ("sum:5:sigterm", 143, [3]),
        ("sum:5:sigint", 130, [3]),
        ("sum:5:sighup", 129, [3]),
        ("warmup:1:sigterm", 143, []),
    ],
)
def test_a_signal_saves_at_the_next_boundary(tiny_run, unbroken, fault, status, saved):
    process = tiny_run.start(fault)
    _, err = process.communicate()
    assert process.returncode == status, err
    assert "Traceback" not in err
    assert (tiny_run.summary["status"], tiny_run.checkpoints) == ("interrupted", saved)
    assert tiny_run.train().result == unbroken.result


def test_closing_the_terminal_saves_a_checkpoint(tiny_run):
    run, (ours, theirs) = tiny_run.but({"train.steps": 100_000}), os.openpty()
    process = run.start(
        **dict.fromkeys(["stdin", "stdout", "stderr"], theirs),
        env=os.environ | {"TERM": "xterm"},
        start_new_session=True,
        preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
    )
    try:
        os.close(theirs)
        shown = b""
        while b"tokens/s" not in shown:
            shown += os.read(ours, 65536)
        os.close(ours)
        assert (process.wait(120), run.summary["status"]) == (129, "interrupted")
    finally:
        process.kill()
    assert run.checkpoints == [run.summary["steps"]]


def test_under_nohup_a_run_outlives_its_terminal_and_its_pipe(tiny_run, unbroken):
    ignore = partial(signal.signal, signal.SIGHUP, signal.SIG_IGN)
    with tiny_run.start("sum:5:sighup", preexec_fn=ignore) as process:
        process.stderr.close()
        process.stdout.read()
    assert (process.returncode, tiny_run.result) == (0, unbroken.result)


def test_a_second_ctrl_c_does_not_wait_for_the_step(tiny_run):
    process = tiny_run.start("sum:5:sigint-twice")
    process.communicate(timeout=120)
    assert (process.returncode, tiny_run.checkpoints) == (130, [])


def test_a_template_that_prints_the_date_resumes_on_another_day(tiny_run, tmp_path, monkeypatch):
    class Tomorrow(date):
        @classmethod
        def today(cls):
            return date.today() + timedelta(days=1)

    dated = shutil.copytree(tiny_run.target, tmp_path / "dated")
    tiny_tokenizer('{{ strftime_now("%d %b") }}' + CHAT_TEMPLATE).save_pretrained(dated)
    run = broken_at(Run(dated, tiny_run.data, tiny_run.out, EVERY_2), 6)
    monkeypatch.setattr("asyncdflash.training.resume.date", Tomorrow)
    run = run.but({"cache.dir": str(tmp_path / "another machine")}).train()
    assert run.events("resume")[0]["after_step"] == 4
    assert run.but(out=tmp_path / "new").train().losses != run.losses


def answering(tiny_run, folder, name):
    """A run on `name`, which covers `folder`, with prompts there that the target must answer."""
    folder.mkdir()
    write_rows(folder / "prompts.jsonl", [chat(f"Say {n}.") for n in range(6)])
    changes = EVERY_2 | {"generate.max_new_tokens": 8, "train.steps": 4}
    return Run(tiny_run.target, name, folder / "run", changes)


@pytest.mark.parametrize("pattern", ["", "**/*.jsonl", "*"])
def test_a_run_inside_its_datas_folder_never_reads_its_own_answers(tiny_run, tmp_path, pattern):
    run = answering(tiny_run, tmp_path / "data", tmp_path / "data" / pattern)
    answers = (broken_at(run, 4).out / "answers.jsonl").read_bytes()
    assert run.train().events("resume")[0]["after_step"] == 2
    assert (answers.count(b"\n"), (run.out / "answers.jsonl").read_bytes()) == (6, answers)
    assert train(run.config, run.out).was_finished


def test_a_longer_max_length_costs_no_answer_if_the_refusal_is_followed(
    tiny_run, tmp_path, cli, monkeypatch
):
    run = broken_at(answering(tiny_run, tmp_path / "my data", tmp_path / "my data"), 4)
    longer = run.but({"data.max_length": 300})
    new = longer.but(out=Path(follow_advice(cli(*longer.arguments).err)))
    monkeypatch.setattr("asyncdflash.generate.job._Job._save", fail)
    assert new.train().summary["status"] == "finished"
    assert (new.out / "answers.jsonl").read_bytes() == (run.out / "answers.jsonl").read_bytes()


def test_processes_never_exchange_the_endpoints_password(tiny_run):
    run = tiny_run.but({"generate.endpoint": "http://me:secret@127.0.0.1:1/v1"})
    endpoint = of_process(make_plan(run.config), {})["generate.endpoint"]
    assert "127.0.0.1" in endpoint and "secret" not in endpoint
