"""The `plan` command."""

import textwrap
from typing import Annotated, Any

import typer

from asyncdflash_cli.options import ConfigFile, Data, Json, Settings, Target, print_result


def command(
    config_file: ConfigFile = None,
    target: Target = None,
    data: Data = None,
    settings: Settings = None,
    gpus: Annotated[
        str | None,
        typer.Option("--gpus", metavar="8xH100", help="Plan for cards that are not here."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show whether a run fits, and what it will cost.

    That is its processes, workers, memory, shapes and steps, whether the cache will hit, and an
    estimate of its hours and disk. No weights are loaded.

    \b
    Examples:
      asyncdflash plan --target Qwen/Qwen3-8B --data chats.jsonl
      asyncdflash plan --target Qwen/Qwen3-8B --data chats.jsonl --gpus 8xH100
    """
    from asyncdflash.config import load_config

    config = load_config(config_file, settings or [], {"target.model": target, "data.paths": data})

    from asyncdflash.plan.cards import Rental
    from asyncdflash.preview import preview

    plan = preview(config, None if gpus is None else Rental.parse(gpus))
    print_result(plan, _text(plan), as_json)


def _text(plan: dict[str, Any]) -> str:
    drafter, shapes = plan["drafter"], plan["shapes"]
    rows = {
        "drafter": f"{drafter['layers']} layers, blocks of {drafter['block_size']}, target layers "
        f"{drafter['target_layers']}, {plan['dtype']}",
        "micro-batch": f"{plan['micro_tokens']:,} tokens; shapes up to {shapes['tokens']:,} tokens "
        f"and {shapes['slots']:,} slots",
        "processes": f"{plan['processes']}: {plan['why_processes']}",
        "activations": "recomputed" if plan["checkpoint_activations"] else "kept",
        "target": "compiled" if plan["compile_target"] else "eager",
        "steps": f"{plan['steps']:,}" if plan["steps"] else "known once the data has its answers",
        "cache": plan["cache"] + (f": {plan['why']}" if plan["why"] else ""),
    }
    for device, use in plan["devices"].items():
        workers = [
            f"{role[:-1]}-{index}"
            for role, devices in plan["workers"].items()
            for index, where in enumerate(devices)
            if device in where.split("+")
        ]
        room = f" of {use['total_gb']:.1f}, {use['free_gb']:.1f} free" if "total_gb" in use else ""
        rows[device] = (
            f"{' '.join(workers)}: {use['needed_gb']:.1f} GB{room} (target {use['target_gb']:.1f}, "
            f"drafter {use['drafter_gb']:.1f}, activations {use['activations_gb']:.1f})"
        )
    estimate = plan["estimate"]
    rows |= {
        "answering": _time(estimate["generate_hours"]),
        "training": _time(estimate["train_hours"]),
        "disk": f"about {estimate['disk_gb']:,.1f} GB",
        "basis": f"\n{'':13}".join(textwrap.wrap(estimate["basis"], 87, break_on_hyphens=False)),
    }
    return "\n".join(f"{name:<12} {value}" for name, value in rows.items())


def _time(hours: float | None) -> str:
    if not hours:
        return "not estimated" if hours is None else "not needed"
    return f"about {hours:,.1f} hours" if hours >= 1 else f"about {max(1, 60 * hours):.0f} min"
