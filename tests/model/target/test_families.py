"""The families that servers take, each as a tiny random model."""

import logging
import re

import numpy as np
import orjson
import pytest
import torch
import transformers

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.target import features
from asyncdflash.model.target.families import FAMILIES, servers_for
from asyncdflash.model.target.features import LAST, Target, decoder_layers
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
from asyncdflash.plan.planner import make_plan
from tests import targets
from tests.runs import ROOT, Run, write_rows
from tests.targets import CHAT_TEMPLATE, NEWER, save_tiny_target, tiny_config, tiny_tokenizer

LISTED = sorted(name for names in FAMILIES.values() for name in names.split())
ROWS = [np.random.RandomState(n).randint(4, 260, n).astype(np.int32) for n in (70, 9, 33)]


def load(folder):
    return load_model(TargetConfig(model=str(folder)), "cpu")


def inputs_of_the_next_layers(model, tokens, layer_ids):
    """What servers hand to a drafter: a layer's input, or the mean of its streams."""
    found, width = [], model.config.get_text_config().hidden_size

    def keep(layer, arguments, options):
        hidden = arguments[0] if arguments else options["hidden_states"]
        hidden = hidden[0] if model.config.model_type == "gemma3n_text" else hidden
        found.append(hidden.reshape(len(tokens), -1, width).mean(1))

    layers = [decoder_layers(model)[index + 1] for index in layer_ids]
    hooks = [layer.register_forward_pre_hook(keep, with_kwargs=True) for layer in layers]
    model(torch.tensor(tokens)[None].long())
    for hook in hooks:
        hook.remove()
    return torch.cat(found, 1)


def assert_right_together_and_in_pieces(folder, monkeypatch):
    model = load(folder)
    expected = [inputs_of_the_next_layers(model, tokens, [0, 2]) for tokens in ROWS]
    target, passes = Target(model, [0, 2]), []
    torch.testing.assert_close(target.features(ROWS, int), expected, atol=1e-3, rtol=1e-3)
    monkeypatch.setattr(features, "PIECE_TOKENS", 21)
    target.layers[0].register_forward_hook(lambda *_: passes.append(1))
    torch.testing.assert_close(target.features(ROWS, int), expected, atol=1e-3, rtol=1e-3)
    assert len(passes) == 4 + 1 + 2


@pytest.mark.parametrize("family", [*targets.FAMILIES, *NEWER])
def test_features_are_those_that_servers_take(family, tmp_path, monkeypatch):
    assert_right_together_and_in_pieces(save_tiny_target(tmp_path, family), monkeypatch)


@pytest.mark.parametrize("family", [*targets.FAMILIES, *NEWER])
def test_the_last_hidden_state_gives_the_targets_own_logits(family, tmp_path):
    model = load(save_tiny_target(tmp_path, family))
    expected = [model(torch.tensor(tokens)[None].long()).logits[0] for tokens in ROWS]
    target = Target(model, [0, LAST])
    head = Head(target.head, target.spec.logit_multiplier, target.spec.logit_cap)
    found = [head.logits(one.chunk(2, 1)[1]) for one in target.features(ROWS, int)]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("family", NEWER)
def test_the_micro_batch_does_not_change_the_loss(family, chats, tmp_path, caplog, cli):
    caplog.set_level(logging.INFO, "asyncdflash")
    folder = save_tiny_target(tmp_path / "target", family)
    run = Run(folder, chats, tmp_path / "small", {"train.steps": 2, "train.micro_tokens": 32})
    other = run.but({"train.micro_tokens": 1024}, tmp_path / "large")
    assert run.train().losses == pytest.approx(other.train().losses, abs=2e-5)
    assert "one conversation at a time" in caplog.text
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "count to ten"}])
    assert cli("eval", run.out, "--data", prompts, "--max-new-tokens", 24, "--json").json[
        "identical"
    ]


@pytest.mark.slow
@pytest.mark.timeout(900)
@pytest.mark.parametrize("family", NEWER)
def test_it_trains_with_no_flags(family, chats, tmp_path, cli):
    folder = save_tiny_target(tmp_path / "target", family)
    done = cli("train", "--target", folder, "--data", chats, "--out", tmp_path / "run")
    assert done.status == 0, done.err
    summary = Run(folder, chats, tmp_path / "run").summary
    assert summary["acceptance_length"] >= 1 and summary["compiles_after_warmup"] == 0


@pytest.mark.slow
@pytest.mark.parametrize("family", LISTED)
def test_every_listed_family_runs(family, chats, tmp_path, monkeypatch):
    folder = targets.save_shrunk_target(tmp_path / "target", family)
    changes = {"train.steps": 1, "train.step_tokens": 100}
    assert np.isfinite(Run(folder, chats, tmp_path / "run", changes).train().losses).all()
    assert_right_together_and_in_pieces(folder, monkeypatch)


def test_recurrent_layers_that_the_config_does_not_list_are_not_left_to_the_probe(tmp_path):
    target = Target(load(targets.save_shrunk_target(tmp_path, "bamba")), [2])
    assert target.why_unpacked == "it has recurrent layers"


def test_the_manuals_table_is_the_one_in_the_code():
    page, servers = (ROOT / "docs/targets.md").read_text(), ("vLLM", "SGLang", "llama.cpp")
    rows = re.findall(r"^\| (`.*`) \| (yes|no) \| (yes|no) \| (yes|no) \|$", page, re.M)
    shown = {
        name: tuple(server for server, mark in zip(servers, marks, strict=True) if mark == "yes")
        for names, *marks in rows
        for name in re.findall(r"`(\w+)`", names)
    }
    assert shown == {name: servers_for(name) for name in {*LISTED, *shown}}


@pytest.mark.parametrize(
    ("family", "warned"), [("qwen2_moe", False), ("qwen2_vl", True), ("mistral", False)]
)
def test_the_plan_warns_of_a_family_that_no_server_takes(family, warned, tmp_path, caplog):
    transformers.AutoConfig.for_model(family).save_pretrained(tmp_path)
    make_plan(load_config(flags={"target.model": str(tmp_path)}))
    assert ("no server is known" in caplog.text) == warned


def test_a_template_kept_for_the_processor_is_found(tmp_path):
    tiny_config().save_pretrained(tmp_path)
    tiny_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "chat_template.json").write_bytes(orjson.dumps({"chat_template": CHAT_TEMPLATE}))
    assert load_tokenizer(TargetConfig(model=str(tmp_path))).chat_template == CHAT_TEMPLATE
