"""How much each slot's cross-entropy counts."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_DPACE_ALPHA = 0.5


@dataclass(frozen=True)
class Objective:
    """The weights of a block's slots in the loss, by the rule that `train.loss` names."""

    loss: str
    gamma: float
    block_size: int

    def shares(self) -> NDArray[np.float64]:
        """What slots 1 and up each add to the divisor of a step's summed loss."""
        ahead = np.arange(self.block_size - 1)
        return np.exp(-ahead / self.gamma) if self.loss == "decay" else np.ones(len(ahead))

    def weights(self, losses: Tensor, rows: Tensor, blocks: int) -> Tensor:
        """The weight of each of losses [slots], which are at these rows. Row 0 is padding."""
        slots = rows % self.block_size
        if self.loss == "decay":
            return ((1 - slots) / self.gamma).exp() * (slots > 0)
        chance = (1 - _DPACE_ALPHA) * (-losses.detach()).exp() + _DPACE_ALPHA
        # Slots that are not trained end their block, and their 0 keeps them out of the sums.
        grid = losses.new_zeros(blocks * self.block_size).scatter_(0, rows, chance)
        survival = grid.view(blocks, -1)[:, 1:].cumprod(1)
        onward = survival.flip(1).cumsum(1).flip(1)
        return torch.nn.functional.pad(onward, (1, 0)).flatten()[rows]
