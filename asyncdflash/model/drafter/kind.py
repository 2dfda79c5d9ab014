"""What a kind of drafter may change about the backbone that all kinds share.

Each kind is a subclass. Its fields are the sizes that it adds, under their names in config.json.
The methods here add nothing, so a kind overrides only what it changes.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.schema import DrafterConfig
from asyncdflash.model.drafter.backbone import Drafter
from asyncdflash.model.drafter.distribution import Labels
from asyncdflash.model.drafter.layers import Layer
from asyncdflash.model.drafter.loss import Head, Objective
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.transfer import upload

Weights = Mapping[str, Tensor]
# (blocks [n], which of their guesses, the token before it [n]) -> the logits to draft from, [n, V]
Rank = Callable[[Tensor, int, Tensor], Tensor]


@dataclass(frozen=True)
class TrainedSlots:
    """The slots of a micro-batch after the shared loss, for a kind that has a loss of its own.

    That loss may be differentiated by the first four tensors, and by the kind's own weights.
    """

    hidden: Tensor  # [slots, H], what the head read
    raw: Tensor  # [slots, K], the head's products for the candidates
    surprise: Tensor  # [slots], the cross-entropy of the true token
    context: Tensor  # [blocks, H], the mixed features of the token before a whole block's anchor
    previous: Tensor  # [slots], the true token before each slot
    candidates: Tensor  # [slots, K] tokens: the true one, then the likeliest others
    overlap: Tensor  # [slots], the chance that a sampled draft is accepted
    places: Tensor  # [slots], as the objective takes them
    blocks: int
    whole_ends: Tensor  # where each block with every slot trained ends, and then 0 for padding
    labels: Labels
    objective: Objective

    def whole(self) -> Tensor:
        """The slots of each whole block, [blocks, S]."""
        back = torch.arange(self.objective.block_size - 1, 0, -1, device=self.places.device)
        return (self.whole_ends[:, None] - back).clamp(min=0)

    def total(self, losses: Tensor, surprise: Tensor) -> Tensor:
        """Sum losses [slots], each with the weight that these cross-entropies [slots] give it."""
        weights = self.objective.weights(surprise, self.places, self.blocks)
        return (losses * weights).sum(dtype=torch.float64)

    def taught(self, head: Head, slots: Tensor, tokens: Tensor) -> Tensor:
        """The target's logits at slots [...] for tokens [..., K]."""
        assert self.labels.last is not None
        last = self.labels.last[upload(self.labels.positions, slots.device)[slots]]
        raw = (F.embedding(tokens, head.weight) @ last[..., None])[..., 0]
        return Head(head.weight, *self.objective.shaping).shaped(raw.float())


@dataclass(frozen=True)
class Guessing:
    """Blocks that have been through the backbone, and are ready to draft S tokens each."""

    hidden: Tensor  # [blocks, S, H]
    context: Tensor  # [blocks, H], the mixed features of the token before each anchor
    logits: Callable[[Tensor, int], Tensor]  # the head's, for one guess of some blocks, [n, V]


@dataclass(frozen=True)
class Kind:
    """A kind of drafter."""

    name: ClassVar[str]  # in `drafter.kind`
    title: ClassVar[str]  # in prose
    architecture: ClassVar[str]  # in config.json
    method: ClassVar[str] = "dflash"  # on a server's command line
    keys: ClassVar[tuple[str, ...]] = ()  # the fields that are also keys of `[drafter]`
    constants: ClassVar[Mapping[str, Any]] = {}  # keys of config.json that take no other value
    eager_fields: ClassVar[tuple[str, ...]] = ()  # the fields that no compiled code depends on
    tables: ClassVar[tuple[str, ...]] = ()  # the tensors that have a row for each token
    # Whether it is trained with the target's multiplier and cap on its logits.
    shaped: ClassVar[bool] = True
    biased: ClassVar[bool] = False  # whether it overrides `bias`
    # Whether its own loss reads the target's logits, and whether it reads `surprise`'s gradient.
    reads_target: ClassVar[bool] = False
    reads_surprise: ClassVar[bool] = False

    @classmethod
    def sized(cls, asked: DrafterConfig, hidden_size: int, scale: float) -> Self:
        """This kind with the sizes that were asked for, or else those of a `scale` from 0 to 1."""
        return cls()

    @property
    def layer(self) -> type[Layer]:
        """The class of the backbone's layers."""
        return Layer

    @property
    def first_guess(self) -> int:
        """The first slot of a block that drafts a token. Slot 0 holds the anchor."""
        return 1

    @property
    def candidates(self) -> int:
        """How many tokens of a slot its own loss needs, counting the true one."""
        return 1

    def described(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Its keys at the top level of config.json, and those in `dflash_config`."""
        return {}, {**self.constants, **{k: v for k, v in asdict(self).items() if v is not None}}

    def our_name(self, tensor: str) -> str:
        """The name that servers load, given one that another trainer may have saved."""
        table = tensor.removesuffix(".weight")
        return table if table in self.tables else tensor

    def shapes(self, spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
        """The tensors that the kind adds, by the names that servers load."""
        return {}

    def slot_costs(self, spec: DrafterSpec) -> tuple[int, int]:
        """The weights that it multiplies a slot by, and the values that its own loss keeps."""
        shapes = self.shapes(spec)
        return sum(math.prod(shapes[name]) for name in shapes.keys() - {*self.tables}), 0

    def initial_weights(
        self, spec: DrafterSpec, head: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """First values for those tensors, with which the backbone drafts as it does alone."""
        return {}

    def look_nearby(self, weights: Weights) -> None:
        """Change fresh weights in place, so that a slot starts by reading the ones before it."""

    def bias(self, weights: Weights, previous: Tensor) -> tuple[Tensor, Tensor] | None:
        """Factors [slots, R] and [V, R] of a term that it adds to all the logits, if it has one."""
        return None

    def extra_loss(self, drafter: Drafter, head: Head, slots: TrainedSlots) -> Tensor | None:
        """The kind's own loss, summed over the slots, if it has one."""
        return None

    def ranker(self, drafter: Drafter, blocks: Guessing) -> Rank:
        """What gives the logits that these blocks draft from, a guess at a time."""
        return lambda which, guess, previous: blocks.logits(which, guess)
