"""The sizes and constants of a drafter, and the tensors that follow from them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from asyncdflash.model.drafter.kind import Kind

# The part of YaRN that vLLM, SGLang and llama.cpp all compute alike.
_YARN_KEYS = ("rope_type", "factor", "original_max_position_embeddings")


class View(NamedTuple):
    """How far back a layer's slots see, and whether they see no later slot of their block."""

    window: int | None = None
    causal: bool = False


@dataclass(frozen=True)
class DrafterSpec:
    """All that defines a drafter apart from its weights."""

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
    kind: "Kind"
    # Whether a slot sees only the earlier slots of its block. None: only in the sliding layers.
    causal: bool | None = False

    @property
    def views(self) -> list[View]:
        """What each layer's slots see."""
        return [View(w, bool(w) if self.causal is None else self.causal) for w in self.windows]

    @property
    def drafted(self) -> int:
        """How many tokens a block drafts."""
        return self.block_size - self.kind.first_guess

    @property
    def kv_bytes(self) -> int:
        """What a token of context takes in a server's cache, in bfloat16."""
        return 2 * self.layers * self.kv_heads * self.head_dim * 2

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
        shapes = {f"{name}.weight": shape for name, shape in shapes.items()}
        return shapes | self.kind.shapes(self)


def drafter_rope(given: dict[str, Any]) -> dict[str, Any]:
    """Keep only theta and YaRN of a target's RoPE, since servers disagree about the rest."""
    rope = {"rope_type": "default", "rope_theta": float(given["rope_theta"])}
    if given["rope_type"] == "yarn":
        rope |= {key: given[key] for key in _YARN_KEYS if given.get(key)}
    return rope
