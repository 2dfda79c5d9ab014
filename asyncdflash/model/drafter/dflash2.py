"""DFlash 2, in which a slot depends on the one before it.

It adds two parts to the backbone. Short convolutions let each slot read its neighbour's hidden
state. A selector re-ranks a slot's likeliest tokens, given the token drafted just before it.
"""

import math
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.schema import DrafterConfig
from asyncdflash.model.drafter import convolution
from asyncdflash.model.drafter.backbone import Drafter
from asyncdflash.model.drafter.initial import token_codes
from asyncdflash.model.drafter.kind import Guessing, Kind, Rank, TrainedSlots, Weights
from asyncdflash.model.drafter.layers import Layer
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec

_PREDECESSORS = "candidate_selector.predecessor_codebook"
_SUCCESSORS = "candidate_selector.successor_codebook"
_PROJECTION = "candidate_selector.hidden_projection.weight"


@dataclass(frozen=True)
class DFlash2(Kind):
    """The kind with convolutions and a selector."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int

    name, title, architecture = "dflash2", "DFlash 2", "DFlash2DraftModel"
    keys, eager_fields = ("selector_rank",), ("selector_rank", "selector_top_k")
    tables = (_PREDECESSORS, _SUCCESSORS)

    @classmethod
    def sized(cls, asked: DrafterConfig, hidden_size: int, scale: float) -> Self:
        """The authors' sizes, with a narrower selector at a small scale."""
        rank = asked.selector_rank or 64 * 2 ** int(2 * scale)
        return cls(2, math.gcd(16, hidden_size), rank, 16)

    @property
    def layer(self) -> type[Layer]:
        """The layer with convolutions."""
        return convolution.ConvolvedLayer

    @property
    def candidates(self) -> int:
        """How many tokens the selector re-ranks."""
        return self.selector_top_k

    def shapes(self, spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
        """The convolutions, and the selector."""
        shapes = convolution.shapes(spec, self.conv_kernel_size, self.conv_group_size)
        shapes |= dict.fromkeys(self.tables, (spec.vocab_size, self.selector_rank))
        return shapes | {_PROJECTION: (self.selector_rank, spec.hidden_size)}

    def initial_weights(
        self, spec: DrafterSpec, head: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """Convolutions that pass their input on, and a selector that adds nothing yet."""
        weights = {name: torch.zeros(shape) for name, shape in self.shapes(spec).items()}
        convolution.pass_on(weights)
        return weights | {n: token_codes(head, self.selector_rank, generator) for n in self.tables}

    def look_nearby(self, weights: Weights) -> None:
        """Let the convolutions take some of the slot before."""
        convolution.look_nearby(weights)

    def extra_loss(self, drafter: Drafter, head: Head, slots: TrainedSlots) -> Tensor:
        """The selector's cross-entropy over the candidates, of which the first is the label."""
        bonus = _bonus(drafter.weights, slots.hidden, slots.previous, slots.candidates)
        losses = -(head.shaped(slots.raw) + bonus).log_softmax(1)[:, 0]
        return slots.total(losses, losses)

    def ranker(self, drafter: Drafter, blocks: Guessing) -> Rank:
        """The selector's scores for the candidates, and -inf for every other token."""

        def rank(which: Tensor, guess: int, previous: Tensor) -> Tensor:
            logits = blocks.logits(which, guess)
            best, candidates = logits.topk(self.selector_top_k)
            best += _bonus(drafter.weights, blocks.hidden[which, guess], previous, candidates)
            return torch.full_like(logits, -torch.inf).scatter_(1, candidates, best)

        return rank


def _bonus(weights: Weights, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
    """hidden [slots, H], previous [slots] -> what the logits of candidates [slots, K] gain."""
    query = F.embedding(previous, weights[_PREDECESSORS]) * F.linear(hidden, weights[_PROJECTION])
    return (F.embedding(candidates, weights[_SUCCESSORS]) @ query[:, :, None])[:, :, 0].float()
