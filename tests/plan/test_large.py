"""The engine, the layout and the drafter for today's large targets, from their configs alone."""

import pytest
import transformers

from asyncdflash.config import load_config
from asyncdflash.errors import InputError
from asyncdflash.model.target.spec import TargetSpec, splits_evenly
from asyncdflash.plan.estimate import Estimator
from asyncdflash.plan.gpus import Rental
from asyncdflash.plan.planner import plan_machine
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.training.vllm_target import _share_of_memory
from benchmarks.shapes import FP8, LARGE, qwen3_8b
from tests.plan.test_plan import gpus  # noqa: F401

NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}


def saved(config, folder, quantisation=None):
    if quantisation:
        config.quantization_config = quantisation
    config.save_pretrained(folder)
    return str(folder)


def planned(target, cards, **keys):
    config = load_config(flags={"target.model": target} | keys)
    return plan_machine(config, Rental.parse(cards).gpus if cards else None)


@pytest.mark.parametrize(
    ("name", "cards", "engine", "span", "kv_bytes"),
    [
        ("Qwen3.5-27B", "8xH100", "transformers", 1, 20480),
        ("Qwen3-30B-A3B", "8xH100", "transformers", 1, 10240),
        ("gpt-oss-120b", "8xH100", "vllm", 1, 10240),
        ("Qwen3-235B-FP8", "8xH100", "vllm", 4, 10240),
        ("DeepSeek-V3", "8xH200", "vllm", 8, 20480),
    ],
)
def test_every_card_has_work_and_none_waits_its_turn(
    name, cards, engine, span, kv_bytes, tmp_path, cli
):
    plan = cli("plan", "--target", saved(LARGE[name](), tmp_path), "--gpus", cards, "--json").json
    assert (plan["engine"], plan["drafter_kv_bytes"]) == (engine, kv_bytes)
    assert {place.count("+") + 1 for place in plan["workers"]["targets"]} == {span}
    assert plan["compile_target"] == (engine == "transformers")
    assert len(plan["devices"]) == 8
    assert all(use["needed_gb"] < use["total_gb"] for use in plan["devices"].values())


def test_vllm_leaves_room_for_a_drafter_on_its_card(tmp_path):
    plan = planned(saved(qwen3_8b(), tmp_path, FP8["quantization_config"]), "1xH100")
    (need,), total = plan.placement.needs(plan.costs).values(), plan.gpus["cuda:0"].total
    assert plan.config.by_vllm and plan.lanes == ["cuda:0"] * 3
    assert need.target < _share_of_memory(plan) * total < total - (need.total - need.target)


def test_nvfp4_runs_only_where_vllm_is(tmp_path, gpus, caplog):  # noqa: F811
    caplog.set_level("INFO", "asyncdflash")
    target = saved(LARGE["Llama-70B"](), tmp_path, NVFP4)
    assert planned(target, "8xH100").placement.span == 1
    gpus([80] * 8)
    with pytest.raises(InputError, match=r"NVFP4.*where vLLM is installed"):
        planned(target, None)
    assert "set generate.python" in caplog.text
    assert planned(target, None, **{"generate.python": "python"}).config.by_vllm


def test_with_no_vllm_a_span_has_a_lane_for_each_card(tmp_path, gpus, caplog):  # noqa: F811
    caplog.set_level("INFO", "asyncdflash")
    gpus([80] * 8)
    plan = planned(saved(LARGE["Llama-70B"](), tmp_path), None)
    assert not plan.config.by_vllm and caplog.text.count("vLLM would suit") == 1
    assert len(plan.lanes) == 8 - len(plan.placement.drafters) > len(plan.placement.targets)


def test_cards_that_vllm_cannot_divide_the_target_among(tmp_path):
    target, three = saved(LARGE["Llama-70B"](), tmp_path), ["cuda:0+cuda:1+cuda:2"]
    keys = {"workers.targets": three, "workers.drafters": [f"cuda:{n}" for n in range(3, 8)]}
    assert not planned(target, "8xH100", **keys).config.by_vllm
    with pytest.raises(InputError, match=r"any of \[1, 2, 4, 8\] GPUs"):
        planned(target, "8xH100", **keys | {"target.engine": "vllm"})


def test_cards_on_pcie_pay_more_to_share_a_target(tmp_path):
    target, shares = saved(LARGE["Qwen3-235B-FP8"](), tmp_path), {}
    for cards in "8xH100", "8xH100-PCIe":
        plan = planned(target, cards)
        rates = Estimator(plan).rates["cuda:0"]
        alone, split = (plan.costs.target_seconds(rates, n) for n in (1, 4))
        shares[cards] = 1 - alone / 4 / split
    assert shares["8xH100"] < 0.35 and shares["8xH100-PCIe"] > 0.6


@pytest.mark.parametrize("minutes", [None, 1, 30])
@pytest.mark.parametrize("name", [*LARGE, "gemma3_text", "phi3", "qwen2", "deepseek_v4"])
def test_a_default_drafter_is_no_wider_than_the_published_and_splits_as_its_target(name, minutes):
    config = LARGE[name]() if name in LARGE else transformers.AutoConfig.for_model(name)
    keys = {"drafter.init": "none", "train.minutes": minutes}
    spec = recipe_for(load_config(flags=keys), config, on_gpus=True).spec
    assert spec.heads * spec.head_dim <= 4096 and spec.head_dim <= 128 and spec.kv_heads <= 8
    assert spec.mlp_size <= 18432 and (minutes or spec.mlp_size > 2 * spec.hidden_size)
    for cards in TargetSpec.of(config).splits(8):
        assert splits_evenly(spec.heads, spec.kv_heads, cards) and not spec.mlp_size % cards
