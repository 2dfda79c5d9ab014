"""SGLang's own checks of a `sglang serve` line, on a pretend card."""

import os
from unittest.mock import patch


def resolved(words, card):
    from sglang.srt.runtime_context import override_platform
    from sglang.srt.server_args import prepare_server_args

    assert words[0] == "serve"
    line = prepare_server_args([*words[1:], "--device", "cuda"])
    major, minor = card["sm"]
    facts = {"device_sm": 10 * major + minor, "device_capability": (major, minor)}
    facts |= dict.fromkeys(("is_sm90", "is_hopper_with_cuda_12_3"), major == 9)
    memory = "sglang.srt.arg_groups.memory_hook.get_device_memory_capacity"
    with (
        override_platform(is_cuda=True, has_flashinfer=True, has_amx=False, **facts),
        patch(memory, lambda _: card["gb"] * 1024),
    ):
        line.resolve_once()
        line.check_server_args()
    return line


def check(words, variables, card):
    """What SGLang makes of a line that it accepts."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.environ import envs

    with patch.dict(os.environ, variables):
        line = resolving_view(resolved(words, card))
        sampled = envs.SGLANG_ENABLE_LILICORR_SAMPLING.get()
    return {
        "method": line.speculative_algorithm and line.speculative_algorithm.lower(),
        "tokens": line.speculative_algorithm and line.speculative_num_draft_tokens - 1,
        "sampled": sampled,
        "cards": line.tp_size,
        "adapters": [one.lora_path for one in line.lora_paths or () if line.enable_lora],
    }
