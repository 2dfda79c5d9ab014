"""One launched process. It takes its job from its parent, and sends back all that it would show."""

import logging
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from multiprocessing.connection import Client, Connection
from pathlib import Path
from typing import Any, NoReturn, TextIO, cast

from asyncdflash.base import process
from asyncdflash.base.errors import as_public
from asyncdflash.base.logs import LineStream, logging_to
from asyncdflash.config import Config
from asyncdflash.launch.messages import SOCKET, Ended, Logged, Printed, Warned

# The attributes of a log record that the live view reads.
_FOR_THE_VIEW = ("phase", "entries", "step")


class _Parent(logging.Handler):
    """The connection to the parent, which carries the log, the warnings and standard error."""

    def __init__(self, connection: Connection, rank: int) -> None:
        super().__init__()
        self._connection, self._rank = connection, rank

    def send(self, message: object) -> None:
        """Send one whole message, from any thread. It is dropped if the parent has gone."""
        assert self.lock
        # A signal's handler may raise, and half a message would garble the rest.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, process.stop_signals())
        try:
            with self.lock, suppress(OSError):
                self._connection.send(message)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def emit(self, record: logging.LogRecord) -> None:
        """Send a log record, unless the first process says the same for the whole run."""
        extra = {name: getattr(record, name) for name in _FOR_THE_VIEW if hasattr(record, name)}
        # The first process speaks for the run. The others add their warnings and their devices.
        watched = any(entry.get("event") == "monitor" for entry in extra.get("entries", ()))
        if self._rank == 0 or record.levelno >= logging.WARNING or watched:
            phase_id = id(extra["phase"]) if "phase" in extra else None
            self.send(Logged(record.name, record.levelno, record.getMessage(), extra, phase_id))

    def warn(self, text: object, category: type[Warning], file: str, line: int, *_: Any) -> None:
        """Send a Python warning. This takes the place of `warnings.showwarning`."""
        built_in = next(base for base in category.__mro__ if base.__module__ == "builtins")
        self.send(Warned(str(text), built_in, file, line))


def _obey(connection: Connection, folder: Path) -> None:
    """Stop when the parent sends any message, and die when the parent has gone."""
    with suppress(EOFError, OSError):
        while connection.recv():
            process.stop_self()
    _vanish(folder)


def _vanish(folder: Path) -> NoReturn:
    """Remove the launch's folder, which a dead parent cannot, and kill this process."""
    shutil.rmtree(folder, ignore_errors=True)
    process.kill_own_group()  # The launcher gave this process a group of its own.
    os._exit(1)


def _work(job: str, config: Config, out: Path) -> Ended:
    from asyncdflash.runtime.cluster import Echo
    from asyncdflash.train import prepare, train

    try:
        return Ended((train if job == "train" else prepare)(config, out))
    except Echo as error:
        return Ended(error=as_public(error), echo=True)


def main(folder: Path, rank: int) -> None:
    """Do the job that the parent sends: `prepare` a run, or `train` in it."""
    # A SIGINT sent to every process would otherwise count twice, with the parent's request.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    process.set_up_child()
    try:
        connection = Client(str(folder / SOCKET))
        connection.send(rank)
        request = connection.recv()
    except (EOFError, OSError):
        _vanish(folder)
    parent = _Parent(connection, rank)
    warnings.showwarning = cast(Any, parent.warn)
    sys.stderr = cast(TextIO, LineStream(sys.stderr, lambda line: parent.send(Printed(line))))
    try:
        try:
            threading.Thread(target=_obey, args=(connection, folder), daemon=True).start()
            with logging_to(parent, logging.DEBUG):
                ended = _work(*request)
        finally:
            for number in process.stop_signals():
                signal.signal(number, signal.SIG_IGN)  # There is nothing left to stop.
    except (Exception, SystemExit) as error:
        ended = Ended(error=as_public(error), traceback="".join(traceback.format_exception(error)))
    parent.send(ended)
    process.end(ended.error.status if ended.error else 0)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
