"""Scratch folders, in which a process unpacks a bundle and compiles.

Each is private to its process, and stands beside a lock that tells a live one from a leftover.
"""

import os
import re
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from contextlib import ExitStack, suppress
from pathlib import Path

from asyncdflash_cache.bundle import KEY, Bundle
from asyncdflash_cache.errors import RunError
from asyncdflash_cache.files import is_held, locked

_PREFIX = "asyncdflash-scratch-"
_NAME = rf"{_PREFIX}[0-9a-f]{{16}}(-(?P<host>\d+)-{KEY})?"
# A compile that runs out of space fails deep inside the compiler, so ask for room beforehand.
_ROOM_BYTES = 2**28
_FORGOTTEN_SECONDS = 30 * 86400


class Scratch:
    """A cache's scratch folders, which are under its root or in the temporary folder."""

    def __init__(self, root: Path) -> None:
        self._root = root

    def make(self, key: str, bundle: Bundle | None, held: ExitStack) -> Path:
        """Make a folder with the bundle's files, which lasts until `held` closes."""
        problems = []
        for place in sorted(self._places(), key=_drawbacks):
            folder = place / f"{_PREFIX}{secrets.token_hex(8)}-{_host()}-{key}"
            try:
                with ExitStack() as stack:
                    stack.callback(_remove, folder)
                    stack.enter_context(locked(folder.with_suffix(".lock"), wait=True))
                    folder.mkdir(mode=0o700)
                    if bundle:
                        bundle.unpack(folder)
                    held.push(stack.pop_all())
                    return folder
            except OSError as error:
                problems.append(f"{place}: {error.strerror}")
        raise RunError(
            f"there is nowhere to put compiled code ({'; '.join(problems)}): "
            "point cache.dir or TMPDIR at a writable folder with free space"
        )

    def in_use(self, key: str) -> bool:
        """Whether a live process has a folder for the key."""
        return any(map(is_held, self._find(f"*-{key}.lock")))

    def sweep(self, dry_run: bool = False) -> list[Path]:
        """Remove this user's folders whose processes have died. Returns what went, or would go."""
        gone = []
        for path in self._find("*"):
            folder = path.with_suffix("")
            with suppress(OSError):
                if _may_be_left(path) and not is_held(folder.with_suffix(".lock")):
                    if not dry_run:
                        with locked(folder.with_suffix(".lock")):
                            _remove(folder)
                    gone.append(folder)
        return sorted(set(gone))

    def _find(self, pattern: str) -> list[Path]:
        found: list[Path] = []
        for place in self._places():
            with suppress(OSError):
                found += place.glob(_PREFIX + pattern)
        return found

    def _places(self) -> list[Path]:
        places = [self._root / "scratch"]
        with suppress(FileNotFoundError):  # No temporary folder is writable.
            places.append(Path(tempfile.gettempdir()))
        return places


def _host() -> str:
    return str(zlib.crc32(os.fsencode(socket.gethostname())))


def _may_be_left(path: Path) -> bool:
    """Whether a free lock shows that this folder or lock is a leftover of ours."""
    name, found = re.fullmatch(_NAME, path.name.removesuffix(".lock")), path.lstat()
    if not name or found.st_uid != os.getuid():
        return False
    # A lock with no folder may be about to be taken, and some disks hide other hosts' locks.
    certain = path.is_dir() and name["host"] in (None, _host())
    return certain or time.time() - found.st_mtime > _FORGOTTEN_SECONDS


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        folder.with_suffix(".lock").unlink()


def _drawbacks(place: Path) -> tuple[bool, bool]:
    """Whether native code cannot be loaded from there, and whether it is short of space."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(place)
    except OSError:
        return True, True
    no_exec = bool(disk.f_flag & getattr(os, "ST_NOEXEC", 0))
    return no_exec, disk.f_bavail * disk.f_frsize < _ROOM_BYTES
