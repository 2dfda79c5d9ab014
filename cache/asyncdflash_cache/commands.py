"""What the `cache` commands do: describe, prune, push and pull the local bundles."""

import os
import re
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from asyncdflash_cache.bundle import KEY
from asyncdflash_cache.cache import Cache
from asyncdflash_cache.errors import InputError, Refused, StoreError
from asyncdflash_cache.files import is_held, locked
from asyncdflash_cache.signing import Signer, fingerprint
from asyncdflash_cache.store import FolderStore, Remote

# Only files with these names are ever removed. Each holds a hash, which nobody types.
_LOCK = rf"{KEY}\.(build|use)"
_TOKENS = rf"{KEY}\.(tokens|partial|lock)"

Result = Literal["pushed", "pulled", "present", "refused"]


@dataclass
class Description:
    """A bundle as `--json` shows it. With a `problem`, the header's fields may be missing."""

    key: str
    path: str
    bytes: int
    last_used: datetime
    in_use: bool
    problem: str | None = None
    created: datetime | None = None
    files: int | None = None
    unpacked_bytes: int | None = None
    signed_by: list[str] | None = None
    fields: dict[str, str] | None = None


@dataclass
class Pruned:
    """What `prune` removed and kept or, in a dry run, what it would have."""

    removed: list[str]
    freed_bytes: int
    kept_bytes: int
    in_use: list[str]  # would have gone, but for a live run
    token_stores_removed: int = 0
    token_bytes_freed: int = 0
    token_bytes_kept: int = 0
    other_paths: list[str] = field(default_factory=list)  # all that goes beside the bundles


@dataclass(frozen=True)
class Transfer:
    """What became of one bundle in a push or a pull."""

    key: str
    result: Result
    reason: str | None = None


def select(prefixes: Sequence[str], keys: list[str], where: object) -> list[str]:
    """Return the keys that the prefixes name, or all of them if none is given."""
    chosen = []
    for prefix in prefixes:
        matches = [key for key in keys if prefix and key.startswith(prefix)]
        if not matches:
            known = ", ".join(sorted(keys)[:5]) + (", ..." if len(keys) > 5 else "")
            raise InputError(f"no bundle {prefix!r} in {where}, which holds {known or 'none'}")
        if len(matches) > 1:
            raise InputError(f"{prefix!r} matches {' and '.join(matches)}: give more of the key")
        chosen += matches
    return list(dict.fromkeys(chosen)) or keys


def describe(cache: Cache, prefixes: Sequence[str], *, verify: bool = False) -> list[Description]:
    """Describe the bundles, last used first. Only headers are checked, unless `verify` is set."""
    found = []
    for key in select(prefixes, cache.keys(), cache.root):
        with suppress(FileNotFoundError):  # pruned meanwhile
            found.append(_describe(cache, key, verify))
    return sorted(found, key=lambda one: one.last_used, reverse=True)


def _describe(cache: Cache, key: str, verify: bool) -> Description:
    path = cache.path(key)
    file = path.lstat()
    last_used = datetime.fromtimestamp(file.st_mtime, UTC)
    one = Description(key, str(path), file.st_size, last_used, cache.scratch.in_use(key))
    try:
        if header := cache.store.header(key):
            one.created = datetime.fromtimestamp(header.manifest.created, UTC)
            one.files = header.manifest.files
            one.unpacked_bytes = header.manifest.unpacked_bytes
            one.signed_by = sorted(map(fingerprint, header.signatures))
            one.fields = header.manifest.fields
        if verify:
            cache.verified(key)
    except (Refused, StoreError) as error:
        one.problem = str(error)
    return one


def prune(
    cache: Cache,
    *,
    prefixes: Sequence[str] = (),
    max_age_days: float | None = None,
    max_bytes: float | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Remove the named bundles and those past the age, then the longest unused past the size.

    Token stores go by the same age, and get only the room that the bundles leave.
    """

    def past(last_used: float, kept_bytes: int) -> bool:
        too_old = max_age_days is not None and time.time() - last_used >= max_age_days * 86400
        return too_old or (max_bytes is not None and kept_bytes > max_bytes)

    _require_cache(cache)
    keys = select(prefixes, cache.keys(), cache.root) if prefixes else []
    leftovers = _sweep_locks(cache, dry_run) + cache.store.sweep(dry_run)
    leftovers += cache.scratch.sweep(dry_run)
    bundles = describe(cache, [])
    result = Pruned([], 0, sum(one.bytes for one in bundles), [])
    result.other_paths = list(map(str, leftovers))
    for one in sorted(bundles, key=lambda one: (one.key not in keys, one.last_used)):
        if not (one.key in keys or past(one.last_used.timestamp(), result.kept_bytes)):
            continue
        if one.in_use:
            result.in_use.append(one.key)
            continue
        _remove(cache.path(one.key), dry_run)
        result.removed.append(one.key)
        result.freed_bytes += one.bytes
        result.kept_bytes -= one.bytes
    stores = _token_stores(cache)
    result.token_bytes_kept = sum(size for _, size, _ in stores)
    for last_used, size, path in stores:
        if past(last_used, result.kept_bytes + result.token_bytes_kept):
            # A live run keeps what it has mapped, so only one that is writing is in the way.
            if is_held(path.with_suffix(".lock")):
                continue
            _remove(path, dry_run)
            result.other_paths.append(str(path))
            result.token_stores_removed += 1
            result.token_bytes_freed += size
            result.token_bytes_kept -= size
    return result


def _named(folder: Path, pattern: str) -> list[Path]:
    return sorted(path for path in folder.glob("*") if re.fullmatch(pattern, path.name))


def _require_cache(cache: Cache) -> None:
    """Refuse a folder in which every file that pruning looks at is somebody else's."""
    ours = cache.keys() or _named(cache.locks, _LOCK) or _named(cache.tokens, _TOKENS)
    if not ours and (others := [*cache.locks.glob("[!.]*"), *cache.tokens.glob("[!.]*")]):
        raise InputError(f"{cache.root} is not a cache, as {others[0]} shows: name one with --dir")


def _sweep_locks(cache: Cache, dry_run: bool) -> list[Path]:
    """Remove the lock files that nobody holds. Ours are always empty."""
    gone = []
    for lock in _named(cache.locks, _LOCK):
        with suppress(OSError, StoreError):
            if not lock.stat().st_size:
                with locked(lock):
                    _remove(lock, dry_run)
                gone.append(lock)
    return gone


def _token_stores(cache: Cache) -> list[tuple[float, int, Path]]:
    """The last use, size and path of each, whole or not, least recently used first."""
    found = []
    for path in _named(cache.tokens, _TOKENS):
        with suppress(FileNotFoundError):  # renamed or pruned meanwhile
            file = path.lstat()
            if path.suffix != ".lock":
                found.append((max(file.st_atime, file.st_mtime), file.st_size, path))
    return sorted(found)


def _remove(path: Path, dry_run: bool) -> None:
    try:
        if not dry_run:
            path.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"cannot remove {path}: {error.strerror}") from None


def push(
    cache: Cache,
    remote: Remote,
    prefixes: Sequence[str],
    signer: Signer | None,
    replace: bool = False,
) -> list[Transfer]:
    """Copy the named local bundles, or all of them, to the remote, and update its index."""

    def send(key: str) -> Result:
        bundle = cache.verified(key)  # Never sign what readers would refuse.
        if bundle is None:
            raise Refused("it has just been pruned")
        if signer:
            bundle = bundle.with_signatures(signer.sign(bundle.signed))
        return "pushed" if remote.in_time(remote.send, bundle, replace) else "present"

    keys = select(prefixes, cache.keys(), cache.root)
    if not keys:
        raise InputError(f"{cache.root} holds no bundle: run `asyncdflash warmup`, or pass --dir")
    remote.in_time(remote.require_writable)
    transfers = [_transfer(key, send) for key in keys]
    # Last, so that the index never names a bundle that is not there. And even if nothing was
    # sent, so that pushing again makes up for a publisher that was killed just before this.
    remote.in_time(remote.refresh_index)
    return transfers


def pull(cache: Cache, remote: Remote, prefixes: Sequence[str]) -> list[Transfer]:
    """Copy the named bundles of the remote, or all of them, to the local cache."""

    def fetch(key: str) -> Result:
        with suppress(Refused):  # A damaged one is fetched again.
            if cache.verified(key):
                return "present"
        bundle = remote.in_time(remote.fetch, key)
        if bundle is None:
            raise Refused(f"it is not in {remote.name}")
        cache.store.put(bundle)
        return "pulled"

    if isinstance(remote.store, FolderStore) and not remote.in_time(os.path.isdir, remote.name):
        raise InputError(f"{remote.name} is not a folder: give the one that was pushed to")
    known = {prefix for prefix in prefixes if re.fullmatch(KEY, prefix)}
    if not prefixes or known != set(prefixes):  # Whole keys need no index.
        known |= remote.in_time(remote.store.catalog).keys()
    return [_transfer(key, fetch) for key in select(prefixes, sorted(known), remote.name)]


def _transfer(key: str, move: Callable[[str], Result]) -> Transfer:
    """A bundle that is refused does not stop the others; a store that fails does."""
    try:
        return Transfer(key, move(key))
    except Refused as reason:
        return Transfer(key, "refused", str(reason))
