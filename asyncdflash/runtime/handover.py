"""One compile for a cluster: for each key, one process builds the bundle and sends it on."""

import logging
from collections.abc import Callable, Mapping

from asyncdflash.runtime.cluster import Cluster
from asyncdflash_cache import Cache, key_of

log = logging.getLogger(__name__)


def hand_over(cluster: Cluster, cache: Cache, fields: Mapping[str, str]) -> Callable[[], None]:
    """Wait for the bundle, if another process is to supply it.

    Returns what to call once this process has warmed up, which serves those that wait for it.
    """
    if cluster.size == 1:
        return lambda: None
    key = key_of(fields)
    everyone = cluster.gather([key, cache.export(key) is not None])
    has = {rank: holds for rank, (its_key, holds) in enumerate(everyone) if its_key == key}
    supplier = max(has, key=has.__getitem__)
    waiting = [rank for rank, holds in has.items() if not holds and rank != supplier]
    if cluster.rank in waiting:
        log.info("waiting for process %d to supply bundle %s", supplier, key)
        if content := cluster.receive(supplier):
            cache.adopt(key, content)

    def serve() -> None:
        if cluster.rank == supplier and waiting:
            content = cache.export(key) or b""
            for rank in waiting:
                cluster.send(content, rank)

    return serve
