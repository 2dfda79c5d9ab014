"""Turns a function that starts a `Call` into the two public ones that wait for its result.

If the wait is interrupted or cancelled, the call is asked to save and stop, and is waited for once
more. If that wait is interrupted too, the call is killed.
"""

import inspect
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, ParamSpec, TypeVar, get_args

import anyio
import anyio.to_thread

from asyncdflash.base.child import Call

P = ParamSpec("P")
T = TypeVar("T")


def blocking(start: Callable[P, Call[T]]) -> Callable[P, T]:
    """Make the function that starts the call and blocks until it has a result."""

    def function(*arguments: P.args, **options: P.kwargs) -> T:
        call = start(*arguments, **options)
        try:
            call.wait()
        except BaseException:
            with _stopping(call):
                call.wait()
            raise
        return call.result()

    _describe(function, start, "")
    return function


def awaitable(start: Callable[P, Call[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make the coroutine function that starts the call and leaves the event loop free."""

    async def function(*arguments: P.args, **options: P.kwargs) -> T:
        call = start(*arguments, **options)
        try:
            await anyio.to_thread.run_sync(call.wait, abandon_on_cancel=True)
        except BaseException:
            with _stopping(call), anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(call.wait, abandon_on_cancel=True)
            raise
        return call.result()

    _describe(function, start, "_async")
    return function


@contextmanager
def _stopping(call: Call[T]) -> Iterator[None]:
    """Ask the call to save and stop. It is killed if it is still running after the block."""
    call.stop()
    try:
        yield
    finally:
        call.kill()


def _describe(function: Any, start: Callable[..., Any], suffix: str) -> None:
    """Make `help` show the public name, the arguments and the result."""
    signature = inspect.signature(start)
    (result,) = get_args(signature.return_annotation)
    function.__signature__ = signature.replace(return_annotation=result)
    function.__name__ = function.__qualname__ = start.__name__.lstrip("_") + suffix
    function.__module__, function.__doc__ = start.__module__, start.__doc__
