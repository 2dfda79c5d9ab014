"""The drafter, as functions of a dictionary of weights under the names that servers load."""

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

_MLP = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")

Angles = tuple[Tensor, Tensor]
Keys = Callable[[], tuple[Tensor, Tensor]]  # a layer's keys and values of the context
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

    def decode(self, blocks: Blocks, keys: Sequence[Keys]) -> Tensor:
        """Run the layers. `keys` are calls, so that checkpointing can recompute them too."""
        x = F.embedding(blocks.anchors, self.embedding)
        x = torch.cat((x, self.embedding[self.spec.mask_token_id][None]))
        # This gradient is never used, but the first layer then shares the others' compiled graphs.
        x.requires_grad_(torch.is_grad_enabled())
        angles = self.rope(blocks.positions)
        run = self._convolved_layer if self.spec.dflash2 else self._layer
        for index in range(self.spec.layers):
            layer = functools.partial(run, index, blocks, angles, keys[index])
            if self.checkpoint_activations:
                x = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = layer(x)
        return self.kernels.rms_norm(x, self.weights["norm.weight"], self.spec.norm_eps)

    def _layer(
        self, index: int, blocks: Blocks, angles: Angles, context_keys: Keys, x: Tensor
    ) -> Tensor:
        eps = self.spec.norm_eps
        # Mask slots enter alike, so the first layer projects one of them and spreads the result.
        norm = rms_norm if index == 0 else self.kernels.rms_norm
        normed = norm(x, self._weight(index, "input_layernorm"), eps)
        q, k, v = (self._project(index, name, normed) for name in "qkv")
        if index == 0:
            x, q, k, v = (_spread(rows, blocks) for rows in (x, q, k, v))
        attended = self._attend(index, blocks, angles, context_keys, q, k, v)
        if index == self.spec.layers - 1:
            x, attended = x.index_select(0, blocks.wanted), attended.index_select(0, blocks.wanted)
        names = ("self_attn.o_proj", "post_attention_layernorm", *_MLP)
        weights = (self._weight(index, name) for name in names)
        return self.kernels.after_attention(x, attended, *weights, eps)

    def _convolved_layer(
        self, index: int, blocks: Blocks, angles: Angles, context_keys: Keys, x: Tensor
    ) -> Tensor:
        """DFlash 2's. A slot takes from the one before it, so no row can be shared or dropped."""
        kernels = self.kernels

        def attention(rows: Tensor) -> Tensor:
            q, k, v = (self._project(index, name, rows) for name in "qkv")
            attended = self._attend(index, blocks, angles, context_keys, q, k, v)
            return F.linear(attended, self._weight(index, "self_attn.o_proj"))

        def mlp(rows: Tensor) -> Tensor:
            return kernels.mlp(rows, *(self._weight(index, name) for name in _MLP))

        if index == 0:
            x = _spread(x, blocks)
        slots = torch.arange(len(x), device=x.device) % blocks.size
        for norm, conv, part in (
            ("input_layernorm", "attention_conv", attention),
            ("post_attention_layernorm", "mlp_conv", mlp),
        ):
            normed = kernels.rms_norm(x, self._weight(index, norm), self.spec.norm_eps)
            # Copies, since a graph is guarded on where in its storage an input starts.
            before, after = map(torch.clone, self.weights[f"layers.{index}.{conv}.base_kernel"])
            computed = F.linear(normed, self._weight(index, f"{conv}.kernel_projection"))
            computed = computed.unflatten(1, (2, len(before), -1))
            out = part(kernels.convolve(normed, computed[:, 0], slots, before))
            x = x + kernels.convolve(out, computed[:, 1], slots, after)
        return x.index_select(0, blocks.wanted) if index == self.spec.layers - 1 else x

    def _attend(
        self, index: int, blocks: Blocks, angles: Angles, context_keys: Keys, *projected: Tensor
    ) -> Tensor:
        q, k, v = projected
        q, k = self._rotate(index, "q", q, angles), self._rotate(index, "k", k, angles)
        return blocks.attention[self.spec.windows[index]](q, k, v, *context_keys()).flatten(1)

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
