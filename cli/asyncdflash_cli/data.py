"""The commands that prepare the data: `data` and `generate`."""

import itertools
import sys
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from asyncdflash.errors import printable
from asyncdflash_cli.options import Data, Json, Settings, Target, print_result

_PERCENTILES = {"min": 0, "median": 50, "p90": 90, "p99": 99, "max": 100}

if TYPE_CHECKING:
    from asyncdflash.data.store.tokenise import TokenStore


def data_command(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Files, folders, globs or hub data sets."),
    ],
    target: Target = None,
    show: Annotated[
        int, typer.Option("--show", metavar="N", min=0, help="How many samples to print.")
    ] = 1,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Show what will be learned from these files.

    \b
    Example:
      asyncdflash data chats.jsonl --target Qwen/Qwen3-8B --show 3
    """
    from asyncdflash.config import load_config
    from asyncdflash.data.read.sources import find_sources

    config = load_config(None, settings or (), {"data.paths": paths, "target.model": target})
    find_sources(config.data.paths)  # a mistyped path should not wait for torch to load

    import numpy as np

    from asyncdflash.data.store.file import by_source, source_lines
    from asyncdflash.data.store.tokenise import default_max_length, open_data
    from asyncdflash.data.traffic import traffic_of
    from asyncdflash.model.target.pretrained import load_model_config, load_template, with_images
    from asyncdflash_cache import Cache

    config = with_images(config)
    template = load_template(config)
    max_length = config.data.max_length or default_max_length(load_model_config(config.target))
    data, tokenizer = config.data.changed(max_length=max_length), template.tokenizer
    store = open_data(data, template, Cache(config.cache.folder).tokens)

    sources = by_source(data, store)
    lines, lengths = store.counts.lines() + source_lines(sources), {}
    layouts = {n: store.counts.layouts.get(str(i), []) for i, n in enumerate(data.entries)}
    for name, used in layouts.items():
        sources[name]["layout"] = "; ".join(used) or None
        lines += [printable(f"{name} is read in the layout: {one}") for one in used]
    if traffic := traffic_of(data, tokenizer):
        lines.append(str(traffic))
    if duplicates := store.duplicates:
        lines.append(
            f"{duplicates:,} duplicates: they repeat an earlier prompt, so "
            f"{store.rows - duplicates:,} prompts are distinct"
        )
    if len(store):
        values = np.percentile(store.lengths, list(_PERCENTILES.values()), method="nearest")
        lengths = dict(zip(_PERCENTILES, map(int, values), strict=True))
        spread = ", ".join(f"{name} {value:,}" for name, value in lengths.items())
        lines.append(f"lengths in tokens: {spread} (data.max_length is {max_length:,})")
    if data.rewrites:
        lines.append(
            "these are the files' answers; data.regenerate will have the target rewrite them"
        )
    samples = [_sample(store, index, tokenizer) for index in range(min(show, len(store)))]
    for number, sample in enumerate(samples, 1):
        lines += ["", f"--- sample {number}; the supervised tokens are in [[ ]]", _shown(sample)]
    details = {
        "duplicates": duplicates,
        "max_length": max_length,
        "lengths": lengths,
        "samples": samples,
        "by_source": sources,
        "layouts": layouts,
        "log": traffic and asdict(traffic),
    }
    print_result(store.counts.to_json() | details, "\n".join(lines), as_json, styled=True)


def _sample(store: "TokenStore", index: int, tokenizer: Any) -> list[dict[str, Any]]:
    """Split a conversation's text into runs that are supervised or not."""
    from asyncdflash.data.read.images import decoded

    tokens, supervised = store[index]
    runs, end, before = [], 0, ""
    for learned, run in itertools.groupby(supervised.tolist()):
        end += len(list(run))
        # Decoded alone, a run would lose a SentencePiece token's leading space.
        text = decoded(tokenizer, tokens[:end])
        runs.append({"text": text[len(before) :], "supervised": learned})
        before = text
    return runs


def _shown(sample: list[dict[str, Any]]) -> str:
    """Join a sample's runs, with the supervised ones in brackets and, on a terminal, in colour."""
    from rich.console import Console
    from rich.text import Text

    text = Text()
    for run in sample:
        plain = printable(run["text"])
        text.append(*((f"[[{plain}]]", "bold green") if run["supervised"] else (plain,)))
    console = Console(file=sys.stdout, soft_wrap=True)
    with console.capture() as captured:
        console.print(text, end="")
    return captured.get().rstrip("\n")


def generate_command(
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
    from asyncdflash.config import load_generate_config

    flags = {"target.model": target, "data.paths": data, "generate.endpoint": endpoint}
    config = load_generate_config(settings or [], flags)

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
