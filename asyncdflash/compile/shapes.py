"""The sizes that training can meet, known before any data is.

Sizes are rounded up a ladder, at a cost of under 1% on average, so that warmup can check every
rung against the compiled graphs.
"""

from dataclasses import dataclass

from asyncdflash.model.drafter.sparse_attention import TILE

_RUNGS_PER_DOUBLING = 64


@dataclass(frozen=True)
class Shapes:
    """The limits of a micro-batch, and how its sizes are rounded."""

    tokens: int  # the most context tokens in a micro-batch
    slots: int  # the most slots in a micro-batch
    sparse: bool  # whether attention is flex attention, which works in whole tiles
    vocabulary_tile: int

    @property
    def slot_tile(self) -> int:
        """How many slots' whole distributions are held at once. It is more than a block has."""
        return max(256, self.vocabulary_tile // 16)

    def pad(self, size: int) -> int:
        """Round a size up to the next one that has been compiled for."""
        least = TILE if self.sparse else 4
        step = max(least, (1 << size.bit_length()) // (2 * _RUNGS_PER_DOUBLING))
        # torch compiles a size of 1 apart, and that includes a count of tiles.
        return max(2 * least, -(-size // step) * step)

    def ladder(self, most: int) -> list[int]:
        """Every padded size up to that of `most`, the largest first."""
        sizes = [self.pad(1)]
        while sizes[-1] < most:
            sizes.append(self.pad(sizes[-1] + 1))
        return sizes[::-1]
