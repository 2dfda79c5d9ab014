"""Redirects what a process says: our log to a handler, and standard error to a function."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO


@contextmanager
def logging_to(handler: logging.Handler, level: int) -> Iterator[None]:
    """Send the trainer's and the cache's records of this level and above to the handler."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("asyncdflash", "asyncdflash_cache")):
            logger.setLevel(level)
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        yield


class LineStream:
    """A stand-in for `sys.stderr` that hands each finished line to `take`.

    The descriptor stays the real stream's, so that a dump of the stacks needs no live thread.
    """

    def __init__(self, stream: TextIO, take: Callable[[str], None]) -> None:
        self._stream, self._take, self._unfinished = stream, take, ""

    def write(self, text: str) -> int:
        """Hand on the lines that `text` completes, and keep the rest for the next write."""
        *lines, rest = (self._unfinished + text).replace("\r\n", "\n").split("\n")
        # A progress bar redraws itself after a carriage return. Only its last state is kept.
        self._unfinished = rest[max(0, rest.rfind("\r")) :]
        for line in lines:
            self._take(line)
        return len(text)

    def isatty(self) -> bool:
        """Say that this is no terminal, so that libraries write plain lines."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
