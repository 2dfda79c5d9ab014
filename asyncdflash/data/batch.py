"""This module lays a micro-batch out as flat arrays on the host."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdflash.data.steps import Sample


class Batch:
    """A batch holds its samples' contexts end to end, and their blocks end to end.

    Each anchor has a block of `block_size` slots, of which slot 0 is the anchor itself. `pad` gives
    the length to which an array is padded with zeros.
    """

    def __init__(
        self, samples: Sequence[Sample], block_size: int, pad: Callable[[int], int]
    ) -> None:
        def padded(array: NDArray[Any]) -> NDArray[np.int64]:
            return np.pad(array.astype(np.int64), (0, pad(len(array)) - len(array)))

        lengths = [len(sample.context) for sample in samples]
        counts = [len(sample.anchors) for sample in samples]
        anchors = np.concatenate([sample.anchors for sample in samples])
        self.token_positions = padded(np.concatenate([np.arange(length) for length in lengths]))
        self.anchor_tokens = np.concatenate([s.tokens[s.anchors] for s in samples]).astype(np.int64)

        # Per slot: where its conversation's context starts and ends, and its own position.
        self._start = np.repeat(np.cumsum([0, *lengths[:-1]]), counts).repeat(block_size)
        self.stop = self._start + anchors.repeat(block_size)
        self._positions = (anchors[:, None] + np.arange(block_size)).ravel()
        self.slot_positions = padded(self._positions)

        # Per trained slot: its index among all slots, the token before it, and its label.
        # Padding points at the first slot.
        trained = [sample.trained(block_size) for sample in samples]
        block, ahead = np.concatenate(trained).nonzero()
        self.trained_slots = padded(block * block_size + ahead + 1)
        pairs = [
            sample.tokens[(sample.anchors[:, None] + np.arange(1, block_size))[mask] - [[1], [0]]]
            for sample, mask in zip(samples, trained, strict=True)
        ]
        self.previous, self.labels = map(padded, np.concatenate(pairs, 1))

    def first(self, window: int | None) -> NDArray[np.int64]:
        """Return for each slot the first context token that it sees. It sees up to `stop`."""
        if window is None:
            return self._start
        return self._start + np.maximum(self._positions - window + 1, 0)
