"""All that is decided before any weights are loaded: the recipe, the placement and the bundle."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from asyncdflash.compile.compiler import remote_of
from asyncdflash.compile.key import drafter_fields, machine_fields, target_fields
from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.generate.engines.vllm_process import python_with_vllm, why_no_vllm
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target import quantised
from asyncdflash.model.target.families import LLAMA_CPP, VLLM, servers_for
from asyncdflash.model.target.features import why_never_packed
from asyncdflash.model.target.pretrained import dtype_for, load_model_config, with_images
from asyncdflash.model.target.source import pinned
from asyncdflash.model.target.span import devices_of
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan.gpus import Gpu, gpu_rates, visible_gpus
from asyncdflash.plan.memory import Costs, lanes_for
from asyncdflash.plan.origin import afresh, started
from asyncdflash.plan.placement import DoesNotFit, Pace, Placement, check_free, pace_of, place
from asyncdflash.plan.recipe import Recipe, recipe_for
from asyncdflash.runtime import devices
from asyncdflash.runtime.cluster import claim_gpus, processes_started_here

log = logging.getLogger(__name__)

_WORTH_MORE_PROCESSES = 1.05
_READ_RATE = 5e8  # bytes of kept features a second, for each GPU
_MOST_KEPT_GB = 256.0


@dataclass(frozen=True)
class Plan:
    """What one process of a run does, and how many like it `train` starts on this machine."""

    config: Recipe
    model_config: Any
    dtype: torch.dtype
    costs: Costs
    placement: Placement
    gpus: dict[str, Gpu]
    cores: int
    processes: int
    machine_gpus: dict[str, Gpu]  # of all those processes, under the machine's names
    why: str = ""  # why there are that many processes

    @property
    def machine_placements(self) -> list[Placement]:
        """The placement of each process, under the names that the machine gives its GPUs."""
        each = len(self.machine_gpus) // self.processes
        return [_moved(self.placement, rank * each) for rank in range(self.processes)]

    @property
    def lanes(self) -> list[str]:
        """The place of each target worker."""
        return lanes_for(self.placement.targets, self.placement.drafters, self.config.by_vllm)

    @property
    def threads(self) -> int:
        """The threads of each worker. CPU workers share the cores, and a GPU's needs only one."""
        lanes = max(role.count("cpu") for role in (self.placement.targets, self.placement.drafters))
        return max(1, self.cores // lanes) if lanes else 1

    @property
    def drafter(self) -> DrafterSpec:
        """The recipe's drafter."""
        return self.config.spec

    @property
    def backend(self) -> str:
        """What sums gradients between processes. NCCL can deadlock with two groups on a GPU."""
        drafters = self.placement.drafters
        return "nccl" if "cpu" not in drafters and len(set(drafters)) == len(drafters) else "gloo"

    @property
    def runnable(self) -> bool:
        """Whether this build of torch can use the plan's devices."""
        return self.placement.devices == ["cpu"] or torch.cuda.is_available()

    def check_runnable(self) -> None:
        """Refuse a plan for GPUs that this build of torch cannot use."""
        if not self.runnable:
            raise InputError(
                f"this machine has a GPU, but torch {torch.__version__} cannot use it. Install a "
                "CUDA build that suits the driver, or train on the CPU with CUDA_VISIBLE_DEVICES="
            )

    def key_fields(self) -> dict[str, str]:
        """The fields of the key of the bundle that this plan compiles."""
        placement, compile_target = self.placement, self.config.compile.target
        compiled_on = placement.devices if compile_target else placement.drafters
        fields = machine_fields(compiled_on, self.threads)
        fields |= drafter_fields(self.drafter, placement.shapes, self.dtype, placement.drafters)
        if (objective := self.config.objective).soft:
            fields["objective"] = f"{objective.name} {objective.shaping}"
        if compile_target:
            fields |= target_fields(self.model_config, self.config.depth, placement.targets)
        return fields


def make_plan(config: Config) -> Plan:
    """The plan of one process that has all the devices that this one sees."""
    return _Planner(config, 1).announced(1, "")


def plan_machine(config: Config, gpus: dict[str, Gpu] | None = None) -> Plan:
    """The plan of each process that `train` starts here, or on a machine with these `gpus`."""
    if gpus is None and under_torchrun(config):
        claim_gpus()
        return replace(make_plan(config), why="torchrun has started the processes")
    asked = config.workers.processes
    planner = _Planner(config, asked or 1, gpus)
    return planner.announced(*((asked, "workers.processes is set") if asked else planner.choose()))


def trial_plan(config: Config, gpus: dict[str, Gpu] | None, model_config: Any = None) -> Plan:
    """A plan with the fewest processes that the config allows, made without a word in the log."""
    fewest = config.workers.processes or 1
    return _Planner(config, fewest, gpus, model_config).plan(fewest)


def under_torchrun(config: Config) -> bool:
    """Whether the processes have been started already. Then the config must agree on how many."""
    asked, started = config.workers.processes, processes_started_here()
    if started and asked not in (None, started):
        raise InputError(
            f"workers.processes = {asked}, but torchrun started {started} on this machine; "
            "drop the key, or make --nproc-per-node the same"
        )
    return bool(started)


class _Planner:
    """Plans a run for any number of processes on this machine."""

    def __init__(
        self,
        config: Config,
        fewest: int,
        gpus: dict[str, Gpu] | None = None,
        model_config: Any = None,
    ) -> None:
        """The engine and the drafter are chosen for the `fewest` processes that share the GPUs."""
        self._fewest = fewest
        remote_of(config.cache)
        if config.cache.require and not config.compile.enabled:
            raise InputError("cache.require needs compile.enabled = true; drop one of the two")
        config = config.changed(target=pinned(config.target))
        self.model_config = model_config or load_model_config(config.target)
        self.target = TargetSpec.of(self.model_config)
        config = with_images(config, self.model_config)
        self.named = [*(config.workers.targets or []), *(config.workers.drafters or [])]
        on_cpu = self.named and "cuda" not in "".join(self.named)
        if on_cpu and gpus:
            raise InputError("workers.* name only the CPU; unset them, or drop --gpus")
        self.gpus = {} if on_cpu else gpus or visible_gpus()
        devices.check_devices(self.named, len(self.gpus))
        self.dtype = dtype_for(config.target, torch.device("cuda" if self.gpus else "cpu"))
        capabilities = (gpu.capability for gpu in self.gpus.values())
        quantised.expand_for(self.model_config, min(capabilities, default=(0, 0)))
        self.has_vllm = bool(gpus or config.generate.python or python_with_vllm(None))
        chosen = started(config, self.target)
        optional = chosen is not config and chosen.origin and chosen.origin.automatic
        try:
            self._take(chosen)
            if optional:
                self.plan(fewest)
        except InputError as error:
            if not optional:
                raise
            why = getattr(error, "shortfall", error)
            self._take(afresh(config, f"{chosen.drafter.init} does not suit this run: {why}"))

    def _take(self, config: Config) -> None:
        recipe = recipe_for(config, self.model_config, bool(self.gpus))
        asked = recipe.target.engine
        self.about_engine = "vLLM runs the target" if asked == "vllm" else ""
        self._use(recipe, "transformers" if asked == "auto" else asked)
        if asked == "auto" and self.gpus and VLLM in servers_for(self.target.model_type):
            self._consider_vllm(recipe)

    def _use(self, recipe: Recipe, engine: str) -> None:
        recipe = recipe.changed(target={"engine": engine})
        self.costs = Costs(self.model_config, recipe, self.dtype)
        self.config = recipe.with_defaults(train={"keep_features_gb": self._worth_keeping(recipe)})

    def _consider_vllm(self, recipe: Recipe) -> None:
        """Change from transformers to vLLM, if that is the better engine here and can be had."""
        span, reason = self._span(), quantised.needs_vllm(self.model_config)
        if not reason and (span > 1 if span else self.costs.loaded_bytes > self._most_memory):
            reason = "it does not fit on one GPU"
        if not reason:
            return
        if why := why_no_vllm(recipe.target, self.has_vllm):
            self.about_engine = f"vLLM would suit the target better, since {reason}, but {why}"
            return
        self._use(recipe, "vllm")
        self.about_engine = f"vLLM runs the target, since {reason}"
        if span and not self._span() and not quantised.refusal(self.model_config):
            self._use(recipe, "transformers")
            self.about_engine = "transformers runs the target, since vLLM does not fit these GPUs"

    @property
    def _most_memory(self) -> int:
        return max(gpu.total for gpu in self.gpus.values())

    def _span(self) -> int | None:
        """The GPUs that a target takes with this engine, or None if the run cannot be placed."""
        with suppress(InputError):
            return self.plan(self._fewest).placement.span
        return None

    def _worth_keeping(self, recipe: Recipe) -> float:
        """The GiB of features to keep, which is none if reading them is slower than the target."""
        size = len(recipe.tapped) * self.target.hidden_size * self.dtype.itemsize
        for gpu in self.gpus.values():
            if (
                self.costs.target_flops() / gpu_rates(gpu.name, self.dtype).flops
                < size / _READ_RATE
            ):
                return 0.0
        return _MOST_KEPT_GB

    def choose(self) -> tuple[int, str]:
        """The fewest processes that run about as fast as any number that fits, and the reason."""
        gpus = list(self.gpus.values())
        if self.named:
            return 1, "the config names the workers' devices"
        if len(gpus) < 2:
            return 1, "there is one GPU" if gpus else "threads share the CPU's cores"
        if len({(gpu.name, gpu.total) for gpu in gpus}) > 1:
            return 1, "the GPUs differ, so they cannot be shared evenly"

        def pace(count: int) -> Pace:
            placement = self.plan(count).placement
            compiled = self._why_eager(placement) is None
            return pace_of(self.config, self.costs, placement, count, gpus[0].name, compiled)

        best, paces = 1, {1: pace(1)}
        for count in (n for n in range(2, len(gpus) + 1) if len(gpus) % n == 0):
            try:
                paces[count] = pace(count)
            except InputError:
                continue  # Its share of the GPUs cannot hold the run.
            speed, so_far = (n * paces[n].tokens_per_second for n in (count, best))
            best = count if speed > _WORTH_MORE_PROCESSES * so_far else best
        short = "; more processes would lack memory or gain nothing" * paces[best].starved
        return best, f"{paces[best]}{short}"

    def announced(self, processes: int, why: str) -> Plan:
        """The plan for this many processes, held against the free memory, and logged."""
        if not (servers := servers_for(self.target.model_type)):
            log.warning(
                "no server is known to run a DFlash drafter for a %s target; check yours before a "
                "long run",
                self.target.model_type,
            )
        elif len(servers) < 3:
            only = " and ".join(servers)
            log.info(
                "only %s can run a DFlash drafter for a %s target", only, self.target.model_type
            )
        if about := self.config.about_origin:
            log.info("%s", about)
        if self.config.spec.causal is None and LLAMA_CPP in servers:
            log.warning(
                "only this drafter's sliding layers are causal inside the block, which llama.cpp "
                "cannot run; to serve it there, set drafter.causal = false"
            )
        if self.about_engine:
            log.info("%s", self.about_engine)
        if not self.config.by_vllm:
            quantised.require_readable(self.model_config)
        plan = self.plan(processes)
        for rank in range(processes):
            placement = (self.plan(processes, rank) if rank else plan).placement
            check_free(_moved(placement, rank * len(self.gpus) // processes), self.costs, self.gpus)
        placement = plan.placement
        if placement.span > 1 and not (self.config.workers.targets or self.config.by_vllm):
            spans = " and ".join(placement.targets)
            log.info("the target does not fit on one GPU, so it spans %s", spans)
        if self.gpus and not placement.shapes.sparse:
            log.info("flex attention needs compiled drafters, all on GPUs; using slower attention")
        if reason := self._why_eager(placement):
            log.info("the target runs eagerly: %s", reason)
        if self.config.workers.reduce == "nccl" and plan.backend != "nccl":
            raise InputError(
                'workers.reduce = "nccl" needs each drafter on a GPU of its own; drop the key'
            )
        return replace(plan, why=why)

    def plan(self, processes: int, rank: int = 0) -> Plan:
        """The plan of one of this many processes."""
        config, gpus = self.config, self._share(processes, rank)
        cores = max(1, torch.get_num_threads() // processes)
        try:
            placement = place(config, self.costs, gpus, cores)
        except DoesNotFit as error:
            if processes == 1:
                raise
            raise DoesNotFit(
                f"with workers.processes = {processes}, {error.shortfall}",
                f"{error.cure}. Fewer processes need less, since the optimiser's state is divided "
                "only among the GPUs of one",
            ) from None
        config = config.changed(
            target={"dtype": str(self.dtype).removeprefix("torch.")},
            workers={"targets": placement.targets, "drafters": placement.drafters},
            train={
                "micro_tokens": placement.budget.tokens,
                "checkpoint_activations": placement.checkpointing,
            },
            compile={"target": self._why_eager(placement) is None},
        )
        used = {device: gpu for device, gpu in gpus.items() if device in placement.devices}
        parts = config, self.model_config, self.dtype, self.costs, placement
        return Plan(*parts, used, cores, processes, self.gpus)

    def _share(self, processes: int, rank: int) -> dict[str, Gpu]:
        """The GPUs of one process, under the names that it gives them."""
        each, left_over = divmod(len(self.gpus), processes)
        if left_over:
            raise InputError(
                f"workers.processes = {processes} cannot share {len(self.gpus)} GPUs evenly; "
                "change it, or CUDA_VISIBLE_DEVICES"
            )
        share = {f"cuda:{i}": self.gpus[f"cuda:{rank * each + i}"] for i in range(each)}
        if beyond := {d for name in self.named for d in devices_of(name)} - {"cpu", *share}:
            raise InputError(
                f"with workers.processes = {processes}, each process has {', '.join(share)} and no "
                f"{min(beyond)}. In workers.targets and workers.drafters, name the devices of one "
                "process, or leave those keys unset"
            )
        return share

    def _why_eager(self, placement: Placement) -> str | None:
        """None if the target is compiled, and empty if that is not wanted or not ours to do."""
        asked, target = self.config.compile, self.target
        if not asked.enabled or asked.target is False or self.config.by_vllm:
            return ""
        reason = (
            "it is quantised"
            if quantised.stays_packed(self.model_config)
            else why_never_packed(target)
        )
        if placement.span > 1:
            reason = "it spans several devices"
        # On a CPU, the experts' own products take all the time.
        if target.experts and asked.target is None and not placement.shapes.sparse:
            reason = reason or "it routes tokens to experts (compile.target = true tries anyway)"
        return reason or None


def moved(place: str, first: int) -> str:
    """A process's device or span under the machine's names, given the index of its first GPU."""
    return re.sub(r"\d+", lambda index: str(first + int(index[0])), place)


def _moved(placement: Placement, first: int) -> Placement:
    targets = [moved(place, first) for place in placement.targets]
    return replace(
        placement, targets=targets, drafters=[moved(d, first) for d in placement.drafters]
    )
