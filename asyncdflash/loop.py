"""What happens around each step: reading it, logging it, measuring, and checkpointing."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import anyio
import numpy as np
from anyio.abc import TaskGroup
from torch import Tensor

from asyncdflash.assembly import Assembly
from asyncdflash.checkpoint import FEATURE_SCALE, Record
from asyncdflash.data.batch import slot_weights
from asyncdflash.data.steps import Sample, Steps, share_out
from asyncdflash.errors import Interrupted, RunError
from asyncdflash.holdout import acceptance_length
from asyncdflash.metrics import Metrics
from asyncdflash.model.folder import to_json
from asyncdflash.optimiser import Shard, learning_rate
from asyncdflash.plan import Plan
from asyncdflash.progress import Phase, phase
from asyncdflash.run_folder import RunFolder, Summary
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.runtime.monitor import Monitor
from asyncdflash.runtime.orchestrator import Outcome, Step
from asyncdflash.runtime.signals import Signals
from asyncdflash.runtime.timeline import Timeline
from asyncdflash.saver import Saver

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 5


def read_step(plan: Plan, steps: Steps, cluster: Cluster, number: int) -> Step:
    """Every process works the whole step out, and keeps its own shares."""
    train, layout, block_size = plan.config.train, plan.layout, plan.drafter.block_size
    assert train.gamma and train.lr
    samples, size = steps.samples(number), cluster.size
    shares = share_out(samples, size * len(layout.drafters), layout.budget, plan.sizes.anchor_cost)
    slots = np.zeros((size, block_size - 1), np.int64)
    for replica, share in enumerate(shares):
        for sample in itertools.chain(*share):
            slots[replica % size] += sample.trained(block_size).sum(0)
    facts: dict[str, Any] = {
        "epoch": steps.epoch(number),
        "conversations": len(samples),
        "tokens": sum(len(sample.tokens) for sample in samples),
        "slots": int(slots.sum()),
    }
    return Step(
        number,
        shares[cluster.rank :: size],
        weight=float(slots.sum(0) @ slot_weights(block_size, train.gamma)),
        rate=learning_rate(number, steps.total, train.lr, train.lr_warmup),
        facts=facts | ({"slots_by_rank": slots.sum(1).tolist()} if size > 1 else {}),
    )


class Loop:
    def __init__(
        self,
        assembly: Assembly,
        steps: Steps,
        held_out: Sequence[Sample],
        run: RunFolder,
        metrics: Metrics,
        summary: Summary,
        signals: Signals,
    ) -> None:
        """It keeps `summary` current, and goes on from the step that `summary` names."""
        self._assembly, self._steps, self._held_out = assembly, steps, held_out
        self._metrics, self._summary = metrics, summary
        self._signals, self._cluster = signals, assembly.cluster
        self._crew, self._train = assembly.crew, assembly.plan.config.train
        crew = self._crew
        self.orchestrator = assembly.orchestrator(summary.steps - summary.skipped_steps, self.event)
        self._monitor = Monitor(crew.targets, crew.drafters, assembly.plan.cards)
        self._timeline = Timeline(run.timeline, crew.workers) if self._train.timeline else None
        self._saver = Saver(crew, run, self._train, self.event)
        self._skips = 0

    def event(self, name: str, **facts: Any) -> None:
        self._summary.out_of_memory_replays += name == "out_of_memory"
        entry = {"event": name, "after_step": self._summary.steps, "time": time.time()}
        self._metrics.add(entry | facts)

    async def run(self, feature_scale: Tensor, started: float) -> None:
        self._feature_scale, self._started = feature_scale, started
        self._crew.on_job = self._timeline.add if self._timeline else None
        done, total = self._summary.steps, self._steps.total
        self._last_step = time.monotonic()
        with phase("training", total, "steps", done) as progress:
            async with anyio.create_task_group() as writes:
                read = partial(read_step, self._assembly.plan, self._steps, self._cluster)
                after = partial(self._after, writes, progress)
                await self.orchestrator.run(range(done + 1, total + 1), read, after)

    async def _after(
        self, writes: TaskGroup, progress: Phase, step: Step, outcome: Outcome
    ) -> None:
        announce = self._note(step, outcome, progress)
        number, train = step.number, self._train
        last = number == self._steps.total
        logged = await self._record(announce, sample=last or self._monitor.due)
        if self._skips >= MOST_SKIPS_IN_A_ROW or (last and not self.orchestrator.updates):
            raise RunError(
                f"the loss or its gradients were not finite in {self._skips} steps in a row, up to "
                f"step {number}; none reached the weights. Start again with a lower train.lr, or "
                'with target.dtype = "float32"'
            )
        cluster, exchange = self._cluster, self._assembly.exchange
        wishes = [self._signals.received or 0, int(cluster.leads and self._saver.overdue)]
        signal, overdue = await exchange(partial(cluster.highest, wishes), number)
        by_steps = train.checkpoint_every and number % train.checkpoint_every == 0
        if not (last or signal or by_steps or overdue):
            return
        if cluster.leads:
            await self._checkpoint(writes, number, logged, stopping=bool(signal) and not last)
        # Or the others would take the leader's pause for a hang, or end it by ending first.
        await exchange(cluster.barrier, number, slow=True)
        if signal and not last:
            raise Interrupted(signal, f"step {number} is saved; run the same command to go on")

    async def _checkpoint(
        self, writes: TaskGroup, number: int, logged: bool, stopping: bool
    ) -> None:
        final = stopping or number == self._steps.total
        acceptance = None if stopping else await self._measure(number)
        spec = self._assembly.shards[0].replica.spec
        record = Record(number, self.orchestrator.updates, to_json(spec), acceptance)
        await self._saver.take_turn(final)
        tensors = {FEATURE_SCALE: self._feature_scale}
        for part in await self.orchestrator.on_drafters(
            "the checkpoint copy", Shard.snapshot, number
        ):
            tensors |= part
        if final:
            await self._saver.save(record, tensors, logged, final)
            await self._record(lambda: None, sample=False)
        else:
            writes.start_soon(self._saver.save, record, tensors, logged, final)

    def _note(self, step: Step, outcome: Outcome, progress: Phase) -> Callable[[], None]:
        """Count the step. Returns the job that tells the user, since a terminal can block."""
        summary, now = self._summary, time.monotonic()
        seconds, self._last_step = now - self._last_step, now
        summary.steps = step.number
        if summary.seconds_to_first_step is None:
            summary.seconds_to_first_step = round(now - self._started, 2)
        entry = {"step": step.number, **step.facts, "time": time.time(), "seconds": seconds}
        if outcome.finite:
            self._skips = 0
            entry |= {"loss": outcome.loss, "grad_norm": outcome.gradient_norm, "lr": step.rate}
            level = logging.INFO
            text = f"loss={outcome.loss:.4f} tok/s={entry['tokens'] / seconds:.0f}"
        else:
            self._skips += 1
            summary.skipped_steps += 1
            entry["event"] = "skipped"
            level, text = logging.WARNING, "skipped: the loss or its gradients are not finite"
        self._metrics.add(entry)

        def announce() -> None:
            extra = {"step": step.number} if outcome.finite else {}
            log.log(level, "step=%d/%d %s", step.number, self._steps.total, text, extra=extra)
            progress.advance(note=text, quietly=True)

        return announce

    async def _record(self, announce: Callable[[], None], sample: bool) -> bool:
        def job() -> bool:
            announce()
            if sample:
                self.event("monitor", **self._monitor.sample())
            if self._timeline:
                self._timeline.flush()
            return self._metrics.flush()

        return await self._crew.call(self._crew.recorder, "logging", job, self._summary.steps)

    async def _measure(self, number: int) -> float | None:
        """The held-out acceptance length of the weights as they are now."""
        drafters, guesses = self._crew.drafters, []

        async def share(index: int) -> None:
            worker, replica = drafters[index], self._assembly.shards[index].replica
            for sample in self._held_out[index :: len(drafters)]:
                (features,) = await self.orchestrator.features([sample], worker, number)
                job = partial(replica.guess, sample, features)
                guesses.append(await self._crew.call(worker, "the held-out pass", job, number))

        if not self._held_out:
            return None
        async with anyio.create_task_group() as tasks:
            for index in range(len(drafters)):
                tasks.start_soon(share, index)
        length = self._summary.acceptance_length = round(acceptance_length(guesses), 4)
        self.event("holdout", acceptance_length=length)
        await self._record(
            partial(log.info, "held-out acceptance length %.2f after step %d", length, number),
            False,
        )
        return length
