"""One drafter replica's part in a step. Synchronous: it knows nothing of threads."""

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.compile.shapes import Shapes
from asyncdflash.data.batch import Batch
from asyncdflash.data.steps import Sample
from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.backbone import Blocks, Drafter
from asyncdflash.model.drafter.kind import Guessing
from asyncdflash.model.drafter.layers import Attention, Kernels
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.drafter.sparse_attention import SparseAttention
from asyncdflash.model.drafter.spec import DrafterSpec, View
from asyncdflash.model.transfer import TargetOutput, receive, upload
from asyncdflash.training.scoring import Loss, Scorer, gradients

# Whether drafts from logits [n, V] are accepted, given the true tokens [n] and their positions [n].
Accepts = Callable[[Tensor, Tensor, NDArray[np.int64]], Tensor]
_GUESSED_AT_ONCE = 256


def if_likeliest(logits: Tensor, tokens: Tensor, positions: NDArray[np.int64]) -> Tensor:
    """Accept a greedy draft."""
    return logits.gather(1, tokens[:, None])[:, 0] >= logits.amax(1)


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
        self._scorer = Scorer(self._drafter, head, objective, shapes)

    def restrict(self, tokens: NDArray[np.int64]) -> None:
        """Train with a softmax over these ascending tokens alone. They must hold every label."""
        self._scorer.restrict(tokens)

    def learn(self, samples: Sequence[Sample], outputs: Sequence[TargetOutput]) -> None:
        """Add a micro-batch's weighted loss and its gradients.

        Nothing is added until the backward pass has ended, so one that fails can be repeated.
        """
        block_size = self.spec.block_size - samples[0].missing_slots
        batch = Batch(samples, block_size, self.shapes.pad, self.spec.kind.first_guess)
        hidden, before = self._forward(
            self._drafter, batch, outputs, batch.trained_slots, self._attention
        )
        lasts = [receive(one.last, self.device) for one in outputs if one.last is not None]
        last = torch.cat(lasts).to(hidden.dtype) if lasts else None
        loss = self._scorer.loss(batch, hidden, before(batch.whole_blocks), last)
        found = self._backward(loss)
        torch._foreach_add_([self.gradients[name] for name in found], list(found.values()))
        self.loss += loss.total

    @torch.no_grad()
    def guess(
        self, sample: Sample, output: TargetOutput, accepts: Accepts = if_likeliest
    ) -> list[int]:
        """For each anchor, how many of its drafted tokens in a row are accepted."""
        spec, device, anchors = self.spec, self.device, sample.anchors
        size, first = spec.block_size, spec.kind.first_guess
        batch, every = Batch([sample], size, int, first), np.arange(len(anchors))
        wanted = (every[:, None] * size + np.arange(first, size)).ravel()
        attention = functools.partial(GroupedAttention, device=device)
        hidden, context = self._forward(self._eager, batch, [output], wanted, attention)
        hidden = hidden.unflatten(0, (len(anchors), -1))
        trained, counts = sample.trained(spec.drafted + 1), np.zeros_like(anchors)
        for start in range(0, len(anchors), _GUESSED_AT_ONCE):
            part = slice(start, start + _GUESSED_AT_ONCE)

            def logits(which: Tensor, guess: int, own: Tensor = hidden[part]) -> Tensor:
                return self._scorer.head.logits(own[which, guess])

            rank = spec.kind.ranker(
                self._eager, Guessing(hidden[part], context(every[part]), logits)
            )
            # The head is most of the work, so a block is dropped at its first miss.
            for guess in range(spec.drafted):
                alive = np.flatnonzero(trained[part, guess] & (counts[part] == guess))
                if len(alive):
                    at = anchors[part][alive] + guess + 1
                    pairs = np.stack((alive, sample.tokens[at - 1], sample.tokens[at]))
                    which, previous, tokens = upload(pairs, device)
                    right = accepts(rank(which, guess, previous), tokens, at)
                    counts[part][alive] += right.cpu().numpy()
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

    def _attention(self, seen: Visibility) -> Attention:
        if self.shapes.sparse:
            return SparseAttention(seen, self.device, self._drafter.kernels.flex)
        return GroupedAttention(seen, self.device)

    def _forward(
        self,
        drafter: Drafter,
        batch: Batch,
        outputs: Sequence[TargetOutput],
        wanted: NDArray[np.int64],
        attention: Callable[[Visibility], Attention],
    ) -> tuple[Tensor, Callable[[NDArray[np.int64]], Tensor]]:
        """The wanted slots' output, and a way to the mixed features just before some blocks."""
        spec, size, samples = self.spec, batch.block_size, batch.samples
        parts = [receive(output.features, self.device) for output in outputs]
        positions = [visible_positions(spec, sample.anchors) for sample in samples]
        # The batch counts in whole contexts, of which only these tokens are held.
        starts = np.cumsum([0, *(len(sample.context) for sample in samples[:-1])])
        held = np.concatenate([start + own for start, own in zip(starts, positions, strict=True)])
        tokens, rows = batch.pad(len(held)), len(batch.slot_positions)
        padding = parts[0].new_zeros(tokens - len(held), parts[0].shape[1])
        context = torch.cat((*parts, padding)).to(self.feature_scale.dtype).mul_(self.feature_scale)

        def seen(view: View) -> Visibility:
            first, stop = held.searchsorted(batch.first(view.window)), held.searchsorted(batch.stop)
            return Visibility(first, stop, size, rows, tokens, view.causal)

        blocks = Blocks(
            size=size,
            anchors=upload(batch.anchor_tokens, self.device),
            positions=upload(batch.slot_positions, self.device),
            wanted=upload(wanted, self.device),
            attention={view: attention(seen(view)) for view in set(spec.views)},
        )
        padded = np.pad(np.concatenate(positions), (0, len(padding)))
        hidden, mixed = drafter(context, upload(padded, self.device), blocks)
        before = held.searchsorted(batch.stop[::size]) - 1
        return hidden, lambda which: F.embedding(upload(before[which], self.device), mixed)

    def _backward(self, loss: Loss) -> dict[str, Tensor]:
        """Every weight's gradient, by name."""
        names = [name for name in self.weights if name not in loss.by_weight]
        found = gradients(loss.by_output, [self.weights[name] for name in names])
        return loss.by_weight | dict(zip(names, found, strict=True))


def visible_positions(spec: DrafterSpec, anchors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the positions that some layer sees from some of these ascending anchors."""
    positions = np.arange(anchors[-1])
    if None in spec.windows:
        return positions
    following = anchors[anchors.searchsorted(positions, "right")]
    return positions[following - positions < max(filter(None, spec.windows))]


def needed_output(spec: DrafterSpec, sample: Sample, tapped: Tensor) -> TargetOutput:
    """Keep what is needed of features [tokens, K * H], and of a last hidden state after them."""
    width, context = len(spec.target_layers) * spec.hidden_size, len(sample.context)
    features, last = tapped[:context, :width], None
    if len(positions := visible_positions(spec, sample.anchors)) < context:
        features = features.index_select(0, upload(positions, tapped.device))
    if tapped.shape[1] > width:
        predicting = np.unique(sample.predicting(spec.drafted - sample.missing_slots))
        last = tapped[:, width:].index_select(0, upload(predicting, tapped.device))
    return TargetOutput(features, last)
