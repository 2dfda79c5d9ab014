"""The local cache, as a run uses it: open a key, and publish what a miss built.

To open a key gives a scratch folder, in which the process unpacks the bundle and compiles.
"""

import logging
import os
import re
import secrets
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from asyncdflash_cache.bundle import KEY, Bundle, Fields, key_of
from asyncdflash_cache.errors import NoIndex, Refused, RunError, StoreError, excerpt
from asyncdflash_cache.files import is_held, locked, take_turn
from asyncdflash_cache.store import Catalog, FolderStore, Remote

log = logging.getLogger(__name__)

_MOST_DIFFERENCES = 8
_PREFIX = "asyncdflash-scratch-"
_NAME = rf"{_PREFIX}[0-9a-f]{{16}}(-(?P<host>\d+)-{KEY})?"
# A compile that runs out of space fails deep inside the compiler, so ask for room beforehand.
_ROOM_BYTES = 2**28
_FORGOTTEN_SECONDS = 30 * 86400


@dataclass
class Entry:
    """One process's use of one key, which `Cache.open` makes."""

    key: str
    folder: Path  # private: the verified bundle unpacked, or empty
    found: bool
    why_not: str  # the reason for a miss
    _fields: Fields
    _store: FolderStore
    _build_lock: ExitStack

    def publish(self, files: Iterable[Path]) -> None:
        """Make these files of `folder` the key's bundle, and let waiting processes go on."""
        with self._build_lock, _keeping(self.key):
            self._store.put(Bundle.build(self._fields, self.folder, files))


class Cache:
    """The local cache's folder, which any number of processes may use at once."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.expanduser(root)).absolute()
        self.store = FolderStore(self.root / "bundles")
        self.scratch = Scratch(self.root)
        self.locks = self.root / "locks"
        self.tokens = self.root / "tokens"  # the trainer's tokenised data; only pruned here
        self.weights = self.root / "weights"  # the trainer's checksums of targets' files

    def keys(self) -> list[str]:
        """List the keys of the bundles that are here."""
        return self.store.list_keys() if os.path.isdir(self.store.folder) else []

    def path(self, key: str) -> Path:
        """Return where the key's bundle is, or would be."""
        return self.store.folder / f"{key}.bundle"

    @contextmanager
    def open(self, fields: Fields, remote: Remote | None = None) -> Iterator[Entry]:
        """Yield the key's entry, with its bundle unpacked if this cache or the remote has one.

        After a miss, others who open the key wait until this process publishes it or leaves.
        """
        key = key_of(fields)
        self.scratch.sweep()
        with ExitStack() as held:
            build_lock = held.enter_context(ExitStack())
            bundle, why_not = self._whole(key), ""
            if not bundle:
                take_turn(self.locks / f"{key}.build", build_lock, f"building bundle {key}")
                bundle, why_not = self._find(fields, remote, for_use=True)
            if bundle:
                build_lock.close()
            folder = self.scratch.make(key, bundle, held)
            entry = Entry(key, folder, bool(bundle), why_not, fields, self.store, build_lock)
            del bundle  # Otherwise this frame would keep its memory for the whole run.
            self._touch(key)
            held.callback(self._touch, key)
            yield entry

    def explain(self, fields: Fields, remote: Remote | None = None) -> str | None:
        """Say why opening these fields would miss, or return None for a hit. Writes nothing."""
        return self._find(fields, remote, for_use=False)[1] or None

    def export(self, key: str) -> bytes | None:
        """Return the key's bundle, if it is here and whole, for a trusted peer to `adopt`."""
        bundle = self._whole(key)
        return bundle.encode() if bundle else None

    def adopt(self, key: str, content: bytes) -> None:
        """Keep a bundle that a trusted peer sent, as if it had been built here."""
        if not self._whole(key):  # On a shared disk it has arrived already.
            with _keeping(key):
                self.store.put(Bundle.parse(key, content))

    def verified(self, key: str) -> Bundle | None:
        """Return the key's bundle if it is here, after checking every byte and every member."""
        if bundle := self.store.bundle(key):
            bundle.inflate()
        return bundle

    def _whole(self, key: str) -> Bundle | None:
        # A damaged bundle is left to whoever gets the build lock, so that it is reported once.
        with suppress(Refused, StoreError):
            return self.verified(key)
        return None

    def _touch(self, key: str) -> None:
        # The modification time is the last use, which pruning goes by: many mounts keep no atime.
        with suppress(OSError):
            os.utime(self.path(key))

    def _find(
        self, fields: Fields, remote: Remote | None, *, for_use: bool
    ) -> tuple[Bundle | None, str]:
        """Return the bundle, from here or the remote, or else why there is none.

        Unless it is `for_use`, only the header of the remote's is read, and nothing is kept.
        """
        key, refusals, trouble = key_of(fields), [], []
        others: Catalog = {}
        try:
            if bundle := self.verified(key):
                return bundle, ""
        except (Refused, StoreError) as error:
            refusals.append(f"cannot use {self.path(key)}: {error}")
            if for_use:
                log.warning("%s. It will be replaced", refusals[-1])
        if remote:
            try:
                bundle, others = remote.in_time(_ask, remote, key, for_use)
                if bundle and for_use:
                    log.info("fetched bundle %s from %s", key, remote.name)
                    with _keeping(key):
                        self.store.put(bundle)
                if bundle:
                    return bundle, ""
            except Refused as reason:
                refusals.append(f"refused bundle {key} from {remote.name}: {reason}")
                log.warning("%s", refusals[-1])
            except StoreError as error:
                trouble.append(str(error))
                log.warning("%s. Going on without the remote", error)
        with suppress(StoreError):
            others = self.store.catalog() | others
        return None, "; ".join((refusals or [_nearest(fields, others)]) + trouble)


def _ask(remote: Remote, key: str, whole: bool) -> tuple[Bundle | None, Catalog]:
    """Return the remote's bundle for the key or, if it has none, the fields of those it has."""
    if bundle := remote.fetch(key, whole=whole):
        return bundle, {}
    with suppress(NoIndex):
        return None, remote.store.catalog()
    return None, {}


@contextmanager
def _keeping(key: str) -> Iterator[None]:
    """Turn a failure to store a bundle into a warning, since this run can do without."""
    try:
        yield
    except (OSError, Refused, StoreError) as error:
        log.warning("bundle %s was not kept for the next run: %s", key, error)


def _nearest(here: Fields, others: Catalog) -> str:
    """Say how the fields differ from those of the nearest bundle."""
    candidates = [_differences(here, there) for there in others.values() if there and there != here]
    if not candidates:
        return "no bundle has been stored yet"
    nearest = min(candidates, key=len)
    more = len(nearest) - _MOST_DIFFERENCES
    return "; ".join(nearest[:_MOST_DIFFERENCES]) + (f"; and {more} more" if more > 0 else "")


def _differences(here: Fields, there: Fields) -> list[str]:
    return [
        f"{excerpt(name)} {excerpt(here.get(name, 'unset'))} here, "
        f"{excerpt(there.get(name, 'unset'))} in the bundle"
        for name in {**here, **there}
        if here.get(name) != there.get(name)
    ]


class Scratch:
    """A cache's scratch folders, which are under its root or in the temporary folder.

    Each is private to its process, and stands beside a lock that tells a live one from a leftover.
    """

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
