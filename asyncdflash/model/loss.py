"""Cross-entropy through the target's frozen head, a tile of the vocabulary at a time.

The head needs no gradient, so that of the hidden state is made in the forward pass: two matmuls,
and no logits kept. The label is left out of the running sums, which keeps 1 - p exact in bf16
when the drafter is nearly sure.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_LEFT_OUT = -1e30


@dataclass(frozen=True)
class Head:
    weight: Tensor  # [V, H]
    multiplier: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        return self.shaped(F.linear(hidden, self.weight).float())

    def shaped(self, raw: Tensor) -> Tensor:
        return _shape(raw, self.multiplier, self.cap)[0]


def _shape(raw: Tensor, multiplier: float, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """Logits from the head's raw products, and the slope of the cap where there is one."""
    logits = raw if multiplier == 1 else raw * multiplier
    if cap is None:
        return logits, None
    squashed = torch.tanh(logits / cap)
    return squashed * cap, 1 - squashed.square()


def fold_tile(
    raw: Tensor, top: Tensor, total: Tensor, multiplier: float, cap: float | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One step of an online softmax over raw [slots, tile], with running top and total [slots, 1].

    Returns the tile's unnormalised gradient, the new top and total, and the factor that brings
    earlier sums to the new top.
    """
    logits, slope = _shape(raw.float(), multiplier, cap)
    if cap is not None:
        logits = logits.masked_fill(raw < _LEFT_OUT / 2, _LEFT_OUT)
    new_top = torch.maximum(top, logits.amax(1, keepdim=True))
    mass = (logits - new_top).exp_()
    fade = (top - new_top).exp()
    total = total * fade + mass.sum(1, keepdim=True)
    return (mass if slope is None else mass * slope).to(raw.dtype), new_top, total, fade


@dataclass(frozen=True)
class Scored:
    losses: Tensor  # [slots]
    gradient: Tensor  # of each slot's loss by its hidden state, [slots, H]
    candidates: Tensor  # [slots, 1 + rivals] rows of the head: the label, then the likeliest others
    raw: Tensor  # the head's products for those


@torch.no_grad()
def cross_entropy(
    hidden: Tensor,
    labels: Tensor,
    head: Head,
    tile: int,
    fold: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]],
    rivals: int = 0,
) -> Scored:
    """Of hidden [slots, H] against labels [slots]. `fold` only ever sees `tile` columns."""
    hidden = hidden.detach()
    top = hidden.new_full((len(hidden), 1), _LEFT_OUT / 4, dtype=torch.float32)
    total = torch.zeros_like(top)
    pull = torch.zeros_like(hidden, dtype=torch.float32)
    best = hidden.new_full((len(hidden), rivals), _LEFT_OUT / 2)
    others = labels.new_zeros(best.shape)
    for start in range(0, len(head.weight), tile):
        rows = head.weight[start : start + tile]
        raw = F.linear(hidden, rows)
        column = labels[:, None] - start
        inside = column.clamp(0, len(rows) - 1)
        raw.scatter_(1, inside, raw.gather(1, inside).masked_fill_(column == inside, _LEFT_OUT))
        if rivals:
            values, columns = raw.topk(min(rivals, len(rows)), sorted=False)
            best, kept = torch.cat((best, values), 1).topk(rivals, sorted=False)
            others = torch.cat((others, columns + start), 1).gather(1, kept)
        if len(rows) < tile:
            raw = F.pad(raw, (0, tile - len(rows)), value=_LEFT_OUT)
        mass, top, total, fade = fold(raw, top, total, head.multiplier, head.cap)
        if mass.dtype == pull.dtype:
            pull.mul_(fade).addmm_(mass[:, : len(rows)], rows)
        else:
            torch.addcmul(mass[:, : len(rows)] @ rows, pull, fade, out=pull)
    right = head.weight[labels].float()
    own = (hidden * right).sum(1, keepdim=True)
    logit, slope = _shape(own, head.multiplier, head.cap)
    odds_against = top + total.log() - logit
    gradient = pull.div_(total).sub_(right if slope is None else right * slope)
    gradient *= torch.sigmoid(odds_against) * head.multiplier
    candidates, raw = torch.cat((labels[:, None], others), 1), torch.cat((own, best.float()), 1)
    return Scored(F.softplus(odds_against)[:, 0], gradient, candidates, raw)
