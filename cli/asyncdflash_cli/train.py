"""The `train` command."""

import shlex
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from asyncdflash.run.bench import load_bench
from asyncdflash.run.figures import Figures
from asyncdflash_cli.options import ConfigFile, Data, Json, Settings, Target, print_result, serving


def command(
    config_file: ConfigFile = None,
    target: Target = None,
    data: Data = None,
    out: Annotated[
        Path | None,
        typer.Option(
            "--out", metavar="DIR", help="The run's folder. Default: runs/<target's name>."
        ),
    ] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Warm up, train, and leave a drafter in DIR/drafter. The same command again resumes.

    \b
    Example:
      asyncdflash train --target Qwen/Qwen3-8B --data chats.jsonl --out runs/mine
    """
    from asyncdflash.config import load_config
    from asyncdflash.run.trackers import check_installed

    config = load_config(config_file, settings or [], {"target.model": target, "data.paths": data})
    check_installed(config.track)

    from asyncdflash.launch.train import train

    out = out or Path("runs", Path(config.target.model).absolute().name)
    result = train(config, out)
    if result is None:
        return
    out = result.drafter.parent
    figures = Figures.of(result.summary)
    if not result.was_finished:
        figures = replace(figures, findings=[])  # The run has just logged them.
    lines = [serving(str(result.drafter), figures, result.serve, load_bench(out))]
    lines.append(
        f"\nFor its charts and a sample answer: asyncdflash report {shlex.quote(str(out))}"
    )
    if result.was_finished:
        lines.append(
            f"\n{out} had already finished, and nothing was changed. To train further, pass a new "
            f"--out and --set drafter.init={result.drafter}"
        )
    value = asdict(result.summary) | {"drafter": str(result.drafter), "serve": result.serve}
    print_result(value, "\n".join(lines), as_json)
