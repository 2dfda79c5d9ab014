"""`warmup` cold and from a bundle, in fresh processes. The warm time is a median.

python -m benchmarks.cache [CONFIG] [--target MODEL] [--set KEY=VALUE]...
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import orjson

ROUNDS = 3


def timed(home: str) -> tuple[float, float]:
    """The seconds of the whole command, and of its compile phase."""
    # torch keeps its precompiled header in the temporary folder, and a new machine has none.
    variables = {"TMPDIR": tempfile.mkdtemp(dir=home), "ASYNCDFLASH_CACHE_DIR": home}
    command = [sys.executable, "-m", "asyncdflash_cli", "warmup", *sys.argv[1:], "--json"]
    start = time.perf_counter()
    result = orjson.loads(subprocess.check_output(command, env=os.environ | variables))
    return time.perf_counter() - start, result["compile_seconds"]


if __name__ == "__main__":
    if sys.dont_write_bytecode:
        sys.exit("unset PYTHONDONTWRITEBYTECODE, or this times Python's compiling of every import")
    with tempfile.TemporaryDirectory() as home:
        cold = timed(home)
        rounds = [timed(home) for _ in range(ROUNDS)]
    for index, part in enumerate(("whole command", "compile phase")):
        warm = statistics.median(one[index] for one in rounds)
        times = f"cold {cold[index]:.1f} s, from a bundle {warm:.1f} s"
        print(f"{part}: {times} ({cold[index] / warm:.1f} times sooner)")
