import errno
import itertools
import os
import threading
import time

import pytest
import safetensors.torch
import torch

from asyncdflash.errors import RunError
from asyncdflash.model.drafter.attention import GroupedAttention
from asyncdflash.model.target.features import Target
from asyncdflash.outputs import checkpoint
from asyncdflash.training.optimiser import Shard
from tests.faults import fail, inject

EVERY_2 = {"train.checkpoint_every": 2}
STAGES = [
    ("load", 1, "target-0 on cpu, in loading"),
    ("warmup", 2, "drafter-1 on cpu, in warmup"),
    ("read", 8, "reader, in reading at step 8"),
    ("target", 22, r"target-\d on cpu, in the target's pass at step \d"),
    ("drafter", 12, r"drafter-\d on cpu, in the drafter's pass at step \d"),
    ("sum", 9, r"drafter-\d on cpu, in the gradient sum at step 5"),
    ("update", 9, r"drafter-\d on cpu, in the update at step 5"),
    ("copy", 9, r"drafter-\d on cpu, in the weight copy at step 5"),
    ("log", 7, r"recorder, in logging at step \d"),
    ("holdout", 3, "drafter-0 on cpu, in the held-out pass at step 4"),
    ("snapshot", 3, r"drafter-\d on cpu, in the checkpoint copy at step 4"),
    ("checkpoint", 2, "writer, in the checkpoint at step 4"),
]


@pytest.mark.parametrize(("stage", "call", "where"), STAGES)
def test_an_error_in_any_stage_ends_the_run_and_names_it(tiny_run, monkeypatch, stage, call, where):
    threads = set(threading.enumerate())
    run = tiny_run.but(EVERY_2 | {"data.holdout": 1})
    inject(stage, call, fail, monkeypatch.setattr)
    with pytest.raises(RunError, match=f"^{where}: ValueError: injected fault$"):
        run.train()
    assert run.summary["status"] == "failed"
    assert "injected fault" in run.summary["error"]
    assert "in fail" in (run.out / "traceback.txt").read_text()
    assert {thread.name for thread in set(threading.enumerate()) - threads} <= {"tqdm_monitor"}
    assert bool(run.checkpoints) == (stage not in ("load", "warmup"))


def test_a_worker_whose_thread_dies_is_noticed(tiny_run, monkeypatch):
    def die(*_):
        threading.current_thread()._target.__self__.stop()

    inject("sum", 3, die, monkeypatch.setattr)
    with pytest.raises(RunError, match=r"drafter-\d on cpu.*its thread died"):
        tiny_run.train()


def ended(run, fault):
    """The process's status and error output, and how long after the fault it ended."""
    process = run.start(fault, start_new_session=True)
    try:
        out, err = process.communicate(timeout=90)
    finally:
        process.kill()
    seconds = time.time() - float(out.removeprefix("fault at "))
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    return process.returncode, err, seconds


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(f"{stage}:{call}:raise", marks=() if stage == "drafter" else pytest.mark.slow)
        for stage, call, _ in STAGES
    ],
)
def test_the_process_ends_promptly_and_leaves_nothing_behind(tiny_run, fault):
    status, err, seconds = ended(tiny_run.but(EVERY_2 | {"data.holdout": 1}), fault)
    assert (status, err.count("injected fault")) == (1, 1), err
    assert "Traceback" not in err
    assert seconds < 5


@pytest.mark.parametrize("action", ["hang", pytest.param("hang-with-gil", marks=pytest.mark.slow)])
def test_a_hang_dumps_every_stack_and_exits(tiny_run, action):
    run = tiny_run.but(EVERY_2 | {"workers.timeout_seconds": 3})
    status, err, seconds = ended(run, f"sum:9:{action}")
    assert status == 1, err
    assert err.count("most recent call first") >= 8
    assert "faults.py" in err
    assert seconds < 3 + 5
    assert 2 in run.checkpoints
    if action == "hang":
        assert "in the gradient sum at step 5: hung" in run.summary["error"]


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_out_of_memory_mid_backward_is_replayed_smaller(
    tiny_run, unbroken, monkeypatch, error, caplog
):
    attend, features = GroupedAttention.attend, Target.features
    calls = itertools.count()

    def short_in_backward(self, *arguments):
        # Only the backward pass recomputes attention with gradients on.
        if torch.is_grad_enabled() and len(self.first) > 128 and next(calls) % 3 == 2:
            raise error
        return attend(self, *arguments)

    def short_in_target(self, conversations, pad):
        if len(conversations) > 1:
            raise error
        return features(self, conversations, pad)

    monkeypatch.setattr(GroupedAttention, "attend", short_in_backward)
    monkeypatch.setattr(Target, "features", short_in_target)
    monkeypatch.setattr("asyncdflash.runtime.devices.release_memory", lambda: None)  # it is slow
    run = tiny_run.but({"compile.enabled": True, "train.keep_features_gb": 0.0}).train()

    assert run.losses == pytest.approx(unbroken.losses, rel=1e-5)
    assert {event["worker"][:-2] for event in run.events("out_of_memory")} == {"target", "drafter"}
    assert run.summary["out_of_memory_replays"] == len(run.events("out_of_memory"))
    assert run.summary["compiles_after_warmup"] == 0
    assert 2 <= caplog.text.count("Replaying in smaller") <= 4


def test_one_conversation_that_cannot_fit_fails_clearly(tiny_run, monkeypatch):
    def never(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(Shard, "learn", never)
    with pytest.raises(RunError, match=r"does not fit by itself\. Lower data\.max_length"):
        tiny_run.train()


def poison(value):
    return lambda shard, _: shard.replica.gradients["norm.weight"].fill_(value)


@pytest.mark.parametrize("value", [float("inf"), float("nan")])
def test_a_gradient_that_is_not_finite_skips_the_step(tiny_run, unbroken, monkeypatch, value):
    # The other replica may already have read these gradients unless there is only one.
    run = tiny_run.but(
        {"train.checkpoint_every": 1, "train.keep_checkpoints": 8, "workers.drafters": ["cpu"]}
    )
    inject("sum", 3, poison(value), monkeypatch.setattr)
    run.train()
    assert run.steps == [1, 2, 4, 5, 6, 7, 8]
    assert [event["step"] for event in run.events("skipped")] == [3]
    assert run.summary["skipped_steps"] == 1
    states = [path.read_bytes() for path in sorted(run.out.glob("checkpoints/*/state.*"))]
    assert states[1] == states[2] != states[3]
    assert all(t.isfinite().all() for t in safetensors.torch.load(states[-1]).values())


def test_several_in_a_row_end_the_run(tiny_run, monkeypatch):
    for call in range(3, 9):
        inject("sum", call, poison(float("inf")), monkeypatch.setattr)
    with pytest.raises(RunError, match="not finite in 5 steps in a row, up to step 7"):
        tiny_run.but({"workers.drafters": ["cpu"]}).train()


def test_weights_that_overflow_never_reach_a_checkpoint(tiny_run, monkeypatch):
    monkeypatch.setattr("asyncdflash.plan.schedule.Schedule.rate", lambda *_: 1e300)
    with pytest.raises(RunError, match="not finite after step 1"):
        tiny_run.but({"train.steps": 1}).train()
    assert tiny_run.checkpoints == []


def disk_full_at(monkeypatch, full):
    write, calls = checkpoint._write, itertools.count(1)

    def short_write(path, tensors):
        if next(calls) in full:
            path.write_bytes(b"half")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write(path, tensors)

    monkeypatch.setattr(checkpoint, "_write", short_write)


def test_a_disk_that_is_full_for_a_while_costs_one_checkpoint(
    tiny_run, unbroken, monkeypatch, caplog
):
    disk_full_at(monkeypatch, {2})
    run = tiny_run.but(EVERY_2).train()
    assert "step 4" in caplog.text and "No space left" in caplog.text
    assert (run.checkpoints, run.result) == ([2, 6, 8], unbroken.result)


def test_a_disk_that_stays_full_ends_the_run_and_loses_no_checkpoint(
    tiny_run, unbroken, monkeypatch
):
    disk_full_at(monkeypatch, {2, 3, 4})
    run = tiny_run.but({"train.checkpoint_every": 1})
    with pytest.raises(RunError, match=r"checkpoint of step 4 .* No space left.* step 1 is whole"):
        run.train()
    assert os.listdir(run.out / "checkpoints") == ["step-00000001"]
    assert run.summary["status"] == "failed"
    assert run.train().result == unbroken.result


def test_a_timeline_that_cannot_be_written_costs_only_itself(
    tiny_run, unbroken, caplog, monkeypatch
):
    inject("load", 1, lambda *_: (tiny_run.out / "timeline.json").mkdir(), monkeypatch.setattr)
    assert tiny_run.but({"train.timeline": True}).train().result == unbroken.result
    assert caplog.text.count("so it ends here") == 1


def test_workers_go_on_while_a_checkpoint_is_written(tiny_run, monkeypatch):
    later_step, waited = threading.Event(), []
    inject("checkpoint", 1, lambda *_: waited.append(later_step.wait(60)), monkeypatch.setattr)
    inject("sum", 15, lambda *_: later_step.set(), monkeypatch.setattr)
    tiny_run.but({"train.checkpoint_every": 5}).train()
    assert waited == [True]
