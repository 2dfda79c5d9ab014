"""This module lays a micro-batch out as flat arrays on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdflash.data.steps import Sample


class Batch:
    """A batch holds its samples' contexts end to end, and their blocks end to end.

    Each anchor has a block of `block_size` slots, of which slot 0 is the anchor itself. The slots
    from `first_guess` on draft the tokens after it. `pad` gives the length to which an array is
    padded with zeros.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        block_size: int,
        pad: Callable[[int], int],
        first_guess: int = 1,
    ) -> None:
        def padded(array: NDArray[Any]) -> NDArray[np.int64]:
            return np.pad(array.astype(np.int64), (0, pad(len(array)) - len(array)))

        self.samples, self.block_size, self.pad = samples, block_size, pad
        lengths = [len(sample.context) for sample in samples]
        counts = [len(sample.anchors) for sample in samples]
        anchors = np.concatenate([sample.anchors for sample in samples])
        self.anchor_tokens = np.concatenate([s.tokens[s.anchors] for s in samples]).astype(np.int64)

        # Per slot: where its conversation's context starts and ends, and its own position.
        self._start = np.repeat(np.cumsum([0, *lengths[:-1]]), counts).repeat(block_size)
        self.stop = self._start + anchors.repeat(block_size)
        self._positions = (anchors[:, None] + np.arange(block_size)).ravel()
        self.slot_positions = padded(self._positions)

        # Per trained slot: its row among all slots, its place for the objective, the token before
        # it, and its label. Padding points at the first slot.
        self.drafted = drafted = block_size - first_guess
        trained = np.concatenate([sample.trained(drafted + 1) for sample in samples])
        block, ahead = trained.nonzero()
        self.count = len(block)
        self.trained_slots = padded(block * block_size + ahead + first_guess)
        self.places = padded(block * (drafted + 1) + ahead + 1)
        self._predicting = [sample.predicting(drafted) for sample in samples]
        pairs = [
            s.tokens[np.stack((at, at + 1))]
            for s, at in zip(samples, self._predicting, strict=True)
        ]
        self.previous, self.labels = map(padded, np.concatenate(pairs, 1))

        # Per block whose slots are all trained: its number, and where it ends among them.
        self.whole_blocks = padded(np.flatnonzero(trained[:, -1]))
        self.whole_ends = padded(np.flatnonzero(ahead == drafted - 1) + 1)

    def positions(self) -> NDArray[np.int64]:
        """Return for each trained slot which of the distinct predicting positions is its own."""
        apart = [at + (index << 32) for index, at in enumerate(self._predicting)]
        return np.unique(np.concatenate(apart), return_inverse=True)[1]

    def first(self, window: int | None) -> NDArray[np.int64]:
        """Return for each slot the first context token that it sees. It sees up to `stop`."""
        if window is None:
            return self._start
        return self._start + np.maximum(self._positions - window + 1, 0)
