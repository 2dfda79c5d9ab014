"""Packs batches in child processes, since rendering a chat template holds the GIL."""

import itertools
import logging
import os
import pickle
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from multiprocessing.connection import Connection
from typing import Any

from asyncdflash.base.child import Child
from asyncdflash.base.errors import Error, RunError, first_line
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.store.pack import Packed, Packer

log = logging.getLogger(__name__)

# About as much work as starting a child takes, so that small data never pays for one.
BATCHES_BEFORE_CHILDREN = 64
# Each holds a tokenizer, and the tokenizer's own threads use the remaining cores.
MOST_CHILDREN = 3
CHILDREN_MIB = 500  # for all of them together


def pack_all(
    batches: Iterator[list[Conversation]], packer: Packer
) -> Generator[Packed, None, None]:
    """Pack the batches and yield them in order. Children start only once the data proves large."""
    yield from map(packer, itertools.islice(batches, BATCHES_BEFORE_CHILDREN))
    if (following := next(batches, None)) is None:
        return
    batches = itertools.chain([following], batches)
    with ExitStack() as stack:
        children = _start(packer, stack)
        if not children:
            yield from map(packer, batches)
            return
        # A child has one batch at a time. If both sides wrote at once, full sockets could deadlock.
        busy: deque[Child] = deque()
        for child, batch in zip(itertools.cycle(children), batches):
            done = _reply(busy.popleft()) if len(busy) == len(children) else None
            child.send(batch)
            busy.append(child)
            if done:
                yield done
        for child in busy:
            yield _reply(child)


def child_count(tokenizer_bytes: int) -> int:
    """Return how many children the cores and memory allow. One gains nothing, so it gives 0."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Roughly the interpreter, and the tokenizer once it is loaded.
    each_mib = 100 + 22 * tokenizer_bytes // 2**20
    count = min(cores or 1, MOST_CHILDREN, CHILDREN_MIB // each_mib)
    return count if count > 1 else 0


def _serve(parent: Connection) -> None:
    """Run as a child: receive the pickled packer, then pack batches until the parent has gone."""
    # Without torch, transformers starts in a fraction of the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    packer = None
    while True:
        request = parent.recv()
        reply: Packed | Error | None = None
        try:
            if packer is None:
                packer = pickle.loads(request)
            else:
                reply = packer(request)
        except Exception as error:
            failure = RunError(f"tokenising failed ({first_line(error)})")
            reply = error if isinstance(error, Error) else failure
        parent.send(reply)


def _reply(child: Child) -> Any:
    if isinstance(reply := child.receive(), Error):
        raise reply
    return reply


def _start(packer: Packer, stack: ExitStack) -> list[Child]:
    """Start the children and give each the packer. Return none if any of them fails."""
    try:
        pickled = pickle.dumps(packer)
        count = child_count(len(pickled))
        started = (Child(_serve, variables={"OPENBLAS_NUM_THREADS": "1"}) for _ in range(count))
        children = [stack.enter_context(closing(child)) for child in started]
        for child in children:
            child.send(pickled)
        for child in children:
            _reply(child)
    except Exception as error:  # a tokenizer with its own code may fail to pickle or to load
        log.warning("tokenising in one process, as others cannot start (%s)", first_line(error))
        stack.close()
        return []
    return children
