"""Loading a target fetches no code. tests/pretend loads one onto CUDA with the hub switched off."""

import importlib.util

import pytest
import torch
import transformers

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.model.target import quantised
from asyncdflash.model.target.pretrained import load_model, load_model_config
from tests.targets import save_tiny_target, tiny_config


@pytest.fixture(autouse=True)
def nothing_said_yet():
    quantised._say_once.cache_clear()


def test_a_config_that_names_a_hub_kernel_gets_torchs_own_attention(tmp_path):
    path = save_tiny_target(tmp_path) / "config.json"
    named = '{"attn_implementation": "kernels-community/flash-attn2",'
    path.write_text(path.read_text().replace("{", named, 1))
    assert transformers.AutoConfig.from_pretrained(tmp_path)._attn_implementation
    model = load_model(TargetConfig(model=str(tmp_path)), "cpu")
    assert model.config._attn_implementation == "sdpa"


def test_block_scaled_fp8_is_expanded_to_its_true_weights_and_one_line_says_so(tmp_path, caplog):
    model = transformers.AutoModelForCausalLM.from_config(tiny_config("qwen3"))
    stored, expected = model.state_dict(), {}
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        stored[name] = (stored[name] * 8).to(torch.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = torch.full([n // 16 for n in stored[name].shape], 1 / 8)
        expected[name] = stored[name].float() / 8
    model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    model.save_pretrained(tmp_path, state_dict=stored)
    target = TargetConfig(model=str(tmp_path))
    assert load_model_config(target).quantization_config["dequantize"] is True
    found = load_model(target, "cpu").state_dict()
    torch.testing.assert_close({name: found[name] for name in expected}, expected)
    assert caplog.text.count("are expanded as they load") == 1


def test_weights_that_run_only_with_hub_kernels_need_consent(tmp_path):
    tiny_config(quantization_config={"quant_method": "nvfp4"}).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=r"target\.trust_remote_code=true"):
        load_model(TargetConfig(model=str(tmp_path)), "cpu")
    config = load_model_config(TargetConfig(model=str(tmp_path), trust_remote_code=True))
    assert config.quantization_config == {"quant_method": "nvfp4"}


@pytest.mark.parametrize(
    ("family", "installed", "times"),
    [("qwen3_5", False, 1), ("qwen3_5", True, 0), ("qwen3", False, 0)],
)
def test_a_hybrid_target_says_once_what_it_lacks(family, installed, times, monkeypatch, caplog):
    config = tiny_config(family)
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: installed)
    for _ in range(2):
        quantised.note_missing_fla(config)
    assert caplog.text.count("flash-linear-attention is not installed") == times
