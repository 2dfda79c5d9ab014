"""Under torchrun, every process answers a share of the prompts.

The leader has the files, and its job sees one `SharedEngine`. The others `assist`. All of them meet
about once a second, in one `gather`: the leader brings an order, and the others their replies.
"""

import time
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from asyncdflash.config import Config
from asyncdflash.data.read.images import is_shelved, keys_in
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.errors import InputError, RunError, as_public
from asyncdflash.generate.dialogue import Failure, Replies, Request
from asyncdflash.generate.engines import Engine, engine_for
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.pretrained import with_images
from asyncdflash.model.target.sampling import OFF
from asyncdflash.runtime.cluster import Cluster

END = {"end": True}  # the order that ends `assist`


class SharedEngine:
    """This `Engine` deals each list of requests out to all the processes, in turn."""

    def __init__(self, own: Engine, cluster: Cluster, config: Config, weights: str) -> None:
        self._own, self._cluster = own, cluster
        self._terms = {"weights": weights, "sampling": config.generate.model_dump(include={*OFF})}
        self.window, self.tokens, self.read = own.window * cluster.size, 0, 0

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield the replies of every process."""
        cluster, requests = self._cluster, [*requests]
        if all(request.saved for request in requests):
            return
        cluster.gather(self._terms | {"requests": [*map(vars, requests)]})
        with closing(self._own.write(requests[cluster.rank :: cluster.size])) as own:
            busy = True
            while busy:
                began, busy = time.monotonic(), False
                for replies in own:
                    yield replies
                    if busy := time.monotonic() - began >= 1:
                        break
                reports = [(r, one) for r, one in enumerate(cluster.gather({})) if one]
                self.tokens = self._own.tokens + sum(one["tokens"] for _, one in reports)
                self.read = self._own.read
                yield {k: _reply(v) for _, one in reports for k, v in one["replies"].items()}
                for rank, report in reports:
                    busy |= report["busy"]
                    if failure := report["failure"]:
                        kind = InputError if failure[0] == InputError.status else RunError
                        raise kind(f"in process {rank}: {failure[1]}")

    def close(self) -> None:
        """Free what this process's own engine holds."""
        self._own.close()


def assist(cluster: Cluster, config: Config) -> None:
    """Answer this process's share of the leader's requests, until it orders the `END`."""
    engine: Engine | None = None
    work: Iterator[Replies] = iter(())
    with ExitStack() as stack:

        def take(order: dict[str, Any]) -> Generator[Replies, None, None]:
            nonlocal engine
            if not engine:
                if weights_checksum(config) != order["weights"]:
                    raise InputError("target.model has other weights than in the leading process")
                own = config.with_defaults(generate=order["sampling"])
                engine = engine_for(own, Prompter(own), None)
                stack.callback(engine.close)
            share = [Request(**one) for one in order["requests"][cluster.rank :: cluster.size]]
            if not all(is_shelved(key) for one in share for key in keys_in(one.prompt or [])):
                deque(read_conversations(with_images(config).data, None), 0)  # This finds them.
            yield from engine.write(share)

        while True:
            report = _work_a_second(work) | {"tokens": engine.tokens if engine else 0}
            order = cluster.gather(report)[cluster.leader]
            if order == END:
                return
            if order:
                work = stack.enter_context(closing(take(order)))


def _work_a_second(work: Iterator[Replies]) -> dict[str, Any]:
    began, found, busy, failure = time.monotonic(), {}, False, None
    try:
        for replies in work:
            found.update(replies)
            if busy := time.monotonic() - began >= 1:
                break
    except Exception as error:
        public = as_public(error)
        failure = public.status, str(public)
    return {"replies": found, "busy": busy, "failure": failure}


def _reply(sent: dict[str, Any] | None) -> dict[str, Any] | Failure | None:
    return Failure(**sent) if sent and "role" not in sent else sent
