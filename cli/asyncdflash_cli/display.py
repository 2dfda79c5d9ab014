"""All that goes to standard error: the live view on a terminal, plain lines in a pipe."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from typing import Any, TextIO, cast

from asyncdflash.base.errors import printable
from asyncdflash.base.process import LineStream, logging_to, quieten_libraries

log = logging.getLogger("asyncdflash.libraries")

_COLOUR_OR_MOVE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")


class _Lines(logging.Formatter):
    """Formats a record as its plain message, with a label only for a warning or an error."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's line, safe to show on a terminal."""
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return label + printable(record.getMessage())


def _show_plain(show: Callable[[str], None], line: str) -> None:
    """Show a library's line without its colours, unless it is blank or a progress bar."""
    if "\r" not in line and (plain := _COLOUR_OR_MOVE.sub("", line)).strip():
        show(plain)


@contextmanager
def _brief_warnings() -> Iterator[None]:
    """Log each Python warning once and in one line, unless -W asks for more.

    Deprecations are left out, since only a programmer can act on them.
    """
    seen: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
        line = str(message).strip().partition("\n")[0]
        if line not in seen and not issubclass(category, DeprecationWarning | FutureWarning):
            seen.add(line)
            log.warning("%s", line)

    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.showwarning = cast(Any, show)
        yield


@contextmanager
def showing_logs() -> Iterator[None]:
    """Show the log and the libraries' messages on standard error while a command runs."""
    quieten_libraries()
    handler: logging.Handler
    with ExitStack() as stack:
        # Under torchrun, one process speaks for its machine.
        quiet = os.environ.get("LOCAL_RANK", "0") != "0"
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown") and not quiet:
            from asyncdflash_cli.view import View

            handler = view = View(sys.stderr)
            above_the_view = LineStream(sys.stderr, partial(_show_plain, view.print))
            stack.enter_context(redirect_stderr(cast(TextIO, above_the_view)))
        else:
            handler = logging.StreamHandler(sys.stderr)
            handler.setLevel(logging.WARNING if quiet else logging.INFO)
        handler.setFormatter(_Lines())
        stack.callback(handler.close)
        stack.enter_context(logging_to(handler, logging.DEBUG))
        stack.enter_context(_brief_warnings())
        yield
