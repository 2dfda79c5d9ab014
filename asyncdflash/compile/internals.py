"""The compiler's settings and caches. With `graphs` and `flags`, it holds all private torch API."""

import hashlib
import os
import platform
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import orjson
import torch
import torch._dynamo

GRAPHS, KERNELS, TRITON = "graphs", "kernels", "triton"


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
        # It adds a choice of block size that a stored tuning lacks, so a start would tune again.
        "dynamic_scale_rblock": False,
        # Or each norm's backward pass takes up to three graphs, by its number of rows.
        "triton.mix_order_reduction_non_strict_mode": True,
    }
    # Any compiler that can build torch's headers knows AVX2 and AVX-512, so no trial is needed.
    building = {"cpp.vec_isa_ok": platform.machine() == "x86_64" or None}
    with (
        torch._dynamo.config.patch(dynamo),
        # Or a convolution keeps a shifted copy of its input for the backward pass.
        torch._functorch.config.patch(ban_recompute_used_far_apart=False),
        # The bundle keeps Triton's files once, and not again inside each graph.
        torch._inductor.config.patch(bundle_triton_into_fx_graph_cache=False),
        torch._inductor.config.patch(launching | building),
    ):
        yield


def mark_dynamic(tensor: torch.Tensor, dimension: int) -> None:
    """Ask that the graph should serve any size of this dimension."""
    torch._dynamo.maybe_mark_dynamic(tensor, dimension)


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


@contextmanager
def as_compiler_failure() -> Iterator[None]:
    """Raise any error of the body as the compiler's, which `aot_compile` does not do itself."""
    try:
        yield
    except Exception as error:
        failure: Any = torch._dynamo.exc.TorchDynamoException(str(error))
        failure.inner_exception = getattr(error, "inner_exception", error)
        raise failure from error


def is_compiler_failure(error: BaseException) -> bool:
    """Whether the error came from the compiler and not from the code that it compiled."""
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def why_not_compiled(error: BaseException) -> str:
    """The ends of a compiler's message. Its first line is a heading, and the cause comes last."""
    inner = getattr(error, "inner_exception", error)
    lines = [line[:300] for line in str(inner).splitlines() if line.strip()]
    shown = lines if len(lines) <= 12 else [*lines[:3], "...", *lines[-8:]]
    return f"{type(inner).__name__}: " + "\n  ".join(shown)


def stop_compile_processes() -> None:
    """End Inductor's pool of compiling processes, and so free their memory."""
    from torch._inductor.async_compile import shutdown_compile_workers

    shutdown_compile_workers()


@contextmanager
def caching_in(folder: Path) -> Iterator[None]:
    """Point every cache of torch's at `folder`, and forget what this process has compiled."""
    from torch._inductor.runtime.compile_tasks import _set_triton_ptxas_path
    from torch._inductor.utils import clear_caches

    # Triton's keys hold the version of the first assembler that it sees, and torch has one too.
    _set_triton_ptxas_path()
    # With no GPU, the first trace puts a stand-in in CUDA's place. torch 2.11 frees that with the
    # thread that made it, and then crashes, so it must not be a worker.
    if not torch.cuda.is_available():
        torch._C._ensureCUDADeviceGuardSet()
    _relocate_triton(folder, absolute=True)
    places = {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / TRITON)}
    # Triton's intermediate files and line numbers would name this folder.
    places |= {"TRITON_STORE_BINARY_ONLY": "1", "TRITON_DISABLE_LINE_INFO": "1"}
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, places))
        stack.enter_context(_kernels_by_source(folder / KERNELS))
        clear_caches()
        stack.callback(clear_caches)
        yield


def built(folder: Path) -> set[tuple[Path, int]]:
    """Each kernel's binary and each result of tuning, with the time at which it was written."""
    patterns = f"{KERNELS}/*.so", f"{TRITON}/**/*.cubin", f"{TRITON}/**/*.so", "*/*.best_config"
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return {(path, path.stat().st_mtime_ns) for path in paths}


@contextmanager
def worth_keeping(folder: Path) -> Iterator[list[Path]]:
    """The files that a warm start reads. For the body's length, none of them names `folder`."""
    files = [path for name in (GRAPHS, KERNELS, TRITON) for path in (folder / name).rglob("*")]
    _relocate_triton(folder, absolute=False)
    yield sorted(path for path in (*files, *folder.glob("*/*.best_config")) if path.is_file())
    _relocate_triton(folder, absolute=True)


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
        # Debugging information and the checks' messages would name this run's folder.
        options["extra_flags"] = (*options.get("extra_flags", ()), "-g0")
        building = build(cls, f'#line 1 "{name}.cpp"\n{code}', *arguments, **options)

        def keep() -> Any:
            library = building()
            if not path.exists():
                folder.mkdir(exist_ok=True)
                # torch 2.11 may give a module that it had loaded from an earlier run's folder.
                loaded = Path(getattr(library, "__file__", None) or library._name)
                shutil.copyfile(folder.parent.joinpath(*loaded.parts[-2:]), path)
            return library

        return keep

    with mock.patch.object(CppCodeCache, "load_async", classmethod(load_async)):
        yield


def _relocate_triton(folder: Path, absolute: bool) -> None:
    """Triton lists each kernel's files by absolute path, and rebuilds it if one is not there."""
    for group in folder.glob(f"{TRITON}/**/__grp__*.json"):
        listing = orjson.loads(group.read_bytes())
        parent = group.parent if absolute else Path()
        listing["child_paths"] = {name: str(parent / name) for name in listing["child_paths"]}
        group.write_bytes(orjson.dumps(listing))
