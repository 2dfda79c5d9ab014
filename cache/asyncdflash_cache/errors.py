"""The cache's errors."""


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


def printable(text: str, limit: int = 200) -> str:
    """Text that came from a store, made safe to show on a terminal."""
    shown = "".join(letter if letter.isprintable() else " " for letter in text[:limit])
    return shown + "..." if len(text) > limit else shown
