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

_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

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
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


def convolve(x: Tensor, computed: Tensor, slots: Tensor, base: Tensor) -> Tensor:
    """DFlash 2's causal convolution along each block of x [rows, H], whose slots are [rows].

    A tap's weight is base [taps, H] plus computed [rows, taps, groups of channels].
    """
    x = x.unflatten(1, (computed.shape[2], -1))
    taps = base.unflatten(1, x.shape[1:]) + computed[..., None]
    out = taps[:, 0] * x
    for back in range(1, len(base)):
        inside = (slots >= back)[:, None, None]
        out = out + taps[:, back] * x.roll(back, 0) * inside
    return out.flatten(1)


@dataclass(frozen=True)
class Kernels:
    """What the drafter calls. These defaults are eager; `compile.kernels` supplies the rest."""

    rms_norm: Callable[..., Tensor] = rms_norm
    norm_and_rotate: Callable[..., Tensor] = norm_and_rotate
    after_attention: Callable[..., Tensor] = after_attention
    mlp: Callable[..., Tensor] = mlp
    convolve: Callable[..., Tensor] = convolve
    fold_tile: Callable[..., Any] = fold_tile
    flex: Callable[..., Tensor] = attend_to_context
    # Only flex attention can be compiled with the rest of a layer, so only GPUs have this one.
    whole_layer: Callable[..., Tensor] | None = None


class Layer:
    """One layer of the drafter. Its weights are named without `layers.N.`, so all look alike."""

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
        spread: Callable[[Tensor], Tensor] | None = None,
        wanted: Tensor | None = None,
    ) -> Tensor:
        """x [rows, H] -> [rows, H].

        A DFlash's first layer takes only the distinct rows, which `spread` lays out as blocks once
        they are projected. Its last layer goes on from attention with only the `wanted` rows.
        """

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            q, k = self.rotate("q", q, places), self.rotate("k", k, places)
            return attention(q, k, v, *keys()).flatten(1)

        if self.spec.dflash2:
            return self._convolved(x, places.slots, attend)
        eps = self.spec.norm_eps
        norm = rms_norm if spread else self.kernels.rms_norm
        normed = norm(x, self._weight("input_layernorm"), eps)
        q, k, v = (self.project(name, normed) for name in "qkv")
        if spread:
            x, q, k, v = map(spread, (x, q, k, v))
        attended = attend(q, k, v)
        if wanted is not None:
            x, attended = x.index_select(0, wanted), attended.index_select(0, wanted)
        names = ("self_attn.o_proj", "post_attention_layernorm", *_MLP)
        return self.kernels.after_attention(x, attended, *map(self._weight, names), eps)

    def project(self, name: str, x: Tensor) -> Tensor:
        """x [rows, H] -> its "q", "k" or "v", [rows, heads, D]."""
        projected = F.linear(x, self._weight(f"self_attn.{name}_proj"))
        return projected.unflatten(1, (-1, self.spec.head_dim))

    def rotate(self, name: str, x: Tensor, at: Context | Places) -> Tensor:
        """Queries or keys [rows, heads, D], normalised and turned to their positions."""
        weight = self._weight(f"self_attn.{name}_norm")
        return self.kernels.norm_and_rotate(x, at.cos, at.sin, weight, self.spec.norm_eps)

    def _convolved(self, x: Tensor, slots: Tensor, attend: Callable[..., Tensor]) -> Tensor:
        """DFlash 2's layer, with a convolution before and after each of its two parts."""
        kernels = self.kernels

        def attention(rows: Tensor) -> Tensor:
            attended = attend(*(self.project(name, rows) for name in "qkv"))
            return F.linear(attended, self._weight("self_attn.o_proj"))

        def mlp(rows: Tensor) -> Tensor:
            return kernels.mlp(rows, *map(self._weight, _MLP))

        for norm, conv, part in (
            ("input_layernorm", "attention_conv", attention),
            ("post_attention_layernorm", "mlp_conv", mlp),
        ):
            normed = kernels.rms_norm(x, self._weight(norm), self.spec.norm_eps)
            # Copies, since a graph is guarded on where in its storage an input starts.
            before, after = map(torch.clone, self.weights[f"{conv}.base_kernel"].unbind())
            computed = F.linear(normed, self._weight(f"{conv}.kernel_projection"))
            computed = computed.unflatten(1, (2, len(before), -1))
            out = part(kernels.convolve(normed, computed[:, 0], slots, before))
            x = x + kernels.convolve(out, computed[:, 1], slots, after)
        return x

    def _weight(self, name: str) -> Tensor:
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
    layer = Layer(spec, weights, Kernels())
    attention = functools.partial(attend_to_context, mask=mask)
    return layer(x, places, attention, functools.partial(layer.keys, context))
