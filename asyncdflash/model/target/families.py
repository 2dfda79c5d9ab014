"""This module knows which servers can run a DFlash drafter beside each family of target.

It comes from the sources of vLLM 0.36.0 (`SupportsEagle3`), SGLang 1.0.1
(`set_dflash_layers_to_capture`) and llama.cpp as in llama-cpp-python 0.3.38 (`t_layer_inp`), for
the families that transformers has. docs/targets.md shows the same table, and a test compares them.
"""

VLLM, SGLANG, LLAMA_CPP = "vLLM", "SGLang", "llama.cpp"

# By the `model_type` of the text model, with no `_text` at its end.
FAMILIES = {
    (VLLM, SGLANG, LLAMA_CPP): "gemma4 gemma4_unified gpt_oss llama mimo_v2_flash minimax_m3_vl "
    "mistral muse_glimmer nemotron_h qwen3 qwen3_5 qwen3_5_moe qwen3_moe qwen3_next qwen3_vl",
    (VLLM, SGLANG): "beam deepseek_v2 deepseek_v3 deepseek_v32 ergo glm5_next glm_moe_dsa laguna "
    "mellum ministral3 phi3 qwen3_vl_moe",
    (VLLM, LLAMA_CPP): "deepseek_v4 granite granite_swa granitemoe granitemoe_swa "
    "granitemoeshared hunyuan_v1_dense hunyuan_vl lfm3 minimax_m2",
    (SGLANG, LLAMA_CPP): "flint lfm2 lfm2_moe muse_spark",
    (VLLM,): "afmoe apertus arcee cohere2_moe cohere_compass cwm ernie4_5 flex_olmo gemma glm "
    "gpt_bigcode gpt_neox hunyuan_v1_moe jais2 kimi_linear llama4 minicpm3 olmo olmo2 olmo3 olmoe "
    "phi qwen2 qwen2_5_vl qwen2_moe sarvam_mla seed_oss smollm3 starcoder2 vaultgemma",
    (SGLANG,): "glm4_moe_lite inkling",
    (LLAMA_CPP,): "bamba granitemoehybrid mistral_large4 mixtral qwen4_exp zaya",
}


def servers_for(model_type: str) -> tuple[str, ...]:
    """Return the servers that hand this family's features to a drafter."""
    family = model_type.removesuffix("_text")
    return next((servers for servers, names in FAMILIES.items() if family in names.split()), ())
