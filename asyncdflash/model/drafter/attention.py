"""Who sees what, and attention over it a few blocks at a time.

This is the path for the CPU, where flex attention has no backward, and for uncompiled runs. Each
group of blocks attends to its own rows and to the part of its own conversation that it can see,
and is recomputed in the backward pass, so memory is linear in the length.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.model.transfer import upload

# A small group wastes the least arithmetic, and a large one takes the fewest launches.
_CPU_GROUP_ROWS, _GPU_GROUP_ROWS = 64, 2048


@dataclass(frozen=True)
class Visibility:
    """Row r, if it is a slot, sees its own block and the context tokens first[r] <= t < stop[r]."""

    first: NDArray[np.int64]  # [slots]
    stop: NDArray[np.int64]  # [slots]
    block_size: int
    rows: int  # with padding
    tokens: int  # with padding
    causal: bool = False  # whether it sees its own block only up to itself


class GroupedAttention:
    """The drafter's attention for one micro-batch, computed for a few blocks at a time."""

    def __init__(self, seen: Visibility, device: torch.device) -> None:
        self.block_size, self.causal = seen.block_size, seen.causal
        self.first, self.stop = upload(seen.first, device), upload(seen.stop, device)
        most = _CPU_GROUP_ROWS if device.type == "cpu" else _GPU_GROUP_ROWS
        self.groups = list(_groups(seen, most))

    def __call__(self, *tensors: Tensor) -> Tensor:
        return _Recomputed.apply(self, *tensors)

    def attend(self, rows: slice, tokens: slice, *parts: Tensor) -> Tensor:
        """Attention for one group of rows over its own blocks and these context tokens."""
        q, k, v, context_k, context_v = parts
        token = torch.arange(tokens.start, tokens.stop, device=q.device)
        block = torch.arange(len(q), device=q.device) // self.block_size
        in_context = (token >= self.first[rows, None]) & (token < self.stop[rows, None])
        in_block = block[:, None] == block
        mask = torch.cat((in_context, in_block.tril() if self.causal else in_block), 1)
        q, k, v = (
            x.transpose(0, 1)[None]
            for x in (q, torch.cat((context_k, k)), torch.cat((context_v, v)))
        )
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)[0].transpose(0, 1)


def _groups(seen: Visibility, most: int) -> Iterator[tuple[slice, slice]]:
    """Runs of whole blocks whose contexts overlap, as (rows, context tokens)."""
    size, slots = seen.block_size, len(seen.first)
    start = 0
    for end in range(size, slots + 1, size):
        if end == slots or end - start >= most or seen.first[end] >= seen.stop[end - 1]:
            first, stop = seen.first[start:end].min(), seen.stop[start:end].max()
            yield slice(start, end), slice(int(first), int(stop))
            start = end


def _parts(tensors: Any, rows: slice, tokens: slice) -> list[Tensor]:
    return [x[rows] for x in tensors[:3]] + [x[tokens] for x in tensors[3:]]


class _Recomputed(torch.autograd.Function):
    """Attention that keeps only its inputs, and runs again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, attention: GroupedAttention, *tensors: Tensor) -> Tensor:
        """Attend group by group."""
        ctx.attention = attention
        ctx.save_for_backward(*tensors)
        out = torch.zeros_like(tensors[0])
        for rows, tokens in attention.groups:
            out[rows] = attention.attend(rows, tokens, *_parts(tensors, rows, tokens))
        return out

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Run each group again, and add up its gradients in float32."""
        tensors = [x.detach() for x in ctx.saved_tensors]
        totals = [torch.zeros_like(x, dtype=torch.float32) for x in tensors]
        for rows, tokens in ctx.attention.groups:
            parts = [x.requires_grad_() for x in _parts(tensors, rows, tokens)]
            with torch.enable_grad():
                out = ctx.attention.attend(rows, tokens, *parts)
            gradients = torch.autograd.grad(out, parts, upstream[0][rows])
            for total, gradient in zip(_parts(totals, rows, tokens), gradients, strict=True):
                total += gradient
        return None, *(total.to(x.dtype) for total, x in zip(totals, tensors, strict=True))
