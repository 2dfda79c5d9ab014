"""Works out the best number of drafted tokens, from acceptance by slot and the cost of verifying.

No server lets a request choose that number. But twice the requests make a round hold twice the
tokens, so the time that they add is the price of a round's tokens.
"""

import logging
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from asyncdflash.base.progress import phase
from asyncdflash.bench.server import Server
from asyncdflash.bench.timing import FILLER, Timing

log = logging.getLogger(__name__)

_TRIES = 3
_TOKENS = 48
_WORTH_A_RESTART = 1.05  # A smaller gain is within the estimate's error.


class Best(NamedTuple):
    """A number of drafted tokens, and the speed to expect with it, relative to the present one."""

    drafted: int
    gain: float


async def best_drafted(server: Server, timing: Timing, most: int | None) -> Best | None:
    """Measure the price of a token, and choose among the numbers up to `most`, if that is known."""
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
