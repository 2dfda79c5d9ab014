"""A run's data: answered by the target where needed, tokenised, and split."""

import logging
from dataclasses import dataclass, field, replace
from datetime import date
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.mix import Mix
from asyncdflash.data.read.conversation import ENTRY
from asyncdflash.data.read.first_release import with_first_defaults
from asyncdflash.data.steps import Steps
from asyncdflash.data.store.prompts import Keys, choose_from_each, choose_held_out
from asyncdflash.data.store.resume import as_it_began
from asyncdflash.data.store.shares import by_source, source_lines
from asyncdflash.data.store.tokenise import TokenStore, open_data
from asyncdflash.decoding.batched import Capture
from asyncdflash.generate.job import generate_together
from asyncdflash.plan.planner import Plan
from asyncdflash.plan.recipe import Recipe
from asyncdflash.runtime.cluster import Cluster
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

_USUAL_HOLDOUT = 16
_MOST_SOURCES = 4  # a mix holds out the usual number for each source, up to this many
_MANY_DUPLICATES = 0.2


@dataclass(frozen=True)
class Dataset:
    """A run's tokens, with those that it trains on first and those that it holds out last."""

    store: TokenStore
    steps: Steps
    trained: int  # how many of the store's sequences, from the first
    held_out: list[int]  # among the rest, the first sequence of each conversation that is measured
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # if there are several

    @property
    def trained_prompts(self) -> Keys:
        """The key of each trained sequence's prompt."""
        return self.store.prompts[: self.trained]

    def entry(self, index: int) -> int:
        """Which of `data.entries` a sequence is from."""
        return int(self.store.entries[self.store.conversation[index]])


def prepare_dataset(
    plan: Plan,
    tokenizer: Any,
    answers: Path,
    today: date,
    cluster: Cluster,
    capture: Capture | None = None,
    by_prompt: bool = True,
    began_with: str | None = None,
    trained: bool = False,
) -> Dataset:
    """Read the plan's data. If the target must answer it, that is written to `answers`.

    Once a run has `trained` on its answers, they stay as they are, with any failed rows left out.
    A run of format 1 does not hold out `by_prompt`, and may give the digest that it `began_with`.
    """
    config = plan.config
    if not by_prompt:
        if config.data.weights:
            raise InputError(
                "this run began with no data.weights; unset them, or pass another --out"
            )
        config = config.model_copy(update={"data": with_first_defaults(config.data)})
    data, folder = config.data, Cache(config.cache.folder).tokens
    if not data.paths and not data.invent:
        raise InputError(
            "no data: pass --data PATH, or have the target make up its own prompts with "
            "--set data.invent=1000"
        )
    size = plan.costs.target.vocab_size
    template = ChatTemplate(tokenizer, data.thinking, today, vocab_size=size, first=not by_prompt)
    opened = partial(open_data, template=template, folder=folder)
    if began_with:
        opened = partial(as_it_began, began_with, template=template, folder=folder)
    with cluster.together():
        store = None if data.regenerate or data.invent else opened(data)
    if store is not None:
        cluster.agree({"data.paths: prompts with no answer": store.counts.prompts_only})
    apart = len(data.entries) > 1
    if store is None or store.counts.prompts_only:
        generate_together(cluster, config, answers, capture, for_run=True, fixed=trained)
        cluster.share_file(answers)
        answered = DataConfig(
            paths=[str(answers)],
            max_length=data.max_length,
            thinking=data.thinking,
            answer_last=False,
            learn_once=False,
            unpack_json=False,
        )
        store = opened(answered, generated=True)
        # Answers that were begun outside this run, or by release 0.1.0, do not say their source.
        with answers.open("rb") as file:
            apart = apart and ENTRY in orjson.loads(file.readline())
    with cluster.together():
        dataset = split(config.data, plan.recipe, store, by_prompt)
    sources = by_source(data, store) if apart else {}
    for line in store.counts.lines() + source_lines(sources):
        log.info("%s", line)
    if (duplicates := store.duplicates) >= _MANY_DUPLICATES * store.rows:
        log.warning(
            "%s of %s conversations repeat an earlier prompt, and teach less than new ones would; "
            "only %s prompts are distinct",
            *(f"{count:,}" for count in (duplicates, store.rows, store.rows - duplicates)),
        )
    return replace(dataset, sources=sources)


def split(data: DataConfig, recipe: Recipe, store: TokenStore, by_prompt: bool = True) -> Dataset:
    """Hold some prompts out with all their copies. A run of format 1 holds out its last rows."""
    count, holdout, shares = store.counts.conversations, data.holdout, data.shares
    if not count:
        raise InputError(
            f"nothing to learn in {', '.join(data.paths) or 'the invented data'}: a "
            "conversation needs an answer of two tokens or more within data.max_length.\n"
            + "\n".join(store.counts.lines())
        )
    if (holdout or 0) >= count:
        raise InputError(f"data.holdout = {holdout} leaves none of {count} conversations; lower it")
    store, trained, held_out = (
        _by_prompt(store, holdout, shares) if by_prompt else _last_rows(store, holdout)
    )
    steps = Steps(
        store,
        trained,
        seed=recipe.seed,
        step_tokens=recipe.step_tokens,
        anchors=recipe.anchors,
        steps=recipe.duration if recipe.unit == "steps" else None,
        epochs=recipe.duration if recipe.unit == "epochs" else None,
        count_all=not by_prompt,
        mix=_mix(data, store, trained, shares, recipe.seed) if shares else None,
    )
    return Dataset(store, steps, trained, held_out)


def _mix(data: DataConfig, store: TokenStore, trained: int, shares: list[float], seed: int) -> Mix:
    entries = store.entries[store.conversation[:trained]]
    for entry, name in enumerate(data.entries):
        if shares[entry] and entry not in entries:
            raise InputError(
                f"data.weights gives {name} a share, but it has nothing to train on; give it the "
                "weight 0. A batch's conversations count for the file of its requests"
            )
    return Mix(entries, store.supervised_counts()[:trained], shares, seed)


def _by_prompt(
    store: TokenStore, holdout: int | None, shares: list[float] | None
) -> tuple[TokenStore, int, list[int]]:
    distinct = len(np.unique(store.prompts))
    if holdout is None:
        holdout = min(
            _USUAL_HOLDOUT * min(sum(map(bool, shares or [1])), _MOST_SOURCES), distinct // 10
        )
    elif holdout >= distinct:
        log.warning(
            "data.holdout = %d, but only %d prompts are distinct; holding out %d",
            *(holdout, distinct, distinct // 2),
        )
        holdout = distinct // 2
    count = store.counts.conversations
    keys, entries = store.keys[:count], store.entries[:count]
    chosen = (
        choose_from_each(keys, entries, shares, holdout)
        if shares
        else choose_held_out(keys, holdout)
    )
    # The trained sequences come first, then the held-out ones, then those of weight 0.
    group = np.isin(store.prompts, chosen).astype(np.int8)
    if shares:
        group[np.array(shares)[entries[store.conversation]] == 0] = 2
    store = store.reordered(np.argsort(group, kind="stable"))
    trained, used = int((group == 0).sum()), int((group < 2).sum())
    # One conversation stands for each prompt: the same one in any order of the rows.
    measured: dict[int, tuple[int, bytes, int]] = {}
    firsts = trained + np.flatnonzero(np.diff(store.conversation[trained:used], prepend=-1))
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
