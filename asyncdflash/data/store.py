"""Tokenise once: the same data, tokenizer and template find the store that they left before."""

import hashlib
import logging
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import orjson

from asyncdflash.config import DataConfig
from asyncdflash.data.conversation import Conversation
from asyncdflash.data.counts import Counts
from asyncdflash.data.pack import Packer, batches
from asyncdflash.data.parallel import pack_all
from asyncdflash.data.prompts import KEY, prompt_key
from asyncdflash.data.read import read_conversations
from asyncdflash.data.sources import find_sources, kind_of
from asyncdflash.data.store_file import TokenStore, Writer, load
from asyncdflash.data.template import ChatTemplate
from asyncdflash.errors import InputError
from asyncdflash.progress import phase

__all__ = ["TokenStore", "content_key", "default_max_length", "open_data", "prepare"]

log = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 3072
# Raise it when the file's layout changes, or the same data would give other tokens or counts.
FORMAT = 1


def default_max_length(model_config: Any) -> int:
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return min(DEFAULT_MAX_LENGTH, positions or DEFAULT_MAX_LENGTH)


def open_data(data: DataConfig, template: ChatTemplate, folder: Path) -> TokenStore:
    """The data's token store, found in `folder` or else made."""
    assert data.max_length is not None, "fill it in with default_max_length"
    counts = Counts()

    def conversations(noted: Counts) -> Iterator[Conversation]:
        yield from read_conversations(data, noted)

    return prepare(
        conversations(counts),
        template,
        data.max_length,
        folder,
        counts,
        content_key(data),
        skip_malformed=data.skip_malformed,
        files=[str(source) for source in find_sources(data.paths).found],
        again=conversations(Counts()),
    )


def content_key(data: DataConfig) -> str | None:
    """A digest of the files' bytes and how they are read; None with a hub data set among them."""
    parts: list[Any] = [data.limit, data.columns, data.skip_malformed]
    for source in find_sources(data.paths).found:
        if not isinstance(source, Path):
            return None
        try:
            with source.open("rb") as file:
                parts.append([kind_of(source), hashlib.file_digest(file, "sha256").hexdigest()])
        except OSError as error:
            raise InputError(f"cannot read {source}: {error.strerror}") from None
    return _digest(parts)


def prepare(
    conversations: Iterable[Conversation],
    template: ChatTemplate,
    max_length: int,
    folder: Path,
    counts: Counts,
    key: str | None = None,
    *,
    skip_malformed: bool = False,
    files: Sequence[str] = (),
    again: Iterable[Conversation] = (),
) -> TokenStore:
    """The store of those conversations that have an anchor; `counts` becomes the store's.

    With a `key`, the store is kept, and one that was kept before is returned without touching
    `conversations`. `skip_malformed` skips those that the chat template refuses. `files` names
    the data, so that a kept store's counts point to where it is now. `again` is a second reading
    of the data, for a kept store that lacks its prompts' keys.
    """
    path = None
    with ExitStack() as stack:
        if key is not None:
            name = _digest([FORMAT, key, template.fingerprint, max_length, skip_malformed])
            path = folder / f"{name[:32]}.tokens"
            locked = _lock(path, stack)
            if (store := load(path)) is not None and _with_keys(store, again):
                _point_to(files, store)
                vars(counts).update(vars(store.counts))
                return store
            path = path if locked else None
        writer = stack.enter_context(closing(Writer(folder, path)))
        packer = Packer(template, max_length, skip_malformed)
        progress = stack.enter_context(phase("tokenising", unit="conversations"))
        for packed in stack.enter_context(closing(pack_all(batches(conversations), packer))):
            writer.add(packed)
            counts.add(packed.counts)
            progress.advance(packed.counts.conversations)
        return writer.finish(counts, list(files))


def _with_keys(store: TokenStore, conversations: Iterable[Conversation]) -> bool:
    """Give a store any keys that it lacks. False if it skipped rows, since it cannot say which."""
    if len(store.keys) < store.rows:
        answered, unanswered = array("Q"), array("Q")
        with phase("reading the prompts"):
            for one in conversations:
                (unanswered if one.unanswered else answered).append(prompt_key(one))
        store.keys = np.array(answered + unanswered, KEY)
    return len(store.keys) == store.rows


def _lock(path: Path, stack: ExitStack) -> bool:
    """Wait for any process that is writing this store. False where nothing can be written."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(path.with_suffix(".lock"))
        try:
            stack.enter_context(lock.acquire(timeout=1))
        except filelock.Timeout:
            log.info("waiting for another process that is tokenising the same data")
            stack.enter_context(lock.acquire())
    except OSError:
        return False
    return True


def _point_to(files: Sequence[str], store: TokenStore) -> None:
    renamed = dict(zip(store.files, files, strict=False))
    for tally in store.counts.reasons.values():
        for old, new in renamed.items():
            if tally.first.startswith(f"{old}, "):
                tally.first = new + tally.first.removeprefix(old)
                break


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()
