"""One drafter replica's part in a step. Synchronous: it knows nothing of threads."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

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
from asyncdflash.model.drafter.distribution import Bias, Labels, distribution_loss
from asyncdflash.model.drafter.kind import Guessing, TrainedSlots
from asyncdflash.model.drafter.layers import Attention, Kernels
from asyncdflash.model.drafter.loss import Head, Scored, cross_entropy
from asyncdflash.model.drafter.objective import Objective
from asyncdflash.model.drafter.sparse_attention import SparseAttention
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.transfer import TargetOutput, receive, upload
from asyncdflash.training.reach import visible_positions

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

    def learn(self, samples: Sequence[Sample], outputs: Sequence[TargetOutput]) -> None:
        """Add a micro-batch's weighted loss and its gradients.

        Nothing is added until the backward pass has ended, so one that fails can be repeated.
        """
        kind, device, size = self.spec.kind, self.device, self.spec.block_size
        spec = dataclasses.replace(self.spec, block_size=size - samples[0].missing_slots)
        objective = dataclasses.replace(self._objective, block_size=spec.drafted + 1)
        batch = Batch(samples, spec.block_size, self.shapes.pad, kind.first_guess)

        def attention(seen: Visibility) -> Attention:
            if self.shapes.sparse:
                return SparseAttention(seen, device, self._drafter.kernels.flex)
            return GroupedAttention(seen, device)

        parts = samples, outputs, batch.trained_slots, self.shapes.pad, attention
        hidden, before = self._hidden(self._drafter, batch, *parts)
        lasts = [receive(one.last, device) for one in outputs if one.last is not None]
        labels = Labels(
            torch.searchsorted(self._vocabulary, upload(batch.labels, device)),
            batch.places[: batch.count],
            torch.cat(lasts).to(hidden.dtype) if lasts else None,
            batch.positions() if lasts else batch.places[:0],
        )
        previous, places = upload(batch.previous, device), upload(batch.places, device)
        scored, bias = self._score(hidden.detach(), labels, previous, objective)

        def weights_of(surprise: Tensor) -> Tensor:
            return objective.weights(surprise, places, len(batch.anchor_tokens))

        def total(losses: Tensor, surprise: Tensor) -> Tensor:
            return (losses * weights_of(surprise)).sum(dtype=torch.float64)

        def taught(slots: Tensor, tokens: Tensor) -> Tensor:
            assert labels.last is not None
            last = labels.last[upload(labels.positions, device)[slots]]
            raw = (F.embedding(tokens, self._head.weight) @ last[..., None])[..., 0]
            return Head(self._head.weight, *objective.shaping).shaped(raw.float())

        weights = weights_of(scored.surprise)
        loss = (scored.losses * weights).sum(dtype=torch.float64)
        ends = upload(batch.whole_ends, device)
        context = before(batch.whole_blocks)
        read = _leaf(hidden), _leaf(scored.raw), _leaf(scored.surprise), _leaf(context)
        tokens = self._vocabulary[scored.candidates]
        whole = (ends[:, None] - torch.arange(spec.drafted, 0, -1, device=device)).clamp(min=0)
        trained = TrainedSlots(
            *read, previous, tokens, scored.overlap, whole, ends > 0, taught, total
        )
        extra = kind.extra_loss(self._drafter, self._head, trained)

        # The kind's loss is taken back as far as the backbone, which is then gone through once.
        upstream, found = {hidden: scored.gradient * weights[:, None]}, {}
        if extra is not None:
            roots = {extra: torch.ones_like(extra)}
            if bias:
                roots |= {bias.codes: bias.by_codes, bias.table: bias.by_table}
            by_hidden, by_raw, by_surprise, by_context, *own = _gradients(
                roots, [*read, *self.weights.values()]
            )
            found = {n: one for n, one in zip(self.weights, own, strict=True) if one is not None}
            upstream[hidden] += by_hidden
            if by_raw is not None:
                table = self._head.weight
                upstream[hidden] += F.embedding_bag(
                    tokens, table, mode="sum", per_sample_weights=by_raw.to(table)
                )
            if by_surprise is not None:
                assert scored.surprise_gradient is not None
                upstream[hidden] += by_surprise[:, None] * scored.surprise_gradient
            if by_context is not None:
                upstream[context] = by_context
            loss = loss + extra.detach()
        names = [name for name in self.weights if name not in found]
        found.update(
            zip(names, _gradients(upstream, [self.weights[n] for n in names]), strict=True)
        )
        torch._foreach_add_([self.gradients[name] for name in found], list(found.values()))
        self.loss += loss

    def _score(
        self, hidden: Tensor, labels: Labels, previous: Tensor, objective: Objective
    ) -> tuple[Scored, Bias | None]:
        kind, kernels, head = self.spec.kind, self._drafter.kernels, self._softmax_head
        others, bias = kind.candidates - 1, None
        if factors := kind.bias(self.weights, previous):
            codes, table = factors[0], F.embedding(self._vocabulary, factors[1])
            room = (torch.zeros_like(one, dtype=torch.float32) for one in (codes, table))
            bias = Bias(codes, table, *room)
        elif not objective.soft:
            tiles = self._tile, kernels.fold_tile
            return cross_entropy(hidden, labels.tokens, head, *tiles, others), None

        def kernel(function: Callable[..., Any], tensors: int) -> Callable[..., Any]:
            return kernels.by_token(function, tensors, self.spec.vocab_size)

        how = objective, self.shapes.slot_tile, kernel, others, bias, kind.reads_surprise
        return distribution_loss(hidden, labels, head, *how), bias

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
        hidden, context = self._hidden(
            self._eager, batch, [sample], [output], wanted, int, attention
        )
        hidden = hidden.unflatten(0, (len(anchors), -1))
        trained, counts = sample.trained(spec.drafted + 1), np.zeros_like(anchors)
        for start in range(0, len(anchors), _GUESSED_AT_ONCE):
            part = slice(start, start + _GUESSED_AT_ONCE)

            def logits(which: Tensor, guess: int, own: Tensor = hidden[part]) -> Tensor:
                return self._head.logits(own[which, guess])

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

    def _hidden(
        self,
        drafter: Drafter,
        batch: Batch,
        samples: Sequence[Sample],
        outputs: Sequence[TargetOutput],
        wanted: NDArray[np.int64],
        pad: Callable[[int], int],
        attention: Callable[[Visibility], Attention],
    ) -> tuple[Tensor, Callable[[NDArray[np.int64]], Tensor]]:
        """The wanted slots' output, and a way to the mixed features just before some blocks."""
        spec, size = self.spec, batch.block_size
        parts = [receive(output.features, self.device) for output in outputs]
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
            wanted=upload(wanted, self.device),
            attention={window: attention(seen(window)) for window in set(spec.windows)},
        )
        padded = np.pad(np.concatenate(positions), (0, len(padding)))
        hidden, mixed = drafter(context, upload(padded, self.device), blocks)
        before = held.searchsorted(batch.stop[::size]) - 1
        return hidden, lambda which: F.embedding(upload(before[which], self.device), mixed)


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


def _gradients(roots: Mapping[Tensor, Tensor], inputs: Sequence[Tensor]) -> Sequence[Any]:
    """Each input's gradient, or None, given the gradient by each root."""
    pulls = [pull.to(root.dtype) for root, pull in roots.items()]
    return torch.autograd.grad(list(roots), inputs, pulls, allow_unused=True)
