"""The cache's errors."""


class CacheError(Exception):
    """A failure whose message is complete. `status` is the command's exit status."""

    status = 1
