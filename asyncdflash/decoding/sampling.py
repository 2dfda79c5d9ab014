"""This module chooses tokens from logits.

Randomness comes in as plain uniform numbers from a private `random.Random`, so a prompt's draws
depend on neither its neighbours, the device nor torch's global generator.
"""

from collections.abc import Sequence
from random import Random

import torch
from torch import Tensor

from asyncdflash.config import GenerateConfig


def probabilities(logits: Tensor, options: GenerateConfig) -> Tensor:
    """Turn logits [n, V] into probabilities, by temperature, top-k and top-p, in that order."""
    scores = logits.float()
    scores = (scores - scores.amax(-1, keepdim=True)).double() / options.temperature
    if 0 < options.top_k < scores.shape[-1]:
        least = scores.topk(options.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < least, -torch.inf)
    chances = scores.softmax(-1)
    if options.top_p == 1:
        return chances
    ranked, order = chances.sort(descending=True, stable=True)
    beyond = ranked.cumsum(-1) - ranked >= options.top_p
    chances = chances.scatter(-1, order, ranked.masked_fill(beyond, 0))
    return chances / chances.sum(-1, keepdim=True)


def draw(weights: Tensor, rngs: Sequence[Random]) -> list[int]:
    """Draw one token per row of `weights` [n, V], which need not sum to one."""
    running = weights.cumsum(-1)
    # In (0, 1], so that the search can land on no token of weight zero.
    shares = running.new_tensor([1 - rng.random() for rng in rngs])[:, None]
    return torch.searchsorted(running, shares * running[:, -1:])[:, 0].tolist()


def choose(logits: Tensor, options: GenerateConfig, rngs: Sequence[Random]) -> list[int]:
    """Choose one token per row of `logits` [n, V]: the likeliest, or a sample."""
    if options.temperature == 0:
        return logits.argmax(-1).tolist()
    return draw(probabilities(logits, options), rngs)
