"""Loading a run's target, and giving its drafter the weights that the next step starts from."""

import dataclasses
from functools import partial
from typing import Any

import anyio
import numpy as np
import torch
from torch import Tensor

from asyncdflash.data.read.images import are_images, images_end
from asyncdflash.data.steps import seen_tokens
from asyncdflash.generate.recorded import Author, Loaded
from asyncdflash.model.drafter import initial
from asyncdflash.model.drafter.config_file import from_json
from asyncdflash.model.drafter.initial import (
    feature_scale,
    first_usable_row,
    initial_weights,
    look_nearby,
)
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.outputs.checkpoint import FEATURE_SCALE
from asyncdflash.plan.recipe import mask_token_candidates
from asyncdflash.progress import phase
from asyncdflash.runtime.devices import limit_threads
from asyncdflash.runtime.orchestrator import Orchestrator
from asyncdflash.training import holdout
from asyncdflash.training.assembly import Assembly
from asyncdflash.training.measure import doubts
from asyncdflash.training.start import Start

_SCALE_CONVERSATIONS, _SCALE_TOKENS = 4, 4096


async def load_targets(assembly: Assembly, start: Start) -> holdout.HeldOut:
    """Put the target on its workers. In the leader, it also answers the held-out prompts."""
    config, held_out = start.plan.config, holdout.HeldOut()

    def answer(author: Author) -> None:
        nonlocal held_out
        if assembly.cluster.leads:
            limit_threads(start.plan.cores)  # No other worker is running.
            held_out = holdout.answered(start, author)
            limit_threads(start.plan.threads)

    def load(place: str) -> Any:
        # A run that has begun on these weights goes on, even if some of their tensors are unread.
        model = load_model(config.target, place, config.depth, extras=bool(start.record))
        answer(Loaded(model))  # now, while it still has all its layers
        return model

    images = bool(start.dataset.store.counts.images)
    if config.by_vllm:
        job = partial(answer, await assembly.add_vllm(images))
        await assembly.crew.alone(assembly.crew.targets[0], "answering", job)
    else:
        await assembly.add_targets(load, images)
    crew, find = assembly.crew, partial(doubts, start, held_out)
    found = await crew.call(crew.reader, "reading", find, slow=True)
    return dataclasses.replace(held_out, doubts=found)


async def drafter_spec(assembly: Assembly, start: Start) -> DrafterSpec:
    """The checkpoint's drafter, or else the recipe's with a mask token that suits the target."""
    spec, crew = start.plan.drafter, assembly.crew
    if start.record:
        return from_json(start.record.drafter)
    if start.plan.config.drafter.mask_token_id is not None:
        return spec

    def choose() -> int:
        candidates = mask_token_candidates(start.tokenizer, spec.vocab_size)
        return first_usable_row(assembly.target.embedding, candidates)

    token = await crew.alone(crew.targets[0], "loading", choose)
    return dataclasses.replace(spec, mask_token_id=token)


async def load_weights(
    assembly: Assembly, orchestrator: Orchestrator, start: Start, fresh: bool = False
) -> Tensor:
    """Give every drafter the checkpoint's state or a new run's. Returns the features' scale.

    `fresh` weights are those of a run that has no drafter to start from.
    """
    crew, dataset, state = assembly.crew, start.dataset, {}
    if assembly.cluster.leads and start.record:
        read = partial(start.run.checkpoints.tensors, start.record.step)
        state = await crew.call(crew.reader, "reading", read, slow=True)
    elif assembly.cluster.leads:
        state = await _first_state(assembly, orchestrator, start, fresh)
    share = partial(assembly.cluster.share_tensors, state)
    state = await crew.call(crew.network, "sharing the weights", share, slow=True)
    await orchestrator.on_drafters("loading", lambda shard: shard.restore(state), None)
    if start.plan.config.train.vocabulary == "seen":
        find = partial(seen_tokens, dataset.store, dataset.trained, start.plan.drafter.vocab_size)
        seen = await crew.call(crew.reader, "reading", find, slow=True)
        await orchestrator.on_drafters("loading", lambda shard: shard.replica.restrict(seen), None)
    return state[FEATURE_SCALE].clone()


async def _first_state(
    assembly: Assembly, orchestrator: Orchestrator, start: Start, fresh: bool
) -> dict[str, Tensor]:
    crew, dataset, spec = assembly.crew, start.dataset, assembly.shards[0].replica.spec
    origin = None if fresh else start.plan.config.origin
    copies = not origin and initial.can_copy(spec)
    count = min(initial.CONVERSATIONS if copies else _SCALE_CONVERSATIONS, dataset.trained)
    tokens, features = [torch.empty(0)] * count, [torch.empty(0)] * count

    async def read(first: int) -> None:
        for index in range(first, count, len(crew.drafters)):
            draw = partial(dataset.steps.sample, 1, index)
            sample = await crew.call(crew.reader, "reading", draw)
            most = _SCALE_TOKENS if index < _SCALE_CONVERSATIONS else initial.TOKENS
            most = max(most, images_end(sample.context))  # No image is read in part.
            # With an anchor everywhere, even a drafter that slides is given all the features.
            sample = dataclasses.replace(sample, anchors=np.arange(len(sample.context[:most])) + 1)
            (output,) = await orchestrator.features([sample], crew.drafters[first], None)
            own = await crew.call(crew.drafters[first], "loading", output.features.cpu)
            text = torch.from_numpy(~are_images(sample.context))
            tokens[index], features[index] = torch.from_numpy(sample.context)[text], own[text]
            progress.advance()

    with phase("fitting the first weights", count, "conversations") as progress:
        async with anyio.create_task_group() as tasks:
            for first in range(len(crew.drafters)):
                tasks.start_soon(read, first)

    def make() -> dict[str, Tensor]:
        limit_threads(start.plan.cores)  # No other worker is running.
        scale, target = feature_scale(features[:_SCALE_CONVERSATIONS]), assembly.target
        weights = initial_weights(spec, target.head, start.plan.config.seed)
        if origin:
            saved = start.init or origin.load()  # as when all of a run's checkpoints are damaged
            weights |= {name: weight.float() for name, weight in saved.weights.items()}
            weights["fc.weight"] = weights["fc.weight"] / scale
        else:
            scaled = [one * scale for one in features]
            look_nearby(weights, spec, target.embedding, scaled[:_SCALE_CONVERSATIONS])
            if copies:
                initial.copy_earlier(weights, spec, target.embedding, tokens, scaled)
        limit_threads(start.plan.threads)
        return {FEATURE_SCALE: scale} | {f"weights/{name}": w for name, w in weights.items()}

    return await crew.alone(crew.targets[0], "loading", make)
