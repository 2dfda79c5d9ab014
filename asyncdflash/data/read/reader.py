"""This module reads the user's data as a stream of conversations.

Each file gives rows (`formats`). A sample of them decides which of the `layouts` they have
(`table`, `recognise`), and each is then put together from its parts (`assemble`, `messages`).
Last, the rows of a log that belong together are joined, or learned only once (`logs`).
"""

import itertools
import logging
from collections.abc import Iterator
from dataclasses import replace

from asyncdflash.config import DataConfig
from asyncdflash.data.read.assemble import Reading, Skipped
from asyncdflash.data.read.conversation import ENTRY, Conversation
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.formats import rows_of
from asyncdflash.data.read.layouts import NAMED, PART, PARTS
from asyncdflash.data.read.logs import Responses, learned_once, with_halves_joined
from asyncdflash.data.read.row import Malformed, Row, plain_name, unusable
from asyncdflash.data.read.sources import find_sources, name_of
from asyncdflash.data.read.table import Table
from asyncdflash.errors import InputError, printable

log = logging.getLogger(__name__)


def read_conversations(
    data: DataConfig, counts: Counts | None, generated: bool = False
) -> Iterator[Conversation]:
    """Return the data's conversations as a stream. A bad path fails at once.

    Rows that are skipped or cut are noted in `counts`; with none, nothing is logged either. Set
    `generated` for the answers that were written for this run, whose rows name their source.
    """
    first, again = _Pass(data, counts, generated), lambda: _Pass(data, None).conversations()
    return learned_once(first.conversations(), again, first.counts)


class _Pass:
    """A pass reads the data once, from its first row to its last."""

    def __init__(self, data: DataConfig, counts: Counts | None, generated: bool = False) -> None:
        self.data, self.generated, sources = data, generated, find_sources(data.paths)
        self.counts, self.quiet = counts or Counts(), counts is None
        if (others := sources.left_out) and not self.quiet:
            first = name_of(others[0])
            log.info("not read, as not named like data: %d files (first: %s)", len(others), first)
        parts = PART | {part: part for part in PARTS}
        for key in (key for key in data.columns if plain_name(key) not in parts):
            raise InputError(f"unknown key data.columns.{key}; the parts are {', '.join(PARTS)}")
        self.named = {parts[plain_name(key)]: path for key, path in data.columns.items()}
        self.responses = Responses()
        line_is = (
            "prompt" if data.regenerate is True and "text" not in self.named.values() else "text"
        )
        self.files = [
            (entry, source, rows_of(source, self.named.values(), line_is))
            for entry, source in zip(sources.entries, sources.found, strict=True)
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
        for entry, source, rows in self.files:
            table = Table(self.named, self.data.unpack_json, entry)
            inner = itertools.chain.from_iterable(map(table.rows_inside, rows))
            for row in table.readings(itertools.islice(inner, left)):
                left = left and left - 1
                unseen = unseen and unseen - table.named({}).keys()
                if unseen and rows is self.files[-1][2]:  # Every row needs these: say so at once.
                    self._require(unseen & NAMED.keys())
                if isinstance(row, Row):
                    self._refuse(*row)
                else:
                    yield row
            if not table.plans and left != 0 and not self.quiet:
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
