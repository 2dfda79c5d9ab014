"""This module finds out what each column of a file holds, from a sample of its rows."""

import enum
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from asyncdflash.data.read.messages import is_chat, role_of
from asyncdflash.data.read.replies import are_choices, chunks_of
from asyncdflash.data.read.row import nested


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
