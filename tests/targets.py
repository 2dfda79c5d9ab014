"""Tiny random targets, built from a config: no download."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

CHAT_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m['role'] }}\n{{ m['content'] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SPECIAL = ["<|pad|>", "<|start|>", "<|end|>", "<|spare|>"]
SIZES = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
LAYER_TYPES = ["sliding_attention", "full_attention"] * 2
HYBRID = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 50000.0,
        "partial_rotary_factor": 0.25,
        "mrope_section": [1, 1, 0],
    },
}
GEMMA = {"sliding_window": 8, "layer_types": LAYER_TYPES}
FAMILIES = {
    "llama": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "qwen3_5_text": HYBRID,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **GEMMA},
    "gemma3_text": GEMMA,
    "gemma4_text": {
        **GEMMA,
        "final_logit_softcapping": 5.0,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 264,
        "hidden_size_per_layer_input": 8,
    },
    "qwen3_5": HYBRID,  # a vision-language wrapper
}
NEWER = {
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
        "mamba_num_heads": 4,
        "mamba_head_dim": 16,
        "ssm_state_size": 8,
        "n_groups": 2,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
        "chunk_size": 16,
    },
    "llama4_text": {
        "num_local_experts": 4,
        "intermediate_size_mlp": 64,
        "no_rope_layers": [1, 0, 1, 0],
        "attention_chunk_size": 16,
        "floor_scale": 16,
    },
    "deepseek_v4": {
        "layer_types": ["heavily_compressed_attention", "compressed_sparse_attention"] * 2,
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "q_lora_rank": 16,
        "o_lora_rank": 8,
        "o_groups": 2,
        "num_key_value_heads": 1,
        "index_n_heads": 2,
        "index_head_dim": 16,
        "sliding_window": 8,
    },
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "gemma3n_text": {
        **GEMMA,
        "vocab_size_per_layer_input": 264,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "num_kv_shared_layers": 0,
        "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0],
    },
}


def tiny_tokenizer(chat_template=CHAT_TEMPLATE):
    """One token per byte, after the special ones."""
    symbols = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|end|>", pad_token="<|pad|>", chat_template=chat_template
    )


def tiny_config(family="llama", **changes):
    text = SIZES | (FAMILIES | NEWER)[family] | changes
    if family == "qwen3_5":
        vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        return transformers.AutoConfig.for_model(
            family, text_config=text, vision_config=vision | {"out_hidden_size": 32}
        )
    return transformers.AutoConfig.for_model(family, **text)


def save_letter_target(folder, stops=False):
    """Random weights write bytes that are not text, so this one keeps to letters."""
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_config(tiny_config())
    tokenizer = tiny_tokenizer()
    rows = tokenizer("abcdefghijklmnopqrstuvwxyz" + "<|end|>" * stops)["input_ids"]
    head = torch.zeros_like(target.lm_head.weight)
    head[rows] = torch.randn(len(rows), 32, generator=torch.Generator().manual_seed(0))
    if stops:
        head[rows[-1]] = head[tokenizer("y")["input_ids"][0]] * 1.01
    target.lm_head.weight = torch.nn.Parameter(head, requires_grad=False)
    target.config.tie_word_embeddings = False
    target.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_tiny_target(folder, family="llama", seed=0, **changes):
    auto = transformers.AutoModelForCausalLM
    if family == "qwen3_5":
        auto = transformers.AutoModelForImageTextToText
    torch.manual_seed(seed)
    auto.from_config(tiny_config(family, **changes)).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder


def save_tiny_adapter(folder, base, vocab_size=None, auto=None, **options):
    """A LoRA adapter with random weights and no tokenizer. Returns peft's own unmerged model."""
    import peft

    torch.manual_seed(1)
    model = (auto or transformers.AutoModelForCausalLM).from_pretrained(base)
    if vocab_size:
        model.resize_token_embeddings(vocab_size, mean_resizing=False)
    options = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]} | options
    adapted = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.05 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


# What makes any family's default config small, for the keys that it has.
SHRUNK = SIZES | {
    "hidden_size": 64,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "sliding_window": 8,
    "first_k_dense_replace": 1,
    "num_dense_layers": 1,
    "vocab_size_per_layer_input": 264,
    "mamba_n_heads": 8,
    "mamba_d_head": 16,
    "attn_layer_indices": [1],
    "initializer_range": 0.05,
}
SHRUNK |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), 4)
SHRUNK |= dict.fromkeys(("qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"), 16)
SHRUNK |= dict.fromkeys(("mamba_d_state", "mamba_chunk_size", "global_head_dim"), 16)
SHRUNK |= dict.fromkeys(("moe_intermediate_size", "shared_expert_intermediate_size"), 16)
SHRUNK |= dict.fromkeys(("kv_lora_rank", "q_lora_rank", "shared_intermediate_size"), 16)
SHRUNK |= dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "linear_head_dim"), 8)
SHRUNK |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"), 4)
MIXED = ["linear_attention", "full_attention"] * 2
ROPE = {"rope_type": "default", "rope_theta": 1e4}
ODDITIES = {
    "cohere_compass": {"rope_parameters": {"full_attention": ROPE | {"mrope_section": [4, 2, 2]}}},
    "glm5_next": {"qk_rope_head_dim": 0, "head_dim": 0, "index_n_heads": 2},
    "granitemoehybrid": {"layer_types": MIXED},
    "hunyuan_vl": {"rope_parameters": ROPE | {"mrope_section": [2, 2, 2, 2]}},
    "kimi_linear": {"layer_types": MIXED},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "qwen2_5_vl": {"rope_parameters": ROPE | {"mrope_section": [4, 2, 2]}},
    "qwen3_vl_moe": {"sliding_window": None},
    "qwen4_exp": {
        "indexer_n_heads": 2,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    },
    "zaya": {"num_experts_per_tok": 1},
}
WRAPPERS = {"inkling": "inkling_mm_model"}
TOWER = {"depth": 1, "num_hidden_layers": 1, "deepstack_visual_indexes": [0], "out_hidden_size": 64}
TOWERS = {"muse_spark_audio": {"out_hidden_size": 64, "hidden_sizes": [16] * 4}}


def save_shrunk_target(folder, family):
    """A tiny model of any family that transformers has, inside its wrapper if it needs one."""
    known = next((name for name in (f"{family}_text", family) if name in FAMILIES | NEWER), None)
    if known:
        return save_tiny_target(folder, known)
    default = transformers.AutoConfig.for_model(WRAPPERS.get(family, family))
    usual = default.get_text_config()
    fields = {*usual.to_dict(), *usual.attribute_map}
    text = {key: value for key, value in SHRUNK.items() if key in fields} | ODDITIES.get(family, {})
    config = type(usual)(**text)
    auto = transformers.AutoModelForCausalLM
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        towers = {
            name: TOWERS.get(tower.model_type)
            or {key: value for key, value in TOWER.items() if key in tower.to_dict()}
            for name in default.sub_configs
            if (tower := getattr(default, name)) is not None
        }
        config = type(default)(**towers | {"text_config": config})
        auto = transformers.AutoModelForImageTextToText
    with torch.device("meta"):
        size = auto.from_config(config).num_parameters()
    assert size < 3e8, f"{family} has not shrunk: {size:,} parameters"
    torch.manual_seed(0)
    auto.from_config(config).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return folder
