"""Times a server and its baseline in turns, so that any drift in speed falls on both."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from asyncdflash.base.errors import InputError
from asyncdflash.base.progress import phase
from asyncdflash.bench.counters import Tally
from asyncdflash.bench.server import Ask, Server, Turn
from asyncdflash.run.bench import Load

TURNS = 4
# For what must not depend on the user's prompts, nor leave them in a server's cache.
FILLER = Ask("a simple question", {"messages": [{"role": "user", "content": "Tell me a story."}]})


@dataclass(frozen=True)
class Timing:
    """The turns at one concurrency. Those of the `baseline`, if any, had the same requests."""

    concurrency: int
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
    """Share the requests out over the turns, and give each turn to both servers.

    If there are too few to keep a server loaded, all of them are sent equally often.
    """
    needed = TURNS * (2 * concurrency if concurrency > 1 else 1)
    asks = [*asks] * ceil(needed / len(asks))
    taken: list[dict[Server, Turn]] = []
    with phase(f"timing at concurrency {concurrency}", TURNS * len(servers), "turns") as progress:
        for server in servers:  # Untimed, so that neither pays for its first batch of this size.
            await server.take_turn([FILLER.but(max_tokens=16)] * concurrency, concurrency)
        for number in range(TURNS):
            share = asks[number * len(asks) // TURNS : (number + 1) * len(asks) // TURNS]
            taken.append({})
            for server in reversed(servers) if number % 2 else servers:
                taken[-1][server] = await server.take_turn(share, concurrency)
                progress.advance()
    if not (whole := [pair for pair in taken if all(turn.tokens for turn in pair.values())]):
        raise InputError("a server refused every prompt, for the reasons above; pass other --data")
    turns, *baseline = ([pair[server] for pair in whole] for server in servers)
    return Timing(concurrency, turns, baseline[0] if baseline else [])


def _rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.seconds for turn in turns)


def _decoding_rate(turns: Sequence[Turn]) -> float:
    return sum(turn.tokens for turn in turns) / sum(turn.decode_seconds for turn in turns)
