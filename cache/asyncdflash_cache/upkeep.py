"""Looking after the local cache: what it holds, whether that is intact, and what can go."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from asyncdflash_cache.cache import Cache
from asyncdflash_cache.errors import Refused, StoreError, UsageError
from asyncdflash_cache.key import resolve
from asyncdflash_cache.locks import is_held, locked_if_possible, sweep
from asyncdflash_cache.ownership import is_foreign, is_key_lock, is_token_file, refusal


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


def select(cache: Cache, prefixes: Sequence[str]) -> list[str]:
    """Return the keys that the prefixes name, or all of them if none is given."""
    keys = cache.keys()
    chosen = [resolve(prefix, keys, str(cache.root)) for prefix in prefixes]
    return list(dict.fromkeys(chosen)) or keys


def describe(cache: Cache, keys: Sequence[str], *, verify: bool = False) -> list[Description]:
    """Describe the bundles, last used first. Only headers are checked, unless `verify` is set."""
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
    """Remove `keys` and the bundles past the age, then the least recently used past the size.

    Token stores go by the same age, and get only the room that the bundles leave.
    """

    def past(last_used: float, kept_bytes: int) -> bool:
        too_old = max_age_days is not None and time.time() - last_used >= max_age_days * 86400
        return too_old or (max_bytes is not None and kept_bytes > max_bytes)

    leftovers = sweep(_key_locks(cache), dry_run=dry_run) + cache.sweep(dry_run)
    bundles = describe(cache, cache.keys())
    result = Pruned([], 0, sum(one.bytes for one in bundles), [])
    result.other_paths = list(map(str, leftovers))
    for one in sorted(bundles, key=lambda one: (one.key not in keys, one.last_used)):
        if not (one.key in keys or past(one.last_used.timestamp(), result.kept_bytes)):
            continue
        if not one.in_use and (dry_run or _remove(cache, one.key)):
            result.removed.append(one.key)
            result.freed_bytes += one.bytes
            result.kept_bytes -= one.bytes
        else:
            result.in_use.append(one.key)
    stores = _token_stores(cache)
    result.token_bytes_kept = sum(size for _, size, _ in stores)
    for last_used, size, path in stores:
        if past(last_used, result.kept_bytes + result.token_bytes_kept):
            # A live run keeps what it has mapped, so only one that is writing is in the way.
            if is_held(path.with_suffix(".lock")):
                continue
            if not dry_run:
                _unlink(path)
            result.other_paths.append(str(path))
            result.token_stores_removed += 1
            result.token_bytes_freed += size
            result.token_bytes_kept -= size
    return result


def _token_stores(cache: Cache) -> list[tuple[float, int, Path]]:
    """The last use, size and path of each, whole or not, least recently used first."""
    found = []
    paths = [*cache.tokens.glob("*.tokens"), *cache.tokens.glob("*.partial")]
    for path in filter(is_token_file, paths):
        with suppress(FileNotFoundError):  # renamed or pruned meanwhile
            file = path.lstat()
            found.append((max(file.st_atime, file.st_mtime), file.st_size, path))
    return sorted(found)


def _remove(cache: Cache, key: str) -> bool:
    """Remove a bundle unless a live run uses it. Returns whether it went."""
    try:
        with locked_if_possible(cache.lock_path(key, "use"), wait=False):
            _unlink(cache.path(key))
    except BlockingIOError:
        return False
    return True


def _unlink(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:
        raise StoreError(f"cannot remove {path}: {error.strerror}") from None


def _key_locks(cache: Cache) -> list[Path]:
    """List the bundles' locks. A folder with only other people's files is refused as no cache."""
    locks, tokens = sorted(cache.locks.glob("[!.]*")), sorted(cache.tokens.glob("[!.]*"))
    others = [path for path in locks if is_foreign(path, is_key_lock)]
    others += [path for path in tokens if is_foreign(path, is_token_file)]
    if others and len(others) == len(locks) + len(tokens) and not cache.keys():
        raise UsageError(refusal(others, f"{cache.root} is not a cache, so name one with --dir"))
    return [path for path in locks if path not in others]
