"""What happens around each step: reading it, logging it, measuring, and checkpointing."""

import itertools
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import anyio
import numpy as np
from anyio.abc import TaskGroup
from torch import Tensor

from asyncdflash.config import TrainConfig
from asyncdflash.data.steps import Steps, share_out
from asyncdflash.errors import Interrupted, RunError
from asyncdflash.files import sync
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.outputs.checkpoint import FEATURE_SCALE, Divergence, Record
from asyncdflash.outputs.figures import Figures
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.metrics import Metrics
from asyncdflash.outputs.results import Summary
from asyncdflash.plan.planner import Plan
from asyncdflash.plan.schedule import Schedule
from asyncdflash.progress import Phase, phase
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.orchestrator import Outcome, Step
from asyncdflash.runtime.signals import Signals
from asyncdflash.training.assembly import Assembly
from asyncdflash.training.clock import Stretches
from asyncdflash.training.holdout import HeldOut
from asyncdflash.training.measure import Measurer
from asyncdflash.training.monitor import Monitor, Timeline
from asyncdflash.training.optimiser import Shard
from asyncdflash.training.start import Start

log = logging.getLogger(__name__)

MOST_SKIPS_IN_A_ROW = 5
MOST_FAILURES_IN_A_ROW = 3  # of checkpoints
_MEASUREMENTS, _LEAST_STEPS_BETWEEN = 5, 25


def read_step(plan: Plan, steps: Steps, schedule: Schedule, cluster: Cluster, number: int) -> Step:
    """This process's part of a step. Every process works the whole step out in the same way."""
    recipe, placement, size = plan.config, plan.placement, cluster.size
    missing = schedule.missing_slots(number)
    samples = [replace(sample, missing_slots=missing) for sample in steps.samples(number)]
    block_size = plan.drafter.drafted + 1 - missing
    # Shorter blocks leave room for more of them.
    room = placement.shapes.slots // (plan.drafter.block_size - missing)
    budget = replace(placement.budget, anchors=room)
    shares = share_out(samples, size * len(placement.drafters), budget, plan.costs.anchor_cost)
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
        weight=float(slots.sum(0) @ recipe.objective.shares()[: block_size - 1]),
        rate=schedule.rate(number),
        facts=facts | ({"slots_by_rank": slots.sum(1).tolist()} if size > 1 else {}),
    )


class Loop:
    """Takes a run's steps, and does all that comes between them."""

    def __init__(
        self,
        assembly: Assembly,
        start: Start,
        held_out: HeldOut,
        metrics: Metrics,
        summary: Summary,
        signals: Signals,
    ) -> None:
        """The loop goes on from the step that `summary` names, and keeps `summary` current."""
        self._assembly, self._steps, run = assembly, start.dataset.steps, start.run
        self._start, self._schedule = start, start.schedule
        self._metrics, self._summary = metrics, summary
        self._signals, self._cluster = signals, assembly.cluster
        crew, recipe = assembly.crew, assembly.plan.config
        self._crew = crew
        self.orchestrator = assembly.orchestrator(summary.steps - summary.skipped_steps, self.event)
        processes = recipe.workers.processes or 1
        self._monitor = Monitor(crew.targets, crew.drafters, start.plan.gpus, processes)
        self._timeline = Timeline(run.timeline, crew.workers) if recipe.train.timeline else None
        self._saver = Saver(crew, run, recipe.train, self.event)
        self._measurer = Measurer(assembly, self.orchestrator, start, held_out)
        self._spec = assembly.shards[0].replica.spec
        self._divergence: Divergence | None = Divergence(self._spec, start.identity)
        self._skips = 0
        self._measuring = self._paused = 0.0  # seconds: of the latest pause, and of them all

    def _periods(self, step: int) -> list[int]:
        """Every so many steps, there is a measurement and a checkpoint."""
        train, leg = self._assembly.plan.config.train, self._schedule.leg(step)
        every = train.holdout_every
        if every is None:
            every = max(math.ceil((leg.total - leg.origin) / _MEASUREMENTS), _LEAST_STEPS_BETWEEN)
        return [*filter(None, (train.checkpoint_every, every * bool(self._start.dataset.held_out)))]

    def event(self, name: str, **facts: Any) -> None:
        """Add an event to metrics.jsonl."""
        self._summary.out_of_memory_replays += name == "out_of_memory"
        entry = {"event": name, "after_step": self._summary.steps, "time": time.time()}
        self._metrics.add(entry | facts)

    async def measure_other_weights(self) -> float:
        """In the leader, the figure of weights that are only a bar for the first weights."""
        length = await self._measurer.of_other_weights()
        await self._assembly.exchange(self._cluster.barrier, 0, slow=True)
        return length

    async def measure_first_weights(self, feature_scale: Tensor, bar: float) -> bool:
        """Measure the drafter before step 1, and say if it is over the bar. Every process must."""
        self._feature_scale = feature_scale
        began, over = time.monotonic(), True
        figures, by_slot = await self._measurer.held_out(0)
        if figures.acceptance_length is not None:  # Only the leader measures.
            self._measuring = time.monotonic() - began
            self._summary.initial_acceptance_length = figures.acceptance_length
            self.event("initial", **vars(figures), by_slot=by_slot)
            over = figures.acceptance_length > round(bar, 4)
            if over and (first := self._measurer.at_first):
                record = Record(0, 0, to_json(self._spec), verifications=first, **vars(figures))
                await self._checkpoint(record, logged=True, writes=None)
        return await self._assembly.exchange(partial(self._cluster.from_leader, over), 0, slow=True)

    async def run(self, feature_scale: Tensor, started: float) -> None:
        """Take the remaining steps. `started` is when this invocation of `train` began."""
        self._feature_scale, self._started = feature_scale, started
        self._crew.on_job = self._timeline.add if self._timeline else None
        start, schedule, summary = self._start, self._schedule, self._summary
        size = start.plan.costs.checkpoint_bytes
        stretches = Stretches(start.clock, schedule, self._steps.total, size)
        self._last_step = time.monotonic()
        with phase("training", schedule.total, "steps", summary.steps) as progress:
            async with anyio.create_task_group() as writes:
                read = partial(read_step, self._assembly.plan, self._steps, schedule, self._cluster)
                after = partial(self._after, writes, progress)
                while (done := summary.steps) < schedule.total:
                    end = stretches.next_end(done) if start.timed else schedule.total
                    steps = range(done + 1, await self._agreed(end) + 1)
                    began = time.monotonic() - self._paused
                    await self.orchestrator.run(steps, read, after)
                    if summary.steps < schedule.total:
                        await self._move_the_end(stretches, steps, began)
                        progress.total = schedule.total

    async def _agreed(self, number: int) -> int:
        """The leader's number, which its clock may have decided."""
        if not self._start.timed:
            return number
        job = partial(self._cluster.from_leader, number)
        return await self._assembly.exchange(job, self._summary.steps)

    async def _move_the_end(self, stretches: Stretches, steps: range, began: float) -> None:
        """Fit the steps that are left to the time, and store that before any of them is taken."""
        schedule, done = self._schedule, steps[-1]
        seconds = time.monotonic() - self._paused - began
        pauses = sum((schedule.total - done) // every for every in self._periods(done + 1))
        total = await self._agreed(stretches.total(steps, seconds, self._measuring, pauses))
        if total != schedule.total:
            schedule.end_at(total, done)
        await self._crew.call(self._crew.recorder, "logging", self._start.save_schedule, done)

    async def _after(
        self, writes: TaskGroup, progress: Phase, step: Step, outcome: Outcome
    ) -> None:
        announce = self._note(step, outcome, progress)
        number = step.number
        last = number == self._schedule.total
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
        planned = last or any(number % every == 0 for every in self._periods(number))
        if not (planned or signal or overdue):
            return
        began = time.monotonic()
        if cluster.leads:
            # Only planned ones are measured, so that the best is the same however the run went.
            record = await self._describe(step, measure=planned)
            await self._checkpoint(record, logged, None if last or signal else writes)
        # The others wait here, so that they neither take the pause for a hang nor exit first.
        await exchange(cluster.barrier, number, slow=True)
        self._paused += (pause := time.monotonic() - began)
        self._measuring = pause if planned else self._measuring
        if signal and not last:
            raise Interrupted(signal, f"step {number} is saved; run the same command to go on")

    async def _describe(self, step: Step, measure: bool) -> Record:
        number, memorised = step.number, None
        figures = Figures(initial_acceptance_length=self._measurer.initial)
        if measure:
            figures, by_slot = await self._measurer.held_out(number)
        if figures.acceptance_length is not None:
            self._summary.take_figures(figures)
            last = number == self._schedule.total
            deep = {"by_position": await self._measurer.by_position(number)} if last else {}
            self.event("holdout", **vars(figures), by_slot=by_slot, **deep)
            await self._record()
            if last:
                memorised = await self._measurer.memorised(number)
        return Record(
            number,
            self.orchestrator.updates,
            to_json(self._spec),
            memorised=memorised,
            place=list(self._steps.place(number)),
            **vars(figures),
        )

    async def _checkpoint(self, record: Record, logged: bool, writes: TaskGroup | None) -> None:
        """Copy the drafter's state, and save it among the `writes`, or with none at once."""
        await self._saver.take_turn(final=not writes)
        step, tensors = record.step, {FEATURE_SCALE: self._feature_scale}
        parts = await self.orchestrator.on_drafters("the checkpoint copy", Shard.snapshot, step)
        for part in parts:
            # Before the first step there are no moments to keep.
            tensors |= {k: v for k, v in part.items() if step or k.startswith("weights/")}
        if writes:
            writes.start_soon(self._saver.save, record, tensors, logged, False)
        else:
            await self._saver.save(record, tensors, logged, final=True)
            await self._record()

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
        diverged = None
        if self._divergence and outcome.finite:
            self._divergence.add(entry)
            if (trouble := self._divergence.trouble) and trouble.diverged:
                diverged, self._divergence = trouble.reason, None  # so that it is said once

        def announce() -> None:
            extra = {"step": step.number} if outcome.finite else {}
            log.log(level, "step=%d/%d %s", step.number, self._schedule.total, text, extra=extra)
            if diverged:
                log.warning(
                    "the run is diverging: %s. Unless it recovers, lower train.lr", diverged
                )
            progress.advance(note=text, quietly=True)

        return announce

    async def _record(
        self, announce: Callable[[], None] = lambda: None, sample: bool = False
    ) -> bool:
        def job() -> bool:
            announce()
            if sample:
                self.event("monitor", **self._monitor.sample())
            if self._timeline:
                self._timeline.flush()
            return self._metrics.flush()

        return await self._crew.call(self._crew.recorder, "logging", job, self._summary.steps)


class Saver:
    """Writes a run's checkpoints, one at a time."""

    def __init__(
        self, crew: Crew, run: RunFolder, train: TrainConfig, on_event: Callable[..., None]
    ) -> None:
        self._crew, self._run, self._train, self._on_event = crew, run, train, on_event
        self._turn = anyio.Semaphore(1)
        self._failures = 0
        self._told_of_slow_disk = False
        self._last = time.monotonic()

    @property
    def overdue(self) -> bool:
        """Whether `train.checkpoint_minutes` have passed, and no checkpoint is being written."""
        minutes = (time.monotonic() - self._last) / 60
        return 0 < self._train.checkpoint_minutes <= minutes and bool(self._turn.value)

    async def take_turn(self, final: bool) -> None:
        """Wait for the last `save` to end, so that the host never holds two snapshots."""
        if not (self._turn.value or final or self._told_of_slow_disk):
            self._told_of_slow_disk = True
            log.warning(
                "waiting for the last checkpoint to be written; raise train.checkpoint_every"
            )
        await self._turn.acquire()
        self._last = time.monotonic()

    async def save(
        self, record: Record, tensors: dict[str, Tensor], logged: bool, final: bool
    ) -> None:
        """Write a checkpoint. A failure ends the run if it is `final`, or keeps happening."""
        checkpoints, crew = self._run.checkpoints, self._crew

        def write() -> str | None:
            # A checkpoint ahead of the log would leave a gap in it after a resume.
            if not logged:
                return "metrics.jsonl cannot be written"
            try:
                sync(self._run.metrics)
                checkpoints.save(record, tensors, self._train.keep_checkpoints)
            except OSError as error:
                return error.strerror or str(error)
            return None

        trouble = await crew.call(crew.writer, "the checkpoint", write, record.step, slow=True)
        self._turn.release()
        self._failures = self._failures + 1 if trouble else 0
        self._on_event("checkpoint", of_step=record.step, error=trouble)
        if trouble:
            saved = await crew.call(crew.writer, "the checkpoint", checkpoints.steps, record.step)
            left = f"That of step {saved[-1]} is whole" if saved else "No step is saved yet"
            message = (
                f"cannot write the checkpoint of step {record.step} to {checkpoints.folder}: "
                f"{trouble}. {left}"
            )
            then = "go on" if saved else "start again"
            if final or self._failures >= MOST_FAILURES_IN_A_ROW:
                raise RunError(f"{message}; make room, and run the same command to {then}")
            log.warning("%s; make room, and training will save at the next one", message)
