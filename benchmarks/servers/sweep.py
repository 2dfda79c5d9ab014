"""Holds the choice of `bench RUN --server llama.cpp` against every setting, on other prompts.

    python -m benchmarks.servers.sweep RUN DATA [--prompts N] [--tokens N]

It times each setting once on the last prompts of a GSM8K file. The fastest three of so many owe
something to luck, so they then take turns with the lines that `bench` printed, run by a shell.
"""

import argparse
import itertools
import os
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import fmean

import httpx2
import orjson

from asyncdflash.model.drafter.folder import load_drafter
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.speedup import load_bench
from asyncdflash.serve import gguf_file
from benchmarks.servers.llama_server import is_up

VOCABULARIES = (None, 16384, 4096, 1024)


def speed(line: str, questions: list[str], tokens: int) -> float:
    """Tokens a second, with the time to read the prompts."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "start_new_session": True}
    client = httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=600)

    def ask(text: str, most: int) -> int:
        body = {"messages": [{"role": "user", "content": text}], "max_tokens": most}
        body |= {"temperature": 0, "cache_prompt": False}
        return client.post("/v1/chat/completions", json=body).json()["usage"]["completion_tokens"]

    with client, subprocess.Popen(f"{line} --port {port}", shell=True, **quiet) as server:
        try:
            while not is_up(client):
                assert server.poll() is None, line
                time.sleep(0.05)
            ask("Hi", 2)
            began = time.perf_counter()
            return sum(ask(one, tokens) for one in questions) / (time.perf_counter() - began)
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    rows = options.data.read_bytes().splitlines()[-options.prompts :]
    work = [orjson.loads(row)["question"] for row in rows], options.tokens
    printed = {one.method: one for one in load_bench(options.run).tried if one.command}
    plain, chosen = printed["plain"].command, printed["drafter"]
    drafter, words = load_drafter(str(options.run)), shlex.split(plain)
    target = gguf_file.TargetFile(Path(words[words.index("--model") + 1]))
    counts = gguf_file.token_counts(RunFolder(options.run), drafter)
    lines, speeds = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for size, quantize in itertools.product(VOCABULARIES, (False, True)):
            file = Path(folder, f"{size}-{quantize}.gguf")
            gguf_file.write_gguf(
                drafter, target, file, quantize, size and gguf_file.commonest(counts, size)
            )
            for drafted in range(1, drafter.spec.drafted + 1):
                name = f"{drafted} drafted, vocabulary {size}, {'q8_0' if quantize else 'f16'}"
                lines[name] = (
                    f"{plain} --model-draft {file} --spec-type draft-{drafter.spec.kind.method} "
                    f"--spec-draft-n-max {drafted}"
                )
                speeds[name] = speed(lines[name], *work)
                print(f"{name}: {speeds[name]:.1f}", flush=True)
        finals = {name: lines[name] for name in sorted(speeds, key=speeds.get)[-3:]}
        finals |= {f"chosen ({chosen})": chosen.command, "plain": plain}
        again = {name: [] for name in finals}
        for turn in range(options.rounds):
            for name in reversed(finals) if turn % 2 else finals:
                again[name].append(speed(finals[name], *work))
    for name, taken in again.items():
        ratio = fmean(taken) / fmean(again["plain"])
        print(f"{name}: {ratio:.3f} times plain ({min(taken):.1f} to {max(taken):.1f})")


if __name__ == "__main__":
    main()
