"""Keeps the conversations of a packed row apart in Gated DeltaNet layers, as Qwen3.5 has.

Such a layer looks back in two ways. Its short convolution here takes nothing from before a
conversation's start. Its state decays at each token, so a steep decay at a start empties it. That
needs nothing of the kernel, which is flash-linear-attention's if that is installed, and otherwise
transformers' own.

transformers calls both as functions of the family's module, and passes on a pass's own options. We
wrap those functions, and they act as before unless a pass has `row_positions` [1, length].
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# By the `model_type` of the text model. Others have further parts that look back.
PACKED_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid")

# As a logarithm. What it leaves is far below float32's rounding. A steeper one would cost
# precision, since the kernels add up a chunk's decays and then take differences.
_FORGET = -32.0

_rules: dict[str, Callable[..., tuple[Tensor, Any]]] = {}  # each module's own


def separate_conversations(decoder: nn.Module) -> None:
    """Have this decoder's family of models heed `row_positions`."""
    family: Any = sys.modules[type(decoder).__module__]
    if family.__name__ not in _rules:
        _register()
        _rules[family.__name__] = family.torch_chunk_gated_delta_rule
        family.torch_chunk_gated_delta_rule = functools.partial(_rule, family.__name__)
        family.causal_conv1d_fn = functools.partial(_convolution, family.causal_conv1d_fn)


@functools.cache
def _register() -> None:
    """The rule is an operator that the compiler leaves alone."""
    operator = torch.library.custom_op("asyncdflash::delta_rule", _whole_row, mutates_args=())
    operator.register_fake(lambda q, k, v, *_: v.new_empty(v.shape))


def _whole_row(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, family: str) -> Tensor:
    return _rules[family](q, k, v, g=g, beta=beta)[0].to(v.dtype).contiguous()


def _rule(
    family: str, q: Tensor, k: Tensor, v: Tensor, row_positions: Tensor | None = None, **given: Any
) -> tuple[Tensor, Any]:
    """q, k and v are [1, length, heads, D], and the decay `g` is [1, length, heads]."""
    if row_positions is None:
        return _rules[family](q, k, v, **given)
    # flash-linear-attention's own norm would be tuned again for longer rows.
    q, k = (_unit(x.float()).to(x.dtype) for x in (q, k))
    g = given["g"].masked_fill(row_positions[..., None] == 0, _FORGET)
    return torch.ops.asyncdflash.delta_rule(q, k, v, g, given["beta"], family), None


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def _convolution(
    usual: Callable[..., Tensor],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    row_positions: Tensor | None = None,
    **given: Any,
) -> Tensor:
    """x is [1, channels, length], and the weight is [channels, taps]."""
    if row_positions is None:
        return usual(x, weight, bias, **given)
    from transformers.activations import ACT2FN

    length, last = x.shape[2], weight.shape[1] - 1
    padded, taps = F.pad(x.transpose(1, 2), (0, 0, last, 0)), weight.float()
    out = padded[:, last:] * taps[:, last]
    for tap in range(last):
        within = row_positions[..., None] >= last - tap
        out = out.addcmul(padded[:, tap : tap + length] * within, taps[:, tap])
    out = out if bias is None else out + bias
    return ACT2FN[given["activation"]](out).to(x.dtype).transpose(1, 2)
