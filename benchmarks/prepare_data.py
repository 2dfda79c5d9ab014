"""Time and peak memory of preparing synthetic conversations, at two sizes. Linux only.

    python benchmarks/prepare_data.py --target HuggingFaceTB/SmolLM2-135M-Instruct

Runs the `data` command as a user would, and adds up the resident memory of all its processes.
"""

import argparse
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import orjson
import psutil  # type: ignore[import-untyped]

WORDS = ["the", "river", "counts", "seven", "small", "boats", "while", "we", "wait", "for", "rain"]


def write_conversations(path: Path, count: int) -> None:
    chance = random.Random(0)
    with path.open("wb") as file:
        for number in range(count):
            question = f"{number}: " + " ".join(chance.choices(WORDS, k=chance.randint(3, 9)))
            answer = " ".join(chance.choices(WORDS, k=chance.randint(5, 25)))
            turns = [
                {"role": "user", "content": question},
                {"role": "assistant", "content": answer},
            ]
            file.write(orjson.dumps({"messages": turns}) + b"\n")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(path: Path, target: str, cache: Path) -> dict[str, float]:
    command = [sys.executable, "-c", "from asyncdflash_cli.main import main; main()"]
    command += ["data", str(path), "--target", target, "--json", "--show", "0"]
    environment = os.environ | {"ASYNCDFLASH_CACHE_DIR": str(cache)}
    start, cpu_before, peak = time.monotonic(), cpu_seconds(), 0
    with psutil.Popen(command, env=environment, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
        if process.returncode:
            sys.exit(process.returncode)
        counts = orjson.loads(process.stdout.read())
    return {
        "conversations": counts["conversations"],
        "tokens": counts["tokens"],
        "seconds": round(time.monotonic() - start, 1),
        "cpu_seconds": round(cpu_seconds() - cpu_before, 1),
        "peak_mib": round(peak / 2**20),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--sizes", type=int, nargs="+", default=[100_000, 1_000_000])
    arguments = parser.parse_args()
    for size in arguments.sizes:
        with tempfile.TemporaryDirectory() as name:
            path = Path(name) / "conversations.jsonl"
            write_conversations(path, size)
            for run in ("first", "again"):
                result = measure(path, arguments.target, Path(name))
                print(orjson.dumps({"run": run, **result}).decode(), flush=True)


if __name__ == "__main__":
    main()
