"""Several processes on loopback: under torchrun, and by hand where a test needs their statuses."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from unittest import mock

import pytest
import torch

from asyncdflash.errors import InputError
from asyncdflash.runtime.cluster import claim_gpus
from tests.runs import ROOT, Run, write_chats, write_rows

EVERY_2 = {"train.checkpoint_every": 2}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return str(listener.getsockname()[1])


def finish(processes):
    """Each one's status and error output."""
    with ExitStack() as stack:
        for process in processes:
            stack.callback(process.terminate)
        outputs = [process.communicate(timeout=180)[1] for process in processes]
    return [process.returncode for process in processes], outputs


def by_hand(runs, faults=()):
    meeting = LOOPBACK | {"MASTER_PORT": free_port(), "WORLD_SIZE": str(len(runs))}
    return [
        run.start(*dict(faults).get(rank, ()), env=os.environ | meeting | {"RANK": str(rank)})
        for rank, run in enumerate(runs)
    ]


def torchrun(run, port, *options, faults=()):
    command = [sys.executable, "-m", "torch.distributed.run", "--master-addr", "127.0.0.1"]
    command += ["--master-port", port, *options, "--no-python", sys.executable]
    command += ["-m", "tests.faults", *faults, "--", *run.arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=ROOT, env=os.environ | LOOPBACK, **pipes)


def test_two_processes_under_torchrun_give_the_losses_of_one(tiny_run, unbroken):
    statuses, (err,) = finish([torchrun(tiny_run, free_port(), "--nproc-per-node", "2")])
    assert statuses == [0], err
    assert tiny_run.losses == pytest.approx(unbroken.losses, rel=1e-5)
    assert err.count("step=1/8") == 1
    for line in (line for line in tiny_run.lines if "loss" in line):
        assert (len(line["slots_by_rank"]), sum(line["slots_by_rank"])) == (2, line["slots"])
    assert all(tiny_run.lines[1]["slots_by_rank"])


@pytest.mark.slow
def test_a_kill_ends_the_others_and_three_processes_resume_what_two_began(tiny_run, tmp_path):
    run = tiny_run.but(EVERY_2 | {"train.step_tokens": 250, "workers.drafters": ["cpu"]})
    survivor, victim = by_hand([run] * 2, {1: ["sum:6:kill"]})
    killed = float(victim.communicate()[0].removeprefix("fault at "))
    statuses, (err,) = finish([survivor])
    assert time.time() - killed < 5
    assert (statuses, "lost contact" in err, run.summary["status"]) == ([1], True, "failed")

    # The machine that holds the run need not be the first.
    elsewhere = [run.but(out=tmp_path / name) for name in "ab"]
    statuses, errs = finish(by_hand([elsewhere[0], run, elsewhere[1]]))

    assert statuses == [0, 0, 0], errs
    assert not any(other.out.exists() for other in elsewhere)
    assert run.events("resume")[0]["after_step"] == 4
    assert any(0 in line["slots_by_rank"] for line in run.lines if line.get("step", 0) > 4)
    assert run.steps == list(range(1, 9))
    assert run.losses == pytest.approx(run.but(out=tmp_path / "one").train().losses, rel=1e-5)


def test_a_signal_to_any_process_checkpoints_all(tiny_run):
    statuses, errs = finish(by_hand([tiny_run] * 2, {1: ["sum:5:sigterm"]}))
    assert statuses == [143, 143], errs
    assert (tiny_run.checkpoints, tiny_run.summary["status"]) == ([3], "interrupted")


@pytest.mark.parametrize(
    "case", ["config", *(pytest.param(case, marks=pytest.mark.slow) for case in ("data", "file"))]
)
def test_processes_that_differ_stop_and_name_the_difference(tiny_run, tmp_path, case):
    other_data = write_chats(tmp_path / "other.jsonl", seed=1)
    other, message = {
        "config": (tiny_run.but({"train.lr": 0.5}), "train.lr is 0.5 in process 1, and 0.01 in"),
        "data": (Run(tiny_run.target, other_data, tiny_run.out), "data.paths: content is "),
        "file": (Run(tiny_run.target, tmp_path / "absent.jsonl", tiny_run.out), "absent.jsonl"),
    }[case]
    statuses, errs = finish(by_hand([tiny_run, other]))
    assert statuses == [2, 2], errs
    assert all(message in err for err in errs)
    assert not (tiny_run.out / "metrics.jsonl").exists()


@pytest.mark.slow
def test_a_frozen_process_ends_the_others_after_the_timeout(tiny_run):
    run = tiny_run.but({"workers.timeout_seconds": 4})
    survivor, frozen = by_hand([run] * 2, {1: ["sum:5:freeze"]})
    try:
        since = float(frozen.stdout.readline().removeprefix("fault at "))
        statuses, (err,) = finish([survivor])
    finally:
        frozen.send_signal(signal.SIGKILL)
        frozen.communicate()
    assert (statuses, "at step 3: hung" in err) == ([1], True)
    assert time.time() - since < 4 + 5


@pytest.mark.slow
def test_torchruns_own_restart_resumes(tiny_run, unbroken):
    options = "--nproc-per-node", "2", "--max-restarts", "1"
    run = tiny_run.but(EVERY_2)
    statuses, (err,) = finish([torchrun(run, free_port(), *options, faults=["sum:11:kill"])])
    assert statuses == [0], err
    assert run.events("resume")[0]["after_step"] == 4
    assert run.losses == pytest.approx(unbroken.losses, rel=1e-5)


@pytest.mark.slow
def test_two_nodes_that_share_no_folder_compile_once_and_resume(tiny_run, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}."} for n in range(20)])
    changes = EVERY_2 | {"generate.max_new_tokens": 24, "data.holdout": 2, "train.step_tokens": 300}
    one = Run(tiny_run.target, prompts, tmp_path / "one", changes).train()
    nodes = [
        one.but({"compile.enabled": True, "cache.dir": str(folder / "cache")}, folder / "run")
        for folder in (tmp_path / "a", tmp_path / "b")
    ]

    def launch(faults):
        port, started = free_port(), []
        for rank, node in enumerate(nodes):
            options = "--nnodes", "2", "--node-rank", str(rank)
            started.append(torchrun(node, port, *options, faults=faults[rank]))
        return finish(started)

    # The second node dies if it ever runs the C++ compiler.
    statuses, errs = launch([[], ["build:1:raise", "sum:11:kill"]])
    assert statuses == [1, 1]
    assert ["compile cache miss" in err for err in errs] == [True, False]
    assert "waiting for process 0 to supply bundle" in errs[1]
    assert "step=5/8" in errs[1]
    statuses, errs = launch([["build:1:raise"]] * 2)

    assert statuses == [0, 0], errs
    assert not nodes[1].out.exists()
    assert nodes[0].events("resume")[0]["cache"] == "hit"
    assert nodes[0].losses == pytest.approx(one.losses, rel=1e-5)


@pytest.mark.parametrize(
    ("visible", "processes", "rank", "mine"),
    [
        (None, 4, 2, "2"),
        ("7,5,GPU-a,1", 2, 1, "GPU-a,1"),
        ("3,2,1,0,9", 2, 1, "1,0"),  # the driver stops at a device that does not exist
        ("MIG-a,MIG-b", 2, 1, "MIG-b"),
        ("3,2,1,0", 1, 0, "3,2,1,0"),
    ],
)
def test_each_process_of_a_machine_sees_its_own_gpus_from_zero(
    monkeypatch, visible, processes, rank, mine
):
    environment = {"LOCAL_WORLD_SIZE": str(processes), "LOCAL_RANK": str(rank)}
    monkeypatch.setattr(
        os, "environ", environment | ({"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    )
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr("asyncdflash.runtime.devices._COUNT_DEVICES", "print(4)")
    # Either can start CUDA in this process, which would fix the list before it is narrowed.
    monkeypatch.delattr(torch.cuda, "device_count")
    monkeypatch.delattr(torch.cuda, "is_available")
    claim_gpus()
    assert os.environ["CUDA_VISIBLE_DEVICES"] == mine
    os.environ["LOCAL_WORLD_SIZE"] = "3"
    with pytest.raises(InputError, match="--nproc-per-node"):
        claim_gpus()


def test_the_nccl_sum_gives_the_losses_of_the_copies(tiny_run, unbroken, monkeypatch):
    """With a stand-in for NCCL's one call; tests/test_gpu.py runs the real one."""
    run, roots = tiny_run.but({"workers.reduce": "nccl"}), []
    with pytest.raises(InputError, match="a GPU of its own"):
        run.train()

    def reduce(inputs, root):
        roots.append(root)
        inputs[root].copy_(sum(inputs))

    monkeypatch.setattr("asyncdflash.plan.planner.Plan.backend", "nccl")
    monkeypatch.setattr(torch.cuda.nccl, "reduce", reduce)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: mock.Mock())
    assert run.train().losses == pytest.approx(unbroken.losses, rel=1e-5)
    assert roots == [0, 1] * 8
