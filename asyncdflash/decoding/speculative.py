"""In speculative decoding, the drafter proposes a block of tokens and the target verifies it."""

import copy
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from asyncdflash.config import GenerateConfig
from asyncdflash.decoding.batched import PREFILL_TOKENS
from asyncdflash.decoding.kv_cache import KVCache
from asyncdflash.decoding.sampling import choose, draw, for_drafts, penalised, probabilities, tally
from asyncdflash.model.drafter.draft import Draft
from asyncdflash.model.target.features import Tap
from asyncdflash.run.figures import agreement

MOST_PENDING = 32  # More pending tokens than this get a pass of their own.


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


class Verifier:
    """A verifier has the target read a block, and then forget the block's rejected end.

    Keys and values can be cropped, but a recurrent state cannot. So after a rejection a hybrid
    target goes back to its state before the pass, and the accepted tokens become pending: they
    are read again in front of the next block, at no extra pass.
    """

    def __init__(self, model: Any, options: GenerateConfig | None = None) -> None:
        """The logits that it returns have the penalties of `options`."""
        self._options = options or GenerateConfig()
        self._prompt: list[int] = []
        self._answer: list[int] = []
        self._cache = KVCache(model)
        self._layers = self._cache.inner.layers
        self._saved: dict[int, Any] = {}
        self._recurrent = []
        for index, layer in enumerate(self._layers):
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                self._recurrent.append(index)
            elif hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording()
        self._pending: list[int] = []
        self._block: list[int] = []

    def read(self, prompt: list[int]) -> Tensor:
        """Read the prompt, and return the logits after it, [1, V]."""
        self._prompt += prompt
        return self._penalised(self._cache.extend([prompt])[0], [[]])

    def verify(self, block: list[int]) -> Tensor:
        """Return the logits after each token of the block, [len(block), V]. `keep` must follow."""
        if len(self._pending) > MOST_PENDING:
            self._cache.extend([self._pending])
            self._pending = []
        self._saved = {index: copy.deepcopy(self._layers[index]) for index in self._recurrent}
        self._block = block
        logits = self._cache.extend([self._pending + block], keep=len(block))[0]
        return self._penalised(logits, [block[: slot + 1] for slot in range(len(block))])

    def _penalised(self, logits: Tensor, guesses: list[list[int]]) -> Tensor:
        seen = (tally(self._prompt, self._answer + guess) for guess in guesses)
        return penalised(logits, seen, self._options)

    def keep(self, count: int) -> None:
        """Accept the first `count` tokens of the block."""
        self._answer += self._block[:count]
        surplus = len(self._block) - count
        if surplus and self._recurrent:
            surplus = len(self._pending) + len(self._block)
            self._pending += self._block[:count]
        else:
            self._pending = []
        self._cache.length -= surplus
        for index, layer in enumerate(self._layers):
            if index not in self._saved:
                layer.crop(-surplus)
            elif surplus:
                self._layers[index] = self._saved[index]
