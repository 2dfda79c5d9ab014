"""The `generate` command."""

from pathlib import Path
from typing import Annotated

import typer

from asyncdflash_cli.options import Data, Json, Settings, Target, print_result


def command(
    out: Annotated[Path, typer.Option("--out", metavar="FILE", help="The JSONL file to write.")],
    target: Target = None,
    data: Data = None,
    endpoint: Annotated[
        str | None,
        typer.Option(
            "--endpoint",
            metavar="URL",
            help="An OpenAI-compatible server of the target. The key is OPENAI_API_KEY.",
        ),
    ] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Have the target write the answers. The same command again resumes.

    \b
    Example:
      asyncdflash generate --target Qwen/Qwen3-8B --data chats.jsonl --out answers.jsonl
    """
    from asyncdflash.base.errors import InputError
    from asyncdflash.config import load_config

    flags = {"target.model": target, "data.paths": data, "generate.endpoint": endpoint}
    config = load_config(None, ["data.regenerate=true", *(settings or [])], flags)
    if not config.data.regenerate:
        raise InputError("generate always rewrites the answers; drop data.regenerate=false")

    from asyncdflash.generate.job import generate_together
    from asyncdflash.runtime.cluster import claim_gpus, joined

    claim_gpus()
    with joined() as cluster:
        result = generate_together(cluster, config, out)
    if not result:  # Under torchrun, only the process that wrote the file reports.
        return
    invented = f", {result.invented:,} of them made up by the target" if result.invented else ""
    text = (
        f"{result.out} holds {result.conversations:,} conversations{invented}, "
        f"with {result.answers:,} answers by the target."
    )
    print_result(result, text, as_json)
