"""The caller's side of a call: its process, its log, and waiting for it or stopping it.

The two sides are the same code, run by the same user, so they exchange pickles over their pipes.
"""

import inspect
import logging
import pickle
import subprocess
import threading
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from typing import Any, Generic, ParamSpec, TypeVar, get_args

import anyio
import anyio.to_thread

from asyncdflash.base.errors import RunError
from asyncdflash.base.process import start_module

P = ParamSpec("P")
T = TypeVar("T")


class Call(Generic[T]):
    def __init__(self, name: str, *arguments: object) -> None:
        self._outcome: Future[T] = Future()
        self._process = start_module("asyncdflash.api.jobs", stdout=subprocess.PIPE)
        request = pickle.dumps((name, arguments))
        threading.Thread(target=self._talk, args=(request,), name=name, daemon=True).start()

    def wait(self) -> None:
        wait([self._outcome])

    def result(self) -> T:
        return self._outcome.result()

    @contextmanager
    def stopping(self) -> Iterator[None]:
        """Ask it to save and stop. Wait inside this; if that is interrupted too, it is killed."""
        self._process.terminate()
        try:
            yield
        finally:
            self._process.kill()

    def _talk(self, request: bytes) -> None:
        try:
            with self._process:
                reply = self._exchange(request)
        except Exception as error:  # such as one from the caller's log handler
            reply = error
        if reply is None:
            status = self._process.returncode
            reply = RunError(
                f"the call's process ended with status {status}; see its standard error"
            )
        if isinstance(reply, Exception):
            self._outcome.set_exception(reply)
        else:
            self._outcome.set_result(reply)

    def _exchange(self, request: bytes) -> Any:
        """The result or the error, or None if the process ended with neither."""
        process = self._process
        assert process.stdin and process.stdout
        with suppress(BrokenPipeError, EOFError, pickle.UnpicklingError):
            process.stdin.write(request)
            process.stdin.flush()
            while isinstance(message := pickle.load(process.stdout), tuple):
                name, level, text = message
                logging.getLogger(name).log(level, "%s", text)
            process.wait()  # closing its input first would read as a request to stop
            return message
        return None


def blocking(start: Callable[P, Call[T]]) -> Callable[P, T]:
    def function(*arguments: P.args, **options: P.kwargs) -> T:
        call = start(*arguments, **options)
        try:
            call.wait()
        except BaseException:
            with call.stopping():
                call.wait()
            raise
        return call.result()

    _describe(function, start, "")
    return function


def awaitable(start: Callable[P, Call[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    async def function(*arguments: P.args, **options: P.kwargs) -> T:
        call = start(*arguments, **options)
        try:
            await anyio.to_thread.run_sync(call.wait, abandon_on_cancel=True)
        except BaseException:
            with call.stopping(), anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(call.wait, abandon_on_cancel=True)
            raise
        return call.result()

    _describe(function, start, "_async")
    return function


def _describe(function: Any, start: Callable[..., Any], suffix: str) -> None:
    """Make `help` show the public name, the arguments and the result."""
    signature = inspect.signature(start)
    (result,) = get_args(signature.return_annotation)
    function.__signature__ = signature.replace(return_annotation=result)
    function.__name__ = function.__qualname__ = start.__name__.lstrip("_") + suffix
    function.__module__, function.__doc__ = start.__module__, start.__doc__
