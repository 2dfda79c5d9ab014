import platform
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import orjson
import pytest
import torch

import asyncdflash
from asyncdflash.compile import key as key_module
from asyncdflash.compile.key import machine_fields
from asyncdflash.plan.planner import make_plan
from asyncdflash_cache import key_of
from tests.runs import Run
from tests.targets import save_tiny_target, tiny_config


@pytest.fixture
def run(tiny_run):
    return tiny_run.but({"compile.enabled": True})


def key(run):
    return key_of(make_plan(run.config).key_fields())


def with_target(run, folder):
    return Run(folder, run.data, run.out).but(run.values)


@pytest.mark.parametrize(
    "change",
    [
        {"target.dtype": "bfloat16"},
        {"drafter.kind": "dflash"},
        {"drafter.layers": 3},
        {"drafter.block_size": 4},
        {"drafter.mlp_size": 48},
        {"drafter.target_layers": [0]},
        {"data.max_length": 999},
        {"train.micro_tokens": 999},
        {"train.anchors": 200},
        {"compile.target": False},
    ],
    ids=str,
)
def test_settings_that_change_the_key(run, change):
    assert key(run.but(change)) != key(run)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_size": 64},
        {"vocab_size": 300},
        {"intermediate_size": 48},
        {"num_key_value_heads": 4},
        {"head_dim": 32},
        {"rms_norm_eps": 1e-3},
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"final_logit_softcapping": 30.0},
        {"logit_scale": 0.5},
    ],
    ids=str,
)
def test_sizes_and_constants_of_the_target_change_the_key(run, tmp_path, change):
    tiny_config(**change).save_pretrained(tmp_path)
    assert key(with_target(run, tmp_path)) != key(run)


MACHINES = {
    "torch": lambda patch: patch.setattr(torch, "__version__", "2.99.0"),
    "python": lambda patch: patch.setattr(platform, "python_version", lambda: "3.99.0"),
    "libc": lambda patch: patch.setattr(platform, "libc_ver", lambda: ("musl", "1")),
    "system": lambda patch: patch.setattr(platform, "machine", lambda: "riscv64"),
    "transformers": lambda patch: patch.setattr("importlib.metadata.version", lambda _: "9"),
    "instruction set": lambda patch: patch.setattr(
        torch.backends.cpu, "get_cpu_capability", lambda: "OTHER"
    ),
    "threads": lambda patch: patch.setattr(torch, "get_num_threads", lambda: 512),
    "matmul precision": lambda patch: patch.setattr(
        torch, "get_float32_matmul_precision", lambda: "high"
    ),
    "deterministic": lambda patch: patch.setattr(
        torch, "are_deterministic_algorithms_enabled", lambda: True
    ),
    "TORCHINDUCTOR_MAX_AUTOTUNE": lambda patch: patch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "1"),
}


@pytest.mark.parametrize("field", MACHINES)
def test_each_field_of_the_machine_changes_the_key(run, monkeypatch, field):
    before = make_plan(run.config).key_fields()
    MACHINES[field](monkeypatch)
    after = make_plan(run.config).key_fields()
    assert {name for name in after if after[name] != before.get(name)} == {field}


def test_the_source_of_compiled_code_changes_the_key_and_its_path_does_not(
    run, tmp_path, monkeypatch
):
    before = key(run)
    copy = shutil.copytree(Path(asyncdflash.__file__).parent, tmp_path / "package")
    monkeypatch.setattr(key_module, "__file__", str(copy / "compile" / "key.py"))
    (copy / "train.py").write_text("")
    assert key(run) == before
    (copy / "model" / "drafter" / "layers.py").write_text("")
    assert key(run) != before


def test_on_gpus_the_kind_of_card_counts_and_their_number_and_indices_do_not(run, monkeypatch):
    plan = make_plan(run.config)

    def key_on(devices, name="H100", multiprocessors=132, threads=1, triton="3.5"):
        card = SimpleNamespace(name=name, major=9, minor=0, multi_processor_count=multiprocessors)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
        monkeypatch.setattr(
            "importlib.metadata.version", lambda p: triton if p == "triton" else "1"
        )
        placement = replace(plan.placement, targets=devices, drafters=devices)
        return key_of(replace(plan, placement=placement, cores=threads).key_fields())

    one = key_on(["cuda:0"])
    assert one == key_on(["cuda:1"]) == key_on(["cuda:0", "cuda:1"], threads=64)
    changes = [{"name": "H200"}, {"multiprocessors": 60}, {"triton": "3.6"}]
    assert len({one, *(key_on(["cuda:0"], **change) for change in changes)}) == 4


def test_what_does_not_change_the_code_is_a_real_hit(run, tmp_path, monkeypatch, cli):
    warmed = cli("warmup", *run.settings, "--json").json
    tuned = save_tiny_target(tmp_path / "tuned", seed=1, eos_token_id=[2, 3], use_cache=False)
    config = orjson.loads((tuned / "config.json").read_bytes())
    (tuned / "config.json").write_bytes(orjson.dumps(config | {"trained_by": "a tool"}))
    changes = {"seed": 5, "train.lr": 0.5, "train.steps": 2, "train.step_tokens": 99}
    changes |= {"train.gamma": 1.5, "train.checkpoint_activations": True, "data.limit": 9}
    changes |= {"drafter.mask_token_id": 77, "drafter.sliding_window": 20, "cache.require": True}
    changes |= {"train.loss": "decay", "train.optimizer": "muon", "train.vocabulary": "full"}
    changes |= {"train.keep_features_gb": 0.0, "drafter.selector_rank": 8}
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_API_KEY", "sesame")
    monkeypatch.setattr(platform, "node", lambda: "elsewhere")

    other = with_target(run, tuned).but(changes)

    assert key(other) == warmed["key"]
    assert other.train().summary["cache"] == "hit"
    assert other.summary["compiles_after_warmup"] == 0


def test_a_variables_text_changes_the_key_and_is_not_published(monkeypatch):
    seen = []
    for value in ("open sesame", "shut sesame"):
        monkeypatch.setenv("TRITON_LOGIN", value)
        seen.append(machine_fields(["cpu"], 1))
    assert seen[0] != seen[1] and "sesame" not in str(seen)
