"""The one way to run our code in another process: a `Child`, or a `Call` if it has a result.

A child is a fresh interpreter. It is no fork of a process that may hold threads and CUDA, and it
never imports the user's script. Both sides are the same code, run by the same user, so they
exchange pickles over a socket. The socket closes however a side dies, which the other then sees.
"""

import logging
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from logging.handlers import QueueHandler
from multiprocessing.connection import Connection, Pipe
from typing import Any, Generic, TypeVar

from asyncdflash import process
from asyncdflash.errors import Error, RunError, as_public

T = TypeVar("T")


class Child:
    """A process that runs `function(parent, *arguments)`, where `parent` is its connection to us.

    `variables` are added to its environment, and the `options` are those of `subprocess.Popen`.
    """

    def __init__(
        self,
        function: Callable[..., object],
        *arguments: object,
        variables: dict[str, str] | None = None,
        **options: Any,
    ) -> None:
        self._connection, theirs = Pipe()
        self._sending = threading.Lock()
        import_path = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        # Ctrl-C is for the parent, which then stops its child. A SIGINT that is sent to every
        # process would count twice, so all the child's threads inherit a mask that blocks it.
        with theirs, _blocked([signal.SIGINT]):
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as child; child._main()"],
                stdin=theirs.fileno(),
                env=os.environ | import_path | (variables or {}),
                start_new_session=True,
                **options,
            )
        self.send((function, arguments))

    def send(self, value: object) -> None:
        """Send the child a value. If it has died, `receive` says so."""
        with self._sending, suppress(OSError):
            self._connection.send_bytes(pickle.dumps(value))

    def receive(self) -> Any:
        """Wait for the child's next value. Raises `RunError` if it has ended."""
        try:
            return self._connection.recv()
        except (EOFError, OSError):
            ending = process.how_it_ended(self.process.wait())
            raise RunError(f"a child process {ending}; see its standard error") from None

    def kill(self) -> None:
        """Kill the process if it is still running, with any compilers that it has started."""
        if self.process.poll() is None:
            with suppress(OSError):  # It has just ended by itself.
                os.killpg(self.process.pid, signal.SIGKILL)

    def leave(self) -> None:
        """Close the socket, which the child takes for our death, and wait until it has ended."""
        with self._sending:
            self._connection.close()
        self.process.wait()

    def close(self) -> None:
        """Kill the process, and wait until it has gone."""
        self.kill()
        self.leave()


@contextmanager
def _blocked(numbers: list[signal.Signals]) -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _main() -> None:
    parent = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # Our own children must not hold the socket open.
    os.dup2(2, 1)  # A library's print must not mix with the parent's result.
    process.quieten_libraries()
    with suppress(EOFError, ConnectionError):  # The parent has gone.
        function, arguments = parent.recv()
        function(parent, *arguments)


def _log_here(record: logging.LogRecord) -> None:
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


class Call(Child, Generic[T]):
    """A call of `function(*arguments)` in a child, which starts at once.

    `on_log` gets each record of this `level` or above that is logged there, on a thread of the
    call's own. `when_orphaned` runs there if this process dies.
    """

    def __init__(
        self,
        function: Callable[..., T],
        *arguments: object,
        on_log: Callable[[logging.LogRecord], None] = _log_here,
        level: int = logging.INFO,
        when_orphaned: Callable[[], None] = process.stop_self,
        **options: Any,
    ) -> None:
        # Pickled apart, so that the child watches for our death before any slow import.
        call = pickle.dumps((function, arguments))
        super().__init__(_make_call, call, level, when_orphaned, **options)
        self.raised = ""  # the class of the error that the function raised, if it did
        self.traceback = ""
        self._on_log, self._stopped = on_log, False
        self._outcome: Future[T] = Future()
        threading.Thread(target=self._listen, name=function.__name__, daemon=True).start()

    def wait(self, seconds: float | None = None) -> bool:
        """Wait for the process to end. Returns whether it did so in time."""
        return bool(wait([self._outcome], seconds).done)

    def result(self) -> T:
        """Wait for the function's result, and return it or raise its error."""
        return self._outcome.result()

    def error(self) -> BaseException | None:
        """The call's error, if it has ended with one."""
        return self._outcome.exception() if self._outcome.done() else None

    def stop(self) -> None:
        """Ask the function, once, to save and stop as it does on SIGTERM."""
        if not self._stopped:
            self._stopped = True
            self.send("stop")

    def _listen(self) -> None:
        try:
            while isinstance(message := self.receive(), logging.LogRecord):
                self._on_log(message)
            outcome, self.raised, self.traceback = message
            self.process.wait()
        except Exception as error:  # The child has died, or the caller's log handler has failed.
            outcome = error
        self.leave()
        if isinstance(outcome, Exception):
            self._outcome.set_exception(outcome)
        else:
            self._outcome.set_result(outcome)


class _Caller(QueueHandler):
    """The child's end of a call, to which any thread may send."""

    def __init__(self, parent: Connection) -> None:
        logging.Handler.__init__(self)
        self._parent = parent

    def enqueue(self, record: object) -> None:
        """Send one whole message. It is dropped if the caller has gone, and the run still saves."""
        assert self.lock
        # A signal's handler may raise, and half a message would garble the rest.
        with _blocked(process.stop_signals()), self.lock, suppress(OSError):
            # Plain pickle, since `send` would leave a tensor's memory in this process.
            self._parent.send_bytes(pickle.dumps(record))


def _obey(parent: Connection, when_orphaned: Callable[[], None]) -> None:
    with suppress(EOFError, OSError):
        while parent.recv():
            process.stop_self()
    when_orphaned()


def _make_call(
    parent: Connection, call: bytes, level: int, when_orphaned: Callable[[], None]
) -> None:
    caller, raised, trace = _Caller(parent), "", ""
    process.set_up()
    try:
        try:
            threading.Thread(target=_obey, args=(parent, when_orphaned), daemon=True).start()
            function, arguments = pickle.loads(call)
            with process.logging_to(caller, level):
                outcome = function(*arguments)
        finally:
            for number in process.stop_signals():
                signal.signal(number, signal.SIG_IGN)  # There is nothing left to stop.
    except (Exception, SystemExit) as error:
        outcome = as_public(error, "start it again to go on")
        raised, trace = type(error).__name__, "".join(traceback.format_exception(error))
    caller.enqueue((outcome, raised, trace))
    process.end(outcome.status if isinstance(outcome, Error) else 0)
