"""The cache's errors, and how text from elsewhere is made safe to quote in a message."""

import re


class CacheError(Exception):
    """A failure whose message is complete. `status` is the command's exit status."""

    status = 1


class UsageError(CacheError):
    """Bad input. The message names the file, key or URL, and the cure."""

    status = 2


class StoreError(CacheError):
    """A store could not be read or written, or not in time."""


class NoIndex(StoreError):
    """A store that cannot be listed has no usable index."""


class Refused(CacheError):
    """A bundle must not be used. The message is the reason alone: the catcher names the bundle."""


class FutureVersion(Refused):
    """A bundle in a format that only a newer release reads. It may well be intact."""


def printable(text: str) -> str:
    """Spell out the characters that a terminal would obey, but for line ends and tabs."""
    return "".join(c if c.isprintable() or c in "\n\t" else ascii(c)[1:-1] for c in text)


def excerpt(text: str, limit: int = 200) -> str:
    """Make text that came from a store into one printable line, cut after `limit` characters."""
    return printable(re.sub(r"\s", " ", text[:limit])) + ("..." if len(text) > limit else "")
