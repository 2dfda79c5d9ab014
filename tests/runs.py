"""Small training runs, in this process or in another."""

import random
import shlex
import subprocess
import sys
from pathlib import Path

import orjson
import pytest

from asyncdflash.config import load_config
from asyncdflash.errors import RunError
from asyncdflash.train import train
from tests.faults import fail, inject

ROOT = Path(__file__).parents[1]
# Every compiled test on the tiny target uses these shapes, and so shares one bundle.
TINY = {
    "data.max_length": 256,
    "data.holdout": 0,
    "data.regenerate": False,
    "train.micro_tokens": 256,
    "train.step_tokens": 500,
    "train.anchors": 16,
    "train.steps": 8,
    "train.lr": 0.01,
    "train.optimizer": "adamw",  # Muon magnifies the rounding that these tests bound
    "workers.targets": ["cpu", "cpu"],
    "workers.drafters": ["cpu", "cpu"],
    "compile.enabled": False,
}


def write_rows(path, rows):
    path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    return path


def chat(*turns):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[i % 2], "content": text} for i, text in enumerate(turns)]}


def write_chats(path, count=24, seed=0):
    """One or two exchanges each, from the shortest answer to one that is cut off."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(["one", "two", "three", "four"], k=rng.randint(1, most)))

    rows = [chat("a", "b"), chat("long", words(1) + " five" * 60)]
    while len(rows) < count:
        rows.append(chat(*(words(most) for most in (5, 16) * rng.randint(1, 2))))
    return write_rows(path, rows)


class Run:
    def __init__(self, target, data, out, changes=None):
        self.target, self.data, self.out = target, data, out
        self.values = {k: v for k, v in (TINY | (changes or {})).items() if v is not None}

    def but(self, changes=None, out=None):
        other = Run(self.target, self.data, out or self.out)
        other.values = {k: v for k, v in (self.values | (changes or {})).items() if v is not None}
        return other

    @property
    def config(self):
        places = {"target.model": str(self.target), "data.paths": [str(self.data)]}
        return load_config(flags=places | self.values)

    @property
    def settings(self):
        pairs = (f"{key}={orjson.dumps(value).decode()}" for key, value in self.values.items())
        return ["--target", str(self.target), *(word for pair in pairs for word in ("--set", pair))]

    @property
    def arguments(self):
        return ["train", "--data", str(self.data), "--out", str(self.out), *self.settings]

    def train(self):
        train(self.config, self.out)
        return self

    def start(self, *faults, **options):
        """The real command in a process of its own, with `tests.faults` injected."""
        command = [sys.executable, "-m", "tests.faults", *faults, "--", *self.arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=ROOT, text=True, **pipes | options)

    @property
    def lines(self):
        return [
            orjson.loads(line) for line in (self.out / "metrics.jsonl").read_bytes().splitlines()
        ]

    @property
    def steps(self):
        return [line["step"] for line in self.lines if "loss" in line]

    @property
    def losses(self):
        return [line["loss"] for line in self.lines if "loss" in line]

    def events(self, name):
        return [line for line in self.lines if line.get("event") == name]

    @property
    def summary(self):
        return orjson.loads((self.out / "summary.json").read_bytes())

    @property
    def checkpoints(self):
        return sorted(int(path.name[5:]) for path in (self.out / "checkpoints").glob("step-*"))

    @property
    def result(self):
        """The bytes of the drafter and of the last checkpoint."""
        last = self.out / "checkpoints" / f"step-{self.checkpoints[-1]:08d}"
        files = [*sorted((self.out / "drafter").iterdir()), *sorted(last.iterdir())]
        return {path.name: path.read_bytes() for path in files}


def broken_at(run, step):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(RunError):
        inject("sum", len(run.values["workers.drafters"]) * step, fail, patch.setattr)
        run.train()
    return run


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def follow_advice(refusal):
    """Run the command with which a refusal says to keep the answers. Returns the new --out."""
    command = refusal.rstrip().splitlines()[-1]
    subprocess.run(["sh", "-c", command], check=True)
    return shlex.split(command)[-1]
