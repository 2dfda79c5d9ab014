"""The orchestrator: it decides what runs where and when, and the workers compute.

reader -> target workers -> features -> drafter workers -> sum -> update
          (run ahead)       (bounded)   (fixed shares)     (fixed order)
"""

import logging
import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio
from anyio.abc import ObjectReceiveStream, ObjectSendStream, TaskGroup

from asyncdflash.errors import RunError
from asyncdflash.runtime import devices
from asyncdflash.runtime.crew import Crew, OutOfMemory, Worker

log = logging.getLogger(__name__)
T = TypeVar("T")

Micro = Sequence[Any]  # conversations
Extract = Callable[[Micro], list[Any]]  # a target's job: the features of each conversation


class Learner(Protocol):
    """A drafter worker's jobs. `optimiser.Shard` is the real one."""

    def learn(self, samples: Micro, features: Sequence[Any]) -> None:
        """Add one micro-batch's loss and gradients."""

    def reduce(self, shards: Any) -> tuple[float, float]:
        """Sum the owned gradients. Returns this learner's loss, and their squared norm."""

    def update(self, number: int, rate: float, gradient_scale: float) -> None:
        """Update the owned weights."""

    def refresh(self, shards: Any) -> None:
        """Take the other learners' new weights."""


@dataclass(frozen=True)
class Step:
    """One step's work for this process."""

    number: int
    shares: Sequence[Sequence[Micro]]  # for each drafter, its micro-batches
    weight: float  # what the summed loss and gradients are divided by
    rate: float
    facts: dict[str, Any] = field(default_factory=dict)  # for the log


@dataclass(frozen=True)
class Outcome:
    """What a step measured."""

    loss: float
    gradient_norm: float

    @property
    def finite(self) -> bool:
        """Whether the step was sound. One that is not changes no weight."""
        return math.isfinite(self.loss) and math.isfinite(self.gradient_norm)


@dataclass
class _Order:
    """A micro-batch whose features are on their way."""

    micro: Micro
    step: int
    ready: anyio.Event = field(default_factory=anyio.Event)
    features: list[Any] = field(default_factory=list)


def lookahead(targets: int, drafters: int) -> int:
    """How many micro-batches' features may exist per drafter: one in use, the rest on order."""
    return 1 + math.ceil(targets / drafters)


class Orchestrator:
    """Feeds features from the target workers to the drafter workers, and orders each update."""

    def __init__(
        self,
        crew: Crew,
        extractors: Sequence[Extract],
        learners: Sequence[Learner],
        clip: float,
        updates: int,
        on_event: Callable[..., None],
        total_loss: Callable[[float, int], Awaitable[float]] | None = None,
        joint_sum: Callable[[], None] | None = None,
    ) -> None:
        """Set up the workers' jobs.

        `total_loss` adds up the processes' losses. `joint_sum`, if given, sums all the replicas'
        gradients in one job. Otherwise each owner copies its own.
        """
        self._total_loss, self._joint_sum = total_loss, joint_sum
        self.updates = updates
        self._crew, self._learners, self._clip, self._on_event = crew, learners, clip, on_event
        self._extractors = dict(zip(crew.targets, extractors, strict=True))
        self._short_of_memory: set[Worker] = set()
        # Where every device has both roles, features never leave the device that made them.
        self._local = {w.device for w in crew.targets} == {w.device for w in crew.drafters}
        self._idle: dict[str | None, list[Worker]] = {}
        for worker in crew.targets:
            self._idle.setdefault(self._pool(worker), []).append(worker)
        self._free = {pool: anyio.Semaphore(len(idle)) for pool, idle in self._idle.items()}

    async def run(
        self,
        numbers: range,
        read: Callable[[int], Step],
        after: Callable[[Step, Outcome], Awaitable[None]],
    ) -> None:
        """Take these steps. `after` is awaited at each boundary, with the drafters at rest."""
        crew = self._crew
        ahead = lookahead(len(crew.targets), len(crew.drafters))
        room = [anyio.Semaphore(ahead) for _ in crew.drafters]
        send_steps, steps = anyio.create_memory_object_stream[Step](ahead)
        wanted = [anyio.create_memory_object_stream[_Order](math.inf) for _ in crew.drafters]
        placed = [anyio.create_memory_object_stream[_Order](math.inf) for _ in crew.drafters]

        async def read_ahead() -> None:
            for number in numbers:
                step = await crew.call(crew.reader, "reading", partial(read, number), number)
                for (send, _), share in zip(wanted, step.shares, strict=True):
                    for micro in share:
                        send.send_nowait(_Order(micro, number))
                await send_steps.send(step)

        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(read_ahead)
                for i, worker in enumerate(crew.drafters):
                    tasks.start_soon(
                        self._supply, tasks, worker, room[i], wanted[i][1], placed[i][0]
                    )
                for _ in numbers:
                    step = await steps.receive()
                    async with anyio.create_task_group() as shares:
                        for i, (_send, orders) in enumerate(placed):
                            shares.start_soon(self._learn, i, step, room[i], orders)
                    await after(step, await self._optimise(step))
                # Every order has been filled, so no job is abandoned.
                tasks.cancel_scope.cancel()
        finally:
            send_steps.close()
            steps.close()
            for send, receive in (*wanted, *placed):
                send.close()
                receive.close()

    async def features(self, micro: Micro, drafter: Worker, step: int | None) -> list[Any]:
        """Have the next free target compute features for `drafter`."""
        pool = self._pool(drafter)
        async with self._free[pool]:
            worker = self._idle[pool].pop(0)
            extract = self._extractors[worker]
            parts = await self._in_pieces(
                worker,
                "the target's pass",
                lambda part: extract(micro[part]),
                len(micro),
                step,
                True,
            )
            self._idle[pool].append(worker)
        return [features for part in parts for features in part]

    async def on_drafters(self, label: str, job: Callable[[Any], T], step: int | None) -> list[T]:
        """Run `job(learner)` on every drafter at once. The results are in the workers' order."""
        results: dict[int, T] = {}

        async def one(index: int, worker: Worker) -> None:
            work = partial(job, self._learners[index])
            results[index] = await self._crew.call(worker, label, work, step)

        async with anyio.create_task_group() as tasks:
            for index, worker in enumerate(self._crew.drafters):
                tasks.start_soon(one, index, worker)
        return [results[index] for index in sorted(results)]

    def _pool(self, worker: Worker) -> str | None:
        return worker.device if self._local else None

    async def _supply(
        self,
        tasks: TaskGroup,
        drafter: Worker,
        room: anyio.Semaphore,
        wanted: ObjectReceiveStream[_Order],
        placed: ObjectSendStream[_Order],
    ) -> None:
        async def fill(order: _Order) -> None:
            order.features = await self.features(order.micro, drafter, order.step)
            order.ready.set()

        async for order in wanted:
            # A target waits for room before its pass, or its own features would be unbounded.
            await room.acquire()
            tasks.start_soon(fill, order)
            await placed.send(order)

    async def _learn(
        self, index: int, step: Step, room: anyio.Semaphore, orders: ObjectReceiveStream[_Order]
    ) -> None:
        worker, learner = self._crew.drafters[index], self._learners[index]
        share = step.shares[index]
        for left in reversed(range(len(share))):
            order = await orders.receive()
            await order.ready.wait()

            def job(part: slice, order: _Order = order) -> None:
                learner.learn(order.micro[part], order.features[part])

            # The host waits for the device only when the share's last pass has been queued.
            size = len(order.micro)
            await self._in_pieces(worker, "the drafter's pass", job, size, step.number, not left)
            order.features = []
            room.release()

    async def _optimise(self, step: Step) -> Outcome:
        everyone, crew, label = self._learners, self._crew, "the gradient sum"
        if self._joint_sum:
            await crew.call(crew.drafters[0], label, self._joint_sum, step.number)
        unsummed = () if self._joint_sum else everyone
        sums = await self.on_drafters(label, lambda one: one.reduce(unsummed), step.number)
        loss, square = (sum(column) for column in zip(*sums, strict=True))
        if self._total_loss:
            loss = await self._total_loss(loss, step.number)
        outcome = Outcome(loss / step.weight, math.sqrt(square) / step.weight)
        if outcome.finite:
            self.updates += 1
            scale = min(1.0, self._clip / (outcome.gradient_norm + 1e-6)) / step.weight
            await self.on_drafters(
                "the update", lambda one: one.update(self.updates, step.rate, scale), step.number
            )
        await self.on_drafters("the weight copy", lambda one: one.refresh(everyone), step.number)
        return outcome

    async def _in_pieces(
        self,
        worker: Worker,
        label: str,
        job: Callable[[slice], T],
        size: int,
        step: int | None,
        settle: bool,
    ) -> list[T]:
        """Run a job on `size` conversations, halving it for as long as memory runs out."""
        results, parts = [], [slice(0, size)]
        while parts:
            part = parts.pop()
            try:
                work = partial(job, part)
                results.append(await self._crew.call(worker, label, work, step, settle=settle))
                continue
            except OutOfMemory as error:
                self._report_memory(worker, str(error), part.stop - part.start, step)
            await self._crew.call(worker, "freeing memory", devices.release_memory, step)
            middle = (part.start + part.stop) // 2
            if middle > part.start:
                parts += [slice(middle, part.stop), slice(part.start, middle)]
                continue
            try:
                # It may have been a neighbour's peak that left no room.
                results.append(await self._crew.alone(worker, label, work, step))
            except OutOfMemory as error:
                raise RunError(
                    f"{error}\nOne conversation does not fit by itself. Lower data.max_length or "
                    "train.anchors, set train.checkpoint_activations = true, or give the target "
                    "and the drafter a device each"
                ) from error.__cause__
        return results

    def _report_memory(self, worker: Worker, what: str, size: int, step: int | None) -> None:
        self._on_event("out_of_memory", worker=worker.name, in_step=step, conversations=size)
        if worker not in self._short_of_memory:
            self._short_of_memory.add(worker)
            log.warning(
                "%s\nReplaying in smaller micro-batches, with the same result. If metrics.jsonl "
                "shows this often, lower train.micro_tokens",
                what,
            )
