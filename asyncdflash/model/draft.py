"""The drafter at inference: one sequence, with the context's keys and values cached."""

import functools
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from asyncdflash.model.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter import Blocks, Drafter
from asyncdflash.model.layers import Kernels
from asyncdflash.model.loss import Head
from asyncdflash.model.spec import DrafterSpec


class Draft:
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

    @torch.no_grad()
    def extend(self, features: Tensor) -> None:
        """Append the features [tokens, K * H] of tokens that the target has accepted."""
        positions = torch.arange(self.length, self.length + len(features), device=self.device)
        context, angles = self.drafter.context(features), self.drafter.rope(positions)
        for index, (keys, values) in enumerate(self.cache):
            new_keys, new_values = self.drafter.keys(index, context, angles)
            self.cache[index] = torch.cat((keys, new_keys)), torch.cat((values, new_values))
        self.length += len(features)

    @torch.no_grad()
    def logits(self, anchor_token: int, size: int | None = None) -> Tensor:
        """[B - 1, V] for the tokens after the anchor, which itself follows the context.

        A `size` under the block size drafts a shorter block, as at the end of an answer.
        """
        size = size or self.spec.block_size
        positions = np.arange(self.length, self.length + size)
        attention = {}
        for window in set(self.spec.windows):
            first = np.maximum(positions - window + 1, 0) if window else np.zeros_like(positions)
            seen = Visibility(first, np.full(size, self.length), size, size, self.length)
            attention[window] = GroupedAttention(seen, self.device)
        blocks = Blocks(
            size=size,
            anchors=torch.tensor([anchor_token], device=self.device),
            positions=torch.from_numpy(positions).to(self.device),
            wanted=torch.arange(1, size, device=self.device),
            attention=attention,
        )
        keys = [functools.partial(self.cache.__getitem__, i) for i in range(self.spec.layers)]
        return self.head.logits(self.drafter.decode(blocks, keys))
