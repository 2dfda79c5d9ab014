"""Our step on a workload: through the orchestrator, or in a plain loop on one thread."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import anyio
import torch

from asyncdflash.model.drafter.initial import initial_weights
from asyncdflash.outputs.checkpoint import FEATURE_SCALE
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.training import scoring
from asyncdflash.training.assembly import Assembly, assembled, compiler_for
from asyncdflash.training.loop import read_step
from benchmarks.clock import Clock
from benchmarks.workloads import Workload


class Ours:
    def __init__(self, workload: Workload, assembly: Assembly) -> None:
        self.workload, self.assembly = workload, assembly
        schedule = workload.plan.config.schedule(workload.steps.total)
        self.read = partial(read_step, workload.plan, workload.steps, schedule, assembly.cluster)
        self.orchestrator = assembly.orchestrator(0, print)

    async def orchestrated(self, numbers: range) -> dict[int, float]:
        """When each step ended; the step before the first stands for the start."""
        ends = {numbers.start - 1: time.perf_counter()}

        async def after(step: Any, outcome: Any) -> None:
            assert outcome.finite
            ends[step.number] = time.perf_counter()

        await self.orchestrator.run(numbers, self.read, after)
        return ends

    async def profile(self, numbers: range, stem: Path) -> None:
        """Leave a trace of these steps, and a table of the kernels that took the longest."""
        every_thread = torch.profiler._ExperimentalConfig(profile_all_threads=True)
        with torch.profiler.profile(experimental_config=every_thread) as profiler:
            await self.orchestrated(numbers)
        profiler.export_chrome_trace(f"{stem}.trace.json.gz")
        where = "device" if self.workload.device.type == "cuda" else "cpu"
        table = profiler.key_averages().table(f"self_{where}_time_total", 60)
        stem.with_suffix(".kernels.txt").write_text(table)

    async def plain_loop(self, numbers: range) -> dict[str, float]:
        """Seconds by part. It needs one target and one drafter."""
        (shard,), (extract,) = self.assembly.shards, self.assembly.extractors()
        clock, crew = Clock(self.workload.device), self.assembly.crew

        def loop() -> None:
            for number in numbers:
                with clock("target"):
                    step = self.read(number)
                for micro in step.shares[0]:
                    with clock("target"):
                        features = extract(micro)
                    with clock("layers"):
                        shard.learn(micro, features)
                with clock("optimiser"):
                    _, square = shard.reduce([shard])
                    shard.update(number, step.rate, min(1 / step.weight, square**-0.5))
                    shard.refresh([shard])

        with mock.patch.object(
            scoring, "cross_entropy", clock.timing("loss", scoring.cross_entropy)
        ):
            await crew.call(crew.drafters[0], "the plain loop", loop)
        return dict(clock.seconds)


def warmed_up(workload: Workload, measure: Callable[[Ours], Awaitable[Any]]) -> Any:
    plan = workload.plan

    async def main() -> Any:
        async with assembled(plan, compiler, Cluster()) as assembly:
            await assembly.add_targets(workload.load)
            await assembly.add_drafters(plan.drafter)
            await assembly.warm_up()
            weights = initial_weights(plan.drafter, assembly.target.head, 0)
            state = {f"weights/{name}": weights.pop(name) for name in list(weights)}
            state[FEATURE_SCALE] = assembly.shards[0].replica.feature_scale
            ours = Ours(workload, assembly)
            await ours.orchestrator.on_drafters("loading", lambda shard: shard.restore(state), None)
            state.clear()
            return await measure(ours)

    with compiler_for(plan, Cluster()) as compiler:
        return anyio.run(main)
