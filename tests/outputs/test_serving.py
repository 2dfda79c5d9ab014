"""The printed commands keep the rules that vLLM 0.36.0 and SGLang 1.0.1 check as they start."""

import shlex
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from transformers import Qwen3Config

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import Drafting, commands_for, server_line, serving_commands
from tests.model.drafter.parts import spec_for

LORA = Served("/adapter", base="/base", rank=8, unmerged_in=["vLLM", "SGLang"])


def value_of(flag, command, default=None):
    words = shlex.split(command, comments=True)
    return int(words[words.index(flag) + 1]) if flag in words else default


@pytest.mark.parametrize("tokens", [3, 7, 8, 15, 127])
@pytest.mark.parametrize(("batch", "requests"), [(2048, 256), (8192, 1024), (16384, 1024)])
def test_vllms_batch_holds_every_block_beside_an_adapter(tokens, batch, requests):
    command = commands_for(LORA, Drafting("drafter", "dflash", tokens, False))["vLLM"]
    assert value_of("--max-num-seqs", command, requests) * (tokens + 1) <= batch


def test_sglang_is_told_how_many_tokens_a_dspark_drafts():
    command = commands_for(Served("/target"), Drafting("drafter", "dspark", 3, False))["SGLang"]
    assert value_of("--speculative-dspark-block-size", command) == 3
    assert value_of("--speculative-num-draft-tokens", command) == 4


@pytest.mark.parametrize("sampled", [False, True])
def test_sglang_samples_a_lilicorrs_drafts_if_it_was_trained_so(sampled):
    command = commands_for(LORA, Drafting("drafter", "lilicorr", 3, sampled))["SGLang"]
    assert command.startswith("SGLANG_ENABLE_LILICORR_SAMPLING=1 ") == sampled
    assert "--speculative-algorithm DFLASH" in command


def test_vllm_is_asked_for_fewer_recurrent_states_than_its_default():
    drafting = Drafting("drafter", "dflash", 7, False)
    for target in (Served("/target", recurrent=True), Served("/a", base="/b", recurrent=True)):
        assert value_of("--max-num-seqs", commands_for(target, drafting)["vLLM"]) == 128
    assert "--max-num-seqs" not in commands_for(Served("/target"), drafting)["vLLM"]


@pytest.mark.parametrize(("span", "cards"), [(1, 1), (2, 2), (3, 4), (5, 8)])
def test_a_target_that_spanned_cards_is_split_evenly_over_them(tmp_path, span, cards):
    Qwen3Config(num_attention_heads=40, num_key_value_heads=8).save_pretrained(tmp_path)
    target = Served.of(TargetConfig(model=str(tmp_path)), span=span)
    commands = commands_for(target, Drafting("drafter", "dflash", 7, False))
    assert value_of("--tensor-parallel-size", commands["vLLM"], 1) == cards
    assert value_of("--tp-size", commands["SGLang"], 1) == cards


@pytest.mark.parametrize("arrives_later", [False, True])
@pytest.mark.parametrize(
    ("tied", "head", "overridden"),
    [(True, 2, True), (True, 1, False), (True, None, False), (False, 2, False)],
)
def test_sglang_is_told_of_a_head_that_the_config_denies(
    tmp_path, tied, head, overridden, arrives_later
):
    Qwen3Config(tie_word_embeddings=tied).save_pretrained(tmp_path)
    early = Served.of(config := TargetConfig(model=str(tmp_path)))
    tensors = {"model.embed_tokens.weight": torch.ones(8, 4)}
    tensors |= {"lm_head.weight": head * torch.ones(8, 4)} if head else {}
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    target = early if arrives_later else Served.of(config)
    commands = commands_for(target, Drafting("drafter", "dflash", 7, False))
    assert ('{"tie_word_embeddings":false}' in shlex.split(commands["SGLang"])) == overridden
    assert "tie_word" not in commands["vLLM"]


@pytest.mark.parametrize(
    ("kind", "changes", "cure"),
    [("dspark", {}, "drafter.kind=dflash2"), ("dflash", {"untied": True}, "tie_word_embeddings")],
)
def test_a_reason_replaces_a_line_that_sglang_would_misread(kind, changes, cure):
    target = replace(Served("/target", family="gemma4_text", wrapped=True), **changes)
    commands = commands_for(target, drafting := Drafting("drafter", kind, 7, False))
    assert cure in commands["SGLang"] and shlex.split(commands["SGLang"], comments=True) == []
    assert commands["vLLM"].startswith("vllm serve")
    with pytest.raises(InputError, match=cure):
        server_line("SGLang", target, drafting)
    other = commands_for(replace(target, family="qwen3_5_text"), drafting)["SGLang"]
    assert other.startswith("sglang serve")


@pytest.mark.parametrize(("cards", "works"), [(1, True), (2, True), (3, False), (4, False)])
def test_the_drafter_must_split_over_the_cards_too(cards, works):
    spec = spec_for(Qwen3Config(), heads=6, kv_heads=2)
    commands = serving_commands(Served("/target", cards=cards), "drafter", spec)
    refused = [server for server, line in commands.items() if line.startswith("#")]
    assert refused == ([] if works else ["vLLM", "SGLang"])
