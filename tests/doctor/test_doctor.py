"""`doctor` and `--version`. The GPU cases mock NVML, and `tests/pretend` has the rest."""

import dataclasses
import importlib.metadata
import os
import socket
import subprocess
import sys
import time
from types import SimpleNamespace

import orjson
import psutil
import pynvml
import pytest
import torch
import transformers

from asyncdflash.doctor import machine, steps
from asyncdflash.doctor.steps import on_device, save_target, take_steps
from asyncdflash.plan.gpus import Gpu
from asyncdflash.training.optimiser import Shard
from benchmarks.shapes import qwen3_8b
from tests.runs import ROOT

on_a_cpu = pytest.mark.skipif(torch.cuda.is_available(), reason="it describes a host with no GPU")


def checks_of(done):
    return {
        check.pop("name"): SimpleNamespace(**check) for check in orjson.loads(done.out)["checks"]
    }


@pytest.fixture
def quick(cli, monkeypatch):
    """`doctor` on a machine with no compiler, which takes no steps."""
    monkeypatch.setenv("CXX", "absent++")

    def run(*arguments):
        done = cli("doctor", *arguments, "--json")
        assert done.status == 1, done.err
        return checks_of(done)

    return run


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    config = on_device(save_target(None, tmp_path_factory.mktemp("made-up")), "cpu", False)
    return config, take_steps(config)


@on_a_cpu
@pytest.mark.slow
def test_this_machine_passes_with_no_network(cli, monkeypatch):
    monkeypatch.delattr(socket, "getaddrinfo")
    done = cli("doctor", "--json")
    checks = checks_of(done)
    assert done.status == 0, done.out
    passed = [name for name, check in checks.items() if check.status == "passed"]
    assert passed == ["versions", "compiler", "memory", "disk", "steps on cpu"]
    assert checks.keys() - passed == {"driver", "cards", "peer access"}
    assert "Warning" not in checks["steps on cpu"].detail


def test_an_update_that_does_nothing_is_found(reference, monkeypatch):
    config, expected = reference
    monkeypatch.setattr(Shard, "update", lambda *_: None)
    found = dataclasses.replace(take_steps(config), dtype="bfloat16", gradients=expected.gradients)
    assert steps.compare("steps", found, expected).status == "failed"


@pytest.mark.parametrize("factor", [0.5, float("nan")])
def test_one_small_tensor_with_wrong_gradients_is_named(reference, factor):
    expected, name = reference[1], "layers.1.self_attn.k_norm.weight"
    gradients = expected.gradients | {name: expected.gradients[name] * factor}
    found = dataclasses.replace(expected, dtype="bfloat16", gradients=gradients)
    check = steps.compare("steps", found, expected)
    assert (check.status, name in check.detail) == ("failed", True)


@pytest.mark.parametrize(
    ("fault", "told"),
    [("os.abort()", "killed by signal 6"), ("time.sleep(60)", "did not end within 1 seconds")],
)
def test_a_crash_or_a_hang_is_a_failed_check(reference, tmp_path, monkeypatch, fault, told):
    (tmp_path / "sitecustomize.py").write_text(f"import os, time; {fault}")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(steps, "_MOST_SECONDS", 1 if "sleep" in fault else 60)
    before = set(psutil.Process().children())
    (check,) = steps.check_steps(*reference, ["cpu"], tmp_path)
    assert (check.status, told in check.detail) == ("failed", True), check
    assert set(psutil.Process().children()) <= before


@on_a_cpu
def test_an_error_in_the_steps_is_a_failed_check_with_its_message(reference, tmp_path):
    config, expected = reference
    broken = config.changed(target={"model": str(tmp_path)})
    (check,) = steps.check_steps(broken, expected, ["cpu"], tmp_path)
    assert check.status == "failed" and "config.json" in check.detail, check
    assert "their process" not in check.detail


def test_each_failure_names_its_cure(quick, tmp_path, monkeypatch):
    qwen3_8b().save_pretrained(tmp_path)
    real = importlib.metadata.version
    monkeypatch.setattr(
        importlib.metadata, "version", lambda name: "4.0" if name == "transformers" else real(name)
    )
    monkeypatch.setenv("ASYNCDFLASH_CACHE_DIR", str(tmp_path / "config.json" / "cache"))
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=2**34))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=2**32))
    checks = quick("--target", tmp_path)
    cures = {
        "versions": ["pip install 'transformers>="],
        "compiler": ["absent++ was not found", "apt-get install g++"],
        "memory": ["the host has 16.0 GB free", "a smaller drafter"],
        "disk": ["ASYNCDFLASH_CACHE_DIR", "--out"],
    }
    assert {name for name, check in checks.items() if check.status == "failed"} == cures.keys()
    assert all(cure in checks[name].detail for name in cures for cure in cures[name]), checks
    assert checks["steps on cpu"].status == "skipped"
    assert [quick()[name].status for name in ("memory", "disk")] == ["passed", "failed"]


@on_a_cpu
def test_a_gpu_that_torch_cannot_use_fails_and_so_does_a_run_too_large(
    quick, tmp_path, monkeypatch
):
    qwen3_8b().save_pretrained(tmp_path)
    calls = {
        "nvmlInit": None,
        "nvmlSystemGetCudaDriverVersion": 12020,
        "nvmlSystemGetDriverVersion": "535.54",
        "nvmlDeviceGetCount": 1,
        "nvmlDeviceGetHandleByIndex": 0,
        "nvmlDeviceGetUUID": "GPU-0",
        "nvmlDeviceGetName": "NVIDIA A2",
        "nvmlDeviceGetMemoryInfo": SimpleNamespace(total=2**34, free=2**34),
    }
    for name, value in calls.items():
        monkeypatch.setattr(pynvml, name, lambda *_, value=value: value)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    checks = quick("--target", tmp_path)
    assert (checks["driver"].status, checks["plan"].status) == ("failed", "failed")
    assert "driver 535.54, for CUDA up to 12.2" in checks["driver"].detail
    assert "this run does not fit" in checks["plan"].detail

    def mismatched():
        raise pynvml.NVMLError(pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(pynvml, "nvmlInit", mismatched)
    assert "Restart the machine" in quick()["driver"].detail


@pytest.mark.parametrize(
    ("capability", "told"),
    [((7, 5), "has no bf16"), ((8, 9), "cuda:0 X (sm_89)"), ((12, 0), "has no kernels")],
)
def test_a_card_needs_bf16_and_kernels(monkeypatch, capability, told):
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90"])
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    check = machine.check_gpus({"cuda:0": Gpu("X", 0, 0)})
    assert told in check.detail and (check.status == "passed") == (capability == (8, 9))


@pytest.mark.parametrize("target", ["nobody/nothing", "./absent/folder"])
def test_a_target_that_is_not_here_is_refused_and_not_fetched(cli, monkeypatch, target):
    monkeypatch.delattr(socket, "getaddrinfo")
    done = cli("doctor", "--target", target)
    assert (done.status, "doctor uses no network" in done.err) == (2, True), done.err


def test_version_names_three_packages_and_imports_none():
    code = "import sys; from asyncdflash_cli.main import run; run(['--version']); "
    code += "sys.exit('torch' in sys.modules)"
    out = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert out.startswith("asyncdflash ")
    assert out.endswith(f"transformers {transformers.__version__}\n")
    assert f"torch {torch.__version__.partition('+')[0]}" in out


@pytest.mark.slow
@pytest.mark.parametrize(
    "family", [None, "llama", "qwen3_moe", "qwen3_5", "gpt_oss", "gemma3", "gemma4_text"]
)
def test_rounding_to_bf16_alone_passes_for_each_family(family, tmp_path):
    like = family and transformers.AutoConfig.for_model(family)
    config = on_device(save_target(like, tmp_path), "cpu", compiled=False)
    rounded = config.target.model_copy(update={"dtype": "bfloat16"})
    found = take_steps(config.model_copy(update={"target": rounded}))
    check = steps.compare("steps", found, take_steps(config))
    print(check.detail)  # The manual quotes these figures.
    assert check.status == "passed"


@on_a_cpu
@pytest.mark.slow
@pytest.mark.parametrize("shrinks", [True, False])
def test_a_target_lends_its_layers_or_the_report_says_why_not(cli, tmp_path, shrinks):
    # Mamba-2's heads must multiply out to its width, which the small copy breaks.
    transformers.AutoConfig.for_model("gemma3_text" if shrinks else "mamba2").save_pretrained(
        tmp_path
    )
    checks = checks_of(cli("doctor", "--target", tmp_path, "--json"))
    assert checks["steps on cpu"].status == checks["plan"].status == "passed", checks
    assert ("the target's layers" in checks) != shrinks


@pytest.mark.slow
@pytest.mark.parametrize("stop", ["terminate", "kill"])
def test_nothing_outlives_the_command(stop, tmp_path):
    command = subprocess.Popen(
        [sys.executable, "-m", "asyncdflash_cli", "doctor"],
        stderr=subprocess.PIPE,
        env=os.environ | {"TMPDIR": str(tmp_path)},
    )
    with command:
        assert b"compiling and stepping\n" in iter(command.stderr.readline, b"")
        time.sleep(5)
        family = psutil.Process(command.pid).children(recursive=True)
        getattr(command, stop)()
    _, alive = psutil.wait_procs(family, timeout=10)
    assert family and all(one.status() == psutil.STATUS_ZOMBIE for one in alive)
    assert stop == "kill" or not list(tmp_path.glob("asyncdflash-*"))
