"""A store's `index.json`: its keys and their fields, for readers that cannot list it.

The index is derived from the bundles and is only a hint. Fetching by key never reads it, it needs
no signature, and any push rebuilds it.
"""

from contextlib import suppress

import orjson

from asyncdflash_cache.errors import NoIndex, Refused, UsageError
from asyncdflash_cache.key import Fields, are_fields_of, is_key, keys_in
from asyncdflash_cache.ownership import is_index, refusal
from asyncdflash_cache.store import Store

# None stands for a bundle whose header this release cannot read.
Catalog = dict[str, Fields | None]

_NAME = "index.json"
_FORMAT = 1
_MAX_BYTES = 2**26


def catalog(store: Store) -> Catalog:
    """Give the fields of each bundle in a store. A listing, if it has one, overrules the index."""
    names = store.names()
    if names is None:
        return _read(store)
    known: Catalog = {}
    with suppress(NoIndex):
        known = _read(store)
    return {key: known.get(key) or _fields(store, key) for key in keys_in(names)}


def require_replaceable(store: Store) -> None:
    """Refuse a store whose `index.json` is somebody else's."""
    if not is_index(store.read(_NAME, 256) or b""):
        raise UsageError(refusal([f"{store.name}/{_NAME}"], "move it, or push to another place"))


def refresh(store: Store) -> None:
    """Make the index match the bundles.

    S3 has no lock, so a slow publisher can overwrite a newer index with an older one. But each
    looks again after it writes, so whoever writes last sees every bundle that came before.
    """
    with store.alone():
        written = None
        while (current := catalog(store)) != written:
            store.write(_NAME, orjson.dumps({"format": _FORMAT, "bundles": current}))
            written = current


def _fields(store: Store, key: str) -> Fields | None:
    try:
        header = store.header(key)
    except Refused:
        return None
    return header.manifest.fields if header else None


def _read(store: Store) -> Catalog:
    content = store.read(_NAME, _MAX_BYTES)
    cure = "`cache push` writes one, and `--key` with a whole key needs none"
    if content is None:
        raise NoIndex(f"{store.name} has no {_NAME}: check the URL. {cure}")
    try:
        index = orjson.loads(content)
        if index["format"] > _FORMAT:
            raise NoIndex(
                f"{store.name}/{_NAME} is version {index['format']}, and this release reads "
                f"version {_FORMAT}: upgrade asyncdflash"
            )
        return {
            key: fields if are_fields_of(key, fields) else None
            for key, fields in index["bundles"].items()
            if is_key(key)
        }
    except (ValueError, TypeError, KeyError, AttributeError):
        raise NoIndex(f"{store.name}/{_NAME} is damaged. {cure}") from None
