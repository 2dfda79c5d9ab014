"""One run's compiler: its regions, its seal, and the bundle that it starts from or leaves."""

import importlib.util
import logging
import os
import shutil
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from asyncdflash.compile import flags, internals
from asyncdflash.compile.kernels import Regions
from asyncdflash.compile.region import Shelf
from asyncdflash.compile.seal import Seal
from asyncdflash.compile.shapes import Shapes
from asyncdflash.config import CacheConfig
from asyncdflash.errors import InputError, RunError
from asyncdflash_cache import Cache, Entry, Remote

log = logging.getLogger(__name__)


class Compiler:
    """Compiles a run's regions during warmup, and stores them unless the bundle had them."""

    def __init__(
        self, entry: Entry, shapes: Shapes, require: bool, then: Callable[[], None]
    ) -> None:
        self.key = entry.key
        self.seal = Seal()
        self._shelf = Shelf(entry.folder, self.seal)
        self.regions = Regions(shapes, self._shelf)
        self._entry, self._require, self._then = entry, require, then
        self._built = internals.built(entry.folder)
        self._compiles_in_warmup: int | None = None

    @property
    def compiles_after_warmup(self) -> int:
        """How many compiles began after warmup had ended. It should be 0."""
        before = self._compiles_in_warmup
        return 0 if before is None else self.seal.compiles - before

    @property
    def graphs(self) -> int:
        """How many graphs are in use. One that serves several GPUs counts once."""
        return len(self._shelf.used)

    def end_warmup(self) -> bool:
        """Store what was compiled. Returns whether the bundle held all of it: a hit."""
        hit = self._store()
        self._then()
        return hit

    def _store(self) -> bool:
        internals.stop_compile_processes()
        self._compiles_in_warmup = self.seal.compiles
        entry = self._entry
        graphs, kernels = self._shelf.compiled, len(internals.built(entry.folder) - self._built)
        if entry.found and not graphs and not kernels:
            return True
        if entry.found:
            lack = (
                f"bundle {self.key} did not cover this run ({graphs} graphs compiled, "
                f"{kernels} kernels built or tuned)"
            )
            if self._require:
                raise RunError(f"cache.require is set, and {lack}; run warmup on this machine")
            log.warning("%s; replacing it", lack)
        with internals.worth_keeping(entry.folder) as files:
            entry.publish(files)
        return False


def remote_of(cache: CacheConfig) -> Remote | None:
    """The remote store that the config names, if any."""
    if not cache.remote:
        return None
    trust = [Path(path).expanduser() for path in cache.trust]
    return Remote(cache.remote, trust, cache.allow_unsigned, cache.timeout_seconds)


@contextmanager
def open_compiler(
    cache: CacheConfig, fields: Mapping[str, str], shapes: Shapes, then: Callable[[], None]
) -> Iterator[Compiler]:
    """Open a compiler on the bundle for `fields`. It calls `then` once that is in the cache."""
    flags.patch()
    with Cache(cache.folder).open(fields, remote_of(cache)) as entry:
        if not entry.found:
            if cache.require:
                raise RunError(f"cache.require is set, and the cache missed: {entry.why_not}")
            log.info("compile cache miss: %s", entry.why_not)
            _check_toolchain(cuda="triton" in fields)
        with internals.caching_in(entry.folder):
            compiler = Compiler(entry, shapes, cache.require, then)
            with compiler.seal.applied():
                yield compiler


def _check_toolchain(cuda: bool) -> None:
    if lacks := missing(cuda):
        raise InputError(
            ".\n".join(lacks) + ".\nOr pull a bundle for this machine (asyncdflash cache pull), or "
            "pass --set compile.enabled=false"
        )


def missing(cuda: bool) -> list[str]:
    """A sentence, with its cure, for each thing that Inductor, and on `cuda` Triton, would lack."""
    lacks = []
    # Each compiler is looked for as torch and Triton look for it.
    cxx = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if not shutil.which(cxx):
        lacks.append(
            f"compiling needs a C++ compiler, and {cxx} was not found. Install one "
            "(apt-get install g++) or name it in CXX"
        )
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    if not header.is_file():
        lacks.append(
            f"compiling needs Python's headers, and {header} does not exist. Install them "
            f"(apt-get install python{sysconfig.get_python_version()}-dev)"
        )
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if cuda and not any(map(shutil.which, names)):
        lacks.append(
            f"Triton needs a C compiler, and {names[0]} was not found. Install one "
            "(apt-get install gcc) or name it in CC"
        )
    if cuda and not importlib.util.find_spec("triton"):
        lacks.append(
            "compiling for a GPU needs Triton, which is not installed. Install torch's CUDA "
            "build again, with its dependencies"
        )
    return lacks
