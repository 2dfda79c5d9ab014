"""Times a server beside its baseline, and works out how many tokens it should draft.

The two take turns, so that any drift in speed falls on both.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil
from secrets import token_hex
from statistics import median
from typing import NamedTuple

from asyncdflash.errors import InputError
from asyncdflash.outputs.figures import agreement
from asyncdflash.outputs.speedup import Load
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
