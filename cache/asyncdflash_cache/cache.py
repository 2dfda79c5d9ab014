"""The local cache, as a run uses it: open a key, and publish what a miss built."""

import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from asyncdflash_cache.bundle import Bundle, Fields, key_of
from asyncdflash_cache.errors import NoIndex, Refused, StoreError, excerpt
from asyncdflash_cache.files import locked
from asyncdflash_cache.remote import Catalog, Remote, catalog
from asyncdflash_cache.scratch import Scratch
from asyncdflash_cache.store import FolderStore

log = logging.getLogger(__name__)

_MOST_DIFFERENCES = 8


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
                self._wait_for_turn(key, build_lock)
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

    def _wait_for_turn(self, key: str, build_lock: ExitStack) -> None:
        # On a disk with no locks, or no room for one, a key may be compiled more than once.
        with suppress(OSError):
            try:
                build_lock.enter_context(locked(self.locks / f"{key}.build"))
            except TimeoutError:
                log.info("waiting for another process that is building bundle %s", key)
                build_lock.enter_context(locked(self.locks / f"{key}.build", wait=True))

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
            others = catalog(self.store) | others
        return None, "; ".join((refusals or [_nearest(fields, others)]) + trouble)


def _ask(remote: Remote, key: str, whole: bool) -> tuple[Bundle | None, Catalog]:
    """Return the remote's bundle for the key or, if it has none, the fields of those it has."""
    if bundle := remote.fetch(key, whole=whole):
        return bundle, {}
    with suppress(NoIndex):
        return None, catalog(remote.store)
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
