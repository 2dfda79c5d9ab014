"""All that we want to know from a real card: doctor, the GPU tests and the benchmark.

python -m benchmarks.card FOLDER

It needs no network, and ends within nine minutes. FOLDER gets each part's output, a profile of
each recipe's step, and summary.json. A part that runs out of time is stopped, and counts as failed.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import orjson

TESTS = ["-m", "pytest", "-m", "gpu", "tests/test_gpu.py", "tests/test_evaluate.py"]
_SECONDS = 530
_CORES_FOR_A_GROUP = 2


def run(name: str, arguments: list[str], folder: Path, deadline: float) -> dict[str, Any]:
    started = time.monotonic()
    with open(folder / f"{name}.txt", "w") as out, open(folder / f"{name}.log", "w") as log:
        command = [sys.executable, "-u", *arguments]
        process = subprocess.Popen(command, stdout=out, stderr=log, start_new_session=True)
        try:
            result = "failed" if process.wait(deadline - started) else "passed"
        except subprocess.TimeoutExpired:
            result = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    seconds = round(time.monotonic() - started)
    print(f"{name}: {result} in {seconds} s", flush=True)
    return {"part": name, "result": result, "seconds": seconds}


def groups_of_tests() -> dict[str, list[str]]:
    """The tests mostly compile, so they go side by side, as far as there are cores."""
    listed = subprocess.check_output([sys.executable, *TESTS, "--collect-only", "-q"], text=True)
    tests = [line for line in listed.splitlines() if "::" in line]
    count = max(1, min(len(tests), len(os.sched_getaffinity(0)) // _CORES_FOR_A_GROUP))
    return {f"tests-{i}": ["-m", "pytest", "-v", *tests[i::count]] for i in range(count)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    folder, deadline = parser.parse_args().folder, time.monotonic() + _SECONDS
    os.environ["HF_HUB_OFFLINE"] = "1"
    if subprocess.call([sys.executable, "-c", "import torch; exit(not torch.cuda.is_available())"]):
        sys.exit("torch sees no GPU here; `asyncdflash doctor` says why")
    folder.mkdir(parents=True, exist_ok=True)

    # The benchmark has the card to itself, and at most half of the time.
    benchmark = ["-m", "benchmarks.step", "gpu", "--steps", "4", "--only", "paper", "default"]
    benchmark += ["--profile", str(folder)]
    parts = [run("benchmark", benchmark, folder, deadline - _SECONDS / 2)]
    checks = {"doctor": ["-m", "asyncdflash_cli", "doctor"], **groups_of_tests()}
    with ThreadPoolExecutor(len(checks)) as pool:
        parts += pool.map(lambda name: run(name, checks[name], folder, deadline), checks)
    summary = orjson.dumps({"format": 1, "parts": parts}, option=orjson.OPT_INDENT_2)
    (folder / "summary.json").write_bytes(summary)
    print((folder / "benchmark.txt").read_text(), f"The rest is in {folder}", sep="\n")
    sys.exit(any(part["result"] != "passed" for part in parts))


if __name__ == "__main__":
    main()
