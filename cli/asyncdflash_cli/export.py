"""The commands that write what a server loads: `export` and `merge`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from asyncdflash_cli.options import Json, Settings, print_result, serving


def export_command(
    run: Annotated[
        Path,
        typer.Argument(metavar="RUN", help="A run's folder. For GGUF or the hub, or a drafter's."),
    ],
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="PATH", help="A folder, or FILE.gguf for llama.cpp."),
    ] = None,
    step: Annotated[
        int | None, typer.Option("--step", metavar="N", help="Default: the best one measured.")
    ] = None,
    target_gguf: Annotated[
        Path | None,
        typer.Option("--target-gguf", metavar="FILE", help="The target's file, for its tokenizer."),
    ] = None,
    quantize: Annotated[
        Literal["f16", "q8_0"] | None,
        typer.Option("--quantize", case_sensitive=False, help="Of the GGUF file. Default: f16."),
    ] = None,
    draft_vocab: Annotated[
        int | None,
        typer.Option(
            "--draft-vocab", metavar="N", help="Let the GGUF draft only the N commonest tokens."
        ),
    ] = None,
    hub: Annotated[
        str | None, typer.Option("--hub", metavar="OWNER/NAME", help="Upload it to the hub.")
    ] = None,
    public: Annotated[bool, typer.Option("--public", help="Default: private.")] = False,
    as_json: Json = False,
) -> None:
    """Make a servable drafter from a checkpoint, even mid-run.

    \b
    Examples:
      asyncdflash export runs/mine --out drafters/mine --step 2000
      asyncdflash export runs/mine --out drafter.gguf --target-gguf target.gguf
      asyncdflash export runs/mine --hub me/my-drafter
    """
    from asyncdflash.serve.destination import export_to

    done = export_to(run, out, step, target_gguf, quantize, draft_vocab, hub, public)
    lines = [] if done.step is None else [f"step: {done.step}"]
    if out and not target_gguf:
        lines.append(serving(done.drafter, done, done.serve))
    else:
        lines += [f"drafter: {done.drafter}", *done.findings]
        lines += [f"\n{server}:\n  {words}" for server, words in done.serve.items()]
    print_result(done, "\n".join(lines), as_json)


def merge_command(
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

    from asyncdflash.serve.merge import merge

    done = merge(config, out)
    already = "" if done.written else ", merged already"
    print_result(done, f"model: {done.model} ({done.dtype}{already})", as_json)
