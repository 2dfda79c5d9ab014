"""The commands that make a drafter: `doctor`, `plan`, `warmup` and `train`."""

import shlex
import shutil
import textwrap
import time
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import typer

from asyncdflash.errors import InputError, first_line
from asyncdflash.outputs.figures import Figures
from asyncdflash.outputs.speedup import load_bench
from asyncdflash_cli.options import ConfigFile, Data, Json, Settings, Target, print_result, serving

Minutes = Annotated[
    float | None,
    typer.Option("--minutes", metavar="N", help="Aim at the best drafter that this time allows."),
]


def doctor_command(target: Target = None, as_json: Json = False) -> None:
    """Check that this machine can train, with no network or weights.

    It ends with a few compiled steps on every GPU, or else on the CPU, and holds their numbers
    against plain PyTorch's on the CPU. With --target, it also checks that a run on that model fits.
    The status is 1 if a check fails.

    \b
    Example:
      asyncdflash doctor --target Qwen/Qwen3-8B
    """
    from asyncdflash.doctor import Check, check_versions

    checks = [check_versions()]
    try:
        from asyncdflash.doctor.machine import examine
    except Exception as error:
        cure = "Install asyncdflash again, in a new virtual environment"
        detail = f"a library does not load ({first_line(error)}). {cure}"
        checks.append(Check("imports", "failed", detail))
    else:
        checks += examine(target)
    width = max(len(check.name) for check in checks)
    lines = [f"{check.status:<8} {check.name:<{width}}  {check.detail}" for check in checks]
    print_result({"checks": checks}, "\n".join(lines), as_json)
    raise typer.Exit(int(any(check.status == "failed" for check in checks)))


def plan_command(
    config_file: ConfigFile = None,
    target: Target = None,
    data: Data = None,
    minutes: Minutes = None,
    settings: Settings = None,
    gpus: Annotated[
        str | None,
        typer.Option("--gpus", metavar="8xH100", help="Plan for cards that are not here."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show whether a run fits, and what it will cost.

    That is its processes, workers, memory, shapes, answers and steps, whether the cache will hit,
    an estimate of its hours and disk, and whether the data is enough. No weights are loaded.

    \b
    Examples:
      asyncdflash plan --target Qwen/Qwen3-8B --data chats.jsonl
      asyncdflash plan --target Qwen/Qwen3-8B --data chats.jsonl --gpus 8xH100
    """
    from asyncdflash.config import load_config

    flags = {"target.model": target, "data.paths": data, "train.minutes": minutes}
    config = load_config(config_file, settings or [], flags)

    from asyncdflash.plan.gpus import Rental
    from asyncdflash.preview import preview

    plan = preview(config, None if gpus is None else Rental.parse(gpus))
    print_result(plan, _text(plan), as_json)


def _text(plan: dict[str, Any]) -> str:
    drafter, shapes = plan["drafter"], plan["shapes"]
    about = "about " * bool(plan["answers_to_write"])
    rows = {
        "drafter": f"{plan['drafter_parameters']:,} parameters in {drafter['layers']} layers, "
        f"blocks of {drafter['block_size']}, target layers {drafter['target_layers']}, "
        f"{plan['dtype']}",
        "attention": f"{drafter['heads']} heads of {drafter['head_dim']} with "
        f"{drafter['kv_heads']} KV heads, so {plan['drafter_kv_bytes']:,} bytes of cache a token",
        "start": "fresh weights" if drafter["init"] == "none" else drafter["init"],
        "micro-batch": f"{plan['micro_tokens']:,} tokens; shapes up to {shapes['tokens']:,} tokens "
        f"and {shapes['slots']:,} slots",
        "processes": f"{plan['processes']}: {plan['why_processes']}",
        "activations": "recomputed" if plan["checkpoint_activations"] else "kept",
        "target": _target(plan),
        "answers": _answers(plan["answers_to_write"], plan["answer_tokens"]),
        "steps": f"{about}{plan['steps']:,}" if plan["steps"] else "these depend on the data",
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
    }
    texts = [("basis", estimate["basis"]), *(("finding", one) for one in plan["findings"])]
    wrapped = [(name, textwrap.wrap(text, 87, break_on_hyphens=False)) for name, text in texts]
    lines = [*rows.items(), *((name, f"\n{'':13}".join(parts)) for name, parts in wrapped)]
    return "\n".join(f"{name:<12} {value}" for name, value in lines)


def _target(plan: dict[str, Any]) -> str:
    if plan["engine"] != "vllm":
        return "compiled" if plan["compile_target"] else "eager"
    places = plan["workers"]["targets"]
    return f"in vLLM, with a copy on {', and on '.join(places)}"


def _answers(written: int | None, tokens: int | None) -> str:
    if written is None:
        return "these depend on the data"
    if not written:
        return f"the data's own, with {tokens:,} tokens to learn from"
    return f"the target writes or rewrites {written:,}, with about {tokens:,} tokens to learn from"


def _time(hours: float | None) -> str:
    if not hours:
        return "not estimated" if hours is None else "not needed"
    return f"about {hours:,.1f} hours" if hours >= 1 else f"about {max(1, 60 * hours):.0f} min"


def warmup_command(
    config_file: ConfigFile = None,
    target: Target = None,
    minutes: Minutes = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Compile all that train will run, and store it. Needs only the target's config.json.

    \b
    Example:
      asyncdflash warmup --target Qwen/Qwen3-8B
    """
    from asyncdflash.config import load_config

    flags = {"target.model": target, "train.minutes": minutes}
    config = load_config(config_file, settings or [], flags)

    from asyncdflash.warmup import warmup

    done = warmup(config)
    text = f"cache {done.cache}: bundle {done.key}, {done.graphs} graphs, {done.seconds:.1f} s"
    print_result(done, text, as_json)


def train_command(
    config_file: ConfigFile = None,
    target: Target = None,
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="The run's folder. Default: runs/<target's name>."
        ),
    ] = None,
    earlier: Annotated[
        Path | None,
        typer.Option("--from", metavar="RUN", help="Take this run's settings and drafter."),
    ] = None,
    minutes: Minutes = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Warm up, train, and leave a drafter in DIR/drafter. The same command again resumes.

    \b
    Examples:
      asyncdflash train --target Qwen/Qwen3-8B --data chats.jsonl --out runs/mine --minutes 60
      asyncdflash train --from runs/mine --data more.jsonl --out runs/next
    """
    began = time.time()

    from asyncdflash.config import load_config
    from asyncdflash.outputs.trackers import check_installed

    flags = {"target.model": target, "data.paths": data, "train.minutes": minutes}
    config = load_config(config_file, settings or [], flags)
    if earlier:
        if config_file or not out:
            raise InputError("--from needs a new --out, and takes the place of a config file")
        from asyncdflash.training.refresh import refreshed

        config = refreshed(earlier, out, settings or [], flags)
    check_installed(config.track)

    from asyncdflash.launch.parent import train
    from asyncdflash.outputs.serving import PROGRAMS

    out = out or Path("runs", Path(config.target.model).absolute().name)
    result = train(config, out, began)
    if result is None:
        return
    out = result.drafter.parent
    figures = Figures.of(result.summary)
    if not result.was_finished:
        figures = replace(figures, findings=[])  # The run has just logged them.
    measured, run = load_bench(out), shlex.quote(str(out))
    lines = [serving(str(result.drafter), figures, result.serve, measured)]
    lines.append(f"\nFor its charts: asyncdflash report {run}")
    if result.was_finished:
        lines.append(
            f"\n{out} had already finished, and nothing was changed. To train further, raise "
            "train.epochs, train.steps or --minutes"
        )
    if not (measured and measured.tried):
        here = [name for name, program in PROGRAMS.items() if shutil.which(program)] or [*PROGRAMS]
        lines.append(
            "\nNext, find its best settings in your server (vllm, sglang or llama.cpp):\n"
            f"  asyncdflash bench {run} --server {here[0].lower()}"
        )
    value = asdict(result.summary) | {"drafter": str(result.drafter), "serve": result.serve}
    print_result(value, "\n".join(lines), as_json)
