"""vLLM's own checks of a `vllm serve` line, on a pretend card."""

import functools
import os
import sys
from unittest.mock import MagicMock, patch

from tests.servers.inside import Hollow, answer

CARD = {"name": "", "gb": 24, "sm": (8, 9)}
NEED_A_GPU = (
    "_C_stable_libtorch",
    "vllm_flash_attn._vllm_fa2_C",
    "vllm_flash_attn._vllm_fa3_C",
    "compilation.passes.pass_manager",
)


@functools.cache
def _command():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.model_executor.models import registry
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    # A new process to inspect each model's class would import all of vLLM again.
    registry._run_in_subprocess = lambda inspect: inspect()
    parser, command = FlexibleArgumentParser(), ServeSubcommand()
    command.subparser_init(parser.add_subparsers(dest="subparser"))
    return parser, command


def parsed(words):
    parser, command = _command()
    line = parser.parse_args(words)
    line.model = line.model_tag
    command.validate(line)
    return line


def prepare():
    """Have vLLM's platform for CUDA describe `CARD`, and load no kernels."""
    for name in NEED_A_GPU:
        sys.modules[f"vllm.{name}"] = MagicMock()
    import torch
    import vllm.platforms

    for question in "fp8", "block_fp8":
        setattr(torch.ops._C, f"cutlass_scaled_mm_supports_{question}", lambda _: False)

    vllm.platforms.resolve_current_platform_cls_qualname = lambda: f"{__name__}.Pretend"


def __getattr__(name):
    """vLLM asks for its platform while it is being imported, so the class is made only then."""
    if name != "Pretend":
        raise AttributeError(name)
    from vllm.platforms.cuda import NonNvmlCudaPlatform
    from vllm.platforms.interface import DeviceCapability

    class Pretend(NonNvmlCudaPlatform):
        import_kernels = classmethod(lambda _: None)
        device_count = classmethod(lambda _: 8)
        get_device_name = classmethod(lambda _, device_id=0: CARD["name"])
        get_device_total_memory = classmethod(lambda _, device_id=0: CARD["gb"] * 2**30)
        get_device_capability = classmethod(lambda _, device_id=0: DeviceCapability(*CARD["sm"]))

    return Pretend


def check(words, variables, card):
    """What vLLM makes of a line that it accepts."""
    from vllm import AsyncEngineArgs
    from vllm.usage.usage_lib import UsageContext

    CARD.update(card)
    with patch.dict(os.environ, variables):
        line = parsed(words)
        config = AsyncEngineArgs.from_cli_args(line).create_engine_config(
            UsageContext.OPENAI_API_SERVER
        )
    drafting = config.speculative_config
    return {
        "method": drafting and drafting.method,
        "tokens": drafting and drafting.num_speculative_tokens,
        "sampled": bool(drafting) and drafting.draft_sample_method == "probabilistic",
        "cards": config.parallel_config.tensor_parallel_size,
        "adapters": [one.path for one in line.lora_modules or () if config.lora_config],
    }


def check_options(options, card):
    """What vLLM makes of the arguments of its `LLM`."""
    from vllm import EngineArgs
    from vllm.usage.usage_lib import UsageContext

    CARD.update(card)
    _command()
    config = EngineArgs(**options).create_engine_config(UsageContext.LLM_CLASS)
    drafting, parallel = config.speculative_config, config.parallel_config
    return {
        "layers": drafting.draft_model_config.hf_config.eagle_aux_hidden_state_layer_ids,
        "cards": parallel.tensor_parallel_size,
        "cache": config.cache_config.cache_dtype,
    }


if __name__ == "__main__":
    Hollow("torchvision")
    prepare()
    answer(check, check_options)
