"""This module decides what each optimiser step learns from, and shares that out to replicas.

A step is a pure function of the seed, the data and its number. So the result does not depend on the
workers, the micro-batch size or an interruption, and a checkpoint need only record the step.
`RandomState` is used because numpy has frozen its stream of numbers.
"""

import bisect
from array import array
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from asyncdflash.progress import phase

_TOLERANCE = 0.015  # how far a source may be from its share
_GROWTH = 1.1  # an epoch that misses the shares is drawn again, this much longer
_ALWAYS_SEEN = 64
# An epoch's steps are known only from its shuffle, so at most this many are counted in advance.
_FEWEST_COUNTED, _MOST_COUNTED, _MOST_SHUFFLED = 10, 1000, 10**7


class Conversations(Protocol):
    """This is what steps are drawn from: tokens [T], and which are supervised [T], by index."""

    @property
    def lengths(self) -> NDArray[np.int64]:
        """Return the length of each conversation, in tokens."""

    def __getitem__(self, index: int) -> tuple[NDArray[np.int32], NDArray[np.bool_]]: ...


@dataclass(frozen=True)
class Sample:
    """A sample is one tokenised conversation, with the ascending positions of its anchors."""

    tokens: NDArray[np.int32]
    supervised: NDArray[np.bool_]
    anchors: NDArray[np.int64]
    missing_slots: int = 0  # of each block; it is the same for all the samples of a step

    @property
    def context(self) -> NDArray[np.int32]:
        """Return the tokens whose features some slot sees: all those before the last anchor."""
        return self.tokens[: self.anchors[-1]]

    def read(self, ahead: int) -> NDArray[np.int32]:
        """Return the context, and up to `ahead` more tokens, which predict what slots predict."""
        if not ahead:
            return self.context
        return self.tokens[
            : min(self.anchors[-1] + ahead, possible_anchors(self.supervised)[-1] + 1)
        ]

    def predicting(self, drafted: int) -> NDArray[np.int64]:
        """Return the position before the token of each trained slot, a block at a time."""
        return (self.anchors[:, None] + np.arange(drafted))[self.trained(drafted + 1)]

    def trained(self, block_size: int) -> NDArray[np.bool_]:
        """Mark the slots after slot 0 that lie inside their anchor's answer: [anchors, B - 1]."""
        ahead = self.anchors[:, None] + np.arange(1, block_size)
        return np.logical_and.accumulate(np.pad(self.supervised, (0, block_size))[ahead], axis=1)


def possible_anchors(supervised: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return the supervised positions, but for the first, whose next token is supervised too."""
    return np.flatnonzero(supervised[1:-1] & supervised[2:]) + 1


class Steps:
    """This draws the conversations and anchors of each step of a run, for one thread at a time."""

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
        mix: "Mix | None" = None,
    ) -> None:
        """Train on the first `count` conversations, for `steps` if given and else for `epochs`.

        With very many epochs, the total of steps is estimated from the first ones. An epoch has
        each conversation once, or else what `mix` draws.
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
        counted = min(epochs, most)
        self._count_while(lambda: len(self._before) <= counted, slow=False)
        self.total = steps or self._before[-1] * epochs // counted
        self._in_an_epoch = self._before[1]

    def single_epoch(self, total: int) -> bool:
        """Say whether a run of so many steps meets no conversation twice."""
        repeats = self._mix and self._mix.epoch(1).max() >= len(self._lengths)
        return total <= self._in_an_epoch and not repeats

    def for_tokens(self, tokens: float) -> int:
        """Return about how many steps go through this many tokens."""
        return int(tokens / self._lengths.sum() * self._in_an_epoch)

    def epoch(self, step: int) -> int:
        """Return the epoch that a step is in. Steps and epochs both count from 1."""
        return self.place(step)[0]

    def place(self, step: int) -> tuple[int, int]:
        """Return a step's epoch, and the number of steps before that epoch."""
        if step <= self._before[0]:
            self._first, self._before = 1, array("q", [0])
        self._count_while(lambda: self._before[-1] < step, slow=step - self._before[-1] > 10**4)
        index = bisect.bisect_left(self._before, step) - 1
        return self._first + index, self._before[index]

    def skip_to(self, epoch: int, before: int) -> None:
        """Go on from a stored result of `place`, so that earlier epochs need no shuffling."""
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
        """Return the conversations of a step, with their anchors."""
        epoch, before = self.place(step)
        order, cuts = self._cut(epoch)
        chosen = order[cuts[step - before - 1] : cuts[step - before]]
        return [self.sample(epoch, int(index)) for index in chosen]

    def _cut(self, epoch: int) -> tuple[NDArray[np.int64], list[int]]:
        """Return the epoch's shuffled order, and where in it each step starts.

        A conversation that is longer than a step's budget of tokens gets a step to itself.
        """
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
        """Draw a conversation's anchors for this epoch. Each repeat in a mix gets its own."""
        tokens, supervised = self._conversations[index % len(self._lengths)]
        self._random.seed([self._seed, epoch, index])
        anchors = self._random.permutation(possible_anchors(supervised))[: self._anchors]
        return Sample(tokens.copy(), supervised.copy(), np.sort(anchors))


class Mix:
    """A mix chooses each epoch's sequences from several sources, by their shares.

    A source's sequences are put in a seeded order that wraps around (a ring), and each epoch takes
    the next stretch of it. So a small source is repeated, a large one is gone through over several
    epochs, and an epoch follows from its number alone.
    """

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


def seen_tokens(conversations: Conversations, count: int, vocab_size: int) -> NDArray[np.int64]:
    """Return the ascending ids of the tokens that the first `count` conversations supervise."""
    seen = np.zeros(vocab_size, np.bool_)
    # Token 0 pads the labels, and a selector needs candidates however dull the data is.
    seen[:_ALWAYS_SEEN] = True
    for index in range(count):
        tokens, supervised = conversations[index]
        seen[tokens[supervised]] = True
    return np.flatnonzero(seen)


@dataclass(frozen=True)
class Budget:
    """A budget limits one micro-batch. A conversation over it gets a micro-batch to itself."""

    tokens: int
    anchors: int
    ahead: int = 0  # the most tokens that the target reads beyond a context


def share_out(
    samples: Sequence[Sample], replicas: int, budget: Budget, anchor_cost: float
) -> list[list[list[Sample]]]:
    """Split a step's samples into each replica's micro-batches, so that the work is even.

    A token of context counts as 1 unit of work, and an anchor as `anchor_cost` units.
    """

    def cost(sample: Sample) -> float:
        return len(sample.context) + anchor_cost * len(sample.anchors)

    shares: list[list[list[Sample]]] = [[] for _ in range(replicas)]
    held: list[list[tuple[int, int]]] = [[] for _ in range(replicas)]  # tokens and anchors
    loads = [0.0] * replicas
    for sample in sorted(samples, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(sample)
        length, count = len(sample.context) + budget.ahead, len(sample.anchors)
        for index, (tokens, anchors) in enumerate(held[lightest]):
            if tokens + length <= budget.tokens and anchors + count <= budget.anchors:
                shares[lightest][index].append(sample)
                held[lightest][index] = tokens + length, anchors + count
                break
        else:
            shares[lightest].append([sample])
            held[lightest].append((length, count))
    return shares
