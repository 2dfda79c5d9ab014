"""`workers.processes`: several processes that are one command to the user."""

import logging
import os
import re
import shutil
import signal
import sys
import time
from contextlib import contextmanager
from types import SimpleNamespace

import orjson
import psutil
import pynvml
import pytest
import torch

from asyncdflash import api
from asyncdflash.launch.parent import Relay
from asyncdflash.outputs.folder import RunFolder
from benchmarks.shapes import qwen3_8b
from tests.release import surface
from tests.runs import Run, write_rows

TWO = {"workers.processes": 2}
ENDLESS = {"train.steps": 100_000}
H100 = "NVIDIA H100 80GB HBM3"


@contextmanager
def stepping(run, **options):
    """The command in a group of its own, as under a shell, once it has logged a step."""
    command = run.start(start_new_session=True, **options)
    family, lines = [psutil.Process(command.pid)], []
    try:
        while not (lines and lines[-1].startswith("step=")):
            lines.append(command.stderr.readline())
            assert lines[-1], "".join(lines)
        ranks = sorted(family[0].children(), key=lambda child: child.environ()["RANK"])
        family += family[0].children(recursive=True)
        yield SimpleNamespace(command=command, ranks=ranks, said="".join(lines))
        command.wait(10)
        deadline = time.monotonic() + 10
        while left := [one for one in family if is_running(one)]:
            assert time.monotonic() < deadline, left
            time.sleep(0.05)
    finally:
        for one in filter(is_running, family):
            one.kill()
        command.communicate()


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def with_fault(folder, rank, fault):
    """An environment in which the launched process of this rank meets one of `tests.faults`."""
    stage, call, action = fault.split(":")
    (folder / "sitecustomize.py").write_text(
        "import os\n"
        f"if (os.environ.get('RANK'), os.environ.get('WORLD_SIZE')) == ('{rank}', '2'):\n"
        "    import time\n"
        "    from tests.faults import ACTIONS, inject\n"
        "    act = ACTIONS | {'linger': lambda: time.sleep(70)}\n"
        f"    inject('{stage}', {call}, lambda *_: act['{action}']())\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}


@pytest.mark.slow
def test_ctrl_c_saves_and_the_resumed_run_has_the_losses_of_one_process(tiny_run, cli, tmp_path):
    run = tiny_run.but(TWO | {"train.steps": 40, "train.lr": 0.001})
    with stepping(run) as live:
        assert len(live.ranks) == 2
        talking = [one for rank in live.ranks for one in rank.net_connections()]
        assert talking and {one.laddr.ip for one in talking} <= {"127.0.0.1", "::1"}
        os.killpg(live.command.pid, signal.SIGINT)
        out, err = live.command.communicate()
    saved = run.summary["steps"]
    assert (live.command.returncode, out, run.checkpoints) == (130, "", [saved]), err
    assert [line for line in err.splitlines() if not line.startswith("step=")] == [
        "warning: stopping at the next step boundary; Ctrl-C again exits at once",
        f"error: stopped by SIGINT: step {saved} is saved; run the same command to go on",
    ]
    assert live.said.count("conversations to learn from") == 1

    # The run's own config.toml starts the same processes.
    done = cli("train", run.out / "config.toml", "--out", run.out, "--json")
    assert (done.json["status"], done.json["steps"]) == ("finished", 40)
    assert re.findall(r"step=(\d+)/", done.err) == [str(step) for step in range(saved + 1, 41)]
    assert all(len(line["slots_by_rank"]) == 2 for line in run.lines if "loss" in line)
    alone = run.but({"workers.processes": None}, tmp_path / "alone").train()
    assert run.losses == pytest.approx(alone.losses, rel=1e-4)
    assert "had already finished" in cli(*run.arguments).out


@pytest.mark.slow
def test_a_closed_terminal_saves_though_nothing_can_be_shown(tiny_run):
    run = tiny_run.but(TWO | ENDLESS)
    with stepping(run) as live:
        live.command.stderr.close()
        os.killpg(live.command.pid, signal.SIGHUP)
        live.command.wait(120)
    assert (live.command.returncode, run.checkpoints) == (129, [run.summary["steps"]])


@pytest.mark.slow
def test_nothing_outlives_a_killed_command(tiny_run, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    with stepping(tiny_run.but(TWO | ENDLESS), env=os.environ | {"TMPDIR": str(temporary)}) as live:
        assert list(temporary.glob("asyncdflash-*"))
        live.command.kill()
    assert not list(temporary.glob("asyncdflash-*"))


@pytest.mark.slow
def test_a_slow_checkpoint_is_waited_for_even_if_every_process_gets_sigint(tiny_run, tmp_path):
    run = tiny_run.but(TWO | ENDLESS)
    with stepping(run, env=with_fault(tmp_path, 0, "checkpoint:1:linger")) as live:
        live.command.send_signal(signal.SIGINT)
        time.sleep(1)
        for rank in live.ranks:
            rank.send_signal(signal.SIGINT)
        _, err = live.command.communicate()
    assert (live.command.returncode, run.checkpoints) == (130, [run.summary["steps"]]), err


@pytest.mark.slow
def test_a_second_ctrl_c_exits_at_once(tiny_run, tmp_path):
    run = tiny_run.but(TWO | ENDLESS)
    with stepping(run, env=with_fault(tmp_path, 0, "checkpoint:1:linger")) as live:
        for _ in range(2):
            time.sleep(1)
            os.killpg(live.command.pid, signal.SIGINT)
        assert live.command.wait(2) == 130
    assert run.checkpoints == []


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rank", "fault", "status", "message"),
    [
        (1, "drafter:5:raise", 1, "in process 1: drafter-"),
        (1, "sum:5:kill", 1, "in process 1: it was killed by signal 9"),
        (0, "sum:5:kill", 1, "in process 0: it was killed by signal 9"),
        (1, "sum:5:sigterm", 143, "stopped by SIGTERM: step 3 is saved"),
    ],
)
def test_one_process_that_fails_gives_one_error(tiny_run, tmp_path, rank, fault, status, message):
    run = tiny_run.but(TWO)
    command = run.start(env=with_fault(tmp_path, rank, fault))
    out, err = command.communicate()
    assert (command.returncode, out, err.count("error: ")) == (status, "", 1), err
    assert err.splitlines()[-1].startswith(f"error: {message}") and "Traceback" not in err
    if (rank, status) == (1, 1):
        assert run.summary["error"].startswith(message)
        assert ("injected fault" in (run.out / "traceback.txt").read_text()) == ("raise" in fault)


def test_another_tools_failed_summary_does_not_get_our_error(tmp_path):
    theirs = b'{"status": "failed"}'
    (tmp_path / "summary.json").write_bytes(theirs)
    RunFolder(tmp_path).correct_failure("ours", "our traceback")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [theirs]


@pytest.mark.slow
def test_bad_data_is_refused_once_before_the_processes_start(tiny_run, cli, tmp_path):
    done = cli(*Run(tiny_run.target, tmp_path / "absent.jsonl", tiny_run.out, TWO).arguments)
    assert (done.status, done.err.count("absent.jsonl"), "in process" in done.err) == (2, 1, False)


@pytest.mark.slow
def test_the_api_has_the_answers_written_once_and_trains_in_two(tiny_run, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}."} for n in range(20)])
    changes = {"generate.max_new_tokens": 24, "data.holdout": 2, "train.step_tokens": 300}
    one = Run(tiny_run.target, prompts, tmp_path / "one", changes).train()
    two = one.but(TWO, tmp_path / "two")
    result = api.train(target=two.target, data=prompts, out=two.out, settings=two.values)
    written = (two.out / "answers.jsonl.journal").read_bytes().count(b'"reply":')
    assert (result.steps, written) == (8, 20)
    assert all(len(line["slots_by_rank"]) == 2 for line in two.lines if "loss" in line)
    assert two.losses == pytest.approx(one.losses, rel=1e-5)


@pytest.mark.slow
def test_two_processes_resume_a_run_of_the_first_release(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(surface.FIXTURES, tmp_path / "release"))
    done = cli(*surface.STOPPED, "--out", "stopped", "--set", "workers.processes=2")
    assert done.status == 0 and "resuming after step 4" in done.err, done.err
    expected = orjson.loads((surface.FIXTURES / "expected.json").read_bytes())["losses"]["stopped"]
    assert surface.losses("stopped") == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_plan_and_warmup_name_the_bundle_that_the_processes_use(tiny_run, cli):
    lanes = {"workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
    run = tiny_run.but(TWO | lanes | {"compile.enabled": True})
    key = cli("warmup", *run.settings, "--json").json["key"]
    assert cli("plan", *run.settings, "--json").json["key"] == key
    trained = cli(*run.but({"cache.require": True}).arguments, "--json").json
    assert (trained["cache"], trained["compiles_after_warmup"]) == ("hit", 0)


def test_under_torchrun_the_key_must_agree(tiny_run, cli, monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1")
    done = cli(*tiny_run.but(TWO).arguments)
    assert (done.status, "torchrun started 1 on this machine" in done.err) == (2, True)
    assert cli("plan", *tiny_run.settings, "--json").json["processes"] == 1


def test_the_view_gets_the_devices_of_every_process(caplog):
    relay = Relay(gpus_each=2)
    with caplog.at_level(logging.DEBUG, "asyncdflash"):
        for rank in (1, 0):
            monitor = {"event": "monitor", "gpus": {"cuda:1": {"memory_gb": rank}}}
            monitor["workers"] = {"target-0": {"device": "cuda:1"}}
            extra = {"entries": [{"step": 1, "loss": rank}, monitor]}
            about = {"name": "asyncdflash.outputs.metrics", "levelno": logging.DEBUG}
            relay.show("train", rank, logging.makeLogRecord(about | extra))
    (_,), (step, merged) = (record.entries for record in caplog.records)
    assert step["loss"] == 0
    assert merged["gpus"] == {"cuda:1": {"memory_gb": 0}, "cuda:3": {"memory_gb": 1}}
    assert [seen["device"] for seen in merged["workers"].values()] == ["cuda:1", "cuda:3"]


@pytest.fixture
def plan(cli, tmp_path, monkeypatch):
    """`plan` for Qwen3-8B, on cards that NVML lists as (name, GiB)."""
    qwen3_8b().save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def run(cards, *settings):
        sizes = [SimpleNamespace(total=gb * 2**30, free=(gb - 0.5) * 2**30) for _, gb in cards]
        calls = {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetCount": lambda: len(cards),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetUUID": lambda index: f"GPU-{index}",
            "nvmlDeviceGetName": lambda index: cards[index][0],
            "nvmlDeviceGetMemoryInfo": sizes.__getitem__,
        }
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, name, call)
        return cli("plan", "--target", tmp_path, *(f"--set={one}" for one in settings), "--json")

    return run


def test_the_count_follows_the_host_cost_and_the_cards_rate(plan, monkeypatch):
    def count(name, host_ms):
        for layer in ("COMPILED_TARGET_LAYER_MS", "DRAFTER_LAYER_MS"):
            monkeypatch.setattr(f"asyncdflash.plan.placement.{layer}", 0)
        monkeypatch.setattr("asyncdflash.plan.placement.FIXED_MS", host_ms)
        return plan([(name, 140)] * 8).json["processes"]

    # A micro-batch takes about a third of a second on an H100, and a second on an A100.
    assert [count(H100, host_ms) for host_ms in (20, 50, 100, 500)] == [1, 2, 4, 8]
    assert count("NVIDIA A100-SXM4-80GB", 50) == 1


def test_the_plan_shows_every_card_with_the_memory_of_its_own_process(plan):
    one, four = (plan([(H100, 140)] * 8, f"workers.processes={n}").json for n in (1, 4))
    assert one["workers"] == four["workers"] and list(one["devices"]) == list(four["devices"])
    assert four["devices"]["cuda:7"]["drafter_gb"] > one["devices"]["cuda:7"]["drafter_gb"] + 4


def test_a_count_whose_share_does_not_fit_is_never_the_default(plan, monkeypatch):
    monkeypatch.setattr("asyncdflash.plan.placement.FIXED_MS", 1e4)
    chosen = plan([(H100, 24)] * 8).json
    assert chosen["processes"] < 8 and "would lack memory" in chosen["why_processes"]
    assert all(device["needed_gb"] <= 24 for device in chosen["devices"].values())
    assert plan([(H100, 80)] * 8, "workers.drafters=cuda:0").json["processes"] == 1
    assert plan([(H100, 80), (H100, 96)]).json["processes"] == 1


@pytest.mark.parametrize(
    ("size", "settings", "message"),
    [
        (80, ["workers.processes=3"], "workers.processes = 3 cannot share 4 GPUs evenly"),
        (24, ["workers.processes=4"], "with workers.processes = 4, this run does not fit"),
        (80, ["workers.processes=2", "workers.drafters=cuda:3"], "name the devices of one process"),
    ],
)
def test_a_count_that_cannot_work_is_refused(plan, size, settings, message):
    done = plan([(H100, size)] * 4, *settings)
    assert (done.status, message in done.err) == (2, True), done.err


def test_several_processes_follow_one_clock_and_can_go_on(tiny_run, cli, tmp_path):
    """With too few minutes to start, the clock's every decision is the least that it allows."""
    tiny_run.data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": str(n)} for n in range(50)])
    keys = TWO | {"data.regenerate": None, "generate.max_new_tokens": 8, "train.steps": None}
    assert cli(*tiny_run.but(keys).arguments, "--minutes", 0.001, "--json").json["steps"] == 3
    assert len((tiny_run.out / "answers.jsonl").read_bytes().splitlines()) == 20
    longer = tiny_run.but(keys | {"train.steps": 6})
    assert cli(*longer.arguments, "--minutes", 30, "--json").json["steps"] == 6
    assert all(len(line["slots_by_rank"]) == 2 for line in longer.lines if "loss" in line)
