"""The sizes and constants of a target and of a drafter, and how one follows from the other."""

from dataclasses import dataclass
from typing import Any

# The part of YaRN that vLLM, SGLang and llama.cpp all compute alike.
_YARN_KEYS = ("rope_type", "factor", "original_max_position_embeddings")

PREDECESSORS = "candidate_selector.predecessor_codebook"
SUCCESSORS = "candidate_selector.successor_codebook"
SELECTOR_PROJECTION = "candidate_selector.hidden_projection.weight"
SELECTOR = (PREDECESSORS, SUCCESSORS, SELECTOR_PROJECTION)


@dataclass(frozen=True)
class DFlash2:
    """The sizes of what DFlash 2 adds, by their names in config.json."""

    conv_kernel_size: int
    conv_group_size: int
    selector_rank: int
    selector_top_k: int


@dataclass(frozen=True)
class DrafterSpec:
    layers: int
    block_size: int
    target_layers: tuple[int, ...]
    target_depth: int
    hidden_size: int
    vocab_size: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp_size: int
    norm_eps: float
    max_positions: int
    rope: dict[str, Any]
    logit_multiplier: float
    logit_cap: float | None
    windows: tuple[int | None, ...]  # per layer: how far back it sees
    mask_token_id: int
    dflash2: DFlash2 | None = None

    @property
    def kind(self) -> str:
        return "dflash2" if self.dflash2 else "dflash"

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Every tensor, by the name that servers load."""
        hidden, mlp = self.hidden_size, self.mlp_size
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        layer = {
            "input_layernorm": (hidden,),
            "self_attn.q_proj": (queries, hidden),
            "self_attn.k_proj": (keys, hidden),
            "self_attn.v_proj": (keys, hidden),
            "self_attn.o_proj": (hidden, queries),
            "self_attn.q_norm": (self.head_dim,),
            "self_attn.k_norm": (self.head_dim,),
            "post_attention_layernorm": (hidden,),
            "mlp.gate_proj": (mlp, hidden),
            "mlp.up_proj": (mlp, hidden),
            "mlp.down_proj": (hidden, mlp),
        }
        shapes: dict[str, tuple[int, ...]] = {
            "fc": (hidden, len(self.target_layers) * hidden),
            "hidden_norm": (hidden,),
            "norm": (hidden,),
        }
        for index in range(self.layers):
            shapes |= {f"layers.{index}.{name}": shape for name, shape in layer.items()}
        return {f"{name}.weight": shape for name, shape in shapes.items()} | self._added_shapes()

    def _added_shapes(self) -> dict[str, tuple[int, ...]]:
        if not self.dflash2:
            return {}
        hidden, taps, rank = (
            self.hidden_size,
            self.dflash2.conv_kernel_size,
            self.dflash2.selector_rank,
        )
        groups = hidden // self.dflash2.conv_group_size
        shapes: dict[str, tuple[int, ...]] = {}
        for index in range(self.layers):
            for conv in (f"layers.{index}.attention_conv", f"layers.{index}.mlp_conv"):
                shapes[f"{conv}.base_kernel"] = (2, taps, hidden)
                shapes[f"{conv}.kernel_projection.weight"] = (2 * taps * groups, hidden)
        codebook = (self.vocab_size, rank)
        return shapes | {
            PREDECESSORS: codebook,
            SUCCESSORS: codebook,
            SELECTOR_PROJECTION: (rank, hidden),
        }


def drafter_rope(given: dict[str, Any]) -> dict[str, Any]:
    """Theta and YaRN only: servers disagree about every other kind, partial RoPE above all."""
    rope = {"rope_type": "default", "rope_theta": float(given["rope_theta"])}
    if given["rope_type"] == "yarn":
        rope |= {key: given[key] for key in _YARN_KEYS if given.get(key)}
    return rope
