"""What a slot learns from, and how much its loss counts."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_DPACE_ALPHA = 0.5


@dataclass(frozen=True)
class Objective:
    """The loss that `train.objective` names, weighted by the rule that `train.loss` names.

    A slot's place is its block's number times `block_size`, plus how far its token is from the
    anchor. Place 0 is padding.
    """

    loss: str
    gamma: float
    block_size: int  # one more than the tokens that a block drafts
    name: str = "ce"
    shaping: tuple[float, float | None] = (1.0, None)  # the target's multiplier and cap on logits

    @property
    def soft(self) -> bool:
        """Whether the label is the target's distribution, and not the data's token."""
        return self.name != "ce"

    def shares(self) -> NDArray[np.float64]:
        """What slots 1 and up each add to the divisor of a step's summed loss."""
        ahead = np.arange(self.block_size - 1)
        return np.exp(-ahead / self.gamma) if self.loss == "decay" else np.ones(len(ahead))

    def weights(self, losses: Tensor, places: Tensor, blocks: int) -> Tensor:
        """The weight of each slot, given its cross-entropy [slots] and its place [slots]."""
        slots = places % self.block_size
        if self.loss == "decay":
            return ((1 - slots) / self.gamma).exp() * (slots > 0)
        chance = (1 - _DPACE_ALPHA) * (-losses.detach()).exp() + _DPACE_ALPHA
        # Slots that are not trained end their block, and their 0 keeps them out of the sums.
        grid = losses.new_zeros(blocks * self.block_size).scatter_(0, places, chance)
        survival = grid.view(blocks, -1)[:, 1:].cumprod(1)
        onward = survival.flip(1).cumsum(1).flip(1)
        return torch.nn.functional.pad(onward, (1, 0)).flatten()[places]
