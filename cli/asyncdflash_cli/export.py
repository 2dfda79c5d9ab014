"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncdflash_cli.options import Json, Run, print_result, serving


def command(
    run: Run,
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="Where the drafter goes.")],
    step: Annotated[
        int | None, typer.Option("--step", metavar="N", help="Default: the newest checkpoint.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Make a servable drafter from a checkpoint, even mid-run.

    \b
    Example:
      asyncdflash export runs/mine --out drafters/mine --step 2000
    """
    from asyncdflash.export import export
    from asyncdflash.run.folder import RunFolder

    done = export(RunFolder(run), out, step, anyway=step is not None)
    text = f"step: {done.step}\n" + serving(done.drafter, done, done.serve)
    print_result(done, text, as_json)
