"""The local cache, as a run uses it: open a key, and publish what a miss built."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

from asyncdflash_cache.archive import Archive
from asyncdflash_cache.bundle import Bundle, Header
from asyncdflash_cache.errors import FutureVersion, Refused, StoreError
from asyncdflash_cache.key import Fields, file_name, key_of, keys_in
from asyncdflash_cache.locks import is_held, locked_if_possible
from asyncdflash_cache.remote import Remote
from asyncdflash_cache.scratch import scratch_folder, sweep_scratch
from asyncdflash_cache.search import Search
from asyncdflash_cache.store import FolderStore

log = logging.getLogger(__name__)


class Entry:
    """One process's use of one key, which `Cache.open` makes.

    `found` says whether `folder` holds the key's bundle. If it does not, `why_not` gives the
    reason.
    """

    folder: Path  # private: the verified bundle unpacked, or empty

    def __init__(self, store: FolderStore, fields: Fields, build_lock: ExitStack) -> None:
        self.key = key_of(fields)
        self.found = False
        self.why_not = ""
        self._store = store
        self._fields = dict(fields)
        self._build_lock = build_lock
        self._warned = False

    def publish(self, files: Iterable[Path]) -> None:
        """Make these files of `folder` the key's bundle, and let waiting processes go on."""
        with self._build_lock, self._keeping():
            bundle = Bundle.build(self._fields, self.folder, files)
            # Never store what a reader would refuse, such as a bundle past the size limit.
            Header.parse(self.key, bundle.header.encode())
            self._store.put(bundle)

    @contextmanager
    def _keeping(self) -> Iterator[None]:
        """Turn a failure to store the bundle into one warning, since this run can do without."""
        try:
            yield
        except (OSError, Refused, StoreError) as error:
            if not self._warned:
                log.warning("bundle %s was not kept for the next run: %s", self.key, error)
            self._warned = True


class Cache:
    """The local cache's folder, which any number of processes may use at once."""

    def __init__(self, root: Path) -> None:
        self.root = Path(os.path.expanduser(root)).absolute()
        self.store = FolderStore(self.root / "bundles")
        self.locks = self.root / "locks"
        self.tokens = self.root / "tokens"  # the trainer's tokenised data; only pruned here
        self.weights = self.root / "weights"  # the trainer's checksums of targets' files

    def keys(self) -> list[str]:
        """List the keys of the bundles that are here."""
        return keys_in(self.store.names()) if os.path.isdir(self.store.folder) else []

    def path(self, key: str) -> Path:
        """Return where the key's bundle is, or would be."""
        return self.store.folder / file_name(key)

    def lock_path(self, key: str, purpose: Literal["build", "use"]) -> Path:
        """Return the lock that one process holds to build the key, or that all share to use it."""
        return self.locks / f"{key}.{purpose}"

    def in_use(self, key: str) -> bool:
        """Whether a live process has the key open."""
        return is_held(self.lock_path(key, "use"))

    def sweep(self, dry_run: bool = False) -> list[Path]:
        """Remove what killed processes left behind. Returns what went, or would go."""
        return sweep_scratch(self.root, dry_run) + self.store.sweep(dry_run)

    def explain(self, fields: Fields, remote: Remote | None = None) -> str | None:
        """Say why opening these fields would miss, or return None for a hit. Writes nothing."""
        key = key_of(fields)
        reasons = []
        try:
            if self.store.bundle(key):
                return None
        except (Refused, StoreError) as error:
            reasons.append(self._refusal(key, error))
        search = Search(self.store, fields, remote, reasons)
        return None if search.is_offered() else search.why_not()

    def export(self, key: str) -> bytes | None:
        """Return the key's bundle, if it is here and whole, for a trusted peer to `adopt`."""
        with suppress(Refused, StoreError):
            if bundle := self.store.bundle(key):
                return bundle.encode()
        return None

    def adopt(self, key: str, content: bytes) -> None:
        """Keep a bundle that a trusted peer sent, as if it had been built here."""
        try:
            # On a shared disk it has arrived already.
            if self.export(key) is None:
                self.store.put(Bundle.parse(key, content))
        except (Refused, StoreError) as error:
            log.warning("bundle %s from another process was not kept: %s", key, error)

    @contextmanager
    def open(self, fields: Fields, remote: Remote | None = None) -> Iterator[Entry]:
        """Yield the key's entry, with its bundle unpacked if this cache or the remote has one.

        After a miss, others who open the key wait until this process publishes it or leaves.
        """
        self.sweep()
        with ExitStack() as held:
            build_lock = held.enter_context(ExitStack())
            entry = Entry(self.store, fields, build_lock)
            held.enter_context(locked_if_possible(self.lock_path(entry.key, "use"), shared=True))
            archive = None
            # A damaged bundle is left to whoever gets the build lock, so it is reported once.
            with suppress(Refused, StoreError):
                archive = self._archive(entry.key)
            if archive is None:
                self._wait_for_turn(entry.key, build_lock)
                archive = self._find(entry, fields, remote)
            if archive is not None:
                entry.found = True
                build_lock.close()
            entry.folder = held.enter_context(scratch_folder(self.root, archive))
            del archive  # Otherwise this frame would keep its memory for the whole run.
            self._touch(entry.key)
            held.callback(self._touch, entry.key)
            yield entry

    def _archive(self, key: str) -> Archive | None:
        bundle = self.store.bundle(key)
        return bundle.archive() if bundle else None

    def _refusal(self, key: str, error: Exception) -> str:
        return f"cannot use {self.path(key)}: {error}"

    def _touch(self, key: str) -> None:
        # The modification time is the last use, which pruning goes by: many mounts keep no atime.
        with suppress(OSError):
            os.utime(self.path(key))

    def _wait_for_turn(self, key: str, build_lock: ExitStack) -> None:
        path = self.lock_path(key, "build")
        try:
            build_lock.enter_context(locked_if_possible(path, wait=False))
        except BlockingIOError:
            log.info("waiting for another process that is building bundle %s", key)
            build_lock.enter_context(locked_if_possible(path))

    def _find(self, entry: Entry, fields: Fields, remote: Remote | None) -> Archive | None:
        """With the build lock held, look here once more and then ask the remote."""
        reasons = []
        try:
            if archive := self._archive(entry.key):
                return archive
        except (Refused, StoreError) as error:
            reasons.append(self._refusal(entry.key, error))
            log.warning("%s. It will be replaced", reasons[-1])
            if isinstance(error, Refused) and not isinstance(error, FutureVersion):
                with suppress(OSError):
                    self.path(entry.key).unlink()
        search = Search(self.store, fields, remote, reasons)
        if fetched := search.fetch():
            bundle, archive = fetched
            with entry._keeping():
                self.store.put(bundle)
            return archive
        entry.why_not = search.why_not()
        return None
