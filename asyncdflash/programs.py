"""Runs another project's program, such as a server, so that none of its processes outlives us."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO

import psutil

SECONDS_TO_END = 10
# The program's neighbour in its process group waits on a pipe that closes however we die.
_GUARDED = """
(trap '' TERM; read -r -u "$1"; kill 0; sleep 3; rm -rf -- "$2"; kill -KILL 0) &>/dev/null &
shift 2
exec "$@"
"""


class Program:
    """A running program, with whatever it starts. Its `scratch` folder is deleted as it ends."""

    def __init__(
        self,
        words: Sequence[str],
        variables: Mapping[str, str],
        log: IO[bytes],
        scratch: str = "",
        piped: bool = False,
    ) -> None:
        """Its output goes to the `log`. If it is `piped`, only its standard error does."""
        watched, lifeline = os.pipe()
        self._lifeline, self._scratch = os.fdopen(lifeline, "wb"), scratch
        with os.fdopen(watched, "rb"):
            self.process = subprocess.Popen(
                ["bash", "-c", _GUARDED, "bash", str(watched), scratch, *words],
                stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
                stdout=subprocess.PIPE if piped else log,
                stderr=log,
                env=variables,
                pass_fds=[watched],
                start_new_session=True,  # Ctrl-C is for us, and its group can be ended as one.
            )

    def close(self) -> None:
        """End it, and wait until all its processes have gone, and their memory with them."""
        family = {one for one in psutil.process_iter() if _session_of(one) == self.process.pid}
        for one in [*family]:
            with suppress(psutil.Error):
                family.update(one.children(recursive=True))
        try:
            self.process.terminate()  # A server that is asked also removes its shared memory.
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(SECONDS_TO_END)
        finally:
            # Python's tracker of shared memory removes what the others leave, once they have gone.
            trackers = {*filter(_is_tracker, family)}
            _end(family - trackers, patience=0)
            _end(trackers, patience=2)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self._lifeline.close()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)


def _end(processes: set[psutil.Process], patience: float) -> None:
    """Kill those that do not end within so many seconds, and wait until all have gone."""
    deadline = time.monotonic() + patience
    for one in processes:
        with suppress(psutil.Error):
            while one.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() >= deadline:
                    one.kill()
                time.sleep(0.01)


def _is_tracker(one: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return "multiprocessing.resource_tracker" in " ".join(one.cmdline())
    return False


def _session_of(one: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getsid(one.pid)
    return None
