"""This module holds the state of one row while it is being read into a conversation."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.fields import Fields, is_filled, nested
from asyncdflash.data.read.names import choose


@dataclass(slots=True)
class Reading:
    """A reading is a row's fields, with what has been found out about them.

    Each step takes what it understands out of `fields`. Whatever is left at the end is unread.
    """

    source: str  # "file, line N"
    entry: int  # which of `data.paths` it came from
    columns: Mapping[str, str]
    unpack_json: bool | None
    fields: Fields = field(default_factory=dict)
    set_aside: Fields = field(default_factory=dict)  # a log's own columns, named like a request's
    reply: Any = None  # a log's reply, out of its envelope
    response_id: str | None = None  # by which a later request may go on from this one
    history: list[Message] = field(default_factory=list)  # the turns that this one goes on from
    wrapped: bool = False  # the request or the reply was in an envelope
    failed: bool = False  # the log says that the request got no reply
    padded: bool = False  # the row has been in a table that filled its gaps with nulls
    notes: set[Reason] = field(default_factory=set)
    # `first_release` tells from these whether release 0.1.0 read the row in the same way.
    spellings: set[str] = field(default_factory=set)  # the names and forms that it used

    def take(self, name: str) -> Any:
        """Remove a column from `fields` and return its value, so that it counts as read."""
        self.spellings.add(name)
        return self.fields.pop(name)

    def filled_parts(self) -> dict[str, str]:
        """Map each part of a conversation to the unread column that has something for it."""
        return choose((name for name, cell in self.fields.items() if is_filled(cell)), self.columns)

    def unpacked(self, value: Any, fits: Callable[[Any], bool], likely: bool) -> Any:
        """Return the structure in a text's JSON, if it `fits` and is meant as such; else the text.

        A prompt or an answer may itself be JSON. Unless `data.unpack_json` says which it is, it
        is structure where that is `likely`, and the guess is counted.
        """
        if not isinstance(value, str) or (inner := nested(value)) is value or not fits(inner):
            return value
        unpack = likely if self.unpack_json is None else self.unpack_json
        if self.unpack_json is None:
            self.notes.add(Reason.JSON_UNPACKED if unpack else Reason.JSON_AS_TEXT)
        if not unpack:
            self.spellings.add("JSON as text")
        return inner if unpack else value
