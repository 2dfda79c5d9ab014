"""What changes from step to step: the learning rate, and the size of the blocks.

A run's length can change as it goes, when the clock says so or the user asks for more. Each change
starts a leg. The legs are stored before their steps are taken, so a resume takes the same ones.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from asyncdflash.config import TrainConfig

_GROWING_SHARE = 0.8  # of the steps, after which the blocks are whole


class Leg(NamedTuple):
    """The steps `after` this one are those of a run that goes from `origin` to `total`."""

    after: int
    origin: int  # 0, or the step at which the run had finished before it went on
    total: int


class Schedule:
    """The rate and the blocks of every step of a run."""

    def __init__(self, train: TrainConfig, block_size: int, legs: Sequence[Leg]) -> None:
        self._train, self.block_size, self.legs = train, block_size, [*legs]

    @property
    def total(self) -> int:
        """The run's last step, as it stands."""
        return self.legs[-1].total

    def end_at(self, total: int, after: int) -> None:
        """Change the last step, once `after` steps are taken. A finished run starts a new cycle."""
        origin = after if after >= self.total else self.leg(after + 1).origin
        self.legs = [leg for leg in self.legs if leg.after < after]
        self.legs.append(Leg(after, origin, total))

    def leg(self, step: int) -> Leg:
        """The leg that a step belongs to."""
        return next(leg for leg in reversed(self.legs) if leg.after < step)

    def rate(self, step: int) -> float:
        """A linear rise, a hold, and a cosine that would reach zero one step after the last."""
        train, (_, origin, total) = self._train, self.leg(step)
        step, total, peak = step - origin, total - origin, train.lr or 0.0
        rising = math.ceil(total * train.lr_warmup)
        if step <= rising:
            return peak * step / rising
        held = rising + int((total - rising) * (train.lr_hold or 0))
        return peak * (1 + math.cos(math.pi * max(0, step - held) / (total - held + 1))) / 2

    def missing_slots(self, step: int) -> int:
        """How many slots the blocks of this step lack. They grow evenly from `first_block_size`."""
        leg = self.leg(step)
        if leg.origin or step >= leg.total:
            return 0
        return round(self._lacking * max(0.0, 1 - (step - 1) / (_GROWING_SHARE * leg.total)))

    def mean_block_size(self, after: int) -> float:
        """The mean size of the blocks of all the steps that follow this one."""
        leg = self.leg(after + 1)
        done = 1 if leg.origin else after / leg.total
        growing = max(0.0, _GROWING_SHARE - done)
        return self.block_size - self._lacking * growing**2 / (2 * _GROWING_SHARE * (1 - done or 1))

    @property
    def _lacking(self) -> int:
        return self.block_size - (self._train.first_block_size or self.block_size)
