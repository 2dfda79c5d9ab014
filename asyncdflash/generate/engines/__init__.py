"""An engine runs the target to write answers. Each has a file here, and `engine_for` picks one.

The leader has the files, and its job sees one `SharedEngine`. The others `assist`. All of them meet
about once a second, in one `gather`: the leader brings an order, and the others their replies.
"""

import importlib.util
import os
import shutil
import sys
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, Protocol

from asyncdflash.config import Config
from asyncdflash.errors import InputError, RunError, as_public
from asyncdflash.generate.batched import Capture
from asyncdflash.generate.dialogue import Failure, Replies, Request
from asyncdflash.generate.engines.server import ServerEngine
from asyncdflash.generate.engines.transformers_engine import TransformersEngine
from asyncdflash.generate.engines.vllm_engine import VllmEngine, cards_of
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.sampling import OFF
from asyncdflash.model.target.source import locate
from asyncdflash.runtime.cluster import Cluster

_INSTALL = "install vLLM in any environment, and set generate.python to its bin/python"
_SLOWER = "which takes an estimated 3 to 8 times as long as vLLM on a GPU"

END = {"end": True}  # the order that ends `assist`


class Engine(Protocol):
    """An engine turns requests into the target's replies, in this process or through a server."""

    window: int  # how many conversations it should be given at once
    tokens: int  # that it has written so far
    read: int  # tokens of prompts that it has read, as far as it can tell

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield replies as they arrive, and `{}` each idle second to keep the progress moving.

        The requests are all for answers, or all for made-up prompts. Those that are `saved` must
        not be answered again. They are passed so that an engine can form the batches of an unbroken
        run, since other batches would round differently.
        """

    def close(self) -> None:
        """Free what the engine holds, since training may need its devices next."""


def engine_for(config: Config, prompter: Prompter | None, capture: Capture | None) -> Engine:
    """Make the engine that the config asks for. One that sees no features ignores `capture`."""
    options = config.generate
    if options.endpoint:
        if options.engine != "auto":
            raise InputError("generate.engine and --endpoint both say who answers; drop one")
        return ServerEngine(config, prompter)
    assert prompter
    if options.engine == "transformers":
        return TransformersEngine(prompter, capture)
    python = _python_with_vllm(options.python)
    if not cards_of(config.workers) and options.engine == "auto":
        return TransformersEngine(prompter, capture, "as on any CPU unless generate.engine is vllm")
    if locate(config.target).adapter:
        why = "the vLLM engine takes no adapter, so give it the model from `asyncdflash merge`"
    elif python:
        return VllmEngine(prompter, python)
    else:
        why = f"vLLM is a package that {sys.executable} lacks; {_INSTALL}"
    if options.engine == "vllm":
        raise InputError(f"generate.engine: {why}")
    return TransformersEngine(prompter, capture, f"{_SLOWER}: {why}")


def _python_with_vllm(named: str | None) -> str | None:
    """Return the interpreter that `generate.python` names, or else ours if it has vLLM."""
    if not named:
        return sys.executable if importlib.util.find_spec("vllm") else None
    if not (found := shutil.which(named)):
        raise InputError(f"generate.python: {named} is not a program; {_INSTALL}")
    return os.path.abspath(found)  # Not resolved: a link's own place says which environment it is.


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
