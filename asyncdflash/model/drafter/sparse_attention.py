"""The CUDA path: flex attention over a block-sparse mask, for the drafter and the target.

Each row sees two ranges of the keys, so which tiles are empty, partial or full is arithmetic on
the host: no dense mask, and no wait for the device. All lengths are multiples of `TILE`.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from asyncdflash.model.drafter.attention import Visibility
from asyncdflash.model.transfer import upload

TILE = 128

Bounds = NDArray[np.int64]  # [rows]


class SparseAttention:
    """The drafter's attention for one micro-batch. Its keys are the context, then the slots."""

    def __init__(
        self, seen: Visibility, device: torch.device, kernel: Callable[..., Tensor]
    ) -> None:
        self.kernel = kernel
        self.mask = [upload(array, device) for array in sparse_mask(seen)]

    def __call__(self, *tensors: Tensor) -> Tensor:
        return self.kernel(*tensors, self.mask)


def sparse_mask(seen: Visibility) -> list[NDArray[np.int32]]:
    """The `tile_mask` of the drafter's slots."""
    row = np.arange(seen.rows)
    first, stop = (np.pad(x, (0, seen.rows - len(x))) for x in (seen.first, seen.stop))
    # Padding rows see their own "block" too, so that no softmax is empty.
    own_first = seen.tokens + row - row % seen.block_size
    own_stop = np.minimum(own_first + seen.block_size, seen.tokens + seen.rows)
    if seen.causal:
        own_stop = seen.tokens + row + 1
    return tile_mask((first, stop, own_first, own_stop), seen.tokens + seen.rows, backward=True)


def tile_mask(bounds: Sequence[Bounds], keys: int, backward: bool) -> list[NDArray[np.int32]]:
    """The first and stop of each row's two ranges, then (counts, indices) of the tiles to visit.

    Those are the partial and the full tiles of each row of tiles, and for `backward` also of each
    column.
    """
    edge = np.arange(0, keys, TILE)
    touched = np.zeros((len(bounds[0]) // TILE, len(edge)), bool)
    full = np.zeros_like(touched)
    for low, high in (bounds[:2], bounds[2:]):
        low, high = low.reshape(-1, TILE), high.reshape(-1, TILE)
        lowest = np.where(high > low, low, edge[-1] + TILE).min(1, keepdims=True)
        touched |= (lowest < edge + TILE) & (high.max(1, keepdims=True) > edge)
        full |= (low.max(1, keepdims=True) <= edge) & (high.min(1, keepdims=True) >= edge + TILE)
    partial = touched & ~full

    arrays = list(bounds)
    for tiles in (partial, full, partial.T, full.T) if backward else (partial, full):
        arrays += [tiles.sum(1)[None, None], np.argsort(~tiles, 1, kind="stable")[None, None]]
    return [np.ascontiguousarray(array, np.int32) for array in arrays]


def attend_to_context(
    q: Tensor, k: Tensor, v: Tensor, context_k: Tensor, context_v: Tensor, mask: Sequence[Tensor]
) -> Tensor:
    """The slots' q, k and v [rows, heads, D], and the context's [tokens, kv_heads, D]."""
    k, v = torch.cat((context_k, k)), torch.cat((context_v, v))
    q, k, v = (x[None].transpose(1, 2) for x in (q, k, v))
    return flex(q, k, v, mask)[0]


def flex(
    q: Tensor, k: Tensor, v: Tensor, mask: Sequence[Tensor], scale: float | None = None
) -> Tensor:
    """q [1, heads, rows, D] over k and v [1, kv_heads, keys, D] -> [1, rows, heads, D]."""
    first, stop, own_first, own_stop = mask[:4]

    def visible(batch: Tensor, head: Tensor, row: Tensor, key: Tensor) -> Tensor:
        in_context = (key >= first[row]) & (key < stop[row])
        return in_context | ((key >= own_first[row]) & (key < own_stop[row]))

    by_column: Sequence[Tensor | None] = mask[8:] or [None] * 4
    block_mask = BlockMask(
        seq_lengths=(q.shape[2], k.shape[2]),
        kv_num_blocks=mask[4],
        kv_indices=mask[5],
        full_kv_num_blocks=mask[6],
        full_kv_indices=mask[7],
        q_num_blocks=by_column[0],
        q_indices=by_column[1],
        full_q_num_blocks=by_column[2],
        full_q_indices=by_column[3],
        BLOCK_SIZE=(TILE, TILE),
        mask_mod=visible,
    )
    # Inductor cannot see that sizes which vary are whole tiles, and would check every load.
    options: Any = {"IS_DIVISIBLE": True} | (_tiles_for(q) if q.is_cuda else {})
    out = flex_attention(
        q, k, v, block_mask=block_mask, scale=scale, enable_gqa=True, kernel_options=options
    )
    assert isinstance(out, Tensor)
    return out.transpose(1, 2)


def _tiles_for(q: Tensor) -> dict[str, int]:
    """The kernels' tiles, where Inductor's own do not suit the card."""
    card: Any = torch.cuda.get_device_properties(q.device)
    row = q.shape[3] * q.element_size()
    # Inductor's take up to 400 rows of a head in shared memory, which is 99 KiB on many cards.
    if 400 * row > card.shared_memory_per_block_optin and row > 256:
        forward = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 2}
        by_key = {"bwd_BLOCK_M1": 16, "bwd_BLOCK_N1": 32, "bwd_num_stages": 1}
        return forward | by_key | {"bwd_BLOCK_M2": 32, "bwd_BLOCK_N2": 16}
    hopper = (card.major, card.minor) == (9, 0)
    if hopper and q.dtype != torch.float32 and 64 < q.shape[3] <= 128:
        return {"bwd_BLOCK_M1": 32}  # With Inductor's 64, the backward kernel spills registers.
    return {}
