"""Configs with the sizes of real targets, for when their weights are not needed."""

from typing import Any

import transformers


def qwen3_8b() -> Any:
    return transformers.Qwen3Config(
        vocab_size=151936,
        hidden_size=4096,
        intermediate_size=12288,
        num_hidden_layers=36,
        num_attention_heads=32,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
    )


def hybrid_27b() -> Any:
    return transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=248320,
        hidden_size=5120,
        intermediate_size=17408,
        num_hidden_layers=64,
        num_attention_heads=24,
        num_key_value_heads=4,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=48,
    )


def qwen3_moe(layers: int, hidden: int, heads: int, expert: int, **others: Any) -> Any:
    return transformers.Qwen3MoeConfig(
        vocab_size=151936,
        hidden_size=hidden,
        intermediate_size=3 * hidden,
        moe_intermediate_size=expert,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=4,
        head_dim=128,
        num_experts=128,
        num_experts_per_tok=8,
        **others,
    )


FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
# Where no sizes are given, transformers' defaults are that model's.
LARGE = {
    "Qwen3.5-27B": hybrid_27b,
    "Qwen3-30B-A3B": lambda: qwen3_moe(48, 2048, 32, 768),
    "gpt-oss-120b": lambda: transformers.GptOssConfig(
        quantization_config={"quant_method": "mxfp4"}
    ),
    "Qwen3-235B-FP8": lambda: qwen3_moe(94, 4096, 64, 1536, **FP8),
    "DeepSeek-V3": lambda: transformers.DeepseekV3Config(**FP8),
    "Llama-70B": lambda: transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=8192,
        intermediate_size=28672,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=8192,
    ),
}
