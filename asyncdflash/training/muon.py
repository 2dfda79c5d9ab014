"""Muon: momentum, made orthogonal, for the drafter's matrices.

`torch.optim.Muon` is the same rule, but it always iterates in bf16, which most CPUs emulate.
"""

import torch
from torch import Tensor

MOMENTUM = 0.85
_ITERATIONS = 5
# Keller Jordan's quintic, which takes singular values to about 1 in few iterations.
_LINEAR, _CUBIC, _QUINTIC = 3.4445, -4.7750, 2.0315


def muon(
    weight: Tensor, gradient: Tensor, momentum: Tensor, rate: float, dtype: torch.dtype, rows: int
) -> None:
    """Update `weight` and `momentum` in place. The step is of AdamW's size, so one rate serves.

    So many `rows` are made orthogonal together, at a cost that grows with their number.
    """
    momentum.lerp_(gradient, 1 - MOMENTUM)
    ahead = gradient.lerp(momentum, MOMENTUM)
    for part, direction in zip(weight.split(rows), ahead.split(rows), strict=True):
        part.add_(_orthogonal(direction, dtype), alpha=-rate * 0.2 * max(part.shape) ** 0.5)


def _orthogonal(matrix: Tensor, dtype: torch.dtype) -> Tensor:
    tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if tall else matrix
    x = (x / x.norm().clamp(min=1e-7)).to(dtype)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(
            x, torch.addmm(gram, gram, gram, beta=_CUBIC, alpha=_QUINTIC), x, beta=_LINEAR
        )
    return x.T if tall else x
