"""A compiled function, its saved graphs, and the proof that they cover all of its sizes.

Marking a size dynamic does not promise one graph: Inductor adds guards of its own. So `cover` tries
the guards at every size that can occur. A size that no graph accepts is compiled, then run forward
and backward, since GPU kernels tune themselves at their first launch.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from asyncdflash.compile import graphs, internals
from asyncdflash.compile.graphs import Graph
from asyncdflash.compile.key import gpu_kind
from asyncdflash.compile.seal import Seal

Sizes = Mapping[str, int]
# For the i-th tensor among a call's arguments, the names of its dimensions that vary.
Axes = Callable[[int, Tensor], Mapping[int, str]]


class Shelf:
    """Hands out a function's graphs for one device. It does so only while the seal is lifted."""

    def __init__(self, folder: Path, seal: Seal) -> None:
        self._folder, self._seal = folder / internals.GRAPHS, seal
        self.compiled = 0  # how many graphs it has had to compile
        self.used: set[Path] = set()

    def load(self, function: Callable[..., Any], device: torch.device) -> list[Graph]:
        """Load every saved graph of the function onto the device."""
        self._seal.admit()
        found = []
        for path in sorted(self._folder.glob(f"{_stem(function, device)}-*")):
            with _on(device):
                graph = graphs.loads(path.read_bytes(), function)
            if graph:
                found.append(graph)
                self.used.add(path)
            else:
                path.unlink()
        return found

    def compile(self, function: Callable[..., Any], device: torch.device, call: Any) -> Graph:
        """Compile and save a graph that serves this call.

        It returns the saved copy, so that the first run tunes the very kernels that later ones use.
        """
        self._seal.admit()
        with _on(device), internals.as_compiler_failure():
            content = graphs.dumps(graphs.trace(function, *call))
            graph = graphs.loads(content, function)
            assert graph
        self._folder.mkdir(exist_ok=True)
        stem = _stem(function, device)
        taken = [int(path.name[-4:]) for path in self._folder.glob(f"{stem}-*")]
        path = self._folder / f"{stem}-{max(taken, default=0) + 1:04d}"
        path.write_bytes(content)
        self.compiled += 1
        self.used.add(path)
        return graph


def _stem(function: Callable[..., Any], device: torch.device) -> str:
    kind = gpu_kind(device) if device.type == "cuda" else "cpu"
    return f"{function.__name__}-{hashlib.sha256(kind.encode()).hexdigest()[:8]}"


def _on(device: torch.device) -> Any:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


class Region:
    """One compiled function, with the sizes that it must serve."""

    def __init__(
        self,
        function: Callable[..., Any],
        axes: Axes,
        sizes: Callable[[], Iterable[Sizes]],
        shelf: Shelf,
    ) -> None:
        self._function, self._axes, self._sizes, self._shelf = function, axes, sizes, shelf
        self._graphs: dict[torch.device, list[Graph]] = {}
        self._unproved: list[tuple[Any, bool]] = []

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        call, device = self._prepared((arguments, options), lambda tensor, _: tensor.contiguous())
        graph = self._serving(call, device)
        if graph is None:
            graph = self._compile(call, device)
            self._unproved.append((_map_tensors(_cut_off, call), torch.is_grad_enabled()))
        return graph.fn(*call[0], **call[1])

    def cover(self) -> None:
        """Extend each newly compiled kind of call to every size. Nothing else may run meanwhile.

        Graphs that were loaded need no search, as they were covered when they were compiled.
        """
        while self._unproved:
            example, grad_enabled = self._unproved.pop()
            with torch.set_grad_enabled(grad_enabled):
                for sizes in self._sizes():
                    if not self._serving(*self._prepared(example, _resizer(sizes, torch.empty))):
                        call, device = self._prepared(example, _resizer(sizes, torch.zeros))
                        _backward(self._compile(call, device).fn(*call[0], **call[1]))

    def forget(self) -> None:
        """Give up on covering the calls made so far."""
        self._unproved.clear()

    def _serving(self, call: Any, device: torch.device) -> Graph | None:
        if device not in self._graphs:
            self._graphs[device] = self._shelf.load(self._function, device)
        return next((g for g in self._graphs[device] if g.guard_check(*call[0], **call[1])), None)

    def _compile(self, call: Any, device: torch.device) -> Graph:
        marked, _ = self._prepared(_map_tensors(_without_gradient, call), _marked)
        graph = self._shelf.compile(self._function, device, marked)
        graphs.require_serves(graph, *call)
        self._graphs[device].append(graph)
        return graph

    def _prepared(
        self, call: Any, prepare: Callable[[Tensor, Mapping[int, str]], Tensor]
    ) -> tuple[Any, torch.device]:
        """Prepare each of a call's tensors whose sizes vary. Also returns the call's device."""
        tensors: list[Tensor] = []

        def prepared(tensor: Tensor) -> Tensor:
            axes = self._axes(len(tensors), tensor)
            tensors.append(tensor)
            return prepare(tensor, axes) if axes else tensor

        return _map_tensors(prepared, call), tensors[0].device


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


def _without_gradient(tensor: Tensor) -> Tensor:
    """torch cannot load the guards that it saved for a tensor with a gradient."""
    return _cut_off(tensor) if tensor.is_leaf and tensor.grad is not None else tensor


def _marked(tensor: Tensor, axes: Mapping[int, str]) -> Tensor:
    """Marks are for tracing alone, so they go on another tensor that has the same memory."""
    alias = _cut_off(tensor)
    for dimension in axes:
        internals.mark_dynamic(alias, dimension)
    return alias


def _resizer(sizes: Sizes, new: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def resized(like: Tensor, axes: Mapping[int, str]) -> Tensor:
        shape = [sizes[axes[d]] if d in axes else size for d, size in enumerate(like.shape)]
        return new(shape, dtype=like.dtype, device=like.device, requires_grad=like.requires_grad)

    return resized


def _backward(result: Any) -> None:
    if isinstance(result, Tensor) and result.requires_grad:
        result.backward(torch.zeros_like(result))
