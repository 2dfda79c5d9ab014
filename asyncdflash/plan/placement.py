"""Which workers go where, how large a micro-batch is, and the pace that results.

All follows from the config and each card's name and total memory, never from what is free or from
a timing, so that `plan`, `warmup` and `train` choose and compile alike on every machine of a kind.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.steps import Budget
from asyncdflash.errors import InputError
from asyncdflash.model.target.span import devices_of
from asyncdflash.plan.gpus import Gpu, gpu_rates
from asyncdflash.plan.memory import Costs, Need
from asyncdflash.plan.recipe import MOST_STEP_TOKENS, Recipe
from asyncdflash.runtime.devices import cpu_lanes

_SLOTS_PER_TOKEN = 4  # so that many short conversations cannot outgrow one long one
# Tokens and slots. Slots take the memory, and long conversations have few for their tokens, so the
# first size halves their passes, and the host's work, at little cost.
_GPU_MICRO_SIZES = [(8192, 16384), (4096, 16384), (2048, 8192), (1024, 4096)]
_NEVER_FREE = 3 * 2**28  # the driver keeps some of even an idle card

# The host's time under the GIL for one micro-batch, in milliseconds: roughly what
# benchmarks/host.py and a profile of it give on a 2.6 GHz Xeon.
COMPILED_TARGET_LAYER_MS = 0.7
EAGER_TARGET_LAYER_MS = 2.0
DRAFTER_LAYER_MS = 2.0
FIXED_MS = 10.0

# Threads queue for the GIL, and so leave GPUs idle, well before it is held all the time.
MOST_GIL_SHARE = 0.8


class DoesNotFit(InputError):
    """The run needs more memory than its devices have, however it is placed."""

    def __init__(self, shortfall: str, cure: str) -> None:
        super().__init__(shortfall, cure)
        self.shortfall, self.cure = shortfall, cure

    def __str__(self) -> str:
        return f"{self.shortfall}. {self.cure}"


@dataclass(frozen=True)
class Placement:
    """Where each worker of one process runs, and the micro-batches that they take."""

    targets: list[str]
    drafters: list[str]
    checkpointing: bool
    budget: Budget
    shapes: Shapes

    @property
    def devices(self) -> list[str]:
        """Every device that a worker uses, in order."""
        names = {*itertools.chain(*map(devices_of, self.targets)), *self.drafters}
        return sorted(names, key=lambda name: (len(name), name))

    @property
    def shared(self) -> bool:
        """Whether a device has both roles."""
        return any(one in self.drafters for place in self.targets for one in devices_of(place))

    @property
    def span(self) -> int:
        """The most devices that one target is spread over."""
        return max((len(devices_of(place)) for place in self.targets), default=1)

    def needs(self, costs: Costs) -> dict[str, Need]:
        """The memory that each device needs."""
        return {
            device: costs.need(device, self.targets, self.drafters, self.shapes, self.checkpointing)
            for device in self.devices
        }


def place(recipe: Recipe, costs: Costs, gpus: Mapping[str, Gpu], cores: int) -> Placement:
    """The fastest placement that fits, among those that the config allows."""
    closest: tuple[bool, float, str, Need] | None = None
    for placement in _candidates(recipe, costs, gpus, cores):
        if placement.devices == ["cpu"]:
            return placement
        needs = {name: need for name, need in placement.needs(costs).items() if name != "cpu"}
        loads = {
            name: (need.total + _NEVER_FREE) / gpus[name].total for name, need in needs.items()
        }
        load, fullest = max((load, name) for name, load in loads.items())
        if load <= 1:
            return placement
        # Where even the target does not fit, a smaller drafter is no cure.
        hopeless = any(
            Need(0, 0, 0, need.loading).total + _NEVER_FREE > gpus[name].total
            for name, need in needs.items()
        )
        if closest is None or (hopeless, load) < closest[:2]:
            closest = hopeless, load, fullest, needs[fullest]
    assert closest
    hopeless, _, device, need = closest
    gpu = gpus[device]
    if hopeless:
        cure = "Add GPUs for the target to span, or use a quantised checkpoint of it"
    else:
        cure = (
            "Lower drafter.layers, drafter.mlp_size, train.anchors or data.max_length; leave "
            "workers.*, train.micro_tokens and train.checkpoint_activations unset; or add GPUs"
        )
    raise DoesNotFit(
        f"this run does not fit: at best it needs {gb(need.total)} on {device} ({gpu.name}), "
        f"which has {gb(gpu.total - _NEVER_FREE)} to give. "
        f"Target {gb(max(need.target, need.loading))}, drafter "
        f"{gb(need.drafter)}, activations {gb(need.activations)}",
        cure,
    )


def check_free(placement: Placement, costs: Costs, gpus: Mapping[str, Gpu]) -> None:
    """Refuse to start if other programs hold memory that this placement needs."""
    if placement.devices == ["cpu"]:
        return
    for device, need in placement.needs(costs).items():
        if device != "cpu" and need.total > gpus[device].free:
            raise InputError(
                f"this run needs {gb(need.total)} on {device}, and only {gb(gpus[device].free)} "
                f"of its {gb(gpus[device].total)} is free. Stop what else uses it, leave it out "
                "with CUDA_VISIBLE_DEVICES, or lower train.micro_tokens and set "
                "train.checkpoint_activations = true"
            )


def best_splits(devices: int, target_work: float, drafter_work: float, span: int = 1) -> list[int]:
    """How many targets to have, each on `span` devices, the fastest choice first."""
    return sorted(
        range(1, (devices - 1) // span + 1),
        key=lambda n: max(target_work / n, drafter_work / (devices - n * span)),
    )


def gb(size: float) -> str:
    """A number of bytes, written in GB."""
    return f"{size / 2**30:.1f} GB"


def _candidates(
    recipe: Recipe, costs: Costs, gpus: Mapping[str, Gpu], cores: int
) -> Iterator[Placement]:
    train, block_size = recipe.train, costs.drafter.block_size
    anchors = min(train.anchors, recipe.data.max_length)
    recompute = train.checkpoint_activations
    for targets, drafters in _workers(recipe, costs, gpus, cores):
        on_gpus = "cpu" not in drafters
        micro_sizes = _GPU_MICRO_SIZES if on_gpus else [(1024, 4096)]
        if train.micro_tokens:
            micro_sizes = [(train.micro_tokens, _SLOTS_PER_TOKEN * train.micro_tokens)]
        for checkpointing, (micro, slots) in itertools.product(
            (False, True) if recompute is None else (recompute,), micro_sizes
        ):
            budget = Budget(micro, max(anchors, slots // block_size), recipe.ahead)
            shapes = Shapes(
                tokens=max(micro, recipe.data.max_length),
                slots=budget.anchors * block_size,
                sparse=on_gpus and recipe.compile.enabled,
                # A CPU's tile of logits should stay in cache; a GPU's should outweigh a launch.
                vocabulary_tile=16384 if on_gpus else 1024,
            )
            yield Placement(targets, drafters, checkpointing, budget, shapes)


def _workers(
    recipe: Recipe, costs: Costs, gpus: Mapping[str, Gpu], cores: int
) -> Iterator[tuple[list[str], list[str]]]:
    """The targets' places and the drafters' devices that the config allows, the best first."""
    targets, drafters, names = recipe.workers.targets, recipe.workers.drafters, [*gpus]
    sizes = costs.target.splits(len(gpus)) if recipe.by_vllm else [*range(1, len(gpus) + 1)]
    if named := targets or drafters:
        spans = {len({*devices_of(place)}) for place in targets or ()}
        if recipe.by_vllm and (len(spans) > 1 or spans - {1, *sizes}):
            raise InputError(
                f"workers.targets: vLLM can divide this target among any of {sizes} GPUs; give "
                "all its places one of those numbers, or pass --set target.engine=transformers"
            )
        same = list(dict.fromkeys(itertools.chain(*map(devices_of, named))))
        yield targets or same, drafters or same
        if others := [gpu for gpu in gpus if gpu not in same]:
            yield targets or others, drafters or others
        return
    if not gpus:
        yield ["cpu"] if recipe.by_vllm else cpu_lanes(cores), cpu_lanes(cores)
        return

    def groups(span: int, count: int) -> list[str]:
        return ["+".join(names[i * span : (i + 1) * span]) for i in range(count)]

    if not recipe.by_vllm:
        yield names, names
    rates = gpu_rates(gpus[names[0]].name, costs.dtype)
    per_token, per_slot = costs.drafter_flops()
    drafting = (per_token + recipe.slots_per_token * per_slot) / rates.flops
    # A longer span gains no speed and spends more on its links, so the shortest that fits is best.
    for span in sizes:
        for count in best_splits(len(gpus), costs.target_seconds(rates, span), drafting, span):
            yield groups(span, count), names[count * span :]
    # Two programs on one GPU take turns at it, so vLLM shares only where it needs them all.
    for span in sizes if recipe.by_vllm else ():
        yield groups(span, len(gpus) // span), names


@dataclass(frozen=True)
class Pace:
    """What a micro-batch costs one process of a run."""

    tokens: float
    gpu_ms: float  # in all, on the busiest role's GPUs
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
    share = (recipe.train.step_tokens or MOST_STEP_TOKENS) / (processes * len(placement.drafters))
    tokens = min(placement.budget.tokens, placement.shapes.slots / slots, share)
    rates, span = gpu_rates(gpu, costs.dtype), placement.span
    per_token, per_slot = costs.drafter_flops()
    again = 4 / 3 if placement.checkpointing else 1  # a second forward pass
    target_ms = 1000 * tokens * span * costs.target_seconds(rates, span)
    drafter_ms = 1000 * tokens * (per_token + slots * per_slot) * again / rates.flops
    roles = [(target_ms, span * len(placement.targets)), (drafter_ms, len(placement.drafters))]
    if placement.shared:
        roles = [(target_ms + drafter_ms, len(placement.devices))]
    gpu_ms, gpus = max(roles, key=lambda role: role[0] / role[1])
    return Pace(tokens, gpu_ms, gpus, host_ms(recipe, placement, compiled))


def host_ms(recipe: Recipe, placement: Placement, compiled: bool) -> float:
    """The interpreter's time for one micro-batch."""
    spec, again = recipe.spec, 4 / 3 if placement.checkpointing else 1
    layer_ms = COMPILED_TARGET_LAYER_MS if compiled else EAGER_TARGET_LAYER_MS
    target_ms = 0 if recipe.by_vllm else recipe.depth * layer_ms
    return target_ms + spec.layers * DRAFTER_LAYER_MS * again + FIXED_MS
