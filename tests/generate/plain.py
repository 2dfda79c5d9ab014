"""Tiny models in memory, and decoding with no cache at all to judge ours by."""

import functools

import torch
import transformers

from asyncdflash.model.target.pretrained import auto_class
from tests.targets import tiny_config


@functools.cache
def tiny_model(family="llama", **changes):
    config = tiny_config(family, **changes)
    torch.manual_seed(0)
    transformers.logging.set_verbosity_error()
    return auto_class(config).from_config(config).eval().requires_grad_(False)


def logits_of(model, tokens):
    return model(input_ids=torch.tensor([tokens]), use_cache=False).logits[0]


def assert_greedy(model, prompt, answer, stop, limit):
    """One causal pass over the whole text shows what plain greedy decoding would choose."""
    assert logits_of(model, prompt + answer)[len(prompt) - 1 : -1].argmax(-1).tolist() == answer
    assert not set(answer[:-1]) & set(stop)
    assert len(answer) == limit or (len(answer) < limit and answer[-1] in stop)
