"""Losses that need a slot's whole distribution at once, a few blocks of slots at a time.

Those are the losses against the target's distribution, and any loss of a kind that biases its
logits. As in `loss.py`, the gradients are made in the forward pass, and no logits are kept.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.model.drafter.loss import (
    LEFT_OUT,
    BestGroups,
    Head,
    Objective,
    Scored,
    shape_logits,
)
from asyncdflash.model.transfer import upload

_LK_SHARPNESS = 3.0
_L1_HARD_SHARE = 0.1
# Triton 3.6 cannot compile the kernel that Inductor writes for 1,024 columns or fewer.
LEAST_COLUMNS, COLUMN_STEP = 2048, 512

Shaping = tuple[float, float | None]  # a multiplier and a cap


def columns_for(tokens: int) -> int:
    """The padded width of a row of logits over this many tokens."""
    return max(LEAST_COLUMNS, -(-tokens // COLUMN_STEP) * COLUMN_STEP)


class _Compared(NamedTuple):
    losses: Tensor  # [slots]
    surprise: Tensor  # [slots]
    overlap: Tensor  # [slots]
    gradient: Tensor  # of the losses by the head's raw products, [slots, V]


def _log_chances(raw: Tensor, multiplier: float, cap: float | None) -> tuple[Tensor, Any]:
    """The log-softmax of padded raw products, and the slope of the logits by those."""
    logits, slope = shape_logits(raw.float(), multiplier, cap)
    if slope is None:
        return logits.log_softmax(1), multiplier
    return logits.masked_fill(raw < LEFT_OUT / 2, LEFT_OUT).log_softmax(1), slope * multiplier


def _less_label(chances: Tensor, labels: Tensor) -> Tensor:
    return chances - (torch.arange(chances.shape[1], device=chances.device) == labels).float()


def against_token(raw: Tensor, labels: Tensor, ours: Shaping) -> tuple[Tensor, ...]:
    """The cross-entropy of raw [slots, V] against labels [slots, 1], as in `_Compared`."""
    log_q, slope = _log_chances(raw, *ours)
    surprise = -log_q.gather(1, labels)[:, 0]
    gradient = _less_label(log_q.exp(), labels) * slope
    return surprise, surprise, (-surprise).exp(), gradient.to(raw.dtype)


def against_target(
    raw: Tensor, taught: Tensor, labels: Tensor, name: str, ours: Shaping, theirs: Shaping
) -> tuple[Tensor, ...]:
    """The named loss of raw [slots, V] against the target's raw products, as in `_Compared`."""
    (log_q, slope), (log_p, _) = _log_chances(raw, *ours), _log_chances(taught, *theirs)
    q, p = log_q.exp(), log_p.exp()
    surprise, overlap = -log_q.gather(1, labels), torch.minimum(p, q).sum(1, keepdim=True)
    if name == "l1":
        losses, gradient = surprise, _less_label(q, labels)
    else:
        losses, gradient = (p * (log_p - log_q)).sum(1, keepdim=True), q - p
    if name != "kl":  # The others mix that with the total variation, which is 1 - overlap.
        share: Any = _L1_HARD_SHARE if name == "l1" else (-_LK_SHARPNESS * overlap).exp()
        rest, short = (1 - share) * (2 if name == "l1" else 1), q * (q < p)
        losses = share * losses + rest * (1 - overlap)
        gradient = share * gradient + rest * (q * short.sum(1, keepdim=True) - short)
    return losses[:, 0], surprise[:, 0], overlap[:, 0], (gradient * slope).to(raw.dtype)


@dataclass(frozen=True)
class Labels:
    """What the slots of a micro-batch learn from."""

    tokens: Tensor  # [slots], as rows of the head
    places: NDArray[np.int64]  # as `Objective.weights` takes them, with no padding
    last: Tensor | None  # the target's last hidden states, [positions, H]
    positions: NDArray[np.int64]  # for each slot, the row of `last` that predicts its token


@dataclass(frozen=True)
class Bias:
    """A term `codes @ table.T` in the logits, and room for the weighted loss's gradient by it."""

    codes: Tensor  # [slots, R]
    table: Tensor  # [V, R]
    by_codes: Tensor
    by_table: Tensor


@torch.no_grad()
def distribution_loss(
    hidden: Tensor,
    labels: Labels,
    head: Head,
    objective: Objective,
    tile: int,
    kernel: Callable[[Callable[..., Any], int], Callable[..., Any]],
    others: int = 0,
    bias: Bias | None = None,
    surprise_gradient: bool = False,
) -> Scored:
    """Score hidden [slots, H], `tile` slots at a time, and find each slot's likeliest `others`.

    `kernel` gives the version to call of a function whose first few tensors are [tile, V].
    """
    slots, tokens, device = len(hidden), len(head.weight), hidden.device
    figures = torch.zeros(3, slots, device=device)
    gradient = torch.zeros_like(hidden, dtype=torch.float32)
    second = torch.zeros_like(gradient) if surprise_gradient else None
    candidates = labels.tokens[:, None].repeat(1, 1 + others)
    products = torch.zeros(slots, 1 + others, device=device)
    raw = hidden.new_full((tile, columns_for(tokens)), LEFT_OUT)
    taught = raw.clone() if objective.soft else raw
    wanted, shaping = labels.tokens.new_zeros(tile, 1), (head.multiplier, head.cap)
    places, positions = upload(labels.places, device), upload(labels.positions, device)
    for part in _parts(labels.places // objective.block_size, tile):
        count = part.stop - part.start
        own, wanted[:count, 0] = raw[:count, :tokens], labels.tokens[part]
        torch.mm(hidden[part], head.weight.T, out=own)
        if bias:
            own.addmm_(bias.codes[part], bias.table.T)
        if objective.soft:
            assert labels.last is not None
            # Overlapping blocks predict the same positions, whose logits are computed once.
            low, high = labels.positions[part].min(), labels.positions[part].max()
            shared = labels.last[low : high + 1] @ head.weight.T
            torch.index_select(shared, 0, positions[part] - low, out=taught[:count, :tokens])
            del shared
            found = kernel(against_target, 2)(
                raw, taught, wanted, objective.name, shaping, objective.shaping
            )
        else:
            found = kernel(against_token, 1)(raw, wanted, shaping)
        figures[:, part] = torch.stack(found[:3])[:, :count]
        pull = _Compared(*found).gradient[:count, :tokens]
        gradient[part] = pull @ head.weight
        if bias:
            first = labels.places[part.start] // objective.block_size * objective.block_size
            weights = objective.weights(figures[1, part], places[part] - first, count)[:, None]
            bias.by_codes[part] = (pull @ bias.table) * weights
            bias.by_table.add_(pull.T @ (bias.codes[part] * weights).to(pull.dtype))
        del found, pull
        if second is not None:
            pull = _Compared(*kernel(against_token, 1)(raw, wanted, shaping)).gradient
            second[part] = pull[:count, :tokens] @ head.weight
            del pull
        if others:
            products[part, :1] = own.gather(1, wanted[:count])
            own.scatter_(1, wanted[:count], LEFT_OUT)
            groups = BestGroups.empty(own, raw.shape[1], others)
            best = groups.with_tile(raw[:count], wanted.new_zeros(1)).best()
            products[part, 1:], candidates[part, 1:] = best
    return Scored(figures[0], gradient, candidates, products, figures[1], figures[2], second)


def _parts(blocks: NDArray[np.int64], most: int) -> Iterator[slice]:
    """Cut slots into runs of whole blocks, given each slot's block."""
    start = 0
    while start < len(blocks):
        stop = len(blocks)
        if start + most < stop:
            stop = int(blocks.searchsorted(blocks[start + most]))
        yield slice(start, stop)
        start = stop
