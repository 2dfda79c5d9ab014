"""The trainer's side of a tracker: start its process, notice its end, and say so once."""

import importlib.metadata
import logging
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from asyncdflash.base.child import Child
from asyncdflash.base.errors import InputError
from asyncdflash.config.schema import TrackConfig
from asyncdflash.run.trackers.follow import follow

log = logging.getLogger(__name__)

HUNG_SECONDS = 120  # over W&B's own 90 for connecting, so that its reason comes first
CLOSING_SECONDS = 20.0  # under the 30 that torchrun allows after a signal


def wanted(track: TrackConfig) -> list[str]:
    """Name the trackers that are on. Each name is also an extra, a package and a subfolder."""
    return [name for name, value in track if value]


def check_installed(track: TrackConfig) -> None:
    """Raise `InputError` if a tracker is switched on and its package is missing."""
    for name in wanted(track):
        try:
            # Not by import, which would take a stray `wandb/` folder for the package.
            importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            raise InputError(
                f"track.{name} is set, but {name} is not installed; run `pip install {name}`, "
                "or drop the key"
            ) from None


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
        reason = f"its process ended with status {status}"
        if status == -signal.SIGALRM:
            reason = f"it hung for {HUNG_SECONDS} seconds"
        elif status > 0:
            with suppress(OSError, IndexError):
                reason = self._log.read_text(errors="replace").splitlines()[-1]
        self._warn(reason)

    def close(self, finished: bool) -> None:
        """Tell the process whether the run finished, give it a while to catch up, and end it."""
        if not self._child:
            return
        try:
            self._child.send(finished)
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
