"""The `eval` command."""

from typing import TYPE_CHECKING, Annotated

import typer

from asyncdflash.base.errors import printable
from asyncdflash_cli.options import Data, Json, Settings, print_result

if TYPE_CHECKING:
    from asyncdflash.evaluate import Evaluation


def command(
    drafter: Annotated[
        str, typer.Argument(metavar="DRAFTER", help="A drafter's folder or hub name, or a run.")
    ],
    data: Data = None,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="MODEL", help="Default: the drafter's recorded target."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Use only the first N prompts.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Per answer. Default: 128.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="0 is greedy. Default: the run's serve.temperature."),
    ] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", help="Sample from this much of the probability.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option(metavar="K", help="Sample from the K likeliest tokens.")
    ] = None,
    last_turn: Annotated[
        bool,
        typer.Option("--last-turn", help="Answer each chat's last turn, not its first."),
    ] = False,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Measure a drafter by real speculative decoding.

    Each prompt is also decoded plainly, to compare the speed and the output.

    \b
    Example:
      asyncdflash eval runs/mine/drafter --data held_out.jsonl --limit 50
    """
    from asyncdflash.config.load import load_eval_config

    flags = {
        "target.model": target,
        "data.paths": data,
        "generate.max_new_tokens": max_new_tokens,
        "generate.temperature": temperature,
        "generate.top_p": top_p,
        "generate.top_k": top_k,
    }
    config = load_eval_config(settings or [], flags)

    from asyncdflash.evaluate import evaluate

    result = evaluate(config, drafter, limit, last_turn)
    print_result(result, describe(result), as_json)


def describe(result: "Evaluation") -> str:
    """Write an evaluation out as the text that the command prints."""

    def length(value: float | None) -> str:
        return "none: every answer ended at its first token" if value is None else f"{value:.2f}"

    if result.identical is None:
        output = "sampled from the target's distribution"
    elif result.identical:
        output = "identical to plain greedy decoding"
    else:
        output = (
            f"differs from plain greedy decoding on {len(result.differing):,} prompts "
            f"(first: {result.differing[0]})"
        )
    slots, error = enumerate(result.acceptance_by_slot, 1), result.acceptance_error
    rows = {
        "Prompts": f"{result.prompts:,} ({result.tokens:,} new tokens)",
        "Sampling": result.how_sampled,
        "Acceptance length": f"{length(result.acceptance_length)} (block of {result.block_size})",
        "Standard error": "unknown" if error is None else f"{error:.2f}",
        "Prompt lookup": length(result.lookup_acceptance_length),
        "Accepted by slot": "  ".join(f"{slot}: {share:.0%}" for slot, share in slots),
        "By position": "  ".join(
            f"{band['start']:,}-{band['stop'] - 1:,}: {band['acceptance_length']:.2f}"
            for band in result.by_position
        )
        or "none",
        "Speedup": f"{result.speedup:.2f}x on {result.device} ({result.tokens_per_second:,.1f} "
        f"tok/s; plain decoding {result.plain_tokens_per_second:,.1f})",
        "Output": output,
    }
    lines = [f"{name:<19}{value}" for name, value in rows.items()]
    for name, source in result.by_source.items() if len(result.by_source) > 1 else ():
        error, count = source["acceptance_error"], source["prompts"]
        figure = f"{length(source['acceptance_length'])} on {count:,} prompts"
        figure += "" if error is None else f" (standard error {error:.2f})"
        unused = "no prompt of it was decoded; --limit takes the first ones"
        lines.append(f"{printable(name)}: {figure if count else unused}")
    lines += result.findings
    if result.speedup < 1:
        lines.append("Here the drafter makes decoding slower, not faster.")
        if result.device == "cpu":
            lines.append(
                "That is usual on a CPU, where verifying a block costs more than a plain step. "
                "The acceptance length is what carries over to a GPU server."
            )
    if result.differing and result.dtype != "float32":
        lines.append(
            f"In {result.dtype} a block is rounded differently from one token, which can flip a "
            "near tie. To rule that out, pass --set target.dtype=float32."
        )
    return "\n".join(lines)
