"""How many GPUs one process can keep busy, since its threads take turns in one interpreter.

Every figure follows from the config and the card's name, never from a timing, so that `plan`,
`warmup` and `train` choose alike on every machine of a kind.
"""

from dataclasses import dataclass

from asyncdflash.plan.memory import Costs
from asyncdflash.plan.placement import Placement
from asyncdflash.plan.rates import gpu_rates
from asyncdflash.plan.recipe import Recipe

# The host's time under the GIL for one micro-batch, in milliseconds: roughly what
# benchmarks/host.py and a profile of it give on a 2.6 GHz Xeon.
COMPILED_TARGET_LAYER_MS = 0.7
EAGER_TARGET_LAYER_MS = 2.0
DRAFTER_LAYER_MS = 2.0
FIXED_MS = 10.0

# Threads queue for the GIL, and so leave GPUs idle, well before it is held all the time.
MOST_GIL_SHARE = 0.8


@dataclass(frozen=True)
class Pace:
    """What a micro-batch costs one process of a run."""

    tokens: float
    gpu_ms: float  # on the busiest role's GPUs, which each take one micro-batch at a time
    gpus: int  # how many those are
    host_ms: float

    @property
    def tokens_per_second(self) -> float:
        """What the process can do, whether its GPUs or its interpreter set the limit."""
        return 1000 * self.tokens / max(self.gpu_ms / self.gpus, self.host_ms / MOST_GIL_SHARE)

    @property
    def starved(self) -> bool:
        """Whether its GPUs wait for the interpreter, and fewer to a process would wait less."""
        return self.gpus > max(1, MOST_GIL_SHARE * self.gpu_ms / self.host_ms)

    def __str__(self) -> str:
        fed = MOST_GIL_SHARE * self.gpu_ms / self.host_ms
        return (
            f"a micro-batch should take {self.gpu_ms:,.0f} ms of a GPU and {self.host_ms:,.0f} ms "
            f"of the interpreter, so one process can keep {fed:.1f} GPUs busy"
        )


def pace_of(
    recipe: Recipe, costs: Costs, placement: Placement, processes: int, gpu: str, compiled: bool
) -> Pace:
    """The pace of one of `processes` that each have this placement and a `compiled` target."""
    slots = recipe.slots_per_token
    share = recipe.step_tokens / (processes * len(placement.drafters))
    tokens = min(placement.budget.tokens, placement.shapes.slots / slots, share)
    flops_a_ms = gpu_rates(gpu, costs.dtype).flops / 1000
    per_token, per_slot = costs.drafter_flops()
    again = 4 / 3 if placement.checkpointing else 1  # a second forward pass
    target_ms = tokens * costs.target_flops() / flops_a_ms
    drafter_ms = tokens * (per_token + slots * per_slot) * again / flops_a_ms
    roles = [(target_ms, len(placement.targets)), (drafter_ms, len(placement.drafters))]
    if placement.targets == placement.drafters:
        roles = [(target_ms + drafter_ms, len(placement.drafters))]
    gpu_ms, gpus = max(roles, key=lambda role: role[0] / role[1])
    return Pace(tokens, gpu_ms, gpus, host_ms(recipe, placement, compiled))


def host_ms(recipe: Recipe, placement: Placement, compiled: bool) -> float:
    """The interpreter's time for one micro-batch."""
    spec, again = recipe.drafter, 4 / 3 if placement.checkpointing else 1
    layer_ms = COMPILED_TARGET_LAYER_MS if compiled else EAGER_TARGET_LAYER_MS
    target_ms = recipe.depth * layer_ms
    return target_ms + spec.layers * DRAFTER_LAYER_MS * again + FIXED_MS
