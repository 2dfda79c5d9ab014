"""The drafter, as functions of a dictionary of weights under the names that servers load."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from asyncdflash.model.drafter.layers import Attention, Context, Kernels, Keys, Places
from asyncdflash.model.drafter.sparse_attention import SparseAttention
from asyncdflash.model.drafter.spec import DrafterSpec, View


@dataclass(frozen=True)
class Blocks:
    """Blocks laid end to end, a row per slot, then rows of padding."""

    size: int
    anchors: Tensor  # [blocks] tokens
    positions: Tensor  # [rows]
    wanted: Tensor  # the rows whose output is needed
    attention: Mapping[View, Attention]


class Drafter:
    """The stack of layers, from the target's features and embedding to what its head reads."""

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
        self.layers = [
            spec.kind.layer(spec, under(f"layers.{index}.", weights), kernels)
            for index in range(spec.layers)
        ]

    def __call__(
        self, features: Tensor, positions: Tensor, blocks: Blocks
    ) -> tuple[Tensor, Tensor]:
        """Run blocks over features [tokens, K * H] that are at positions [tokens].

        Returns what the head reads, [wanted, H], and the mixed features, [tokens, H].
        """
        context = self.context(features, positions)
        keys = [functools.partial(layer.keys, context) for layer in self.layers]
        return self.decode(blocks, keys, context), context.hidden

    def context(self, features: Tensor, positions: Tensor) -> Context:
        """Mix the features down to what every layer makes its keys and values from."""
        mixed = F.linear(features, self.weights["fc.weight"])
        return Context(self._norm("hidden_norm", mixed), *self.rope(positions))

    def decode(
        self, blocks: Blocks, keys: Sequence[Keys], context: Context | None = None
    ) -> Tensor:
        """Run the layers. `keys` are calls, so that checkpointing can recompute them too.

        A layer that is compiled whole makes its own keys, from the `context`.
        """
        spec, whole = self.spec, self.kernels.whole_layer
        x = F.embedding(blocks.anchors, self.embedding)
        x = torch.cat((x, self.embedding[spec.mask_token_id][None]))
        # This gradient is never used, but the first layer then shares the others' compiled graphs.
        x.requires_grad_(torch.is_grad_enabled())
        slots = torch.arange(len(blocks.positions), device=x.device) % blocks.size
        places = Places(slots, *self.rope(blocks.positions))
        spread = functools.partial(_spread, blocks)
        mixes_slots = spec.kind.layer.mixes_slots
        savings: list[dict[str, Any]] = [{} for _ in self.layers]
        if mixes_slots:
            x = spread(x)
        else:
            savings[0]["spread"], savings[-1]["wanted"] = spread, blocks.wanted

        def run(index: int, x: Tensor) -> Tensor:
            layer, attention = self.layers[index], blocks.attention[spec.views[index]]
            if whole and isinstance(attention, SparseAttention) and not savings[index]:
                return whole(x, places, context, attention.mask, layer.weights, spec)
            return layer(x, places, attention, keys[index], **savings[index])

        for index in range(spec.layers):
            if self.checkpoint_activations:
                x = checkpoint(run, index, x, use_reentrant=False, preserve_rng_state=False)
            else:
                x = run(index, x)
        return self._norm("norm", x.index_select(0, blocks.wanted) if mixes_slots else x)

    def _norm(self, name: str, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weights[f"{name}.weight"], self.spec.norm_eps)


def under(prefix: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The weights whose names begin with the prefix, without it."""
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def _spread(blocks: Blocks, distinct: Tensor) -> Tensor:
    """[blocks + 1, ...], the mask's row last -> [rows, ...]."""
    anchors, mask = distinct[:-1], distinct[-1]
    masks = mask.expand(len(anchors), blocks.size - 1, *mask.shape)
    slots = torch.cat((anchors[:, None], masks), 1).flatten(0, 1)
    return torch.cat((slots, mask.expand(len(blocks.positions) - len(slots), *mask.shape)))


class Rope:
    """Gives the angles by which queries and keys are turned at each position."""

    def __init__(self, spec: DrafterSpec, device: torch.device) -> None:
        self.gain = 1.0
        if spec.rope["rope_type"] == "default":
            exponents = torch.arange(0, spec.head_dim, 2) / spec.head_dim
            frequencies = 1.0 / spec.rope["rope_theta"] ** exponents
        else:
            from transformers import Qwen3Config
            from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

            config = Qwen3Config(
                head_dim=spec.head_dim,
                max_position_embeddings=spec.max_positions,
                rope_parameters=dict(spec.rope),
            )
            frequencies, self.gain = ROPE_INIT_FUNCTIONS[spec.rope["rope_type"]](config)
        self.frequencies: Tensor = frequencies.to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """positions [rows] -> cos and sin [rows, 1, D], as `norm_and_rotate` takes them."""
        angles = positions[:, None, None] * self.frequencies
        cos, sin = angles.cos() * self.gain, angles.sin() * self.gain
        return torch.cat((cos, cos), -1), torch.cat((-sin, sin), -1)
