"""A store that others write to, and whose signatures make its bundles safe to run."""

import os
from collections.abc import Sequence
from pathlib import Path

from asyncdflash_cache.bundle import Bundle, Header
from asyncdflash_cache.deadline import Deadline
from asyncdflash_cache.errors import Refused, UsageError
from asyncdflash_cache.signing import read_public_key
from asyncdflash_cache.store import FolderStore, Store


class Remote:
    """A remote store, with the keys that are trusted and the longest wait for it.

    Constructing one checks the URL and the key files, and connects to nothing.
    """

    def __init__(
        self, url: str, trust: Sequence[Path], allow_unsigned: bool, timeout_seconds: float
    ) -> None:
        if not 0 < timeout_seconds <= 1e9:
            raise UsageError(f"the timeout must be over 0 and at most 1e9, not {timeout_seconds:g}")
        self.store = _store(url, timeout_seconds)
        self.name = self.store.name
        self._trusted = {read_public_key(Path(path)) for path in trust}
        self._allow_unsigned = allow_unsigned
        self._timeout_seconds = timeout_seconds

    def deadline(self) -> Deadline:
        """Start one allowance of the timeout."""
        return Deadline(self.name, self._timeout_seconds)

    def offers(self, key: str, deadline: Deadline) -> bool:
        """Whether a trusted bundle is there, going by its header alone."""
        header = deadline.run(self.store.header, key)
        if header:
            self._admit(header)
        return header is not None

    def fetch(self, key: str, deadline: Deadline) -> Bundle | None:
        """Download the key's bundle, or return None if it is not there. A bad one is `Refused`."""
        # The header first, so that a bundle which will be refused is not downloaded.
        if not self.offers(key, deadline):
            return None
        bundle = deadline.run(self.store.bundle, key)
        if bundle:
            # It may have been replaced between the two reads.
            self._admit(bundle.header)
        return bundle

    def _admit(self, header: Header) -> None:
        """Raise `Refused` unless a trusted key signed the bundle, or no signature is asked for."""
        if self._allow_unsigned or header.signers & self._trusted:
            return
        fault = "unsigned: push it with --sign"
        if header.signers:
            fault = (
                f"signed by an untrusted key ({', '.join(header.fingerprints)}): "
                "name its publisher's .pub file in --trust or cache.trust"
            )
        raise Refused(f"{fault}, or accept the risk with --allow-unsigned or cache.allow_unsigned")


def _store(url: str, timeout_seconds: float) -> Store:
    path = url.removeprefix("file://").removeprefix("local://")
    if not path:
        raise UsageError("the remote is empty: give a folder or a URL")
    if "://" not in path:
        return FolderStore(Path(os.path.expanduser(path)).absolute())
    # Imported here because fsspec is slow to import, and most runs have no URL.
    from asyncdflash_cache.network import network_store

    return network_store(url, timeout_seconds)
