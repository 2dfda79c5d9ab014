"""Looking after the local cache: what it holds, whether that is intact, and what can go."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime

from asyncdflash_cache.cache import Cache
from asyncdflash_cache.errors import Refused, StoreError
from asyncdflash_cache.key import resolve
from asyncdflash_cache.locks import locked


@dataclass
class Description:
    """A bundle as `--json` shows it. With a `problem`, only what its file tells is filled in."""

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
    removed: list[str]
    freed_bytes: int
    kept_bytes: int
    in_use: list[str]  # would have gone, but for a live run


def select(cache: Cache, prefixes: Sequence[str]) -> list[str]:
    """The keys that the prefixes name, or all of them if none is given."""
    keys = cache.keys()
    chosen = [resolve(prefix, keys, str(cache.root)) for prefix in prefixes]
    return list(dict.fromkeys(chosen)) or keys


def describe(cache: Cache, keys: Sequence[str], *, verify: bool = False) -> list[Description]:
    """The bundles, last used first. Only headers are checked, unless `verify` is set."""
    found = []
    for key in keys:
        with suppress(FileNotFoundError):  # pruned meanwhile
            found.append(_describe(cache, key, verify))
    return sorted(found, key=lambda one: one.last_used, reverse=True)


def _describe(cache: Cache, key: str, verify: bool) -> Description:
    path = cache.path(key)
    file = path.lstat()
    last_used = datetime.fromtimestamp(file.st_mtime, UTC)
    one = Description(key, str(path), file.st_size, last_used, cache.in_use(key))
    try:
        if header := cache.store.header(key):
            one.created = datetime.fromtimestamp(header.manifest.created, UTC)
            one.files = header.manifest.files
            one.unpacked_bytes = header.manifest.unpacked_bytes
            one.signed_by = header.fingerprints
            one.fields = header.manifest.fields
        if verify and (bundle := cache.store.bundle(key)):
            bundle.archive()
    except (Refused, StoreError) as error:
        one.problem = str(error)
    return one


def prune(
    cache: Cache,
    *,
    keys: Sequence[str] = (),
    max_age_days: float | None = None,
    max_bytes: float | None = None,
    dry_run: bool = False,
) -> Pruned:
    """Remove `keys` and the bundles past the age, then the least recently used past the size."""
    if not dry_run:
        cache.sweep()
        _sweep_locks(cache)
    bundles = describe(cache, cache.keys())
    result = Pruned([], 0, sum(one.bytes for one in bundles), [])
    for one in sorted(bundles, key=lambda one: (one.key not in keys, one.last_used)):
        age_days = (time.time() - one.last_used.timestamp()) / 86400
        too_old = max_age_days is not None and age_days >= max_age_days
        too_much = max_bytes is not None and result.kept_bytes > max_bytes
        if not (one.key in keys or too_old or too_much):
            continue
        if not one.in_use and (dry_run or _remove(cache, one.key)):
            result.removed.append(one.key)
            result.freed_bytes += one.bytes
            result.kept_bytes -= one.bytes
        else:
            result.in_use.append(one.key)
    return result


def _remove(cache: Cache, key: str) -> bool:
    with ExitStack() as stack:
        try:
            stack.enter_context(locked(cache.lock_path(key, "use"), wait=False))
        except BlockingIOError:
            return False
        except OSError:
            pass  # A full disk has no room for a lock, and is when pruning is needed most.
        try:
            cache.path(key).unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot remove {cache.path(key)}: {error.strerror}") from None
    return True


def _sweep_locks(cache: Cache) -> None:
    # Releasing a lock removes its file, which a killed holder never did.
    for path in list(cache.locks.glob("*")):
        with suppress(OSError), locked(path, wait=False):
            pass
