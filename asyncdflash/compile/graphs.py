"""Tracing a function into a graph, and saving that whole, so that a later start traces nothing.

A saved graph is torch's own `aot_compile` artefact: Inductor's code, and the guards that say which
calls it serves. It names no GPU. Wherever torch wrote the index of the one that it was compiled on,
it has "the current one" instead, so it loads on any card of the same kind.

This is all private API of torch's.
"""

import copyreg
import hashlib
import importlib
import pickle
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._dynamo.aot_compile import AOTCompiledFunction as Graph
from torch._dynamo.aot_compile import aot_compile_fullgraph
from torch._dynamo.aot_compile_types import BundledAOTAutogradSerializableCallable
from torch._dynamo.hooks import Hooks
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from asyncdflash.compile.internals import as_compiler_failure

# The places where Inductor's Python code states a GPU's index: in a call, and in a kernel's head.
_CALL_INDEX = re.compile(r"(_DeviceGuard\(|set_device\(|get_raw_stream\()\d+")
_KERNEL_INDEX = re.compile(r"(type='cuda', index=)\d+")
_NAMED_INDEX = re.compile(r"(['\"]cuda):\d+")  # Without it, the name means the current GPU.
# Anything that looks like an index, outside a comment.
_ANY_INDEX = re.compile(
    r"^[^#\n]*(cuda:\d|cuda['\"], *(index=)?\d|(?i:device|guard|stream)\w*[(=]\d).*", re.M
)
_THIS_CARD = "__import__('torch').cuda.current_device()"


def trace(function: Callable[..., Any], arguments: Any, options: Any) -> Graph:
    """Compile the function for calls like this one."""
    with _devices_by_role(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The .grad attribute")  # Saving the guards reads it.
        return aot_compile_fullgraph(function, (arguments, options), Hooks(), inductor)


def inductor(graph: Any, inputs: Any) -> Any:
    """Compile a traced graph with Inductor."""
    from torch._inductor.compile_fx import compile_fx

    return BundledAOTAutogradSerializableCallable(compile_fx(graph, inputs))


def dumps(graph: Graph) -> bytes:
    """The graph, with a checksum of each module whose code was traced into it."""
    from torch._inductor.output_code import CompiledFxGraph

    traced = graph.source_info().inlined_sources
    checksums = {source.module: _checksum(source.module) for source in traced}
    traced.clear()
    with _devices_by_role(), mock.patch.dict(copyreg.dispatch_table, {CompiledFxGraph: _portable}):
        return pickle.dumps((checksums, Graph.serialize(graph).serialized_data))


def loads(content: bytes, function: Callable[..., Any]) -> Graph | None:
    """A saved graph of the function, for the current GPU. None if its source has changed since."""
    from torch._inductor import config
    from torch._inductor.codecache import PyCodeCache

    checksums, saved = pickle.loads(content)
    if any(_checksum(module) != checksum for module, checksum in checksums.items()):
        return None
    # The code is the same for every GPU, but each needs its own copy of the loaded kernels.
    PyCodeCache.cache_clear()
    # Nothing is built, so no pool of compilers is needed. Some guards load only inside a trace.
    context = torch._guards.TracingContext(FakeTensorMode(shape_env=ShapeEnv()))
    with config.patch(compile_threads=1), torch._guards.tracing(context):
        return Graph.deserialize(saved, function.__globals__)


def require_serves(graph: Graph, arguments: Any, options: Any) -> None:
    """Raise torch's own account of the failing guard, if the graph does not serve this call."""
    if not graph.guard_check(*arguments, **options):
        with as_compiler_failure():
            graph(*arguments, **options)


def _checksum(module: str) -> str:
    source = Path(importlib.import_module(module).__file__ or "")
    return hashlib.sha256(source.read_bytes()).hexdigest()


@contextmanager
def _devices_by_role() -> Iterator[None]:
    """Pickle a GPU as whichever one is current when the pickle is read."""

    def reduce(device: torch.device) -> Any:
        return (_this_card, ()) if device.index is not None else (torch.device, (device.type,))

    with mock.patch.dict(copyreg.dispatch_table, {torch.device: reduce}):
        yield


def _this_card() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device())


def _portable(compiled: Any) -> Any:
    """Reduce Inductor's output to a pickle that has no GPU's index and no folder of this run."""
    from torch._inductor.codecache import code_hash

    code = _with_fewer_imports(re.sub(r"^# kernel path: .*", "#", compiled.source_code, flags=re.M))
    if "cuda" in compiled.device_types:
        code = f"_card = {_THIS_CARD}\n" + _CALL_INDEX.sub(r"\1_card", _on_this_card(code))
    changes: dict[str, Any] = {
        "source_code": code,
        "cache_key": code_hash(code),
        "cache_linemap": [],
    }
    # From torch 2.16 a graph holds each kernel's source a second time, and compiles that copy.
    sources = getattr(compiled, "kernel_sources", {}).items()
    changes["kernel_sources"] = {key: (name, _on_this_card(one)) for key, (name, one) in sources}
    require_no_index(code, *(one for _, one in changes["kernel_sources"].values()))
    # These are for debugging, and hold the builder's environment variables.
    changes |= {"runnable_graph_str": "", "inductor_post_grad_graph_str": ""}
    constants = compiled.constants or {}
    changes["constants"] = {name: (one.cpu(), one.device) for name, one in constants.items()}
    return _restored, (type(compiled), vars(compiled) | changes)


def _on_this_card(kernels: str) -> str:
    """Have Triton kernels load on the current GPU.

    No line may move, since Triton finds the binary that was just built by a hash with its number.
    """
    return _NAMED_INDEX.sub(r"\1", _KERNEL_INDEX.sub(rf"\1{_THIS_CARD}", kernels))


def require_no_index(*sources: str) -> None:
    """Refuse code that still names a GPU, where it would run whichever GPU had loaded it."""
    if left := next(filter(None, map(_ANY_INDEX.search, sources)), None):
        raise RuntimeError(
            f"torch {torch.__version__} has left a GPU's index in a graph that all GPUs share, so "
            f"use a release that is supported: {left[0].strip()}"
        )


def _with_fewer_imports(code: str) -> str:
    """Drop the two imports that bring in most of Inductor, and take a second of each start."""
    from torch._inductor.select_algorithm import extern_kernels

    for name in set(re.findall(r"\bextern_kernels\.(\w+)\(", code)):
        if getattr(extern_kernels, name) is getattr(torch, name, None):
            code = code.replace(f"extern_kernels.{name}(", f"torch.{name}(")
    for name in ("extern_kernels", "align"):
        if not re.search(rf"\b{name}[.(]", code):
            code = re.sub(rf"^from torch\S+ import .*\b{name}$", "", code, flags=re.M)
    return code


def _restored(kind: Any, state: dict[str, Any]) -> Any:
    compiled = kind.__new__(kind)
    vars(compiled).update(state)
    compiled.constants = {
        name: one.to(device) for name, (one, device) in state["constants"].items()
    }
    compiled.device_idxs = {torch.cuda.current_device() for _ in state["device_idxs"]}
    return compiled
