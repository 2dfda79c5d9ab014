"""The sizes and constants of a target and of a drafter, and how one follows from the other."""

from dataclasses import dataclass
from typing import Any

from asyncdflash.base.errors import InputError

# The part of YaRN that vLLM, SGLang and llama.cpp all compute alike.
_YARN_KEYS = ("rope_type", "factor", "original_max_position_embeddings")

PREDECESSORS = "candidate_selector.predecessor_codebook"
SUCCESSORS = "candidate_selector.successor_codebook"
SELECTOR_PROJECTION = "candidate_selector.hidden_projection.weight"
SELECTOR = (PREDECESSORS, SUCCESSORS, SELECTOR_PROJECTION)


@dataclass(frozen=True)
class TargetSpec:
    model_type: str
    layers: int
    layer_types: tuple[str, ...]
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
    experts: int
    quantised: bool

    @classmethod
    def of(cls, model_config: Any) -> "TargetSpec":
        text = model_config.get_text_config()
        values = text.to_dict()

        def first(*names: str, default: Any = None) -> Any:
            found = (values.get(text.attribute_map.get(name, name)) for name in names)
            return next(
                (value for value in found if isinstance(value, int | float) and value), default
            )

        layers, hidden = first("num_hidden_layers"), first("hidden_size")
        vocabulary = first("vocab_size")
        if model_config.is_encoder_decoder or not (layers and hidden and vocabulary):
            raise InputError(
                f"target.model: a {model_config.model_type} model is not a decoder-only language "
                "model, and only those can have a drafter"
            )
        heads = first("num_attention_heads", default=max(1, hidden // 64))
        return cls(
            model_type=text.model_type,
            layers=layers,
            layer_types=tuple(values.get("layer_types") or ["full_attention"] * layers),
            hidden_size=hidden,
            vocab_size=vocabulary,
            heads=heads,
            kv_heads=first("num_key_value_heads", default=heads),
            head_dim=first("head_dim", default=hidden // heads),
            mlp_size=first("intermediate_size", default=3 * hidden),
            norm_eps=first("rms_norm_eps", default=1e-6),
            max_positions=first("max_position_embeddings", default=32768),
            rope=read_rope(values),
            logit_multiplier=first("logit_scale", "output_multiplier", default=1.0)
            / first("logits_scaling", default=1.0),
            logit_cap=first("final_logit_softcapping"),
            experts=first("num_experts", "num_local_experts", "n_routed_experts", default=0),
            quantised=getattr(model_config, "quantization_config", None) is not None,
        )

    @property
    def rope_follows_length(self) -> bool:
        """Whether the RoPE changes, as module state, with the longest position of a pass."""
        return self.rope["rope_type"] in ("dynamic", "longrope")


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


def read_rope(values: dict[str, Any]) -> dict[str, Any]:
    """RoPE settings from either of transformers' spellings."""
    rope = dict(values.get("rope_parameters") or values.get("rope_scaling") or {})
    rope = dict(rope.get("full_attention") or rope)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", values.get("rope_theta") or 10000.0)
    return rope
