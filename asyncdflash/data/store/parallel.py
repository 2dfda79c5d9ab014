"""Packing batches in worker processes, since rendering a chat template holds the GIL.

Workers are fresh interpreters, not forks of a process that may hold threads and CUDA, and they
never import the caller's script. Each reads from a pipe and ends when it closes, so none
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
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.store.pack import Packed, Packer

log = logging.getLogger(__name__)

# About as much work as starting a worker takes, so that small data never pays for one.
BATCHES_BEFORE_WORKERS = 64
# Each holds a tokenizer, and the tokenizer's own threads use the remaining cores.
MOST_WORKERS = 3
WORKERS_MIB = 500  # for all of them together

_START = (
    "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); "
    # Without torch, transformers starts in a fraction of the time and memory.
    "sys.modules['torch'] = None; "
    "from asyncdflash.data.store.parallel import serve; serve()"
)


def pack_all(
    batches: Iterator[list[Conversation]], packer: Packer
) -> Generator[Packed, None, None]:
    """In the order of `batches`."""
    yield from map(packer, itertools.islice(batches, BATCHES_BEFORE_WORKERS))
    if (following := next(batches, None)) is None:
        return
    batches = itertools.chain([following], batches)
    with ExitStack() as stack:
        workers = _start(packer, stack)
        if not workers:
            yield from map(packer, batches)
            return
        # One batch a worker at a time: it never writes while we do, so no full pipe deadlocks.
        busy: deque[_Worker] = deque()
        for worker, batch in zip(itertools.cycle(workers), batches):
            done = busy.popleft().receive() if len(busy) == len(workers) else None
            worker.send(batch)
            busy.append(worker)
            if done:
                yield done
        for worker in busy:
            yield worker.receive()


def worker_count(tokenizer_bytes: int) -> int:
    """Zero where there is room for only one, which would gain nothing."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Roughly the interpreter, and the tokenizer once it is loaded.
    each_mib = 100 + 22 * tokenizer_bytes // 2**20
    count = min(cores or 1, MOST_WORKERS, WORKERS_MIB // each_mib)
    return count if count > 1 else 0


def serve() -> None:
    """A worker's whole life."""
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


class _Worker:
    def __init__(self) -> None:
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", _START],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"TRANSFORMERS_VERBOSITY": "error", "OPENBLAS_NUM_THREADS": "1"},
            process_group=0,  # Ctrl-C is for the parent, which then ends its workers
        )
        assert self.process.stdin and self.process.stdout
        self.requests, self.replies = self.process.stdin, self.process.stdout
        self.send(sys.path)

    def send(self, value: Any) -> None:
        with suppress(BrokenPipeError):  # `receive` reports the death
            pickle.dump(value, self.requests)
            self.requests.flush()

    def receive(self) -> Any:
        try:
            reply = pickle.load(self.replies)
        except (EOFError, pickle.UnpicklingError):
            status = self.process.wait()
            raise RunError(f"a tokenising process ended with status {status}") from None
        if isinstance(reply, Error):
            raise reply
        return reply

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        self.replies.close()
        with suppress(BrokenPipeError):
            self.requests.close()


def _start(packer: Packer, stack: ExitStack) -> list[_Worker]:
    try:
        pickled = pickle.dumps(packer)
        count = worker_count(len(pickled))
        workers = [stack.enter_context(closing(_Worker())) for _ in range(count)]
        for worker in workers:
            worker.send(pickled)
        for worker in workers:
            worker.receive()
    except Exception as error:  # a tokenizer with its own code may not survive the journey
        log.warning("tokenising in one process, as workers cannot start (%s)", first_line(error))
        stack.close()
        return []
    return workers
