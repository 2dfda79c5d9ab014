"""DFlash 2, in which a slot depends on the one before it.

It adds two parts to the backbone. Short convolutions let each slot read its neighbour's hidden
state. A selector re-ranks a slot's likeliest tokens, given the token drafted just before it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.schema import DrafterConfig
from asyncdflash.model.drafter.initial import some_rows
from asyncdflash.model.drafter.kind import Choose, Kind, TrainedSlots, Weights
from asyncdflash.model.drafter.layers import MLP, Attention, Keys, Layer, Places
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec

_PREDECESSORS = "candidate_selector.predecessor_codebook"
_SUCCESSORS = "candidate_selector.successor_codebook"
_PROJECTION = "candidate_selector.hidden_projection.weight"
_SELECTOR = (_PREDECESSORS, _SUCCESSORS, _PROJECTION)


def convolve(x: Tensor, computed: Tensor, slots: Tensor, base: Tensor) -> Tensor:
    """A causal convolution along each block of x [rows, H], whose slots are [rows].

    A tap's weight is base [taps, H] plus computed [rows, taps, groups of channels].
    """
    x = x.unflatten(1, (computed.shape[2], -1))
    taps = base.unflatten(1, x.shape[1:]) + computed[..., None]
    out = taps[:, 0] * x
    for back in range(1, len(base)):
        inside = (slots >= back)[:, None, None]
        out = out + taps[:, back] * x.roll(back, 0) * inside
    return out.flatten(1)


class ConvolvedLayer(Layer):
    """A layer with a convolution before and after both its attention and its MLP."""

    mixes_slots = True
    extra_activations = (8, 18)

    def __call__(
        self, x: Tensor, places: Places, attention: Attention, keys: Keys, **_: object
    ) -> Tensor:
        """x [rows, H] -> [rows, H]."""
        kernels, convolved = self.kernels, self.kernels.by_slot(convolve, 3)

        def attend(rows: Tensor) -> Tensor:
            q, k, v = (self.project(name, rows) for name in "qkv")
            attended = self.attend(q, k, v, places, attention, keys)
            return F.linear(attended, self.weight("self_attn.o_proj"))

        def mlp(rows: Tensor) -> Tensor:
            return kernels.mlp(rows, *map(self.weight, MLP))

        parts: tuple[tuple[str, str, Callable[[Tensor], Tensor]], ...] = (
            ("input_layernorm", "attention_conv", attend),
            ("post_attention_layernorm", "mlp_conv", mlp),
        )
        for norm, conv, part in parts:
            normed = kernels.rms_norm(x, self.weight(norm), self.spec.norm_eps)
            # These are copies, since a graph is guarded on where in its storage an input starts.
            before, after = map(torch.clone, self.weights[f"{conv}.base_kernel"].unbind())
            computed = F.linear(normed, self.weight(f"{conv}.kernel_projection"))
            computed = computed.unflatten(1, (2, len(before), -1))
            out = part(convolved(normed, computed[:, 0], places.slots, before))
            x = x + convolved(out, computed[:, 1], places.slots, after)
        return x


@dataclass(frozen=True)
class DFlash2(Kind):
    """The kind with convolutions and a selector."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int

    name, title, architecture = "dflash2", "DFlash 2", "DFlash2DraftModel"
    keys, eager_fields = ("selector_rank",), ("selector_rank", "selector_top_k")
    tables, layer = (_PREDECESSORS, _SUCCESSORS), ConvolvedLayer

    @classmethod
    def sized(cls, asked: DrafterConfig, hidden_size: int, small: bool) -> Self:
        """The authors' sizes, with a narrower selector for a small target."""
        return cls(2, math.gcd(16, hidden_size), asked.selector_rank or (64 if small else 256), 16)

    @property
    def candidates(self) -> int:
        """How many tokens the selector re-ranks."""
        return self.selector_top_k

    def shapes(self, spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
        """Two pairs of convolutions for each layer, and the selector."""
        hidden, taps, rank = spec.hidden_size, self.conv_kernel_size, self.selector_rank
        groups = hidden // self.conv_group_size
        shapes: dict[str, tuple[int, ...]] = {}
        for index in range(spec.layers):
            for conv in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
                shapes[f"{conv}.base_kernel"] = (2, taps, hidden)
                shapes[f"{conv}.kernel_projection.weight"] = (2 * taps * groups, hidden)
        shapes |= dict.fromkeys(self.tables, (spec.vocab_size, rank))
        return shapes | {_PROJECTION: (rank, hidden)}

    def initial_weights(
        self, spec: DrafterSpec, head: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """Convolutions that pass their input on, and a selector that adds nothing yet."""
        weights = {name: torch.zeros(shape) for name, shape in self.shapes(spec).items()}
        for name, weight in weights.items():
            if name.endswith("base_kernel"):
                weight[:, 0] = 1.0
            elif name in self.tables:
                weight.copy_(_codes(head, self.selector_rank, generator))
        return weights

    def look_nearby(self, weights: Weights) -> None:
        """Let each part's first convolution take some of the slot before."""
        for name, weight in weights.items():
            if name.endswith("base_kernel"):
                weight[0, 1] = 0.5

    def extra_loss(
        self, weights: Weights, head: Head, slots: TrainedSlots
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """The selector's cross-entropy over the candidates, of which the first is the label."""
        hidden, raw = slots.hidden.detach().requires_grad_(), slots.raw.requires_grad_()
        scores = head.shaped(raw) + _bonus(weights, hidden, slots.previous, slots.candidates)
        loss = slots.total(-scores.log_softmax(1)[:, 0])
        own = [weights[name] for name in _SELECTOR]
        by_hidden, by_raw, *gradients = torch.autograd.grad(loss, [hidden, raw, *own])
        through_head = F.embedding_bag(
            slots.candidates, head.weight, mode="sum", per_sample_weights=by_raw.to(head.weight)
        )
        slots.gradient.add_(by_hidden).add_(through_head)
        return loss.detach(), dict(zip(_SELECTOR, gradients, strict=True))

    def reranked(
        self, weights: Weights, hidden: Tensor, previous: Tensor, logits: Tensor
    ) -> Tensor:
        """The selector's scores for the candidates, and -inf for every other token."""
        best, candidates = logits.topk(self.selector_top_k)
        scores = best + _bonus(weights, hidden, previous, candidates)
        return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)

    def propose(
        self, weights: Weights, hidden: Tensor, anchor: int, logits: Tensor, choose: Choose
    ) -> list[int]:
        """Draft one slot at a time, since each is re-ranked by the token chosen before it."""
        path = [anchor]
        for own, row in zip(hidden[:, None], logits[:, None], strict=True):
            previous = torch.tensor(path[-1:], device=hidden.device)
            path += choose(row.copy_(self.reranked(weights, own, previous, row)))
        return path[1:]


def _bonus(weights: Weights, hidden: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
    """hidden [slots, H], previous [slots] -> what the logits of candidates [slots, K] gain."""
    query = F.embedding(previous, weights[_PREDECESSORS]) * F.linear(hidden, weights[_PROJECTION])
    return (F.embedding(candidates, weights[_SUCCESSORS]) @ query[:, :, None])[:, :, 0].float()


def _codes(head: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """A random projection of the head, so that tokens which are alike start alike."""
    mix = torch.randn(head.shape[1], rank, generator=generator).to(head.device)
    centre = some_rows(head).mean(0)
    codes = torch.cat([((rows.float() - centre) @ mix).cpu() for rows in head.split(8192)])
    return F.normalize(codes) * rank**0.25
