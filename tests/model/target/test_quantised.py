"""Quantised checkpoints, each beside a plain one that holds its rounded weights."""

import itertools
import shutil

import orjson
import pytest
import safetensors.torch
import torch
import transformers

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.errors import InputError
from asyncdflash.model.target import quantised
from asyncdflash.model.target.pretrained import load_model, load_model_config
from asyncdflash.plan.planner import make_plan
from tests.runs import Run, broken_at
from tests.targets import save_tiny_adapter, save_tiny_target, tiny_config, tiny_tokenizer

FP8 = torch.float8_e4m3fn
TOKENS = torch.tensor([[5, 9, 77, 3, 200]])


def modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": []}


# Each form's block of one scale, the scale's name and shape, and its config.
FORMS = {
    "modelopt": ((999, 999), "weight_scale", lambda s: s.reshape(()), modelopt("FP8")),
    "modelopt, no config": ((999, 999), "weight_scale", lambda s: s.reshape(()), None),
    "modelopt by channel": (
        *((1, 999), "weight_scale", torch.flatten),
        modelopt("FP8_PER_CHANNEL_PER_TOKEN"),
    ),
    "modelopt by block": (
        *((128, 128), "weight_scale", lambda s: s[:, None, :, None]),
        modelopt("FP8_PB_WO"),
    ),
    # 64 rows are a block and a third, which transformers alone would take as two of 32.
    "block-scaled": (
        *((48, 16), "weight_scale_inv", torch.clone),
        {"quant_method": "fp8", "weight_block_size": [48, 16]},
    ),
}
SCHEMES = {
    "compressed FP8": {"FP8": ["Linear"]},
    "compressed FP8 by channel": {"FP8_DYNAMIC": ["Linear"]},
    "compressed FP8 by block": {"FP8_BLOCK": ["Linear"]},
    "compressed 4-bit": {"W4A16": ["Linear"]},
    "compressed mix": {"FP8_DYNAMIC": ["re:.*self_attn.*proj"], "W4A16": ["re:.*mlp.*proj"]},
}


def rewrite(folder, change=lambda tensors: None, **config):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    path = folder / "config.json"
    path.write_bytes(orjson.dumps(orjson.loads(path.read_bytes()) | config))


def save_by_hand(form, folder, family="qwen3"):
    """The head is quantised too, since the drafter borrows it."""
    block, suffix, shaped, config = FORMS[form]
    rounded, exact = save_tiny_target(folder / "rounded", family), {}
    stored = shutil.copytree(rounded, folder / "stored")

    def quantise(tensors):
        for name in [n for n in tensors if n.endswith(("proj.weight", "lm_head.weight"))]:
            weight, owner = tensors[name], name.removesuffix("weight")
            starts = [range(0, size, step) for size, step in zip(weight.shape, block, strict=True)]
            scale, spread = torch.empty(*map(len, starts)), torch.empty_like(weight)
            for (i, row), (j, column) in itertools.product(*map(enumerate, starts)):
                part = slice(row, row + block[0]), slice(column, column + block[1])
                scale[i, j] = spread[part] = weight[part].abs().max() / 448
            tensors[name], tensors[owner + suffix] = (weight / spread).to(FP8), shaped(scale)
            tensors[owner + "input_scale"] = torch.tensor(0.5)
            exact[name] = tensors[name].float() * spread
        tensors["model.layers.0.self_attn.k_proj.k_scale"] = torch.tensor(1.0)

    rewrite(stored, quantise, **({"quantization_config": config} if config else {}))
    if not config:
        (stored / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "FP8"}}')
    rewrite(rounded, lambda tensors: tensors.update(exact))
    return stored, rounded


def save_compressed(form, folder):
    """compressed-tensors itself writes the checkpoint, and rounds the weights beside it."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams

    sizes = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 32}
    rounded, exact = save_tiny_target(folder / "rounded", "qwen3", **sizes), {}
    model = transformers.AutoModelForCausalLM.from_pretrained(rounded)
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=dict(SCHEMES[form])))
    for name, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            sizes = 0.8 + torch.rand_like(layer.weight_scale)
            scale, zero = calculate_qparams(-sizes, sizes, scheme.weights)
            layer.weight_scale.data = scale.reshape(sizes.shape)
            if hasattr(layer, "input_scale"):
                layer.input_scale.data.fill_(0.5)
            zero = getattr(layer, "weight_zero_point", zero).data.zero_()
            exact[f"{name}.weight"] = q.fake_quantize(
                layer.weight.data, layer.weight_scale.data, zero, scheme.weights
            )
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder / "stored")
    compressor.update_config(folder / "stored")
    tiny_tokenizer().save_pretrained(folder / "stored")
    rewrite(rounded, lambda tensors: tensors.update(exact))
    return folder / "stored", rounded


def load(folder):
    return load_model(TargetConfig(model=str(folder)), "cpu")


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(f, marks=[pytest.mark.slow] * ("compressed FP8 by" in f or "4-bit" in f))
        for f in (*FORMS, *SCHEMES)
    ],
)
def test_it_gives_the_losses_of_its_rounded_weights_after_a_resume_with_two_workers(
    form, chats, tmp_path
):
    folders = (save_by_hand if form in FORMS else save_compressed)(form, tmp_path)
    changes = {"train.steps": 3, "train.checkpoint_every": 1}
    stored, rounded = (Run(one, chats, one.with_suffix(".run"), changes) for one in folders)
    assert stored.values["workers.targets"] == ["cpu", "cpu"]
    assert broken_at(stored, 2).train().events("resume")
    assert stored.losses == pytest.approx(rounded.train().losses, abs=5e-4)

    plans = [make_plan(run.config) for run in (stored, rounded)]
    first, second = (plan.placement.needs(plan.costs)["cpu"] for plan in plans)
    assert first == second


def test_experts_and_a_span_get_their_scales_too(tmp_path):
    stored, rounded = save_by_hand("modelopt", tmp_path, "qwen3_moe")
    model = load_model(TargetConfig(model=str(stored)), "cpu+cpu", depth=2)
    torch.testing.assert_close(model(TOKENS).logits, load(rounded)(TOKENS).logits)


def test_an_adapter_of_an_fp8_base_merges_into_a_plain_model(tmp_path, cli):
    pytest.importorskip("peft")
    stored, rounded = save_by_hand("modelopt", tmp_path)
    judge = save_tiny_adapter(tmp_path / "adapter", rounded)
    merged, base = tmp_path / "merged", f"target.base={stored}"
    assert not cli("merge", tmp_path / "adapter", "--out", merged, "--set", base).status
    assert "quantization_config" not in (merged / "config.json").read_text()
    torch.testing.assert_close(load(merged)(TOKENS).logits, judge(TOKENS).logits, atol=1e-4, rtol=0)


def test_an_expanded_target_shares_the_bundle_of_its_plain_form(tmp_path):
    folders = save_by_hand("modelopt", tmp_path)
    plans = [make_plan(load_config(flags={"target.model": str(one)})) for one in folders]
    assert plans[0].config.compile.target and plans[0].key_fields() == plans[1].key_fields()


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        (modelopt("NVFP4"), "ModelOpt's NVFP4"),
        ({"quant_method": "exl3"}, "exl3"),
        ({"bits": 4, "group_size": 64}, r"a method with no name \(bits, group_size\)"),
    ],
)
def test_a_quantisation_that_we_do_not_know_is_refused_by_name(settings, name, tmp_path):
    tiny_config(quantization_config=settings).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=f"quantised with {name}"):
        load(tmp_path)


def test_scales_that_are_unread_or_missing_are_refused_by_name(tmp_path):
    stored, _ = save_by_hand("modelopt, no config", tmp_path)
    (stored / "hf_quant_config.json").rename(tmp_path / "away")
    with pytest.raises(InputError, match=r"left unread, such as lm_head\.weight_scale"):
        load(stored)
    (tmp_path / "away").rename(stored / "hf_quant_config.json")
    rewrite(stored, lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight_scale"))
    with pytest.raises(InputError, match=r"lack 1 tensors, such as .*1\.mlp\.up_proj\.weight_sc"):
        load(stored)


def test_extra_layers_are_refused_unless_they_are_the_models_own_drafter(tmp_path):
    rewrite(save_tiny_target(tmp_path), num_hidden_layers=3)
    with pytest.raises(InputError, match=r"left unread, such as model\.layers\.3\."):
        load(tmp_path)
    rewrite(tmp_path, num_nextn_predict_layers=1)
    assert len(load(tmp_path).model.layers) == 3


@pytest.mark.parametrize(
    ("settings", "capability", "size"),
    [
        ({"quant_method": "fp8"}, (9, 0), 1.05),
        ({"quant_method": "fp8"}, (8, 0), 2),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {}}}, (9, 0), 2),
        ({"quant_method": "compressed-tensors", "config_groups": {"a": {}, "b": {}}}, (9, 0), 2),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, (8, 0), 0.55),
        ({"quant_method": "gptq", "bits": 4}, (8, 0), 0.55),
    ],
)
def test_the_plan_counts_a_weight_as_it_is_once_loaded(settings, capability, size, tmp_path):
    tiny_config(quantization_config=settings).save_pretrained(tmp_path)
    config = load_model_config(TargetConfig(model=str(tmp_path), trust_remote_code=True))
    quantised.expand_for(config, capability)
    assert quantised.bytes_per_weight(config, torch.bfloat16) == pytest.approx(size)
