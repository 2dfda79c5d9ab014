"""Qwen3-8B's shape with the default recipe on one pretend H100: memory, and the rare paths."""

import subprocess
import sys
from collections import Counter

import orjson
import pytest

from benchmarks.shapes import hybrid_27b, qwen3_8b
from tests.pretend.hollow import save_hollow
from tests.pretend.machine import ROOT, environment, rehearse
from tests.runs import Run, chat, write_rows

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

GIB = 2**30
ADAMW = {"train.optimizer": "adamw", "train.vocabulary": "full"}  # which take more memory


@pytest.fixture
def run(tmp_path):
    target = save_hollow(qwen3_8b(), tmp_path / "target")
    run = Run(target, ROOT / "configs/quickstart/answers.jsonl", tmp_path / "run")
    run.values = {"drafter.mask_token_id": 3, "data.holdout": 0, "train.steps": 5}
    run.values |= {"train.step_tokens": 32768, "train.first_block_size": 16}  # as with much data
    return run


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"compile.enabled": False},
        {"train.checkpoint_activations": True},
        {"drafter.kind": "dspark", "train.objective": "l1"},
        {"drafter.kind": "lilicorr", "train.objective": "lk"},
    ],
    ids=["default", "uncompiled", "recomputed", "dspark", "lilicorr"],
)
def test_the_plan_leaves_room_beside_the_allocators_peak_and_no_more_than_that(run, changes):
    run = run.but(changes and changes | ADAMW)
    command = [sys.executable, "-m", "asyncdflash_cli", "plan", *run.settings, "--json"]
    card = orjson.loads(subprocess.check_output(command, env=environment()))["devices"]["cuda:0"]
    steps, _ = rehearse(run.arguments, "--stop-after", 3)
    peak = steps[-1]["peak_reserved"][0] / GIB
    print(f"planned {card['needed_gb']} GiB, peak {peak:.1f} GiB")
    assert peak + 2 <= card["needed_gb"] <= min(1.15 * peak, card["free_gb"])


@pytest.mark.parametrize("changes", [{}, {"compile.target": False}], ids=["whole", "in pieces"])
def test_conversations_of_32768_tokens_train_within_the_plan(run, changes, tmp_path):
    rows = [chat("ab"[n % 2] * asked, "c" * 40000) for n, asked in enumerate((9, 20000, 32000, 70))]
    run.data = write_rows(tmp_path / "long.jsonl", [*rows, chat("d" * 5000, "e" * 9000)])
    run = run.but({"data.max_length": 32768, **changes} | ADAMW)
    command = [sys.executable, "-m", "asyncdflash_cli", "plan", *run.settings, "--json"]
    card = orjson.loads(subprocess.check_output(command, env=environment()))["devices"]["cuda:0"]
    steps, printed = rehearse(run.arguments, "--stop-after", 5)
    peak = steps[-1]["peak_reserved"][0] / GIB
    print(f"planned {card['needed_gb']} GiB, peak {peak:.1f} GiB")
    assert peak + 2 <= card["needed_gb"] <= card["free_gb"]
    assert max(line.get("tokens", 0) for line in run.lines) > 32000
    assert not run.events("out_of_memory") and "met a shape that warmup did not" not in printed
    assert not any(Counter(step["counts"])["module loaded"] for step in steps[1:])


def test_running_out_of_memory_is_replayed_with_no_compile(run):
    steps, printed = rehearse(run.arguments, "--stop-after", 4, "--leave", 12)
    assert printed.count("Replaying in smaller micro-batches") >= 1
    assert run.events("out_of_memory") and run.steps[:3] == [1, 2, 3]
    assert not any(Counter(step["counts"])["module loaded"] for step in steps[1:])


def test_the_held_out_pass_a_checkpoint_and_the_export(run):
    """It takes 20 GB of host memory, and as much disk."""
    run = run.but({"data.holdout": 2, "train.steps": 2})
    rehearse(run.arguments)
    assert (run.summary["status"], run.summary["compiles_after_warmup"]) == ("finished", 0)
    assert run.events("holdout") and run.checkpoints == [2]
    assert (run.out / "drafter/model.safetensors").stat().st_size > 2e9


def test_a_hybrid_target_says_once_what_it_lacks(run, tmp_path):
    config = hybrid_27b()
    config.num_hidden_layers, config.layer_types = 8, config.layer_types[:8]
    run.target = save_hollow(config, tmp_path / "hybrid")
    run = run.but({"drafter.layers": 2, "train.step_tokens": 4096})
    _, printed = rehearse(run.arguments, "--stop-after", 2)
    assert printed.count("flash-linear-attention is not installed") == 1
