"""The errors that users see, and how text from elsewhere is made safe to quote in one.

The trainer raises these too. They live here because the cache may not import the trainer.
"""

import re


class Error(Exception):
    """A failure whose message is complete: the command prints it, and ends with `status`."""

    status = 1


class InputError(Error):
    """Bad input or config. The message names the file, line or key, and the cure."""

    status = 2


class RunError(Error):
    """A failure while running."""


class StoreError(RunError):
    """A store could not be read or written, or not in time."""


class Refused(RunError):
    """A bundle must not be used. The message is the reason alone: the catcher names the bundle."""


class FutureVersion(Refused):
    """A bundle in a format that only a newer release reads. It may well be intact."""


class NoIndex(StoreError):
    """A store that cannot be listed has no usable index."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, but for line ends and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def excerpt(text: str, limit: int = 200) -> str:
    """Make text that came from a store into one printable line, cut after `limit` characters."""
    return printable(re.sub(r"\s", " ", text[:limit])) + ("..." if len(text) > limit else "")
