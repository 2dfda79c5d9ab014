"""A tracker's process: pass `metrics.jsonl` on as it grows, until the trainer ends or dies."""

import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path

from asyncdflash.base.errors import first_line
from asyncdflash.run.history import Entry, device_use, entries, step_of, tokens_per_second
from asyncdflash.run.trackers.clients import TensorBoard, WeightsAndBiases

_POLL_SECONDS = 1.0
_BATCH_BYTES = 2**18


def scalars(entry: Entry) -> dict[str, float]:
    """Return the numbers to chart from a line of the log, by the names that trackers show."""
    values: dict[str, float | None] = {}
    if "loss" in entry:
        values = {f"train/{name}": entry.get(name) for name in ("loss", "grad_norm", "lr", "epoch")}
        values["train/tokens_per_second"] = tokens_per_second([entry])
    elif entry.get("event") == "holdout":
        values = {f"holdout/slot_{k}": x for k, x in enumerate(entry.get("by_slot", []), 1)}
        values["holdout/acceptance_length"] = entry["acceptance_length"]
        for name in ("acceptance_error", "lookup_acceptance_length"):
            values[f"holdout/{name}"] = entry.get(name)
    elif entry.get("event") == "monitor":
        for device, use in device_use(entry).items():
            for name in ("busy", "memory_gb", "utilisation"):
                values[f"{device.replace(':', '')}/{name}"] = getattr(use, name)
    return {name: value for name, value in values.items() if value is not None}


def _batches(metrics: Path, trainer: Connection) -> Iterator[list[bytes]]:
    """Yield the file's new whole lines, until it is read out and the trainer has ended.

    While the file does not grow, an empty batch comes at each poll.
    """
    rest, ended = b"", False
    with metrics.open("rb", buffering=0) as file:
        while (chunk := file.read(_BATCH_BYTES)) or not ended:
            *lines, rest = (rest + chunk).split(b"\n")
            yield lines
            if not chunk:
                ended = trainer.poll(_POLL_SECONDS)


def follow(
    trainer: Connection, name: str, metrics: Path, resumed_after: int, hung_seconds: int
) -> None:
    """Pass the log on to the tracker of this name, until the trainer says whether it finished."""
    # An alarm that is not put off in time dumps the stacks, and ends this process.
    faulthandler.register(signal.SIGALRM, chain=True)
    signal.alarm(hung_seconds)
    try:
        kind = TensorBoard if name == "tensorboard" else WeightsAndBiases
        client = kind(metrics.parent, resumed_after)
        for lines in _batches(metrics, trainer):
            signal.alarm(hung_seconds)
            for entry in entries(lines):
                if step_of(entry) >= client.first_step and (values := scalars(entry)):
                    client.write(step_of(entry), entry["time"], values)
            client.flush()
        finished = False
        with suppress(EOFError, OSError):
            finished = trainer.recv()
        client.close(finished)
    except Exception as error:
        traceback.print_exc()
        print(first_line(error), file=sys.stderr, flush=True)
        os._exit(1)  # the trainer quotes the last line, so no exit handler may add another
