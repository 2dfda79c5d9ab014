"""`plan`: what a run would do and cost, or else the least changes that would make it fit."""

import bisect
import logging
import math
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any, TypeVar

import psutil

from asyncdflash.compile.compiler import remote_of
from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.generate.recorded import Recorded
from asyncdflash.model.target.pretrained import load_model_config
from asyncdflash.model.target.quantised import as_if_trusted
from asyncdflash.model.target.source import locate, pinned
from asyncdflash.plan.estimate import Estimator, Workload, expected_workload
from asyncdflash.plan.gpus import CARDS, PER_MACHINE, Rental, visible_gpus
from asyncdflash.plan.memory import OUTSIDE_TORCH
from asyncdflash.plan.minutes import FEWEST_ANSWERS, Prices, compiled_if_worth_it
from asyncdflash.plan.placement import DoesNotFit, gb
from asyncdflash.plan.planner import Plan, plan_machine, trial_plan
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.runtime.cluster import processes_started_here
from asyncdflash.training.dataset import prepare_dataset
from asyncdflash_cache import Cache, key_of

log = logging.getLogger(__name__)
T = TypeVar("T")

# Tokens of answers from which a new drafter clearly beats prompt lookup, as docs/evidence.md shows.
_ENOUGH = 250_000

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
    plan = compiled_if_worth_it(plan_or_cure(config, rental))
    config, placement, placements = plan.config, plan.placement, plan.machine_placements
    estimator = Estimator(plan, rental)
    work = workload(estimator)
    tokens = work and int(work.store.supervised_counts()[: work.trained].sum())
    return {
        "processes": (not rental and processes_started_here()) or plan.processes,
        "why_processes": plan.why,
        "engine": config.target.engine,
        "workers": {
            "targets": [place for one in placements for place in one.targets],
            "drafters": [place for one in placements for place in one.drafters],
        },
        "devices": _memory(plan),
        "dtype": config.target.dtype,
        "drafter": config.drafter.model_dump(exclude_none=True),
        "drafter_parameters": plan.costs.parameters,
        "drafter_kv_bytes": plan.drafter.kv_bytes,
        "descends_from": config.origin and config.origin.credit,
        "micro_tokens": placement.budget.tokens,
        "checkpoint_activations": placement.checkpointing,
        "compile_target": config.compile.target,
        "shapes": {"tokens": placement.shapes.tokens, "slots": placement.shapes.slots},
        "steps": work.steps.total if work else config.train.steps,
        "answers_to_write": work and round(work.answers.count if work.answers else 0),
        "answer_tokens": tokens,
        **_cache(plan, rental),
        "estimate": asdict(estimator.estimate(work)),
        "findings": _too_little(work, tokens) if work and tokens else [],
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


def workload(estimator: Estimator) -> Workload | None:
    """Read the run's data, and foresee its answers and steps. None if it was given no data."""
    plan, data = estimator.plan, estimator.plan.config.data
    if not data.entries:
        return None
    # With no weights to test them by, only the answers that `generate` has marked count as its own.
    doubtful = data.regenerate == "auto" and bool(Recorded.of(data).unmarked)
    if doubtful:
        log.info(
            "this plan takes it that the target rewrites the data's answers. If they are its own, "
            "train finds that out and keeps them; --set data.regenerate=false prices that"
        )
    if not doubtful and (dataset := prepare_dataset(plan)):
        work = Workload(dataset.store, dataset.trained, plan.config, mix=dataset.mix)
    else:
        work = expected_workload(plan, data.rewrites or doubtful)
    affordable = None
    if minutes := plan.config.train.minutes:
        prices, seconds = Prices.of(estimator, work), 60 * minutes
        if work.answers:
            work = work.resized(max(FEWEST_ANSWERS, prices.more(seconds, 0)))
        affordable = prices.affordable(
            seconds - bool(work.answers) * len(work.store) * prices.writing
        )
    tokens = int(work.store.lengths[: work.trained].sum())
    work = replace(work, recipe=work.recipe.for_data(tokens, affordable))
    if affordable is None:
        return work
    steps = min(work.steps.total, max(1, work.steps.for_tokens(affordable)))
    return replace(work, recipe=work.recipe.changed(train={"steps": steps, "epochs": None}))


def _too_little(work: Workload, tokens: int) -> list[str]:
    """The finding of a new drafter that has too few answers to learn from."""
    recipe, short = work.recipe, _ENOUGH / tokens
    if recipe.origin or short <= 1:
        return []
    enough = f"About {float(f'{len(work.store) * short:.2g}'):,.0f} conversations would be enough"
    if recipe.train.minutes and work.answers:
        enough += f", which would take about {math.ceil(recipe.train.minutes * short):,} minutes"
    return [
        f"The run learns from only {tokens:,} tokens of answers, so its drafter may do little "
        f"better than prompt lookup. {enough}. That holds for prompts of one kind, and varied ones "
        "take many times more. A warm start, with drafter.init, needs fewer."
    ]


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
        # A published drafter that did not fit has been given up already.
        init = config.drafter.init if config.drafter.warm else "none"
        config = config.changed(target=pinned(config.target), drafter={"init": init})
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
    recipe = recipe_for(config, load_model_config(config.target), bool(rental or visible_gpus()))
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
