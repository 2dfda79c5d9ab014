"""One drafter replica's part in a step. Synchronous: it knows nothing of threads."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.batch import Batch
from asyncdflash.data.steps import Sample
from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.backbone import Blocks, Drafter
from asyncdflash.model.drafter.kind import TrainedSlots
from asyncdflash.model.drafter.layers import Attention, Kernels
from asyncdflash.model.drafter.loss import Head, cross_entropy
from asyncdflash.model.drafter.objective import Objective
from asyncdflash.model.drafter.reach import visible_features, visible_positions
from asyncdflash.model.drafter.sparse_attention import SparseAttention
from asyncdflash.model.drafter.spec import DrafterSpec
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
        objective: Objective,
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
        self._objective = objective
        # Triton 3.6 cannot compile the kernel that Inductor writes for a tile of 1,024 or fewer.
        narrowest = 2048 if shapes.sparse else 0
        self._tile = min(shapes.vocabulary_tile, max(spec.vocab_size, narrowest))
        self._softmax_head = self._head
        self._vocabulary = torch.arange(spec.vocab_size, device=self.device)

    def restrict(self, tokens: NDArray[np.int64]) -> None:
        """Train with a softmax over these ascending tokens alone. They must hold every label."""
        self._vocabulary = upload(tokens, self.device)
        rows = self._head.weight[self._vocabulary]
        self._softmax_head = dataclasses.replace(self._head, weight=rows)

    def learn(self, samples: Sequence[Sample], features: Sequence[Tensor]) -> None:
        """Add a micro-batch's weighted loss and its gradients, given each context's features.

        Nothing is added until the backward pass has ended, so one that fails can be repeated.
        """
        batch = Batch(samples, self.spec.block_size, self.shapes.pad)
        kernels, kind = self._drafter.kernels, self.spec.kind

        def attention(seen: Visibility) -> Attention:
            if self.shapes.sparse:
                return SparseAttention(seen, self.device, kernels.flex)
            return GroupedAttention(seen, self.device)

        hidden = self._hidden(self._drafter, batch, samples, features, self.shapes.pad, attention)
        labels = torch.searchsorted(self._vocabulary, upload(batch.labels, self.device))
        scored = cross_entropy(
            hidden, labels, self._softmax_head, self._tile, kernels.fold_tile, kind.candidates - 1
        )
        rows, blocks = upload(batch.trained_slots, self.device), len(batch.anchor_tokens)

        def total(losses: Tensor) -> Tensor:
            return (losses * self._objective.weights(losses, rows, blocks)).sum(dtype=torch.float64)

        weights = self._objective.weights(scored.losses, rows, blocks)
        upstream = scored.gradient.mul_(weights[:, None])
        previous, tokens = upload(batch.previous, self.device), self._vocabulary[scored.candidates]
        slots = TrainedSlots(hidden, previous, tokens, scored.raw, upstream, total)
        extra, gradients = kind.extra_loss(self.weights, self._head, slots)
        loss = (scored.losses * weights).sum(dtype=torch.float64) + extra
        names = [name for name in self.weights if name not in gradients]
        found = torch.autograd.grad(
            hidden, [self.weights[name] for name in names], upstream.to(hidden.dtype)
        )
        totals = [self.gradients[name] for name in (*gradients, *names)]
        torch._foreach_add_(totals, [*gradients.values(), *found])
        self.loss += loss

    @torch.no_grad()
    def guess(self, sample: Sample, features: Tensor) -> list[int]:
        """For each anchor, how many of its drafted tokens in a row are right."""
        size = self.spec.block_size
        batch = Batch([sample], size, int)
        hidden = self._hidden(
            self._eager,
            batch,
            [sample],
            [features],
            int,
            lambda seen: GroupedAttention(seen, self.device),
        )
        blocks, slots = np.divmod(batch.trained_slots, size)
        counts = np.zeros(len(sample.anchors), np.int64)
        # The head is most of the work, so a block is dropped at its first miss.
        for slot in range(1, size):
            alive = np.flatnonzero((slots == slot) & (counts[blocks] == slot - 1))
            for part in (alive[i : i + 256] for i in range(0, len(alive), 256)):
                rows = hidden[upload(part, self.device)]
                previous = upload(batch.previous[part], self.device)
                logits = self.spec.kind.reranked(
                    self.weights, rows, previous, self._head.logits(rows)
                )
                counts[blocks[part]] += logits.argmax(1).cpu().numpy() == batch.labels[part]
        return counts.tolist()

    @torch.no_grad()
    def assign(self, weights: Mapping[str, Tensor]) -> None:
        """Copy these weights into the replica's own."""
        if weights:
            own = [self.weights[name] for name in weights]
            torch._foreach_copy_(own, list(weights.values()), self.device.type == "cuda")

    def join_gradients(self, names: Sequence[str]) -> Tensor:
        """Move these gradients, still zero, into one buffer, which can be summed in one call."""
        sizes = [self.gradients.pop(name).numel() for name in names]
        joined = torch.zeros(sum(sizes), device=self.device)
        for name, part in zip(names, joined.split(sizes), strict=True):
            self.gradients[name] = part.view(self.weights[name].shape)
        return joined

    def clear(self) -> None:
        """Zero the summed loss and gradients."""
        self.loss.zero_()
        torch._foreach_zero_(list(self.gradients.values()))

    def _hidden(
        self,
        drafter: Drafter,
        batch: Batch,
        samples: Sequence[Sample],
        features: Sequence[Tensor],
        pad: Callable[[int], int],
        attention: Callable[[Visibility], Attention],
    ) -> Tensor:
        spec, size = self.spec, self.spec.block_size
        parts = [
            visible_features(spec, sample.anchors, receive(one, self.device))
            for sample, one in zip(samples, features, strict=True)
        ]
        positions = [visible_positions(spec, sample.anchors) for sample in samples]
        # The batch counts in whole contexts, of which only these tokens are held.
        starts = np.cumsum([0, *(len(sample.context) for sample in samples[:-1])])
        held = np.concatenate([start + own for start, own in zip(starts, positions, strict=True)])
        tokens, rows = pad(len(held)), len(batch.slot_positions)
        padding = parts[0].new_zeros(tokens - len(held), parts[0].shape[1])
        context = torch.cat((*parts, padding)).to(self.feature_scale.dtype).mul_(self.feature_scale)

        def seen(window: int | None) -> Visibility:
            first, stop = held.searchsorted(batch.first(window)), held.searchsorted(batch.stop)
            return Visibility(first, stop, size, rows, tokens)

        blocks = Blocks(
            size=size,
            anchors=upload(batch.anchor_tokens, self.device),
            positions=upload(batch.slot_positions, self.device),
            wanted=upload(batch.trained_slots, self.device),
            attention={window: attention(seen(window)) for window in set(spec.windows)},
        )
        padded = np.pad(np.concatenate(positions), (0, len(padding)))
        return drafter(context, upload(padded, self.device), blocks)
