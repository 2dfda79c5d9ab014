"""The user's data as a stream of conversations."""

import itertools
import logging
from collections.abc import Iterable, Iterator
from pathlib import Path

from asyncdflash.config import DataConfig
from asyncdflash.data.conversation import Conversation
from asyncdflash.data.counts import Counts, Reason
from asyncdflash.data.formats import file_rows
from asyncdflash.data.layouts import checked_columns, read_layout, unwrapped
from asyncdflash.data.messages import plain_name
from asyncdflash.data.row import Malformed, Row, check_limits, unusable
from asyncdflash.data.sources import find_sources
from asyncdflash.errors import InputError, printable

log = logging.getLogger(__name__)


def read_conversations(data: DataConfig, counts: Counts) -> Iterator[Conversation]:
    """Rows that are skipped or cut are noted in `counts`; the totals are left to the store."""
    columns = checked_columns(data.columns)
    sources = find_sources(data.paths)
    if others := sources.left_out:
        first = printable(str(others[0]))
        log.info(
            "not read, as they are not named like data: %d files (first: %s)", len(others), first
        )
    readers = [
        file_rows(source, columns) if isinstance(source, Path) else source.open()
        for source in sources.found
    ]
    rows = _rows(zip(map(str, sources.found), readers, strict=True), columns)
    return _conversations(itertools.islice(rows, data.limit), columns, data.skip_malformed, counts)


def _rows(readers: Iterable[tuple[str, Iterator[Row]]], columns: dict[str, str]) -> Iterator[Row]:
    for name, reader in readers:
        row = None
        for row in reader:
            yield from unwrapped(row, columns)
        if row is None:
            log.warning("%s has no rows", printable(name))


def _conversations(
    rows: Iterable[Row], columns: dict[str, str], skip_malformed: bool, counts: Counts
) -> Iterator[Conversation]:
    unseen = dict(columns)
    for row in rows:
        notes: set[Reason] = set()
        if unseen and isinstance(row.value, dict):
            names = set(map(plain_name, row.value))
            unseen = {part: name for part, name in unseen.items() if name not in names}
        try:
            if isinstance(row.value, Malformed):
                raise row.value
            check_limits(row.value)
            conversation = read_layout(row, columns, notes)
        except Malformed as problem:
            if not skip_malformed:
                raise unusable(row.source, problem) from None
            counts.note(Reason.MALFORMED, row.source)
            continue
        if conversation is None:
            counts.note(Reason.EMPTY_ROW, row.source)
            continue
        for reason in notes:
            counts.note(reason, row.source)
        yield conversation
    # A mistyped answer column would otherwise turn every row into a prompt alone.
    for part, name in unseen.items():
        raise InputError(f"data.columns.{part}: no row has a column {name!r}; check its spelling")
