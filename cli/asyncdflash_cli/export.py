"""The `export` command."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from asyncdflash_cli.options import Json, report, serving


def command(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the drafter goes.")],
    step: Annotated[
        int | None, typer.Option("--step", metavar="N", help="Default: the newest checkpoint.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a servable drafter from a checkpoint, even while the run goes on.

    \b
    Example: asyncdflash export runs/qwen --out drafters/qwen --step 2000
    """
    from asyncdflash.export import export
    from asyncdflash.run_folder import RunFolder

    done = export(RunFolder(run), out, step)
    text = f"step: {done.step}\n" + serving(done.drafter, done.acceptance_length, done.serve)
    report(asdict(done), text, as_json)
