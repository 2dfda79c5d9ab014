"""`bench`: measures a running server, and says what holds its speed-up back."""

import logging
from collections.abc import Sequence, Set
from contextlib import AsyncExitStack, nullcontext
from dataclasses import replace
from datetime import date
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import anyio

from asyncdflash.config import Config, GenerateConfig, require_prompts
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Conversation, without_ids
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.store.prompts import prompt_key
from asyncdflash.errors import InputError
from asyncdflash.generate.endpoint import Endpoint, sendable
from asyncdflash.outputs.speedup import PAYS, Bench, require_free, save_bench
from asyncdflash.progress import phase
from asyncdflash.serve import BenchOptions
from asyncdflash.serve.server import Ask, Server
from asyncdflash.serve.timing import SAME_MODEL, Timing, share_alike, time_loads

if TYPE_CHECKING:
    from asyncdflash.serve.comparison import Trained


log = logging.getLogger(__name__)

_GOOD = 1.5  # the least acceptance length at which the drafter is not the one to blame
_OWN_COUNTS = "--per-request-spec-decode-metrics summary"

_FEWEST_PROMPTS, _PROMPTS_A_STREAM = 32, 8  # with no --limit


def bench(config: Config, options: BenchOptions) -> Bench:
    """Refuse options that do not go together, and then measure a running server or start one."""
    endpoint, run, server = config.generate.endpoint, options.run, options.server
    faults = {
        "pass RUN --server NAME to start a server, or --endpoint URL for one that is running": (
            bool(server) == bool(endpoint)
        ),
        "--server needs a run's folder, as in: bench runs/mine --server vllm": server and not run,
        "--baseline and --drafter go with --endpoint": server
        and (options.baseline or options.drafter),
        "--server-program, --server-args and --target-gguf go with --server": endpoint
        and (options.server_program or options.server_args or options.target_gguf),
        "name the drafter once, as RUN or as --drafter": run and options.drafter,
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise InputError(fault)
    if not (run and server):
        return _at_endpoint(config, options)
    from asyncdflash.serve.tune import tune  # It needs torch.

    return tune(config, run, server, options)


def _at_endpoint(config: Config, options: BenchOptions) -> Bench:
    """Measure the server at `generate.endpoint`. A drafter that is in a run keeps the result."""
    urls = {"--endpoint": config.generate.endpoint or "", "--baseline": options.baseline}
    endpoints = {flag: Endpoint(url, flag) for flag, url in urls.items() if url is not None}
    if len({endpoint.url("") for endpoint in endpoints.values()}) < len(endpoints):
        raise InputError("--baseline is the same server; start a second one with no drafter")
    config = config.with_defaults(data={"images": True})  # A server refuses them if it must.
    chats, trained = read_prompts(config, options), None
    if (drafter := options.run or options.drafter) is not None:
        from asyncdflash.serve.comparison import Trained

        trained = Trained(str(drafter), config)
        if trained.run:
            require_free(trained.run.path)
    result = anyio.run(_measure, config, endpoints, chats, options.concurrencies, trained)
    if trained and trained.run:
        save_bench(trained.run.path, result)
    return result


def read_prompts(
    config: Config, options: BenchOptions, known: Set[int] | None = None
) -> list[Conversation]:
    """The data's first prompts. Given the keys of `known` ones, it takes only others, each once."""
    require_prompts(config)
    counts, data, seen = Counts(), config.data.changed(answer_last=False), set()

    def is_wanted(chat: Conversation) -> bool:
        if known is None:
            return True
        is_new = (key := prompt_key(chat)) not in known and key not in seen
        seen.add(key)
        return is_new

    streams = max(options.concurrencies)
    limit = options.limit or max(_FEWEST_PROMPTS, _PROMPTS_A_STREAM * streams)
    prompts = filter(Conversation.opening, read_conversations(data, counts))
    chats = [*islice(filter(is_wanted, prompts), limit)]
    for line in counts.lines()[1:]:  # The first has totals, which only a token store knows.
        log.warning("%s", line)
    if not (chats or seen):
        raise InputError(
            f"found no usable prompt in {', '.join(config.data.paths)}; "
            "bench needs prompts, or conversations with a user's turn"
        )
    if 0 < len(chats) < streams:
        log.warning("there are fewer prompts than requests in flight, so copies run side by side")
    return chats


def as_a_client(chat: Conversation, config: Config) -> Ask:
    """Ask as a client would: what the command does not set is left to the server."""
    fields = {
        "messages": sendable([*map(without_ids, chat.opening())]),
        "max_tokens": config.generate.max_new_tokens,
        "chat_template_kwargs": thinking_switches(config.data.thinking) | chat.options or None,
        "tools": chat.tools or None,
    }
    ask = Ask(chat.source, {key: value for key, value in fields.items() if value is not None})
    return ask.sampled(config.generate)


async def _measure(
    config: Config,
    endpoints: dict[str, Endpoint],
    chats: list[Conversation],
    concurrencies: list[int],
    trained: "Trained | None",
) -> Bench:
    options = trained.sampling if trained else config.generate
    clients = [as_a_client(chat, config) for chat in chats]
    asks = [ask.sampled(options) for ask in clients]
    async with AsyncExitStack() as stack:
        servers = []
        for flag, endpoint in endpoints.items():
            client = await stack.enter_async_context(endpoint.connect(options.timeout_seconds))
            servers.append(one := Server(endpoint, client, flag))
            await one.introduce(options.endpoint_model, bool(trained and trained.is_adapter))
            log.info("%s is %s, and is asked for the model %s", one.shown, one.name, one.model)
            if one.slots and one.slots < max(concurrencies):
                log.warning("%s decodes %d at once, and queues the rest", one.shown, one.slots)
        visits: list[Any] = [partial(nullcontext, server) for server in servers]
        timings, found = await time_loads(concurrencies, visits, asks), []
        if trained:
            from asyncdflash.serve.comparison import differences

            with phase("comparing the server with the drafter's training"):
                found = await differences(servers[0], trained, clients, timings[0].tally)
    if trained and (met := sum(prompt_key(chat) in trained.prompts for chat in chats)):
        found.append(
            f"The figures are too high for new prompts: {met:,} of these {len(chats):,} were "
            "trained on. Pass --data that the drafter never saw."
        )
    result = summed_up(servers[0].name, timings, len(chats), options, found)
    return replace(result, findings=result.findings + about_gain(result))


def summed_up(
    server: str, timings: Sequence[Timing], sent: int, options: GenerateConfig, found: list[str]
) -> Bench:
    """The result of timing `sent` prompts. Its findings are those `found`, and the timings' own."""
    first, tally, left = timings[0], timings[0].tally, len(timings[-1].asks)
    found = about_counts(timings, not options.temperature) + found
    if left < sent:
        found.append(
            f"The figures leave out {sent - left:,} of {sent:,} prompts, which a "
            "server refused or cut short. If they are too long for it, raise its context length."
        )
    seen = [turn.disturbed for one in timings for turn in one.turns + one.baseline]
    if None in seen:
        log.info("a server has no /metrics, so other traffic on it would go unnoticed")
    loads, decoding = [timing.load for timing in timings], first.decoding_speedup
    unpaid = [load.concurrency for load in loads if load.speedup and load.speedup <= 1]
    return Bench(
        **vars(loads[0]),
        server=server,
        date=str(date.today()),
        prompts=len(first.asks),
        temperature=options.temperature,
        loads=loads,
        drafted_tokens=len(tally.by_slot) or None,
        acceptance_by_slot=[count / tally.rounds for count in tally.by_slot],
        round_cost=tally.length / decoding if tally.length and decoding else None,
        other_traffic=any(seen) or (None if None in seen else False),
        stops_paying_at=min(unpaid, default=None) if tally.rounds else None,
        findings=found,
    )


def about_counts(timings: Sequence[Timing], greedy: bool) -> list[str]:
    """Say whether the figures are those of a drafter, against a plain baseline, on our requests."""
    turns = [turn for timing in timings for turn in timing.turns]
    baseline = [turn for timing in timings for turn in timing.baseline]
    tallies = [turn.tally for turn in turns if turn.tally]
    # An answer's first token and its last need no draft.
    needs_drafts = any(reply and reply.tokens > 2 for turn in turns for reply in turn.replies)
    findings = []
    for name, taken in ("server", turns), ("baseline", baseline):
        if count := sum(bool(turn.disturbed) for turn in taken):
            findings.append(
                f"The {name} had other traffic in {count} of {len(taken)} turns, so its speed is "
                "too low. Measure one server directly, while nobody else uses it."
            )
    if not tallies:
        findings.append(
            "The acceptance length is unknown, as the server has no counts of these requests "
            f"alone. Start it with {_OWN_COUNTS}."
        )
    elif needs_drafts and not any(tally.rounds for tally in tallies):
        findings.append(
            "The server is not drafting. Start it with the command in the drafter's model "
            "card, and look in its log for why it did not load the drafter."
        )
    if any(turn.tally and turn.tally.rounds for turn in baseline):
        findings.append(
            "The baseline is drafting too, so the speed-up is not over plain decoding. Start it "
            "with no drafter."
        )
    pairs = [
        (ours.ids, theirs.ids)
        for turn, plain in zip(timings[0].turns, timings[0].baseline, strict=False)
        for ours, theirs in zip(turn.replies, plain.replies, strict=True)
        if ours and theirs and ours.ids and theirs.ids
    ]
    if greedy and (share := share_alike(pairs)) < SAME_MODEL:
        findings.append(
            f"The baseline writes other answers: the two agree on only {share:.0%} of the tokens. "
            "Give both servers the same model, template and sampling settings."
        )
    return findings


def about_gain(result: Bench) -> list[str]:
    """Say why a drafter that works does not make the server faster, at once or under load."""
    length, cost = result.acceptance_length, result.round_cost
    if not (length and cost and result.speedup) or result.other_traffic:
        return []
    if result.speedup >= PAYS:
        if not (load := result.stops_paying_at):
            return []
        return [
            f"The drafter stops paying at concurrency {load}, where the server has no arithmetic "
            "to spare for verifying. Send that load to a server with no drafter, or run `bench "
            f"--server` with --concurrency {load} alone for the best settings there."
        ]
    if (decoding_speedup := length / cost) >= PAYS**2:
        return [
            f"The prompts take most of the time: decoding alone is {decoding_speedup:.2f} times as "
            "fast, and a drafter does nothing for a prompt. If real answers are longer, raise "
            "--max-new-tokens."
        ]
    # One slot gives a length of 2 at most, so less is asked of it.
    if length < (_GOOD - 0.2 if result.drafted_tokens == 1 else _GOOD):
        return [
            f"Too few drafted tokens are accepted: a round gives {length:.2f} tokens, and costs "
            f"{cost:.2f} plain steps. Mend any fault named here, or else train on more data."
        ]
    return [
        f"The drafter is good, and verifying costs too much here: a round gives {length:.2f} "
        f"tokens, and costs {cost:.2f} plain steps. It needs a device with arithmetic to spare, "
        "such as a GPU, or else fewer drafted tokens."
    ]
