"""This module draws each epoch so that every source gives its share of the supervised tokens.

A source's sequences are put in a seeded order that wraps around (a ring), and each epoch takes the
next stretch of it. So a small source is repeated, a large one is gone through over several epochs,
and an epoch follows from its number alone.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_TOLERANCE = 0.015  # how far a source may be from its share
_GROWTH = 1.1  # an epoch that misses the shares is drawn again, this much longer


class Mix:
    """A mix chooses each epoch's sequences from several sources, by their shares."""

    def __init__(
        self,
        entries: NDArray[np.uint32],
        supervised: NDArray[np.int64],
        shares: Sequence[float],
        seed: int,
    ) -> None:
        """Take each sequence's source (`entries`) and its count of `supervised` tokens.

        Every source that has a share must have a sequence.
        """
        self._count, self._total = len(entries), int(supervised.sum())
        self._shares = np.array([share for share in shares if share])
        self._rings = [
            np.random.RandomState([seed, 0, entry]).permutation(np.flatnonzero(entries == entry))
            for entry, share in enumerate(shares)
            if share
        ]
        self._before = [np.concatenate(([0], supervised[ring].cumsum())) for ring in self._rings]

    def epoch(self, epoch: int) -> NDArray[np.int64]:
        """Return the epoch's draws. Repeat `k` of sequence `i` of `n` is `i + k * n`.

        The epoch has as many supervised tokens as the data, or more where whole sequences are too
        coarse to make up the shares.
        """
        budgets, scale = self._shares * self._total, 1.0
        while True:
            stretches = [
                _stretch(before, (epoch - 1) * round(budget), budget * scale)
                for before, budget in zip(self._before, budgets, strict=True)
            ]
            tokens = np.array([tokens for *_, tokens in stretches])
            if np.abs(tokens / tokens.sum() - self._shares).max() <= _TOLERANCE:
                break
            scale *= _GROWTH
        draws = []
        for ring, (first, count, _) in zip(self._rings, stretches, strict=True):
            taken = np.arange(count)
            draws.append(ring[(first + taken) % len(ring)] + taken // len(ring) * self._count)
        return np.concatenate(draws)


def _stretch(before: NDArray[np.int64], start: int, budget: float) -> tuple[int, int, int]:
    """Choose the sequences from token `start` of a ring that come nearest to `budget` tokens.

    `before` has the count of tokens before each sequence. Returns the first sequence, how many
    there are, and their tokens.
    """
    size, total = len(before) - 1, int(before[-1])

    def nearest(position: float) -> int:
        laps, rest = divmod(position, total)
        after = int(before.searchsorted(rest))
        back = after > 0 and rest - before[after - 1] < before[after] - rest
        return int(laps) * size + after - int(back)

    def position(index: int) -> int:
        return index // size * total + int(before[index % size])

    first = nearest(start % total)
    last = max(nearest(start % total + budget), first + 1)
    return first, last - first, position(last) - position(first)
