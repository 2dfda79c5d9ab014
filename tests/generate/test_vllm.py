"""Our side of the vLLM engine, and of writing in several processes."""

import os
import sys
import time
from pathlib import Path

import psutil
import pytest

from asyncdflash.config import load_config
from asyncdflash.generate import engines
from asyncdflash.generate.engines import vllm_engine, vllm_process
from asyncdflash.generate.engines.vllm_engine import cards_per_copy
from asyncdflash.model.target.spec import TargetSpec
from tests.generate.rows import read_rows, write_rows
from tests.runtime.test_cluster import finish, free_port, torchrun
from tests.targets import tiny_config

PROMPTS = [{"prompt": f"Question {n}"} for n in range(12)]


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(pids):
    try:
        return [p for p in pids if psutil.pid_exists(p) and psutil.Process(p).status() != "zombie"]
    except psutil.NoSuchProcess:
        return alive(pids)


class StandIn:
    def __init__(self, folder):
        self.notes, self.python = folder / "notes", folder / "python"
        path = Path(__file__).with_name("stand_in")
        self.python.write_text(f'#!/bin/sh\nPYTHONPATH="{path}" exec "{sys.executable}" "$@"\n')
        self.python.chmod(0o755)

    @property
    def pids(self):
        return [int(line[4:]) for line in self.notes.read_text().splitlines() if "pid" in line]

    @property
    def answered(self):
        return [line for line in self.notes.read_text().splitlines() if "pid" not in line]


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN", str(tmp_path / "notes"))
    return StandIn(tmp_path)


@pytest.fixture
def run(tiny_run, vllm, tmp_path):
    tiny_run.data = write_rows(tmp_path / "prompts.jsonl", PROMPTS)
    return tiny_run.but({"generate.engine": "vllm", "generate.python": str(vllm.python)})


def test_a_killed_run_leaves_no_process_and_repeats_no_answer(run, vllm):
    journal = run.out / "answers.jsonl.journal"
    with run.start(env=os.environ | {"STAND_IN_HANGS_AFTER": "5"}) as process:
        try:
            until(lambda: journal.exists() and journal.read_bytes().count(b"reply") == 5)
            started = [one.pid for one in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.kill()
    assert {*vllm.pids} < {*started}
    until(lambda: not alive(started), 30)
    assert run.train().summary["status"] == "finished"
    assert vllm.answered == [f"{n}.1" for n in range(12)] and not alive(vllm.pids)


def test_its_errors_are_passed_on(cli, run, vllm, monkeypatch, tmp_path):
    monkeypatch.setenv("STAND_IN_FAILS", "1")
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    done = cli(*run.arguments)
    assert done.status == 1 and "ValueError: no room for the keys and values" in done.err
    assert "Loading" in next(tmp_path.glob("vllm-*.log")).read_text() and not alive(vllm.pids)
    missing = cli(*run.but({"generate.python": str(tmp_path / "none")}).arguments)
    assert missing.status == 2 and "generate.python" in missing.err


def test_each_group_of_cards_gets_a_copy_and_a_share(run, vllm, monkeypatch, tmp_path):
    started, real = [], vllm_process.Copy

    def start(python, options, cards, *others):
        started.append((options["tensor_parallel_size"], cards))
        return real(python, options, cards, *others)

    size = (run.target / "model.safetensors").stat().st_size
    card = type("Card", (), {"total_memory": size})
    for module in vllm_engine, engines:
        monkeypatch.setattr(module, "cards_of", lambda workers: [0, 1, 2, 3])
    monkeypatch.setattr(vllm_process, "visible_names", lambda: ["4", "5", "6", "7"])
    monkeypatch.setattr(vllm_engine.torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setattr(vllm_process, "Copy", start)
    monkeypatch.setattr(vllm_engine, "AHEAD", 2)
    run.but({"generate.engine": "auto"}).train()
    assert started == [(2, ["4", "5"]), (2, ["6", "7"])]
    assert len(vllm.answered) == len(read_rows(run.out / "answers.jsonl")) == 12


@pytest.mark.parametrize(
    ("weights", "heads", "cards", "each"),
    [(16, 32, 8, 1), (64, 64, 8, 2), (141, 64, 8, 4), (141, 64, 3, 2), (141, 96, 6, 4)],
)
def test_a_target_spans_the_fewest_cards_that_hold_it(weights, heads, cards, each):
    target = TargetSpec.of(tiny_config(num_attention_heads=heads, hidden_size=heads))
    assert cards_per_copy(weights, 80, target, cards) == each


@pytest.mark.parametrize(("kv_heads", "each"), [(8, 4), (6, 2), (1, 4)])
def test_the_cards_of_a_copy_also_share_the_heads_of_keys_and_values_evenly(kv_heads, each):
    config = tiny_config(num_attention_heads=96, hidden_size=96, num_key_value_heads=kv_heads)
    assert cards_per_copy(141, 80, TargetSpec.of(config), 6) == each


def test_with_no_vllm_the_cost_on_a_gpu_is_said_once(cli, run, monkeypatch):
    monkeypatch.setattr(engines, "python_with_vllm", lambda named: None)
    monkeypatch.setattr(engines, "cards_of", lambda workers: [0])
    assert "lacks; install vLLM" in " ".join(cli(*run.arguments).err.split())
    auto = run.but({"generate.engine": "auto", "generate.max_new_tokens": 4})
    assert " ".join(cli(*auto.arguments).err.split()).count("times as long as vLLM") == 1
    with pytest.raises(engines.InputError, match="drop one"):
        engines.engine_for(
            load_config(None, ["generate.engine=vllm", "generate.endpoint=x"]), None, None
        )


@pytest.mark.slow
def test_under_torchrun_every_process_writes(run, vllm):
    statuses, (err,) = finish([torchrun(run, free_port(), "--nproc-per-node", "2")])
    assert statuses == [0], err
    assert len(vllm.pids) == 4 and not alive(vllm.pids)
    assert sorted(vllm.answered) == sorted(f"{n}.1" for n in range(12))
    rows = read_rows(run.out / "answers.jsonl")
    assert [row["messages"][0]["content"] for row in rows] == [row["prompt"] for row in PROMPTS]


@pytest.mark.slow
def test_two_processes_write_what_one_does_and_share_a_failure(run, tmp_path, monkeypatch):
    local = run.but({"generate.engine": "transformers", "generate.max_new_tokens": 12})
    statuses, (err,) = finish([torchrun(local, free_port(), "--nproc-per-node", "2")])
    assert statuses == [0], err
    alone = local.but(out=tmp_path / "alone").train()
    assert read_rows(local.out / "answers.jsonl") == read_rows(alone.out / "answers.jsonl")

    monkeypatch.setenv("STAND_IN_FAILS_AT", "1.1")  # The second process has the second prompt.
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    failing = run.but(out=tmp_path / "failing")
    statuses, (err,) = finish([torchrun(failing, free_port(), "--nproc-per-node", "2")])
    assert statuses == [1] and failing.summary["error"].startswith("in process 1: vLLM"), err
