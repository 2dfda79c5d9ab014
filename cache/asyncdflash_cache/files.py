"""Writes that leave the old content or the new, never a part, and locks on files."""

import fcntl
import logging
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

log = logging.getLogger(__name__)

PARTIAL = ".asyncdflash-partial"  # ends the name of a file that is being written
SHARED, PRIVATE = 0o666, 0o600  # modes of files: for whoever the umask allows, and for the owner


def sync(path: Path) -> None:
    """Force a file, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def create(path: Path, mode: int = SHARED) -> BinaryIO:
    """Open a new file in place of any at `path`. It has no wider a mode at any moment."""
    path.unlink(missing_ok=True)
    return open(path, "x+b", opener=lambda name, flags: os.open(name, flags, mode))


@contextmanager
def replacing(path: Path, *, alone: bool = True) -> Iterator[Path]:
    """Give a path to write to, whose file replaces `path` at once if the block ends well.

    A writer that is `alone` reuses the name that a killed one left. Any other takes its own.
    """
    writer = "" if alone else f".{secrets.token_hex(8)}"
    partial = path.with_name(f".{path.name}{writer}{PARTIAL}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)


def write_atomically(
    path: Path, content: bytes | Iterable[bytes], mode: int = SHARED, *, alone: bool = True
) -> None:
    """Replace `path` at once. The caller has made sure that what is there is ours."""
    with replacing(path, alone=alone) as partial, create(partial, mode) as file:
        file.writelines([content] if isinstance(content, bytes) else content)


def locked(path: Path, *, wait: bool = False) -> AbstractContextManager[object]:
    """Make a lock that dies with its holder, and that any thread may release.

    Entering it raises `TimeoutError` if it is taken, or another `OSError` if the disk has no locks.
    """
    # The fallback is a marker file, which a killed holder would leave for others to wait on.
    return FileLock(path, blocking=wait, thread_local=False, fallback_to_soft=False)


def take_turn(path: Path, held: ExitStack, work: str) -> bool:
    """Hold the lock until `held` closes, after waiting for any process that is doing this `work`.

    Returns False on a disk with no locks, or no room for one, where the work may be done twice.
    """
    try:
        try:
            held.enter_context(locked(path))
        except TimeoutError:
            log.info("waiting for another process that is %s", work)
            held.enter_context(locked(path, wait=True))
    except OSError:
        return False
    return True


def is_held(path: Path) -> bool:
    """Whether a live process holds the lock. Unlike `locked`, this needs no right to write."""
    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
