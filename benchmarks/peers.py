"""The peers on a workload: SpecForge, and a plain compiled PyTorch step where it is absent.

Each is fed by a padded transformers forward, since SpecForge's own feed needs an SGLang server.
"""

import importlib
import sys
import types
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch.nn.utils.rnn import pad_sequence

from asyncdflash.data.batch import Batch
from asyncdflash.model.drafter.attention import GroupedAttention, Visibility
from asyncdflash.model.drafter.backbone import Blocks, Drafter
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.model.drafter.initial import initial_weights
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.sparse_attention import SparseAttention
from asyncdflash.model.drafter.spec import View
from benchmarks.clock import Clock
from benchmarks.workloads import Workload

SPECFORGE = Path(__file__).parents[1] / ".tools" / "specforge" / "specforge"

# Parameters, and (samples, tokens, loss mask, features) -> loss.
Peer = tuple[list[torch.Tensor], Callable[..., torch.Tensor]]


def specforge_family() -> Any:
    # Its packages' own __init__ files import servers, so empty packages stand in for them.
    for name in ("", "core", "modeling", "modeling/draft", "algorithms", "algorithms/common"):
        package = types.ModuleType(".".join(("specforge", *Path(name).parts)))
        package.__path__ = [str(SPECFORGE / name)]
        sys.modules[package.__name__] = package
    return importlib.import_module("specforge.algorithms.common.dflash_family_model")


def specforge(workload: Workload, target: Any, clock: Clock, **options: Any) -> Peer:
    family, plan, device = specforge_family(), workload.plan, workload.device
    backend = "flex_attention" if device.type == "cuda" else "sdpa"
    config = transformers.Qwen3Config.from_dict(to_json(plan.drafter), attn_implementation=backend)
    with device:
        drafter = family.DFlashDraftModel(config).to(plan.dtype)

    def time_layers(module: Any, inputs: Any, output: torch.Tensor) -> None:
        clock.switch("loss")
        output.register_hook(lambda _: clock.switch("layers") and None)

    if device.type == "cpu":  # on a GPU, the waits would slow the peer down
        drafter.register_forward_hook(time_layers)
    model = family.OnlineDFlashModel(
        drafter,
        target.get_output_embeddings(),
        target.get_input_embeddings(),
        mask_token_id=0,
        block_size=plan.drafter.block_size,
        attention_backend=backend,
        num_anchors=plan.config.train.anchors,
        loss_decay_gamma=plan.config.train.gamma,
        **options,
    )
    return list(drafter.parameters()), lambda _, ids, mask, features: model(ids, features, mask)[0]


def plain(workload: Workload, target: Any, clock: Clock) -> Peer:
    """Our layers compiled with static shapes, every slot kept, and autograd over full logits."""
    plan, device, spec = workload.plan, workload.device, workload.plan.drafter
    embedding, head = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    weights = {
        name: weight.to(device, plan.dtype).requires_grad_()
        for name, weight in initial_weights(spec, head, 0).items()
    }
    pieces = {name: piece for name, piece in vars(Kernels()).items() if piece}
    del pieces["by_slot"]  # It picks a kind's own function, and the paper's drafter has none.
    kernels = Kernels(**{name: torch.compile(one, dynamic=False) for name, one in pieces.items()})
    drafter = Drafter(spec, weights, embedding, kernels)
    decay = torch.exp(-(torch.arange(spec.block_size, device=device) - 1) / plan.config.train.gamma)

    @torch.compile(dynamic=False)
    def head_loss(hidden: Any, labels: Any, weight: Any) -> torch.Tensor:
        losses = F.cross_entropy(F.linear(hidden, head).float(), labels, reduction="none")
        return (losses * weight).sum() / weight.sum()

    def loss(samples: Any, ids: Any, mask: Any, features: Any) -> torch.Tensor:
        (sample,) = samples
        batch, length = Batch([sample], spec.block_size, int), ids.shape[1]
        positions = torch.from_numpy(batch.slot_positions).to(device)
        seen = Visibility(batch.first(None), batch.stop, spec.block_size, len(positions), length)
        if device.type == "cuda":
            attention: Any = SparseAttention(seen, device, kernels.flex)
        else:
            attention = GroupedAttention(seen, device)
        every = torch.arange(len(positions), device=device)
        anchors = ids[0, positions[:: spec.block_size]]
        blocks = Blocks(spec.block_size, anchors, positions, every, {View(): attention})
        hidden = drafter(features[0], torch.arange(length, device=device), blocks)
        slot = every % spec.block_size
        weight = decay[slot] * (slot > 0) * (positions < length)
        return head_loss(hidden, ids[0, positions.clamp(max=length - 1)], weight)

    return list(weights.values()), loss


def measure(workload: Workload, build: Callable[..., Peer]) -> dict[str, float]:
    """Seconds by part, over the measured steps."""
    device, clock = workload.device, Clock(workload.device)
    target = workload.load(device)
    parameters, loss = build(workload, target, clock)
    # In float32 a master is the parameter's own memory.
    masters = [parameter.detach().float() for parameter in parameters]
    optimiser = torch.optim.AdamW(masters, lr=workload.plan.config.train.lr, weight_decay=0.0)

    def padded(arrays: list[Any]) -> torch.Tensor:
        rows = [torch.from_numpy(array.astype(np.int64)) for array in arrays]
        return pad_sequence(rows, batch_first=True).to(device)

    for number in range(1, workload.measured.stop):
        if number == workload.measured.start:
            clock.seconds.clear()
        samples = workload.steps.samples(number)
        # Made-up conversations are long, so they go one at a time, as in the paper's recipe.
        for group in [samples] if workload.name == "cpu" else [[one] for one in samples]:
            with clock("target"), torch.no_grad():
                ids, mask = padded([s.tokens for s in group]), padded([s.supervised for s in group])
                states = target(ids, output_hidden_states=True, use_cache=False).hidden_states
                features = torch.cat(
                    [states[i + 1] for i in workload.plan.drafter.target_layers], -1
                )
                del states
            with clock("layers"):
                loss(group, ids, mask.float(), features).backward()
        with clock("optimiser"), torch.no_grad():
            for master, parameter in zip(masters, parameters, strict=True):
                master.grad, parameter.grad = parameter.grad.float(), None
            torch.nn.utils.clip_grad_norm_(masters, 1.0)
            optimiser.step()
            optimiser.zero_grad()
            for master, parameter in zip(masters, parameters, strict=True):
                parameter.copy_(master)
    return dict(clock.seconds)
