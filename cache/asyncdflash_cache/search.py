"""What follows a local miss: ask the remote, and failing that, say why there is no bundle."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from asyncdflash_cache.archive import Archive
from asyncdflash_cache.bundle import Bundle
from asyncdflash_cache.errors import NoIndex, Refused, StoreError
from asyncdflash_cache.index import catalog
from asyncdflash_cache.key import Fields, explain_miss, key_of
from asyncdflash_cache.remote import Remote
from asyncdflash_cache.store import Store

log = logging.getLogger(__name__)


class Search:
    """The search for one key. A failing remote costs one warning, and one timeout in all."""

    def __init__(
        self, local: Store, fields: Fields, remote: Remote | None, reasons: list[str]
    ) -> None:
        self._local = local
        self._fields = fields
        self._key = key_of(fields)
        self._remote = (remote, remote.deadline()) if remote else None
        self._reasons = reasons  # why a bundle with this very key would not do
        self._trouble: list[str] = []  # the remote's failures

    def is_offered(self) -> bool:
        """Whether the remote has a trusted bundle for the key, going by its header."""
        if self._remote:
            remote, deadline = self._remote
            with self._asking(remote):
                return remote.offers(self._key, deadline)
        return False

    def fetch(self) -> tuple[Bundle, Archive] | None:
        """Download and check the remote's bundle, or return None if it has no usable one."""
        if self._remote:
            remote, deadline = self._remote
            with self._asking(remote):
                if bundle := remote.fetch(self._key, deadline):
                    archive = bundle.archive()
                    log.info("fetched bundle %s from %s", self._key, remote.name)
                    return bundle, archive
        return None

    def why_not(self) -> str:
        """Say why the key's bundle was refused, or else how the nearest bundle differs."""
        reasons = self._reasons or [explain_miss(self._fields, self._others())]
        return "; ".join(reasons + self._trouble)

    def _others(self) -> Iterator[Fields]:
        with suppress(StoreError):
            yield from filter(None, catalog(self._local).values())
        if self._remote and not self._trouble:
            remote, deadline = self._remote
            with self._asking(remote), suppress(NoIndex):
                yield from filter(None, deadline.run(catalog, remote.store).values())

    @contextmanager
    def _asking(self, remote: Remote) -> Iterator[None]:
        try:
            yield
        except Refused as reason:
            self._reasons.append(f"refused bundle {self._key} from {remote.name}: {reason}")
            log.warning("%s", self._reasons[-1])
        except StoreError as error:
            self._trouble.append(str(error))
            log.warning("%s. Going on without the remote", error)
