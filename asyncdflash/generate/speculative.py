"""Speculative decoding: the drafter proposes a block of tokens, and the target checks it."""

import copy
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from asyncdflash.config import GenerateConfig
from asyncdflash.generate.batched import (
    choose,
    draw,
    for_drafts,
    pass_length,
    penalised,
    probabilities,
    tally,
)
from asyncdflash.generate.kv_cache import KVCache
from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.backbone import Blocks, Drafter
from asyncdflash.model.drafter.kind import Guessing
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec, View
from asyncdflash.model.target.features import Tap
from asyncdflash.outputs.figures import agreement

MOST_PENDING = 32  # More pending tokens than this get a pass of their own.


class Draft:
    """Drafts blocks for one sequence, as it grows."""

    def __init__(
        self, spec: DrafterSpec, weights: Mapping[str, Tensor], embedding: Tensor, head: Tensor
    ) -> None:
        """`embedding` and `head` are the target's raw tables, [V, H]."""
        self.spec, self.device = spec, embedding.device
        weights = {name: weight.to(embedding) for name, weight in weights.items()}
        self.drafter = Drafter(spec, weights, embedding, Kernels())
        self.head = Head(head, spec.logit_multiplier, spec.logit_cap)
        empty = embedding.new_empty(0, spec.kv_heads, spec.head_dim)
        self.cache = [(empty, empty)] * spec.layers
        self.length = 0
        self._before = embedding.new_zeros(1, spec.hidden_size)  # the last token's mixed features

    @torch.no_grad()
    def extend(self, features: Tensor) -> None:
        """Append the features [tokens, K * H] of tokens that the target has accepted."""
        positions = torch.arange(self.length, self.length + len(features), device=self.device)
        context = self.drafter.context(features, positions)
        for index, (keys, values) in enumerate(self.cache):
            new_keys, new_values = self.drafter.layers[index].keys(context)
            seen = slice(-(self.spec.windows[index] or 0), None)
            keys, values = torch.cat((keys, new_keys)), torch.cat((values, new_values))
            self.cache[index] = keys[seen], values[seen]
        self.length += len(features)
        self._before = context.hidden[-1:]

    @torch.no_grad()
    def propose(
        self, anchor_token: int, size: int, choose: Callable[[Tensor], list[int]]
    ) -> tuple[list[int], Tensor]:
        """The `size` - 1 tokens after the anchor, and the logits that they were chosen from.

        `choose` picks a token from logits [1, V].
        """
        hidden = self._hidden(anchor_token, size - 1)
        logits, path = self.head.logits(hidden), [anchor_token]
        block = Guessing(hidden[None], self._before, lambda _, guess: logits[guess : guess + 1])
        rank = self.spec.kind.ranker(self.drafter, block)
        for guess, row in enumerate(logits[:, None]):
            which, previous = torch.tensor([[0], path[-1:]], device=self.device)
            path += choose(row.copy_(rank(which, guess, previous)))
        return path[1:], logits

    @torch.no_grad()
    def logits(self, anchor_token: int) -> Tensor:
        """The head's logits for a whole block, [S, V], before the kind re-ranks them."""
        return self.head.logits(self._hidden(anchor_token, self.spec.drafted))

    def _hidden(self, anchor_token: int, guesses: int) -> Tensor:
        """The anchor follows the context. At the end of an answer, a block makes fewer guesses."""
        size = self.spec.kind.first_guess + guesses
        positions = np.arange(self.length, self.length + size)
        attention = {}
        for window, causal in set(self.spec.views):
            held = min(self.length, window or self.length)  # A sliding layer keeps no more.
            first = positions - window + 1 - (self.length - held) if window else 0 * positions
            seen = Visibility(np.maximum(first, 0), np.full(size, held), size, size, held, causal)
            attention[View(window, causal)] = GroupedAttention(seen, self.device)
        blocks = Blocks(
            size=size,
            anchors=torch.tensor([anchor_token], device=self.device),
            positions=torch.from_numpy(positions).to(self.device),
            wanted=torch.arange(size - guesses, size, device=self.device),
            attention=attention,
        )
        keys = [functools.partial(self.cache.__getitem__, i) for i in range(self.spec.layers)]
        return self.drafter.decode(blocks, keys)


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
        *earlier, last = range(0, len(prompt), piece := pass_length(prompt))
        for start in earlier:
            verifier.read(prompt[start : start + piece])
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


@torch.inference_mode()
def features_along(model: Any, layers: Sequence[int], tokens: list[int]) -> dict[int, Tensor]:
    """These layers' outputs at each of the tokens, [tokens, H]."""
    cache, parts = KVCache(model), []
    with closing(Tap(model, layers)) as tap:
        for start in range(0, len(tokens), piece := pass_length(tokens)):
            cache.extend([tokens[start : start + piece]])
            parts.append(tap.take()[0])
    return dict(zip(layers, torch.cat(parts).chunk(len(layers), 1), strict=True))


@torch.inference_mode()
def redraft(
    draft: Draft,
    by_layer: Mapping[int, Tensor],
    tokens: list[int],
    start: int,
    end: int,
    accepts: Callable[..., Tensor],
) -> list[int]:
    """The rounds in which `speculate` would have written the `tokens` from `start` on.

    The answer was not to go past position `end`. `accepts` tells which drafts stay, from their
    logits, the true tokens and their positions.
    """
    features = torch.cat([by_layer[layer] for layer in draft.spec.target_layers], 1)
    rounds, anchor = [], start
    while truth := tokens[anchor + 1 : anchor + 1 + draft.spec.drafted]:
        draft.extend(features[draft.length : anchor])
        size, path = min(draft.spec.drafted + 1, end - anchor), ([one] for one in truth)
        _, logits = draft.propose(tokens[anchor], size, functools.partial(_next_of, path))
        positions = anchor + 1 + np.arange(len(truth))
        right = accepts(logits[: len(truth)], torch.tensor(truth, device=draft.device), positions)
        rounds.append(min(int(right.cumprod(0).sum()) + 1, len(tokens) - 1 - anchor))
        anchor += rounds[-1]
    return rounds


def _next_of(path: Iterator[list[int]], _: Tensor) -> list[int]:
    return next(path, [0])  # Past the answer's end, any token will do.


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

    def __init__(self, model: Any, options: GenerateConfig) -> None:
        """The logits that it returns have the penalties of `options`."""
        self._options = options
        self._prompt: list[int] = []
        self._answer: list[int] = []
        self._cache = KVCache(model)
        self._layers = self._cache.inner.layers
        self._saved: dict[int, Any] = {}
        self._recurrent = []
        for index, layer in enumerate(self._layers):
            # Older transformers cannot crop DeepSeek V4's compressed keys either.
            if isinstance(layer, LinearAttentionCacheLayerMixin) or hasattr(layer, "compressed_kv"):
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
