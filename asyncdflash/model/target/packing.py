"""Packing puts several conversations in one row of the target, with no padding between them.

No attention mask is passed, since the row's positions describe it. Where they jump, a conversation
starts. If it starts at p > 0, its first p tokens are the row's first p (a shared system prompt),
which are computed only once.

Layers that are compiled for a GPU attend to the whole row in one flex kernel. All others call
ordinary attention once for each conversation.
"""

import functools
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.model.drafter.sparse_attention import flex, tile_mask

ATTENTION = "asyncdflash_packed"
_WINDOW_ROWS = 1024


class PackedRow:
    """A packed row holds conversations end to end, with their common opening only once."""

    def __init__(self, conversations: Sequence[NDArray[np.int32]], shares: bool = True) -> None:
        """A recurrent state cannot be handed on, so such a target `shares` no opening."""
        # Each conversation keeps a token of its own, so that its start shows as a jump.
        shortest = min(map(len, conversations)) - 1 if shares else 0
        starts = np.stack([tokens[:shortest] for tokens in conversations])
        self.shared = int((starts == starts[0]).all(0).cumprod().sum())
        parts = [(one, self.shared if index else 0) for index, one in enumerate(conversations)]
        self.tokens = np.concatenate([one[start:] for one, start in parts])
        self.positions = np.concatenate([np.arange(start, len(one)) for one, start in parts])
        self._sizes = [len(one) - start for one, start in parts]

    def padded(self, length: int) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the tokens and positions, each [1, length]. Padding is one more conversation."""
        extra = np.arange(length - len(self.tokens))
        tokens = np.concatenate((self.tokens, np.zeros_like(extra)))
        return tokens.reshape(1, -1), np.concatenate((self.positions, extra)).reshape(1, -1)

    def split(self, features: Tensor) -> list[Tensor]:
        """Split the row's features [length, C] into each conversation's own [tokens, C]."""
        first, *rest = features[: len(self.tokens)].split(self._sizes)
        if self.shared:
            rest = [torch.cat((first[: self.shared], one)) for one in rest]
        return [first, *rest]


def row_mask(positions: NDArray[Any], window: int | None) -> list[NDArray[np.int32]]:
    """Make the `tile_mask` of a row with positions [length].

    A token sees the shared opening and its own conversation so far, as far as `window` reaches.
    """
    index, starts = np.arange(len(positions)), _starts(positions)
    start = starts[starts.searchsorted(index, "right") - 1]
    reach = (window or len(positions)) - 1
    opening = np.maximum(positions - reach, 0), positions[start]
    own = np.maximum(index - reach, start), index + 1
    return tile_mask((*opening, *own), len(positions), backward=False)


def _starts(positions: NDArray[Any]) -> NDArray[np.int64]:
    return np.append(0, np.flatnonzero(np.diff(positions) != 1) + 1)


@functools.cache
def register() -> None:
    """Make `ATTENTION` known to transformers, as an operator that the compiler leaves alone."""
    from transformers import AttentionInterface

    operator = torch.library.custom_op("asyncdflash::packed_attention", _attend, mutates_args=())
    operator.register_fake(lambda q, *_: q.new_empty(1, q.shape[2], q.shape[1], q.shape[3]))
    AttentionInterface.register(ATTENTION, _interface)


def _interface(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise NotImplementedError(f"its attention takes {name}")
    scale, window = options.get("scaling"), options.get("sliding_window")
    masks: Mapping[int | None, list[Tensor]] | None = options.get("row_masks")
    if masks:
        return flex(q, k, v, masks[window], scale), None
    if "windows_seen" in options:
        options["windows_seen"].add(window)
    if (positions := options.get("host_positions")) is None:  # one conversation, or a piece of it
        return _causal(q, k, v, scale, window).transpose(1, 2).contiguous(), None
    positions = torch.as_tensor(positions)
    return torch.ops.asyncdflash.packed_attention(q, k, v, positions, scale, window), None


def _attend(
    q: Tensor, k: Tensor, v: Tensor, positions: Tensor, scale: float | None, window: int | None
) -> Tensor:
    """Attend within each conversation, and return [1, length, heads, D].

    `q`, `k` and `v` are [1, heads, length, D], and `positions` [1, length] are on the host.
    """
    position = positions[0].numpy()
    edges = [*_starts(position).tolist(), len(position)]
    out = q.new_empty(1, q.shape[2], q.shape[1], q.shape[3])
    for start, stop in pairwise(edges):
        parts = [x[:, :, start:stop] for x in (q, k, v)]
        if shared := int(position[start]):
            parts = [torch.cat((x[:, :, :shared], x[:, :, start:stop]), 2) for x in (q, k, v)]
        attended = _causal(parts[0], parts[1], parts[2], scale, window)
        out[:, start:stop] = attended[:, :, shared:].transpose(1, 2)
    return out


def _causal(q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
    """Attend causally. The queries are those of the last keys."""
    attend = functools.partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
    length, earlier = k.shape[2], k.shape[2] - q.shape[2]
    if window is None or length <= window:
        if earlier:
            from torch.nn.attention.bias import causal_lower_right

            return attend(q, k, v, causal_lower_right(q.shape[2], length))
        return attend(q, k, v, is_causal=True)
    position = torch.arange(length, device=q.device)
    pieces = []
    for start in range(earlier, length, _WINDOW_ROWS):
        rows = slice(start, start + _WINDOW_ROWS)
        keys = slice(max(0, start - window + 1), rows.stop)
        distance = position[rows, None] - position[keys]
        mask = (distance >= 0) & (distance < window)
        queries = q[:, :, start - earlier : rows.stop - earlier]
        pieces.append(attend(queries, k[:, :, keys], v[:, :, keys], mask))
    return torch.cat(pieces, 2)
