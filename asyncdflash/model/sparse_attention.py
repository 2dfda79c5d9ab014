"""The CUDA path: flex attention over a block-sparse mask.

Keys are the context, then the slots. Each row sees two ranges of them, so which tiles are empty,
partial or full is arithmetic on the host: no dense mask, and no wait for the device.
"""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from asyncdflash.model.attention import Visibility
from asyncdflash.model.transfer import upload

TILE = 128


class SparseAttention:
    """Needs rows and tokens padded to a multiple of `TILE`."""

    def __init__(
        self, seen: Visibility, device: torch.device, kernel: Callable[..., Tensor]
    ) -> None:
        self.kernel = kernel
        self.mask = [upload(array, device) for array in sparse_mask(seen)]

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, context_k: Tensor, context_v: Tensor
    ) -> Tensor:
        k, v = torch.cat((context_k, k)), torch.cat((context_v, v))
        return self.kernel(q[None], k[None], v[None], *self.mask)[0]


def sparse_mask(seen: Visibility) -> list[NDArray[np.int32]]:
    """Four bounds per row, then (counts, indices) of the partial and full tiles, both ways."""
    row = np.arange(seen.rows)
    first, stop = (np.pad(x, (0, seen.rows - len(x))) for x in (seen.first, seen.stop))
    # Padding rows see their own "block" too, so that no softmax is empty.
    own_first = seen.tokens + row - row % seen.block_size
    own_stop = np.minimum(own_first + seen.block_size, seen.tokens + seen.rows)

    edge = np.arange(0, seen.tokens + seen.rows, TILE)
    touched = np.zeros((seen.rows // TILE, len(edge)), bool)
    full = np.zeros_like(touched)
    for low, high in ((first, stop), (own_first, own_stop)):
        low, high = low.reshape(-1, TILE), high.reshape(-1, TILE)
        lowest = np.where(high > low, low, edge[-1] + TILE).min(1, keepdims=True)
        touched |= (lowest < edge + TILE) & (high.max(1, keepdims=True) > edge)
        full |= (low.max(1, keepdims=True) <= edge) & (high.min(1, keepdims=True) >= edge + TILE)
    partial = touched & ~full

    arrays = [first, stop, own_first, own_stop]
    for tiles in (partial, full, partial.T, full.T):
        arrays += [tiles.sum(1)[None, None], np.argsort(~tiles, 1, kind="stable")[None, None]]
    return [np.ascontiguousarray(array, np.int32) for array in arrays]


def flex(q: Tensor, k: Tensor, v: Tensor, *mask: Tensor) -> Tensor:
    """q [1, rows, heads, D], k and v [1, tokens + rows, kv_heads, D], and `sparse_mask`."""
    first, stop, own_first, own_stop = mask[:4]

    def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= first[row]) & (key < stop[row])
        return in_context | ((key >= own_first[row]) & (key < own_stop[row]))

    block_mask = BlockMask(
        seq_lengths=(q.shape[1], k.shape[1]),
        kv_num_blocks=mask[4],
        kv_indices=mask[5],
        full_kv_num_blocks=mask[6],
        full_kv_indices=mask[7],
        q_num_blocks=mask[8],
        q_indices=mask[9],
        full_q_num_blocks=mask[10],
        full_q_indices=mask[11],
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=visible,
    )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = flex_attention(q, k, v, block_mask=block_mask, enable_gqa=True)
    assert isinstance(out, Tensor)
    return out.transpose(1, 2)
