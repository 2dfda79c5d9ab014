import orjson
import pytest
import torch
import transformers

from asyncdflash.errors import InputError
from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from tests.model.drafter.parts import random_weights, spec_for
from tests.reference import authors_class
from tests.targets import tiny_config


def exported(folder, model_config, **drafter):
    spec = spec_for(model_config, **drafter)
    save_drafter(folder, spec, random_weights(spec), "some/target")
    return spec, orjson.loads((folder / "config.json").read_bytes())


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_the_authors_package_loads_it_whole_and_so_do_we(tmp_path, kind):
    spec, config = exported(
        tmp_path, tiny_config(), kind=kind, sliding_window=32, sliding_layers=[1]
    )
    model, found = authors_class(spec).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    assert config["architectures"] == [type(model).__name__]
    assert model.dtype == torch.bfloat16
    attention = [layer.self_attn for layer in model.layers]
    assert [(a.sliding_window, a.is_causal) for a in attention] == [(None, False), (32, False)]
    assert config["is_causal"] is False
    assert config["use_sliding_window"] is True
    assert config["tie_word_embeddings"] is False
    assert config["input_embedding_scale"] == 1.0
    for key in ("block_size", "mask_token_id", "target_layer_ids"):
        assert config[key] == config["dflash_config"][key]
    assert load_drafter(str(tmp_path)).spec == spec


@pytest.mark.parametrize("spelling", ["rope_scaling", "rope_parameters"])
def test_theta_and_yarn_survive_either_spelling(tmp_path, spelling):
    yarn = {"factor": 4.0, "original_max_position_embeddings": 512}
    values = tiny_config("qwen3").to_dict()
    del values["rope_parameters"]
    if spelling == "rope_scaling":
        values |= {"rope_theta": 123456, spelling: yarn | {"type": "yarn"}}
    else:
        values[spelling] = yarn | {"rope_type": "yarn", "rope_theta": 123456}
    (tmp_path / "config.json").write_bytes(orjson.dumps(values, option=orjson.OPT_NON_STR_KEYS))

    _, config = exported(tmp_path / "out", transformers.AutoConfig.from_pretrained(tmp_path))

    expected = yarn | {"rope_type": "yarn", "rope_theta": 123456}
    assert config["rope_theta"] == 123456
    assert transformers.AutoConfig.from_pretrained(tmp_path / "out").rope_parameters == expected
    assert load_drafter(str(tmp_path / "out")).spec.rope == expected


@pytest.mark.parametrize(("family", "theta"), [("qwen3_5", 5e4), ("gemma4_text", 1e6)])
def test_partial_and_multimodal_rope_are_never_inherited(tmp_path, family, theta):
    _, config = exported(tmp_path, tiny_config(family))
    assert config["rope_parameters"] == {"rope_type": "default", "rope_theta": theta}
    assert "partial_rotary" not in str(config)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 7}, "mlp.down_proj"),
        ({"dflash_config": {"attention_sink_bias": True}}, "its attention_sink_bias is True"),
        ({"dflash_config": {"attention_value_scale": 0.7}}, "its attention_value_scale is 0.7"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"is_neox_style": False}, "its is_neox_style is False"),
        ({"use_gemma_norm": True}, "its use_gemma_norm is True"),
        ({"layer_types": ["linear_attention", "full_attention"]}, "its layer_types are"),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 3}}, "less than a block"),
        ({"dflash_config": {"use_swa": True}}, "no 'sliding_window'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor = 0.5"),
        ({"architectures": ["LlamaForCausalLM"]}, "LlamaForCausalLM"),
        ({"asyncdflash": {"format": 2}}, "upgrade"),
    ],
)
def test_a_folder_that_we_would_misread_is_refused(tmp_path, change, message):
    _, config = exported(tmp_path, tiny_config())
    (tmp_path / "config.json").write_bytes(orjson.dumps(config | config["dflash_config"] | change))
    with pytest.raises(InputError, match=message):
        load_drafter(str(tmp_path))


@pytest.mark.parametrize(
    ("types", "windows"),
    [(None, (9, 9)), (["full", "full"], (9, 9)), (["full", "sliding"], (None, 9))],
)
def test_modelopts_window_is_read_as_vllm_reads_it(tmp_path, types, windows):
    _, config = exported(tmp_path, tiny_config())
    config["dflash_config"] |= {"use_swa": True, "swa_window_size": 9, "causal": False}
    config |= {"is_causal": None, "layer_types": types and [f"{one}_attention" for one in types]}
    (tmp_path / "config.json").write_bytes(orjson.dumps(config))
    assert load_drafter(str(tmp_path)).spec.windows == windows
