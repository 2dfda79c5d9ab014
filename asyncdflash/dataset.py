"""A run's data: answered by the target where needed, tokenised, and split."""

import logging
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.prompts import Keys, choose_held_out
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
_MANY_DUPLICATES = 0.2


@dataclass(frozen=True)
class Dataset:
    """A run's tokens, with those that it trains on first and those that it holds out last."""

    store: TokenStore
    steps: Steps
    trained: int  # how many of the store's sequences, from the first
    held_out: list[int]  # among the rest, the first sequence of each conversation that is measured

    @property
    def trained_prompts(self) -> Keys:
        """The key of each trained sequence's prompt."""
        return self.store.prompts[: self.trained]


def prepare_dataset(
    config: Config,
    tokenizer: Any,
    answers: Path,
    today: date,
    cluster: Cluster,
    capture: Capture | None = None,
    by_prompt: bool = True,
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
        dataset = split(config, store, by_prompt)
    for line in store.counts.lines():
        log.info("%s", line)
    if (duplicates := store.duplicates) >= _MANY_DUPLICATES * store.rows:
        log.warning(
            "%s of %s conversations repeat an earlier prompt, and teach less than new ones would; "
            "only %s prompts are distinct",
            *(f"{count:,}" for count in (duplicates, store.rows, store.rows - duplicates)),
        )
    return dataset


def split(config: Config, store: TokenStore, by_prompt: bool = True) -> Dataset:
    """Hold some prompts out with all their copies. A run of format 1 holds out its last rows."""
    count, holdout, train = store.counts.conversations, config.data.holdout, config.train
    if not count:
        raise InputError(
            f"nothing to learn in {', '.join(config.data.paths) or 'the invented data'}: a "
            "conversation needs an answer of two tokens or more within data.max_length.\n"
            + "\n".join(store.counts.lines())
        )
    if (holdout or 0) >= count:
        raise InputError(f"data.holdout = {holdout} leaves none of {count} conversations; lower it")
    store, trained, held_out = (_by_prompt if by_prompt else _last_rows)(store, holdout)
    assert train.step_tokens and train.anchors
    steps = Steps(
        store,
        trained,
        seed=config.seed,
        step_tokens=train.step_tokens,
        anchors=train.anchors,
        steps=train.steps,
        epochs=train.epochs,
        count_all=not by_prompt,
    )
    return Dataset(store, steps, trained, held_out)


def _by_prompt(store: TokenStore, holdout: int | None) -> tuple[TokenStore, int, list[int]]:
    distinct = len(np.unique(store.prompts))
    if holdout is None:
        holdout = min(_USUAL_HOLDOUT, distinct // 10)
    elif holdout >= distinct:
        log.warning(
            "data.holdout = %d, but only %d prompts are distinct; holding out %d",
            *(holdout, distinct, distinct // 2),
        )
        holdout = distinct // 2
    chosen = choose_held_out(store.keys[: store.counts.conversations], holdout)
    held = np.isin(store.prompts, chosen)
    store, trained = store.reordered(np.argsort(held, kind="stable")), int((~held).sum())
    # One conversation stands for each prompt: the same one in any order of the rows.
    measured: dict[int, tuple[int, bytes, int]] = {}
    firsts = trained + np.flatnonzero(np.diff(store.conversation[trained:], prepend=-1))
    for index in firsts.tolist():
        key, (tokens, _) = int(store.keys[store.conversation[index]]), store[index]
        one = len(tokens), tokens.tobytes(), index
        measured[key] = min(measured.get(key, one), one)
    return store, trained, [measured[int(key)][2] for key in chosen]


def _last_rows(store: TokenStore, holdout: int | None) -> tuple[TokenStore, int, list[int]]:
    count = store.counts.conversations
    if holdout is None:
        holdout = min(_USUAL_HOLDOUT, count // 10)
    starts = store.conversation.searchsorted(range(count - holdout, count + 1)).tolist()
    return store, starts[0], starts[:-1]
