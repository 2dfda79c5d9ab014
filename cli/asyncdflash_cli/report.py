"""The `report` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncdflash.base.errors import InputError
from asyncdflash_cli.options import Json, print_result


def command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The runs' folders.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="The page. For one run: RUN/report.html."),
    ] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Include a held-out prompt and its answer.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write one page about a run, or compare several.

    \b
    Examples:
      asyncdflash report runs/mine
      asyncdflash report runs/mine runs/other --out compared.html
    """
    if len(runs) > 1 and not out:
        raise InputError("a page about several runs needs a name: pass --out FILE.html")

    from asyncdflash.report import write_comparison, write_report

    if len(runs) > 1 and out:
        compared = write_comparison(runs, out, sample)
        text = f"{compared.report} ({len(runs)} runs; differing settings: {len(compared.settings)})"
        print_result(compared, text, as_json)
    else:
        done = write_report(runs[0], out, sample)
        print_result(done, f"{done.report} ({done.status}, {done.steps:,} steps)", as_json)
