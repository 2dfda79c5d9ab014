"""What each optimiser step learns from: a pure function of the seed, the data and its number.

So the result does not depend on the workers, the micro-batch size or an interruption, and a
checkpoint need only record the step. `RandomState` is the generator whose stream numpy has frozen.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

_ALWAYS_SEEN = 64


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
    ) -> None:
        """Train on the first `count` conversations, for `steps` if given and else for `epochs`."""
        self._conversations, self._lengths = conversations, conversations.lengths[:count]
        self._seed, self._step_tokens, self._anchors = seed, step_tokens, anchors
        self._cached: tuple[int, list[NDArray[np.int64]]] = (-1, [])
        self._ends = [0]  # the last step of each epoch, as far as they have been needed
        while len(self._ends) <= (epochs or 0):
            self._add_epoch()
        self.total = steps or self._ends[-1]

    def epoch(self, step: int) -> int:
        """Steps and epochs both count from 1."""
        while self._ends[-1] < step:
            self._add_epoch()
        return bisect.bisect_left(self._ends, step)

    def _add_epoch(self) -> None:
        self._ends.append(self._ends[-1] + len(self._cut(len(self._ends))))

    def samples(self, step: int) -> list[Sample]:
        epoch = self.epoch(step)
        chosen = self._cut(epoch)[step - 1 - self._ends[epoch - 1]]
        return [self.sample(epoch, int(index)) for index in chosen]

    def _cut(self, epoch: int) -> list[NDArray[np.int64]]:
        """The epoch's shuffle, cut into steps. A conversation over the budget is a step alone."""
        if self._cached[0] != epoch:
            order = np.random.RandomState([self._seed, epoch]).permutation(len(self._lengths))
            before = np.concatenate(([0], self._lengths[order].cumsum()))
            cuts = [0]
            while cuts[-1] < len(order):
                fits = before.searchsorted(before[cuts[-1]] + self._step_tokens, "right") - 1
                cuts.append(max(int(fits), cuts[-1] + 1))
            self._cached = epoch, np.split(order, cuts[1:-1])
        return self._cached[1]

    def sample(self, epoch: int, index: int) -> Sample:
        tokens, supervised = self._conversations[index]
        random = np.random.RandomState([self._seed, epoch, index])
        anchors = random.permutation(possible_anchors(supervised))[: self._anchors]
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
    loads = [0.0] * replicas
    for sample in sorted(samples, key=cost, reverse=True):
        lightest = loads.index(min(loads))
        loads[lightest] += cost(sample)
        for micro in shares[lightest]:
            tokens = sum(len(one.context) for one in (*micro, sample))
            anchors = sum(len(one.anchors) for one in (*micro, sample))
            if tokens <= budget.tokens and anchors <= budget.anchors:
                micro.append(sample)
                break
        else:
            shares[lightest].append([sample])
    return shares
