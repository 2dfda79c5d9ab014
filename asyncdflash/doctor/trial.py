"""A few training steps on the made-up target, on the workers and kernels that `train` uses."""

from dataclasses import dataclass
from functools import partial

import anyio
from torch import Tensor

from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config
from asyncdflash.doctor import made_up
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.plan.planner import Plan, make_plan
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.runtime.orchestrator import Outcome, Step
from asyncdflash.training.assembly import assembled, compiler_for
from asyncdflash.training.optimiser import Shard

STEPS = 3


@dataclass(frozen=True)
class Trial:
    """What the steps computed."""

    dtype: str
    losses: list[float]
    norms: list[float]  # of each step's gradients, before they are clipped
    gradients: dict[str, Tensor]  # each tensor's running mean, as the optimiser keeps it


def on_device(config: Config, device: str, compiled: bool) -> Config:
    """The same run, with a target and a drafter on this device."""
    workers = config.workers.model_copy(update={"targets": [device], "drafters": [device]})
    compiling = config.compile.model_copy(update={"enabled": compiled})
    return config.model_copy(update={"workers": workers, "compile": compiling})


def take_steps(config: Config) -> Trial:
    """Take the steps in this process."""
    plan = make_plan(config)
    with compiler_for(plan, Cluster()) as compiler:
        return anyio.run(_steps, plan, compiler)


async def _steps(plan: Plan, compiler: Compiler | None) -> Trial:
    spec, outcomes = plan.drafter, []

    async def after(_: Step, outcome: Outcome) -> None:
        outcomes.append(outcome)

    async with assembled(plan, compiler, Cluster()) as assembly:
        await assembly.add_targets(partial(load_model, plan.config.target))
        await assembly.add_drafters(spec)
        await assembly.warm_up()
        orchestrator, state = (
            assembly.orchestrator(0, lambda *_, **__: None),
            made_up.first_state(spec),
        )
        await orchestrator.on_drafters("loading", lambda shard: shard.restore(state), None)
        await orchestrator.run(range(1, STEPS + 1), partial(_read, plan), after)
        (saved,) = await orchestrator.on_drafters("the checkpoint copy", Shard.snapshot, STEPS)
    return Trial(
        plan.config.target.dtype,
        [outcome.loss for outcome in outcomes],
        [outcome.gradient_norm for outcome in outcomes],
        {name: saved[f"first_moments/{name}"] for name in spec.shapes()},
    )


def _read(plan: Plan, number: int) -> Step:
    share, size = made_up.micro_batches(number), plan.drafter.block_size
    slots = sum(int(sample.trained(size).sum()) for micro in share for sample in micro)
    return Step(number, [share], slots, plan.recipe.lr)
