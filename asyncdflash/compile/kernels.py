"""What gets compiled: the drafter's kernels and the target's layers, with the sizes that vary."""

import copy
import functools
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from asyncdflash.compile.region import Axes, Region, Shelf, Sizes
from asyncdflash.compile.shapes import Shapes
from asyncdflash.model.drafter.distribution import COLUMN_STEP, LEAST_COLUMNS, columns_for
from asyncdflash.model.drafter.layers import Kernels, whole_layer
from asyncdflash.model.drafter.sparse_attention import TILE
from asyncdflash.model.target.quantised import remove_switches

_ROWS, _TOKENS = {0: "rows"}, {0: "tokens"}
# Of a `tile_mask`: four bounds, then the counts and indices of two kinds of tile, both ways.
_MASK = (
    *[_ROWS] * 4,
    *[{2: "row tiles"}, {2: "row tiles", 3: "key tiles"}] * 2,
    *[{2: "key tiles"}, {2: "key tiles", 3: "row tiles"}] * 2,
)


class Regions:
    """Every compiled function of a run. One that is never called compiles nothing."""

    def __init__(self, shapes: Shapes, shelf: Shelf) -> None:
        self._shapes, self._shelf = shapes, shelf
        self._all: list[Region] = []
        eager = Kernels()
        either = max(shapes.tokens, shapes.slots)
        self.kernels = Kernels(
            rms_norm=self._by_rows(eager.rms_norm, 1, either),
            norm_and_rotate=self._by_rows(eager.norm_and_rotate, 3, either),
            after_attention=self._by_rows(eager.after_attention, 2, shapes.slots),
            mlp=self._by_rows(eager.mlp, 1, shapes.slots),
            by_slot=functools.cache(self._by_slot),
            by_token=functools.cache(self._by_token),
            fold_tile=self._add(eager.fold_tile, _fold_axes, self._ladder(shapes.slots)),
            flex=self._with_mask(eager.flex, rows=3, tokens=2),
            whole_layer=self._with_mask(whole_layer, rows=4, tokens=3),
        )
        self._layer = self._add(target_layer, _layer_axes, self._ladder(shapes.tokens))

    def cover(self) -> None:
        """Compile what has run so far for every size."""
        for region in self._all:
            region.cover()

    def compile_layers(self, layers: nn.ModuleList) -> None:
        """Compile a target's layers. Those that are alike share a graph, and hooks stay outside."""
        remove_switches(layers)
        for layer in layers:
            # The layer is pickled with a graph's guards, so it must lead to nothing else of ours.
            bare = copy.copy(layer)
            bare._forward_hooks = OrderedDict()
            layer.forward = functools.partial(self._layer, bare)
        for config in (part.config for part in layers.modules() if hasattr(part, "config")):
            vars(config)["_name_or_path"] = ""  # A bundle does not tell who built it.

    def restore_layers(self, layers: nn.ModuleList) -> None:
        """Make a target's layers run eagerly again."""
        self._layer.forget()
        for layer in layers:
            vars(layer).pop("forward", None)

    def _add(
        self, function: Callable[..., Any], axes: Axes, sizes: Callable[[], Iterator[Sizes]]
    ) -> Region:
        self._all.append(Region(function, axes, sizes, self._shelf))
        return self._all[-1]

    def _by_rows(self, function: Callable[..., Any], tensors: int, most: int) -> Region:
        """A function whose first few tensors have a row count in common."""
        return self._add(function, _listed(*[_ROWS] * tensors), self._ladder(most))

    def _by_slot(self, function: Callable[..., Any], tensors: int, slots_a_row: int = 1) -> Region:
        return self._by_rows(function, tensors, self._shapes.slots // slots_a_row)

    def _by_token(self, function: Callable[..., Any], tensors: int, vocabulary: int) -> Region:
        """A function of a few rows of logits. How wide those are follows from the data."""
        widths = range(columns_for(vocabulary), LEAST_COLUMNS - 1, -COLUMN_STEP)
        axes = _listed(*[{1: "columns"}] * tensors)
        return self._add(function, axes, lambda: ({"columns": width} for width in widths))

    def _with_mask(self, function: Callable[..., Any], rows: int, tokens: int) -> Region:
        """A function of a few tensors by slot, then a few by context token, and then a mask."""
        axes = _listed(*[_ROWS] * rows, *[_TOKENS] * tokens, *_MASK)
        return self._add(function, axes, self._both_ladders)

    def _ladder(self, most: int) -> Callable[[], Iterator[Sizes]]:
        ladder = self._shapes.ladder
        return lambda: ({"rows": size, "row tiles": size // TILE} for size in ladder(most))

    def _both_ladders(self) -> Iterator[Sizes]:
        shapes = self._shapes
        for rows, tokens in itertools.product(*map(shapes.ladder, (shapes.slots, shapes.tokens))):
            tiles = {"row tiles": rows // TILE, "key tiles": (rows + tokens) // TILE}
            yield {"rows": rows, "tokens": tokens, **tiles}


def _listed(*axes: Mapping[int, str]) -> Axes:
    return lambda index, _: axes[index] if index < len(axes) else {}


def _fold_axes(index: int, tensor: Tensor) -> Mapping[int, str]:
    return _ROWS if tensor.ndim > 1 else {}


def target_layer(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    """One layer of the target, without its hooks."""
    return type(layer).forward(layer, *arguments, **options)


def _layer_axes(index: int, tensor: Tensor) -> Mapping[int, str]:
    """A target layer's inputs are [1, tokens, ...], apart from its mask, which alone is int32."""
    if tensor.dtype == torch.int32:
        return _ROWS if tensor.ndim == 1 else dict.fromkeys(range(2, tensor.ndim), "row tiles")
    return {1: "rows"} if tensor.ndim >= 2 and tensor.shape[0] == 1 else {}
