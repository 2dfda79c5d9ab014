"""The commands that made the fixtures, and how a release's public surface is written down.

The script that made the fixtures and the tests both use these, with the fixtures' folder (or a
copy of it) as the working folder.
"""

import dataclasses
import hashlib
import inspect
import re
from pathlib import Path

import orjson
import typer.main

import asyncdflash
from asyncdflash import api
from asyncdflash_cli.main import app

FIXTURES = Path(__file__).with_name("fixtures")  # of release 0.1.0, commit c6d7f00
SECOND = Path(__file__).with_name("second")  # of commit 6676aa0, for the same target and chats

# A run records its target's absolute path. This one means "target, in the working folder".
TARGET = ["--target", "/proc/self/cwd/target"]


def _set(*pairs):
    return [word for pair in pairs for word in ("--set", pair)]


SHAPE = TARGET + _set(
    *("data.max_length=128", "drafter.layers=1", "train.micro_tokens=128", "train.anchors=8"),
    *('workers.targets=["cpu"]', 'workers.drafters=["cpu", "cpu"]'),
)
_TRAIN = ["train", "--data", "chats.jsonl", *SHAPE]
_TRAIN += _set(
    *("train.steps=8", "train.step_tokens=300", "train.checkpoint_every=4", "data.holdout=2"),
    "compile.enabled=false",
)
# DFlash with AdamW, on answers that the target wrote.
FINISHED = _TRAIN + _set(
    *("drafter.kind=dflash", "train.optimizer=adamw", "train.lr=0.01", "train.loss=decay"),
    *("train.vocabulary=full", "data.regenerate=true", "generate.max_new_tokens=16"),
)
# The default recipe: DFlash 2 with Muon, and some features kept.
STOPPED = _TRAIN + _set("drafter.selector_rank=4", "train.keep_features_gb=0.0001")
ANSWERS = ["generate", "--data", "prompts.jsonl", *TARGET]
ANSWERS += _set("generate.max_new_tokens=16", "generate.batch_size=2")
TOKENS = ["data", "chats.jsonl", *TARGET, *_set("data.max_length=128", "cache.dir=cache")]
EVAL = ["--data", "prompts.jsonl", "--limit", "4", "--max-new-tokens", "16"]

_SMALL = _TRAIN + _set("drafter.mlp_size=16", "drafter.target_layers=[1]")
_OWN = _set("data.regenerate=true", "generate.max_new_tokens=16", "generate.batch_size=2")
# By folder. All but the first were killed: `answering` as it wrote its answers, the rest in step 7.
SECOND_RUNS = {
    "finished": _SMALL + _OWN + _set("drafter.kind=dspark", "drafter.markov_rank=4"),
    "stopped": _SMALL + _set("drafter.selector_rank=4", "train.keep_features_gb=0.00005"),
    "answered": _SMALL + _OWN + _set("drafter.kind=lilicorr", "drafter.lilicorr_hidden_size=8"),
    "answering": _SMALL + _OWN + _set("drafter.kind=dflash"),
    "misread": [word.replace("chats.jsonl", "traffic.csv") for word in _SMALL]
    + _set("drafter.kind=dflash", "train.optimizer=adamw"),
}
SECOND_DRAFTERS = {
    "dflash": "answering",
    "dflash2": "stopped",
    "dspark": "finished",
    "lilicorr": "answered",
}

# One use of each command that has --json, but for warmup, in an order that works.
REPORTING = {
    "train": [*FINISHED, "--out", "new/run"],
    "plan": ["plan", "--data", "chats.jsonl", *SHAPE],
    "data": TOKENS,
    "generate": [*ANSWERS, "--out", "new/answers.jsonl"],
    "eval": ["eval", "new/run/drafter", *EVAL],
    "export": ["export", "new/run", "--out", "new/drafter"],
    "report": ["report", "new/run"],
    "cache keygen": ["cache", "keygen", "new/key"],
    "cache pull": ["cache", "pull", "store", "--trust", "release.pub", "--dir", "new/cache"],
    "cache push": ["cache", "push", "new/store", "--sign", "new/key.key", "--dir", "new/cache"],
    "cache list": ["cache", "list", "--dir", "new/cache"],
    "cache show": ["cache", "show", "KEY", "--dir", "new/cache"],
    "cache verify": ["cache", "verify", "--dir", "new/cache"],
    "cache prune": ["cache", "prune", "--dry-run", "--dir", "new/cache"],
}
# What is under these names follows from the machine or the data.
_TABLES = {"fields", "notes", "counts", "first"}


def fields(value, prefix=""):
    """The dotted names of all the fields in a JSON value."""
    if isinstance(value, list):
        return {name for item in value for name in fields(item, prefix)}
    names = set()
    for key, inner in value.items() if isinstance(value, dict) else ():
        names |= {prefix + key, *(() if key in _TABLES else fields(inner, f"{prefix}{key}."))}
    return names


def reported_fields(run):
    """By command. `run` takes a command's words and returns what it printed, parsed."""
    (bundle,) = Path("store").glob("*.bundle")
    found = {}
    for name, words in REPORTING.items():
        words = [bundle.stem if word == "KEY" else word for word in words]
        found[name] = sorted(fields(run(*words, "--json")))
    return found


def stored_fields(folder):
    """By file, the fields of the JSON in a folder. Those of a log's events bear their names."""
    found = {}
    for path in folder.rglob("*"):
        name = re.sub(r"step-\d+", "step-N", path.relative_to(folder).as_posix())
        if path.suffix == ".json":
            found.setdefault(name, set()).update(fields(orjson.loads(path.read_bytes())))
        elif path.suffix == ".jsonl":
            for row in map(orjson.loads, path.read_bytes().splitlines()):
                event = f"{row['event']}: " if "event" in row else ""
                found.setdefault(name, set()).update(fields(row, event))
    return found


def commands(group=None, prefix=""):
    """By command, each flag and each positional argument, with how it is given."""
    found = {}
    for name, command in (group or typer.main.get_command(app)).commands.items():
        if hasattr(command, "commands"):
            found |= commands(command, f"{name} ")
            continue
        parameters, position = {}, 0
        for one in command.params:
            words = one.opts
            if one.param_type_name == "argument":
                words = [f"argument {(position := position + 1)}"]
            many = one.multiple or one.nargs == -1
            takes = "nothing" if getattr(one, "is_flag", False) else "values" if many else "a value"
            parameters |= {word: {"takes": takes, "required": one.required} for word in words}
        found[prefix + name] = parameters
    return found


def python_names():
    """Each public name, with a function's parameters, a result's fields or an error's bases."""
    found = {}
    for module in (asyncdflash, api):
        for name in module.__all__:
            thing = getattr(module, name)
            if dataclasses.is_dataclass(thing):
                about = {"fields": [field.name for field in dataclasses.fields(thing)]}
            elif inspect.isclass(thing):
                about = {"bases": [base.__name__ for base in thing.__mro__]}
            else:
                parameters = inspect.signature(thing).parameters.values()
                about = {
                    "awaited": inspect.iscoroutinefunction(thing),
                    "parameters": [
                        [one.name, one.kind.name, "required" if one.default is one.empty else "="]
                        for one in parameters
                    ],
                }
            found[f"{module.__name__}.{name}"] = about
    return found


def losses(run):
    rows = map(orjson.loads, Path(run, "metrics.jsonl").read_bytes().splitlines())
    return [row["loss"] for row in rows if "loss" in row]


def conversations(path):
    rows = map(orjson.loads, Path(path).read_bytes().splitlines())
    return [[[turn["role"], turn["content"]] for turn in row["messages"]] for row in rows]


def checksums(folder):
    """As `sha256sum` lists them."""
    paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))
    return "".join(
        f"{hashlib.sha256((folder / path).read_bytes()).hexdigest()}  {path}\n"
        for path in paths
        if (folder / path).is_file()
    )
