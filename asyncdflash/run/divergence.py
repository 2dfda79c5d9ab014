"""Telling a run whose loss or weights have blown up, though they are finite, from a sound one."""

import math
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import torch
from torch import Tensor

from asyncdflash.model.drafter.objective import Objective
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.run.history import Entry, read_entries

CURE = "Start again in another --out, with a lower train.lr"
_RECENT_STEPS = 5
# Over the first loss. An early, confident drafter can double the dpace loss for a few steps.
_DOUBTFUL, _DIVERGED = 1.5, 3.0
_LARGEST_WEIGHT = 1e6


class Trouble(NamedTuple):
    """What has gone wrong with a run, and whether that rules its drafter out."""

    reason: str
    diverged: bool


class Divergence:
    """Follows a run's steps, to tell when most recent losses are far above where it began.

    A warm start may begin very low, so a loss must also be far above that of a blind guess.
    """

    def __init__(self, spec: DrafterSpec, identity: Mapping[str, Any]) -> None:
        size = spec.drafted + 1
        objective = Objective(identity["train.loss"], identity["train.gamma"], size)
        choices = spec.vocab_size * spec.kind.candidates
        blind = torch.full((size - 1,), math.log(choices))
        total = float(blind @ objective.weights(blind, torch.arange(1, size), 1))
        self._blind = total / float(objective.shares().sum())
        self._first: float | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)

    def add(self, step: Entry) -> None:
        """Take a step's line. One that was skipped has no loss, and counts as the highest."""
        if self._first is None:
            self._first = step.get("loss")
        else:
            self._recent.append(step.get("loss", math.inf))

    @property
    def trouble(self) -> Trouble | None:
        """How the loss has risen by now, or None if it is sound."""
        if self._first is None or not self._recent:
            return None
        loss, usual = median_low(self._recent), max(self._first, self._blind)
        if loss <= _DOUBTFUL * usual:
            return None
        return Trouble(
            f"its loss rose from {self._first:.3g} to {loss:.3g}", loss > _DIVERGED * usual
        )

    def by_step(self, metrics: Path, steps: Collection[int]) -> dict[int, Trouble]:
        """Follow a run's whole log, and give the trouble at each of `steps` that has any."""
        found = {}
        for entry in read_entries(metrics):
            if "step" in entry:
                self.add(entry)
                if entry["step"] in steps and (trouble := self.trouble):
                    found[entry["step"]] = trouble
        return found


def blown_up(weights: Mapping[str, Tensor]) -> Trouble | None:
    """The trouble, if some weight is absurd. Norms can then overflow to zero and hide the loss."""
    for name, weight in weights.items():
        if (largest := float(weight.abs().max())) > _LARGEST_WEIGHT:
            return Trouble(f"its {name} grew to {largest:.3g}", diverged=True)
    return None
