"""Speculative decoding of one prompt: the drafter proposes a block, the target verifies it."""

from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from asyncdflash.config import GenerateConfig
from asyncdflash.decoding.lookup import agreement
from asyncdflash.decoding.sampling import choose, draw, probabilities
from asyncdflash.decoding.verifier import Verifier
from asyncdflash.model.drafter.draft import Draft
from asyncdflash.model.target.features import tapped


@dataclass(frozen=True)
class Decoded:
    tokens: list[int]
    rounds: list[int]  # tokens committed by each verification; the first token needs none


@torch.inference_mode()
def speculate(
    model: Any, draft: Draft, prompt: list[int], stop: list[int], options: GenerateConfig, seed: int
) -> Decoded:
    """`draft` must have no context yet."""
    source, verifier = Random(seed), Verifier(model)
    rounds = []
    with tapped(model, draft.spec.target_layers) as tap:
        tokens = choose(verifier.read(prompt), options, [source])
        features = tap.take()[0]
        while len(tokens) < options.max_new_tokens and tokens[-1] not in stop:
            room = options.max_new_tokens - len(tokens)
            size = min(draft.spec.block_size, room + 1)
            draft.extend(features)
            proposal, guesses = draft.propose(
                tokens[-1], size, lambda rows: choose(rows, options, [source] * len(rows))
            )
            logits = verifier.verify([tokens[-1], *proposal])
            new = settle(proposal, guesses, logits, options, source)[:room]
            count = next((i + 1 for i, token in enumerate(new) if token in stop), len(new))
            verifier.keep(count)
            features = tap.take()[0, -size:][:count]
            tokens += new[:count]
            rounds.append(count)
    return Decoded(tokens, rounds)


def settle(
    proposal: list[int], guesses: Tensor, logits: Tensor, options: GenerateConfig, source: Random
) -> list[int]:
    """The accepted part of the proposal, and one token of the target's own.

    `guesses` [n, V] are the drafter's logits, and `logits` [n + 1, V] the target's. When sampling,
    a token drawn with chance q stays with chance p / q, and a rejected one is replaced from the
    excess of p over q: together, exactly p.
    """
    if options.temperature == 0:
        best = logits.argmax(-1).tolist()
        return best[: agreement(proposal, best) + 1]
    p, q = probabilities(logits, options), probabilities(guesses, options)
    slots = list(range(len(proposal)))
    for slot, ratio in enumerate((p[slots, proposal] / q[slots, proposal]).tolist()):
        if source.random() >= ratio:
            return proposal[:slot] + draw((p[slot] - q[slot]).clamp_min(0)[None], [source])
    return proposal + draw(p[-1:], [source])
