"""A compiled function whose varying sizes have names, and the proof that all of them are covered.

Marking a size dynamic does not promise one graph: Inductor adds guards of its own. So `cover`
calls the function at every size that can occur. A call that dynamo's guards accept stops before
any kernel runs; one that they do not is compiled, then run forward and backward, since GPU kernels
tune themselves at their first launch.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from asyncdflash.compile import internals

Sizes = Mapping[str, int]
# For the i-th tensor among a call's arguments, the names of its dimensions that vary.
Axes = Callable[[int, Tensor], Mapping[int, str]]


class _Covered(Exception):
    """Ends a call once its guards have passed, before any kernel runs."""


class Region:
    """One compiled function, with the sizes that it must serve."""

    def __init__(
        self, function: Callable[..., Any], axes: Axes, sizes: Callable[[], Iterable[Sizes]]
    ) -> None:
        self._axes, self._sizes = axes, sizes
        self._compiled = torch.compile(function, backend=self._backend, fullgraph=True)
        self._checking = False
        self._unproved: list[tuple[Any, bool]] = []
        self.graphs = 0
        self.extra: list[Sizes] = []  # the sizes that needed a graph of their own

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        before = self.graphs
        call = (arguments, options)
        result = self._call(call, lambda tensor, _: tensor.contiguous())
        if self.graphs > before:
            self._unproved.append((_map_tensors(_cut_off, call), torch.is_grad_enabled()))
        return result

    def cover(self, known: Iterable[Sizes] | None = None) -> None:
        """Extend each new kind of call to every size. Nothing else may run meanwhile.

        `known` is the `extra` of an earlier run of the same graphs, which spares the search.
        """
        while self._unproved:
            call, grad_enabled = self._unproved.pop()
            with torch.set_grad_enabled(grad_enabled):
                for sizes in self._sizes() if known is None else known:
                    if self._compiles(call, sizes):
                        self.extra.append(sizes)
                        _backward(self._call(call, _resizer(sizes, torch.zeros)))

    def forget(self) -> None:
        """Give up on covering the calls made so far."""
        self._unproved.clear()

    def _compiles(self, call: Any, sizes: Sizes) -> bool:
        before, self._checking = self.graphs, True
        try:
            with suppress(_Covered):
                self._call(call, _resizer(sizes, torch.empty))
        finally:
            self._checking = False
        return self.graphs > before

    def _call(self, call: Any, prepare: Callable[[Tensor, Mapping[int, str]], Tensor]) -> Any:
        index = itertools.count()

        def marked(tensor: Tensor) -> Tensor:
            axes = self._axes(next(index), tensor)
            if axes:
                tensor = prepare(tensor, axes)
                for dimension in axes:
                    internals.mark_dynamic(tensor, dimension)
            return tensor

        arguments, options = _map_tensors(marked, call)
        return self._compiled(*arguments, **options)

    def _backend(self, graph: Any, inputs: Any) -> Callable[..., Any]:
        compiled = internals.inductor(graph, inputs)
        self.graphs += 1

        def run(*tensors: Any) -> Any:
            if self._checking:
                raise _Covered
            return compiled(*tensors)

        return run


def _map_tensors(change: Callable[[Tensor], Tensor], tree: Any) -> Any:
    """Change every tensor in a tree. It runs at each call, so it is leaner than torch's."""
    if isinstance(tree, Tensor):
        return change(tree)
    if type(tree) is dict:
        return {key: _map_tensors(change, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        items = [_map_tensors(change, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return tree


def _cut_off(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _resizer(sizes: Sizes, new: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def resized(like: Tensor, axes: Mapping[int, str]) -> Tensor:
        shape = [sizes[axes[d]] if d in axes else size for d, size in enumerate(like.shape)]
        return new(shape, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)

    return resized


def _backward(result: Any) -> None:
    if isinstance(result, Tensor) and result.requires_grad:
        result.backward(torch.zeros_like(result))
