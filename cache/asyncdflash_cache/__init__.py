"""Bundles of compiled code: their format, their stores and their signatures.

This package knows nothing of torch. A caller describes its code as flat fields, and gets a folder
that either holds that code or is waiting to be filled. See docs/cache.md.
"""

from asyncdflash_cache.bundle import key_of
from asyncdflash_cache.cache import Cache, Entry
from asyncdflash_cache.credentials import redact
from asyncdflash_cache.store import Remote

__all__ = ["Cache", "Entry", "Remote", "key_of", "redact"]
