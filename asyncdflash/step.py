"""One drafter replica's part in a step. Synchronous: it knows nothing of threads."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.batch import Batch, slot_weights
from asyncdflash.data.steps import Sample
from asyncdflash.model.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter import Attention, Blocks, Drafter
from asyncdflash.model.layers import Kernels
from asyncdflash.model.loss import Head, cross_entropy
from asyncdflash.model.sparse_attention import SparseAttention
from asyncdflash.model.spec import DrafterSpec
from asyncdflash.model.transfer import receive, upload


class Replica:
    """A copy of the drafter in the compute dtype, and the float32 sum of its gradients."""

    def __init__(
        self,
        spec: DrafterSpec,
        embedding: Tensor,
        head: Tensor,
        shapes: Shapes,
        kernels: Kernels,
        gamma: float,
        checkpoint_activations: bool,
    ) -> None:
        self.spec, self.shapes, self.device = spec, shapes, embedding.device
        self.weights = {
            name: embedding.new_zeros(shape).requires_grad_()
            for name, shape in spec.shapes().items()
        }
        self.gradients = {
            name: torch.zeros_like(weight, dtype=torch.float32)
            for name, weight in self.weights.items()
        }
        self.loss = torch.zeros((), dtype=torch.float64, device=self.device)
        self.feature_scale = embedding.new_ones(len(spec.target_layers) * spec.hidden_size)
        self._drafter = Drafter(spec, self.weights, embedding, kernels, checkpoint_activations)
        self._eager = Drafter(spec, self.weights, embedding, Kernels())
        self._head = Head(head, spec.logit_multiplier, spec.logit_cap)
        self._slot_weights = np.array([0, *slot_weights(spec.block_size, gamma)], np.float32)

    def learn(self, samples: Sequence[Sample], features: Sequence[Tensor]) -> None:
        """Add a micro-batch's weighted loss and its gradients, given each context's features.

        Nothing is added until the backward pass has ended, so one that fails can be repeated.
        """
        batch = Batch(samples, self.spec.block_size, self.shapes.pad)
        kernels = self._drafter.kernels

        def attention(seen: Visibility) -> Attention:
            if self.shapes.sparse:
                return SparseAttention(seen, self.device, kernels.flex)
            return GroupedAttention(seen, self.device)

        hidden = self._hidden(self._drafter, batch, features, attention)
        labels = upload(batch.labels, self.device)
        weights = upload(self._slot_weights[batch.slot_numbers], self.device)
        losses, upstream = cross_entropy(
            hidden, labels, self._head, self.shapes.vocabulary_tile, kernels.fold_tile
        )
        loss = (losses * weights).sum(dtype=torch.float64)
        upstream = upstream.mul_(weights[:, None]).to(hidden.dtype)
        gradients = torch.autograd.grad(hidden, list(self.weights.values()), upstream)
        for name, gradient in zip(self.weights, gradients, strict=True):
            self.gradients[name] += gradient
        self.loss += loss

    @torch.no_grad()
    def guess(self, sample: Sample, features: Tensor) -> list[int]:
        """For each anchor, how many of its drafted tokens in a row are right."""
        batch = Batch([sample], self.spec.block_size, int)
        hidden = self._hidden(
            self._eager, batch, [features], lambda seen: GroupedAttention(seen, self.device)
        )
        guesses = torch.cat([self._head.logits(rows).argmax(1) for rows in hidden.split(256)])
        right = sample.trained(self.spec.block_size)
        right[right.copy()] = guesses.cpu().numpy() == batch.labels
        return right.cumprod(1).sum(1).tolist()

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        for name, weight in weights.items():
            self.weights[name].copy_(weight, non_blocking=self.device.type == "cuda")

    def join_gradients(self, names: Sequence[str]) -> Tensor:
        """Move these gradients, still zero, into one buffer, which can be summed in one call."""
        sizes = [self.gradients.pop(name).numel() for name in names]
        joined = torch.zeros(sum(sizes), device=self.device)
        for name, part in zip(names, joined.split(sizes), strict=True):
            self.gradients[name] = part.view(self.weights[name].shape)
        return joined

    def clear(self) -> None:
        for total in (self.loss, *self.gradients.values()):
            total.zero_()

    def _hidden(
        self,
        drafter: Drafter,
        batch: Batch,
        features: Sequence[Tensor],
        attention: Callable[[Visibility], Attention],
    ) -> Tensor:
        size, tokens, rows = (
            self.spec.block_size,
            len(batch.token_positions),
            len(batch.row_positions),
        )
        parts = [receive(one, self.device) for one in features]
        padding = parts[0].new_zeros(tokens - sum(map(len, parts)), parts[0].shape[1])
        context = torch.cat((*parts, padding)).to(self.feature_scale.dtype).mul_(self.feature_scale)
        blocks = Blocks(
            size=size,
            anchors=upload(batch.anchor_tokens, self.device),
            positions=upload(batch.row_positions, self.device),
            wanted=upload(batch.trained_rows, self.device),
            attention={
                window: attention(Visibility(batch.first(window), batch.stop, size, rows, tokens))
                for window in set(self.spec.windows)
            },
        )
        return drafter(context, upload(batch.token_positions, self.device), blocks)
