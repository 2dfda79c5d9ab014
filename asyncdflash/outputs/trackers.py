"""The trackers, TensorBoard and W&B. Each follows `metrics.jsonl` from a process of its own.

That way a tracker can fail, hang, print or ask for a login, and no step waits for it.
"""

import faulthandler
import importlib.metadata
import logging
import os
import secrets
import signal
import subprocess
import sys
import time
import tomllib
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path

from asyncdflash.child import Child
from asyncdflash.config.schema import Config, TrackConfig
from asyncdflash.errors import InputError, first_line
from asyncdflash.files import read_stored, write_stored
from asyncdflash.outputs.metrics import (
    Entry,
    Metrics,
    device_use,
    entries,
    step_of,
    tokens_per_second,
)
from asyncdflash.process import how_it_ended

log = logging.getLogger(__name__)

HUNG_SECONDS = 120  # over W&B's own 90 for connecting, so that its reason comes first
CLOSING_SECONDS = 20.0  # under the 30 that torchrun allows after a signal
_POLL_SECONDS = 1.0
_BATCH_BYTES = 2**18
FORMAT = 1  # of wandb.json


def _wanted(track: TrackConfig) -> list[str]:
    """Name the trackers that are on. Each name is also an extra, a package and a subfolder."""
    return [name for name, value in track if value]


def check_installed(track: TrackConfig) -> None:
    """Raise `InputError` if a tracker is switched on and its package is missing."""
    for name in _wanted(track):
        try:
            # Not by import, which would take a stray `wandb/` folder for the package.
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            raise InputError(
                f"track.{name} is set, but {name} is not installed; run `pip install {name}`, "
                "or drop the key"
            ) from None


@contextmanager
def open_metrics(path: Path, resumed_after: int, config: Config, leads: bool) -> Iterator[Metrics]:
    """Open the log and, in the process that `leads`, start the trackers. The exit flushes all."""
    metrics = Metrics(path, resumed_after)
    with ExitStack() as stack:
        for name in _wanted(config.track) if leads else []:
            tracker = Tracker(name, path, resumed_after)
            stack.push(tracker.close)
            metrics.checks.append(tracker.check)
        stack.callback(metrics.flush)
        yield metrics


class Tracker:
    """A tracker's process, as the trainer sees it. Its failure is only ever a warning."""

    def __init__(self, name: str, metrics: Path, resumed_after: int) -> None:
        self._name, self._log = name, metrics.with_name(f"{name}.log")
        self._child: Child | None = None
        self._warned = False
        arguments = name, metrics, resumed_after, HUNG_SECONDS
        try:
            with self._log.open("wb", buffering=0) as output:
                self._child = Child(follow, *arguments, stdout=output, stderr=output)
        except OSError as error:
            self._warn(f"it cannot start: {error.strerror}")

    def check(self) -> None:
        """Warn, once, if the process has failed. This never waits."""
        if self._warned or not (self._child and (status := self._child.process.poll())):
            return
        reason = f"its process {how_it_ended(status)}"
        if status == -signal.SIGALRM:
            reason = f"it hung for {HUNG_SECONDS} seconds"
        elif status > 0:
            with suppress(OSError, IndexError):
                reason = self._log.read_text(errors="replace").splitlines()[-1]
        self._warn(reason)

    def close(self, error: type[BaseException] | None, *_: object) -> None:
        """Tell the process whether the run finished, give it a while to catch up, and end it."""
        if not self._child:
            return
        try:
            self._child.send(error is None)
            self._child.process.wait(CLOSING_SECONDS)
            self.check()
        except subprocess.TimeoutExpired:
            self._warn(f"it had not caught up {CLOSING_SECONDS:g} seconds after the last step")
        finally:
            self._child.close()

    def _warn(self, reason: str) -> None:
        self._warned = True
        log.warning(
            "track.%s stopped (%s). Training does not depend on it; see %s",
            self._name,
            reason,
            self._log,
        )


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
        finished = False
        with suppress(EOFError, OSError):
            finished = trainer.recv()
        client.close(finished)
    except Exception as error:
        traceback.print_exc()
        print(first_line(error), file=sys.stderr, flush=True)
        os._exit(1)  # the trainer quotes the last line, so no exit handler may add another


class TensorBoard:
    """Writes event files into the run's `tensorboard/` folder."""

    def __init__(self, run: Path, resumed_after: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run / "tensorboard"
        known = resumed_after and any(folder.glob("events.*"))
        self.first_step = resumed_after + 1 if known else 0
        self._event, self._file = event_pb2.Event, EventFileWriter(str(folder), flush_secs=1)
        # Readers then drop what an earlier process wrote about the steps that are taken again.
        restart = self._event(step=self.first_step, wall_time=time.time())
        restart.session_log.status = event_pb2.SessionLog.START
        self._file.add_event(restart)

    def write(self, step: int, moment: float, values: dict[str, float]) -> None:
        """Record a step's values, with the time at which the trainer logged them."""
        event = self._event(step=step, wall_time=moment)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._file.add_event(event)

    def close(self, finished: bool) -> None:
        """Close the file. TensorBoard has no record of how a run ended."""
        self._file.close()


class WeightsAndBiases:
    """Logs to a W&B run, whose id is kept in `wandb.json` so that a resume continues it."""

    def __init__(self, run: Path, resumed_after: int) -> None:
        import wandb

        config, record = tomllib.loads((run / "config.toml").read_text()), run / "wandb.json"
        project = config["track"]["wandb"]
        earlier = read_stored(record, FORMAT, "id") if resumed_after and record.exists() else {}
        known = earlier["id"] if earlier.get("project") == project else None
        self._run = wandb.init(
            project=project,
            id=known or secrets.token_hex(8),
            resume="allow",
            name=None if wandb.setup().settings.run_name else run.absolute().name,
            dir=run,
            config=config,
            # W&B's own probes would describe this small process, not the trainer.
            settings=wandb.Settings(
                console="off",
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
            ),
        )
        write_stored(record, FORMAT, {"project": project, "id": self._run.id})
        # W&B's steps may only go up. Online it knows how far it got; offline it does not.
        offline = self._run.settings.mode == "offline"
        self.first_step = resumed_after + 1 if known and offline else self._run.step

    def write(self, step: int, moment: float, values: dict[str, float]) -> None:
        """Record a step's values. W&B gives them its own time."""
        self._run.log(values, step=step)

    def close(self, finished: bool) -> None:
        """End the W&B run, as failed unless training finished."""
        self._run.finish(exit_code=0 if finished else 1)
