"""The script that made `second/`. It is a record: the fixtures are never made again or edited.

It ran with a checkout of the second release (commit 6676aa0) first on the import path, and this
folder copied into that checkout's tests:

    python -m tests.release.make_second FOLDER

The target and the chats are those of `fixtures/`. The rows of `traffic.csv` are model-written, and
`bench.json` holds the figures of the tests' stand-in servers.
"""

import os
import shutil
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, redirect_stdout
from io import BytesIO, TextIOWrapper
from pathlib import Path
from unittest.mock import patch

import orjson
from transformers import AutoTokenizer

from asyncdflash.bench import server as client
from asyncdflash_cli.main import run as run_here
from tests.bench.stand_in import VLLM, Clock, Handler, Listener, StandIn
from tests.release import make, surface
from tests.release.surface import SECOND_RUNS

SHARED = ("target", "chats.jsonl", "prompts.jsonl")
KILLED = -signal.SIGKILL
# The command, killed as it is about to record its third batch of answers.
KILLED_WRITING = """
import itertools, os
from asyncdflash.generate.journal import Journal
from asyncdflash_cli.main import main
record, batches = Journal.record, itertools.count(1)
Journal.record = lambda s, a, new: os.kill(os.getpid(), 9) if new and next(batches) == 3 else record(s, a, new)
main()
"""  # noqa: E501


def run(*words):
    with redirect_stdout(TextIOWrapper(BytesIO(), write_through=True)) as out:
        assert run_here([*words]) == 0, words
    return orjson.loads(out.buffer.getvalue()) if "--json" in words else None


def write_traffic():
    """A table whose `user` column this release put before each question."""
    rows = [
        f"2026-01-{n:02},reader{n}@example.org,What comes after {n}?,It is {n + 1}." + " Yes." * n
        for n in range(1, 17)
    ]
    Path("traffic.csv").write_text("\n".join(["timestamp,user,input,output", *rows, ""]))


def bench():
    kept = orjson.loads(Path("finished/holdout.json").read_bytes())
    known = dict(zip(map(tuple, kept["prompts"]), kept["answers"], strict=True))
    clock, tokenizer, urls = Clock(), AutoTokenizer.from_pretrained("target"), []
    with ExitStack() as stack:
        for drafted in (7, 0):
            listener = stack.enter_context(Listener(("127.0.0.1", 0), Handler))
            listener.stand_in = StandIn(VLLM, clock, tokenizer, known, drafted)
            threading.Thread(target=listener.serve_forever, args=[0.005]).start()
            stack.callback(listener.shutdown)
            urls.append(f"http://127.0.0.1:{listener.server_port}/v1")
        stack.enter_context(patch.object(client, "perf_counter", lambda: clock.now))
        servers = "--endpoint", urls[0], "--baseline", urls[1]
        return run("bench", *servers, "--drafter", "finished", "--data", "prompts.jsonl", "--json")


def main(folder, scratch):
    shutil.copytree(surface.FIXTURES / "target", folder / "target")
    for name in SHARED[1:]:
        shutil.copy(surface.FIXTURES / name, folder)
    os.chdir(folder)
    os.environ["ASYNCDFLASH_CACHE_DIR"] = "cache"
    os.environ["OPENAI_API_KEY"] = "none"
    write_traffic()

    run(*SECOND_RUNS["finished"], "--out", "finished")
    benched = bench()
    run("report", "/proc/self/cwd/finished")
    in_step_7, writing = ("-m", "tests.faults", "sum:13:kill", "--"), ("-c", KILLED_WRITING)
    for name in ("stopped", "answered", "misread", "answering"):
        start = writing if name == "answering" else in_step_7
        make.run(*SECOND_RUNS[name], "--out", name, start=start, status=KILLED)
    make.run(*surface.ANSWERS, "--out", "half/answers.jsonl", start=writing, status=KILLED)
    run(*surface.ANSWERS, "--out", "whole/answers.jsonl")
    warmed = make.signed_bundle(scratch)

    # What the release itself makes of them, in a copy.
    os.chdir(shutil.copytree(folder, scratch / "copy"))
    summaries = {name: run(*words, "--out", name, "--json") for name, words in SECOND_RUNS.items()}
    for kind, name in surface.SECOND_DRAFTERS.items():
        run("export", name, "--out", str(folder / "drafters" / kind))
    resumed = run(*surface.ANSWERS, "--out", "half/answers.jsonl", "--json")
    measured = {
        kind: run("eval", str(folder / "drafters" / kind), *surface.EVAL, "--json")
        for kind in surface.SECOND_DRAFTERS
    }
    # A run's own config.toml names every setting. Its bytes are the same on the same kind of CPU.
    run("train", "stopped/config.toml", "--out", "named")
    sums = [line.split()[::-1] for line in surface.checksums(Path("named")).splitlines()]
    expected = {
        "losses": {name: surface.losses(name) for name in SECOND_RUNS},
        "held_out": {name: one["acceptance_length"] for name, one in summaries.items()},
        "answers": surface.conversations("half/answers.jsonl"),
        "answering": surface.conversations("answering/answers.jsonl"),
        "tokens_left_to_write": resumed["tokens"],
        "acceptance_length": {kind: one["acceptance_length"] for kind, one in measured.items()},
        "bench": benched,
        "data": run(*surface.TOKENS, "--json"),
        "named_sha256": {name: digest for name, digest in sums if name.endswith(".safetensors")},
    }
    fields = {"warmup": sorted(warmed), "bench": sorted(surface.fields(benched))}
    public = {
        "commands": surface.commands(),
        "config": make.config_values(),
        "json": surface.reported_fields(run) | fields,
        "python": surface.python_names(),
    }
    for name, value in (("expected", expected), ("surface", public)):
        (folder / f"{name}.json").write_bytes(orjson.dumps(value, option=orjson.OPT_INDENT_2))
    shutil.rmtree(folder / SHARED[0])
    for name in SHARED[1:]:
        (folder / name).unlink()
    folder.with_suffix(".sha256").write_text(surface.checksums(folder))
    for path in folder.rglob("*"):
        assert path.is_dir() or not make.LOCAL_PATH.search(path.read_bytes()), path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(sys.argv[1]).absolute(), Path(temporary))
