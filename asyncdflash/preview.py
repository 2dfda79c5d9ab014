"""This module serves the `plan` command: it says what a run would do, and loads no weights."""

from collections import ChainMap
from dataclasses import asdict
from typing import Any

from asyncdflash.compile.compiler import remote_of
from asyncdflash.config import Config
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.tokenise import open_data
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.plan.cards import Rental
from asyncdflash.plan.estimate import estimate
from asyncdflash.plan.fitting import plan_or_cure
from asyncdflash.plan.memory import OUTSIDE_TORCH
from asyncdflash.plan.planner import Plan
from asyncdflash.plan.workload import Workload, expected_workload
from asyncdflash.runtime.cluster import processes_started_here
from asyncdflash.training.dataset import split
from asyncdflash_cache import Cache, key_of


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
    config, data = plan.config, plan.config.data
    if not (data.paths or data.invent):
        return None
    if not (data.regenerate or data.invent):
        size = plan.costs.target.vocab_size
        template = ChatTemplate(load_tokenizer(config.target), data.thinking, vocab_size=size)
        store = open_data(data, template, Cache(config.cache.folder).tokens)
        if not store.counts.prompts_only:
            dataset = split(data, plan.recipe, store)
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
