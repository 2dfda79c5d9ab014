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
    text = SIZES | FAMILIES[family] | changes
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
