"""This module packs batches in child processes, since rendering a chat template holds the GIL.

The children are fresh interpreters, not forks of a process that may hold threads and CUDA, and
they never import the caller's script. Each reads from a pipe and ends when it closes, so none
outlives this process however it dies.
"""

import itertools
import logging
import os
import pickle
import signal
import subprocess
import sys
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing, suppress
from typing import Any

from asyncdflash.base.errors import Error, RunError, first_line
from asyncdflash.base.process import start_module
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
        # A child has one batch at a time. If both sides wrote at once, full pipes could deadlock.
        busy: deque[_Child] = deque()
        for child, batch in zip(itertools.cycle(children), batches):
            done = busy.popleft().receive() if len(busy) == len(children) else None
            child.send(batch)
            busy.append(child)
            if done:
                yield done
        for child in busy:
            yield child.receive()


def child_count(tokenizer_bytes: int) -> int:
    """Return how many children the cores and memory allow. One gains nothing, so it gives 0."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Roughly the interpreter, and the tokenizer once it is loaded.
    each_mib = 100 + 22 * tokenizer_bytes // 2**20
    count = min(cores or 1, MOST_CHILDREN, CHILDREN_MIB // each_mib)
    return count if count > 1 else 0


def _serve() -> None:
    """Run as a child: receive the pickled packer, then pack batches until the input closes."""
    # Without torch, transformers starts in a fraction of the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # so that a library's print cannot corrupt a reply
    packer = None
    while True:
        reply: Packed | Error | None = None
        try:
            request = pickle.load(sys.stdin.buffer)
        except (EOFError, pickle.UnpicklingError):
            return
        try:
            if packer is None:
                packer = pickle.loads(request)
            else:
                reply = packer(request)
        except Exception as error:
            failure = RunError(f"tokenising failed ({first_line(error)})")
            reply = error if isinstance(error, Error) else failure
        pickle.dump(reply, replies)
        replies.flush()


class _Child:
    """This is the parent's end of one process that packs batches."""

    def __init__(self) -> None:
        variables = {"TRANSFORMERS_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"}
        self.process = start_module(__name__, variables=variables, stdout=subprocess.PIPE)
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout

    def send(self, value: Any) -> None:
        """Send the child its next request."""
        with suppress(BrokenPipeError):  # `receive` reports the death
            pickle.dump(value, self.requests)
            self.requests.flush()

    def receive(self) -> Any:
        """Wait for the child's reply, and raise it if it is an error."""
        try:
            reply = pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            raise RunError(f"a tokenising process ended with status {status}") from None
        if isinstance(reply, Error):
            raise reply
        return reply

    def close(self) -> None:
        """Kill the child and close its pipes."""
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


def _start(packer: Packer, stack: ExitStack) -> list[_Child]:
    """Start the children and give each the packer. Return none if any of them fails."""
    try:
        pickled = pickle.dumps(packer)
        count = child_count(len(pickled))
        children = [stack.enter_context(closing(_Child())) for _ in range(count)]
        for child in children:
            child.send(pickled)
        for child in children:
            child.receive()
    except Exception as error:  # a tokenizer with its own code may fail to pickle or to load
        log.warning("tokenising in one process, as others cannot start (%s)", first_line(error))
        stack.close()
        return []
    return children


if __name__ == "__main__":
    _serve()
