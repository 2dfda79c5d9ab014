"""Putting the models on the workers and warming them up: all that `warmup` and `train` share."""

import logging
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch

from asyncdflash.compile import internals
from asyncdflash.compile.compiler import Compiler, open_compiler
from asyncdflash.data.steps import Sample
from asyncdflash.errors import RunError
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.features import Target
from asyncdflash.model.target.span import devices_of
from asyncdflash.model.transfer import TargetOutput
from asyncdflash.plan.planner import Plan
from asyncdflash.progress import phase
from asyncdflash.runtime import devices
from asyncdflash.runtime.cluster import Cluster, hand_over
from asyncdflash.runtime.crew import Crew, OutOfMemory, Worker
from asyncdflash.runtime.orchestrator import Extract, Orchestrator
from asyncdflash.training.features import KeptFeatures
from asyncdflash.training.optimiser import Shard, share_tensors
from asyncdflash.training.replica import Replica, needed_output
from asyncdflash.training.vllm_target import VllmTarget
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)
T = TypeVar("T")


@contextmanager
def compiler_for(plan: Plan, cluster: Cluster) -> Iterator[Compiler | None]:
    """Open the compiler on the plan's bundle. It is None if compiling is switched off."""
    try:
        if plan.config.compile.enabled:
            cache, fields = plan.config.cache, plan.key_fields()
            serve = hand_over(cluster, Cache(cache.folder), fields)
            with open_compiler(cache, fields, plan.placement.shapes, serve) as compiler:
                yield compiler
        else:
            yield None
    finally:
        # Threads that start later inherit the count that the workers set.
        torch.set_num_threads(plan.cores)


@asynccontextmanager
async def assembled(
    plan: Plan, compiler: Compiler | None, cluster: Cluster, kept: KeptFeatures | None = None
) -> AsyncIterator["Assembly"]:
    """An assembly whose workers are running, and hold no model yet."""
    assembly = Assembly(plan, compiler, cluster, kept)
    with assembly.held:
        async with assembly.crew.running():
            yield assembly


class Assembly:
    """A process's workers with their models. Add the targets, add the drafters, then warm up."""

    def __init__(
        self, plan: Plan, compiler: Compiler | None, cluster: Cluster, kept: KeptFeatures | None
    ) -> None:
        self.plan, self.compiler, self.cluster, self._kept = plan, compiler, cluster, kept
        self.crew = Crew(
            [devices_of(place)[0] for place in plan.lanes],
            plan.placement.drafters,
            threads=plan.threads,
            cores=plan.cores,
            # A target in vLLM keeps the time itself, and its error says more than the watchdog's.
            timeout_seconds=plan.config.workers.timeout_seconds + 30 * plan.config.by_vllm,
            seal=compiler.seal if compiler else None,
            peers=[] if plan.config.by_vllm else plan.placement.devices,
        )
        self.targets: dict[Worker, Target | VllmTarget] = {}  # workers in one place share one
        self.held = ExitStack()  # what must end with the workers
        self.shards: list[Shard] = []
        self._compile_target = plan.config.compile.target

    @property
    def target(self) -> Target | VllmTarget:
        """The first target worker's target."""
        return self.targets[self.crew.targets[0]]

    async def add_targets(self, load: Callable[[str], Any], images: bool = False) -> None:
        """Have `load` put a transformers model in each of the targets' places.

        They load one at a time, since transformers changes process-wide state meanwhile. They
        keep their vision towers only for data that has `images`.
        """

        def make(place: str) -> Target:
            return Target(load(place), self.plan.config.tapped, images)

        loaded: dict[str, Target] = {}
        with phase("loading the target"):
            for worker, place in zip(self.crew.targets, self.plan.lanes, strict=True):
                if place not in loaded:
                    loaded[place] = await self.crew.alone(worker, "loading", partial(make, place))
                    if place != "cpu":
                        await self.crew.alone(worker, "freeing memory", devices.release_memory)
                self.targets[worker] = loaded[place]
        reasons = [target.why_unpacked for target in loaded.values() if target.why_unpacked]
        if reasons:
            eagerly = " and eagerly" if self._compile_target else ""
            log.info("the target runs one conversation at a time%s: %s", eagerly, reasons[0])
            self._compile_target = False

    async def add_vllm(self, images: bool) -> VllmTarget:
        """Start vLLM as the target of every target worker."""
        target = self.held.enter_context(closing(VllmTarget(self.plan, images)))
        await self.crew.alone(self.crew.targets[0], "starting vLLM", target.start)
        self.targets = dict.fromkeys(self.crew.targets, target)
        return target

    async def add_drafters(self, spec: DrafterSpec) -> None:
        """Build a drafter on each drafter worker. Its weights are zero until `restore`."""
        recipe, placement = self.plan.config, self.plan.placement
        kernels = self.compiler.regions.kernels if self.compiler else Kernels()
        shares = share_tensors(spec.shapes(), len(self.crew.drafters))
        placed = {str(one.head.device): (one.embedding, one.head) for one in self.targets.values()}
        if self.targets:
            embedding, head = self.target.embedding, self.target.head
        else:  # Warmup needs no target if it does not compile one.
            embedding = head = torch.zeros(spec.vocab_size, spec.hidden_size, dtype=self.plan.dtype)

        def build(device: str, index: int) -> Shard:
            if device not in placed:
                rows = embedding.to(device)
                placed[device] = rows, rows if head is embedding else head.to(device)
            parts = placement.shapes, kernels, recipe.objective, placement.checkpointing
            replica = Replica(spec, placed[device][0], placed[device][1], *parts)
            summed = partial(self.cluster.sum_gradients, index)
            return Shard(replica, shares, index, recipe.train, summed)

        for index, worker in enumerate(self.crew.drafters):
            job = partial(build, str(worker.device), index)
            self.shards.append(await self.crew.alone(worker, "building the drafter", job))

    def extractors(self) -> list[Extract]:
        """For each target worker, the job that computes a micro-batch's features."""
        return [partial(self._extract, worker) for worker in self.crew.targets]

    def orchestrator(self, updates: int, on_event: Callable[..., None]) -> Orchestrator:
        """An orchestrator for these workers, which goes on after so many `updates`."""
        workers, shares = self.plan.config.workers, [shard.shares for shard in self.shards]

        async def total(loss: float, step: int) -> float:
            return await self.exchange(partial(self.cluster.total, loss), step)

        nccl = partial(devices.reduce_with_nccl, shares) if workers.reduce == "nccl" else None
        parts = self.crew, self.extractors(), self.shards
        return Orchestrator(*parts, self.plan.config.train.clip, updates, on_event, total, nccl)

    async def exchange(self, job: Callable[[], T], step: int, slow: bool = False) -> T:
        """Run a small exchange with the other processes, away from the event loop."""
        if self.cluster.size == 1:
            return job()
        label = "waiting for the other processes"
        return await self.crew.call(self.crew.network, label, job, step, slow=slow)

    async def warm_up(self) -> str:
        """Run the real passes on each worker's thread in turn. Returns the cache's outcome."""
        crew = self.crew
        jobs = [(worker, partial(self._warm_target, worker)) for worker in self.targets]
        jobs += [
            (w, partial(self._warm_drafter, s.replica))
            for w, s in zip(crew.drafters, self.shards, strict=True)
        ]
        with phase("warming up", len(jobs), "workers") as progress:
            for worker, job in jobs:
                try:
                    await crew.alone(worker, "warmup", job)
                except OutOfMemory as error:
                    raise RunError(
                        f"{error}\nThe largest micro-batch does not fit. Lower train.micro_tokens, "
                        "data.max_length or train.anchors, or set "
                        "train.checkpoint_activations = true"
                    ) from error.__cause__
                progress.advance(note=f"({self.compiler.graphs} graphs)" if self.compiler else "")
        if self.compiler is None:
            return "off"
        hit = await crew.call(
            crew.writer, "storing the bundle", self.compiler.end_warmup, slow=True
        )
        return "hit" if hit else "miss"

    async def start_gradient_groups(self) -> None:
        """Make each drafter's first exchange, alone and in the same order in every process.

        NCCL starts a group at its first use, and groups that start at once can wait for each other.
        """

        def exchange(index: int) -> None:
            device = self.shards[index].replica.device
            self.cluster.sum_gradients(index, torch.zeros(1, device=device))

        for index, worker in enumerate(self.crew.drafters if self.cluster.size > 1 else ()):
            await self.crew.alone(worker, "starting the exchanges", partial(exchange, index))

    def _extract(self, worker: Worker, samples: Sequence[Sample]) -> list[TargetOutput]:
        # Uncompiled layers take any length as it is.
        pad = self.plan.placement.shapes.pad if self._compile_target else int
        compute = partial(self.targets[worker].features, pad=pad)
        if self._kept:
            whole = self._kept.features(samples, compute)
        else:
            whole = compute([sample.read(self.plan.config.ahead) for sample in samples])
        if self.plan.config.by_vllm:
            # They are on the host, and no drafter should wait for the copy.
            whole = [one.to(worker.device) for one in whole]
        pairs = zip(samples, whole, strict=True)
        return [needed_output(self.plan.drafter, *pair) for pair in pairs]

    def _warm_target(self, worker: Worker) -> None:
        target = self.targets[worker]
        if isinstance(target, VllmTarget):
            return  # It has tried its own largest pass.
        job = partial(self._extract, worker, [self._example(target.device)])
        if self.compiler and self._compile_target:
            regions = self.compiler.regions
            regions.compile_layers(target.layers)
            target.sparse = self.plan.placement.shapes.sparse and target.device.type == "cuda"
            try:
                job()
                regions.cover()
                return
            except Exception as error:
                if devices.is_out_of_memory(error) or not internals.is_compiler_failure(error):
                    raise
                why = internals.why_not_compiled(error)
                log.warning("the target runs eagerly: it does not compile (%s)", why)
                self._compile_target = False
                for each in self.targets.values():
                    assert isinstance(each, Target)
                    regions.restore_layers(each.layers)
                    each.sparse = False
        job()

    def _warm_drafter(self, replica: Replica) -> None:
        sample = self._example(replica.device)
        recipe, spec = self.plan.config, replica.spec
        row = replica.feature_scale.new_ones(len(recipe.tapped) * spec.hidden_size)
        replica.learn([sample], [needed_output(spec, sample, row.expand(len(sample.tokens), -1))])
        replica.clear()
        if self.compiler:
            self.compiler.regions.cover()

    def _example(self, device: torch.device) -> Sample:
        """A made-up conversation. On a GPU it is the largest, so that a misfit fails now."""
        shapes, block_size = self.plan.placement.shapes, self.plan.drafter.block_size
        tokens, rows = shapes.tokens, shapes.slots
        if device.type == "cpu":
            tokens, rows = min(tokens, 32), min(rows, max(32, block_size))
        ahead = self.plan.config.ahead
        # What the target reads past the context counts towards a micro-batch's tokens.
        length, last = (
            (tokens + 1, max(1, tokens - ahead)) if ahead else (tokens + block_size, tokens)
        )
        anchors = np.linspace(last, 1, rows // block_size).astype(np.int64)[::-1]
        return Sample(np.zeros(length, np.int32), np.ones(length, np.bool_), anchors)
