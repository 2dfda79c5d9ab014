"""The pieces of a drafter layer that are worth compiling. Each varies in its first size only."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.loss import fold_tile
from asyncdflash.model.sparse_attention import flex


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
    fold_tile: Callable[..., tuple[Tensor, Tensor, Tensor, Tensor]] = fold_tile
    flex: Callable[..., Tensor] = flex
