"""Times a server beside its baseline. They take turns, so that any drift in speed falls on both."""

import logging
from collections.abc import Callable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from math import ceil
from secrets import token_hex

from asyncdflash.errors import InputError
from asyncdflash.outputs.figures import agreement
from asyncdflash.outputs.speedup import Load
from asyncdflash.progress import phase
from asyncdflash.serve.server import Ask, Server, Tally, Turn

log = logging.getLogger(__name__)

TURNS = 4
# For what must not depend on the user's prompts, nor leave them in a server's cache.
_FILLER = Ask("a simple question", {"messages": [{"role": "user", "content": "Tell me a story."}]})
_REFUSED = (
    "a server refused every prompt or cut its answer short; give the servers the same context "
    "length, with room for the prompts, or pass other --data"
)
SAME_MODEL = 0.9  # the least share of greedy tokens on which two copies of a model agree

Visit = Callable[[], AbstractAsyncContextManager[Server]]  # gives a server while its block lasts


@dataclass(frozen=True)
class Timing:
    """The turns at one concurrency. Those of the `baseline`, if any, had the same requests."""

    concurrency: int
    asks: Sequence[Ask]  # those that were answered, once each
    turns: list[Turn]
    baseline: list[Turn]
    rivals: list[list[Turn]] = field(default_factory=list)  # those of any further servers

    @property
    def tally(self) -> Tally:
        """The verifications of our own requests."""
        return Tally.total(turn.tally for turn in self.turns)

    @property
    def decoding_speedup(self) -> float | None:
        """The speed-up with the prompts' time left out, as far as the servers tell it."""
        return _decoding_rate(self.turns) / _decoding_rate(self.baseline) if self.baseline else None

    @property
    def speedups(self) -> list[float]:
        """The speed of the server, its baseline and each of the rivals, over the baseline's."""
        everyone = self.turns, self.baseline, *self.rivals
        return [rate(turns) / rate(self.baseline) for turns in everyone]

    @property
    def load(self) -> Load:
        """The figures that are reported."""
        rates = [rate([turn]) for turn in self.turns]
        ratios = [one / rate([turn]) for one, turn in zip(rates, self.baseline, strict=False)]
        return Load(
            concurrency=self.concurrency,
            acceptance_length=self.tally.length,
            tokens_per_second=rate(self.turns),
            tokens_per_second_range=[min(rates), max(rates)],
            baseline_tokens_per_second=rate(self.baseline) if ratios else None,
            speedup=rate(self.turns) / rate(self.baseline) if ratios else None,
            speedup_range=[min(ratios), max(ratios)] if ratios else None,
        )


async def time_loads(
    concurrencies: Sequence[int], servers: Sequence[Visit], asks: Sequence[Ask], visits: int = TURNS
) -> list[Timing]:
    """Time the servers at each concurrency. A request that is left out at one stays out."""
    timings = []
    for concurrency in dict.fromkeys(concurrencies):
        timings.append(await _time_at(concurrency, servers, asks, visits))
        asks = timings[-1].asks
    return timings


async def _time_at(
    concurrency: int, servers: Sequence[Visit], asks: Sequence[Ask], visits: int
) -> Timing:
    """Time the servers on the same work, in so many `visits` to each. The second is the baseline.

    A request that one refuses or cuts short, and the other does not, spoils its turn. The turns
    are then taken again without it.
    """
    while asks:
        sent = _unseen(asks, TURNS * _enough(concurrency))
        taken = await _take_turns(concurrency, servers, sent, visits)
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
            turns, *others = ([turn for turn in one if turn.tokens] for one in taken)
            return Timing(concurrency, asks, turns, others[0] if others else [], others[1:])
        if asks:
            log.warning(
                "only one server answered %d prompts in full; timing the rest", len(unequal)
            )
    raise InputError(_REFUSED)


def _enough(concurrency: int) -> int:
    """The fewest requests that keep a server loaded through a turn."""
    return 2 * concurrency if concurrency > 1 else 1


def _unseen(asks: Sequence[Ask], least: int) -> list[Ask]:
    """At `least` so many requests, each equally often, that no server can take from its cache.

    A cache would flatter a drafter. Under one salt, prompts still share their common opening.
    llama.cpp has no salt, only a switch, and an earlier command may have filled its cache.
    """
    salts = [token_hex(16) for _ in range(ceil(least / len(asks)))]
    return [ask.but(cache_salt=salt, cache_prompt=False) for salt in salts for ask in asks]


async def time_once(server: Server, asks: Sequence[Ask], concurrency: int) -> Turn:
    """Time one server on these requests, in a single turn."""
    await _warm(server, concurrency)
    turn = await server.take_turn(_unseen(asks, _enough(concurrency)), concurrency)
    if not turn.tokens:
        raise InputError(_REFUSED)
    return turn


async def _take_turns(
    concurrency: int, servers: Sequence[Visit], asks: Sequence[Ask], visits: int
) -> list[list[Turn]]:
    """Share the requests out over the turns, and return each server's turns."""
    shares = [asks[at * len(asks) // TURNS : (at + 1) * len(asks) // TURNS] for at in range(TURNS)]
    taken: dict[Visit, list[Turn]] = {visit: [] for visit in servers}
    with phase(f"timing at concurrency {concurrency}", TURNS * len(servers), "turns") as progress:
        for number in range(visits):
            for visit in reversed(servers) if number % 2 else servers:
                async with visit() as server:
                    await _warm(server, concurrency)
                    for share in shares[number * TURNS // visits : (number + 1) * TURNS // visits]:
                        taken[visit].append(await server.take_turn(share, concurrency))
                        progress.advance()
    return [*taken.values()]


async def _warm(server: Server, concurrency: int) -> None:
    """Let a server make its first batch of this size, untimed."""
    await server.take_turn([_FILLER.but(max_tokens=16)] * concurrency, concurrency)


def rate(turns: Sequence[Turn]) -> float:
    """Tokens a second, with the time that went to reading the prompts."""
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def _decoding_rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.decode_seconds for turn in turns)


def share_alike(answers: Sequence[tuple[list[int], list[int]]]) -> float:
    """The share of greedy tokens on which two models agree, up to where each pair parts."""
    common = [agreement(*pair) for pair in answers]
    parted = sum(same < min(map(len, pair)) for same, pair in zip(common, answers, strict=True))
    return 1 - parted / (sum(common) + parted) if parted else 1.0
