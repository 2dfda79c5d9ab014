"""Whole runs, side by side: the defaults against the paper's recipe, and a warm start against none.

python -m benchmarks.sooner paper answers.jsonl [--conversations 120]
python -m benchmarks.sooner warm DRAFTER train.jsonl

`paper` trains on the target's own answers. `warm` first fine-tunes the drafter's target on GSM8K.
Runs are uncompiled, and timed by their steps, which include the target's passes.
"""

import argparse
import tempfile
from pathlib import Path

import orjson
import torch

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.generate.job import generate
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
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


def fine_tune(name: str, rows: list[dict], folder: Path) -> None:
    """The last ten layers, on the data set's own answers, a conversation a step."""
    named = TargetConfig(model=name)
    model, tokenizer = load_model(named, "cpu"), load_tokenizer(named)
    optimiser = torch.optim.Adam(model.model.layers[-10:].requires_grad_().parameters(), 2e-4)
    for row in rows:
        turns = zip(("user", "assistant"), (row["question"], row["answer"]), strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def warm(options: argparse.Namespace, work: Path) -> None:
    _, spec, base = find_drafter(options.drafter)
    rows = [orjson.loads(line) for line in options.data.read_bytes().splitlines()]
    fine_tune(base, rows[-200:-184], work / "tuned")
    values = {"target.model": str(work / "tuned"), "generate.max_new_tokens": 128}
    prompts = {"data.paths": [str(options.data)], "data.limit": 80, "data.regenerate": True}
    generate(load_config(flags=values | prompts), work / "answers.jsonl")
    values |= {"data.paths": [str(work / "answers.jsonl")], "data.holdout": 16}
    run(
        "warm",
        values | {"drafter.init": options.drafter, "train.steps": 6, "train.holdout_every": 2},
        work,
    )
    sizes = {f"drafter.{key}": getattr(spec, key) for key in ("layers", "block_size", "mlp_size")}
    sizes["drafter.target_layers"] = list(spec.target_layers)
    run("fresh", values | sizes | {"train.steps": 30, "train.holdout_every": 10}, work)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("paper"), commands.add_parser("warm")
    first.add_argument("answers")
    first.add_argument("--conversations", type=int, default=80)
    first.add_argument("--epochs", type=int, default=2, help="of the defaults; the paper's are 6")
    first.set_defaults(go=paper)
    second.add_argument("drafter")
    second.add_argument("data", type=Path)
    second.set_defaults(go=warm)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        options.go(options, Path(work))


if __name__ == "__main__":
    main()
