"""A slot's cross-entropy through the target's frozen head, and how much each slot counts.

The head is taken a tile of the vocabulary at a time. It needs no gradient, so that of the hidden
state is made in the forward pass: two matmuls, and no logits kept. The label is left out of the
running sums, which keeps 1 - p exact in bf16 when the drafter is nearly sure.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

LEFT_OUT = -1e30

_DPACE_ALPHA = 0.5


@dataclass(frozen=True)
class Head:
    """The target's output layer, with the multiplier and the cap that it puts on logits."""

    weight: Tensor  # [V, H]
    multiplier: float = 1.0
    cap: float | None = None

    def logits(self, hidden: Tensor) -> Tensor:
        """hidden [slots, H] -> float32 logits [slots, V]."""
        return self.shaped(F.linear(hidden, self.weight).float())

    def shaped(self, raw: Tensor) -> Tensor:
        """Turn the head's raw products into logits."""
        return shape_logits(raw, self.multiplier, self.cap)[0]


def shape_logits(raw: Tensor, multiplier: float, cap: float | None) -> tuple[Tensor, Tensor | None]:
    """Logits from the head's raw products, and the slope of the cap where there is one."""
    logits = raw if multiplier == 1 else raw * multiplier
    if cap is None:
        return logits, None
    squashed = torch.tanh(logits / cap)
    return squashed * cap, 1 - squashed.square()


class BestGroups(NamedTuple):
    """For each slot, the few groups of neighbouring columns whose largest values are the largest.

    The k likeliest tokens lie in the k best groups. So `topk`, which is slow, reads one value of
    each group, and at the end the values of the groups that were kept.
    """

    values: Tensor  # [slots, k, group] of the head's raw products
    starts: Tensor  # [slots, k], each group's first row of the head

    @classmethod
    def empty(cls, like: Tensor, tile: int, count: int) -> "BestGroups":
        """No groups yet, for a slot in each row of `like`, and tiles of this width."""
        # Near the square root of tile / count, the two kinds of `topk` read the least.
        size = math.gcd(tile, 1 << (tile // count).bit_length() // 2)
        starts = like.new_zeros(len(like), count, dtype=torch.int64)
        return cls(like.new_full((len(like), count, size), LEFT_OUT / 2), starts)

    def with_tile(self, raw: Tensor, start: Tensor) -> "BestGroups":
        """The best among these groups and those of raw [slots, tile], which begins at `start`."""
        _, count, size = self.values.shape
        groups = raw.unflatten(1, (-1, size))
        kept = torch.cat((self.values.amax(2), groups.amax(2)), 1).topk(count, sorted=False)[1]
        is_new, old, new = kept >= count, kept.clamp(max=count - 1), (kept - count).clamp(min=0)
        values = torch.where(
            is_new[..., None],
            groups.gather(1, new[..., None].expand(-1, -1, size)),
            self.values.gather(1, old[..., None].expand(-1, -1, size)),
        )
        return BestGroups(
            values, torch.where(is_new, start + new * size, self.starts.gather(1, old))
        )

    def best(self) -> tuple[Tensor, Tensor]:
        """The k largest values, and their rows of the head."""
        _, count, size = self.values.shape
        values, places = self.values.flatten(1).topk(count, sorted=False)
        return values, self.starts.gather(1, places // size) + places % size


class Running(NamedTuple):
    """An online softmax over the tiles so far, with each slot's label left out."""

    top: Tensor  # [slots, 1]
    total: Tensor  # [slots, 1]
    groups: BestGroups | None
    start: Tensor  # [1], the next tile's first row of the head


def fold_tile(
    raw: Tensor, labels: Tensor, before: Running, multiplier: float, cap: float | None
) -> tuple[Tensor, Tensor, Running]:
    """Take raw [slots, tile] into the running sums, for labels [slots, 1].

    Also returns the tile's unnormalised gradient, and the factor that brings earlier sums to the
    new top.
    """
    columns = torch.arange(raw.shape[1], dtype=labels.dtype, device=raw.device)
    raw = raw.masked_fill(columns == labels - before.start, LEFT_OUT)
    logits, slope = shape_logits(raw.float(), multiplier, cap)
    if cap is not None:
        logits = logits.masked_fill(raw < LEFT_OUT / 2, LEFT_OUT)
    top = torch.maximum(before.top, logits.amax(1, keepdim=True))
    mass = (logits - top).exp_()
    fade = (before.top - top).exp()
    total = before.total * fade + mass.sum(1, keepdim=True)
    groups = None if before.groups is None else before.groups.with_tile(raw, before.start)
    after = Running(top, total, groups, before.start + raw.shape[1])
    return (mass if slope is None else mass * slope).to(raw.dtype), fade, after


class Scored(NamedTuple):
    """Each slot's loss, with its gradient and its likeliest tokens."""

    losses: Tensor  # [slots]
    gradient: Tensor  # of each slot's loss by its hidden state, [slots, H]
    candidates: Tensor  # [slots, 1 + others] rows of the head: the label, then the likeliest others
    raw: Tensor  # the head's products for those
    surprise: Tensor  # [slots], the cross-entropy of the label
    overlap: Tensor  # [slots], the chance that a sampled draft is accepted
    surprise_gradient: Tensor | None  # [slots, H], where it is known


@torch.no_grad()
def cross_entropy(
    hidden: Tensor,
    labels: Tensor,
    head: Head,
    tile: int,
    fold: Callable[..., tuple[Tensor, Tensor, Running]],
    others: int = 0,
) -> Scored:
    """Score hidden [slots, H] against labels [slots], and find each slot's likeliest `others`.

    `fold` is `fold_tile`, perhaps compiled, and only ever sees `tile` columns.
    """
    hidden, slots, wanted = hidden.detach(), len(hidden), labels[:, None].int()
    top = hidden.new_full((slots, 1), LEFT_OUT / 4, dtype=torch.float32)
    groups = BestGroups.empty(hidden, tile, others) if others else None
    running = Running(top, torch.zeros_like(top), groups, wanted.new_zeros(1))
    pull = torch.zeros_like(hidden, dtype=torch.float32)
    raw = hidden.new_empty(slots, tile)
    for start in range(0, len(head.weight), tile):
        rows = head.weight[start : start + tile]
        torch.mm(hidden, rows.T, out=raw[:, : len(rows)])
        if len(rows) < tile:
            raw[:, len(rows) :] = LEFT_OUT
        mass, fade, running = fold(raw, wanted, running, head.multiplier, head.cap)
        if mass.dtype == pull.dtype:
            pull.mul_(fade).addmm_(mass[:, : len(rows)], rows)
        else:
            torch.addcmul(mass[:, : len(rows)] @ rows, pull, fade, out=pull)
        del mass
    del raw
    top, total, groups, _ = running
    right = head.weight[labels].float()
    own = (hidden * right).sum(1, keepdim=True)
    logit, slope = shape_logits(own, head.multiplier, head.cap)
    odds_against = top + total.log() - logit
    gradient = pull.div_(total).sub_(right if slope is None else right * slope)
    gradient *= torch.sigmoid(odds_against) * head.multiplier
    candidates = labels[:, None]
    if groups is not None:
        best, rows = groups.best()
        candidates, own = torch.cat((candidates, rows), 1), torch.cat((own, best.float()), 1)
    losses = F.softplus(odds_against)[:, 0]
    return Scored(losses, gradient, candidates, own, losses, (-losses).exp(), gradient)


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
