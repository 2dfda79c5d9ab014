"""What each optimiser step learns from: a pure function of the seed, the data and its number.

So the result does not depend on the workers, the micro-batch size or an interruption, and a
checkpoint need only record the step. `RandomState` is the generator whose stream numpy has frozen.
"""

import bisect
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from asyncdflash.base.progress import phase
from asyncdflash.data.mix import Mix

_ALWAYS_SEEN = 64
# An epoch's steps are known only from its shuffle, so at most this many are counted in advance.
_FEWEST_COUNTED, _MOST_COUNTED, _MOST_SHUFFLED = 10, 1000, 10**7


class Conversations(Protocol):
    @property
    def lengths(self) -> NDArray[np.int64]: ...

    def __getitem__(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]: ...


@dataclass(frozen=True)
class Sample:
    """A conversation, with the ascending positions of its anchors."""

    tokens: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    anchors: NDArray[np.int64]

    @property
    def context(self) -> NDArray[np.int32]:
        """The tokens whose features some slot sees."""
        return self.tokens[: self.anchors[-1]]

    def trained(self, block_size: int) -> NDArray[np.bool_]:
        """[anchors, B - 1]: slots 1 and up that lie inside their anchor's own answer."""
        ahead = self.anchors[:, None] + np.arange(1, block_size)
        return np.logical_and.accumulate(np.pad(self.supervised, (0, block_size))[ahead], axis=1)


def possible_anchors(supervised: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Supervised tokens that have a context, and whose next token is supervised too."""
    return np.flatnonzero(supervised[1:-1] & supervised[2:]) + 1


def seen_tokens(conversations: Conversations, count: int, vocab_size: int) -> NDArray[np.int64]:
    """The ascending tokens that the first `count` conversations supervise."""
    seen = np.zeros(vocab_size, np.bool_)
    # Token 0 pads the labels, and a selector needs candidates however dull the data is.
    seen[:_ALWAYS_SEEN] = True
    for index in range(count):
        tokens, supervised = conversations[index]
        seen[tokens[supervised]] = True
    return np.flatnonzero(seen)


class Steps:
    """The conversations and anchors of every step of a run. One thread at a time may draw them."""

    def __init__(
        self,
        conversations: Conversations,
        count: int,
        *,
        seed: int,
        step_tokens: int,
        anchors: int,
        steps: int | None,
        epochs: int | None,
        count_all: bool = False,
        mix: Mix | None = None,
    ) -> None:
        """Train on the first `count` conversations, for `steps` if given and else for `epochs`.

        Very many epochs are each taken to be as long as the first ones, unless `count_all` is set.
        An epoch has each conversation once, or else what `mix` draws.
        """
        self._mix = mix
        self._conversations, self._lengths = conversations, conversations.lengths[:count]
        self._seed, self._step_tokens, self._anchors = seed, step_tokens, anchors
        self._cached: tuple[int, NDArray[np.int64], list[int]] | None = None
        self._random = np.random.RandomState()  # seeding one costs far less than making one
        # The steps before each epoch from `_first` on, as far as they have been needed.
        self._first, self._before = 1, array("q", [0])
        epochs = epochs or 1
        most = max(_FEWEST_COUNTED, min(_MOST_COUNTED, _MOST_SHUFFLED // max(count, 1)))
        counted = epochs if count_all else min(epochs, most)
        self._count_while(lambda: len(self._before) <= counted, slow=counted > most)
        self.total = steps or self._before[-1] * epochs // counted
        self.single_epoch = self.total <= self._before[1] and not (
            mix and mix.epoch(1).max() >= count
        )

    def epoch(self, step: int) -> int:
        """Steps and epochs both count from 1."""
        return self.place(step)[0]

    def place(self, step: int) -> tuple[int, int]:
        """A step's epoch, and the number of steps before that epoch."""
        if step <= self._before[0]:
            self._first, self._before = 1, array("q", [0])
        self._count_while(lambda: self._before[-1] < step, slow=step - self._before[-1] > 10**4)
        index = bisect.bisect_left(self._before, step) - 1
        return self._first + index, self._before[index]

    def skip_to(self, epoch: int, before: int) -> None:
        """Take up a `place` that was stored, so that the epochs before it need no shuffling."""
        if before > self._before[-1]:
            self._first, self._before = epoch, array("q", [before])

    def _count_while(self, more: Callable[[], bool], slow: bool) -> None:
        with phase("counting the steps", unit="epochs") if slow else nullcontext() as progress:
            while more():
                _, cuts = self._cut(self._first + len(self._before) - 1)
                self._before.append(self._before[-1] + len(cuts) - 1)
                if progress:
                    progress.advance()

    def samples(self, step: int) -> list[Sample]:
        """The conversations of a step, with their anchors."""
        epoch, before = self.place(step)
        order, cuts = self._cut(epoch)
        chosen = order[cuts[step - before - 1] : cuts[step - before]]
        return [self.sample(epoch, int(index)) for index in chosen]

    def _cut(self, epoch: int) -> tuple[NDArray[np.int64], list[int]]:
        """The epoch's shuffle, and its steps' bounds. A conversation over the budget is alone."""
        if not self._cached or self._cached[0] != epoch:
            random, count = np.random.RandomState([self._seed, epoch]), len(self._lengths)
            order = random.permutation(self._mix.epoch(epoch) if self._mix else count)
            before = np.concatenate(([0], self._lengths[order % count].cumsum()))
            cuts = [0]
            while cuts[-1] < len(order):
                fits = before.searchsorted(before[cuts[-1]] + self._step_tokens, "right") - 1
                cuts.append(max(int(fits), cuts[-1] + 1))
            self._cached = epoch, order, cuts
        return self._cached[1:]

    def sample(self, epoch: int, index: int) -> Sample:
        """A conversation with the anchors that it has in this epoch. A mix's repeats get others."""
        tokens, supervised = self._conversations[index % len(self._lengths)]
        self._random.seed([self._seed, epoch, index])
        anchors = self._random.permutation(possible_anchors(supervised))[: self._anchors]
        return Sample(tokens.copy(), supervised.copy(), np.sort(anchors))


@dataclass(frozen=True)
class Budget:
    """What one micro-batch may hold. A conversation over it still goes through, alone."""

    tokens: int
    anchors: int


def share_out(
    samples: Sequence[Sample], replicas: int, budget: Budget, anchor_cost: float
) -> list[list[list[Sample]]]:
    """For each replica its micro-batches, balanced by work, where a token costs 1."""

    def cost(sample: Sample) -> float:
        return len(sample.context) + anchor_cost * len(sample.anchors)

    shares: list[list[list[Sample]]] = [[] for _ in range(replicas)]
    held: list[list[tuple[int, int]]] = [[] for _ in range(replicas)]  # tokens and anchors
    loads = [0.0] * replicas
    for sample in sorted(samples, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(sample)
        length, count = len(sample.context), len(sample.anchors)
        for index, (tokens, anchors) in enumerate(held[lightest]):
            if tokens + length <= budget.tokens and anchors + count <= budget.anchors:
                shares[lightest][index].append(sample)
                held[lightest][index] = tokens + length, anchors + count
                break
        else:
            shares[lightest].append([sample])
            held[lightest].append((length, count))
    return shares
