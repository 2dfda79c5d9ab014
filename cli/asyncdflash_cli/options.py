"""The arguments that several commands share, and how a command prints its result."""

import sys
from pathlib import Path
from typing import Annotated, Any

import orjson
import typer

from asyncdflash.errors import printable
from asyncdflash.files import as_text
from asyncdflash.outputs.figures import Figures
from asyncdflash.outputs.speedup import Bench, gain_in_words

ConfigFile = Annotated[
    Path | None,
    typer.Argument(metavar="[CONFIG]", help="A TOML file. Defaults follow from the target."),
]
Target = Annotated[
    str | None,
    typer.Option(
        "--target", metavar="MODEL", help="A model or an adapter: its folder or hub name."
    ),
]
Data = Annotated[
    list[str] | None,
    typer.Option("--data", metavar="PATH", help="A file, folder or glob. Repeat for more."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Set a config key. Repeat for more."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON value and nothing else.")]


def print_result(value: Any, text: str, as_json: bool, *, styled: bool = False) -> None:
    """Print a command's result, as JSON or as text. Nothing else goes to standard output.

    Pass `styled` for text that is already safe for a terminal and has our own colours in it.
    """
    value, text = as_text(value), as_text(text)
    text = text if styled else printable(text)
    # JSON is UTF-8 whatever the locale; text makes do with what the terminal can show.
    encoded = (
        orjson.dumps(value) if as_json else text.encode(sys.stdout.encoding, "backslashreplace")
    )
    sys.stdout.flush()
    sys.stdout.buffer.write(encoded + b"\n")
    sys.stdout.flush()


def serving(
    drafter: str, figures: Figures, commands: dict[str, str], bench: Bench | None = None
) -> str:
    """Write the text that ends `train` and `export`: the figures, the findings and how to serve."""
    measured = "not measured"
    if figures.acceptance_length is not None:
        beside = "; ".join(filter(None, [figures.how_sampled, *figures.comparisons()]))
        measured = f"{figures.acceptance_length:.2f}" + (f" ({beside})" if beside else "")
    lines = [f"drafter: {drafter}", f"held-out acceptance length: {measured}", *figures.findings]
    lines.append(f"\n{gain_in_words(bench)}")
    return "\n".join(lines + [f"\n{server}:\n  {command}" for server, command in commands.items()])
