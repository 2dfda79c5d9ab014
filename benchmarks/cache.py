"""`warmup` cold, from a bundle, and from torch's own `load_cache_artifacts`, in fresh processes.

python -m benchmarks.cache [CONFIG] [--target MODEL] [--set KEY=VALUE]...
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson

BLOB = "BENCHMARK_BLOB"


def warm_up_with_torchs_blob(blob: Path) -> None:
    """The real command, which saves torch's blob or, if there is one, starts from it."""
    import torch

    from asyncdflash.compile.compiler import Compiler
    from asyncdflash_cli.main import run

    begin, end = Compiler.__init__, Compiler.end_warmup

    def loading(self: Compiler, *arguments: object) -> None:
        begin(self, *arguments)
        torch.compiler.load_cache_artifacts(blob.read_bytes())

    def saving(self: Compiler) -> bool:
        blob.write_bytes(torch.compiler.save_cache_artifacts()[0])
        return end(self)

    if blob.exists():
        Compiler.__init__ = loading
    else:
        Compiler.end_warmup = saving
    sys.exit(run(sys.argv[1:]))


def timed(name: str, folder: Path, cache: str, module: str) -> tuple[float, float]:
    # torch keeps its precompiled header in the temporary folder, and a new machine has none.
    places = {"TMPDIR": tempfile.mkdtemp(dir=folder), "ASYNCDFLASH_CACHE_DIR": str(folder / cache)}
    command = [sys.executable, "-m", module, "warmup", *sys.argv[1:], "--json"]
    start = time.perf_counter()
    out = subprocess.check_output(command, env=os.environ | places | {BLOB: str(folder / "blob")})
    seconds, result = time.perf_counter() - start, orjson.loads(out)
    phase = result["compile_seconds"]
    print(f"{name}: {result['cache']}, {seconds:.1f} s, compile phase {phase:.1f} s")
    return seconds, phase


if __name__ == "__main__":
    if BLOB in os.environ:
        warm_up_with_torchs_blob(Path(os.environ[BLOB]))
    with tempfile.TemporaryDirectory() as scratch:
        cold = timed("cold", Path(scratch), "ours", "benchmarks.cache")
        warm = timed("from a bundle", Path(scratch), "ours", "asyncdflash_cli")
        torchs = timed("from load_cache_artifacts", Path(scratch), "empty", "benchmarks.cache")
    for name, (whole, phase) in {"a bundle": warm, "load_cache_artifacts": torchs}.items():
        print(
            f"{name}: {cold[0] / whole:.1f} times sooner, the compile phase {cold[1] / phase:.1f}"
        )
