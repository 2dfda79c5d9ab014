"""The `report` command."""

from asyncdflash_cli.options import Json, Run, print_result


def command(run: Run, as_json: Json = False) -> None:
    """Write RUN/report.html, one page about a live or ended run.

    \b
    Example:
      asyncdflash report runs/mine
    """
    from asyncdflash.report import write_report

    done = write_report(run)
    print_result(done, f"{done.report} ({done.status}, {done.steps:,} steps)", as_json)
