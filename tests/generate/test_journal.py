"""Whatever happens on the way, the file ends as a clean run's, and no answer is paid for twice."""

import os
import random
import shutil
import zlib

import orjson
import pytest

from asyncdflash.config import load_config
from asyncdflash.errors import Error
from asyncdflash.generate.job import generate
from tests.generate.mock import completion
from tests.generate.rows import chat, write_rows

FAULTS = [
    (429, {}),
    (500, b"oops"),
    (400, {"error": "maximum context length"}),
    (400, {"error": "odd role"}),
    (200, b"<html>"),
    completion(""),
    completion("half", "abort"),
    None,
]
STOPS = [(401, {}), (200, completion("Not the target's")[1] | {"model": "other"})]
HARMLESS = {
    "data.max_length": [None, 400, 900],
    "data.skip_malformed": [False, True],
    "data.limit": [None, None, 3, 9],
    "data.invent": [0, 0, 2, 3],
    "target.dtype": ["auto", "bfloat16"],
    "generate.concurrency": [1, 4, 32],
    "generate.retries": [0, 1],
    "generate.max_failed": [None, 0, 1],
}


class Killed(BaseException):
    pass


def sound(body):
    """The target's answer. Like a sampled one, it follows from the prompt and the seed."""
    return f"A{zlib.crc32(orjson.dumps([body['messages'], body['seed']])):08x}"


def row(rng):
    """Few are distinct, so that prompts repeat, and so do the openings of longer chats."""
    turns = [f"user: Q{rng.randrange(6)}" for _ in range(rng.choice([1, 1, 2, 3]))]
    return {"text": "Plain."} if rng.random() < 0.1 else chat(*turns)


def edit(rows, rng):
    at = rng.randrange(len(rows))
    rng.choice(
        [
            lambda: rows.insert(at, row(rng)),
            lambda: rows.insert(at, rows.pop()),
            lambda: rows.__setitem__(at, row(rng)),
            lambda: len(rows) > 4 and rows.pop(at),
            lambda: rng.shuffle(rows),
        ]
    )()


def kill_at(patch, syncs, folder, rng):
    """Stop at a write to the disk, and return the files as a power cut there would leave them."""
    left, real, journal = {}, os.fsync, folder / "out.jsonl.journal"
    safe = [journal.stat().st_size if journal.exists() else 0]

    def fsync(descriptor):
        if len(safe) > syncs:
            left.update({path: path.read_bytes() for path in folder.iterdir()})
            kept = left[journal][: rng.randint(safe[-1], len(left[journal]))]
            left[journal] = kept.ljust(rng.choice([0, len(left[journal])]), b"\0")
            raise Killed
        real(descriptor)
        safe.append(journal.stat().st_size)

    patch.setattr(os, "fsync", fsync)
    return left


@pytest.mark.parametrize("seed", range(8))
def test_faults_kills_edits_and_settings(server, tiny_target, tmp_path, monkeypatch, seed):
    rng, folder, data = random.Random(seed), tmp_path / "0", tmp_path / "data.jsonl"
    rows, given, finished = [row(rng) for _ in range(10)], [], 0
    target = str(tiny_target) if seed % 4 == 0 else "org/model"
    fixed = {
        "generate.endpoint": server.url,
        "generate.temperature": 0.7,
        "data.paths": [str(data)],
    }

    def serve(faults, share):
        def answer(body):
            if rng.random() < share:
                return rng.choice(faults)
            given.append(sound(body))
            return completion(sound(body))

        server.answer, server.asked, given[:] = answer, [], []

    for step in range(12):
        for _ in range(rng.randrange(3)):
            edit(rows, rng)
        write_rows(data, rows)
        changes = {key: rng.choice(values) for key, values in HARMLESS.items()}
        changes["target.model"] = target + rng.choice(["", "/"])
        config = load_config(flags=fixed | changes)
        if folder.exists() and rng.random() < 0.2:
            hidden = shutil.ignore_patterns(".*")
            folder = shutil.copytree(folder, tmp_path / str(step), ignore=hidden)
        out, journal = folder / "out.jsonl", folder / "out.jsonl.journal"
        lines = journal.read_bytes().splitlines(keepends=True) if journal.exists() else []
        saved = b"".join(line for line in lines if line.endswith(b"}}\n"))
        before = out.exists() and out.read_bytes()
        event = rng.choice(["faults", "stop", "kill", "none"]) if step < 11 else "none"
        share = {"faults": rng.choice([0.1, 0.6]), "stop": 0.2, "kill": 0.1, "none": 0}[event]
        serve(STOPS if event == "stop" else FAULTS, share)
        with monkeypatch.context() as patch:
            left = kill_at(patch, rng.randrange(6), folder, rng) if event == "kill" else {}
            try:
                result = generate(config, out)
            except Killed:
                result = None
                for path, content in left.items():
                    path.write_bytes(content)
            except Error:
                result = None
                assert event != "none" and (out.exists() and out.read_bytes()) == before
        assert not [body for _, _, body in server.asked if sound(body).encode() in saved]
        if event in ("faults", "none"):
            assert all(text.encode() in journal.read_bytes() for text in given)
        if result and not result.failed:
            serve([], 0)
            generate(config, clean := tmp_path / f"clean-{step}.jsonl")
            assert out.read_bytes() == clean.read_bytes()
            finished += 1
    assert finished
