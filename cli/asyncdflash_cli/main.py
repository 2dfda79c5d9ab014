"""The entry point: the list of commands, and errors turned into exit statuses."""

import faulthandler
import gc
import os
import signal
import sys

import typer

from asyncdflash.errors import Error
from asyncdflash_cache.errors import CacheError
from asyncdflash_cli import cache, data, eval, export, generate, plan, train, warmup
from asyncdflash_cli.display import showing_logs

app = typer.Typer(
    help="Train a DFlash drafter, so that your model decodes faster in vLLM, SGLang or llama.cpp.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(train.command)
app.command("warmup")(warmup.command)
app.command("plan")(plan.command)
app.command("data")(data.command)
app.command("generate")(generate.command)
app.command("eval")(eval.command)
app.command("export")(export.command)
app.add_typer(cache.app, name="cache")


def run(arguments: list[str]) -> int:
    """Run one command in this process and return its exit status."""
    try:
        with showing_logs():
            app(arguments, prog_name="asyncdflash")
    except (Error, CacheError) as error:
        print(f"error: {error}", file=sys.stderr)
        return error.status
    except SystemExit as end:
        return int(end.code or 0)
    return 0


def main() -> None:
    faulthandler.enable()
    # torch and transformers make millions of objects that never die. Looking for cycles among
    # them every 700 allocations, and again at exit, costs seconds.
    gc.set_threshold(200_000)
    # Changing shapes fragment CUDA's allocator otherwise. torch may read this as it is imported.
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    # Unwind on SIGTERM as on Ctrl-C, so that locks and partial files are cleaned up.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    status = run(sys.argv[1:])
    if status:
        # A worker stuck in torch or in a collective would block a normal exit, or abort it.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    gc.freeze()
    sys.exit(status)
