"""The `asyncdflash` command: its subcommands, how it shows their logs, and its exit status."""

import logging
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from functools import partial
from typing import Annotated, Any, TextIO, cast

import typer

from asyncdflash import process
from asyncdflash.errors import Error, printable
from asyncdflash.files import as_text
from asyncdflash.process import LineStream, logging_to, quieten_libraries
from asyncdflash_cli import cache, data, drafter, train

log = logging.getLogger("asyncdflash")  # the logger whose records a command shows

_COLOUR_OR_MOVE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")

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


class _Lines(logging.Formatter):
    """Formats a record as its plain message, with a label only for a warning or an error."""

    def format(self, record: logging.LogRecord) -> str:
        """Return the record's line, safe to show on a terminal."""
        label = f"{record.levelname.lower()}: " if record.levelno >= logging.WARNING else ""
        return label + printable(record.getMessage())


def _show_plain(show: Callable[[str], None], line: str) -> None:
    """Show a library's line without its colours, unless it is blank or a progress bar."""
    if "\r" not in line and (plain := _COLOUR_OR_MOVE.sub("", line)).strip():
        show(plain)


@contextmanager
def _brief_warnings() -> Iterator[None]:
    """Log each Python warning once and in one line, unless -W asks for more.

    Deprecations are left out, since only a programmer can act on them.
    """
    seen: set[str] = set()

    def show(message: Warning | str, category: type[Warning], *_: Any) -> None:
        line = str(message).strip().partition("\n")[0]
        if line not in seen and not issubclass(category, DeprecationWarning | FutureWarning):
            seen.add(line)
            log.warning("%s", line)

    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.showwarning = cast(Any, show)
        yield


@contextmanager
def showing_logs() -> Iterator[None]:
    """Show the log and the libraries' messages on standard error while a command runs."""
    quieten_libraries()
    handler: logging.Handler
    with ExitStack() as stack:
        # Under torchrun, one process speaks for its machine.
        quiet = os.environ.get("LOCAL_RANK", "0") != "0"
        if sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown") and not quiet:
            from asyncdflash_cli.view import View

            handler = view = View(sys.stderr)
            above_the_view = LineStream(sys.stderr, partial(_show_plain, view.print))
            stack.enter_context(redirect_stderr(cast(TextIO, above_the_view)))
        else:
            handler = logging.StreamHandler(sys.stderr)
            handler.setLevel(logging.WARNING if quiet else logging.INFO)
        handler.setFormatter(_Lines())
        stack.callback(handler.close)
        stack.enter_context(logging_to(handler, logging.DEBUG))
        stack.enter_context(_brief_warnings())
        yield


app.command("train")(train.train_command)
app.command("warmup")(train.warmup_command)
app.command("plan")(train.plan_command)
app.command("data")(data.data_command)
app.command("generate")(data.generate_command)
app.command("eval")(drafter.eval_command)
app.command("bench")(drafter.bench_command)
app.command("export")(drafter.export_command)
app.command("merge")(drafter.merge_command)
app.command("report")(drafter.report_command)
app.command("doctor")(train.doctor_command)
app.add_typer(cache.app, name="cache")


def _show_version(asked: bool) -> None:
    if asked:
        from asyncdflash.doctor import versions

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
