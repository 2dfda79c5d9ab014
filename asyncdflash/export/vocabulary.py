"""Chooses the tokens that a drafter with a reduced vocabulary may draft."""

import logging

import numpy as np
from numpy.typing import NDArray

from asyncdflash.base.errors import InputError
from asyncdflash.config import DataConfig, load_config
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.prompts import load_prompts
from asyncdflash.data.store.tokenise import open_data
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.run.folder import RunFolder
from asyncdflash_cache import Cache

_STEP = 64  # llama.cpp's fast kernels take only matrices whose rows fill their tiles

log = logging.getLogger(__name__)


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
    config = load_config(run.config)
    data, target = config.data, {"model": drafter.target, **drafter.target_keys}
    if generated := run.answers.exists():
        data = DataConfig(
            paths=[str(run.answers)], max_length=data.max_length, thinking=data.thinking
        )
    tokenizer = load_tokenizer(config.target.model_copy(update=target))
    template = ChatTemplate(tokenizer, data.thinking, vocab_size=size)
    store = open_data(data, template, Cache(config.cache.folder).tokens, generated)
    counts, trained = np.zeros(size, np.int64), load_prompts(run.prompts)
    for index in np.flatnonzero(
        np.isin(store.prompts, store.prompts if trained is None else trained)
    ):
        tokens, supervised = store[int(index)]
        np.add.at(counts, tokens[supervised], 1)
    if not counts.any():
        raise InputError(f"--draft-vocab: {', '.join(data.paths)} no longer has the run's answers")
    chosen = np.sort(np.argsort(-counts, kind="stable")[:count])
    share = counts[chosen].sum() / counts.sum()
    log.info("%d tokens cover %.1f%% of the trained answers", count, 100 * share)
    return chosen
