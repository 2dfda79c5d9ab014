"""This module reads the user's data as a stream of conversations.

Every row takes the same steps. Its request and reply are unwrapped (`requests`, `replies`), and
joined if they are in separate rows (`halves`). Its columns become messages (`layouts`). Last, an
answer that another row of a log repeats is marked to be learned only once (`relogged`).
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from asyncdflash.base.errors import InputError, printable
from asyncdflash.config import DataConfig
from asyncdflash.data.read.continued import Responses
from asyncdflash.data.read.conversation import ENTRY, Conversation
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.fields import plain_name
from asyncdflash.data.read.first_release import was_misread
from asyncdflash.data.read.formats import file_rows
from asyncdflash.data.read.halves import with_halves_joined
from asyncdflash.data.read.layouts import read_layout, rows_inside, take_row, unread_columns
from asyncdflash.data.read.names import checked_columns
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.relogged import learned_once
from asyncdflash.data.read.replies import unwrap_reply
from asyncdflash.data.read.requests import unwrap_request
from asyncdflash.data.read.row import Malformed, Row, check_limits, unusable
from asyncdflash.data.read.sources import Sources, find_sources

log = logging.getLogger(__name__)


def read_conversations(
    data: DataConfig, counts: Counts, generated: bool = False
) -> Iterator[Conversation]:
    """Return the data's conversations as a stream. A bad path fails at once.

    Rows that are skipped or cut are noted in `counts`; the totals are left to the store. Set
    `generated` for the answers that were written for this run, whose rows say which of `data.paths`
    they are from.
    """
    sources = find_sources(data.paths)
    if others := sources.left_out:
        first = printable(str(others[0]))
        log.info(
            "not read, as they are not named like data: %d files (first: %s)", len(others), first
        )
    conversations = _Pass(data, sources, counts, generated).conversations()
    if not data.learn_once:
        return conversations
    return learned_once(
        conversations, lambda: _Pass(data, sources, Counts(), quiet=True).conversations(), counts
    )


@dataclass
class _Pass:
    """A pass reads the data once, from its first row to its last."""

    data: DataConfig
    sources: Sources
    counts: Counts
    generated: bool = False
    quiet: bool = False  # the first pass gives the warnings, so a second one does not

    def __post_init__(self) -> None:
        self._columns = checked_columns(self.data.columns)
        self._unseen, self._responses = dict(self._columns), Responses()
        self._readers = [
            file_rows(source, self._columns) if isinstance(source, Path) else source.open()
            for source in self.sources.found
        ]

    def conversations(self) -> Iterator[Conversation]:
        """Yield the conversation of each usable row, and count what happens to the others."""
        counts = self.counts
        for reading in with_halves_joined(self._unwrapped(), self._refuse):
            try:
                conversation = self._conversation(reading)
            except Malformed as problem:
                self._refuse(reading.source, problem)
                continue
            for reason in reading.notes:
                counts.note(reason, reading.source)
            if not counts.misread and was_misread(reading):
                counts.misread = reading.source
            if conversation:
                yield conversation
        # A mistyped answer column would otherwise turn every row into a prompt alone.
        for part, name in self._unseen.items():
            raise InputError(
                f"data.columns.{part}: no row has a column {name!r}; check its spelling"
            )

    def _rows(self) -> Iterator[tuple[int, Row]]:
        sources = self.sources
        for source, entry, rows in zip(sources.found, sources.entries, self._readers, strict=True):
            row = None
            for row in rows:
                yield from ((entry, inner) for inner in rows_inside(row, self._columns))
            if row is None and not self.quiet:
                log.warning("%s has no rows", printable(str(source)))

    def _unwrapped(self) -> Iterator[Reading]:
        for entry, row in itertools.islice(self._rows(), self.data.limit):
            reading = Reading(row.source, entry, self._columns, self.data.unpack_json)
            self._see(row.value)
            try:
                if isinstance(row.value, Malformed):
                    raise row.value
                check_limits(row.value)
                take_row(row.value, reading)
                unwrap_request(reading)
                self._see(reading.fields)
                unwrap_reply(reading)
            except Malformed as problem:
                self._refuse(row.source, problem)
            else:
                yield reading

    def _conversation(self, reading: Reading) -> Conversation | None:
        if reading.failed or not self._responses.recall(reading):
            reading.notes = {Reason.FAILED if reading.failed else Reason.NO_HISTORY}
            return None
        entry = reading.fields.pop(ENTRY, 0)
        if (conversation := read_layout(reading)) is None:
            reading.notes = {Reason.EMPTY_ROW}
            return None
        self._responses.remember(reading, conversation)
        for name in unread_columns(reading, conversation.unanswered):
            self.counts.note_unread(name, reading.source)
        answer_last = self.data.answer_last and _ends_on_question(conversation)
        if answer_last:
            reading.notes.add(Reason.LAST_QUESTION)
        logged = conversation.logged and self.data.learn_once
        entry = entry if self.generated else reading.entry
        if entry or answer_last or logged != conversation.logged:  # `replace` is slow
            return replace(conversation, entry=entry, answer_last=answer_last, logged=logged)
        return conversation

    def _see(self, value: object) -> None:
        """Cross off the columns of `data.columns` that this row has."""
        if self._unseen and isinstance(value, dict):
            names = set(map(plain_name, value))
            self._unseen = {part: name for part, name in self._unseen.items() if name not in names}

    def _refuse(self, source: str, problem: Malformed) -> None:
        if not self.data.skip_malformed:
            raise unusable(source, problem) from None
        self.counts.note(Reason.MALFORMED, source)


def _ends_on_question(conversation: Conversation) -> bool:
    """Say whether a chat has answers, and ends on a user's or a tool's turn that has none."""
    if conversation.verbatim or conversation.unanswered:
        return False
    last = conversation.messages[-1]
    return last["role"] == "tool" or (last["role"] == "user" and bool(last["content"].strip()))
