"""This module decides which layout reads a file's rows, and whether another reading is possible.

A sample of the rows shows what each column holds (`Column`). From that, `plan_for` finds the
likeliest layout and the path of each of its parts (`Plan`). It then asks of each column that it
uses how the row would be read without it. If that other reading is as good, or the column looks
like a name or an id, the user has to choose.
"""

import enum
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from asyncdflash.data.read import layouts
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.layouts import ANSWER, INSIDE, REPLY, Layout, Names
from asyncdflash.data.read.messages import are_choices, chunks_of, is_chat, role_of
from asyncdflash.data.read.row import EMPTY, Fields, nested

Setting = dict[str, str]  # as `data.columns`, in which an empty path leaves a part out


class Holds(enum.Flag):
    """These are the types of a value. `ANSWER` is one message of the assistant."""

    NOTHING, TEXT, NUMBER, NUMBERS, TEXTS, OBJECTS, OBJECT = 0, 1, 2, 4, 8, 16, 32
    JSON = 64  # a string that holds a list, or an object that was cut short
    CHAT, ANSWER, CHOICES, STREAM = 128, 256, 512, 1024
    QUESTION = 2048  # a chat that does not end on an answer


class Wording(enum.IntEnum):
    """This says how much like a conversation's text a column is."""

    ID, NAME, WORDS, SENTENCE = range(4)


_FORMS = {
    # An address, a URL, or one word with a digit in it, such as a count or a time
    Wording.ID: re.compile(r"(?a)([-\w.+]+@[-\w.]+|\w+://\S+|(?=.*\d)[-\w.:/#]+( [\d:.+Z]+)?|)\Z"),
    Wording.SENTENCE: re.compile(r"(?s).*\w.+[.?!:]\W*\Z|(\S+\s+){4}|.*[\u0e00-\U0002ffff]{8}"),
    Wording.NAME: re.compile(r"([-\w.:/]{2,40}|[A-Z][^\W\d]+,?( [A-Z][^\W\d]+){1,2})\Z"),
}
_STRING = Holds.TEXT | Holds.JSON
_MESSAGES = Holds.CHAT | Holds.ANSWER | Holds.OBJECTS | Holds.TEXTS
_FITS = {
    **dict.fromkeys(["messages", "history"], _MESSAGES),
    **dict.fromkeys(["prompt", "system", "answer"], _STRING | _MESSAGES),
    **dict.fromkeys(["reasoning", "text"], _STRING),
    "input": _STRING | Holds.TEXTS | Holds.NUMBER,
    "tools": Holds.OBJECTS | Holds.OBJECT | Holds.TEXTS,
    "tokens": Holds.NUMBERS,
    "segments": Holds.OBJECTS,
}
_ASKING = (*layouts.PROMPT, *layouts.INPUT, *layouts.TEXT)
_ALPACA = {"instruction", "input"}  # Together, either may be a single word.
_REPLIES = {"choices": Holds.CHOICES, "candidates": Holds.CHOICES, "output": Holds.CHAT}


class Column(NamedTuple):
    """This is every type that a column has held, and the best wording of its texts."""

    holds: Holds = Holds.NOTHING
    wording: Wording = Wording.ID

    @property
    def is_worded(self) -> bool:
        """Say whether it has held more than ids and names."""
        return self.wording > Wording.NAME

    def having(self, value: Any) -> "Column":
        """Return the column with one more of its values taken into account."""
        inner = chunks_of(value) or nested(value)
        quoted = Holds.JSON if isinstance(value, str) and type(inner) is list else Holds.NOTHING
        texts = itertools.islice(texts_in(inner), 0 if self.wording == Wording.SENTENCE else 50)
        found = (wording_of(text) for path, text in texts if not path.endswith((".role", ".type")))
        return Column(self.holds | holds(inner) | quoted, max([self.wording, *found]))

    def outranks(self, other: "Column") -> bool:
        """Say whether, beside this column, the other looks like a mere id or name."""
        by_name = other.wording == Wording.NAME and self.wording == Wording.SENTENCE
        return by_name or other.wording == Wording.ID < self.wording


def holds(value: Any) -> Holds:
    """Return the type of a value whose JSON has been parsed."""
    if isinstance(value, str):
        return Holds.JSON if re.match(r'\[?\{\s*"\w+"\s*:', value) else Holds.TEXT
    if isinstance(value, dict):
        kinds = {None: Holds.OBJECT, "assistant": Holds.ANSWER}
        return kinds.get(role_of(value), Holds.CHAT | Holds.QUESTION)
    if not isinstance(value, list):
        return Holds.NUMBER
    if chunks_of(value):
        return Holds.STREAM
    if is_chat(value):
        return Holds.CHAT if role_of(value[-1]) == "assistant" else Holds.CHAT | Holds.QUESTION
    if any(isinstance(item, dict) for item in value):
        return Holds.OBJECTS | Holds.CHOICES if are_choices(value) else Holds.OBJECTS
    return Holds.TEXTS if any(texts_in(value)) else Holds.NUMBERS


def wording_of(text: str) -> Wording:
    """Tell an id from a name, and those from words and from sentences."""
    start = text.strip()[:200]
    return next((one for one, form in _FORMS.items() if form.match(start)), Wording.WORDS)


def texts_in(value: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Yield each string in a value or its JSON, after a dot and its JMESPath expression."""
    if isinstance(value := nested(value), str):
        yield path, value
    for index, item in enumerate(value) if isinstance(value, list) else ():
        yield from texts_in(item, f"{path}[{index}]")
    for key, item in value.items() if isinstance(value, dict) else ():
        plain = key.isascii() and key.isidentifier()
        yield from texts_in(item, f"{path}.{key if plain else json.dumps(key)}")


@dataclass
class Plan:
    """A plan says how to read all of a file's rows that have the same columns."""

    layout: Layout
    root: str = ""  # the object that the layout's paths start from, with a dot
    main: str = ""  # the path of the layout's first part
    parts: dict[str, list[str]] = field(default_factory=dict)  # only inputs have several paths
    facts: dict[str, list[str]] = field(default_factory=dict)
    replied: bool = False  # the answer is an API's reply, and no mere column
    packed: bool = False  # no prompt is plain text, so those in JSON may be messages
    notes: set[Reason] = field(default_factory=set)
    unread: dict[str, str] = field(default_factory=dict)  # with the part that each may be
    readings: list[Setting] = field(default_factory=list)  # for the user to choose from
    refusal: str = ""
    usual: bool = False  # most of the file has it, so to skip its rows is no cure

    @cached_property
    def name(self) -> str:
        """Return the layout's name, with the paths that are read."""
        return f"{self.layout.name} ({', '.join(self.used)})"

    @property
    def answer(self) -> str:
        """Return the path of the answer, or "" if there is none."""
        return self.parts.get("answer", [""])[0]

    @property
    def wrapped(self) -> bool:
        """Say whether the request or the reply stands inside an object, as in a log."""
        return self.replied or self.main in layouts.REQUEST or "." in self.main + self.answer

    @property
    def used(self) -> dict[str, str]:
        """Map each path that is read to its part."""
        return {path: part for part, paths in self.parts.items() for path in paths}

    @property
    def scope(self) -> list[str]:
        """Return the places of what stands beside the request, from the root out to the row."""
        return [f"{outer}." for outer in _outers(self.root)[::-1]] + [""]


def plan_for(cells: Fields, known: dict[str, Column], named: Setting, unpack: bool | None) -> Plan:
    """Plan the reading of a row's cells, from what the file's columns are `known` to hold."""
    notes: set[Reason] = set()
    texts: set[str] = set()
    row, whole = _Columns({}, named), _Columns(known, named)
    for path in filter(known.__contains__, cells):
        if path not in named.values() and not texts.isdisjoint(_outers(path)):
            continue  # It is inside JSON that somebody wrote as a text.
        types, wording = Column() if cells[path] in EMPTY else known[path]
        if types and isinstance(inner := nested(cells[path], "{"), dict):
            text = inner is not cells[path] and whole.is_text(path, cells, unpack, notes)
            types = Holds.TEXT if text else holds(inner)
            texts |= {path} if text else set()
        if path in layouts.TOKENS and Holds.NUMBERS in types:
            wording = Wording.SENTENCE
        elif wording == Wording.NAME and path in _ALPACA and cells.keys() >= _ALPACA:
            wording = Wording.WORDS
        row[path] = Column(types, wording)
    plan = row.bound()
    plan.notes, plan.packed = notes, not row.has(plan.main, Holds.TEXT)
    mains = [path for path in row if _last(path) in layouts.MAIN]
    answers = [path for path in row if _last(path) in (*ANSWER, *REPLY) or row.is_reply(path)]
    for path, part in plan.used.items():
        # One name or id must not hide behind another, so all that could take its place go too.
        peers = mains if path == plan.main else answers if part == "answer" else []
        gone = [path, *(p for p in peers if any(row[q].outranks(row[p]) for q in peers))]
        rest = {p: row[p] for p in row if not any(_within(p, one) for one in gone)}
        other = _Columns(rest, named).bound()
        if part not in named and row.is_doubtful(path, plan, other, cells):
            plan.refusal = f"the column {path!r} may or may not be the {part}"
            plan.readings = _readings(plan, other)
            break
    row.add_facts(plan)
    return plan


class _Columns(dict[str, Column]):
    """These are columns by their paths, and the user's own choices among them."""

    def __init__(self, columns: Mapping[str, Column], named: Setting) -> None:
        super().__init__(columns)
        self.named = named

    def has(self, path: str, types: Holds = ~Holds.NOTHING) -> bool:
        return path in self and bool(self[path].holds & types)

    def find(self, names: Names, places: list[str]) -> list[str]:
        paths = dict.fromkeys(place + name for place in places for name in names)
        return [path for path in paths if self.has(path) and path not in self.named.values()]

    def fits(self, part: str, path: str) -> bool:
        """Say whether a column has the type of a part. A list of ids, or a user's id, has none."""
        types, wording = self[path]
        if wording == Wording.ID and (types == Holds.TEXTS or path == "user"):
            return False
        if part == "messages" and not self[path].is_worded:
            return Holds.CHAT in types
        numeric = part == "answer" and _last(path) in layouts.MAY_BE_A_NUMBER
        return bool(types & _FITS[part]) or (numeric and Holds.NUMBER in types)

    def is_reply(self, path: str) -> bool:
        """Say whether a column has the shape of an API's reply, which other values seldom have."""
        if path == "content":  # Anthropic's reply, merged into its request
            said = self.has(path, Holds.OBJECTS) or self[path].is_worded
            return said and ("stop_reason" in self or "role" in self)
        if path in ANSWER and f"{path}.stop_reason" not in self:  # It may hold mere messages.
            return self.has(path, Holds.STREAM)
        return self.has(path, Holds.STREAM | Holds.ANSWER | _REPLIES.get(_last(path), Holds.ANSWER))

    def is_text(self, path: str, cells: Fields, unpack: bool | None, notes: set[Reason]) -> bool:
        """Say whether the object in a string is text, and no request or reply of a log."""
        api = Holds.CHAT | Holds.ANSWER | Holds.CHOICES
        inside = [p for p in self if _within(p, path)]
        wraps = any(self.has(p, api) or p == f"{path}.model" for p in inside)
        wraps |= path in layouts.INPUT and f"{path}.messages" in self  # of an unknown kind
        if _last(path) not in (*_ASKING, *ANSWER, *layouts.SYSTEM, "user"):
            return _last(path) in REPLY and not wraps
        if wraps and unpack is None:
            prompts = cells.keys() & _ASKING
            plain = any(self.has(p, Holds.TEXT) and self[p].is_worded for p in prompts)
            unpack = not plain or any(self.has(p, Holds.CHAT) for p in cells if p not in inside)
            notes.add(Reason.JSON_UNPACKED if unpack else Reason.JSON_AS_TEXT)
        return not (wraps and unpack)

    def bound(self) -> Plan:
        """Return the likeliest layout for these columns, with the path of each of its parts."""
        plan = self._likeliest()
        for part, names in [*plan.layout.parts.items()][1:]:
            if part == "answer":
                paths = self._answers(plan)
                plan.replied = any(map(self.is_reply, paths[:1]))
            elif part in self.named:
                paths = [*filter(self.has, [self.named[part]])]
            else:
                near = self.find(names, [plan.root] if part in ("input", "text") else plan.scope)
                # Sentences of the wrong type make the row malformed; to drop them would misread it.
                paths = [p for p in near if self.fits(part, p) or self[p].wording > Wording.WORDS]
            if paths := [path for path in paths if path != plan.main]:
                plan.parts[part] = paths if part == "input" else paths[:1]
        return plan

    def _likeliest(self) -> Plan:
        """Prefer the row's messages, then a logged request, other columns, and other objects."""
        within = ""
        found: list[tuple[int, int, Plan]] = []
        for part in filter(self.named.get, layouts.NAMED):
            if self.has(path := self.named[part]) and not self.has(path, Holds.OBJECT):
                return Plan(layouts.NAMED[part], _root(path), path, {part: [path]})
            within = f"{path}."
        roots = [r for r in map(_root, self) if r.startswith(within)]
        for root in (r for r in dict.fromkeys(roots) if not layouts.NO_REQUEST.search(r)):
            for layout in (one for one in layouts.LAYOUTS if one.wrappable or not root):
                needs = [root + name for name in layout.needs]
                if layout.needs is ANSWER:
                    given = (*needs, self.named.get("answer", ""))
                    needs = [path for path in given if path in self and self.fits("answer", path)]
                if layout.needs and self.keys().isdisjoint(needs):
                    continue
                part, names = next(iter(layout.parts.items()))
                for path in (p for p in self.find(names, [root]) if self.fits(part, p)):
                    chat = self.has(path, Holds.CHAT)
                    whole = (chat or f"{root}model" in self) and layouts.A_REQUEST.search(root)
                    if chat or part != "messages" or not (root or layout.needs):
                        rank = 1 if whole else 3 if root else 0 if part == "messages" else 2
                        found.append((rank, len(found), Plan(layout, root, path, {part: [path]})))
        return min(found)[2] if found else Plan(layouts.ANSWER_ALONE)

    def _answers(self, plan: Plan) -> list[str]:
        """Return the columns that may be the answer: replies first, and those with no text last."""
        if (given := self.named.get("answer")) is not None:
            replies = [path for path in self if _within(path, given) and self.is_reply(path)]
            return replies or [given] * (given in self)
        logged, ranks = plan.wrapped or not plan.main, {}
        names = plan.layout.parts["answer"] + (REPLY if logged else ())
        if self.has(plan.main, Holds.CHAT) and not self.has(plan.main, Holds.QUESTION):
            names = ()  # The chats have their answers, so any other is a copy or a reference.
        for path in (p for p in self if "rejected" not in p and p not in self.named.values()):
            words = path.removeprefix(next(filter(path.startswith, plan.scope))).split(".")
            usual, fits = {*words} <= INSIDE, self.fits("answer", path)
            if self.is_reply(path) and (usual or logged) and not _within(path, plan.main):
                ranks[path] = 0 if usual else 2, len(words)
            elif usual and words[0] in names and (fits or self[path].holds in Holds.OBJECT):
                ranks[path] = 1 if fits else 3, names.index(words[0])
        return sorted(ranks, key=ranks.__getitem__)

    def is_doubtful(self, path: str, plan: Plan, other: Plan, cells: Fields) -> bool:
        """Say whether the `other` plan, which does without a column, may be the one meant."""
        part, column = plan.used[path], self[path]
        rival = other.main if path == plan.main else other.parts.get(part, [""])[0]
        rival = rival if rival not in plan.used and self.has(rival) else ""
        if path == plan.main and self.has(path, Holds.CHAT):  # Only a second chat can rival one.
            requests = {bool(layouts.A_REQUEST.search(one.root)) for one in (plan, other)}
            twins = plan.root and other.root and len(requests) == 1 and self.has(rival, Holds.CHAT)
            return bool(twins) and cells[path] != cells[rival]
        answered = other.replied or self.has(other.answer, Holds.CHAT)
        if part == "tokens":
            return answered or bool(other.answer and other.main) or self.has(rival, Holds.CHAT)
        exact = part == "tools" or (part == "answer" and self.is_reply(path))
        if exact or not column.holds or (path != plan.main and _within(path, plan.root[:-1])):
            return False
        if part == "answer" and (_last(path), _last(rival)) == ("answer", "solution"):
            return False  # A problem's answer may be as short as an id.
        if path == "user" and "assistant" not in self:
            return bool(other.main) or column.wording < Wording.SENTENCE
        # Beside any of these that has more of a text, the column may be a mere name or id.
        beside = [rival, plan.main] if part != "answer" or plan.main in layouts.TEXT else [rival]
        beside += [p for p in self if p not in plan.used] if path == "user" else []
        beside += plan.parts.get("input", []) if path == plan.main else []
        beside += [other.answer] if answered else []
        if any(self[p].outranks(column) for p in beside if p):
            return True
        if not rival or part not in ("prompt", "answer"):
            return False
        if rival in layouts.TEXT and "answer" not in plan.parts:
            return True  # The text could be the answer, or the whole.
        # Of two prompts or two answers, the second gives way if it is a copy or a label.
        shorter, longer = sorted((repr(cells[p]).strip("'\" ") for p in (path, rival)), key=len)
        minor = column.is_worded and not self[rival].is_worded
        return not (shorter in longer or minor or _last(rival) in layouts.SECONDARY)

    def add_facts(self, plan: Plan) -> None:
        """Find what a log says about its request and its reply, and the columns left unread."""
        # A reply's facts stand in any object on the way to it, or in one that holds only an error.
        wrappers = (*ANSWER, *REPLY, "body")
        around = [path for path in self if _within(plan.answer, path) or _last(path) in wrappers]
        places = [f"{path}." for path in around[::-1]] + plan.scope
        for facts, where in ((layouts.OF_THE_REQUEST, plan.scope), (layouts.OF_THE_REPLY, places)):
            found = {fact: self.find(names, where) for fact, names in facts.items()}
            plan.facts |= {fact: paths for fact, paths in found.items() if paths}
        # Beside a prompt with no answer, any text may be the answer.
        lone = "prompt" in plan.parts and not (plan.answer or plan.wrapped)
        read = {path.partition(".")[0] for path in (*plan.used, *plan.layout.needs)}
        for path in (p for p in self if "." not in p and not layouts.BOOKKEEPING.fullmatch(p)):
            text = self.has(path, Holds.TEXT) and (lone or path in layouts.PART)
            text |= lone and path in ANSWER and self.has(path, Holds.NUMBER)
            if path not in (*read, *layouts.MEDIA) and (text or self[path].is_worded):
                plan.unread[path] = "answer" if lone else layouts.PART.get(path, "")


def _readings(plan: Plan, other: Plan) -> list[Setting]:
    """Return the setting for each of two plans, and for one that uses the columns of both."""
    first, second = ({part: paths[0] for part, paths in one.parts.items()} for one in (plan, other))
    if plan.layout is other.layout and plan.main == other.main:
        part = next(part for part in first if plan.parts[part] != other.parts.get(part))
        return [{part: first[part]}, {part: second.get(part, "")}]
    both = {**first, "input" if "answer" in first else "answer": other.main}
    mixed = "prompt" in first and "messages" not in second and other.main not in plan.used
    return [first, second, both][: 1 if not other.main else 3 if mixed else 2]


def _last(path: str) -> str:
    return path.rpartition(".")[2]


def _root(path: str) -> str:
    return path[: path.rfind(".") + 1]


def _within(path: str, outer: str) -> bool:
    return f"{path}.".startswith(f"{outer}.")


def _outers(path: str) -> list[str]:
    return [path[:at] for at, character in enumerate(path) if character == "."]
