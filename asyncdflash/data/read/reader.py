"""This module reads the user's data as a stream of conversations.

Each file gives rows (`formats`). A sample of them decides which of the `layouts` they have
(`table`, `recognise`), and each is then put together from its parts (`assemble`, `messages`).
Last, the rows of a log that belong together are joined, or learned only once (`logs`).
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from asyncdflash.base.errors import InputError, printable
from asyncdflash.config import DataConfig
from asyncdflash.data.read.assemble import Reading, Skipped
from asyncdflash.data.read.conversation import ENTRY, Conversation
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.formats import file_rows, table_rows
from asyncdflash.data.read.layouts import NAMED, PART, PARTS
from asyncdflash.data.read.logs import Responses, learned_once, with_halves_joined
from asyncdflash.data.read.row import Malformed, Row, plain_name, unusable
from asyncdflash.data.read.sources import Sources, find_sources, name_of
from asyncdflash.data.read.table import Table

log = logging.getLogger(__name__)


def read_conversations(
    data: DataConfig, counts: Counts, generated: bool = False
) -> Iterator[Conversation]:
    """Return the data's conversations as a stream. A bad path fails at once.

    Rows that are skipped or cut are noted in `counts`; the totals are left to the store. Set
    `generated` for the answers that were written for this run, whose rows name their source.
    """
    sources = find_sources(data.paths)
    if others := [name_of(path) for path in sources.left_out]:
        log.info(
            "%d files are not named like data, so not read (first: %s)", len(others), others[0]
        )
    conversations = _Pass(data, sources, counts, generated).conversations()
    return learned_once(
        conversations, lambda: _Pass(data, sources, None, False).conversations(), counts
    )


class _Pass:
    """A pass reads the data once, from its first row to its last."""

    def __init__(
        self, data: DataConfig, sources: Sources, counts: Counts | None, generated: bool
    ) -> None:
        """A second pass has no `counts`, and gives no warnings."""
        self.data, self.sources, self.generated = data, sources, generated
        self.counts, self.again = counts or Counts(), counts is None
        parts = PART | {part: part for part in PARTS}
        for key in (key for key in data.columns if plain_name(key) not in parts):
            raise InputError(f"unknown key data.columns.{key}; the parts are {', '.join(PARTS)}")
        self.named = {parts[plain_name(key)]: path for key, path in data.columns.items()}
        self.responses = Responses()
        line_is = "prompt" if data.regenerate is True and not self.named else "text"
        self.files = [
            file_rows(source, self.named.values(), line_is)
            if isinstance(source, Path)
            else table_rows(source.name, source.open())
            for source in sources.found
        ]

    def conversations(self) -> Iterator[Conversation]:
        """Yield the conversation of each usable row, and count what happens to the others."""
        for reading in with_halves_joined(self._readings(), self._refuse):
            try:
                conversation = self._conversation(reading)
            except Skipped as skipped:
                self.counts.note(skipped.args[0], reading.source)
            except Malformed as problem:
                if reading.plan.usual and str(problem) == reading.plan.refusal:
                    raise InputError(printable(f"{reading.source}: {problem}")) from None
                self._refuse(reading.source, problem)
            else:
                yield conversation

    def _readings(self) -> Iterator[Reading]:
        left, unseen = self.data.limit, {*self.named}
        for source, entry, rows in zip(
            self.sources.found, self.sources.entries, self.files, strict=True
        ):
            table = Table(self.named, self.data.unpack_json, entry)
            inner = itertools.chain.from_iterable(map(table.rows_inside, rows))
            for row in table.readings(itertools.islice(inner, left)):
                left = left and left - 1
                unseen = unseen and unseen - table.named({}).keys()
                if unseen and rows is self.files[-1]:  # Every row needs these, so say so at once.
                    self._require(unseen & NAMED.keys())
                if isinstance(row, Row):
                    self._refuse(*row)
                else:
                    yield row
            if not table.plans and left != 0 and not self.again:
                log.warning("%s has no rows", name_of(source))
        self._require(unseen)

    def _require(self, unseen: set[str]) -> None:
        """Refuse a mistyped column, which would otherwise leave its part out of every row."""
        for part in sorted(unseen):
            problem = f"no row has a column {self.named[part]!r}, or a value at that JMESPath"
            raise InputError(printable(f"data.columns.{part}: {problem}; check its spelling"))

    def _conversation(self, reading: Reading) -> Conversation:
        reading.earlier = self.responses.get(str(reading.first("previous")), [])
        found, plan = reading.conversation(), reading.plan
        self.responses.remember(reading, found)
        last = found.messages[-1] if found.messages and not found.unanswered else {"role": ""}
        asks = last["role"] == "tool" or (last["role"] == "user" and last["content"].strip())
        if asks and self.data.answer_last and not plan.layout.finished:
            reading.notes.add(Reason.LAST_QUESTION)
            found = replace(found, answer_last=True)
        for reason in reading.notes:
            self.counts.note(reason, reading.source)
        self.counts.note_columns(reading.entry, plan.name, plan.unread, reading.source)
        entry = reading.cells.get(ENTRY, 0) if self.generated else reading.entry
        if entry or (found.logged and not self.data.learn_once):  # `replace` is slow
            return replace(found, entry=entry, logged=found.logged and self.data.learn_once)
        return found

    def _refuse(self, source: str, problem: Malformed) -> None:
        if not self.data.skip_malformed:
            raise unusable(source, problem) from None
        self.counts.note(Reason.MALFORMED, source)
