"""A micro-batch's loss, and its gradients as far back as the backbone's output."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.batch import Batch
from asyncdflash.model.drafter.backbone import Drafter
from asyncdflash.model.drafter.distribution import Bias, Labels, distribution_loss
from asyncdflash.model.drafter.kind import TrainedSlots
from asyncdflash.model.drafter.loss import Head, Objective, Scored, cross_entropy
from asyncdflash.model.transfer import upload


class Loss(NamedTuple):
    """A weighted sum over slots, with the gradients that are known without the backbone."""

    total: Tensor
    by_output: dict[Tensor, Tensor]  # for each output of the backbone that it reads
    by_weight: dict[str, Tensor]  # for each weight that the kind uses after the backbone


class Scorer:
    """Scores what a drafter's backbone gives, through the target's frozen head."""

    def __init__(self, drafter: Drafter, head: Tensor, objective: Objective, shapes: Shapes):
        spec = drafter.spec
        self._drafter, self._kind, self._objective = drafter, spec.kind, objective
        self.head = self._softmax_head = Head(head, spec.logit_multiplier, spec.logit_cap)
        self._vocabulary = torch.arange(spec.vocab_size, device=head.device)
        # Triton 3.6 cannot compile the kernel that Inductor writes for a tile of 1,024 or fewer.
        narrowest = 2048 if shapes.sparse else 0
        self._tile = min(shapes.vocabulary_tile, max(spec.vocab_size, narrowest))
        self._slot_tile = shapes.slot_tile

    def restrict(self, tokens: NDArray[np.int64]) -> None:
        """Take the softmax over these ascending tokens alone. They must hold every label."""
        self._vocabulary = upload(tokens, self._vocabulary.device)
        rows = self.head.weight[self._vocabulary]
        self._softmax_head = dataclasses.replace(self.head, weight=rows)

    def loss(self, batch: Batch, hidden: Tensor, context: Tensor, last: Tensor | None) -> Loss:
        """Score the trained slots' hidden [slots, H].

        `context` [whole blocks, H] holds the mixed features before each whole block, and `last`
        the target's last hidden states, if the loss reads its logits.
        """
        device = hidden.device
        objective = dataclasses.replace(self._objective, block_size=batch.drafted + 1)
        labels = Labels(
            tokens=torch.searchsorted(self._vocabulary, upload(batch.labels, device)),
            places=batch.places[: batch.count],
            last=last,
            positions=batch.places[:0] if last is None else batch.positions(),
        )
        previous, places = upload(batch.previous, device), upload(batch.places, device)
        scored, bias = self._score(hidden.detach(), labels, previous, objective)
        weights = objective.weights(scored.surprise, places, len(batch.anchor_tokens))
        shared = Loss(
            total=(scored.losses * weights).sum(dtype=torch.float64),
            by_output={hidden: scored.gradient * weights[:, None]},
            by_weight={},
        )

        slots = TrainedSlots(
            hidden=_leaf(hidden),
            raw=_leaf(scored.raw),
            surprise=_leaf(scored.surprise),
            context=_leaf(context),
            previous=previous,
            candidates=self._vocabulary[scored.candidates],
            overlap=scored.overlap,
            places=places,
            blocks=len(batch.anchor_tokens),
            whole_ends=upload(batch.whole_ends, device),
            labels=labels,
            objective=objective,
        )
        own = self._kind.extra_loss(self._drafter, self.head, slots)
        if own is None:
            return shared
        by_hidden, by_context, by_weight = self._through_kind(own, slots, scored, bias)
        for part in by_hidden:
            shared.by_output[hidden] += part
        if by_context is not None:
            shared.by_output[context] = by_context
        return Loss(shared.total + own.detach(), shared.by_output, by_weight)

    def _score(
        self, hidden: Tensor, labels: Labels, previous: Tensor, objective: Objective
    ) -> tuple[Scored, Bias | None]:
        """The loss that all kinds share, with its gradient made in the same pass."""
        kind, kernels, head = self._kind, self._drafter.kernels, self._softmax_head
        others, bias = kind.candidates - 1, None
        if factors := kind.bias(self._drafter.weights, previous):
            codes, table = factors[0], F.embedding(self._vocabulary, factors[1])
            room = (torch.zeros_like(one, dtype=torch.float32) for one in (codes, table))
            bias = Bias(codes, table, *room)
        elif not objective.soft:
            scored = cross_entropy(
                hidden, labels.tokens, head, self._tile, kernels.fold_tile, others
            )
            return scored, None

        def kernel(function: Callable[..., Any], tensors: int) -> Callable[..., Any]:
            return kernels.by_token(function, tensors, len(self.head.weight))

        scored = distribution_loss(
            hidden,
            labels,
            head,
            objective,
            self._slot_tile,
            kernel,
            others,
            bias,
            kind.reads_surprise,
        )
        return scored, bias

    def _through_kind(
        self, own: Tensor, slots: TrainedSlots, scored: Scored, bias: Bias | None
    ) -> tuple[list[Tensor], Tensor | None, dict[str, Tensor]]:
        """Take the kind's own loss back to the hidden states, the context and the kind's weights.

        It stops there, so that the backbone is gone through only once.
        """
        weights, table = self._drafter.weights, self.head.weight
        roots = {own: torch.ones_like(own)}
        if bias:
            roots |= {bias.codes: bias.by_codes, bias.table: bias.by_table}
        read = [slots.hidden, slots.raw, slots.surprise, slots.context, *weights.values()]
        directly, by_raw, by_surprise, by_context, *rest = gradients(roots, read)
        by_hidden = [directly]
        if by_raw is not None:
            shares = by_raw.to(table)
            by_hidden.append(
                F.embedding_bag(slots.candidates, table, mode="sum", per_sample_weights=shares)
            )
        if by_surprise is not None:
            assert scored.surprise_gradient is not None
            by_hidden.append(by_surprise[:, None] * scored.surprise_gradient)
        by_weight = {name: one for name, one in zip(weights, rest, strict=True) if one is not None}
        return by_hidden, by_context, by_weight


def gradients(roots: Mapping[Tensor, Tensor], inputs: Sequence[Tensor]) -> Sequence[Any]:
    """Each input's gradient, or None, given the gradient by each root."""
    pulls = [pull.to(root.dtype) for root, pull in roots.items()]
    return torch.autograd.grad(list(roots), inputs, pulls, allow_unused=True)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()
