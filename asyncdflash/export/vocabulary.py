"""Chooses the tokens that a drafter with a reduced vocabulary may draft."""

import glob
import os
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import as_name
from asyncdflash.config import CacheConfig, Config, load_config
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.prompts import load_prompts
from asyncdflash.data.store.tokenise import TokenStore, open_data
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.run.folder import RunFolder
from asyncdflash.training.dataset import answers_as_data
from asyncdflash.training.holdout import read_kept
from asyncdflash_cache import Cache

_STEP = 64  # llama.cpp's fast kernels take only matrices whose rows fill their tiles


def commonest_tokens(run: RunFolder, drafter: Saved, count: int) -> NDArray[np.int64]:
    """The ascending ids of the `count` tokens that are commonest in the run's trained answers.

    Ties go to the lower id, which a tokenizer gives to the token that is commoner in general.
    """
    size = drafter.spec.vocab_size
    if count % _STEP or not 0 < count < size:
        raise InputError(f"--draft-vocab must be a multiple of {_STEP} below {size}, not {count}")
    if not run.begun:
        raise InputError(
            "--draft-vocab counts the tokens of a run's answers, so name the run's folder or the "
            "drafter's folder inside it"
        )
    config, target = load_config(run.config), {"model": drafter.target, **drafter.target_keys}
    tokenizer = load_tokenizer(config.target.model_copy(update=target))
    template = ChatTemplate(tokenizer, config.data.thinking, vocab_size=size)
    try:
        store = _data_of(run, config, template)
        trained = load_prompts(run.prompts)
        if trained is None:  # The first release kept no list, and held out its last conversations.
            end = store.counts.conversations - run.record()["identity"]["data.holdout"]
            indices = np.flatnonzero(store.conversation < end)
        else:
            indices = np.flatnonzero(np.isin(store.prompts, trained))
        if not len(indices):
            raise InputError("the data no longer has the run's answers")
    except InputError as error:
        raise InputError(
            f"--draft-vocab reads the run's data again, but {error}. Correct data.paths in "
            f"{run.config}, or export from the folder in which the run was started"
        ) from None
    counts = np.zeros(size, np.int64)
    for index in indices.tolist():
        tokens, supervised = store[index]
        np.add.at(counts, tokens[supervised], 1)
    return np.sort(np.argsort(-counts, kind="stable")[:count])


def coverage(run: RunFolder, tokens: NDArray[np.int64]) -> float | None:
    """The share of the target's answers to the held-out prompts that `tokens` can spell.

    The answers that chose the tokens would flatter them, so it is None if nothing was held out.
    """
    answers = read_kept(run.holdout).get("answers")
    return float(np.isin(np.concatenate(answers), tokens).mean()) if answers else None


def _data_of(run: RunFolder, config: Config, template: ChatTemplate) -> TokenStore:
    data, cache = config.data, config.cache
    if generated := run.answers.exists():
        data = answers_as_data(run.answers, data)
    else:
        paths = [_found(name, run) for name in data.paths]
        data = data.model_copy(update={"paths": paths, "weights": {}})
    if not (cache.dir and cache.folder.is_dir()):
        cache = CacheConfig()
    return open_data(data, template, Cache(cache.folder).tokens, generated)


def _found(name: str, run: RunFolder) -> str:
    """A relative path is from where the run was started, which is usually above its folder."""
    name = as_name(os.path.expanduser(name))
    for folder in (Path.cwd(), *run.path.absolute().parents):
        if (folder / name).exists() or glob.glob(name, root_dir=folder, recursive=True):
            return str(folder / name)
    return name
