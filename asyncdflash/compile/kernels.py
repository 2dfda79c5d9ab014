"""What gets compiled: the drafter's kernels and the target's layers, with the sizes that vary."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from asyncdflash.compile.region import Region, Sizes
from asyncdflash.compile.shapes import Shapes
from asyncdflash.model.layers import Kernels
from asyncdflash.model.sparse_attention import TILE


class Regions:
    def __init__(self, shapes: Shapes) -> None:
        self._shapes = shapes
        self._all: list[Region] = []
        eager = Kernels()
        either = max(shapes.tokens, shapes.rows)
        self.kernels = Kernels(
            rms_norm=self._by_rows(eager.rms_norm, 1, either),
            norm_and_rotate=self._by_rows(eager.norm_and_rotate, 3, either),
            after_attention=self._by_rows(eager.after_attention, 2, shapes.rows),
            mlp=self._by_rows(eager.mlp, 1, shapes.rows),
            convolve=self._by_rows(eager.convolve, 3, shapes.rows),
            fold_tile=self._by_rows(eager.fold_tile, 3, shapes.rows),
            flex=self._add(Region(eager.flex, _flex_axes, self._flex_sizes)),
        )
        self._layer = self._add(Region(_forward, _layer_axes, self._ladder(shapes.tokens)))

    @property
    def graphs(self) -> int:
        return sum(region.graphs for region in self._all)

    @property
    def extra(self) -> list[list[Sizes]]:
        return [region.extra for region in self._all]

    def cover(self, known: list[list[Sizes]] | None = None) -> None:
        for index, region in enumerate(self._all):
            region.cover(known[index] if known else None)

    def compile_layers(self, layers: nn.ModuleList) -> None:
        """Layers that are alike share one graph. Their hooks stay outside it."""
        for layer in layers:
            layer.forward = functools.partial(self._layer, layer)

    def restore_layers(self, layers: nn.ModuleList) -> None:
        self._layer.forget()
        for layer in layers:
            vars(layer).pop("forward", None)

    def _add(self, region: Region) -> Region:
        self._all.append(region)
        return region

    def _by_rows(self, function: Callable[..., Any], tensors: int, most: int) -> Region:
        """A function whose first few tensors have a row count in common."""
        return self._add(
            Region(function, lambda i, _: {0: "rows"} if i < tensors else {}, self._ladder(most))
        )

    def _ladder(self, most: int) -> Callable[[], Iterator[Sizes]]:
        return lambda: ({"rows": size} for size in self._shapes.ladder(most))

    def _flex_sizes(self) -> Iterator[Sizes]:
        shapes = self._shapes
        for rows, tokens in itertools.product(*map(shapes.ladder, (shapes.rows, shapes.tokens))):
            keys = rows + tokens
            yield {"rows": rows, "keys": keys, "row tiles": rows // TILE, "key tiles": keys // TILE}


def _flex_axes(index: int, tensor: Tensor) -> Mapping[int, str]:
    if index < 3:
        return {1: "keys" if index else "rows"}
    if index < 7:
        return {0: "rows"}
    names = ("row tiles", "key tiles") if index < 11 else ("key tiles", "row tiles")
    return dict(zip(range(2, tensor.ndim), names, strict=False))


def _forward(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _layer_axes(index: int, tensor: Tensor) -> Mapping[int, str]:
    """A layer's inputs are [1, tokens, ...]."""
    return {1: "rows"} if tensor.ndim >= 2 and len(tensor) == 1 else {}
