"""`bench`: times a server beside its baseline, from the prompts to the result.

They take turns, so that any drift in speed falls on both.
"""

import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, replace
from datetime import date
from itertools import islice
from math import ceil
from secrets import token_hex
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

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
from asyncdflash.outputs.figures import agreement
from asyncdflash.outputs.serving import NAME, Bench, Load, require_free, save_bench
from asyncdflash.progress import phase
from asyncdflash.serve.server import Ask, Server, Tally, Turn

log = logging.getLogger(__name__)

TURNS = 4
# For what must not depend on the user's prompts, nor leave them in a server's cache.
FILLER = Ask("a simple question", {"messages": [{"role": "user", "content": "Tell me a story."}]})
_TRIES = 3
_TOKENS = 48
_WORTH_A_RESTART = 1.05  # A smaller gain is within the estimate's error.

SAME_MODEL = 0.9  # the least share of greedy tokens on which two copies of a model agree
_PAYS = 1.05  # the least speed-up that is worth a drafter
_GOOD = 1.5  # the least acceptance length at which the drafter is not the one to blame
_OWN_COUNTS = "--per-request-spec-decode-metrics summary"

_FEWEST_PROMPTS, _PROMPTS_A_STREAM = 32, 8  # with no --limit
_COMPARED = 32  # prompts


@dataclass(frozen=True)
class Timing:
    """The turns at one concurrency. Those of the `baseline`, if any, had the same requests."""

    concurrency: int
    asks: Sequence[Ask]  # those that were answered, once each
    turns: list[Turn]
    baseline: list[Turn]

    @property
    def tally(self) -> Tally:
        """The verifications of our own requests."""
        return Tally.total(turn.tally for turn in self.turns)

    @property
    def decoding_speedup(self) -> float | None:
        """The speed-up with the prompts' time left out, as far as the servers tell it."""
        return _decoding_rate(self.turns) / _decoding_rate(self.baseline) if self.baseline else None

    @property
    def decoding_share(self) -> float:
        """The share of a request's time that goes to decoding."""
        decoding = sum(turn.decode_seconds for turn in self.turns)
        return min(1, decoding / sum(turn.request_seconds for turn in self.turns))

    @property
    def load(self) -> Load:
        """The figures that are reported."""
        rates = [_rate([turn]) for turn in self.turns]
        ratios = [rate / _rate([turn]) for rate, turn in zip(rates, self.baseline, strict=False)]
        return Load(
            concurrency=self.concurrency,
            acceptance_length=self.tally.length,
            tokens_per_second=_rate(self.turns),
            tokens_per_second_range=[min(rates), max(rates)],
            baseline_tokens_per_second=_rate(self.baseline) if ratios else None,
            speedup=_rate(self.turns) / _rate(self.baseline) if ratios else None,
            speedup_range=[min(ratios), max(ratios)] if ratios else None,
        )


async def time_at(concurrency: int, servers: Sequence[Server], asks: Sequence[Ask]) -> Timing:
    """Time the servers on the same work.

    A request that one refuses or cuts short, and the other does not, spoils its turn. The turns
    are then taken again without it.
    """
    while asks:
        # If there are too few to keep a server loaded, all of them are sent equally often.
        copies = ceil(TURNS * (2 * concurrency if concurrency > 1 else 1) / len(asks))
        sent = [ask for _ in range(copies) for ask in _unseen(asks)]
        taken = await _take_turns(concurrency, servers, sent)
        replies = ([reply for turn in turns for reply in turn.replies] for turns in taken)
        unequal, refused = set(), set()
        for number, pair in enumerate(zip(*replies, strict=True)):
            index, most = number % len(asks), sent[number].fields["max_tokens"]
            if not any(one and one.tokens for one in pair):
                refused.add(index)
            elif len({one.allowed(most) if one else 0 for one in pair}) > 1:
                unequal.add(index)
        asks = [ask for index, ask in enumerate(asks) if index not in unequal | refused]
        if asks and not unequal:
            turns, *baseline = ([turn for turn in one if turn.tokens] for one in taken)
            return Timing(concurrency, asks, turns, baseline[0] if baseline else [])
        if asks:
            log.warning(
                "only one server answered %d prompts in full; timing the rest", len(unequal)
            )
    raise InputError(
        "a server refused every prompt or cut its answer short; give both servers the same "
        "context length, or pass other --data"
    )


def _unseen(asks: Sequence[Ask]) -> list[Ask]:
    """Keep a server from taking these prompts from its cache, which would flatter a drafter.

    Under one salt they still share their common opening. llama.cpp has no salt, only a switch,
    and an earlier command may have filled its cache.
    """
    salt = token_hex(16)
    return [ask.but(cache_salt=salt, cache_prompt=False) for ask in asks]


async def _take_turns(
    concurrency: int, servers: Sequence[Server], asks: Sequence[Ask]
) -> list[list[Turn]]:
    """Share the requests out over the turns, and return each server's turns."""
    taken: dict[Server, list[Turn]] = {server: [] for server in servers}
    with phase(f"timing at concurrency {concurrency}", TURNS * len(servers), "turns") as progress:
        for server in servers:  # Untimed, so that neither pays for its first batch of this size.
            await server.take_turn([FILLER.but(max_tokens=16)] * concurrency, concurrency)
        for number in range(TURNS):
            share = asks[number * len(asks) // TURNS : (number + 1) * len(asks) // TURNS]
            for server in reversed(servers) if number % 2 else servers:
                taken[server].append(await server.take_turn(share, concurrency))
                progress.advance()
    return [*taken.values()]


def _rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def _decoding_rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.decode_seconds for turn in turns)


class Best(NamedTuple):
    """A number of drafted tokens, and the speed to expect with it, relative to the present one."""

    drafted: int
    gain: float


async def best_drafted(server: Server, timing: Timing, most: int | None) -> Best | None:
    """Measure the price of a token, and choose among the numbers up to `most`, if that is known.

    No server lets a request choose that number. But twice the requests make a round hold twice the
    tokens, so the time that they add is the price of a round's tokens.
    """
    tally, streams = timing.tally, timing.concurrency
    if not (tally.by_slot and tally.length):
        return None
    if server.slots and server.slots < 2 * streams:
        log.warning(
            "to find the best number of drafted tokens, start llama.cpp with --parallel %d or more",
            2 * streams,
        )
        return None
    ask = FILLER.but(max_tokens=_TOKENS, temperature=0, ignore_eos=True)
    with phase("measuring the cost of verifying"):
        counts = [streams, 2 * streams] * _TRIES
        turns = [await server.take_turn([ask] * count, count) for count in counts]
    if any(turn.disturbed or not all(turn.replies) for turn in turns):
        log.warning("the cost of verifying is unknown, as the server was busy or refused")
        return None
    drafted, highest = len(tally.by_slot), 1.0
    if speedup := timing.decoding_speedup:  # With no drafted token, a round is still a plain step.
        highest = max(1 - speedup / tally.length, 0) / drafted
    growths = (
        two.seconds / one.seconds - 1 for one, two in zip(turns[::2], turns[1::2], strict=True)
    )
    prices = [min(min(max(growth, 0), 1) / (drafted + 1), highest) for growth in growths]
    shares = [count / tally.rounds for count in tally.by_slot]
    return choose(shares, prices, most or drafted, timing.decoding_share)


def choose(shares: Sequence[float], prices: Sequence[float], most: int, decoding: float) -> Best:
    """The fastest number. The present one stays unless another is better at each of the `prices`.

    A price is what a token adds to a round, as a share of its present time. `decoding` is the share
    of a request's time that goes to rounds. `shares` is the acceptance by slot, and later slots are
    taken to fall off as the last one did.
    """
    drafted, reached = len(shares), [1, *shares]
    while len(reached) <= most:
        reached.append(reached[-1] and reached[-1] ** 2 / reached[-2])

    def gain(count: int, price: float = median(prices)) -> float:
        time = (1 + price * (count - drafted)) * (1 + sum(shares)) / sum(reached[: count + 1])
        return 1 / (1 - decoding + decoding * time)

    best = max(range(1, most + 1), key=gain)
    if drafted <= most and min(gain(best, price) for price in prices) < _WORTH_A_RESTART:
        return Best(drafted, 1.0)
    return Best(best, gain(best))


def share_alike(answers: Sequence[tuple[list[int], list[int]]]) -> float:
    """The share of greedy tokens on which two models agree, up to where each pair parts."""
    common = [agreement(*pair) for pair in answers]
    parted = sum(same < min(map(len, pair)) for same, pair in zip(common, answers, strict=True))
    return 1 - parted / (sum(common) + parted) if parted else 1.0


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


if TYPE_CHECKING:
    from asyncdflash.serve.comparison import Trained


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
