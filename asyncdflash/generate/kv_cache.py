"""The KV cache holds what a target has read while it decodes, and runs its forward passes."""

import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers.cache_utils import DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from asyncdflash.data.read.images import images_end
from asyncdflash.errors import InputError

SPARE_POSITIONS = 128


class KVCache:
    """A batch's keys, values and recurrent states are kept here, and `extend` adds to them.

    All rows have the same length, so that no family of models needs a padding mask.
    """

    def __init__(self, model: Any) -> None:
        self.model = model
        self.device = model.get_input_embeddings().weight.device
        self.length = 0
        self._shifts: Tensor | None = None  # [rows, 1]: what images add to the later positions
        self.inner = DynamicCache(config=model.config)  # what transformers is given
        for index, layer in enumerate(self.inner.layers):
            if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
                self.inner.layers[index] = InPlaceLayer(getattr(layer, "sliding_window", None))
        # The argument's name differs by version and family, and a wrong one is silently ignored.
        accepted = inspect.signature(model.forward).parameters
        names = [name for name in ("cache", "past_key_values", "cache_params") if name in accepted]
        if not names:
            raise InputError(
                f"{type(model).__name__} takes no transformers cache, so it cannot decode here; "
                "serve it, and write its answers with `generate --endpoint URL`"
            )
        self._argument = names[0]

    def extend(self, tokens: list[list[int]], keep: int = 1) -> Tensor:
        """Append `tokens` [rows, n]; return the last `keep` positions' logits [rows, keep, V].

        Images must all be in the first call, which then has one row.
        """
        if not self.length and images_end(tokens[0]):
            inputs = self.model.sight.inputs(self.model, tokens[0])
            ids, self._shifts = inputs["input_ids"], inputs["position_ids"].max().view(1, 1) + 1
            self._shifts = self._shifts - ids.shape[1]
        else:
            ids = torch.tensor(tokens, device=self.device)
            positions = torch.arange(self.length, self.length + ids.shape[1], device=self.device)
            positions = positions if self._shifts is None else positions + self._shifts
            inputs = {"input_ids": ids, "position_ids": positions.expand_as(ids)}
        # Given a number, transformers takes a view, which torch multiplies by the head a row at a
        # time: on a CPU in bfloat16, with a copy of the head for each. Indices make one matrix.
        gapped = len(ids) > 1 and ids.shape[1] > keep
        output = self.model(
            **inputs,
            use_cache=True,
            logits_to_keep=torch.arange(ids.shape[1])[-keep:] if gapped else keep,
            **{self._argument: self.inner},
        )
        self.length += ids.shape[1]
        return output.logits[:, -keep:]

    def select(self, rows: list[int]) -> None:
        """Keep these rows, in this order. A row may be repeated."""
        # Copying indices to a GPU makes the host wait, so all its layers share one copy.
        gaps = [index for index, row in enumerate(rows) if index != row]
        lists = rows, gaps, [rows[index] for index in gaps]

        @functools.cache
        def on(device: torch.device) -> list[Tensor]:
            together = torch.tensor([index for one in lists for index in one], device=device)
            return list(together.split([len(one) for one in lists]))

        for layer in self.inner.layers:
            if not isinstance(layer, InPlaceLayer):
                layer.reorder_cache(on(self.device)[0])
            elif layer.is_initialized:
                layer.select(*on(layer.keys.device))
        if self._shifts is not None:
            self._shifts = self._shifts[on(self.device)[0]]

    def put(self, row: int, rows: int, other: "KVCache") -> None:
        """Replace one of so many rows by another cache's only one. Each was read in one pass."""
        if self._shifts is None:
            self._shifts = torch.zeros(rows, 1, dtype=torch.long, device=self.device)
        self._shifts[row] = 0 if other._shifts is None else other._shifts[0]
        states = (tree_leaves([*map(vars, one.inner.layers)]) for one in (self, other))
        for ours, theirs in zip(*states, strict=True):
            if isinstance(ours, Tensor) and ours.ndim > 1 and len(ours) == rows:
                ours[row] = theirs[0]


def with_onednn(model: Any) -> Any:
    """Have oneDNN multiply a model's float32 layers on the CPU, if torch has it.

    torch would call MKL, which on AMD's CPUs takes twice as long for the few rows of a batch.
    """
    for layer in model.modules() if torch.backends.mkldnn.is_available() else ():
        plain = type(layer) is nn.Linear and "forward" not in vars(layer)
        if plain and layer.weight.is_cpu and layer.weight.dtype == torch.float32:
            layer.forward = functools.partial(_by_onednn, layer.weight, layer.bias)
    return model


def _by_onednn(weight: Tensor, bias: Tensor | None, x: Tensor) -> Tensor:
    if not x.numel():  # An expert may get no token.
        return F.linear(x, weight, bias)
    rows = x.reshape(-1, x.shape[-1]).contiguous().to_mkldnn()
    return F.linear(rows, weight, bias).to_dense().view(*x.shape[:-1], -1)


class InPlaceLayer(DynamicLayer):  # type: ignore[misc]
    """This layer's keys and values have room to grow. transformers' own are copied per token."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.sliding_window, self.is_sliding = window, window is not None
        self._stores: list[Tensor] = []  # keys and values, each [rows, heads, room, head size]
        self._end = 0  # positions in use in the stores
        self._length = 0  # positions ever seen

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        """Append keys and values [rows, heads, n, head size]; return all that those may see."""
        visible, count = self._visible(), keys.shape[2]
        if not self._stores or self._end + count > self._stores[0].shape[2]:
            room = visible + count + SPARE_POSITIONS
            larger = [new.new_empty(*new.shape[:2], room, new.shape[3]) for new in (keys, values)]
            for store, old in zip(larger, self._stores, strict=False):
                store[:, :, :visible] = old[:, :, self._end - visible : self._end]
            self._stores, self._end = larger, visible
        start = self._end
        self._end += count
        self._length += count
        for store, new in zip(self._stores, (keys, values), strict=True):
            store[:, :, start : self._end] = new
        self.keys, self.values = (s[:, :, start - visible : self._end] for s in self._stores)
        self.is_initialized = True
        return self.keys, self.values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        """Return how many keys the next pass sees, and the position of the first."""
        return self._visible() + query_length, self._length - self._visible()

    def get_seq_length(self) -> int:
        """Return how many positions were read, counting those that have left the window."""
        return self._length

    def get_max_length(self) -> int:
        """Return the sliding window, or -1 if there is none."""
        return self.sliding_window or -1

    def crop(self, tokens_to_remove: int) -> None:
        """Forget some or all of the last update's tokens."""
        self._end -= abs(tokens_to_remove)
        self._length -= abs(tokens_to_remove)

    def select(self, rows: Tensor, gaps: Tensor, moved: Tensor) -> None:
        """Keep these rows. Unless the batch grows, only the `moved` are copied, to the `gaps`."""
        for index, store in enumerate(self._stores):
            if len(rows) > len(store):
                self._stores[index] = store.new_empty(len(rows), *store.shape[1:])
                used = store[:, :, : self._end].index_select(0, rows)
                self._stores[index][:, :, : self._end] = used
            else:
                store[gaps, :, : self._end] = store[moved, :, : self._end]
                self._stores[index] = store[: len(rows)]

    def _visible(self) -> int:
        """How many cached positions the next token may see."""
        if self.sliding_window is None:
            return self._length
        return min(self._length, self.sliding_window - 1)
