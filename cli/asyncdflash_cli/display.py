"""All that goes to standard error: the live view on a terminal, plain lines in a pipe."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from typing import Any, TextIO, cast

from asyncdflash.base.errors import printable
from asyncdflash.base.process import quieten_libraries

log = logging.getLogger("asyncdflash.libraries")

_COLOUR_OR_MOVE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return label + printable(record.getMessage())


class _AboveTheView:
    """Standard error as libraries see it: their lines go above the view, and their bars nowhere.

    The descriptor stays the terminal's, so that a dump of the stacks needs no live thread.
    """

    def __init__(self, terminal: TextIO, show: Callable[[str], None]) -> None:
        self._terminal, self._show, self._unfinished = terminal, show, ""

    def write(self, text: str) -> int:
        *lines, rest = (self._unfinished + text).replace("\r\n", "\n").split("\n")
        self._unfinished = rest[max(0, rest.rfind("\r")) :]
        for line in lines:
            if "\r" not in line and (plain := _COLOUR_OR_MOVE.sub("", line)).strip():
                self._show(plain)
        return len(text)

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._terminal, name)


@contextmanager
def _brief_warnings() -> Iterator[None]:
    """One line each, once, and none that only a programmer can act on; unless -W asks for more."""
    seen: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
        line = str(message).strip().partition("\n")[0]
        if line not in seen and not issubclass(category, DeprecationWarning | FutureWarning):
            seen.add(line)
            log.warning("%s", line)

    before = warnings.showwarning
    if not sys.warnoptions:
        warnings.showwarning = cast(Any, show)
    try:
        yield
    finally:
        warnings.showwarning = before


@contextmanager
def showing_logs() -> Iterator[None]:
    quieten_libraries()
    handler: logging.Handler
    with ExitStack() as stack:
        # Under torchrun, one process speaks for its machine.
        quiet = os.environ.get("LOCAL_RANK", "0") != "0"
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown") and not quiet:
            from asyncdflash_cli.view import View

            handler = view = View(sys.stderr)
            stack.enter_context(
                redirect_stderr(cast(TextIO, _AboveTheView(sys.stderr, view.print)))
            )
        else:
            handler = logging.StreamHandler(sys.stderr)
            handler.setLevel(logging.WARNING if quiet else logging.INFO)
        handler.setFormatter(_Lines())
        stack.callback(handler.close)
        for logger in map(logging.getLogger, ("asyncdflash", "asyncdflash_cache")):
            logger.setLevel(logging.DEBUG)
            logger.addHandler(handler)
            stack.callback(logger.removeHandler, handler)
        stack.enter_context(_brief_warnings())
        yield
