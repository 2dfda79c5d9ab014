"""Under torchrun, every process writes answers with an engine of its own.

The leader has the files, and its job sees one `SharedEngine`. The others `assist`. All of them meet
about once a second, in one `gather`: the leader brings an order, and the others their replies.
"""

import time
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import asdict
from typing import Any

from asyncdflash.base.errors import InputError, RunError, as_public
from asyncdflash.config import Config, GenerateConfig
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.dialogue import Failure, Replies, Request
from asyncdflash.generate.engines import Engine, engine_for
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.runtime.cluster import Cluster

_END = {"end": True}


class SharedEngine:
    """This `Engine` deals each list of requests out to all the processes, in turn."""

    def __init__(
        self, own: Engine, cluster: Cluster, options: GenerateConfig, weights: Callable[[], str]
    ) -> None:
        self._own, self._cluster, self._weights = own, cluster, weights
        self._sampling = options.model_dump(include={*OFF})  # An older file may have set these.
        self.window = own.window * cluster.size
        self._others_tokens = 0

    @property
    def tokens(self) -> int:
        """Count the tokens that all the processes have written."""
        return self._own.tokens + self._others_tokens

    def check(self, request: Request) -> None:
        """Raise `InputError` if the request cannot be made."""
        self._own.check(request)

    def write(self, requests: list[Request], known: set[str]) -> Generator[Replies, None, None]:
        """Yield the replies of every process."""
        cluster = self._cluster
        order = {"requests": [*map(asdict, requests)], "known": [*known]}
        cluster.gather(order | {"weights": self._weights(), "sampling": self._sampling})
        share = requests[cluster.rank :: cluster.size]
        with closing(self._own.write(share, known)) as own:
            busy = True
            while busy:
                began, busy = time.monotonic(), False
                for replies in own:
                    yield replies
                    if busy := time.monotonic() - began >= 1:
                        break
                reports = [(r, one) for r, one in enumerate(cluster.gather({})) if one]
                self._others_tokens = sum(one["tokens"] for _, one in reports)
                yield {k: _reply(v) for _, one in reports for k, v in one["replies"].items()}
                for rank, report in reports:
                    busy |= report["busy"]
                    if failure := report["failure"]:
                        kind = InputError if failure[0] == InputError.status else RunError
                        raise kind(f"in process {rank}: {failure[1]}")

    def close(self) -> None:
        """Free what this process's own engine holds."""
        self._own.close()


def dismiss(cluster: Cluster) -> None:
    """End the other processes' `assist`. The leader calls it once, even if it has failed."""
    with suppress(RunError):  # If one has died, the leader's next exchange says so.
        cluster.gather(_END)


def assist(cluster: Cluster, config: Config) -> None:
    """Answer this process's share of the leader's requests, until it is dismissed."""
    engine: Engine | None = None
    work: Iterator[Replies] = iter(())
    with ExitStack() as stack:

        def take(order: dict[str, Any]) -> Generator[Replies, None, None]:
            nonlocal engine
            if not engine:
                if weights_checksum(config) != order["weights"]:
                    raise InputError("target.model has other weights than in the leading process")
                options = config.generate.model_copy(update=order["sampling"])
                engine = engine_for(config.model_copy(update={"generate": options}), None)
                stack.callback(engine.close)
            share = [Request(**one) for one in order["requests"][cluster.rank :: cluster.size]]
            yield from engine.write(share, {*order["known"]})

        while True:
            report = _work_a_second(work) | {"tokens": engine.tokens if engine else 0}
            order = cluster.gather(report)[cluster.leader]
            if order == _END:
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
