"""`warmup`: compile all that `train` will run, from the target's config alone, and store it."""

import re
import time
from typing import Any

import anyio
import torch

from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.model.target.pretrained import empty_model
from asyncdflash.outputs.results import WarmupResult
from asyncdflash.plan.planner import Plan, plan_machine
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.training.assembly import assembled, compiler_for


def warmup(config: Config) -> WarmupResult:
    """Compile and store the bundle. Where `train` starts several processes, it serves them all."""
    started = time.monotonic()
    if not config.compile.enabled:
        raise InputError("compile.enabled is false, so there is nothing to warm up")
    plan, cores = plan_machine(config), torch.get_num_threads()
    plan.check_runnable()
    with compiler_for(plan, Cluster()) as compiler:
        assert compiler
        cache, compiling = anyio.run(_warm, plan, compiler)
    torch.set_num_threads(cores)  # The plan's cores are only one process's share.
    seconds = time.monotonic() - started
    return WarmupResult(
        compiler.key, cache, compiler.graphs, round(seconds, 2), round(compiling, 2)
    )


async def _warm(plan: Plan, compiler: Compiler) -> tuple[str, float]:
    async with assembled(plan, compiler, Cluster()) as assembly:
        # On a GPU even an eager target is run, to see that it fits, if one can be made up.
        simple = not (plan.costs.target.quantised or plan.placement.span > 1 or plan.config.by_vllm)
        if plan.config.compile.target or (plan.gpus and simple):
            await assembly.add_targets(lambda place: stand_in(plan, torch.device(place)))
        await assembly.add_drafters(plan.drafter)
        started = time.monotonic()
        return await assembly.warm_up(), time.monotonic() - started


def stand_in(plan: Plan, device: torch.device) -> Any:
    """The target with made-up weights: one short random pattern, repeated, which is quick.

    On a GPU it takes the real target's memory. On the CPU its layers share one layer's.
    """
    model = empty_model(plan.model_config, device, plan.dtype, plan.config.target.trust_remote_code)
    pattern = torch.randn(65537, generator=torch.Generator().manual_seed(0))
    # Small, so that depth does not blow rounding up into what the packing probe takes for a leak.
    pattern = (pattern / (3 * plan.drafter.hidden_size**0.5)).to(device, plan.dtype)
    first: dict[tuple[str, torch.Size], torch.Tensor] = {}
    for name, weight in model.named_parameters():
        twin = first.setdefault((re.sub(r"\d+", "", name, count=1), weight.shape), weight)
        if twin is not weight and device.type == "cpu":
            weight.data = twin.data
        elif weight.ndim == 1:
            weight.fill_(1.0)
        else:
            flat = weight.view(-1)
            whole = len(flat) - len(flat) % len(pattern)
            flat[:whole].view(-1, len(pattern)).copy_(pattern)
            flat[whole:].copy_(pattern[: len(flat) - whole])
    return model
