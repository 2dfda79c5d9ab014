"""This module tells whether the target could have written some answers.

A token that a model samples is on average as surprising to it as its own entropy, and one that it
chooses greedily is less so. Text by a person or another model is more surprising than that.
"""

import math
from typing import Any

import torch

from asyncdflash.decoding.batched import PREFILL_TOKENS
from asyncdflash.decoding.kv_cache import KVCache

_MOST_ANSWERS, _MOST_TOKENS = 16, 128
_LEAST_EXCESS = 0.1  # in nats a token; rounding and tokenising again add less
_ERRORS = 3  # standard errors by which the mean excess must be above zero


@torch.inference_mode()
def excess_surprise(model: Any, prompt: list[int], answer: list[int]) -> list[float]:
    """Return each answer token's surprise (-log p), less the entropy of the target's choice."""
    cache = KVCache(model)
    for start in range(0, len(prompt) - 1, PREFILL_TOKENS):
        cache.extend([prompt[:-1][start : start + PREFILL_TOKENS]])
    chances = cache.extend([prompt[-1:] + answer[:-1]], len(answer))[0].float().log_softmax(-1)
    # Not torch.special.entr, which on a GPU compiles its kernel at the first call.
    entropy = -(chances.exp() * chances).nansum(-1)
    chosen = chances.gather(1, torch.tensor(answer, device=chances.device)[:, None])[:, 0]
    return (-chosen - entropy).tolist()


def are_foreign(model: Any, prompts: list[list[int]], answers: list[list[int]]) -> bool:
    """Tell whether these answers surprise the target clearly more than its own would."""
    excess = [
        value
        for prompt, answer in list(zip(prompts, answers, strict=True))[:_MOST_ANSWERS]
        if answer
        for value in excess_surprise(model, prompt, answer[:_MOST_TOKENS])
    ]
    if len(excess) < 2:
        return False
    values = torch.tensor(excess)
    error = float(values.std()) / math.sqrt(len(excess))
    return float(values.mean()) > max(_LEAST_EXCESS, _ERRORS * error)
