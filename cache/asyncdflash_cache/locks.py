"""File locks that die with their holder and leave no file behind.

These use flock(2) directly, because the lock that marks a bundle as in use has many holders at
once.
"""

import fcntl
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from asyncdflash_cache.ownership import is_lock


@contextmanager
def locked(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold the lock. Without `wait`, a lock that is taken raises `BlockingIOError`."""
    mode = (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB)
    while True:
        descriptor = _open(path)
        try:
            fcntl.flock(descriptor, mode)
            # The last holder may have removed the file while this process waited on it.
            if not _is_at(descriptor, path):
                continue
            try:
                yield
            finally:
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if _is_at(descriptor, path) and is_lock(path):
                        path.unlink()
                # Closing is not enough: a forked child would keep the lock.
                with suppress(OSError):
                    fcntl.flock(descriptor, fcntl.LOCK_UN)
            return
        finally:
            os.close(descriptor)


@contextmanager
def locked_if_possible(path: Path, *, shared: bool = False, wait: bool = True) -> Iterator[None]:
    """Hold the lock as `locked` does, or go on without it where none can be made.

    That is so on a read-only or full disk, and on some network filesystems. Renames keep a store
    whole without locks, and a full disk is when pruning is needed most.
    """
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(path, shared=shared, wait=wait))
        except OSError as error:
            if isinstance(error, BlockingIOError) and not wait:
                raise
        yield


def is_held(path: Path) -> bool:
    """Whether a live process holds the lock. Writes nothing."""
    try:
        # NFS locks exclusively only what is open for writing.
        with path.open("r+b" if os.access(path, os.W_OK) else "rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False


def sweep(locks: Iterable[Path], suffix: str | None = None, dry_run: bool = False) -> list[Path]:
    """Remove the locks that no live process holds, each with the path of this suffix beside it.

    Returns what went, or what would go.
    """
    gone = []
    for lock in sorted(set(locks)):
        guarded = [] if suffix is None else [lock.with_suffix(suffix)]
        present = [path for path in (*guarded, lock) if os.path.lexists(path)]
        if dry_run:
            gone += [] if is_held(lock) else present
            continue
        # Releasing a lock removes its file, which a killed holder never did.
        with suppress(OSError), locked(lock, wait=False):
            for path in guarded:
                if path.is_dir():
                    shutil.rmtree(path, ignore_errors=True)
                else:
                    path.unlink(missing_ok=True)
            gone += present
    return gone


def _open(path: Path) -> int:
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        return os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
    except PermissionError:
        # Another user's lock file in a shared cache: reading is enough to lock it.
        return os.open(path, os.O_RDONLY | os.O_NOFOLLOW)


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except FileNotFoundError:
        return False
