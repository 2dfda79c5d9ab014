"""Push and pull. A bundle that is refused does not stop the others; a store that fails does."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from asyncdflash_cache import index
from asyncdflash_cache.bundle import Bundle, Header
from asyncdflash_cache.cache import Cache
from asyncdflash_cache.errors import FutureVersion, Refused, UsageError
from asyncdflash_cache.key import is_key, resolve
from asyncdflash_cache.remote import Remote
from asyncdflash_cache.signing import Signer, fingerprint
from asyncdflash_cache.store import FolderStore
from asyncdflash_cache.upkeep import select

log = logging.getLogger(__name__)

Result = Literal["pushed", "pulled", "present", "refused"]


@dataclass(frozen=True)
class Transfer:
    """What became of one bundle in a push or a pull."""

    key: str
    result: Result
    reason: str | None = None


def push(
    cache: Cache, remote: Remote, prefixes: Sequence[str], signer: Signer | None
) -> list[Transfer]:
    """Copy the named local bundles, or all of them, to the remote, and update its index."""
    remote.store.require_writable()
    keys = select(cache, prefixes)
    if not keys:
        raise UsageError(f"{cache.root} holds no bundle: run `asyncdflash warmup`, or pass --dir")
    remote.deadline().run(index.require_replaceable, remote.store)
    transfers = [_transfer(key, partial(_push, cache, remote, signer)) for key in keys]
    # Last, so that the index never names a bundle that is not there. And even if nothing was
    # sent, so that pushing again makes up for a publisher that was killed just before this.
    remote.deadline().run(index.refresh, remote.store)
    return transfers


def _push(cache: Cache, remote: Remote, signer: Signer | None, key: str) -> Result:
    ours = cache.store.bundle(key)
    if ours is None:
        raise Refused("it has just been pruned")
    ours.archive()  # Checks its members, so that we never sign what readers would refuse.
    if signer:
        ours = ours.with_signatures([signer.sign(ours.header.signed)])
    if theirs := _published(remote, key):
        if theirs.header.signed == ours.header.signed:
            ours = ours.with_signatures(theirs.header.signatures)
        if not _supersedes(ours.header, theirs.header):
            return "present"
        for lost in theirs.header.signers - ours.header.signers:
            log.warning("replacing another build of %s, signed by %s", key, fingerprint(lost))
    if not ours.header.signers:
        log.warning("bundle %s is unsigned, so readers will refuse it: see --sign", key)
    remote.deadline().run(remote.store.put, ours)
    return "pushed"


def _published(remote: Remote, key: str) -> Bundle | None:
    """Return the remote's bundle for the key, or None if it has none worth keeping."""
    try:
        return remote.deadline().run(remote.store.bundle, key)
    except FutureVersion as reason:
        raise Refused(f"the remote's bundle was left alone, as {reason}") from None
    except Refused as reason:
        log.warning("replacing bundle %s in %s, which is unusable: %s", key, remote.name, reason)
        return None


def _supersedes(ours: Header, theirs: Header) -> bool:
    """Whether ours has a signer that theirs lacks, or has the same signers and is later."""
    if ours.signers == theirs.signers:
        return ours.manifest.created > theirs.manifest.created
    return not ours.signers < theirs.signers


def pull(cache: Cache, remote: Remote, prefixes: Sequence[str]) -> list[Transfer]:
    """Copy the named bundles of the remote, or all of them, to the local cache."""
    if isinstance(remote.store, FolderStore):
        remote.deadline().run(remote.store.require_folder)
    return [_transfer(key, partial(_pull, cache, remote)) for key in _wanted(remote, prefixes)]


def _transfer(key: str, move: Callable[[str], Result]) -> Transfer:
    try:
        return Transfer(key, move(key))
    except Refused as reason:
        return Transfer(key, "refused", str(reason))


def _wanted(remote: Remote, prefixes: Sequence[str]) -> list[str]:
    whole = prefixes and all(map(is_key, prefixes))  # Whole keys need no index.
    keys = [] if whole else list(remote.deadline().run(index.catalog, remote.store))
    chosen = [one if is_key(one) else resolve(one, keys, remote.name) for one in prefixes]
    return list(dict.fromkeys(chosen)) or keys


def _pull(cache: Cache, remote: Remote, key: str) -> Result:
    try:
        if cache.store.bundle(key):
            return "present"
    except Refused as reason:
        log.warning("cannot use %s: %s. Fetching it again", cache.path(key), reason)
    bundle = remote.fetch(key, remote.deadline())
    if bundle is None:
        raise Refused(f"it is not in {remote.name}")
    bundle.archive()  # Checks its members, so that a bad bundle is never kept.
    cache.store.put(bundle)
    return "pulled"
