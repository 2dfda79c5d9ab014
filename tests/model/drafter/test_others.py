"""Drafters that other trainers' own code has written give the logits of that code."""

from dataclasses import replace

import orjson
import pytest
import torch
import transformers
from dflash.model import DFlashDraftModel

from asyncdflash.errors import InputError
from asyncdflash.generate.speculative import Draft
from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from tests import judges
from tests.model.drafter.test_folder import exported
from tests.targets import tiny_config

WINDOW, BLOCK, MASK, ANCHOR = 12, 5, 3, 7
FULL, SLIDING = "full_attention", "sliding_attention"
SIZES = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 264, "head_dim": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 2}
TABLE = torch.randn(264, 32, generator=torch.Generator().manual_seed(0))
FEATURES = torch.randn(30, 64, generator=torch.Generator().manual_seed(1))
EMBEDDED = TABLE[[ANCHOR] + [MASK] * (BLOCK - 1)][None]


def layers_config(types, **more):
    sliding = {"sliding_window": WINDOW, "use_sliding_window": True, "layer_types": types}
    return transformers.Qwen3Config(**SIZES | sliding | more)


def shaken(model):
    """Weights that are exact in bfloat16, and large enough for every part to show."""
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data = (torch.randn_like(weight) / 4 + (weight.ndim == 1)).bfloat16().float()
    return model.eval().requires_grad_(False)


def ours(folder, context=30):
    saved = load_drafter(str(folder))
    draft = Draft(saved.spec, saved.weights, TABLE, TABLE)
    draft.extend(FEATURES[:context])
    return draft.logits(ANCHOR)


def the_authors(model):
    positions = torch.arange(30 + BLOCK)[None]
    return model(positions, noise_embedding=EMBEDDED, target_hidden=FEATURES[None])[0, 1:] @ TABLE.T


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def assert_exported_as_it_is(folder):
    saved = load_drafter(str(folder))
    spec = replace(saved.spec, target_depth=4)
    save_drafter(folder / "ours", spec, saved.weights, "some/target")
    assert load_drafter(str(folder / "ours")).spec == spec
    model = DFlashDraftModel.from_pretrained(folder / "ours", dtype=torch.float32)
    assert_same(the_authors(model), ours(folder))


@pytest.mark.parametrize("causal", [None, False, True])
@pytest.mark.parametrize("types", [[SLIDING, FULL], [SLIDING] * 2, [FULL] * 2], ids=str)
def test_the_authors_package(tmp_path, types, causal):
    keys = {"dflash_config": {"mask_token_id": MASK, "target_layer_ids": [0, 2]}}
    keys |= {"block_size": BLOCK, "num_target_layers": 4}
    keys |= {} if causal is None else {"is_causal": causal}
    model = shaken(DFlashDraftModel(layers_config(types, **keys)))
    model.save_pretrained(tmp_path)
    assert_same(ours(tmp_path), the_authors(model))
    assert_exported_as_it_is(tmp_path)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("window", [None, WINDOW])
def test_modelopt(tmp_path, window, causal):
    config = transformers.Qwen3Config(**SIZES, block_size=BLOCK, target_layer_ids=[0, 2])
    config._attn_implementation = "sdpa"
    module, mask_of, exporter = judges.modelopt_dflash()
    trainer = torch.nn.ModuleDict({"dflash_module": shaken(module(config))})
    vars(trainer).update(
        config=transformers.Qwen3Config(**SIZES | {"num_hidden_layers": 4}),
        dflash_config=config,
        dflash_block_size=BLOCK,
        mask_token_id=MASK,
        target_layer_ids=[0, 2],
        dflash_swa_window_size=window,
        dflash_draft_attention="causal" if causal else "bidirectional",
    )
    exporter(trainer).export(tmp_path)
    mask = mask_of(trainer, 30, 1, torch.float32, "cpu")
    hidden = trainer.dflash_module(EMBEDDED, FEATURES[None], torch.arange(30 + BLOCK)[None], mask)
    assert_same(ours(tmp_path), hidden[0, 1:] @ TABLE.T)
    assert_exported_as_it_is(tmp_path)


def by_speculators(folder, types, non_causal, window=WINDOW):
    """Save a drafter, and return what gives its logits after so much context."""
    core = judges.speculators_dflash()
    layers = layers_config(types, num_hidden_layers=len(types), sliding_window=window)
    layers._attn_implementation = "eager"
    config = core.DFlashSpeculatorConfig(
        transformer_layer_config=layers,
        draft_vocab_size=264,
        block_size=BLOCK,
        mask_token_id=MASK,
        aux_hidden_state_layer_ids=[1, 3],
        sliding_window_non_causal=non_causal,
    )
    model = shaken(core.DFlashDraftModel(config))
    model.save_pretrained(folder)
    model.embed_tokens.weight.data, model.lm_head.weight.data = TABLE, TABLE

    def logits(context):
        anchors = torch.tensor([context]), torch.tensor([True])
        states, rows = torch.cat((FEATURES, FEATURES))[None], torch.zeros(1, 60, dtype=torch.int64)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(core, "select_anchors", lambda *_: anchors)
            inputs = states, rows + ANCHOR, rows + 1, states[..., :32], rows
            return model._backbone_forward(*inputs, max_anchors=1)[1][0, 1:]

    return logits


@pytest.mark.parametrize("non_causal", [False, True])
@pytest.mark.parametrize("types", [[SLIDING, FULL], [SLIDING] * 2, [FULL] * 2], ids=str)
def test_speculators(tmp_path, types, non_causal):
    theirs = by_speculators(tmp_path, types, non_causal)
    assert_same(ours(tmp_path, WINDOW - BLOCK), theirs(WINDOW - BLOCK))
    assert_exported_as_it_is(tmp_path)


def test_speculators_window_counts_from_the_anchor_and_a_servers_from_each_slot(tmp_path):
    by_speculators(tmp_path / "whole", [SLIDING], False)
    for slot, found in enumerate(ours(tmp_path / "whole"), 1):
        theirs = by_speculators(tmp_path / "short", [SLIDING], False, WINDOW - 1 - slot)
        assert_same(found, theirs(30)[slot - 1])


def test_specforges_name_for_a_dspark(tmp_path):
    spec, config = exported(tmp_path, tiny_config(), kind="dspark")
    theirs = {key: config.pop(key) for key in ("markov_rank", "markov_head_type")}
    config["dflash_config"] |= theirs | {"projector_type": "dspark", "attention_mode": "gqa"}
    del config["sample_from_anchor"], config["is_causal"]
    (tmp_path / "config.json").write_bytes(
        orjson.dumps(config | {"architectures": ["DSparkDraftModel"]})
    )
    assert load_drafter(str(tmp_path)).spec == spec
    (tmp_path / "mask_embedding.pt").touch()
    with pytest.raises(InputError, match=r"mask_embedding\.pt"):
        load_drafter(str(tmp_path))
