from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from asyncdflash.data.batch import Batch
from asyncdflash.generate.speculative import Draft
from asyncdflash.model.drafter.attention import GroupedAttention
from asyncdflash.model.drafter.backbone import Drafter
from asyncdflash.model.drafter.initial import (
    feature_scale,
    first_usable_row,
    initial_weights,
    look_nearby,
)
from asyncdflash.model.drafter.layers import Kernels, Places
from asyncdflash.model.transfer import TargetOutput
from asyncdflash.training.replica import needed_output
from tests.model.drafter.parts import (
    GAMMA,
    random_outputs,
    random_sample,
    random_weights,
    replica_for,
    spec_for,
)
from tests.reference import authors_model, block_hidden, features_of, weighted_loss
from tests.targets import tiny_config

YARN = {
    "rope_type": "yarn",
    "rope_theta": 5e5,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
CASES = {
    "plain": ("llama", {}, {}),
    "one layer": ("llama", {}, {"layers": 1, "block_size": 3}),
    "yarn": ("qwen3", {"rope_parameters": YARN}, {"layers": 3}),
    "sliding": ("llama", {}, {"sliding_window": 12, "sliding_layers": [0]}),
    "causal": ("llama", {}, {"causal": True, "kind": "dflash2"}),
    "causal where it slides": ("llama", {}, {"sliding_window": 12, "sliding_layers": [0]}),
    "capped logits, scaled embedding": ("gemma4_text", {}, {}),
    "dflash2": ("llama", {}, {"kind": "dflash2"}),
    "dflash2, capped, one layer": ("gemma4_text", {}, {"kind": "dflash2", "layers": 1}),
}


def build(case):
    family, changes, drafter = CASES[case]
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    spec = spec_for(target.config, **drafter)
    spec = replace(spec, causal=None) if case == "causal where it slides" else spec
    return target.eval().requires_grad_(False), spec


@pytest.mark.parametrize(
    ("checkpointing", "loss", "restricted"), [(False, "decay", False), (True, "dpace", True)]
)
@pytest.mark.parametrize("case", CASES)
def test_loss_and_gradients_equal_the_authors_model(case, checkpointing, loss, restricted):
    target, spec = build(case)
    samples = [random_sample(90, 30), random_sample(4, 1, seed=1), random_sample(40, 99, seed=2)]
    features = [features_of(target, sample.tokens, spec.target_layers) for sample in samples]
    model = authors_model(spec, random_weights(spec))
    pairs = list(zip(features, samples, strict=True))
    seen = np.unique([0, *np.concatenate([s.tokens for s in samples])]) if restricted else None
    expected = sum(weighted_loss(model, target, *pair, GAMMA, loss, seen)[0] for pair in pairs)
    expected.backward()

    replica = replica_for(spec, target, checkpointing=checkpointing, loss=loss)
    if restricted:
        assert 100 < len(seen) < 200  # a whole tile and a part of one
        replica.restrict(seen)
    replica.learn(samples, [needed_output(spec, sample, one) for one, sample in pairs])

    assert replica.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for name, weight in model.named_parameters():
        found = replica.gradients[name.replace("codebook.weight", "codebook")]
        assert (found - weight.grad).norm() < 1e-4 * weight.grad.norm(), name


@pytest.mark.parametrize("case", CASES)
def test_cached_drafting_gives_the_logits_of_the_authors_own_forward(case):
    target, spec = build(case)
    tokens, weights = random_sample(31, 1).tokens, random_weights(spec)
    features = features_of(target, tokens, spec.target_layers)[:30]
    embedding, head = target.get_input_embeddings().weight, target.get_output_embeddings()
    model = authors_model(spec, weights)
    block = embedding[[int(tokens[30])] + [spec.mask_token_id] * (spec.block_size - 1)]
    positions = torch.arange(30 + spec.block_size)[None]
    hidden = model(positions, noise_embedding=block[None], target_hidden=features[None])
    expected = model.compute_logits(hidden, head)[0, 1:]

    draft = Draft(spec, weights, embedding, head.weight)
    draft.extend(features[:20])
    draft.extend(features[20:])

    torch.testing.assert_close(draft.logits(int(tokens[30])), expected, atol=1e-4, rtol=1e-4)
    dense = block_hidden(model, target, features, tokens, np.array([30]))
    torch.testing.assert_close(dense, hidden, atol=1e-4, rtol=1e-4)
    if spec.kind.name == "dflash2":
        path = model.propose(hidden[:, 1:], torch.tensor(tokens[30:]).long(), head, 0.0)[0][0]
        ours, _ = draft.propose(int(tokens[30]), spec.block_size, lambda x: x.argmax(1).tolist())
        assert ours == path.tolist() != expected.argmax(1).tolist()


def test_a_block_sees_its_own_context_before_its_anchor_and_nothing_else():
    target, spec = build("plain")
    replica = replica_for(spec, target)
    samples = [random_sample(30, 4), random_sample(60, 6, seed=1)]
    features = [torch.randn(len(s.context), 32 * len(spec.target_layers)) for s in samples]
    anchors = samples[1].anchors
    block = len(samples[0].anchors) + 2

    def output():
        batch = Batch(samples, spec.block_size, int)
        hidden, _ = replica._forward(
            replica._eager,
            batch,
            [*map(TargetOutput, features)],
            batch.trained_slots,
            lambda seen: GroupedAttention(seen, replica.device),
        )
        return hidden[batch.trained_slots // spec.block_size == block]

    before = output()
    assert len(before)
    features[1][anchors[2] :] += 5  # from the anchor on
    features[0] += 5  # another conversation
    samples[1].tokens[anchors[[1, 3]]] = 7  # other blocks
    assert torch.equal(output(), before)
    features[1][anchors[2] - 1] += 5
    assert not torch.allclose(output(), before, atol=1e-3)


def test_feature_scale_is_a_power_of_two_that_ignores_the_sink_and_dead_channels():
    features = torch.ones(9, 4) * torch.tensor([1.0, 500.0, 0.26, 0.0])
    features[0] = 1e4
    scale = feature_scale([features])
    assert scale[:3].tolist() == [1.0, 1 / 512, 4.0]
    assert scale[3].isfinite()


def test_a_fresh_drafter_attends_to_the_tokens_just_before_its_block():
    spec = spec_for(tiny_config(hidden_size=128, head_dim=64), layers=1, block_size=2)
    torch.manual_seed(0)
    width = 128 * len(spec.target_layers)
    embedding, features = (
        torch.randn(264, 128) + 1,
        torch.randn(300, width) + torch.randn(width) / 3,
    )

    def share_of_the_last_four(weights):
        drafter = Drafter(spec, weights, embedding, Kernels())
        (layer,) = drafter.layers
        keys, _ = layer.keys(drafter.context(features, torch.arange(300)))
        query = layer.project("q", embedding[[spec.mask_token_id]])
        query = layer.rotate("q", query, Places(None, *drafter.rope(torch.tensor([301]))))[0]
        scores = torch.einsum("hd,thd->ht", query, keys.repeat_interleave(2, 1)) / 8
        return scores.softmax(1)[:, -4:].sum(1).min()

    weights = initial_weights(spec, embedding, 0)
    assert share_of_the_last_four(weights) < 0.05
    look_nearby(weights, spec, embedding, [features])
    assert share_of_the_last_four(weights) > 0.4


def test_the_mask_token_is_never_an_untrained_row():
    embedding = torch.ones(10, 4)
    embedding[9] = 1e-20
    assert first_usable_row(embedding, [9, 8, 7]) == 8


@pytest.mark.parametrize(("case", "loss"), [("sliding", "decay"), ("dflash2", "dpace")])
def test_a_pass_leaves_no_tensor_on_the_host(case, loss):
    """The meta device stands in for a GPU: it refuses host tensors, and any read of a value."""
    target, spec = build(case)
    replica = replica_for(spec, target.to("meta", torch.bfloat16), checkpointing=True, loss=loss)
    sample = random_sample(60, 9)
    replica.learn([sample], random_outputs(spec, [sample]))
    assert {(g.device.type, g.dtype) for g in replica.gradients.values()} == {
        ("meta", torch.float32)
    }
