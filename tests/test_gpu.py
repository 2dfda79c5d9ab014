"""`make test-gpu`. Targets are built from configs, so nothing is downloaded."""

import orjson
import pytest
import torch

from asyncdflash.plan.planner import make_plan
from asyncdflash.runtime import devices
from tests.faults import inject
from tests.runs import Run, broken_at, chat, write_chats, write_rows
from tests.targets import save_letter_target, save_tiny_target

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "initializer_range": 0.05}


def on(targets, drafters):
    return {"workers.targets": targets, "workers.drafters": drafters, "compile.enabled": True}


ONE = on(["cuda:0"], ["cuda:0"])


@pytest.fixture(scope="module")
def on_cpu(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpu")
    target = save_tiny_target(folder / "target", "qwen3", **SIZES)
    changes = {"train.steps": 30, "train.step_tokens": 1500, "train.lr": 1e-3, "train.anchors": 64}
    changes |= {"train.micro_tokens": 512, "data.holdout": 2}
    return Run(target, write_chats(folder / "chats.jsonl", 80), folder / "cpu", changes).train()


def test_three_drafters_and_two_targets_on_one_gpu_with_flex_and_checkpointing(on_cpu, tmp_path):
    changes = on(["cuda:0"] * 2, ["cuda:0"] * 3) | {"train.checkpoint_activations": True}
    run = on_cpu.but(changes, tmp_path).train()
    assert run.summary["compiles_after_warmup"] == 0
    assert run.losses == pytest.approx(on_cpu.losses, rel=0.03)
    assert run.events("monitor")[-1]["gpus"]["cuda:0"]["memory_gb"] > 0


def test_a_bundle_hits_in_another_process(on_cpu, tmp_path):
    here = on_cpu.but(ONE, tmp_path / "here").train()
    there = on_cpu.but(ONE | {"cache.require": True}, tmp_path / "there")
    _, err = there.start().communicate()
    assert there.summary["cache"] == "hit", err
    assert there.losses == pytest.approx(here.losses, rel=0.01)


@pytest.mark.parametrize("compiled", [True, False])
def test_float32_equals_the_cpu(on_cpu, tmp_path, compiled):
    run = on_cpu.but(ONE | {"target.dtype": "float32", "compile.enabled": compiled}, tmp_path)
    assert run.train().losses == pytest.approx(on_cpu.losses, rel=2e-3)


@pytest.mark.parametrize(
    "recipe",
    [
        {"train.optimizer": "muon"},
        {"drafter.kind": "dflash", "train.loss": "decay", "train.vocabulary": "full"},
        {"train.keep_features_gb": 0.0, "train.first_block_size": 3},
        {"drafter.sliding_window": 24, "drafter.sliding_layers": [0]},
        {"train.objective": "kl"},
        {"drafter.kind": "dspark", "train.objective": "l1"},
        {"drafter.kind": "lilicorr", "train.objective": "lk"},
    ],
    ids=lambda recipe: "-".join(map(str, recipe.values())),
)
def test_each_option_follows_the_cpu(on_cpu, tmp_path, recipe):
    expected = on_cpu.but(recipe, tmp_path / "cpu").train()
    run = on_cpu.but(recipe | ONE, tmp_path / "gpu").train()
    assert run.summary["compiles_after_warmup"] == 0
    assert run.losses == pytest.approx(expected.losses, rel=0.05)


@pytest.mark.parametrize("family", ["gemma3_text", "qwen3_moe", "gpt_oss", "qwen3_5_text"])
def test_each_family_follows_the_cpu(on_cpu, tmp_path, family):
    expected = on_cpu.but(out=tmp_path / "cpu")
    expected.target = save_tiny_target(tmp_path / "target", family, **SIZES)
    run = expected.but(ONE, tmp_path / "gpu").train()
    assert run.summary["compiles_after_warmup"] == 0
    assert run.losses == pytest.approx(expected.train().losses, rel=0.05)


def test_a_run_goes_on_from_its_checkpoint(on_cpu, tmp_path):
    whole = on_cpu.but(ONE | {"train.checkpoint_every": 10}, tmp_path / "whole").train()
    resumed = broken_at(whole.but(out=tmp_path / "resumed"), 15).train()
    assert resumed.events("resume")
    assert resumed.losses == pytest.approx(whole.losses, rel=0.01)


def test_the_answers_in_float32_are_those_of_the_cpu(on_cpu, tmp_path):
    target = save_letter_target(tmp_path / "target")
    changes = {"data.regenerate": True, "generate.max_new_tokens": 24, "train.steps": 3}
    changes |= {"generate.engine": "transformers", "target.dtype": "float32"}
    expected = Run(target, on_cpu.data, tmp_path / "cpu", changes).train()
    run = expected.but(ONE | {"compile.enabled": False}, tmp_path / "gpu").train()
    assert answers_of(run) == answers_of(expected)
    assert run.losses == pytest.approx(expected.losses, rel=2e-3)


def answers_of(run):
    rows = (run.out / "answers.jsonl").read_bytes().splitlines()
    return [orjson.loads(row)["messages"] for row in rows]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize(
    ("targets", "reduce"),
    [(["cuda:1"], "copies"), (["cuda:0", "cuda:1"], "nccl"), (["cuda:0+cuda:1"], "copies")],
)
def test_two_gpus(on_cpu, tmp_path, targets, reduce):
    changes = on(targets, ["cuda:0", "cuda:1"]) | {"workers.reduce": reduce}
    run = on_cpu.but(changes, tmp_path).train()
    assert run.summary["compiles_after_warmup"] == 0
    assert run.losses == pytest.approx(on_cpu.losses, rel=0.03)


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """A run whose micro-batches are full, and whose activations outweigh the rest."""
    folder = tmp_path_factory.mktemp("large")
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128, "vocab_size": 32768}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 8, "initializer_range": 0.02}
    target = save_tiny_target(folder / "target", "qwen3", **sizes)
    data = write_rows(folder / "chats.jsonl", [chat(str(i), "word " * 300) for i in range(64)])
    changes = {"data.max_length": 1024, "train.micro_tokens": 4096, "train.step_tokens": 16384}
    changes |= {"train.anchors": 256, "train.steps": 5, "train.lr": 1e-4}
    return Run(target, data, folder / "run", ONE | changes).train()


def test_the_plans_estimate_is_within_15_percent_of_the_real_peak(large, tmp_path):
    devices.release_memory()
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    large.but(out=tmp_path).train()
    plan = make_plan(large.config)
    estimate = plan.placement.needs(plan.costs)["cuda:0"].tensors
    assert estimate == pytest.approx(torch.cuda.max_memory_allocated() - before, rel=0.15)


def test_a_real_out_of_memory_is_replayed(large, tmp_path, monkeypatch):
    def cap(*_):
        peak, now = torch.cuda.max_memory_allocated(), torch.cuda.memory_allocated()
        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction((now + 0.6 * (peak - now)) / total)

    devices.release_memory()
    torch.cuda.reset_peak_memory_stats()
    inject("sum", 2, cap, monkeypatch.setattr)
    try:
        run = large.but(out=tmp_path).train()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert run.summary["out_of_memory_replays"] > 0
    assert run.summary["compiles_after_warmup"] == 0
    assert run.losses == pytest.approx(large.losses, rel=0.01)
