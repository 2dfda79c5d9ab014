"""This module tokenises data once: the same data, tokenizer and template reuse their store."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.sources import find_sources, kind_of, name_of
from asyncdflash.data.store.file import StoreBuilder, TokenStore, load
from asyncdflash.data.store.pack import Packer, batches, pack_all
from asyncdflash.errors import InputError
from asyncdflash.files import PRIVATE, mode_like, restrict
from asyncdflash.progress import phase
from asyncdflash_cache.files import take_turn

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
        rules = data.model_dump(exclude={"paths", "weights", "holdout", "invent"})
        rules["regenerate"] = data.rewrites
        key = digest([content, sources.entries, rules, generated, template.vocabulary.size])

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
        files=[name_of(source) for source in sources.found],
        mode=mode_like(sources.found, folder),
    )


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
    return digest(parts)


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
    mode: int = PRIVATE,
) -> TokenStore:
    """Tokenise the conversations that have an anchor into a store, whose counts begin as `counts`.

    With a `key`, the store is kept, and one that was kept before is returned without touching
    `conversations`. `skip_malformed` skips those that the chat template refuses. `files` names
    the data, so that a kept store's counts point to where it is now. `mode` is the kept file's.
    """
    path = None
    with ExitStack() as stack:
        if key is not None:
            name = digest([_code_key(), key, template.fingerprint, max_length, skip_malformed])
            path = folder / f"{name[:32]}.tokens"
            is_ours = take_turn(path.with_suffix(".lock"), stack, "tokenising the same data")
            if (store := load(path)) is not None:
                restrict(path, mode)
                _point_to(files, store)
                return store
            path = path if is_ours else None
        builder = stack.enter_context(closing(StoreBuilder(folder, path, mode)))
        packer = Packer(template, max_length, skip_malformed)
        progress = stack.enter_context(phase("tokenising", unit="conversations"))
        for packed in stack.enter_context(closing(pack_all(batches(conversations), packer))):
            builder.add(packed)
            counts.add(packed.counts)
            progress.advance(packed.counts.conversations)
        if counts.images or counts.unseen:
            builder.path = None  # Each run reads them again, since their files may have changed.
        return builder.finish(counts, list(files))


@functools.cache
def _code_key() -> str:
    """Return a digest of the code that reads and tokenises, so that no store outlives it."""
    files = sorted(Path(__file__).parents[1].glob("*/*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


def _point_to(files: Sequence[str], store: TokenStore) -> None:
    """Make a kept store's counts name the files as they are called now."""
    renamed = dict(zip(store.files, files, strict=False))
    for tally in (*store.counts.reasons.values(), *store.counts.unread.values()):
        for old, new in renamed.items():
            if tally.first.startswith(f"{old}, "):
                tally.first = new + tally.first.removeprefix(old)
                break


def digest(parts: list[Any]) -> str:
    """Return the SHA-256 of these values as JSON."""
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()
