"""`bench`, from the prompts to the result."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import TYPE_CHECKING

import anyio

from asyncdflash.base.errors import InputError
from asyncdflash.base.progress import phase
from asyncdflash.bench import findings
from asyncdflash.bench.server import Ask, connect
from asyncdflash.bench.timing import Timing, best_drafted, time_at
from asyncdflash.config import Config
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.written import without_ids
from asyncdflash.data.store.prompts import prompt_key
from asyncdflash.generate.endpoint import Endpoint, sendable
from asyncdflash.run.bench import NAME, Bench, require_free, save_bench

if TYPE_CHECKING:
    from asyncdflash.bench.comparison import Trained

log = logging.getLogger(__name__)

_FEWEST_PROMPTS, _PROMPTS_A_STREAM = 32, 8  # with no --limit
_COMPARED = 32  # prompts


def bench(
    config: Config,
    baseline: str | None = None,
    drafter: str | None = None,
    concurrencies: Sequence[int] = (1,),
    limit: int | None = None,
) -> Bench:
    """Measure the server at `generate.endpoint`. A `drafter` that is in a run keeps the result."""
    urls = {"--endpoint": config.generate.endpoint or "", "--baseline": baseline}
    endpoints = {flag: Endpoint(url, flag) for flag, url in urls.items() if url is not None}
    if len({endpoint.url("") for endpoint in endpoints.values()}) < len(endpoints):
        raise InputError("--baseline is the same server; start a second one with no drafter")
    chats = _read(config, limit or max(_FEWEST_PROMPTS, _PROMPTS_A_STREAM * max(concurrencies)))
    if len(chats) < max(concurrencies):
        log.warning("there are fewer prompts than requests in flight, so copies run side by side")
    trained = None
    if drafter is not None:
        from asyncdflash.bench.comparison import read_training

        trained = read_training(drafter, config)
        if trained.run:
            require_free(trained.run)
    result = anyio.run(_measure, config, endpoints, chats, [*dict.fromkeys(concurrencies)], trained)
    if trained and trained.run:
        try:
            save_bench(trained.run, result)
        except OSError as error:
            log.warning("cannot keep the result in %s: %s", trained.run / NAME, error.strerror)
    return result


def _read(config: Config, limit: int) -> list[Conversation]:
    counts, data = Counts(), config.data.model_copy(update={"answer_last": False})
    chats = [*islice(filter(Conversation.opening, read_conversations(data, counts)), limit)]
    for line in counts.lines()[1:]:  # The first has totals, which only a token store knows.
        log.warning("%s", line)
    if not chats:
        raise InputError(
            f"found no usable prompt in {', '.join(config.data.paths)}; "
            "bench needs prompts, or conversations with a user's turn"
        )
    return chats


def _ask(chat: Conversation, config: Config) -> Ask:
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
    clients = [_ask(chat, config) for chat in chats]
    asks: Sequence[Ask] = [ask.sampled(options) for ask in clients]
    most, adapter = (trained.drafted, trained.is_adapter) if trained else (None, False)
    async with AsyncExitStack() as stack:
        servers = [
            await stack.enter_async_context(connect(endpoint, flag, options, adapter))
            for flag, endpoint in endpoints.items()
        ]
        for one in servers:
            if one.slots and one.slots < max(concurrencies):
                log.warning("%s decodes %d at once, and queues the rest", one.shown, one.slots)
        timings: list[Timing] = []
        for concurrency in concurrencies:
            timings.append(await time_at(concurrency, servers, asks, again=bool(timings)))
            asks = timings[-1].asks
        server, first, tally = servers[0], timings[0], timings[0].tally
        seen = [turn.disturbed for one in timings for turn in one.turns + one.baseline]
        best = None if any(seen) else await best_drafted(server, first, most)
        found = findings.about_counts(server.name, timings, not options.temperature)
        if trained:
            from asyncdflash.bench.comparison import differences

            with phase("comparing the server with the drafter's training"):
                found += await differences(server, trained, clients[:_COMPARED], tally)
    if trained and (met := sum(prompt_key(chat) in trained.prompts for chat in chats)):
        found.append(
            f"The figures are too high for new prompts: {met:,} of these {len(chats):,} were "
            "trained on. Pass --data that the drafter never saw."
        )
    if len(asks) < len(chats):
        found.append(
            f"The figures leave out {len(chats) - len(asks):,} of {len(chats):,} prompts, which a "
            "server refused or cut short. If they are too long for it, raise its context length."
        )
    if None in seen:
        log.info("a server has no /metrics, so other traffic on it would go unnoticed")
    loads, decoding = [timing.load for timing in timings], first.decoding_speedup
    unpaid = [load.concurrency for load in loads if load.speedup and load.speedup <= 1]
    result = Bench(
        **vars(loads[0]),
        server=server.name,
        date=str(date.today()),
        prompts=len(first.asks),
        temperature=options.temperature,
        loads=loads,
        drafted_tokens=len(tally.by_slot) or None,
        acceptance_by_slot=[count / tally.rounds for count in tally.by_slot],
        round_cost=tally.length / decoding if tally.length and decoding else None,
        best_drafted_tokens=best.drafted if best else None,
        best_speedup_estimate=best.gain * loads[0].speedup if best and loads[0].speedup else None,
        other_traffic=any(seen) or (None if None in seen else False),
        stops_paying_at=min(unpaid, default=None) if tally.rounds else None,
    )
    found += findings.about_drafted(result, best, most) + findings.about_gain(result, decoding)
    return replace(result, findings=found)
