"""This module chooses tokens from logits.

Randomness comes in as plain uniform numbers from a private `random.Random`, so a prompt's draws
depend on neither its neighbours, the device nor torch's global generator.
"""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from random import Random

import torch
from torch import Tensor

from asyncdflash.config import GenerateConfig


def penalised(logits: Tensor, seen: Iterable[Mapping[int, int]], options: GenerateConfig) -> Tensor:
    """Apply the penalties to logits [n, V], as vLLM defines them.

    `seen` has each row's tokens so far, with how often each is in the answer: 0 if only the prompt
    has it. It is not read if no penalty is set.
    """
    repetition = options.repetition_penalty or 1
    presence, frequency = options.presence_penalty or 0, options.frequency_penalty or 0
    if (repetition == 1 and not (presence or frequency)) or not len(logits):
        return logits
    width, logits = logits.shape[1], logits.float()
    pairs = [(i * width + token, n) for i, row in enumerate(seen) for token, n in row.items()]
    places, counts = torch.tensor(pairs, device=logits.device).T
    scores = logits.take(places)
    scores = torch.where(scores > 0, scores / repetition, scores * repetition)
    return logits.put(places, scores - frequency * counts - presence * (counts > 0))


def tally(prompt: Iterable[int], answer: Iterable[int] = ()) -> Counter[int]:
    """Return one row's `seen`, for `penalised`."""
    seen = Counter(dict.fromkeys(prompt, 0))
    seen.update(answer)
    return seen


def probabilities(logits: Tensor, options: GenerateConfig) -> Tensor:
    """Turn logits [n, V] into probabilities, by temperature, min-p, top-k and top-p in turn.

    That is vLLM's order. A setting that is None is off.
    """
    scores = logits.float()
    scores = (scores - scores.amax(-1, keepdim=True)).double() / options.temperature
    if options.min_p:
        scores = scores.masked_fill(scores < math.log(options.min_p), -torch.inf)
    if options.top_k and options.top_k < scores.shape[-1]:
        least = scores.topk(options.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < least, -torch.inf)
    chances = scores.softmax(-1)
    if options.top_p is None or options.top_p == 1:
        return chances
    ranked, order = chances.sort(descending=True, stable=True)
    beyond = ranked.cumsum(-1) - ranked >= options.top_p
    chances = chances.scatter(-1, order, ranked.masked_fill(beyond, 0))
    return chances / chances.sum(-1, keepdim=True)


def for_drafts(options: GenerateConfig) -> GenerateConfig:
    """Return how drafts are sampled: at the temperature alone, as in vLLM and SGLang."""
    return GenerateConfig(temperature=options.temperature)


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
