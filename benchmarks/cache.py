"""`warmup` cold and from a bundle, in fresh processes, beside another commit.

python -m benchmarks.cache FOLDER [CONFIG] [--target MODEL] [--set KEY=VALUE]...

FOLDER is a checkout of the other commit. The two take turns, and a warm time is a median.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orjson

ROUNDS = 3


def timed(source: Path, home: str) -> tuple[float, float]:
    """The seconds of the whole command, and of its compile phase."""
    # torch keeps its precompiled header in the temporary folder, and a new machine has none.
    variables = {"TMPDIR": tempfile.mkdtemp(dir=home), "ASYNCDFLASH_CACHE_DIR": home}
    variables["PYTHONPATH"] = ":".join(str(source / name) for name in (".", "cache", "cli"))
    command = [sys.executable, "-P", "-m", "asyncdflash_cli", "warmup", *sys.argv[2:], "--json"]
    start = time.perf_counter()
    result = orjson.loads(subprocess.check_output(command, env=os.environ | variables))
    return time.perf_counter() - start, result["compile_seconds"]


if __name__ == "__main__":
    if sys.dont_write_bytecode:
        sys.exit("unset PYTHONDONTWRITEBYTECODE, or this times Python's compiling of every import")
    other = Path(sys.argv[1]).absolute()
    sources = {other.name: other, "this code": Path(__file__).parents[1]}
    with tempfile.TemporaryDirectory() as home:
        colds = {name: timed(source, home) for name, source in sources.items()}
        rounds = [{name: timed(one, home) for name, one in sources.items()} for _ in range(ROUNDS)]
    for name, cold in colds.items():
        for index, part in enumerate(("whole command", "compile phase")):
            warm = statistics.median(one[name][index] for one in rounds)
            times = f"cold {cold[index]:.1f} s, from a bundle {warm:.1f} s"
            print(f"{name}, {part}: {times} ({cold[index] / warm:.1f} times sooner)")
