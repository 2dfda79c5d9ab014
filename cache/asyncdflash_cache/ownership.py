"""The rule for every write and delete: replace or remove only what we can tell that we wrote.

Each kind of file has a *sign*: a function that says whether the file at a path is ours. In a cache
the sign goes by the name, which holds a hash that nobody types. The trainer's files have ordinary
names, and their signs are in `asyncdflash.base.ownership`. Whatever lacks its sign is left alone,
and a command that needs its place stops.
"""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from asyncdflash_cache.errors import UsageError

Sign = Callable[[Path], bool]


def is_foreign(path: Path, sign: Sign) -> bool:
    """Whether something is at `path` that lacks the sign, or that cannot be read for it."""
    try:
        return os.path.lexists(path) and not sign(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return os.path.lexists(path)


def refusal(paths: Iterable[Path | str], cure: str) -> str:
    """Write the message that names the files which are in the way."""
    names = list(map(str, paths))
    listed = ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if len(names) > 8 else "")
    return (
        f"asyncdflash cannot tell that it wrote {listed}, and never replaces or deletes the files "
        f"of others; {cure}"
    )


def require_ours(
    signs: Mapping[Path, Sign], cure: str, error: type[Exception] = UsageError
) -> None:
    """Raise `error` unless each path is free or bears its sign."""
    if foreign := [path for path, sign in signs.items() if is_foreign(path, sign)]:
        raise error(refusal(foreign, cure))


def named(pattern: str) -> Sign:
    """Make the sign of a file whose whole name matches the pattern."""
    return lambda path: bool(re.fullmatch(pattern, path.name)) and not path.is_dir()


def is_lock(path: Path) -> bool:
    """Whether this could be one of our lock files, which are always empty."""
    return path.is_file() and not path.stat().st_size


def is_key_lock(path: Path) -> bool:
    """Whether this is the lock on building or on using a bundle."""
    return named(r"[0-9a-f]{32}\.(build|use)")(path) and is_lock(path)


def is_token_file(path: Path) -> bool:
    """Whether this is a token store, a part of one, or the lock on one."""
    return named(r"[0-9a-f]{32}\.(tokens|partial|lock)")(path)


def is_scratch(path: Path) -> bool:
    """Whether this is a process's private folder of compiled code, or the lock beside it."""
    return bool(re.fullmatch(r"asyncdflash-scratch-[0-9a-f]{16}(\.lock)?", path.name))


def is_half_written(path: Path) -> bool:
    """Whether this is a bundle or an index on its way into a store, or the lock beside it."""
    return named(r"\.([0-9a-f]{32}\.bundle|index\.json)\.[0-9a-f]{16}\.(partial|lock)")(path)


def is_index(start: bytes) -> bool:
    """Whether a store's `index.json` begins as ours do. An empty one has nothing to lose."""
    return not start or bool(re.match(rb'\{\s*"format":\s*\d+,\s*"bundles":\s*\{', start))
