"""The processes of a run, whoever started them. With one process, every exchange here is a no-op.

All of it is torch.distributed: gloo for small values and for start-up, and one group per drafter
worker for the gradients. Values cross as JSON, never as pickles.
"""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import orjson
import torch
import torch.distributed as dist
from torch import Tensor

from asyncdflash.errors import InputError, RunError, first_line
from asyncdflash.files import as_text
from asyncdflash.runtime.devices import visible_names
from asyncdflash_cache import Cache, key_of

log = logging.getLogger(__name__)

# Where the processes meet, as a URL of torch.distributed, if not where torchrun says.
MEETING_PLACE = "ASYNCDFLASH_MEETING_PLACE"
_JOIN = timedelta(minutes=10)
# The watchdog bounds every wait in a step. The leader may write answers for days before that.
_PATIENCE = timedelta(days=14)
_CHUNK_BYTES = 2**26


class Echo(RunError):
    """A process stops because another has failed, whose own error says more."""

    def __init__(self, message: str, status: int = RunError.status) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    """This process's place among those of a run, and its exchanges with the others."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, 0
        self._control = dist.new_group(timeout=_PATIENCE) if size > 1 else None
        self._gradient_groups: list[Any] = []

    @property
    def leads(self) -> bool:
        """Whether this process writes the run's folder."""
        return self.rank == self.leader

    def elect(self, merit: int) -> None:
        """Make the process with the highest merit the leader."""
        merits = self.gather(merit)
        self.leader = merits.index(max(merits))

    def gather(self, value: Any) -> list[Any]:
        """Every process's value, in the order of their ranks."""
        if self.size == 1:
            return [value]
        text = orjson.dumps(as_text(value))
        (longest,) = self.highest([len(text)])
        parts = list(torch.empty(self.size, longest, dtype=torch.uint8))
        self._call(dist.all_gather, parts, _tensor(text.ljust(longest)))
        return [orjson.loads(part.numpy().tobytes()) for part in parts]

    def from_leader(self, value: Any) -> Any:
        """The leader's value, in every process."""
        return self.gather(value if self.leads else None)[self.leader]

    def highest(self, numbers: Sequence[int]) -> list[int]:
        """For each of these numbers, the highest that any process has."""
        tensor = torch.tensor(numbers)
        self._call(dist.all_reduce, tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def total(self, number: float) -> float:
        """The sum of every process's number."""
        tensor = torch.tensor(number, dtype=torch.float64)
        self._call(dist.all_reduce, tensor)
        return tensor.item()

    def barrier(self) -> None:
        """Wait until every process has come here."""
        self._call(dist.barrier)

    def agree(self, fields: Mapping[str, Any]) -> None:
        """Stop every process unless all have the same fields."""
        first, *others = self.gather(dict(fields))
        for rank, other in enumerate(others, 1):
            differences = [
                f"{key} is {other.get(key)} in process {rank}, and {first.get(key)} in process 0"
                for key in first | other
                if first.get(key) != other.get(key)
            ]
            if differences:
                raise InputError(
                    "the processes differ; start them all with the same versions, config and "
                    "data:\n  " + "\n  ".join(differences)
                )

    @contextmanager
    def together(self) -> Iterator[None]:
        """If any process fails inside this, all stop, with its message and status."""
        try:
            yield
        except Exception as error:
            status = getattr(error, "status", 1)
            with suppress(RunError):
                self.gather([status, str(error) if hasattr(error, "status") else first_line(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                status = InputError.status if failure[0] == InputError.status else RunError.status
                raise Echo(f"in process {rank}: {failure[1]}", status)

    def share_tensors(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The leader's float32 tensors, on every host."""
        shapes = self.from_leader({name: list(tensor.shape) for name, tensor in tensors.items()})
        if not self.leads:
            tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
        for name in shapes:
            self._call(dist.broadcast, tensors[name], self.leader)
        return tensors

    def share_file(self, path: Path) -> None:
        """The leader's `path` is copied to every other process's."""
        if self.size == 1:
            return
        size = self.from_leader(self.leads and path.stat().st_size)
        with path.open("rb" if self.leads else "wb") as file:
            for start in range(0, size, _CHUNK_BYTES):
                length = min(_CHUNK_BYTES, size - start)
                chunk = _tensor(file.read(length) if self.leads else bytes(length))
                self._call(dist.broadcast, chunk, self.leader)
                if not self.leads:
                    file.write(chunk.numpy().data)

    def send(self, content: bytes, rank: int) -> None:
        """Send bytes to one process, which must call `receive`."""
        self._call(dist.send, torch.tensor([len(content)]), rank)
        if content:
            self._call(dist.send, _tensor(content), rank)

    def receive(self, rank: int) -> bytes:
        """The bytes that one process sends to this one."""
        length = torch.tensor([0])
        self._call(dist.recv, length, rank)
        content = torch.empty(int(length), dtype=torch.uint8)
        if len(content):
            self._call(dist.recv, content, rank)
        return content.numpy().tobytes()

    def open_gradient_groups(self, drafters: int, backend: str) -> None:
        """Make a group for each drafter, since drafter i owns the same tensors everywhere."""
        if self.size > 1:
            groups = (dist.new_group(backend=backend, timeout=_PATIENCE) for _ in range(drafters))
            self._gradient_groups = list(groups)

    def sum_gradients(self, drafter: int, gradients: Tensor) -> None:
        """Add up, in place, the gradients that this drafter owns in every process."""
        if self.size > 1 and gradients.numel():
            self._call(dist.all_reduce, gradients, group=self._gradient_groups[drafter])

    def _call(self, collective: Callable[..., Any], *arguments: Any, group: Any = None) -> None:
        if self.size == 1:
            return
        try:
            _interruptibly(lambda: collective(*arguments, group=group or self._control))
        except RuntimeError as error:
            raise Echo(
                f"process {self.rank} lost contact with another, whose own log says why "
                f"({first_line(error)}); start the run again to resume it"
            ) from error


@contextmanager
def joined() -> Iterator[Cluster]:
    """The cluster that torchrun's variables describe, or this process alone."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield Cluster()
        return
    try:
        _interruptibly(_meet)
        cluster = Cluster(dist.get_rank(), dist.get_world_size())
    except (RuntimeError, ValueError) as error:
        raise RunError(
            f"WORLD_SIZE is set, but the processes could not meet: {first_line(error)}"
        ) from error
    yield cluster
    # Not after a failure, when a worker may still be waiting in a collective.
    dist.destroy_process_group()


def _meet() -> None:
    """torchrun keeps its store over a restart, and with it the addresses of dead processes.

    So each attempt gets a prefix of its own. Process 0 gives it out against a fresh token from
    each of the others, since restart counts can differ between machines.
    """
    url = os.environ.get(MEETING_PLACE, "env://")
    store, rank, size = next(dist.rendezvous(url, timeout=_JOIN))
    token, deadline = uuid.uuid4().hex, time.monotonic() + _JOIN.total_seconds()
    if rank:
        store.set(f"asyncdflash/token/{rank}", token)
        prefix = store.get(f"asyncdflash/prefix/{token}").decode()
        store.add(f"{prefix}/joined", 1)
    else:
        prefix = token
        while store.add(f"{prefix}/joined", 0) < size - 1:
            if time.monotonic() > deadline:
                raise RuntimeError(f"not all {size} arrived within {_JOIN}")
            for theirs in store.multi_get([f"asyncdflash/token/{r}" for r in range(1, size)]):
                store.set(f"asyncdflash/prefix/{theirs.decode()}", prefix)
            time.sleep(0.05)
    store = dist.PrefixStore(prefix, store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=_JOIN)


def processes_started_here() -> int | None:
    """How many processes torchrun or its like has started on this machine, if one has."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        return int(os.environ["LOCAL_WORLD_SIZE"])
    return None if int(os.environ.get("WORLD_SIZE", 1)) == 1 else 1


def claim_gpus() -> None:
    """Give each of torchrun's processes its share of the machine's GPUs, numbered from cuda:0.

    It must come before CUDA starts, which reads CUDA_VISIBLE_DEVICES only once.
    """
    processes = processes_started_here() or 1
    if processes == 1 or not (names := visible_names()):
        return
    each, left_over = divmod(len(names), processes)
    if left_over:
        raise InputError(
            f"{len(names)} GPUs cannot be shared evenly by {processes} processes; change "
            "--nproc-per-node or CUDA_VISIBLE_DEVICES"
        )
    first = int(os.environ["LOCAL_RANK"]) * each
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(names[first : first + each])


def _tensor(content: bytes) -> Tensor:
    return torch.frombuffer(bytearray(content), dtype=torch.uint8)


def _interruptibly(wait: Callable[[], Any]) -> None:
    """Wait on another thread, since Python takes no signal while its main one is in torch."""
    if threading.current_thread() is not threading.main_thread():
        wait()
        return
    outcome: Future[Any] = Future()

    def serve() -> None:
        try:
            outcome.set_result(wait())
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=serve, name="network", daemon=True).start()
    outcome.result()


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
