"""A run's tokens, split into those that it trains on and those that it holds out."""

import logging
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.config import DataConfig
from asyncdflash.data.steps import Mix, Steps
from asyncdflash.data.store.prompts import (
    NO_KEYS,
    Keys,
    choose_from_each,
    choose_held_out,
    usual_holdout,
)
from asyncdflash.data.store.tokenise import TokenStore, open_data
from asyncdflash.errors import InputError
from asyncdflash.files import expanded
from asyncdflash.model.target.pretrained import load_template
from asyncdflash.outputs.folder import HeldOutRows, learned_prompts
from asyncdflash.plan.planner import Plan
from asyncdflash.plan.recipe import Recipe
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Dataset:
    """A run's tokens, with those that it trains on first and those that it holds out last."""

    recipe: Recipe  # with the defaults that follow from the data
    store: TokenStore
    mix: Mix | None
    trained: int  # how many of the store's sequences, from the first
    held_out: list[int]  # among the rest, the first sequence of each conversation that is measured
    rows: HeldOutRows
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)  # if there are several
    findings: list[str] = field(default_factory=list)  # about the answers that the target wrote
    counts: dict[str, int] = field(default_factory=dict)  # of those answers
    affordable: float | None = None  # the tokens that there should be time to train on

    @cached_property
    def steps(self) -> Steps:
        """The steps of the run."""
        return self.steps_of(self.recipe)

    def steps_of(self, recipe: Recipe) -> Steps:
        """The steps that a run with this recipe would take."""
        return recipe.steps_over(self.store, self.trained, self.mix)

    @property
    def trained_prompts(self) -> Keys:
        """The key of each trained sequence's prompt."""
        return self.store.prompts[: self.trained]

    def entry(self, index: int) -> int:
        """Which of `data.entries` a sequence is from."""
        return int(self.store.entries[self.store.conversation[index]])


def prepare_dataset(plan: Plan) -> Dataset | None:
    """The dataset of a new run, on the data as it is, or None if answers must be written first."""
    config = plan.config
    if config.data.rewrites or config.data.invent:
        return None
    store = open_data(config.data, load_template(config), Cache(config.cache.folder).tokens)
    return None if store.counts.prompts_only else split(config, store, learned=inherited(config))


def inherited(recipe: Recipe) -> Keys:
    """The prompts that the drafter which a run starts from has learned, where they are known."""
    learned = learned_prompts(expanded(recipe.origin.source)) if recipe.origin else None
    return NO_KEYS if learned is None else learned


def answers_as_data(path: Path, data: DataConfig) -> DataConfig:
    """The settings for reading a run's answers, whose rows have been chosen and shaped already."""
    return DataConfig(
        paths=[str(path)],
        max_length=data.max_length,
        thinking=data.thinking,
        skip_malformed=data.skip_malformed,
        images=data.images,
        answer_last=False,
        learn_once=False,
        unpack_json=False,
    )


def split(
    recipe: Recipe,
    store: TokenStore,
    rows: HeldOutRows | None = None,
    learned: Keys = NO_KEYS,
    affordable: float | None = None,
) -> Dataset:
    """Hold out these `rows`, or else some prompts that are not among the `learned` ones."""
    data = recipe.data
    count, shares = store.counts.conversations, data.shares
    if not count:
        raise InputError(
            f"nothing to learn in {', '.join(data.paths) or 'the invented data'}: a "
            "conversation needs an answer of two tokens or more within data.max_length.\n"
            + "\n".join(store.counts.lines())
        )
    if (data.holdout or 0) >= count:
        raise InputError(
            f"data.holdout = {data.holdout} leaves none of {count} conversations; lower it"
        )
    rows = rows or _choose_rows(recipe, store, learned)
    # The trained sequences come first, then the held-out ones, then those of weight 0.
    group = np.isin(store.conversation, rows["withheld"]).astype(np.int8)
    if shares:
        group[np.array(shares)[store.entries[store.conversation]] == 0] = 2
    store = store.reordered(np.argsort(group, kind="stable"))
    trained = int((group == 0).sum())
    numbers, firsts = np.unique(store.conversation, return_index=True)
    held_out = firsts[numbers.searchsorted(rows["measured"])].tolist()
    mix = _mix(data, store, trained, shares, recipe.seed) if shares else None
    recipe = recipe.for_data(int(store.lengths[:trained].sum()), affordable)
    return Dataset(recipe, store, mix, trained, held_out, rows)


def _mix(data: DataConfig, store: TokenStore, trained: int, shares: list[float], seed: int) -> Mix:
    entries = store.entries[store.conversation[:trained]]
    for entry, name in enumerate(data.entries):
        if shares[entry] and entry not in entries:
            raise InputError(
                f"data.weights gives {name} a share, but it has nothing to train on; give it the "
                "weight 0. A batch's conversations count for the file of its requests"
            )
    return Mix(entries, store.supervised_counts()[:trained], shares, seed)


def _choose_rows(recipe: Recipe, store: TokenStore, learned: Keys) -> HeldOutRows:
    """Choose some prompts, and withhold all their copies."""
    holdout, shares = recipe.data.holdout, recipe.data.shares
    distinct = len(np.unique(store.prompts))
    if holdout is None:
        holdout = usual_holdout(distinct, bool(recipe.origin), sum(map(bool, shares or [1])))
        holdout = min(holdout, len(np.setdiff1d(store.prompts, learned)) or holdout)
    elif holdout >= distinct:
        log.warning(
            "data.holdout = %d, but only %d prompts are distinct; holding out %d",
            *(holdout, distinct, distinct // 2),
        )
        holdout = distinct // 2
    count = store.counts.conversations
    keys, entries = store.keys[:count], store.entries[:count]
    chosen = (
        choose_from_each(keys, entries, shares, holdout, learned)
        if shares
        else choose_held_out(keys, holdout, learned)
    )
    used = np.array(shares)[entries] > 0 if shares else True
    withheld = np.flatnonzero(np.isin(keys, chosen) & used).tolist()
    # One conversation stands for each prompt: the same one in any order of the rows.
    shortest: dict[int, tuple[int, bytes, int]] = {}
    for number in withheld:
        key, (tokens, _) = int(keys[number]), store[int(store.conversation.searchsorted(number))]
        one = len(tokens), tokens.tobytes(), number
        shortest[key] = min(shortest.get(key, one), one)
    return {"measured": [shortest[int(key)][2] for key in chosen], "withheld": withheld}
