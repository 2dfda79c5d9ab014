"""What a launched process tells the one that started it. It needs no torch.

Both run the same code as the same user, and talk in a private folder, so they exchange pickles.
"""

import signal
import traceback
from dataclasses import dataclass
from typing import Any

from asyncdflash.base.errors import Error, InputError, Interrupted, RunError, first_line
from asyncdflash_cache import CacheError

SOCKET = "socket"  # its name in the folder


@dataclass(frozen=True)
class Logged:
    """A log record, with the attributes that the live view reads."""

    logger: str
    level: int
    text: str
    extra: dict[str, Any]
    phase_id: int | None  # the same in all the records of one phase


@dataclass(frozen=True)
class Printed:
    """A line that a library wrote to standard error."""

    text: str


@dataclass(frozen=True)
class Warned:
    """A Python warning, with the nearest built-in class to its own."""

    text: str
    category: type[Warning]
    file: str
    line: int


@dataclass(frozen=True)
class Ended:
    """A process's last message: its result, or its error."""

    result: Any = None
    error: Error | None = None
    echo: bool = False  # whether the error only reports another process's
    traceback: str = ""


def portable(error: BaseException, how_to_go_on: str) -> Error:
    """As one of the public errors, which any process can unpickle."""
    if isinstance(error, Interrupted):
        return error
    if isinstance(error, SystemExit):  # what SIGTERM raises outside training
        return Interrupted(signal.SIGTERM, how_to_go_on)
    if isinstance(error, Error | CacheError):
        return (InputError if error.status == InputError.status else RunError)(str(error))
    unexpected = RunError(first_line(error))
    unexpected.add_note("".join(traceback.format_exception(error)))
    return unexpected
