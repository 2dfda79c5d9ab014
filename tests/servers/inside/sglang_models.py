"""SGLang's loader and model classes on the CPU, where its server refuses to run a drafter.

We stand in for its worker and its paged attention, and are given the target's features.
"""

import functools
import os
import pkgutil

import torch
import torch.nn.functional as F

from tests.servers.inside import Hollow, answer
from tests.servers.inside.sglang_line import check, resolved

MODELS = "dflash dspark lilicorr llama qwen3 qwen3_5 qwen3_5_text gemma4_causal gemma4_mm"


@functools.cache
def _start():
    import sglang.srt
    from sglang.srt.distributed import parallel_state

    # Its registry would otherwise import some hundreds of models.
    every = {one.name for one in pkgutil.iter_modules([f"{sglang.srt.__path__[0]}/models"])}
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(every - {*MODELS.split()})
    parallel_state.init_distributed_environment(1, 0, f"file://{os.getcwd()}/group", 0, "gloo")
    parallel_state.initialize_model_parallel("gloo")


def _load(words):
    """The resolved line, its target and its drafter."""
    from sglang.srt.arg_groups.model_override_base import resolving_view
    from sglang.srt.configs.device_config import DeviceConfig
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.configs.model_config import ModelConfig
    from sglang.srt.runtime_context import SpawnRanks, get_device, publish

    given = resolved([*words, "--dtype", "float32"], {"gb": 24, "sm": (8, 9)})
    publish(given, role="scheduler", ranks=SpawnRanks(world_rank=0))
    line = resolving_view(given)
    with get_device().override(device="cpu"):
        _start()
        from sglang.srt.model_loader import get_model

        configs = [
            ModelConfig.from_server_args(given),
            ModelConfig.from_server_args(
                given, line.speculative_draft_model_path, is_draft_model=True
            ),
        ]
        how = {"load_config": LoadConfig(), "device_config": DeviceConfig("cpu")}
        return line, *(get_model(model_config=config, **how) for config in configs)


def _attend(layer, context_keys, context_values, q, k, v, forward_batch):
    """A block attends to its context and to itself, as far as the layer's settings let it."""
    queries, keys, values = (
        one.unflatten(1, (-1, layer.head_dim)).transpose(0, 1)
        for one in (q, torch.cat((context_keys, k)), torch.cat((context_values, v)))
    )
    places = torch.arange(keys.shape[1])
    back = places[-len(q) :, None] - places
    seen = (back >= 0) | (layer.attn_type.name != "DECODER")
    if layer.sliding_window_size > -1:
        seen &= back <= layer.sliding_window_size
    mixed = F.scaled_dot_product_attention(
        queries, keys, values, seen, scale=layer.scaling, enable_gqa=True
    )
    return mixed.transpose(0, 1).flatten(1)


def _block(line, target, drafter, features, token):
    from sglang.srt.speculative.dflash_worker_v2 import _selector_lattice
    from sglang.srt.speculative.lilicorr_utils import LiLiCorrDraftSampler

    context, anchor = drafter.project_target_hidden(features), torch.tensor([token])
    for attention in (layer.self_attn for layer in drafter.layers):
        keys, values = attention.kv_proj_only(context)
        keys = attention.apply_k_rope(torch.arange(len(keys)), attention.apply_k_norm(keys))
        attention.attn.forward = functools.partial(_attend, attention.attn, keys, values)

    embedding, head = target.get_input_embeddings(), target.lm_head
    count, is_dspark = line.speculative_num_draft_tokens - 1, line.speculative_algorithm == "DSPARK"
    masks = count - (is_dspark and drafter.sample_from_anchor)
    tokens, embedded = torch.tensor([token, *[drafter.draft_config.mask_token_id] * masks]), None
    if is_dspark:
        drafter.attach_shared_modules(embed_tokens=embedding, lm_head=head)
    else:
        drafter.set_block_size(count + 1)
        scale = getattr(target, "get_dflash_noise_embedding_scale", lambda: 1)()
        embedded = embedding(tokens) * scale
    positions = len(context) + torch.arange(len(tokens))
    hidden = drafter(tokens, positions, None, embedded).hidden_states

    if is_dspark:
        path = [anchor]
        for logits in drafter.compute_base_logits(hidden[-count:])[0]:
            bias, _ = drafter.markov_head.step_bias(path[-1], hidden_states=None, state=None)
            path.append((logits + bias).argmax(1))
        return torch.cat(path[1:])
    if drafter.lilicorr:
        sampler = LiLiCorrDraftSampler(
            head=drafter.lilicorr,
            embed_tokens=embedding,
            lm_head=head,
            block_size=count + 1,
            max_bs=1,
            anchor_features=context.shape[1],
            sampling_enabled=False,
            sampling_params_table=None,
        )
        sampler.set_anchor(context[-1:], 1)
        sampler(hidden, None, None)
        return sampler.out
    if drafter.candidate_selector:
        drafter.lm_head = head
        candidates, scores = _selector_lattice(drafter, hidden[None], anchor)
        return drafter.candidate_selector.sample_path(
            candidate_ids=candidates,
            scores=scores,
            uniforms=torch.zeros(1, count),
            temperatures=torch.ones(1),
            greedy_mask=torch.tensor([True]),
        )[0][0]
    return F.linear(hidden[1:], head.weight[: drafter.config.vocab_size]).argmax(1)


@torch.no_grad()
def draft(words, tokens, features, anchors):
    """The greedy block at each anchor."""
    loaded, features = _load(words), torch.tensor(features)
    return [_block(*loaded, features[:anchor], tokens[anchor]).tolist() for anchor in anchors]


if __name__ == "__main__":
    Hollow("torchvision")
    answer(check, draft)
