"""This module tokenises data once: the same data, tokenizer and template reuse their store."""

import hashlib
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import filelock
import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.base.progress import phase
from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.sources import find_sources, kind_of
from asyncdflash.data.read.written import WRITTEN
from asyncdflash.data.store import prompts
from asyncdflash.data.store.file import FORMAT, StoreBuilder, TokenStore, load
from asyncdflash.data.store.pack import Packer, batches, keys_and_entries, prompt_record
from asyncdflash.data.store.parallel import pack_all

log = logging.getLogger(__name__)

DEFAULT_MAX_LENGTH = 3072


def default_max_length(model_config: Any) -> int:
    """Return the default of `data.max_length`, which is at most the target's context length."""
    positions = getattr(model_config.get_text_config(), "max_position_embeddings", None)
    return min(DEFAULT_MAX_LENGTH, positions or DEFAULT_MAX_LENGTH)


def open_data(
    data: DataConfig, template: ChatTemplate, folder: Path, generated: bool = False
) -> TokenStore:
    """Return the data's token store, found in `folder` or else made there.

    `generated` is as for `read_conversations`.
    """
    assert data.max_length is not None, "fill it in with default_max_length"
    counts, sources, key = Counts(), find_sources(data.paths), None
    if content := content_key(data):
        rules = [data.answer_last, data.learn_once, data.unpack_json, generated]
        target = [template.first, template.vocabulary.size]
        key = _digest([content, sources.entries, rules, target, prompts.FORMAT])
        if not _path(folder, FORMAT, key, template, data.max_length, data.skip_malformed).exists():
            older = first_release_store(data, template, folder, content)
            if (
                older is not None
                and template.renders_as_at_first
                and _brought_up_to_date(older, data, generated)
            ):
                return older

    def conversations() -> Iterator[Conversation]:  # opens nothing if a kept store is found
        yield from read_conversations(data, counts, generated)

    return prepare(
        conversations(),
        template,
        data.max_length,
        folder,
        counts,
        key,
        skip_malformed=data.skip_malformed,
        files=[str(source) for source in sources.found],
    )


def first_release_store(
    data: DataConfig, template: ChatTemplate, folder: Path, content: str | None
) -> TokenStore | None:
    """Return release 0.1.0's store of the data with this `content_key`, if `folder` has it."""
    assert data.max_length is not None
    path = content and _path(folder, 1, content, template, data.max_length, data.skip_malformed)
    if (store := load(path) if path else None) is not None:
        _point_to([str(source) for source in find_sources(data.paths).found], store)
    return store


def content_key(data: DataConfig) -> str | None:
    """Return a digest of the files' bytes and how they are read; None if any is on the hub."""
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
) -> TokenStore:
    """Tokenise the conversations that have an anchor into a store, and fill in `counts`.

    With a `key`, the store is kept, and one that was kept before is returned without touching
    `conversations`. `skip_malformed` skips those that the chat template refuses. `files` names
    the data, so that a kept store's counts point to where it is now.
    """
    path = None
    with ExitStack() as stack:
        if key is not None:
            path = _path(folder, FORMAT, key, template, max_length, skip_malformed)
            locked = _lock(path, stack)
            if (store := load(path)) is not None:
                _point_to(files, store)
                vars(counts).update(vars(store.counts))
                return store
            path = path if locked else None
        builder = stack.enter_context(closing(StoreBuilder(folder, path)))
        packer = Packer(template, max_length, skip_malformed)
        progress = stack.enter_context(phase("tokenising", unit="conversations"))
        for packed in stack.enter_context(closing(pack_all(batches(conversations), packer))):
            builder.add(packed)
            counts.add(packed.counts)
            progress.advance(packed.counts.conversations)
        return builder.finish(counts, list(files))


def _path(
    folder: Path, version: int, key: str, template: ChatTemplate, max_length: int, skip: bool
) -> Path:
    return folder / f"{_digest([version, key, template.fingerprint, max_length, skip])[:32]}.tokens"


def _brought_up_to_date(store: TokenStore, data: DataConfig, generated: bool) -> bool:
    """Add keys and entries to a store of format 1. Return False if the data now reads otherwise."""
    records, counts = bytearray(), Counts()
    with phase("reading the prompts"):
        for one in read_conversations(data, counts, generated):
            if counts.misread or one.answer_last or Reason.PARTLY_RELOGGED in counts.reasons:
                return False
            if any(WRITTEN in message for message in one.messages):
                return False
            records += prompt_record(one, prompts.prompt_key(one))
            counts.prompts_only += one.unanswered
    keys, entries = keys_and_entries(records)
    # A store that skipped rows does not record which, so the keys could not be matched to it.
    all_kept = (len(keys), counts.prompts_only) == (store.rows, store.counts.prompts_only)
    if counts.misread or Reason.RELOGGED in counts.reasons or not all_kept:
        return False
    store.keys, store.entries = keys, entries
    store.counts.reasons |= counts.reasons
    store.counts.unread = counts.unread
    return True


def _lock(path: Path, stack: ExitStack) -> bool:
    """Lock a store, waiting for any process that is writing it. Return False if that fails."""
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
    """Make a kept store's counts name the files as they are called now."""
    renamed = dict(zip(store.files, files, strict=False))
    for tally in (*store.counts.reasons.values(), *store.counts.unread.values()):
        for old, new in renamed.items():
            if tally.first.startswith(f"{old}, "):
                tally.first = new + tally.first.removeprefix(old)
                break


def _digest(parts: list[Any]) -> str:
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()
