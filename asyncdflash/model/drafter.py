"""The DFlash drafter, as functions of a dictionary of weights under the names that servers load."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncdflash.model.layers import Kernels, rms_norm
from asyncdflash.model.rope import Rope
from asyncdflash.model.spec import DrafterSpec

Angles = tuple[Tensor, Tensor]
# (queries, block keys, block values, context keys, context values), each [rows, heads, D]
Attention = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class Blocks:
    """Blocks laid end to end, a row per slot, then rows of padding."""

    size: int
    anchors: Tensor  # [blocks] tokens
    positions: Tensor  # [rows]
    wanted: Tensor  # the rows whose output is needed
    attention: Mapping[int | None, Attention]  # by sliding window


class Drafter:
    def __init__(
        self,
        spec: DrafterSpec,
        weights: Mapping[str, Tensor],
        embedding: Tensor,
        kernels: Kernels,
        checkpoint_activations: bool = False,
    ) -> None:
        self.spec, self.weights, self.embedding, self.kernels = spec, weights, embedding, kernels
        self.checkpoint_activations = checkpoint_activations
        self.rope = Rope(spec, embedding.device)

    def __call__(self, features: Tensor, positions: Tensor, blocks: Blocks) -> Tensor:
        """features [tokens, K * H] at positions [tokens] -> what the head reads, [wanted, H]."""
        context, angles = self.context(features), self.rope(positions)
        layers = range(self.spec.layers)
        return self.decode(
            blocks, [functools.partial(self.keys, i, context, angles) for i in layers]
        )

    def context(self, features: Tensor) -> Tensor:
        mixed = F.linear(features, self.weights["fc.weight"])
        return self.kernels.rms_norm(mixed, self.weights["hidden_norm.weight"], self.spec.norm_eps)

    def keys(self, index: int, context: Tensor, angles: Angles) -> tuple[Tensor, Tensor]:
        """One layer's keys and values of the context, each [tokens, kv_heads, D]."""
        keys, values = (self._project(index, name, context) for name in "kv")
        return self._rotate(index, "k", keys, angles), values

    def decode(self, blocks: Blocks, keys: Sequence[Callable[[], tuple[Tensor, Tensor]]]) -> Tensor:
        """Run the layers. `keys` are calls, so that checkpointing can recompute them too."""
        x = F.embedding(blocks.anchors, self.embedding)
        x = torch.cat((x, self.embedding[self.spec.mask_token_id][None]))
        # This gradient is never used, but the first layer then shares the others' compiled graphs.
        x.requires_grad_(torch.is_grad_enabled())
        angles = self.rope(blocks.positions)
        for index in range(self.spec.layers):
            layer = functools.partial(self._layer, index, blocks, angles, keys[index])
            if self.checkpoint_activations:
                x = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x)
        return self.kernels.rms_norm(x, self.weights["norm.weight"], self.spec.norm_eps)

    def _layer(
        self,
        index: int,
        blocks: Blocks,
        angles: Angles,
        context_keys: Callable[[], tuple[Tensor, Tensor]],
        x: Tensor,
    ) -> Tensor:
        eps = self.spec.norm_eps
        # Mask slots enter alike, so the first layer projects one of them and spreads the result.
        norm = rms_norm if index == 0 else self.kernels.rms_norm
        normed = norm(x, self._weight(index, "input_layernorm"), eps)
        q, k, v = (self._project(index, name, normed) for name in "qkv")
        if index == 0:
            x, q, k, v = (_spread(rows, blocks) for rows in (x, q, k, v))
        q, k = self._rotate(index, "q", q, angles), self._rotate(index, "k", k, angles)
        attention = blocks.attention[self.spec.windows[index]]
        attended = attention(q, k, v, *context_keys()).flatten(1)
        if index == self.spec.layers - 1:
            x, attended = x.index_select(0, blocks.wanted), attended.index_select(0, blocks.wanted)
        rest = ("self_attn.o_proj", "post_attention_layernorm")
        mlp = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
        weights = (self._weight(index, name) for name in rest + mlp)
        return self.kernels.after_attention(x, attended, *weights, eps)

    def _project(self, index: int, name: str, x: Tensor) -> Tensor:
        projected = F.linear(x, self._weight(index, f"self_attn.{name}_proj"))
        return projected.unflatten(1, (-1, self.spec.head_dim))

    def _rotate(self, index: int, name: str, x: Tensor, angles: Angles) -> Tensor:
        weight = self._weight(index, f"self_attn.{name}_norm")
        return self.kernels.norm_and_rotate(x, *angles, weight, self.spec.norm_eps)

    def _weight(self, index: int, name: str) -> Tensor:
        return self.weights[f"layers.{index}.{name}.weight"]


def _spread(distinct: Tensor, blocks: Blocks) -> Tensor:
    """[blocks + 1, ...], the mask's row last -> [rows, ...]."""
    anchors, mask = distinct[:-1], distinct[-1]
    masks = mask.expand(len(anchors), blocks.size - 1, *mask.shape)
    slots = torch.cat((anchors[:, None], masks), 1).flatten(0, 1)
    return torch.cat((slots, mask.expand(len(blocks.positions) - len(slots), *mask.shape)))


def initial_weights(spec: DrafterSpec, head: Tensor, seed: int) -> dict[str, Tensor]:
    """Float32 weights on the host, from a private generator."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.ones(shape)
        if len(shape) == 1
        else torch.empty(shape).normal_(std=0.02, generator=generator)
        for name, shape in spec.shapes().items()
    }
    # Start with logits of a spread under 1, or the first steps go to undoing confident noise.
    sample = head[:: max(1, len(head) // 1024)].float()
    spread = float(sample.norm(dim=1).median()) * spec.logit_multiplier
    weights["norm.weight"] *= round(0.8 / max(spread, 0.8), 2) or 0.01
    return weights


def feature_scale(features: Sequence[Tensor]) -> Tensor:
    """Per channel, the power of two that brings the features [tokens, K * H] near unit RMS.

    A few channels of a residual stream are hundreds of times larger than the rest. A power of two
    is exact in any dtype, so it folds into `fc` with no change to the result.
    """
    # A conversation's first token is an attention sink, unlike every other.
    rows = torch.cat([one[1:] if len(one) > 1 else one for one in features]).float().cpu()
    rms = rows.square().mean(0).sqrt()
    return torch.exp2(-rms.clamp(min=max(float(rms.median()) / 64, 1e-6)).log2().round())


def first_usable_row(embedding: Tensor, candidates: Sequence[int]) -> int:
    """Unused rows are often zero, and a zero query could not tell one slot from the next."""
    usual = embedding[:: max(1, len(embedding) // 1024)].float().norm(dim=1).median()
    return next(row for row in candidates if embedding[row].float().norm() > usual / 10)
