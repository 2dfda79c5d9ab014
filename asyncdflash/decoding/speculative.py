"""In speculative decoding, the drafter proposes a block of tokens and the target verifies it."""

from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor

from asyncdflash.config import GenerateConfig
from asyncdflash.decoding.batched import PREFILL_TOKENS
from asyncdflash.decoding.lookup import agreement
from asyncdflash.decoding.sampling import choose, draw, for_drafts, probabilities
from asyncdflash.decoding.verifier import Verifier
from asyncdflash.model.drafter.draft import Draft
from asyncdflash.model.target.features import Tap


@dataclass(frozen=True)
class Decoded:
    """This is an answer, with how many of its tokens each verification committed."""

    tokens: list[int]
    rounds: list[int]  # These leave out the first token, which comes from reading the prompt.


@torch.inference_mode()
def speculate(
    model: Any, draft: Draft, prompt: list[int], stop: list[int], options: GenerateConfig, seed: int
) -> Decoded:
    """Decode one prompt speculatively. `draft` must have no context yet."""
    rng, verifier = Random(seed), Verifier(model, options)
    rounds = []
    with closing(Tap(model, draft.spec.target_layers)) as tap:
        *earlier, last = range(0, len(prompt), PREFILL_TOKENS)
        for start in earlier:
            verifier.read(prompt[start : start + PREFILL_TOKENS])
            draft.extend(tap.take()[0])
        tokens = choose(verifier.read(prompt[last:]), options, [rng])
        features = tap.take()[0]
        while len(tokens) < options.max_new_tokens and tokens[-1] not in stop:
            room = options.max_new_tokens - len(tokens)
            size = min(draft.spec.drafted, room) + 1
            draft.extend(features)
            proposal, draft_logits = draft.propose(
                tokens[-1], size, lambda rows: choose(rows, for_drafts(options), [rng] * len(rows))
            )
            logits = verifier.verify([tokens[-1], *proposal])
            new = accept(proposal, draft_logits, logits, options, rng)[:room]
            count = next((i + 1 for i, token in enumerate(new) if token in stop), len(new))
            verifier.keep(count)
            features = tap.take()[0, -size:][:count]
            tokens += new[:count]
            rounds.append(count)
    return Decoded(tokens, rounds)


def accept(
    proposal: list[int], draft_logits: Tensor, logits: Tensor, options: GenerateConfig, rng: Random
) -> list[int]:
    """Return the accepted part of the proposal, followed by one token of the target's own.

    `draft_logits` [n, V] are the drafter's, and `logits` [n + 1, V] the target's. When sampling, a
    token drawn with chance q stays with chance p / q, and a rejected one is replaced from the
    excess of p over q. Together these give exactly the target's distribution p.
    """
    if options.temperature == 0:
        best = logits.argmax(-1).tolist()
        return best[: agreement(proposal, best) + 1]
    p, q = probabilities(logits, options), probabilities(draft_logits, for_drafts(options))
    slots = list(range(len(proposal)))
    for slot, ratio in enumerate((p[slots, proposal] / q[slots, proposal]).tolist()):
        if rng.random() >= ratio:
            return proposal[:slot] + draw((p[slot] - q[slot]).clamp_min(0)[None], [rng])
    return proposal + draw(p[-1:], [rng])
