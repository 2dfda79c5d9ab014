"""`plan`: what a run would do and cost, or else the least changes that would make it fit."""

import bisect
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict
from typing import Any, TypeVar

import psutil

from asyncdflash.compile.compiler import remote_of
from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.model.target.pretrained import load_model_config
from asyncdflash.model.target.quantised import as_if_trusted
from asyncdflash.model.target.source import locate, pinned
from asyncdflash.plan.estimate import Workload, estimate, expected_workload
from asyncdflash.plan.gpus import CARDS, PER_MACHINE, Rental
from asyncdflash.plan.memory import OUTSIDE_TORCH
from asyncdflash.plan.placement import DoesNotFit, gb
from asyncdflash.plan.planner import Plan, plan_machine, trial_plan
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.runtime.cluster import processes_started_here
from asyncdflash.training.dataset import prepare_dataset
from asyncdflash_cache import Cache, key_of

T = TypeVar("T")

# Keys that can cost memory, and whose defaults learn the same drafter.
_LAYOUT_KEYS = (
    ("workers.processes",),
    ("workers.targets", "workers.drafters"),
    ("train.micro_tokens",),
    ("train.checkpoint_activations",),
    ("compile.enabled",),
    ("target.dtype",),
)
# Keys that change what is learned, each with the least value that is worth suggesting.
_SIZE_KEYS = {"train.anchors": 32, "data.max_length": 256, "drafter.mlp_size": 512}


def preview(config: Config, rental: Rental | None = None) -> dict[str, Any]:
    """Return the plan as `plan --json` prints it, for this machine or for one of a `rental`."""
    plan = plan_or_cure(config, rental)
    config, placement, placements = plan.config, plan.placement, plan.machine_placements
    work = workload(plan)
    return {
        "processes": (not rental and processes_started_here()) or plan.processes,
        "why_processes": plan.why,
        "workers": {
            "targets": [place for one in placements for place in one.targets],
            "drafters": [place for one in placements for place in one.drafters],
        },
        "devices": _memory(plan),
        "dtype": config.target.dtype,
        "drafter": config.drafter.model_dump(exclude_none=True),
        "micro_tokens": placement.budget.tokens,
        "checkpoint_activations": placement.checkpointing,
        "compile_target": config.compile.target,
        "shapes": {"tokens": placement.shapes.tokens, "slots": placement.shapes.slots},
        "steps": work.steps.total if work and not work.answers else config.train.steps,
        **_cache(plan, rental),
        "estimate": asdict(estimate(plan, work, rental)),
    }


def _memory(plan: Plan) -> dict[str, dict[str, Any]]:
    devices = {}
    needs = [placement.needs(plan.costs) for placement in plan.machine_placements]
    for device, need in ChainMap(*reversed(needs)).items():
        sizes = {"target": need.target, "drafter": need.drafter, "activations": need.activations}
        if gpu := plan.machine_gpus.get(device):
            sizes |= {"outside_torch": OUTSIDE_TORCH, "needed": need.total}
            sizes |= {"free": gpu.free, "total": gpu.total}
        else:
            sizes["needed"] = need.tensors
        copies = 1 if gpu else plan.processes  # The processes share the host's memory.
        in_gb = {f"{name}_gb": round(copies * size / 2**30, 2) for name, size in sizes.items()}
        devices[device] = {"name": gpu.name if gpu else "CPU", **in_gb}
    return devices


def workload(plan: Plan) -> Workload | None:
    """Read the run's data, and foresee any answers that it lacks. None if it was given no data."""
    if not plan.config.data.entries:
        return None
    if dataset := prepare_dataset(plan):
        return Workload(dataset.store, dataset.trained, dataset.steps)
    return expected_workload(plan)


def _cache(plan: Plan, rental: Rental | None) -> dict[str, Any]:
    cache = plan.config.cache
    if not plan.config.compile.enabled:
        return {"cache": "off", "key": None, "why": None}
    if rental:
        return {"cache": "miss", "key": None, "why": "only a machine with the GPUs can look it up"}
    if not plan.runnable:
        return {"cache": "miss", "key": None, "why": "this build of torch cannot use the GPUs"}
    fields = plan.key_fields()
    why = Cache(cache.folder).explain(fields, remote_of(cache))
    return {"cache": "miss" if why else "hit", "key": key_of(fields), "why": why}


def plan_or_cure(config: Config, rental: Rental | None) -> Plan:
    """Plan for this machine or a `rental`, or refuse and name the least changes that would fit."""
    try:
        return _within_the_host(plan_machine(config, rental.gpus if rental else None), rental)
    except DoesNotFit as error:
        config = config.changed(target=pinned(config.target))
        searches = _packed_weights, _other_settings, _other_cards
        if cures := [cure for search in searches for cure in search(config, rental)]:
            listed = "".join(f"\n  {cure}" for cure in cures)
            raise DoesNotFit(error.shortfall, f"Any one of these would fit:{listed}") from None
        raise


def _within_the_host(plan: Plan, rental: Rental | None) -> Plan:
    need, total = plan.placement.needs(plan.costs).get("cpu"), psutil.virtual_memory().total
    if need and not rental and plan.processes * need.tensors > total:
        raise DoesNotFit(
            f"this run does not fit: it needs {gb(plan.processes * need.tensors)} on the CPU, and "
            f"this machine has {gb(total)}",
            "Plan it for GPUs, as with --gpus 8xH100",
        )
    return plan


def _fits(
    config: Config, rental: Rental | None, changes: dict[str, Any], model_config: Any = None
) -> bool:
    config = config.with_keys(changes)
    try:
        _within_the_host(trial_plan(config, rental.gpus if rental else None, model_config), rental)
    except InputError:
        return False
    return True


def _first(options: Sequence[T], fits: Callable[[T], bool]) -> Sequence[T]:
    """The first option that fits, if any does. Each must need less memory than the one before."""
    if not (options and fits(options[-1])):
        return []
    return [options[bisect.bisect_left(options, True, hi=len(options) - 1, key=fits)]]


def _packed_weights(config: Config, rental: Rental | None) -> Iterator[str]:
    """Trust, if it is only for lack of it that the target's weights are expanded."""
    packed = load_model_config(config.target)
    if as_if_trusted(packed, locate(config.target).base) and _fits(config, rental, {}, packed):
        yield "--set target.trust_remote_code=true"


def _other_settings(config: Config, rental: Rental | None) -> Iterator[str]:
    """Unsetting keys, if that is enough; otherwise, each way to train something smaller."""

    def fits(changes: dict[str, Any]) -> bool:
        return _fits(config, rental, changes)

    defaults = map(Config().values_of, _LAYOUT_KEYS)
    layouts = [one for one in defaults if config.values_of(one) != one]
    together = {key: value for one in layouts for key, value in one.items()}
    if layouts and fits(together):
        for changes in [*filter(fits, layouts)] or [together]:
            yield f"leave {' and '.join(changes)} unset"
        return
    recipe = recipe_for(config, load_model_config(config.target))
    ladders = [[{"drafter.layers": n} for n in range(recipe.spec.layers - 1, 0, -1)]]
    for key, whole in recipe.values_of(_SIZE_KEYS).items():
        halves = (whole >> times for times in range(1, 16))
        ladders.append([{key: size} for size in halves if size >= _SIZE_KEYS[key]])
    cures = [one for ladder in ladders for one in _first(ladder, fits)]
    least = {key: size for ladder in ladders for one in ladder for key, size in one.items()}
    if not cures and fits(least):
        # No one key is enough. From the least of all, each gets back as much as still fits.
        for ladder in filter(None, ladders):
            rest = {key: size for key, size in least.items() if key not in ladder[0]}
            (least,) = _first([rest | one for one in ({}, *ladder)], fits)
        cures = [least]
    for changes in cures:
        yield " ".join(f"--set {key}={value}" for key, value in changes.items())


def _other_cards(config: Config, rental: Rental | None) -> Iterator[str]:
    """The fewest of the same card, and the smallest card of which the same number will do."""
    number, options = rental.number if rental else 1, []
    if rental:
        options.append([Rental(n, rental.card) for n in range(number + 1, PER_MACHINE + 1)])
    by_size = {card.gib: card for card in reversed(CARDS)}  # The table's first card of each size.
    larger = [size for size in sorted(by_size) if not rental or size > rental.card.gib]
    options.append([Rental(number, by_size[size]) for size in larger])
    for ladder in options:
        yield from (f"--gpus {one}" for one in _first(ladder, lambda one: _fits(config, one, {})))
