"""The CPU time of a cold `warmup` for one pretend H100 and for eight, at Qwen3-8B's shape.

python -m benchmarks.cards    with the Python of `make test-pretend`
"""

import resource
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.shapes import qwen3_8b
from tests.pretend.hollow import save_hollow
from tests.pretend.machine import environment


def cold_warmup(target: Path, cards: int) -> float:
    """The CPU seconds of the command and its compilers. One process warms every card."""
    with tempfile.TemporaryDirectory() as home:
        variables = environment(cards, HOME=home, TMPDIR=home, ASYNCDFLASH_CACHE_DIR=home)
        command = ["warmup", "--target", str(target), "--set", "workers.processes=1"]
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run(
            [sys.executable, "-m", "asyncdflash_cli", *command], env=variables, check=True
        )
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        target = save_hollow(qwen3_8b(), Path(folder))
        one, eight = (cold_warmup(target, cards) for cards in (1, 8))
    print(f"one card {one:.0f} s, eight cards {eight:.0f} s: {eight / one:.2f} times")
