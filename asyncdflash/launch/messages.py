"""What a launched process tells the one that started it. It needs no torch.

Both run the same code as the same user, and talk in a private folder, so they exchange pickles.
"""

from dataclasses import dataclass
from typing import Any

from asyncdflash.base.errors import Error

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
