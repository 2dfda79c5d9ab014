"""A drafter layer, and the pieces of it that are worth compiling."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.drafter.loss import fold_tile
from asyncdflash.model.drafter.sparse_attention import attend_to_context
from asyncdflash.model.drafter.spec import DrafterSpec

MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

Keys = Callable[[], tuple[Tensor, Tensor]]  # a layer's keys and values of the context
# (queries, block keys, block values, context keys, context values), each [rows, heads, D]
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


class Context(NamedTuple):
    """The target's features, mixed down to [tokens, H], and the angles of their positions."""

    hidden: Tensor
    cos: Tensor
    sin: Tensor


class Places(NamedTuple):
    """Where each row stands: its slot in its block, and the angles of its position."""

    slots: Tensor
    cos: Tensor
    sin: Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Normalise the last dimension in float32, and return the input's dtype."""
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight).to(x.dtype)


def norm_and_rotate(x: Tensor, cos: Tensor, sin: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [rows, heads, D]; cos and sin [rows, 1, D], with the first half of sin negated."""
    wide = rms_norm(x.float(), weight, eps)
    swapped = wide.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
    return (wide * cos + swapped * sin).to(x.dtype)


def after_attention(
    x: Tensor,
    attended: Tensor,
    out: Tensor,
    norm: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    eps: float,
) -> Tensor:
    """x [rows, H] and attended [rows, heads * D] -> the layer's output [rows, H]."""
    x = x + F.linear(attended, out)
    return x + mlp(rms_norm(x, norm, eps), gate, up, down)


def mlp(x: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """The gated MLP, from x [rows, H] to [rows, H]."""
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def _as_it_is(function: Callable[..., Any], *sizes: int) -> Callable[..., Any]:
    return function


@dataclass(frozen=True)
class Kernels:
    """The functions that the drafter calls. `compile/kernels.py` supplies compiled ones."""

    rms_norm: Callable[..., Tensor] = rms_norm
    norm_and_rotate: Callable[..., Tensor] = norm_and_rotate
    after_attention: Callable[..., Tensor] = after_attention
    mlp: Callable[..., Tensor] = mlp
    # The version to call of a kind's own function, whose first few tensors have a row per slot.
    # A third argument says that a row stands for that many slots.
    by_slot: Callable[..., Callable[..., Tensor]] = _as_it_is
    # Likewise for tensors that have a column per token. The third argument is the vocabulary.
    by_token: Callable[..., Callable[..., Any]] = _as_it_is
    fold_tile: Callable[..., Any] = fold_tile
    flex: Callable[..., Tensor] = attend_to_context
    # Only flex attention can be compiled with the rest of a layer, so only GPUs have this one.
    whole_layer: Callable[..., Tensor] | None = None


class Layer:
    """One layer of the drafter. Its weights are named without `layers.N.`, so all look alike."""

    # Whether a slot reads other slots outside attention. Then no row can be shared or dropped.
    mixes_slots = False
    # How many more values of the hidden size a slot keeps for the backward pass: compiled, and not.
    extra_activations = (0, 0)

    def __init__(self, spec: DrafterSpec, weights: Mapping[str, Tensor], kernels: Kernels) -> None:
        self.spec, self.weights, self.kernels = spec, weights, kernels

    def keys(self, context: Context) -> tuple[Tensor, Tensor]:
        """The context's keys and values, each [tokens, kv_heads, D]."""
        keys = self.rotate("k", self.project("k", context.hidden), context)
        return keys, self.project("v", context.hidden)

    def __call__(
        self,
        x: Tensor,
        places: Places,
        attention: Attention,
        keys: Keys,
        *,
        spread: Callable[[Tensor], Tensor] | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """x [rows, H] -> [rows, H].

        The first layer may take only the distinct rows, which `spread` lays out as blocks once they
        are projected. The last may go on from attention with only the `wanted` rows.
        """
        eps = self.spec.norm_eps
        norm = rms_norm if spread else self.kernels.rms_norm
        normed = norm(x, self.weight("input_layernorm"), eps)
        q, k, v = (self.project(name, normed) for name in "qkv")
        if spread:
            x, q, k, v = map(spread, (x, q, k, v))
        attended = self.attend(q, k, v, places, attention, keys)
        if wanted is not None:
            x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
        names = ("self_attn.o_proj", "post_attention_layernorm", *MLP)
        return self.kernels.after_attention(x, attended, *map(self.weight, names), eps)

    def project(self, name: str, x: Tensor) -> Tensor:
        """x [rows, H] -> its "q", "k" or "v", [rows, heads, D]."""
        projected = F.linear(x, self.weight(f"self_attn.{name}_proj"))
        return projected.unflatten(1, (-1, self.spec.head_dim))

    def rotate(self, name: str, x: Tensor, at: Context | Places) -> Tensor:
        """Queries or keys [rows, heads, D], normalised and turned to their positions."""
        weight = self.weight(f"self_attn.{name}_norm")
        return self.kernels.norm_and_rotate(x, at.cos, at.sin, weight, self.spec.norm_eps)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, places: Places, attention: Attention, keys: Keys
    ) -> Tensor:
        """The slots' projections, each [rows, heads, D] -> what they gather, [rows, heads * D]."""
        q, k = self.rotate("q", q, places), self.rotate("k", k, places)
        return attention(q, k, v, *keys()).flatten(1)

    def weight(self, name: str) -> Tensor:
        """The weight of one of this layer's modules."""
        return self.weights[f"{name}.weight"]


def whole_layer(
    x: Tensor,
    places: Places,
    context: Context,
    mask: list[Tensor],
    weights: Mapping[str, Tensor],
    spec: DrafterSpec,
) -> Tensor:
    """A layer with flex attention over `mask`, as a function that compiles to one graph."""
    layer = spec.kind.layer(spec, weights, Kernels())
    attention = functools.partial(attend_to_context, mask=mask)
    return layer(x, places, attention, functools.partial(layer.keys, context))
