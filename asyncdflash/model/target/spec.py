"""This module reads a target's sizes and constants from its transformers config."""

from dataclasses import dataclass
from typing import Any

from asyncdflash.errors import InputError
from asyncdflash.model.target.quantised import settings_of


@dataclass(frozen=True)
class TargetSpec:
    """A spec holds a target's sizes and constants, under the same names for every family."""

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
        """Read the spec from a config, and refuse a model that is not decoder-only."""
        text = model_config.get_text_config()
        values = text.to_dict()
        if "num_hidden_layers" not in values and (kinds := values.get("layers_block_type")):
            values |= {"num_hidden_layers": len(kinds), "layer_types": kinds}  # Nemotron-H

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
            quantised=bool(settings_of(model_config)),
        )

    def splits(self, most: int) -> list[int]:
        """List the numbers of GPUs, up to `most`, among which a server can divide the target.

        They are powers of two, so that they suit a drafter's heads and any MLP too.
        """
        sizes = (2**power for power in range(most.bit_length()))
        return [cards for cards in sizes if splits_evenly(self.heads, self.kv_heads, cards)]

    @property
    def rope_follows_length(self) -> bool:
        """Tell whether the RoPE changes, as module state, with the longest position of a pass."""
        return self.rope["rope_type"] in ("dynamic", "longrope")


def splits_evenly(heads: int, kv_heads: int, cards: int) -> bool:
    """Tell whether vLLM and SGLang can divide an attention of these heads among so many cards."""
    return not (heads % cards or max(cards, kv_heads) % min(cards, kv_heads))


def read_rope(values: dict[str, Any]) -> dict[str, Any]:
    """Read the RoPE settings, in either of transformers' spellings."""
    rope = dict(values.get("rope_parameters") or values.get("rope_scaling") or {})
    rope = dict(rope.get("full_attention") or rope.get("main") or rope)
    rope.setdefault("rope_type", rope.pop("type", "default"))
    rope.setdefault("rope_theta", values.get("rope_theta") or 10000.0)
    return rope
