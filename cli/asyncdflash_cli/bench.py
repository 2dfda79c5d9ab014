"""The `bench` command."""

from typing import Annotated

import typer

from asyncdflash.run.bench import Bench
from asyncdflash_cli.options import Data, Json, Settings, print_result


def command(
    endpoint: Annotated[
        str, typer.Option(metavar="URL", help="The server with the drafter. It ends in /v1.")
    ],
    data: Data = None,
    baseline: Annotated[
        str | None, typer.Option(metavar="URL", help="The same target, served with no drafter.")
    ] = None,
    drafter: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Its run or folder, to compare the server with training."),
    ] = None,
    concurrency: Annotated[
        list[int] | None,
        typer.Option(
            min=1, max=4096, metavar="N", help="Requests in flight. Repeat for more. Default: 1."
        ),
    ] = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, metavar="N", help="Prompts. Default: 32, or 8 per request in flight."),
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Per answer. Default: 128.")
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="0 is greedy. Default: --drafter's, or else 0."),
    ] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Measure a running vLLM, SGLang or llama.cpp server.

    It gives the acceptance length and the speed-up, and says what holds them back.

    \b
    Example:
      asyncdflash bench --endpoint http://localhost:8000/v1 --data held_out.jsonl
    """
    from asyncdflash.bench.job import bench
    from asyncdflash.config.load import load_eval_config

    flags = {
        "data.paths": data,
        "generate.endpoint": endpoint,
        "generate.max_new_tokens": max_new_tokens,
        "generate.temperature": temperature,
    }
    config = load_eval_config(settings or [], flags)
    result = bench(config, baseline, drafter, concurrency or [1], limit)
    print_result(result, describe(result), as_json)


def describe(result: Bench) -> str:
    """Write a result out as the text that the command prints."""

    def figure(value: float | None, spread: list[float] | None = None, digits: int = 2) -> str:
        ends = " to ".join(f"{end:,.{digits}f}" for end in spread or [])
        return "-" if value is None else f"{value:,.{digits}f}" + (f" ({ends})" if ends else "")

    table = [["Concurrency", "Acceptance length", "Tokens/s", "Baseline", "Speed-up"]] + [
        [
            str(load.concurrency),
            figure(load.acceptance_length),
            figure(load.tokens_per_second, load.tokens_per_second_range, 1),
            figure(load.baseline_tokens_per_second, digits=1),
            figure(load.speedup, load.speedup_range),
        ]
        for load in result.loads
    ]
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    lines = [f"{result.server}, {result.prompts:,} prompts, temperature {result.temperature:g}", ""]
    lines += ["".join(map(str.ljust, row, widths)).rstrip() for row in table]
    best, estimate = result.best_drafted_tokens, result.best_speedup_estimate
    guess = f", for an estimated speed-up of {estimate:.2f}" if estimate else ""
    slots, stop = enumerate(result.acceptance_by_slot, 1), result.stops_paying_at
    rows = {
        "Accepted by slot": "  ".join(f"{slot}: {share:.0%}" for slot, share in slots),
        "A round costs": result.round_cost and f"{result.round_cost:.2f} plain steps",
        "Best to draft": best and f"{best}{', as now' if best == result.drafted_tokens else guess}",
        "Stops paying": result.round_cost
        and (f"at concurrency {stop}" if stop else "at none of these"),
        "Speed-up": result.speedup is None and "not measured; pass --baseline",
    }
    lines += ["", *(f"{name:<19}{value}" for name, value in rows.items() if value)]
    return "\n".join(lines + [f"\n{finding}" for finding in result.findings])
