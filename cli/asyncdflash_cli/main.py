"""The entry point: the list of commands, and errors turned into exit statuses."""

import sys
from typing import Annotated

import typer

from asyncdflash.base import process
from asyncdflash.base.errors import Error, printable
from asyncdflash.base.files import as_text
from asyncdflash_cli import (
    bench,
    cache,
    data,
    doctor,
    eval,
    export,
    generate,
    merge,
    plan,
    report,
    train,
    warmup,
)
from asyncdflash_cli.display import showing_logs

_EXAMPLES = """\b
Examples:
  asyncdflash train --target Qwen/Qwen3-8B --data chats.jsonl --out runs/mine
  asyncdflash warmup --target Qwen/Qwen3-8B
  asyncdflash plan --target Qwen/Qwen3-8B --data chats.jsonl --gpus 8xH100
  asyncdflash data chats.jsonl --target Qwen/Qwen3-8B
  asyncdflash generate --target Qwen/Qwen3-8B --data chats.jsonl --out a.jsonl
  asyncdflash eval runs/mine/drafter --data held_out.jsonl
  asyncdflash bench --endpoint http://localhost:8000/v1 --data held_out.jsonl
  asyncdflash export runs/mine --out drafters/mine
  asyncdflash merge adapters/mine --out models/mine
  asyncdflash report runs/mine
  asyncdflash cache list
  asyncdflash doctor --target Qwen/Qwen3-8B
"""

app = typer.Typer(
    help="Train a DFlash drafter, so that your model decodes faster in vLLM, SGLang or llama.cpp.",
    epilog=_EXAMPLES,
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"]},
)
app.command("train")(train.command)
app.command("warmup")(warmup.command)
app.command("plan")(plan.command)
app.command("data")(data.command)
app.command("generate")(generate.command)
app.command("eval")(eval.command)
app.command("bench")(bench.command)
app.command("export")(export.command)
app.command("merge")(merge.command)
app.command("report")(report.command)
app.command("doctor")(doctor.command)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        from asyncdflash.doctor.versions import versions

        print(versions())
        raise typer.Exit


_VERSION = typer.Option(
    "--version",
    callback=_show_version,
    is_eager=True,
    help="Show our version, torch's and transformers'.",
)


@app.callback()
def _before_a_command(context: typer.Context, version: Annotated[bool, _VERSION] = False) -> None:
    context.with_resource(showing_logs())


def run(arguments: list[str]) -> int:
    """Run one command in this process and return its exit status."""
    try:
        app(arguments, prog_name="asyncdflash")
    except Error as error:
        print(f"error: {printable(as_text(str(error)))}", file=sys.stderr)
        return error.status
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def main() -> None:
    """Run the command that this process was started with, and end the process."""
    process.set_up()
    process.end(run(sys.argv[1:]))
