"""Every use of torch's private compiler API, apart from the flag patch."""

import copyreg
import functools
import hashlib
import os
import pkgutil
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import orjson
import torch
import torch._dynamo

KERNELS, TRITON, SIZES = "kernels", "triton", "sizes.json"


@contextmanager
def settings() -> Iterator[None]:
    """The compiler's settings, for the calling thread: from torch 2.13 each thread has its own."""
    import torch._functorch.config
    import torch._inductor.config

    dynamo = {
        # Past its limit dynamo runs new shapes eagerly, in silence.
        "recompile_limit": 4096,
        "accumulated_recompile_limit": 4096,
        # Only marked sizes vary, so that a graph never depends on what was compiled before it.
        "automatic_dynamic_shapes": False,
        "run_gc_after_compile": False,
    }
    launching = {
        # Inductor's own launcher keeps the GIL, even while it waits for room in the GPU's queue.
        "use_static_cuda_launcher": False,
        # Dynamo's guards have checked every input, and these lines would do it again at each call.
        "size_asserts": False,
        "alignment_asserts": False,
        # Or each norm's backward pass takes up to three graphs, by its number of rows.
        "triton.mix_order_reduction_non_strict_mode": True,
    }
    with (
        torch._dynamo.config.patch(dynamo),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
        # Or a convolution keeps a shifted copy of its input for the backward pass.
        torch._functorch.config.patch(ban_recompute_used_far_apart=False),
        # torch's own keys hold these two, which follow the variables CI and CXX. A bundle built
        # in CI would miss everywhere else.
        torch._functorch.config.patch(error_on_custom_op_aliasing=False),
        torch._inductor.config.patch({"cpp.cxx": (None, "g++")}),
        torch._inductor.config.patch(launching),
    ):
        yield


def inductor(graph: Any, inputs: Any) -> Callable[..., Any]:
    """Compile a traced graph with Inductor."""
    from torch._inductor.compile_fx import compile_fx

    return compile_fx(graph, inputs)  # type: ignore[return-value]


def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    """Ask that the graph should serve any size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


@contextmanager
def graphs_in_fixed_order() -> Iterator[None]:
    """Dynamo moves each graph that it uses to the front of its function's list, with no lock.

    Another thread that is walking the list then passes that graph by, and compiles it again.
    """
    before = torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    try:
        yield
    finally:
        torch._C._dynamo.eval_frame._set_lru_cache(before is not False)  # type: ignore[attr-defined]


@contextmanager
def on_compile_start(callback: Callable[[Any], None]) -> Iterator[None]:
    """Call `callback` whenever a compile begins, on any thread."""
    handler = torch._dynamo.callback_handler
    handler.register_start_callback(callback)
    try:
        yield
    finally:
        if callback in handler.start_callbacks:
            handler.remove_start_callback(callback)


def is_compiler_failure(error: BaseException) -> bool:
    """Whether the error came from the compiler and not from the code that it compiled."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def why_not_compiled(error: BaseException) -> str:
    """The ends of a compiler's message. Its first line is a heading, and the cause comes last."""
    inner = getattr(error, "inner_exception", error)
    lines = [line[:300] for line in str(inner).splitlines() if line.strip()]
    shown = lines if len(lines) <= 12 else [*lines[:3], "...", *lines[-8:]]
    return f"{type(inner).__name__}: " + "\n  ".join(shown)


def cache_misses() -> int:
    """Graphs that torch has had to compile in this process, by its own counters."""
    counters = torch._dynamo.utils.counters
    return (
        counters["inductor"]["fxgraph_cache_miss"]
        + counters["inductor"]["fxgraph_cache_bypass"]
        + counters["aot_autograd"]["autograd_cache_miss"]
    )


def stop_compile_processes() -> None:
    """End Inductor's pool of compiling processes, and so free their memory."""
    from torch._inductor.async_compile import shutdown_compile_workers

    shutdown_compile_workers()


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Point every cache of torch's at `folder`, and forget what this process has compiled."""
    from torch._inductor import config, cpp_builder
    from torch._inductor.utils import clear_caches

    _relocate_triton(folder)
    places = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / TRITON)}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, places))
        stack.enter_context(_kernels_by_source(folder / KERNELS))
        # A memory format pickles under the name of whichever module first imported torch, and
        # torch's keys are pickles.
        by_name = {torch.memory_format: lambda value: (pkgutil.resolve_name, (str(value),))}
        stack.enter_context(mock.patch.dict(copyreg.dispatch_table, by_name))
        # `settings` hides the user's choice of compiler from torch's keys; it still builds.
        search = functools.partial(cpp_builder.cpp_compiler_search, tuple(config.cpp.cxx))
        stack.enter_context(
            mock.patch.object(cpp_builder, "cpp_compiler_search", lambda _: search())
        )
        torch.compiler.reset()
        clear_caches()
        stack.callback(clear_caches)
        yield


def binaries(folder: Path) -> set[tuple[Path, int]]:
    """Each kernel's file, with the time at which it was written."""
    paths = (*folder.glob(f"{KERNELS}/*.so"), *folder.glob(f"{TRITON}/**/*.cubin"))
    return {(path, path.stat().st_mtime_ns) for path in paths}


def worth_keeping(folder: Path) -> list[Path]:
    """What a warm start reads. Inductor writes its Python and C++ sources again from the graphs."""
    folders = ("fxgraph", "aotautograd", KERNELS, TRITON)
    files = [path for name in folders for path in (folder / name).rglob("*")]
    files += [folder / SIZES, *folder.rglob("*.best_config")]
    return sorted({path for path in files if path.is_file()})


@contextmanager
def _kernels_by_source(folder: Path) -> Iterator[None]:
    """Find C++ kernels by their source alone; the bundle's key covers the rest.

    Inductor's own name for a binary hashes the install paths of torch and Python, and takes a run
    of the compiler to work out.
    """
    from torch._inductor.codecache import CppCodeCache

    build = vars(CppCodeCache)["load_async"].__func__

    def load_async(cls: Any, code: str, *arguments: Any, **options: Any) -> Callable[[], Any]:
        source = repr(
            (cls.__name__, code, options.get("optimized_code"), options.get("extra_flags"))
        )
        name = "k" + hashlib.sha256(source.encode()).hexdigest()[:40]
        path = folder / f"{name}.so"
        if path.exists():
            try:
                library = cls._load_library(str(path), name)
                return lambda: library
            except (ImportError, OSError):
                # Built against a newer C++ runtime, say. Building it counts as a miss.
                path.unlink()
        built = build(cls, code, *arguments, **options)

        def keep() -> Any:
            library = built()
            if not path.exists():
                folder.mkdir(exist_ok=True)
                shutil.copyfile(getattr(library, "__file__", None) or library._name, path)
            return library

        return keep

    with mock.patch.object(CppCodeCache, "load_async", classmethod(load_async)):
        yield


def _relocate_triton(folder: Path) -> None:
    """Triton lists each kernel's files by absolute path, and rebuilds it if one is not there."""
    for group in folder.glob(f"{TRITON}/**/__grp__*.json"):
        listing = orjson.loads(group.read_bytes())
        listing["child_paths"] = {name: str(group.parent / name) for name in listing["child_paths"]}
        group.write_bytes(orjson.dumps(listing))
