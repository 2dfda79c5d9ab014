"""The commands for a trained drafter: `eval`, `bench`, `export`, `merge` and `report`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from asyncdflash.errors import InputError, printable
from asyncdflash.outputs.figures import Difference
from asyncdflash.outputs.results import EvalResult
from asyncdflash.outputs.speedup import DRAFTER, PAYS, Bench
from asyncdflash.serve import BenchOptions
from asyncdflash_cli.options import Data, Json, Settings, print_result, serving

MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Per answer. Default: 128.")
]


def eval_command(
    drafter: Annotated[
        str, typer.Argument(metavar="DRAFTER", help="A drafter's folder or hub name, or a run.")
    ],
    data: Data = None,
    against: Annotated[
        str | None,
        typer.Option(metavar="OTHER", help="A second drafter, to measure on the same answers."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option("--target", metavar="MODEL", help="Default: the drafter's recorded target."),
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Use only the first N prompts.")
    ] = None,
    max_new_tokens: MaxNewTokens = None,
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
    Examples:
      asyncdflash eval runs/mine/drafter --data held_out.jsonl --limit 50
      asyncdflash eval runs/next --against runs/mine --data held_out.jsonl
    """
    from asyncdflash.config import load_eval_config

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

    result = evaluate(config, drafter, limit, last_turn, against)
    print_result(result, describe(result), as_json)


def describe(result: EvalResult) -> str:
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
    if result.verdict:
        rows["The other drafter"] = length(result.other_acceptance_length)
        rows["Verdict"] = str(
            Difference(result.difference, result.difference_error, result.verdict)
        )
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


def bench_command(
    run: Annotated[
        Path | None, typer.Argument(metavar="[RUN]", help="The run whose drafter is measured.")
    ] = None,
    server: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The server to start: vllm, sglang or llama.cpp."),
    ] = None,
    data: Data = None,
    server_program: Annotated[
        str | None, typer.Option(metavar="PATH", help="Its program. Default: the one on PATH.")
    ] = None,
    server_args: Annotated[
        str, typer.Option(metavar="TEXT", help="Further options for it, as one quoted text.")
    ] = "",
    target_gguf: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="llama.cpp's target. Default: it is converted."),
    ] = None,
    endpoint: Annotated[
        str | None,
        typer.Option(metavar="URL", help="Measure this running server instead. It ends in /v1."),
    ] = None,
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
    max_new_tokens: MaxNewTokens = None,
    temperature: Annotated[
        float | None,
        typer.Option(metavar="T", help="0 is greedy. Default: the drafter's, or else 0."),
    ] = None,
    settings: Settings = None,
    as_json: Json = False,
) -> None:
    """Find a drafter's best settings in vLLM, SGLang or llama.cpp.

    It starts the server, measures the speed-up, and ends with the line to paste. With --endpoint,
    it measures a server that is already running.

    \b
    Examples:
      asyncdflash bench runs/mine --server vllm
      asyncdflash bench --endpoint http://localhost:8000/v1 --data held_out.jsonl
    """
    from asyncdflash.config import load_eval_config
    from asyncdflash.serve.bench import bench

    flags = {
        "data.paths": data,
        "generate.endpoint": endpoint,
        "generate.max_new_tokens": max_new_tokens,
        "generate.temperature": temperature,
    }
    config = load_eval_config(settings or [], flags, needs_data=False)
    started = server, server_program, server_args, target_gguf
    result = bench(
        config, BenchOptions(run, concurrency or [1], limit, *started, baseline, drafter)
    )
    print_result(result, describe_bench(result), as_json)


def describe_bench(result: Bench) -> str:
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
    lines = [f"{result.server}, {result.prompts:,} prompts, temperature {result.temperature:g}", ""]
    tried = [
        [
            f"{one}{' (failed)' * bool(one.error)}",
            *map(figure, (one.acceptance_length, one.speedup, one.final_speedup)),
        ]
        for one in result.tried
    ]
    heads = ["Setting", "Acceptance length", "Speed-up in choosing", "On the other prompts"]
    lines += [*_aligned([heads, *tried]), ""] * bool(tried) + _aligned(table)
    slots, stop = enumerate(result.acceptance_by_slot, 1), result.stops_paying_at
    rows = {
        "Accepted by slot": "  ".join(f"{slot}: {share:.0%}" for slot, share in slots),
        "A round costs": result.round_cost and f"{result.round_cost:.2f} plain steps",
        "Timing noise": result.noise is not None and f"{result.noise:.0%}",
        "Stops paying": result.round_cost
        and (f"at concurrency {stop}" if stop else "at none of these"),
        "Speed-up": result.speedup is None and "not measured; pass --baseline",
    }
    lines += ["", *(f"{name:<19}{value}" for name, value in rows.items() if value)]
    ending = result.reason
    if result.command:
        ending = f"This line runs {result.speedup:.2f} times as fast:\n  {result.command}"
    elif own := [one for one in result.tried if one.method != DRAFTER and one.final_speedup]:
        fastest = max(own, key=lambda one: one.final_speedup or 0)
        if (fastest.final_speedup or 0) >= PAYS and result.is_fair:
            ending = f"{ending} Its line is:\n  {fastest.command}"
    return "\n".join(lines + [f"\n{text}" for text in [*result.findings, ending] if text])


def _aligned(table: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) + 2 for column in zip(*table, strict=True)]
    return ["".join(map(str.ljust, row, widths)).rstrip() for row in table]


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
    from asyncdflash.serve.export import export_to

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


def report_command(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="The runs' folders.")],
    out: Annotated[
        Path | None,
        typer.Option("--out", metavar="FILE", help="The page. For one run: RUN/report.html."),
    ] = None,
    sample: Annotated[
        bool, typer.Option("--sample", help="Include a held-out prompt and its answer.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Write one page about a run, or compare several.

    \b
    Examples:
      asyncdflash report runs/mine
      asyncdflash report runs/mine runs/other --out compared.html
    """
    if len(runs) > 1 and not out:
        raise InputError("a page about several runs needs a name: pass --out FILE.html")

    from asyncdflash.outputs.report import write_comparison, write_report

    if len(runs) > 1 and out:
        compared = write_comparison(runs, out, sample)
        text = f"{compared.report} ({len(runs)} runs; differing settings: {len(compared.settings)})"
        print_result(compared, text, as_json)
    else:
        done = write_report(runs[0], out, sample)
        print_result(done, f"{done.report} ({done.status}, {done.steps:,} steps)", as_json)
