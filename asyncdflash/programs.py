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
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
            for one in family:
                with suppress(psutil.Error):
                    one.kill()
                    while one.status() != psutil.STATUS_ZOMBIE:
                        time.sleep(0.01)
            self.process.wait()
            self._lifeline.close()
            if self._scratch:
                shutil.rmtree(self._scratch, ignore_errors=True)


def _session_of(one: psutil.Process) -> int | None:
    with suppress(OSError):
        return os.getsid(one.pid)
    return None
