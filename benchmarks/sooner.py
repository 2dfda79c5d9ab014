"""Whole runs, side by side: the defaults against the paper's recipe, on the target's own answers.

python -m benchmarks.sooner answers.jsonl [--conversations 120]

Runs are uncompiled, and timed by their steps, which include the target's passes.
"""

import argparse
import tempfile
from pathlib import Path

import orjson

from asyncdflash.config import load_config
from asyncdflash.train import train
from benchmarks.workloads import PLAIN, SMOLLM2


def run(name: str, values: dict, work: Path) -> None:
    values = {"compile.enabled": False, "train.holdout_every": 0} | values
    train(load_config(flags=values), work / name)
    lines = [orjson.loads(x) for x in (work / name / "metrics.jsonl").read_bytes().splitlines()]
    seconds = [line["seconds"] for line in lines if "loss" in line]
    curve = {x["after_step"]: x["acceptance_length"] for x in lines if x.get("event") == "holdout"}
    print(f"{name}: {len(seconds)} steps in {sum(seconds):.0f} s; by step {curve}", flush=True)


def paper(options: argparse.Namespace, work: Path) -> None:
    values = {
        "target.model": SMOLLM2,
        "data.paths": [options.answers],
        "data.limit": options.conversations + 24,
        "data.holdout": 24,
    }
    run("defaults", values | {"train.epochs": options.epochs}, work)
    run("paper", values | PLAIN | {"train.epochs": 6, "train.lr": 6e-4}, work)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("answers")
    parser.add_argument("--conversations", type=int, default=80)
    parser.add_argument("--epochs", type=int, default=2, help="of the defaults; the paper's are 6")
    with tempfile.TemporaryDirectory() as work:
        paper(parser.parse_args(), Path(work))


if __name__ == "__main__":
    main()
