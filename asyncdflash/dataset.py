"""A run's data: answered by the target where needed, tokenised, and split."""

import logging
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.steps import Steps
from asyncdflash.data.store import TokenStore, open_data
from asyncdflash.data.template import ChatTemplate
from asyncdflash.decoding.batched import Capture
from asyncdflash.errors import InputError
from asyncdflash.generate import generate
from asyncdflash.runtime.cluster import Cluster
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

_USUAL_HOLDOUT = 16


@dataclass(frozen=True)
class Dataset:
    store: TokenStore
    steps: Steps
    trained: int  # how many of the store's sequences, from the first
    held_out: list[int]  # the first sequence of each conversation after those


def prepare_dataset(
    config: Config,
    tokenizer: Any,
    answers: Path,
    today: date,
    cluster: Cluster,
    capture: Capture | None = None,
) -> Dataset:
    """`answers` is where the target's answers go, if any are needed; the leader writes them."""
    data, folder = config.data, Cache(config.cache.folder).tokens
    if not data.paths and not data.invent:
        raise InputError(
            "no data: pass --data PATH, or have the target make up its own prompts with "
            "--set data.invent=1000"
        )
    template = ChatTemplate(tokenizer, data.thinking, today)
    with cluster.together():
        store = None if data.regenerate or data.invent else open_data(data, template, folder)
    if store is not None:
        cluster.agree({"data.paths: prompts with no answer": store.counts.prompts_only})
    if store is None or store.counts.prompts_only:
        with cluster.together():
            if cluster.leads:
                generate(config, answers, capture)
        cluster.share_file(answers)
        answered = DataConfig(
            paths=[str(answers)], max_length=data.max_length, thinking=data.thinking
        )
        store = open_data(answered, template, folder)
    with cluster.together():
        dataset = split(config, store)
    for line in store.counts.lines():
        log.info("%s", line)
    return dataset


def split(config: Config, store: TokenStore) -> Dataset:
    count, holdout, train = store.counts.conversations, config.data.holdout, config.train
    if not count:
        raise InputError(
            f"nothing to learn in {', '.join(config.data.paths) or 'the invented data'}: a "
            "conversation needs an answer of two tokens or more within data.max_length.\n"
            + "\n".join(store.counts.lines())
        )
    if holdout is None:
        holdout = min(_USUAL_HOLDOUT, count // 10)
    if holdout >= count:
        raise InputError(f"data.holdout = {holdout} leaves none of {count} conversations; lower it")
    assert train.step_tokens and train.anchors
    *held_out, _ = starts = store.conversation.searchsorted(
        range(count - holdout, count + 1)
    ).tolist()
    steps = Steps(
        store,
        starts[0],
        seed=config.seed,
        step_tokens=train.step_tokens,
        anchors=train.anchors,
        steps=train.steps,
        epochs=train.epochs,
    )
    return Dataset(store, steps, starts[0], held_out)
