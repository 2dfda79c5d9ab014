"""What a kind of drafter may change about the backbone that all kinds share.

Each kind is a subclass in a file of its own. Its fields are the sizes that it adds, under their
names in config.json. The methods here add nothing, so a kind overrides only what it changes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
from torch import Tensor

from asyncdflash.config.schema import DrafterConfig
from asyncdflash.model.drafter.layers import Layer
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec

Weights = Mapping[str, Tensor]
Choose = Callable[[Tensor], list[int]]  # picks a token from each row of logits [slots, V]


@dataclass(frozen=True)
class TrainedSlots:
    """The slots of a micro-batch after the shared loss, for a kind that has a loss of its own."""

    hidden: Tensor  # [slots, H], what the head read
    previous: Tensor  # [slots], the true token before each slot
    candidates: Tensor  # [slots, K] tokens: the label, then the likeliest others
    raw: Tensor  # [slots, K], the head's products for the candidates
    gradient: Tensor  # [slots, H], of the loss by `hidden`. A kind adds its own to it in place
    total: Callable[[Tensor], Tensor]  # the weighted sum of losses [slots]


@dataclass(frozen=True)
class Kind:
    """A kind of drafter."""

    name: ClassVar[str]  # in `drafter.kind`
    title: ClassVar[str]  # in prose
    architecture: ClassVar[str]  # in config.json
    keys: ClassVar[tuple[str, ...]] = ()  # the fields that are also keys of `[drafter]`
    eager_fields: ClassVar[tuple[str, ...]] = ()  # the fields that no compiled code depends on
    tables: ClassVar[tuple[str, ...]] = ()  # the tensors that are looked up, not multiplied
    layer: ClassVar[type[Layer]] = Layer

    @classmethod
    def sized(cls, asked: DrafterConfig, hidden_size: int, small: bool) -> Self:
        """This kind with the sizes that were asked for, or else those that suit the target."""
        return cls()

    @property
    def candidates(self) -> int:
        """How many of a slot's likeliest tokens the kind looks at before it drafts one."""
        return 1

    def shapes(self, spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
        """The tensors that the kind adds, by the names that servers load."""
        return {}

    def initial_weights(
        self, spec: DrafterSpec, head: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """First values for those tensors, with which the backbone drafts as it does alone."""
        return {}

    def look_nearby(self, weights: Weights) -> None:
        """Change fresh weights in place, so that a slot starts by reading the ones before it."""

    def extra_loss(
        self, weights: Weights, head: Head, slots: TrainedSlots
    ) -> tuple[Tensor | float, dict[str, Tensor]]:
        """The kind's own loss, and its gradients by the tensors that only this loss reaches."""
        return 0.0, {}

    def reranked(
        self, weights: Weights, hidden: Tensor, previous: Tensor, logits: Tensor
    ) -> Tensor:
        """The logits [slots, V] that drafts are chosen from, given each slot's previous token."""
        return logits

    def propose(
        self, weights: Weights, hidden: Tensor, anchor: int, logits: Tensor, choose: Choose
    ) -> list[int]:
        """Draft one block's tokens, and leave in `logits` those that each was chosen from."""
        return choose(logits)
