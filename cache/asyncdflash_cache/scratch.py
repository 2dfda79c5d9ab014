"""Private working folders, each beside a lock that tells a live one from a leftover."""

import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from asyncdflash_cache.archive import Archive
from asyncdflash_cache.errors import CacheError
from asyncdflash_cache.locks import locked, sweep
from asyncdflash_cache.ownership import is_scratch

_PREFIX = "asyncdflash-scratch-"
# A compile that runs out of space fails deep inside the compiler, so ask for room beforehand.
_ROOM_BYTES = 2**28


def _places(root: Path) -> list[Path]:
    places = [root / "scratch"]
    with suppress(FileNotFoundError):  # no temporary folder is writable
        places.append(Path(tempfile.gettempdir()))
    return places


def _drawbacks(place: Path) -> tuple[bool, bool]:
    """Whether native code cannot be loaded from there, and whether it is short of space."""
    try:
        place.mkdir(parents=True, exist_ok=True)
        disk = os.statvfs(place)
    except OSError:
        return True, True
    no_exec = bool(disk.f_flag & getattr(os, "ST_NOEXEC", 0))
    return no_exec, disk.f_bavail * disk.f_frsize < _ROOM_BYTES


@contextmanager
def scratch_folder(root: Path, archive: Archive | None) -> Iterator[Path]:
    """Yield a private folder with the archive's files, and remove it afterwards.

    It is under `root`, unless the temporary folder is the better place to compile and load code.
    """
    problems = []
    for place in sorted(_places(root), key=_drawbacks):
        folder = place / (_PREFIX + secrets.token_hex(8))
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(folder.with_suffix(".lock")))
                folder.mkdir(mode=0o700)
                stack.callback(shutil.rmtree, folder, ignore_errors=True)
                if archive:
                    archive.unpack(folder)
            except OSError as error:
                problems.append(f"{place}: {error.strerror}")
                continue
            yield folder
            return
    raise CacheError(
        f"there is nowhere to put compiled code ({'; '.join(problems)}): "
        "point cache.dir or TMPDIR at a writable folder with free space"
    )


def sweep_scratch(root: Path, dry_run: bool = False) -> list[Path]:
    """Remove this user's folders whose processes have died. Returns what went, or would go."""
    locks = []
    for place in _places(root):
        with suppress(OSError):
            for path in filter(is_scratch, place.glob(_PREFIX + "*")):
                with suppress(OSError):
                    if path.lstat().st_uid == os.getuid():
                        locks.append(path.with_suffix(".lock"))
    return sweep(locks, "", dry_run)
