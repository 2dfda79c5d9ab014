"""`drafter.init`: the formats that it reads, what it refuses, and what it saves."""

import shutil
from dataclasses import replace

import orjson
import pytest
import safetensors.torch
import torch

from asyncdflash.errors import InputError
from asyncdflash.evaluate import evaluate
from asyncdflash.generate.speculative import Draft
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from tests.model.drafter.parts import random_weights, spec_for
from tests.runs import Run, broken_at, write_rows
from tests.targets import save_letter_target, save_tiny_target, tiny_config

STILL = {"train.steps": 1, "train.lr": 1e-12}


def speculators_folder(folder, kind="dflash", **changes):
    """Keys and tensors as speculators 0.9 writes them."""
    spec = spec_for(tiny_config(), kind=kind, target_layers=[0, 2])
    ours, weights = to_json(spec), random_weights(spec)
    keys = "hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim vocab_size"
    keys += " num_key_value_heads rms_norm_eps max_position_embeddings rope_parameters model_type"
    config = {
        "architectures": ["DFlashSpeculator"],
        "speculators_model_type": kind,
        "transformer_layer_config": {key: ours[key] for key in keys.split()},
        "aux_hidden_state_layer_ids": [1, 3],
        "draft_vocab_size": 264,
        "block_size": 8,
        "mask_token_id": 3,
        "target_hidden_size": None,
        **vars(spec.kind),
    }
    folder.mkdir()
    (folder / "config.json").write_bytes(orjson.dumps(config | changes))
    copies = {"lm_head.weight": torch.zeros(100, 32), "d2t": torch.zeros(100)}
    safetensors.torch.save_file(weights | copies, folder / "model.safetensors")
    return spec, weights


@pytest.mark.parametrize("kind", ["dflash", "dflash2", "dspark"])
def test_speculators_format_comes_out_in_the_authors(tiny_run, tmp_path, kind, caplog):
    spec, weights = speculators_folder(tmp_path / "theirs", kind)
    run = tiny_run.but(STILL | {"drafter.init": str(tmp_path / "theirs")}).train()
    saved = load_drafter(str(run.out))
    assert saved.spec == spec
    torch.testing.assert_close(saved.weights, {n: w.bfloat16() for n, w in weights.items()})
    assert "does without" not in caplog.text


@pytest.mark.parametrize(("asked", "causal"), [(None, None), (False, False)])
def test_causal_sliding_layers_are_trained_as_they_are_unless_asked(
    tiny_run, tmp_path, caplog, asked, causal
):
    spec = replace(spec_for(tiny_config(), sliding_window=12, sliding_layers=[0]), causal=None)
    save_drafter(tmp_path / "theirs", spec, random_weights(spec), "some/target")
    changes = {"drafter.init": str(tmp_path / "theirs"), "drafter.causal": asked}
    run = broken_at(tiny_run.but(changes | {"train.checkpoint_every": 1}), 3).train()
    assert load_drafter(str(run.out)).spec == replace(spec, causal=causal)
    assert ("llama.cpp cannot run" in caplog.text) == (causal is None)


def test_what_training_can_do_without_is_said_once_and_refused_by_eval(tiny_run, tmp_path, caplog):
    speculators_folder(tmp_path / "theirs", draft_vocab_size=100)
    tiny_run.but(STILL | {"drafter.init": str(tmp_path / "theirs")}).train()
    assert caplog.text.count("reduced draft_vocab_size") == 1
    with pytest.raises(InputError, match="reduced draft_vocab_size"):
        load_drafter(str(tmp_path / "theirs"))


@pytest.mark.parametrize(
    ("theirs", "ours", "message"),
    [
        ({"speculators_model_type": "eagle3"}, {}, "speculators_model_type is eagle3"),
        ({"sample_from_anchor": True}, {}, "sample_from_anchor is True"),
        ({"target_hidden_size": 64}, {}, "target_hidden_size"),
        ({"mask_token_id": None}, {}, "has no 'mask_token_id'"),
        ({"aux_hidden_state_layer_ids": [0, 3]}, {}, r"target_layer_ids are \[-1, 2\]"),
        ({"aux_hidden_state_layer_ids": [1, 4]}, {}, r"target_layer_ids are \[0, 3\]"),
        ({"aux_hidden_state_layer_ids": [1]}, {}, r"fc\.weight is \(32, 64\)"),
        ({}, {"drafter.kind": "dflash"}, "drafter.kind is dflash here and dflash2"),
        ({}, {"drafter.selector_rank": 7}, "drafter.selector_rank is 7 here"),
    ],
)
def test_a_mismatch_is_refused_by_field(tiny_run, tmp_path, theirs, ours, message):
    speculators_folder(tmp_path / "theirs", "dflash2", **theirs)
    with pytest.raises(InputError, match=message):
        tiny_run.but({"drafter.init": str(tmp_path / "theirs")} | ours).train()
    assert not tiny_run.out.exists()


def test_a_drafter_for_another_target_is_refused_by_field(tiny_run, tmp_path):
    speculators_folder(tmp_path / "theirs")
    wider = save_tiny_target(tmp_path / "wider", hidden_size=64)
    with pytest.raises(InputError, match="hidden_size is 32 in the drafter, 64 in the target"):
        Run(wider, tiny_run.data, tiny_run.out, {"drafter.init": str(tmp_path / "theirs")}).train()


def test_a_dflash_drafter_that_grows_into_a_dflash2_starts_by_drafting_the_same(tiny_run, tmp_path):
    spec = spec_for(tiny_config())
    save_drafter(tmp_path / "first", spec, random_weights(spec), "some/target")
    changes = {"drafter.init": str(tmp_path / "first"), "drafter.kind": "dflash2"}
    run = tiny_run.but(STILL | changes).train()
    torch.manual_seed(0)
    table, features = torch.randn(264, 32), torch.randn(9, 32 * len(spec.target_layers))
    kinds, paths, logits = [], [], []
    for saved in (load_drafter(str(tmp_path / "first")), load_drafter(str(run.out))):
        draft = Draft(saved.spec, saved.weights, table, table)
        draft.extend(features)
        kinds.append(saved.spec.kind.name)
        paths.append(draft.propose(5, 8, lambda rows: rows.argmax(1).tolist())[0])
        logits.append(draft.logits(5))
    assert (kinds, paths[0]) == (["dflash", "dflash2"], paths[1])
    torch.testing.assert_close(*logits, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_on_a_changed_target_a_warm_start_gets_further_in_a_third_of_the_steps(tmp_path):
    base = save_letter_target(tmp_path / "base")
    tuned = shutil.copytree(base, tmp_path / "tuned")
    weights = safetensors.torch.load_file(base / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for name in (name for name in sorted(weights) if "_proj" in name):
        weights[name] += 0.001 * torch.randn(weights[name].shape, generator=generator)
    safetensors.torch.save_file(weights, tuned / "model.safetensors", {"format": "pt"})
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Go on."}])
    changes = {"train.anchors": 128, "generate.max_new_tokens": 128}
    changes |= {"drafter.block_size": 4, "workers.drafters": ["cpu"]}

    def length(name, more):
        run = Run(tuned, prompts, tmp_path / name, changes | more).train()
        return evaluate(run.config, str(run.out)).acceptance_length

    Run(base, prompts, tmp_path / "first", changes | {"train.steps": 100}).train()
    start = {"drafter.init": str(tmp_path / "first"), "train.lr": 0.0025}
    warm = length("warm", start | {"train.steps": 3})
    fresh = length("fresh", {"train.steps": 9})
    assert warm > fresh
