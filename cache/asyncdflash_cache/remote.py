"""A store that others write to: whose bundles are trusted, how long to wait, and its index.

The index, `index.json`, lists the keys and their fields for readers that cannot list the store. It
is only a hint: fetching by key never reads it, it needs no signature, and any push rebuilds it.
"""

import logging
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import orjson

from asyncdflash_cache.bundle import KEY, Bundle, Fields, are_fields_of
from asyncdflash_cache.errors import FutureVersion, InputError, NoIndex, Refused, StoreError
from asyncdflash_cache.signing import fingerprint, read_public_key
from asyncdflash_cache.store import HttpStore, Store, store_at

log = logging.getLogger(__name__)

T = TypeVar("T")
Catalog = dict[str, Fields | None]  # None is a bundle whose header this release cannot read

_INDEX = "index.json"
_INDEX_FORMAT = 1
_MAX_INDEX_BYTES = 2**26


class Remote:
    """A remote store. Constructing one checks the URL and the key files, and connects to nothing.

    The methods that use the store can block for ever, so call them through `in_time`.
    """

    def __init__(
        self, url: str, trust: Sequence[Path], allow_unsigned: bool, timeout_seconds: float
    ) -> None:
        if not 0 < timeout_seconds <= 1e9:
            raise InputError(f"the timeout must be over 0 and at most 1e9, not {timeout_seconds:g}")
        self.store = store_at(url, timeout_seconds)
        self.name = self.store.name
        self._trusted = {read_public_key(Path(path)) for path in trust}
        self._allow_unsigned = allow_unsigned
        self._timeout_seconds = timeout_seconds

    def in_time(self, job: Callable[..., T], *arguments: object) -> T:
        """Return the job's result, or abandon it and raise `StoreError` after the timeout.

        Socket timeouts are no bound: a trickle resets them, clients retry, and a dead NFS mount
        has none. So the job runs on a daemon thread, which the process's exit does not wait for.
        """
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(job(*arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, name="cache-store", daemon=True).start()
        if not wait([future], self._timeout_seconds).done:
            raise StoreError(f"{self.name} took more than {self._timeout_seconds:g} s")
        return future.result()

    def fetch(self, key: str, *, whole: bool = True) -> Bundle | None:
        """Download the key's bundle or only its header, if it is there. A bad one is `Refused`."""
        bundle = self.store.bundle(key) if whole else self.store.header(key)
        if bundle and not self._allow_unsigned:
            self._require_trusted(bundle)
        if bundle and whole:
            bundle.inflate()
        return bundle

    def _require_trusted(self, bundle: Bundle) -> None:
        if bundle.signatures.keys() & self._trusted:
            return
        fault = "unsigned: push it with --sign"
        if signers := ", ".join(map(fingerprint, bundle.signatures)):
            fault = (
                f"signed by an untrusted key ({signers}): "
                "name its publisher's .pub file in --trust or cache.trust"
            )
        raise Refused(f"{fault}, or accept the risk with --allow-unsigned or cache.allow_unsigned")

    def send(self, ours: Bundle, replace: bool) -> bool:
        """Upload a bundle, unless the store has one as good. Returns whether it was sent."""
        key, theirs = ours.manifest.key, None
        try:
            theirs = self.store.bundle(key)
        except FutureVersion as reason:
            raise Refused(f"the remote's bundle was left alone, as {reason}") from None
        except Refused as reason:
            log.warning("replacing bundle %s in %s, which is unusable: %s", key, self.name, reason)
        if theirs:
            if theirs.signed == ours.signed:
                ours = ours.with_signatures(theirs.signatures)
            gained = ours.signatures.keys() - theirs.signatures.keys()
            lost = theirs.signatures.keys() - ours.signatures.keys()
            if gained and lost and not replace:
                raise Refused(
                    f"the remote has another build, signed by {', '.join(map(fingerprint, lost))}, "
                    "which that key's readers would lose. To add your signature, prune yours, "
                    "pull theirs and push again. Or pass --replace"
                )
            if not gained and (lost or ours.manifest.created <= theirs.manifest.created):
                return False
        if not ours.signatures:
            log.warning("bundle %s is unsigned, so readers will refuse it: see --sign", key)
        self.store.put(ours)
        return True

    def require_writable(self) -> None:
        """Refuse a store that can only be read, or whose `index.json` is somebody else's."""
        if isinstance(self.store, HttpStore):
            raise InputError(f"{self.name} is read-only: push to the folder or bucket behind it")
        start = self.store.read(_INDEX, 256)
        if start and not re.match(rb'\{\s*"format":\s*\d+,\s*"bundles":\s*\{', start):
            raise InputError(
                f"asyncdflash did not write {self.name}/{_INDEX}, and never replaces the files of "
                "others; move it, or push to another place"
            )

    def refresh_index(self) -> None:
        """Make the index match the bundles.

        There is no lock, so a slow publisher can overwrite a newer index with an older one. But
        each looks again after it writes, so whoever writes last sees every earlier bundle.
        """
        written = None
        while (current := catalog(self.store)) != written:
            self.store.write(_INDEX, orjson.dumps({"format": _INDEX_FORMAT, "bundles": current}))
            written = current


def catalog(store: Store) -> Catalog:
    """Give the fields of each bundle in a store. A listing, if it has one, overrules the index."""
    if isinstance(store, HttpStore):
        return _read_index(store)
    known: Catalog = {}
    with suppress(NoIndex):
        known = _read_index(store)
    return {key: known.get(key) or _fields(store, key) for key in store.list_keys()}


def _fields(store: Store, key: str) -> Fields | None:
    with suppress(Refused):
        if header := store.header(key):
            return header.manifest.fields
    return None


def _read_index(store: Store) -> Catalog:
    content = store.read(_INDEX, _MAX_INDEX_BYTES)
    cure = "`cache push` writes one, and `--key` with a whole key needs none"
    if content is None:
        raise NoIndex(f"{store.name} has no {_INDEX}: check the URL. {cure}")
    try:
        index = orjson.loads(content)
        if index["format"] > _INDEX_FORMAT:
            raise NoIndex(
                f"{store.name}/{_INDEX} is version {index['format']}, and this release reads "
                f"version {_INDEX_FORMAT}: upgrade asyncdflash"
            )
        return {
            key: fields if are_fields_of(key, fields) else None
            for key, fields in index["bundles"].items()
            if re.fullmatch(KEY, key)
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        raise NoIndex(f"{store.name}/{_INDEX} is damaged. {cure}") from None
