"""Layouts for real targets, from their configs, with NVML faked."""

import re
from types import SimpleNamespace

import orjson
import pynvml
import pytest
import torch

from asyncdflash.config import load_config
from asyncdflash.plan.gpus import visible_gpus
from asyncdflash.plan.planner import plan_machine
from asyncdflash.training.monitor import Monitor, better_placement
from benchmarks.shapes import hybrid_27b, qwen3_8b
from tests.runs import ROOT

GB = 2**30


@pytest.fixture
def gpus(monkeypatch):
    def fake(totals, used=()):
        def memory(index):
            taken = dict(used).get(index, 0.5) * GB
            return SimpleNamespace(
                total=totals[index] * GB, used=taken, free=totals[index] * GB - taken
            )

        def unsupported(_):
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

        calls = {
            "nvmlInit": lambda: None,
            "nvmlDeviceGetCount": lambda: len(totals),
            "nvmlDeviceGetHandleByIndex": lambda index: index,
            "nvmlDeviceGetUUID": lambda index: f"GPU-{index}abc",
            "nvmlDeviceGetName": lambda index: f"card {index}",
            "nvmlDeviceGetMemoryInfo": memory,
            "nvmlDeviceGetUtilizationRates": lambda _: SimpleNamespace(gpu=97),
            "nvmlDeviceGetPowerUsage": unsupported,
        }
        for name, call in calls.items():
            monkeypatch.setattr(pynvml, name, call)

    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return fake


@pytest.fixture(scope="module")
def targets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("configs")
    qwen3_8b().save_pretrained(folder / "8B")
    hybrid_27b().save_pretrained(folder / "27B")
    return folder


@pytest.mark.parametrize("count", [1, 4, 8])
@pytest.mark.parametrize("size", [24, 80, 96])
@pytest.mark.parametrize("name", ["8B", "27B"])
def test_layouts(gpus, targets, cli, name, size, count):
    gpus([size] * count)
    done = cli("plan", "--target", targets / name, "--json")
    if (name, size, count) == ("27B", 24, 1):
        assert (done.status, "--gpus 1x" in done.err, "--set" in done.err) == (2, True, False)
        return
    if (name, size, count) in [("8B", 24, 1), ("27B", 80, 1)] or (name, size) == ("27B", 24):
        assert (done.status, "--set drafter." in done.err) == (2, True), done.err
        return
    workers, devices = done.json["workers"], done.json["devices"]
    every = [f"cuda:{index}" for index in range(count)]
    if size == 24:
        assert workers["targets"] + workers["drafters"] == every
    else:
        assert workers["targets"] == workers["drafters"] == every
    assert all(device["needed_gb"] <= size for device in devices.values())
    # bf16 weights, less the two layers after the last tapped one.
    assert devices["cuda:0"]["target_gb"] == pytest.approx({"8B": 14.5, "27B": 48.7}[name], abs=0.3)
    if (name, size) in [("8B", 80), ("8B", 96)]:
        assert done.json["checkpoint_activations"] is False
        assert done.json["drafter"]["target_layers"] == [1, 9, 17, 25, 33]


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*gpu.toml")), ids=lambda p: p.name)
def test_each_shipped_recipe_fits_the_80_gb_cards_that_it_names(gpus, targets, cli, path):
    gpus([79.6] * int(path.stem.split("-")[-1].removesuffix("gpu")))
    done = cli("plan", path, "--target", targets / ("8B" if "8b" in path.name else "27B"))
    assert done.status == 0, done.err
    assert "target-0 drafter-0" in done.out


def test_weights_that_are_expanded_are_planned_at_their_full_size(gpus, cli, tmp_path):
    gpus([80])
    config = qwen3_8b()
    config.quantization_config = {"quant_method": "fp8"}
    config.save_pretrained(tmp_path)
    for trusted, size in (("false", 14.5), ("true", 8.7)):
        done = cli(
            "plan", "--target", tmp_path, f"--set=target.trust_remote_code={trusted}", "--json"
        )
        assert done.json["devices"]["cuda:0"]["target_gb"] == pytest.approx(size, abs=0.2)


def test_a_target_too_large_for_one_gpu_spans_the_fewest_that_hold_it(gpus, targets, cli):
    gpus([24] * 8)
    smaller = "--set", "drafter.layers=2", "--set", "drafter.mlp_size=8192"
    done = cli("plan", "--target", targets / "27B", *smaller, "--json")
    assert done.json["workers"] == {
        "targets": ["cuda:0+cuda:1+cuda:2", "cuda:3+cuda:4+cuda:5"],
        "drafters": ["cuda:6", "cuda:7"],
    }
    assert all(device["needed_gb"] <= 24 for device in done.json["devices"].values())
    assert "the target does not fit on one GPU, so it spans cuda:0+cuda:1+cuda:2" in done.err


def test_the_layout_follows_total_memory_and_the_refusal_follows_free_memory(gpus, targets, cli):
    gpus([80, 80])
    idle = cli("plan", "--target", targets / "8B", "--json").json
    gpus([80, 80], used={1: 10})
    shared = cli("plan", "--target", targets / "8B", "--json").json
    assert (idle["workers"], idle["shapes"]) == (shared["workers"], shared["shapes"])
    gpus([80, 80], used={1: 60})
    for command in ("plan", "train"):
        done = cli(command, "--target", targets / "8B")
        assert (done.status, "on cuda:1, and only 20.0 GB" in done.err) == (2, True)


def test_a_torch_that_cannot_use_the_gpu_does_not_fall_back_in_silence(gpus, tiny_target, cli):
    gpus([80])
    done = cli("train", "--target", tiny_target)
    assert (done.status, "cannot use it" in done.err) == (2, True)


@pytest.mark.parametrize(
    ("setting", "names"),
    [("2,0", [2, 0]), ("GPU-1a, 2", [1, 2]), ("1,7,0", [1]), ("", []), ("-1", [])],
)
def test_cuda_visible_devices_renumbers_the_cards(gpus, monkeypatch, setting, names):
    gpus([24, 80, 96])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    found = {device: card.name for device, card in visible_gpus().items()}
    assert found == {f"cuda:{i}": f"card {name}" for i, name in enumerate(names)}


def test_cudas_own_order_wins_and_a_card_that_nvml_lacks_is_said_so(gpus, monkeypatch, caplog):
    gpus([24, 80])
    seen = [
        SimpleNamespace(uuid=uuid, name="x", major=9, minor=0, total_memory=GB)
        for uuid in ("1abc", "0abc", "?")
    ]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch.cuda, "get_device_properties", seen.__getitem__)
    cards = visible_gpus()
    assert [card.total // GB for card in cards.values()] == [80, 24, 1]
    assert "no NVML for cuda:2" in caplog.text
    assert cards["cuda:2"].reading() == {}


class Busy:
    def __init__(self, name, device):
        self.name, self.device, self.busy_seconds = name, device, 0.0


def test_the_monitor_reports_and_warns_once_of_a_lasting_imbalance(gpus, caplog):
    gpus([80] * 4)
    targets = [Busy(f"target-{i}", f"cuda:{i}") for i in range(3)]
    drafter = Busy("drafter-0", "cuda:3")
    monitor = Monitor(targets, [drafter], visible_gpus())
    for count in range(30):
        drafter.busy_seconds += 10
        targets[0].busy_seconds += 3
        sample = monitor.sample()
        assert caplog.text.count("the targets keep waiting") == (count >= 11)
    assert (
        'workers.targets = ["cuda:0"] and workers.drafters = ["cuda:1","cuda:2","cuda:3"]'
        in caplog.text
    )
    assert sample["gpus"]["cuda:3"] == {"memory_gb": 0.5, "utilisation": 0.97}
    assert sample["workers"]["drafter-0"]["busy"] == 10


def test_a_balanced_or_shared_layout_gets_no_advice():
    assert better_placement(["cuda:0"], ["cuda:1"], 10, 11) is None
    assert better_placement(["cuda:0"], ["cuda:0"], 1, 11) is None
    assert "both roles" in better_placement(["cuda:0"], ["cuda:1"], 1, 11)


def test_the_advice_to_one_of_two_processes_keeps_every_gpu_in_use(gpus, tiny_target):
    gpus([80] * 8)
    advice = better_placement(["cuda:0", "cuda:1", "cuda:2"], ["cuda:3"], 3, 10, processes=2)
    flags = {key: orjson.loads(value) for key, value in re.findall(r"(\S+) = (\d|\[.*?\])", advice)}
    plan = plan_machine(load_config(flags={"target.model": str(tiny_target), **flags}))
    assert plan.placement.drafters == ["cuda:1", "cuda:2", "cuda:3"]
    assert len({device for one in plan.machine_placements for device in one.devices}) == 8
