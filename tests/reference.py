"""The plain trainer that every fast path must equal.

One thread, the authors' model, a dense mask, full logits, torch's own AdamW and no compile. It
shares with the real trainer only what is chosen at random: the steps and the first weights.
"""

import math
from datetime import date

import torch
import torch.nn.functional as F
import transformers
from dflash.model import DFlashDraftModel

from asyncdflash.dataset import prepare_dataset
from asyncdflash.model.drafter import feature_scale, initial_weights
from asyncdflash.model.folder import find_drafter, to_json
from asyncdflash.model.pretrained import load_model, load_tokenizer
from asyncdflash.plan import make_plan
from asyncdflash.runtime.cluster import Cluster


def authors_model(spec, weights):
    model = DFlashDraftModel(transformers.Qwen3Config.from_dict(to_json(spec)))
    model.load_state_dict(weights)
    return model


@torch.no_grad()
def features_of(target, tokens, layer_ids):
    states = target(torch.tensor(tokens)[None].long(), output_hidden_states=True).hidden_states
    return torch.cat([states[i + 1] for i in layer_ids], -1)[0]


def block_logits(model, target, features, tokens, anchors):
    """[anchors, B, V]"""
    size, length = model.block_size, len(features)
    anchors = torch.as_tensor(anchors.copy())
    ids = torch.full((len(anchors), size), model.mask_token_id)
    ids[:, 0] = torch.tensor(tokens)[anchors]
    slots = (anchors[:, None] + torch.arange(size)).flatten()
    positions = torch.cat((torch.arange(length), slots))
    block = torch.arange(len(slots)) // size
    mask = torch.cat((torch.arange(length) < anchors[block, None], block[:, None] == block), 1)
    hidden = F.embedding(ids.flatten(), target.get_input_embeddings().weight)[None]
    context = model.hidden_norm(model.fc(features[None]))
    angles = model.rotary_emb(hidden, positions[None])
    for layer in model.layers:
        near = (slots[:, None] - positions).abs() < (layer.self_attn.sliding_window or math.inf)
        hidden = layer(context, hidden, (mask & near)[None, None], position_embeddings=angles)
    logits = model.compute_logits(model.norm(hidden), target.get_output_embeddings())
    return logits.view(len(anchors), size, -1)


def weighted_loss(model, target, features, sample, gamma):
    """The summed loss of one conversation, and the sum of its weights."""
    logits = block_logits(model, target, features, sample.tokens, sample.anchors)
    slots = []
    for block, anchor in enumerate(sample.anchors):
        for k in range(1, model.block_size):
            if anchor + k >= len(sample.tokens) or not sample.supervised[anchor + k]:
                break
            slots.append((block, k, int(sample.tokens[anchor + k])))
    blocks, ks, labels = torch.tensor(slots).T
    weights = torch.exp(-(ks - 1) / gamma)
    losses = F.cross_entropy(logits[blocks, ks], labels, reduction="none")
    return (losses * weights).sum(), weights.sum()


def reference_losses(config, run):
    """The losses of the run in `run`, which tells only its drafter's shape and mask token."""
    config = make_plan(config).config
    train, spec = config.train, find_drafter(str(run))[1]
    steps = prepare_dataset(
        config, load_tokenizer(config.target), run / "answers.jsonl", date.today(), Cluster()
    ).steps
    target = load_model(config.target, torch.device("cpu"))
    first = [steps.sample(1, index).context for index in range(4)]
    scale = feature_scale([features_of(target, tokens, spec.target_layers) for tokens in first])
    head = target.get_output_embeddings().weight
    model = authors_model(spec, initial_weights(spec, head, config.seed))
    matrices = [p for p in model.parameters() if p.ndim > 1]
    norms = [p for p in model.parameters() if p.ndim == 1]
    groups = [{"params": matrices}, {"params": norms, "weight_decay": 0.0}]
    optimiser = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=train.weight_decay)

    losses, rising = [], math.ceil(steps.total * train.lr_warmup)
    for step in range(1, steps.total + 1):
        parts = []
        for sample in steps.samples(step):
            features = features_of(target, sample.tokens, spec.target_layers) * scale
            parts.append(weighted_loss(model, target, features, sample, train.gamma))
        loss = sum(part[0] for part in parts) / sum(part[1] for part in parts)
        optimiser.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        angle = math.pi * (step - rising) / (steps.total - rising + 1)
        for group in optimiser.param_groups:
            group["lr"] = train.lr * (
                step / rising if step <= rising else (1 + math.cos(angle)) / 2
            )
        optimiser.step()
        losses.append(loss.item())
    return losses
