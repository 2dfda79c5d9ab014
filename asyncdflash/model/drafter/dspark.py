"""DSpark, which adds to a slot's logits a low-rank bias that follows the token before it.

A confidence head also estimates whether each draft will be accepted, so that a server can verify
fewer of them.
"""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.schema import DrafterConfig
from asyncdflash.model.drafter.backbone import Drafter
from asyncdflash.model.drafter.initial import token_codes
from asyncdflash.model.drafter.kind import Guessing, Kind, Rank, TrainedSlots, Weights
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec

_BEFORE, _AFTER = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
_CONFIDENCE = "confidence_head.proj.weight", "confidence_head.proj.bias"


@dataclass(frozen=True)
class DSpark(Kind):
    """The kind with a bias for each pair of tokens, and a confidence head."""

    markov_rank: int
    sample_from_anchor: bool = True

    name, title, architecture, method = "dspark", "DSpark", "Qwen3DSparkModel", "dspark"
    keys, eager_fields = ("markov_rank", "sample_from_anchor"), ("markov_rank",)
    tables, shaped, biased = (_BEFORE, _AFTER), False, True
    constants: ClassVar = {
        "markov_head_type": "vanilla",
        "enable_confidence_head": True,
        "confidence_head_with_markov": True,
    }

    @classmethod
    def sized(cls, asked: DrafterConfig, hidden_size: int, scale: float) -> Self:
        """The authors' sizes. One that grows from a DFlash keeps that drafter's layout."""
        from_anchor = (
            not asked.warm if asked.sample_from_anchor is None else asked.sample_from_anchor
        )
        return cls(asked.markov_rank or 64 * 2 ** int(2 * scale), from_anchor)

    @property
    def first_guess(self) -> int:
        """Slot 0 if the anchor's own slot drafts, so that each slot drafts the token after it."""
        return 0 if self.sample_from_anchor else 1

    def described(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Servers read all of its keys at the top level."""
        return super().described()[1], {}

    def shapes(self, spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
        """The bias's two factors, and the confidence head."""
        table, (weight, bias) = (spec.vocab_size, self.markov_rank), _CONFIDENCE
        return {_BEFORE: table, _AFTER: table, weight: (1, spec.hidden_size + table[1]), bias: (1,)}

    def slot_costs(self, spec: DrafterSpec) -> tuple[int, int]:
        """One of its tables multiplies every slot."""
        return spec.vocab_size * self.markov_rank, 2 * (spec.hidden_size + self.markov_rank)

    def initial_weights(
        self, spec: DrafterSpec, head: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """A bias that adds nothing yet, and a confidence of one half."""
        weights = {name: torch.zeros(shape) for name, shape in self.shapes(spec).items()}
        return weights | {_BEFORE: token_codes(head, self.markov_rank, generator)}

    def bias(self, weights: Weights, previous: Tensor) -> tuple[Tensor, Tensor]:
        """The code of each slot's previous token, and the table that turns a code into logits."""
        return F.embedding(previous, weights[_BEFORE]), weights[_AFTER]

    def extra_loss(self, drafter: Drafter, head: Head, slots: TrainedSlots) -> Tensor:
        """The confidence head's cross-entropy against the chance that a draft is accepted."""
        read = torch.cat((slots.hidden, self.bias(drafter.weights, slots.previous)[0]), 1)
        odds = F.linear(read, *(drafter.weights[name] for name in _CONFIDENCE))[:, 0].float()
        losses = F.binary_cross_entropy_with_logits(odds, slots.overlap, reduction="none")
        return slots.total(losses, slots.surprise)

    def ranker(self, drafter: Drafter, blocks: Guessing) -> Rank:
        """The head's logits with the bias."""

        def rank(which: Tensor, guess: int, previous: Tensor) -> Tensor:
            return blocks.logits(which, guess) + F.linear(*self.bias(drafter.weights, previous))

        return rank
