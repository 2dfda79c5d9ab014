"""The errors that users see, each with the exit status that the command gives it."""

import signal
import traceback

from asyncdflash_cache.errors import Error as Error
from asyncdflash_cache.errors import InputError as InputError
from asyncdflash_cache.errors import RunError as RunError
from asyncdflash_cache.errors import printable as printable


class Interrupted(Error):
    """The run stopped because a signal asked it to. Its status is 128 plus the signal's number."""

    def __init__(self, number: int, message: str) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}: {message}")
        self.status, self._parts = 128 + number, (number, message)

    def __reduce__(self) -> tuple[type["Interrupted"], tuple[int, str]]:
        return Interrupted, self._parts


def first_line(error: BaseException) -> str:
    """Return an error's class and first line, which is short enough to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def as_public(error: BaseException, how_to_go_on: str = "run the same command to go on") -> Error:
    """Turn any error into one of this module's, which another process can always unpickle."""
    if isinstance(error, Interrupted):
        return error
    if isinstance(error, SystemExit):  # A stop signal raises this outside training.
        hung_up = error.code == 128 + signal.SIGHUP
        return Interrupted(signal.SIGHUP if hung_up else signal.SIGTERM, how_to_go_on)
    if isinstance(error, Error):
        return (InputError if error.status == InputError.status else RunError)(str(error))
    unexpected = RunError(first_line(error))
    unexpected.add_note("".join(traceback.format_exception(error)))
    return unexpected
