"""This module reads the user's data as a stream of conversations.

A pass goes through the files. Each gives rows (`sources`), and is a table, for which a sample of
the rows decides the layout (`recognise`), or else the refusal that is worded here. Each row is then
put together from its parts (`messages`), with any other rows of a log that belong to it
(`assemble`).
"""

import itertools
import logging
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import jmespath

from asyncdflash.config import DataConfig
from asyncdflash.data.read import layouts
from asyncdflash.data.read.assemble import (
    Reading,
    Responses,
    learned_once,
    switch_of,
    with_halves_joined,
)
from asyncdflash.data.read.conversation import ENTRY, Conversation
from asyncdflash.data.read.counts import UNSEEN, Counts, Reason, Skipped
from asyncdflash.data.read.images import Album, markers_in
from asyncdflash.data.read.messages import is_chat, role_of
from asyncdflash.data.read.recognise import (
    Column,
    Plan,
    Setting,
    Wording,
    plan_for,
    texts_in,
    wording_of,
)
from asyncdflash.data.read.row import (
    EMPTY,
    Fields,
    Malformed,
    Row,
    cells_of,
    nested,
    plain_name,
    size_of,
    unusable,
)
from asyncdflash.data.read.sources import find_sources, name_of, rows_of
from asyncdflash.errors import InputError, printable
from asyncdflash.files import expanded

log = logging.getLogger(__name__)

_Shape = tuple[tuple[str, bool], ...]
_SAMPLE_ROWS, _SAMPLE_CHARACTERS, _MOST_PLANS = 1000, 2**22, 1024
# Rows may be skipped for their media up to this share or this number, whichever is more.
_UNSEEN_SHARE, _UNSEEN_ROWS = 0.05, 2


def read_conversations(
    data: DataConfig, counts: Counts | None, generated: bool = False
) -> Iterator[Conversation]:
    """Return the data's conversations as a stream. A bad path fails at once.

    Rows that are skipped or cut are noted in `counts`; with none, nothing is logged either. Set
    `generated` for the answers that were written for this run, whose rows name their source.
    """
    first, again = _Pass(data, counts, generated), lambda: _Pass(data, None).conversations()
    return learned_once(first.conversations(), again, first.counts)


def first_rows(data: DataConfig, path: str, most: int) -> Iterator[Conversation]:
    """Sample the start of one source. Whatever reads all the data says what is wrong with it."""
    limit, found = min(data.limit or most, most), False
    start = data.changed(paths=[path], limit=limit, learn_once=False, skip_malformed=True)
    with suppress(InputError):
        for conversation in read_conversations(start, None):
            found = True
            yield conversation
    if data.columns and not found:  # They may be another source's.
        yield from first_rows(data.changed(columns={}), path, most)


class _Pass:
    """A pass reads the data once, from its first row to its last."""

    def __init__(self, data: DataConfig, counts: Counts | None, generated: bool = False) -> None:
        self.data, self.generated, sources = data, generated, find_sources(data.paths)
        self.counts, self.quiet = counts or Counts(), counts is None
        if (others := sources.left_out) and not self.quiet:
            first = name_of(others[0])
            log.info("not read, as not named like data: %d files (first: %s)", len(others), first)
        parts = layouts.PART | {part: part for part in layouts.PARTS}
        for key in (key for key in data.columns if plain_name(key) not in parts):
            known = ", ".join(layouts.PARTS)
            raise InputError(f"unknown key data.columns.{key}; the parts are {known}")
        self.named = {parts[plain_name(key)]: path for key, path in data.columns.items()}
        self.responses = Responses()
        prompts = data.rewrites and "text" not in self.named.values()
        self.files = [
            (entry, source, rows_of(source, self.named.values(), "prompt" if prompts else "text"))
            for entry, source in zip(sources.entries, sources.found, strict=True)
        ]

    def conversations(self) -> Iterator[Conversation]:
        """Yield the conversation of each usable row, and count what happens to the others."""
        rows = 0
        for reading in with_halves_joined(self._readings()):
            rows += 1
            try:
                conversation = self._conversation(reading)
            except Skipped as skipped:
                self.counts.note(skipped.args[0], reading.source)
            except Malformed as problem:
                if reading.plan.usual and str(problem) == reading.plan.refusal:
                    raise InputError(printable(f"{reading.source}: {problem}")) from None
                if not self.data.skip_malformed:
                    raise unusable(reading.source, problem) from None
                self.counts.note(Reason.MALFORMED, reading.source)
            else:
                yield conversation
        if (unseen := self.counts.unseen) > max(_UNSEEN_ROWS, _UNSEEN_SHARE * rows):
            why = Counts(reasons={k: v for k, v in self.counts.reasons.items() if k in UNSEEN})
            raise InputError(
                f"the target cannot be given the images, audio or files of {unseen:,} of {rows:,} "
                "rows, and would answer them blind:\n  "
                + "\n  ".join(why.lines()[1:])
                + "\nMend or remove those rows, or use the text alone with --set data.images=false"
            )

    def _readings(self) -> Iterator[Reading]:
        left, unseen = self.data.limit, {*self.named}
        named = [expanded(self.data.image_folder)] if self.data.image_folder else []
        for entry, source, rows in self.files:
            beside = [source.absolute().parent] if isinstance(source, Path) else []
            folders = [folder.resolve() for folder in named + beside]
            table = _Table(self.named, self.data.unpack_json, entry)
            inner = itertools.chain.from_iterable(map(table.rows_inside, rows))
            for row in table.readings(itertools.islice(inner, left)):
                left = left and left - 1
                row.images, row.album = self.data.images, Album(folders)
                unseen = unseen and unseen - table.named({}).keys()
                if unseen and rows is self.files[-1][2]:  # Every row needs these: say so at once.
                    self._require(unseen & layouts.NAMED.keys())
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
        if self.data.images:
            self.counts.images += len(markers_in(found.messages))
        for reason in reading.notes:
            self.counts.note(reason, reading.source)
        self.counts.note_columns(reading.entry, plan.name, plan.unread, reading.source)
        entry = reading.cells.get(ENTRY, 0) if self.generated else reading.entry
        if entry or (found.logged and not self.data.learn_once):  # `replace` is slow
            return replace(found, entry=entry, logged=found.logged and self.data.learn_once)
        return found


class _Table:
    """A table is one file. All its rows that have the same columns are read in the same way."""

    def __init__(self, setting: Setting, unpack_json: bool | None, entry: int) -> None:
        self.setting, self.unpack_json, self.entry = setting, unpack_json, entry
        self.spare: set[str] = set()  # columns that have given way to another as the prompt
        self.known: dict[str, Column] = {}
        self.plans: dict[_Shape, Plan] = {}
        self.names = layouts.NAMES | {plain_name(p).split(".")[-1] for p in setting.values()}

    def named(self, more: Setting) -> Setting:
        """Return the path of each part that the user named, if this file has it."""
        named: Setting = {}
        for part, given in {**self.setting, **more}.items():
            for path in (f"<{part}>", plain_name(given)):  # The first is an expression's value.
                named |= {part: path} if path in self.known or not path else {}
        return named

    def rows_inside(self, row: Row) -> list[Row]:
        """Return the rows in `{"data": [...]}` or in a table by column or by id; else the row."""
        value, inner = row.value if isinstance(row.value, dict) else {}, None
        lists = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
        objects = value and all(isinstance(v, dict) and v for v in value.values())
        if objects and all(all(map(str.isdigit, cells)) for cells in value.values()):
            indices = next(iter(value.values()))
            inner = [{name: cells.get(i) for name, cells in value.items()} for i in indices]
        elif names := layouts.ROWS_INSIDE.keys() & value.keys():
            inner = jmespath.search(layouts.ROWS_INSIDE[min(names)], value)
        elif objects and len(value) > 1 and not any(plain_name(n) in layouts.NAMES for n in value):
            alike = layouts.OF_A_ROW.intersection(*(map(plain_name, v) for v in value.values()))
            inner = [*value.values()] if alike else None
        elif len(lists) == 1 and layouts.OF_A_ROW.isdisjoint(map(plain_name, value)):
            with suppress(Malformed):  # That is said when the row is read.
                inner = lists[0] if self._wraps(value, lists[0]) else None
        return [Row(f"{row.source}, item {n}", v) for n, v in enumerate(inner or (), 1)] or [row]

    def _wraps(self, value: Fields, items: list[Any]) -> bool:
        """Say whether an object only wraps a list of rows, and has no request deeper inside."""
        cells = self._cells(value)
        rows = not layouts.OF_A_ROW.isdisjoint(map(plain_name, items[0]))
        asked = [cells[path] for path in cells if path.split(".")[-1] in layouts.OF_A_ROW]
        asks = any(map(is_chat, map(nested, asked))) if rows else bool(asked)
        named = any(f"<{k}>" in cells or plain_name(v) in cells for k, v in self.setting.items())
        return not (asks or named or is_chat(items))

    def readings(self, rows: Iterable[Row]) -> Iterator[Reading]:
        """Yield the reading of each row. Rows are held in samples, to see what their cells hold."""
        sample: list[tuple[Row, Fields]] = []
        size = 0
        for row in rows:
            try:
                size += size_of(row.value)
                sample.append((row, self._cells(nested(row.value))))
            except Malformed as problem:
                sample.append((Row(row.source, problem), {}))
            if len(sample) == _SAMPLE_ROWS or size > _SAMPLE_CHARACTERS:
                yield from self._read(sample)
                sample, size = [], 0
        yield from self._read(sample)

    def _cells(self, row: Any) -> Fields:
        if not isinstance(row, dict | list):
            problem = f'a row should be an object such as {{"prompt": ...}}, not {row!r:.60}'
            raise row if isinstance(row, Malformed) else Malformed(problem)
        cells = cells_of({"messages": row} if isinstance(row, list) else row)
        for part, expression in self.setting.items():
            if expression and plain_name(expression) not in cells:
                cells |= cells_of({f"<{part}>": _value(row, expression)})
        return cells

    def _read(self, sample: list[tuple[Row, Fields]]) -> Iterator[Reading]:
        """Read some rows. If any has a new set of columns, first see what all their cells hold."""
        first, shapes = not self.plans, [self._shape(cells) for _, cells in sample]
        if len(self.plans) > _MOST_PLANS:
            self.plans.clear()
        if not self.plans.keys() >= {*shapes}:
            for (_, cells), shape in zip(sample, shapes, strict=True):
                self._survey(cells, shape)
            for shape, count in Counter(shapes).most_common():
                if shape not in self.plans:
                    self.plans[shape] = self._plan(*sample[shapes.index(shape)])
                    self.plans[shape].usual = first and 2 * count > len(shapes)
        for (row, cells), shape in zip(sample, shapes, strict=True):
            reading = Reading(row.source, self.entry, cells, self.plans[shape], self.unpack_json)
            reading.problem = row.value if isinstance(row.value, Malformed) else None
            yield reading

    def _shape(self, cells: Fields) -> _Shape:
        """Return the paths that can change a row's plan, and whether each is empty."""
        paths = (p for p in cells if "." not in p or p.rpartition(".")[2] in self.names)
        return tuple((path, cells[path] in EMPTY) for path in paths)

    def _survey(self, cells: Fields, shape: _Shape) -> None:
        for path, empty in shape:
            column = self.known.setdefault(path, Column())
            with suppress(Malformed):  # That is said when the row is read.
                switch = path in layouts.REASONING and bool(switch_of(cells[path]))
                self.known[path] = column if empty else column.having(switch or cells[path])

    def _plan(self, row: Row, cells: Fields) -> Plan:
        plan = plan_for(cells, self.known, self.named({}), self.unpack_json)
        if plan.main in self.spare:  # It does not stand in where the prompt is missing.
            return self._plan(row, cells | {plan.main: ""})
        self.spare |= {*plan.unread} & {*layouts.PROMPT} if plan.main in layouts.PROMPT else set()
        plan.refusal = self._refusal(plan, row.value, cells)
        return plan

    def _refusal(self, plan: Plan, row: Any, cells: Fields) -> str:
        """Show what each reading would give. For a row with none, show where it has text."""
        if plan.layout.name == "plain text" and role_of(row) in ("system", "user", "assistant"):
            return (
                'the row is a single message. Group each chat as {"messages": [...]}, or learn '
                f"the rows as plain text with {_options({'text': plan.main})}"
            )
        if not plan.readings and not plan.main:
            if plan.replied and "batch" in plan.facts:
                return "the row is a reply with no request; add the file that has the requests"
            if not cells or any(cells[name] in EMPTY for name in layouts.MAIN & cells.keys()):
                return "the row has an answer but its prompt is empty" if plan.parts else ""
            return _unknown(nested(row))
        lines = [f"{plan.refusal}. Choose a reading:"] if plan.readings else []
        for setting in plan.readings:
            lines.append(f"  {_options(setting)}")
            with suppress(Malformed, Skipped):  # If that leaves another choice, it is put then.
                chosen = plan_for(cells, self.known, self.named(setting), self.unpack_json)
                found = Reading("", 0, cells, chosen, self.unpack_json).conversation()
                turns = found.messages[:4] or [{"role": "text", "content": found.text}]
                lines += [f"      {turn['role']}: {turn['content']!r:.150}" for turn in turns]
        return "\n".join(lines)


def _unknown(row: Any) -> str:
    """List the paths of a row that hold text, with a line of settings to begin from."""
    texts = {path.removeprefix("."): text for path, text in texts_in(row)} or {"PATH": ""}
    best = sorted(texts, key=lambda path: (wording_of(texts[path]), len(texts[path])))[::-1][:12]
    worded = [p for p in texts if p in best[:2] and wording_of(texts[p]) > Wording.NAME]
    setting = dict(zip(("prompt", "answer"), worded or best[:1], strict=False))
    if is_chat(_value(row, turns := best[0].rpartition("[")[0])):
        setting = {"messages": turns}
    listing = "".join(f"\n  {path}: {texts[path]!r:.70}" for path in texts if path in best)
    return (
        f"the row has no known layout. These paths hold text:{listing}\n"
        f"Name the part that each is, as in:\n  {_options(setting)}\n"
        f"or learn one as plain text with {_options({'text': best[0]})}"
    )


def _options(setting: Setting) -> str:
    return " ".join(f"--set {shlex.quote(f'data.columns.{k}={v}')}" for k, v in setting.items())


def _opened(row: Any) -> Any:
    if isinstance(row := nested(row), dict):
        return {key: _opened(cell) for key, cell in row.items()}
    return [*map(_opened, row)] if isinstance(row, list) else row


def _value(row: Any, expression: str) -> Any:
    """Evaluate a JMESPath expression, if need be in the JSON that the row's cells hold."""
    with suppress(jmespath.exceptions.JMESPathError, Malformed):
        found = jmespath.search(expression, row)
        return jmespath.search(expression, _opened(row)) if found is None else found
    return None
