"""The plain trainer that every fast path must equal.

One thread, the authors' model, a dense mask, full logits, torch's own optimisers and no compile.
It shares with the real trainer only what is chosen at random: the steps and the first weights.
"""

import math
import re
from functools import partial

import torch
import torch.nn.functional as F
import transformers
from dflash.model import DFlash2DraftModel, DFlashDraftModel

from asyncdflash.model.drafter import initial
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.drafter.initial import feature_scale, initial_weights, look_nearby
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.plan.planner import make_plan
from asyncdflash.training.dataset import prepare_dataset


def authors_model(spec, weights):
    model = authors_class(spec)(transformers.Qwen3Config.from_dict(to_json(spec)))
    model.load_state_dict(
        {re.sub("codebook$", "codebook.weight", n): w for n, w in weights.items()}
    )
    return model


def authors_class(spec):
    return DFlash2DraftModel if spec.kind.name == "dflash2" else DFlashDraftModel


@torch.no_grad()
def features_of(target, tokens, layer_ids):
    states = target(torch.tensor(tokens)[None].long(), output_hidden_states=True).hidden_states
    return torch.cat([states[i + 1] for i in layer_ids], -1)[0]


def block_hidden(model, target, features, tokens, anchors):
    """[anchors, B, H]. Each block is a row of the batch, so a convolution stays within it."""
    size, length = model.block_size, len(features)
    anchors = torch.as_tensor(anchors.copy())
    ids = torch.full((len(anchors), size), model.mask_token_id)
    ids[:, 0] = torch.tensor(tokens)[anchors]
    slots = anchors[:, None] + torch.arange(size)
    positions = torch.cat((torch.arange(length).expand(len(anchors), -1), slots), 1)
    visible = (positions < anchors[:, None]) | (torch.arange(length + size) >= length)
    hidden = F.embedding(ids, target.get_input_embeddings().weight)
    context = model.hidden_norm(model.fc(features[None])).expand(len(anchors), -1, -1)
    angles = model.rotary_emb(hidden, positions)
    for layer in model.layers:
        distance = slots[:, :, None] - positions[:, None]
        mask = visible[:, None] & (distance.abs() < (layer.self_attn.sliding_window or math.inf))
        mask &= (distance >= 0) | (not layer.self_attn.is_causal)
        hidden = layer(context, hidden, mask[:, None], position_embeddings=angles)
    return model.norm(hidden)


def slot_weights(losses, loss, gamma):
    """For one block's trained slots."""
    if loss == "decay":
        return torch.exp(-torch.arange(len(losses)) / gamma)
    survival = (0.5 * torch.exp(-losses.detach()) + 0.5).cumprod(0)
    return torch.stack([survival[k:].sum() for k in range(len(losses))])


def selector_losses(selector, hidden, logits, previous, labels):
    """A cross-entropy over the top candidates, the last of which gives way to a missing label."""
    candidates = logits.topk(selector.top_k).indices.clone()
    missing = (candidates != labels[:, None]).all(1)
    candidates[missing, -1] = labels[missing]
    query = selector.predecessor_codebook(previous) * selector.hidden_projection(hidden)
    bonus = torch.einsum("sr,skr->sk", query, selector.successor_codebook(candidates))
    places = (candidates == labels[:, None]).int().argmax(1)
    return F.cross_entropy(logits.gather(1, candidates) + bonus, places, reduction="none")


def weighted_loss(model, target, features, sample, gamma, loss="decay", vocabulary=None):
    """The summed loss of one conversation, and its part of the divisor."""
    hidden = block_hidden(model, target, features, sample.tokens, sample.anchors)
    every_logit = model.compute_logits(hidden, target.get_output_embeddings())
    if vocabulary is not None:
        unseen = ~torch.isin(torch.arange(every_logit.shape[2]), torch.tensor(vocabulary))
        every_logit = every_logit.masked_fill(unseen, -math.inf)
    tokens, total, divisor = torch.tensor(sample.tokens).long(), 0, 0
    for own, logits, anchor in zip(hidden, every_logit.unbind(), sample.anchors, strict=True):
        ahead = [*sample.supervised[anchor + 1 : anchor + model.block_size], False]
        count = ahead.index(False)
        own, logits = own[1 : count + 1], logits[1 : count + 1]
        previous, labels = tokens[anchor : anchor + count], tokens[anchor + 1 : anchor + count + 1]
        parts = [F.cross_entropy(logits, labels, reduction="none")]
        if isinstance(model, DFlash2DraftModel):
            parts.append(selector_losses(model.candidate_selector, own, logits, previous, labels))
        total += sum(losses @ slot_weights(losses, loss, gamma) for losses in parts)
        divisor += count if loss == "dpace" else slot_weights(labels, loss, gamma).sum()
    return total, divisor


def reference_losses(config, run):
    """The losses of the run in `run`, which tells only its drafter's shape and mask token."""
    plan = make_plan(config)
    config = plan.config
    train, spec = config.train, find_drafter(str(run))[1]
    dataset = prepare_dataset(plan)
    steps, vocabulary = dataset.steps, None
    if train.vocabulary == "seen":
        sequences = (dataset.store[index] for index in range(dataset.trained))
        vocabulary = sorted({*range(64), *(int(t) for ids, mask in sequences for t in ids[mask])})
    target = load_model(config.target, torch.device("cpu"))
    count = min(initial.CONVERSATIONS, dataset.trained) if initial.can_copy(spec) else 4
    contexts = [steps.sample(1, index).context for index in range(count)]
    first = [features_of(target, tokens, spec.target_layers) for tokens in contexts]
    scale = feature_scale(first[:4])
    head = target.get_output_embeddings().weight
    weights = initial_weights(spec, head, config.seed)
    embedding, first = target.get_input_embeddings().weight.detach(), [f * scale for f in first]
    look_nearby(weights, spec, embedding, first[:4])
    if initial.can_copy(spec):
        initial.copy_earlier(weights, spec, embedding, [*map(torch.from_numpy, contexts)], first)
    model = authors_model(spec, weights)
    matrices = [m.weight for m in model.modules() if isinstance(m, torch.nn.Linear)]
    rest = [p for p in model.parameters() if not any(p is matrix for matrix in matrices)]
    adamw = partial(torch.optim.AdamW, betas=(0.9, 0.95))
    muon = partial(torch.optim.Muon, momentum=0.85, adjust_lr_fn="match_rms_adamw")
    optimisers = [
        (muon if train.optimizer == "muon" else adamw)(matrices, weight_decay=train.weight_decay),
        adamw(rest, weight_decay=0.0),
    ]

    losses, rising = [], math.ceil(steps.total * train.lr_warmup)
    lacking = spec.block_size - dataset.recipe.train.first_block_size
    for step in range(1, steps.total + 1):
        growing = max(0, 1 - (step - 1) / (0.8 * steps.total)) * (step < steps.total)
        model.block_size, parts = spec.block_size - round(lacking * growing), []
        for sample in steps.samples(step):
            features = features_of(target, sample.tokens, spec.target_layers) * scale
            parts.append(
                weighted_loss(model, target, features, sample, train.gamma, train.loss, vocabulary)
            )
        loss = sum(part[0] for part in parts) / sum(part[1] for part in parts)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip)
        held = rising + int((steps.total - rising) * train.lr_hold)
        angle = math.pi * max(0, step - held) / (steps.total - held + 1)
        for group in (group for one in optimisers for group in one.param_groups):
            group["lr"] = train.lr * (
                step / rising if step <= rising else (1 + math.cos(angle)) / 2
            )
        for optimiser in optimisers:
            optimiser.step()
        losses.append(loss.item())
    return losses
