"""Starts a job's processes with torch's elastic launcher, and listens until all have ended.

The launcher's agent is not used. It allows a stopping process only a fixed time, looks the host's
name up, and listens on every interface. These processes meet in a file, and talk over loopback.
"""

import logging
import os
import signal
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, cast

from torch.distributed.elastic import multiprocessing as elastic

from asyncdflash.base.errors import RunError
from asyncdflash.base.process import how_it_ended, import_path
from asyncdflash.launch.messages import SOCKET, Ended
from asyncdflash.runtime.cluster import MEETING_PLACE
from asyncdflash.runtime.signals import Signals

_TICK_SECONDS = 0.05
# After one process has failed, the others nearly always notice and end by themselves.
_SECONDS_TO_NOTICE, _SECONDS_TO_STOP = 10.0, 60.0
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_group(
    request: object,
    environments: list[dict[str, str]],
    signals: Signals,
    show: Callable[[int, Any], None],
) -> dict[int, Ended]:
    """Run a process in each environment. Returns how each ended, by rank, in order of ending.

    Each is sent the `request`, and `show` gets the rank and the message of all that they send back.
    Once `signals` has received one, they are asked to stop, and have as long as they need.
    """
    with ExitStack() as stack:
        try:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncdflash-")))
            listener = stack.enter_context(socket.socket(socket.AF_UNIX))
            listener.bind(str(folder / SOCKET))
            listener.listen(len(environments))
            statuses = stack.enter_context(_started(folder, environments))
        except OSError as error:
            raise RunError(
                f"cannot start the processes ({error}); point TMPDIR at a writable folder with a "
                "short path, or set workers.processes = 1"
            ) from error
        ranks: dict[Connection, int] = {}
        asked: set[Connection] = set()
        ended: dict[int, Ended] = {}
        failed_at = float("inf")
        while (since_failure := time.monotonic() - failed_at) < _SECONDS_TO_STOP:
            # First, so that what a process sent before it exited is read before it counts as dead.
            exited = statuses()
            if len(exited) == len(ended) == len(environments):
                break
            if signals.received or since_failure > _SECONDS_TO_NOTICE:
                for connection in ranks.keys() - asked:
                    asked.add(connection)
                    with suppress(OSError):
                        connection.send("stop")
            ready = wait([listener, *ranks], _TICK_SECONDS)
            if listener in ready:
                connection = stack.enter_context(Connection(listener.accept()[0].detach()))
                with suppress(EOFError, OSError):
                    ranks[connection] = connection.recv()
                    connection.send(request)
            heard = {ranks[connection] for connection in ranks if connection in ready}
            for connection in [connection for connection in ranks if connection in ready]:
                try:
                    message = connection.recv()
                except (EOFError, OSError):
                    del ranks[connection]
                    continue
                if isinstance(message, Ended):
                    ended[ranks[connection]] = message
                else:
                    show(ranks[connection], message)
            for rank in exited.keys() - ended.keys() - heard:
                ended[rank] = Ended(error=_death(exited[rank]))
            if any(one.error for one in ended.values()):
                failed_at = min(failed_at, time.monotonic())
        return ended


def _death(status: int) -> RunError:
    """Make the error for a process that ended without a last message."""
    hint = ", as when the host runs out of memory" if status == -signal.SIGKILL else ""
    if status >= 0:
        hint = "; its reason may be above"
    return RunError(f"it {how_it_ended(status)}{hint}. Run the same command to go on")


@contextmanager
def _started(
    folder: Path, environments: list[dict[str, str]]
) -> Iterator[Callable[[], dict[int, int]]]:
    """Start the processes, and yield a function that gives the statuses of those that exited.

    Any that still run at the end are killed.
    """
    size = len(environments)
    shared = import_path() | {"WORLD_SIZE": str(size)}
    shared |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
    meeting = f"file://{folder / 'store'}?world_size={size}"
    # The launcher would log each failure, which the caller reports in its own words.
    logging.getLogger(elastic.api.__name__).disabled = True
    # On the main thread the launcher would replace our signal handlers, so it runs on another.
    # It gives each process a session of its own.
    with ThreadPoolExecutor(1) as thread:
        started = thread.submit(
            elastic.start_processes,
            name="asyncdflash",
            entrypoint=sys.executable,
            args={r: ("-P", "-m", "asyncdflash.launch.child", folder, r) for r in range(size)},
            envs={
                rank: own | shared | {"RANK": str(rank), MEETING_PLACE: f"{meeting}&rank={rank}"}
                for rank, own in enumerate(environments)
            },
            logs_specs=elastic.DefaultLogsSpecs(os.devnull),
        )
    context = cast(elastic.SubprocessContext, started.result())

    def statuses() -> dict[int, int]:
        # Not the launcher's own wait, which signals all the processes when the first one exits.
        found = {rank: one.proc.poll() for rank, one in context.subprocess_handlers.items()}
        return {rank: status for rank, status in found.items() if status is not None}

    try:
        yield statuses
    finally:
        context.close(signal.SIGKILL)
