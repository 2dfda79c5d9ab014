"""This module finds the tokens that a run of release 0.1.0 began with."""

import logging
from pathlib import Path

import numpy as np

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate, Spanned
from asyncdflash.data.store.prompts import KEY, Keys, text_key
from asyncdflash.data.store.tokenise import TokenStore, content_key, first_release_store, open_data

log = logging.getLogger(__name__)


def as_it_began(
    digest: str, data: DataConfig, template: ChatTemplate, folder: Path, generated: bool = False
) -> TokenStore:
    """Return the tokens of a run that release 0.1.0 began, even where it misread the data.

    `digest` is the start of those tokens' digest. If the data now gives other tokens, the old store
    is used with a warning. If that is gone and a row was misread, the run is refused.
    """
    older = first_release_store(data, template, folder, content_key(data))
    older = older if older is not None and older.digest.startswith(digest) else None
    try:
        store = open_data(data, template, folder, generated)
    except InputError as refusal:
        if older is None:
            raise
        place = first_line(refusal)
    else:
        place = store.counts.misread or ""
        to_answer = store.counts.prompts_only and older is None
        if store.digest.startswith(digest) or to_answer or (not place and older is None):
            return store
    if older is None:
        raise InputError(
            f"release 0.1.0 began this run, and read such rows as {place} in a way that has since "
            "been corrected. Unless the data has changed, that is why it now gives other tokens, "
            f"and the old ones are no longer in {folder}. The run is untouched: finish it with "
            "that release, or export its drafter and train a new run from it with drafter.init"
        )
    log.warning(
        "this run goes on with the tokens that it began with, but release 0.1.0 misread its data "
        "(first: %s); a new run would read it correctly",
        place or data.paths[0],
    )
    older.keys = _keys(older, template)
    return older


def _keys(store: TokenStore, template: ChatTemplate) -> Keys:
    """Compute the prompts' keys from the tokens, since the rows are now read in another way."""
    keys = []
    for index in np.flatnonzero(np.diff(store.conversation, prepend=-1)).tolist():
        tokens, supervised = store[index]
        opening = Spanned(tokens.tolist(), [(int(supervised.argmax()), len(tokens))])
        keys.append(text_key(template.question_of(opening)))
    return np.array(keys + [0] * store.counts.prompts_only, KEY)
