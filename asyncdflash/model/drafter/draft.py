"""The drafter at inference: one sequence, with the context's keys and values cached."""

import functools
from collections.abc import Callable, Mapping

import numpy as np
import torch
from torch import Tensor

from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.backbone import Blocks, Drafter
from asyncdflash.model.drafter.kind import Guessing
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec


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
        for window in set(self.spec.windows):
            held = min(self.length, window or self.length)  # A sliding layer keeps no more.
            first = positions - window + 1 - (self.length - held) if window else 0 * positions
            seen = Visibility(np.maximum(first, 0), np.full(size, held), size, size, held)
            attention[window] = GroupedAttention(seen, self.device)
        blocks = Blocks(
            size=size,
            anchors=torch.tensor([anchor_token], device=self.device),
            positions=torch.from_numpy(positions).to(self.device),
            wanted=torch.arange(size - guesses, size, device=self.device),
            attention=attention,
        )
        keys = [functools.partial(self.cache.__getitem__, i) for i in range(self.spec.layers)]
        return self.drafter.decode(blocks, keys)
