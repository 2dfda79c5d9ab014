"""The graphs in a bundle's folder. Each is compiled once for a kind of device, and then loaded."""

import hashlib
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from asyncdflash.compile import graphs, internals
from asyncdflash.compile.key import gpu_kind
from asyncdflash.compile.seal import Seal


class Shelf:
    """Hands out a function's graphs for one device. It does so only while the seal is lifted."""

    def __init__(self, folder: Path, seal: Seal) -> None:
        self._folder, self._seal = folder / internals.GRAPHS, seal
        self.compiled = 0  # how many graphs it has had to compile
        self.used: set[Path] = set()

    def load(self, function: Callable[..., Any], device: torch.device) -> list[graphs.Graph]:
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

    def compile(
        self, function: Callable[..., Any], device: torch.device, call: Any
    ) -> graphs.Graph:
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
