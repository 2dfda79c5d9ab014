"""The `merge` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncdflash_cli.options import Json, Settings, print_result


def command(
    adapter: Annotated[
        str, typer.Argument(metavar="ADAPTER", help="A PEFT adapter's folder or hub name.")
    ],
    out: Annotated[Path, typer.Option("--out", metavar="DIR", help="A new folder for the model.")],
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Merge an adapter, for a server that cannot apply it.

    Training needs no merging. The serving commands include this step where it is needed.

    \b
    Example:
      asyncdflash merge adapters/mine --out models/mine
    """
    from asyncdflash.config import load_config

    config = load_config(None, settings or [], {"target.model": adapter})

    from asyncdflash.merge import merge

    done = merge(config, out)
    already = "" if done.written else ", merged already"
    print_result(done, f"model: {done.model} ({done.dtype}{already})", as_json)
