"""`bench`: measures a running server, and says what holds its speed-up back."""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import replace
from datetime import date
from itertools import islice
from typing import TYPE_CHECKING

import anyio

from asyncdflash.config import Config
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Conversation, without_ids
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.store.prompts import prompt_key
from asyncdflash.errors import InputError
from asyncdflash.generate.endpoint import Endpoint, sendable
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM
from asyncdflash.outputs.speedup import NAME, Bench, require_free, save_bench
from asyncdflash.progress import phase
from asyncdflash.serve.server import Ask, Server
from asyncdflash.serve.timing import SAME_MODEL, Best, Timing, best_drafted, share_alike, time_at

if TYPE_CHECKING:
    from asyncdflash.serve.comparison import Trained


log = logging.getLogger(__name__)

_PAYS = 1.05  # the least speed-up that is worth a drafter
_GOOD = 1.5  # the least acceptance length at which the drafter is not the one to blame
_OWN_COUNTS = "--per-request-spec-decode-metrics summary"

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
        from asyncdflash.serve.comparison import read_training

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
    counts, data = Counts(), config.data.changed(answer_last=False)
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
        servers = []
        for flag, endpoint in endpoints.items():
            client = await stack.enter_async_context(endpoint.connect(options.timeout_seconds))
            servers.append(one := Server(endpoint, client, flag))
            await one.introduce(options.endpoint_model, adapter)
            if one.slots and one.slots < max(concurrencies):
                log.warning("%s decodes %d at once, and queues the rest", one.shown, one.slots)
        timings: list[Timing] = []
        for concurrency in concurrencies:
            timings.append(await time_at(concurrency, servers, asks))
            asks = timings[-1].asks
        server, first, tally = servers[0], timings[0], timings[0].tally
        seen = [turn.disturbed for one in timings for turn in one.turns + one.baseline]
        best = None if any(seen) else await best_drafted(server, first, most)
        found = about_counts(server.name, timings, not options.temperature)
        if trained:
            from asyncdflash.serve.comparison import differences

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
    found += about_drafted(result, best, most) + about_gain(result, decoding)
    return replace(result, findings=found)


def about_counts(server: str, timings: Sequence[Timing], greedy: bool) -> list[str]:
    """Say whether the figures are those of a drafter, against a plain baseline, on our requests."""
    turns = [turn for timing in timings for turn in timing.turns]
    baseline = [turn for timing in timings for turn in timing.baseline]
    tallies = [turn.tally for turn in turns if turn.tally]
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
    elif not any(tally.rounds for tally in tallies):
        # An answer's first token and its last need no draft.
        if any(reply and reply.tokens > 2 for turn in turns for reply in turn.replies):
            findings.append(
                "The server is not drafting. Start it with the command in the drafter's model "
                "card, and look in its log for why it did not load the drafter."
            )
    elif server == LLAMA_CPP and all(turn.disturbed is None for turn in turns):
        findings.append(
            "The server does not give its acceptance by slot, so the best number of drafted tokens "
            "is unknown. Start it with --metrics."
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


def about_drafted(result: Bench, best: Best | None, most: int | None) -> list[str]:
    """Say if the server should draft another number of tokens. The drafter has at `most` these."""
    drafted = result.drafted_tokens
    if drafted and best and best.drafted != drafted:
        count, why = best.drafted, f"{best.drafted} should be about {best.gain:.2f} times as fast"
    elif drafted and most and drafted > most:
        count, why = most, f"the drafter was trained for {most} at most"
    else:
        return []
    setting = {
        VLLM: f'"num_speculative_tokens": {count} in --speculative-config',
        SGLANG: f"--speculative-num-draft-tokens {count + 1}",
        LLAMA_CPP: f"--spec-draft-n-max {count}",
    }
    return [
        f"The server drafts another number of tokens than is best: it drafts {drafted}, and {why}. "
        f"Start it with {setting[result.server]}, and measure again."
    ]


def about_gain(result: Bench, decoding_speedup: float | None) -> list[str]:
    """Say why a drafter that works does not make the server faster, at once or under load."""
    length, cost = result.acceptance_length, result.round_cost
    if not (length and cost and result.speedup and decoding_speedup) or result.other_traffic:
        return []
    if result.speedup >= _PAYS:
        if not (load := result.stops_paying_at):
            return []
        return [
            f"The drafter stops paying at concurrency {load}, where the server has no arithmetic "
            "to spare for verifying. Send that load to a server with no drafter, or run `bench` "
            f"with --concurrency {load} alone for the best number of drafted tokens there."
        ]
    if decoding_speedup >= _PAYS**2:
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
        f"tokens, and costs {cost:.2f} plain steps. Use fewer drafted tokens, a smaller drafter or "
        "a GPU with arithmetic to spare, or else serve with no drafter."
    ]
