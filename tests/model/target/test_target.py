from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.target import packing, recurrent
from asyncdflash.model.target.features import Target, decoder_layers
from asyncdflash.model.target.pretrained import dtype_for, empty_model, load_model
from asyncdflash.model.target.span import device_map
from benchmarks.shapes import hybrid_27b
from tests.reference import features_of, reference_losses
from tests.runs import Run, write_rows
from tests.targets import FAMILIES, save_shrunk_target, save_tiny_target, tiny_tokenizer

UNPACKED = {"gpt_oss"}


def load(folder):
    return load_model(TargetConfig(model=str(folder)), torch.device("cpu"))


def conversations():
    random = np.random.RandomState(0)
    rests = [random.randint(4, 260, length) for length in (30, 1, 17)]
    return [np.concatenate(([5, 6, 7], rest)).astype(np.int32) for rest in rests]


@pytest.fixture(scope="module", params=FAMILIES)
def family(request, tmp_path_factory):
    return request.param, save_tiny_target(tmp_path_factory.mktemp("target"), request.param)


@pytest.mark.parametrize(
    ("asked", "device", "amx", "expected"),
    [
        ("auto", "cpu", True, torch.float32),
        ("fastest", "cpu", True, torch.bfloat16),
        ("fastest", "cpu", False, torch.float32),
        ("fastest", "cuda", False, torch.bfloat16),
    ],
)
def test_a_cpu_takes_bfloat16_only_if_asked_and_it_has_amx(
    monkeypatch, asked, device, amx, expected
):
    real = torch.cpu.get_capabilities()
    assert "amx_bf16" in real or "avx2" not in real
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {**real, "amx_bf16": amx})
    assert dtype_for(TargetConfig(dtype=asked), torch.device(device)) == expected


def test_features_equal_hidden_states_whatever_the_neighbours(family, monkeypatch):
    monkeypatch.setattr(packing, "_WINDOW_ROWS", 11)
    name, folder = family
    rows, plain = conversations(), load(folder)
    expected = [features_of(plain, tokens, [0, 2]) for tokens in rows]
    target = Target(load(folder), [0, 2])
    assert len(target.layers) == 3
    assert bool(target.why_unpacked) == (name in UNPACKED)

    orders = [[0, 1, 2], [2, 0], [1], [1, 1, 0]]
    with ThreadPoolExecutor(4) as threads:
        jobs = [
            threads.submit(target.features, [rows[i] for i in o], lambda n: n + 3) for o in orders
        ]
    for order, job in zip(orders, jobs, strict=True):
        for index, features in zip(order, job.result(), strict=True):
            torch.testing.assert_close(features, expected[index], atol=2e-4, rtol=1e-3)


def test_a_target_split_by_a_device_map_gives_the_features_of_the_whole(family):
    rows, plain = conversations(), load(family[1])
    model = load_model(TargetConfig(model=str(family[1])), "cpu+cpu", depth=3)
    loaded = [not next(layer.parameters()).is_meta for layer in decoder_layers(model)]
    assert loaded == [True, True, True, False]
    tokens = torch.tensor(rows[0])[None].long()
    torch.testing.assert_close(model(tokens).logits, plain(tokens).logits)

    for tokens, features in zip(rows, Target(model, [0, 2]).features(rows, int), strict=True):
        torch.testing.assert_close(
            features, features_of(plain, tokens, [0, 2]), atol=2e-4, rtol=1e-3
        )


def test_a_device_map_covers_the_model_and_balances_its_devices():
    model = empty_model(hybrid_27b(), torch.device("meta"), torch.bfloat16, False)
    places = device_map(model, decoder_layers(model), ["cuda:0", "cuda:1", "cuda:2"], 62)
    sizes = Counter()
    for name, weight in model.named_parameters():
        (place,) = (
            place for prefix, place in places.items() if f"{name}.".startswith(f"{prefix}.")
        )
        sizes[place] += weight.numel()
    assert [places[f"model.layers.{i}"] for i in (0, 61, 62)] == ["cuda:0", "cuda:2", "disk"]
    del sizes["disk"]
    assert max(sizes.values()) < 1.06 * min(sizes.values())


def test_a_spanning_target_answers_measures_and_trains(tiny_run, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"Say {n}."} for n in range(6)])
    changes = {"generate.max_new_tokens": 16, "data.holdout": 1, "train.steps": 2}
    whole = Run(tiny_run.target, prompts, tmp_path / "whole", changes).train()
    split = whole.but({"workers.targets": ["cpu+cpu"]}, tmp_path / "split").train()
    assert split.losses == pytest.approx(whole.losses, rel=1e-5)
    assert split.summary["acceptance_length"] == whole.summary["acceptance_length"]


def test_a_quantised_checkpoint_trains(tiny_run, tmp_path):
    pytest.importorskip("bitsandbytes")
    options = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    folder = save_tiny_target(tmp_path / "full", hidden_size=64)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=options)
    model.save_pretrained(tmp_path / "4bit")
    tiny_tokenizer().save_pretrained(tmp_path / "4bit")
    run = Run(tmp_path / "4bit", tiny_run.data, tiny_run.out, {"train.steps": 3}).train()
    assert run.losses == pytest.approx(reference_losses(run.config, run.out), rel=0.02)


def test_our_head_on_the_final_hidden_state_gives_the_targets_logits(family):
    plain, target = load(family[1]), Target(load(family[1]), [0])
    output = plain(torch.tensor([[5, 9, 77]]), output_hidden_states=True)
    head = Head(target.head, target.spec.logit_multiplier, target.spec.logit_cap)
    torch.testing.assert_close(head.logits(output.hidden_states[-1]), output.logits)


def test_trains_with_no_flags_as_the_reference_does(family, chats, tmp_path):
    run = Run(family[1], chats, tmp_path, {"train.steps": 3, "data.holdout": 1}).train()
    assert run.losses == pytest.approx(reference_losses(run.config, run.out), rel=1e-4)
    assert run.summary["acceptance_length"] >= 1


def test_the_probe_alone_catches_a_model_that_leaks(tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.model.target.features.why_never_packed", lambda spec: None)
    monkeypatch.setattr(recurrent, "PACKED_FAMILIES", ())
    target = Target(load(save_tiny_target(tmp_path, "qwen3_5_text")), [2])
    assert "affect each other" in target.why_unpacked


@pytest.mark.parametrize("model_type", recurrent.PACKED_FAMILIES)
def test_nothing_leaks_between_conversations_through_a_state_that_never_fades(model_type, tmp_path):
    model = load(save_shrunk_target(tmp_path, model_type.removesuffix("_text")))
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.fill_(-12.0)
    random = np.random.RandomState(0)
    # Starts fall inside the kernel's chunks of 64, on an edge, and within a convolution's reach.
    rows = [random.randint(4, 260, n).astype(np.int32) for n in (50, 14, 1, 2, 3, 150, 40)]
    expected = [features_of(model, tokens, [0, 2]) for tokens in rows]
    target, passes = Target(model, [0, 2]), []
    target.layers[0].register_forward_hook(lambda *_: passes.append(1))
    found = target.features(rows, lambda length: length + 5)
    assert len(passes) == 1
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < 2e-5 * theirs.norm()


def test_a_rope_that_follows_the_length_is_never_packed(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    target = Target(load(save_tiny_target(tmp_path, rope_parameters=rope)), [1])
    assert "dynamic RoPE" in target.why_unpacked


def test_a_shared_opening_is_computed_once():
    row = packing.PackedRow(conversations())
    assert (row.shared, len(row.tokens)) == (3, 3 + 30 + 1 + 17)


def test_a_head_that_would_be_left_random_is_refused(tmp_path):
    path = save_tiny_target(tmp_path, "qwen3") / "model.safetensors"
    weights = {
        k: v.clone() for k, v in safetensors.torch.load_file(path).items() if "lm_head" not in k
    }
    safetensors.torch.save_file(weights, path)
    with pytest.raises(InputError, match=r"lm_head\.weight"):
        load(tmp_path)
