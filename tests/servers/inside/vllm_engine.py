"""vLLM's engine and V2 runner on the CPU, with Triton's interpreter running their kernels."""

import contextlib
import os
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F

from tests.servers.inside import Hollow, answer
from tests.servers.inside.vllm_line import parsed

os.environ |= {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
}
SMALL = (
    "--enforce-eager --max-model-len 256 --max-num-batched-tokens 256 --max-num-seqs 4 "
    "--kv-cache-memory-bytes 32M --gpu-memory-utilization 0.05 --no-enable-prefix-caching"
)
SEEING = ["--limit-mm-per-prompt", '{"image": 2, "video": 0}', "--skip-mm-profiling"]


def prepare():
    import triton.backends

    triton.backends.backends["cpu"] = SimpleNamespace(driver=None)
    # Only the AVX2 kernels are installed, so that every machine runs the same ones.
    for feature in "avx512", "avx512_bf16", "amx_tile":
        setattr(torch.cpu, f"_is_{feature}_supported", lambda: False)

    # A processor's part for video needs torchvision, which does not load beside this torch.
    from transformers import ProcessorMixin
    from transformers.models.auto.video_processing_auto import AutoVideoProcessor
    from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor

    AutoVideoProcessor.from_pretrained = lambda *_, **__: Qwen3VLVideoProcessor()
    ProcessorMixin.check_argument_for_proper_class = lambda *_: None

    from vllm import _custom_ops as ops

    def rms_norm(out, x, weight, eps, kernel=ops.rms_norm):
        """The CPU's kernel reads only the first row of stacked weights, unlike the GPU's."""
        for parts in zip(out, x, weight, strict=True) if weight.ndim == 2 else [(out, x, weight)]:
            kernel(*parts, eps)

    ops.rms_norm = rms_norm


class DeltaRule:
    """A hybrid's linear attention, from all of a request's inputs. The CPU's kernel is for bf16."""

    def __init__(self):
        self.batch, self.inputs = None, {}

    def __call__(self, mixed, b, a, out, name):
        from vllm.forward_context import get_forward_context

        name = getattr(name, "value", name)
        layer, bounds = get_forward_context().no_compile_layers[name], self.batch.query_start_loc
        for request, start, end in zip(self.batch.req_ids, bounds, bounds[1:], strict=False):
            rows = self.inputs.setdefault((name, request), [])
            rows[self.batch.positions[start] :] = torch.cat((mixed, b, a), 1)[start:end]
            out[start:end] = self._attend(layer, torch.stack(rows))[start - end :]

    def _attend(self, layer, rows):
        heads, weight = layer.num_v_heads, layer.conv1d.weight
        mixed, b, a = rows.split([len(weight), heads, heads], 1)
        mixed = F.conv1d(F.pad(mixed.T, (weight.shape[2] - 1, 0)), weight, groups=len(weight))
        q, k, v = F.silu(mixed.T).split([layer.key_dim, layer.key_dim, layer.value_dim], 1)
        q, k, v = (one.unflatten(1, (-1, layer.head_k_dim)) for one in (q, k, v))
        q, k = (one * (one.square().sum(2, keepdim=True) + 1e-6).rsqrt() for one in (q, k))
        q, k = (one.repeat_interleave(heads // layer.num_k_heads, 1) for one in (q, k))
        kept = (-layer.A_log.exp() * F.softplus(a + layer.dt_bias)).exp()
        state, outputs = torch.zeros(heads, k.shape[2], v.shape[2]), []
        for at in range(len(rows)):
            state = state * kept[at, :, None, None]
            change = (v[at, :, None] - k[at, :, None] @ state) * b[at, :, None, None].sigmoid()
            state = state + k[at, :, :, None] * change
            outputs.append((q[at, :, None] @ state)[:, 0] * k.shape[2] ** -0.5)
        return torch.stack(outputs)


def decode(words, prompts, new_tokens, images=None):
    """For each prompt: its tokens with the answer's, and the block drafted at each anchor.

    `images` has a list of data URLs for each prompt.
    """
    from vllm import EngineArgs, LLMEngine, SamplingParams
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.lora.request import LoRARequest
    from vllm.multimodal.utils import fetch_image
    from vllm.v1.worker.cpu.model_runner import CPUModelRunner
    from vllm.v1.worker.gpu.spec_decode.dflash.speculator import DFlashSpeculator

    blocks, rule = [[] for _ in prompts], DeltaRule()

    def prepare_inputs(*given, real=CPUModelRunner.prepare_inputs, **named):
        rule.batch = real(*given, **named)
        return rule.batch

    def propose(self, input_batch, *others, real=DFlashSpeculator.propose, **named):
        drafts = real(self, input_batch, *others, **named)
        anchors = self.input_buffers.positions[:: self.num_query_per_req]
        for request, anchor, block in zip(input_batch.req_ids, anchors, drafts, strict=False):
            blocks[int(request.partition("-")[0])].append((int(anchor), block.tolist()))
        return drafts

    line = parsed([*words, *SMALL.split(), *(SEEING if images else ["--language-model-only"])])
    adapter = next((LoRARequest(one.name, 1, one.path) for one in line.lora_modules or ()), None)
    greedy = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    tokens = {}
    with contextlib.ExitStack() as stack:
        stack.callback(cleanup_dist_env_and_memory)
        engine = LLMEngine.from_engine_args(EngineArgs.from_cli_args(line))
        stack.callback(engine.engine_core.shutdown)
        stack.enter_context(patch.object(DFlashSpeculator, "propose", propose))
        stack.enter_context(patch.object(CPUModelRunner, "prepare_inputs", prepare_inputs))
        stack.enter_context(
            patch.object(torch.ops.vllm, "cpu_gdn_attention_core", rule, create=True)
        )
        for index, prompt in enumerate(prompts):
            prompt = {"prompt_token_ids": prompt}
            if images and images[index]:
                prompt["multi_modal_data"] = {"image": [*map(fetch_image, images[index])]}
            engine.add_request(str(index), prompt, greedy, lora_request=adapter)
        while engine.has_unfinished_requests():
            for reply in engine.step():
                tokens[int(reply.request_id)] = [
                    *reply.prompt_token_ids,
                    *reply.outputs[0].token_ids,
                ]
    return [(tokens[index], drafted) for index, drafted in enumerate(blocks)]


if __name__ == "__main__":
    Hollow("torchvision")
    prepare()
    answer(decode)
