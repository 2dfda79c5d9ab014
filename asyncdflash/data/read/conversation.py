"""This module defines the one form that every layout of a row is read into.

An answer that the target wrote keeps its token ids. In memory they are a field of the message. In a
file they are a column of the row, so that `messages` stays as other tools expect it, and a checksum
ties each entry to its answer's text.
"""

import re
import zlib
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import orjson

from asyncdflash.data.read.images import in_parts
from asyncdflash.data.read.row import Malformed

Message = dict[str, Any]
ENTRY = "data_entry"  # the field of `generate`'s rows that keeps `Conversation.entry`
WRITTEN = "answer_tokens"  # the field, and the column, with the token ids of answers
_IDS_FORMAT = 1
OPEN, CLOSE = "<think>", "</think>"
_IN_A_SENTENCE = re.compile(r"""\S[ \t]+\Z|[`'"(\[\u2018\u201c]\Z""")


class Pieces(NamedTuple):
    """Pieces make a sequence that needs no chat template. Each is supervised or not."""

    values: list[Any]  # all token ids, or all texts
    supervised: list[bool]

    @property
    def are_tokens(self) -> bool:
        """Say whether the pieces are token ids."""
        return isinstance(self.values[0], int)


@dataclass(frozen=True)
class Conversation:
    """A conversation is OpenAI-style messages, plain text, or the pieces of a finished sequence.

    A message has `role` (system, user, assistant or tool) and a string `content`, and may have
    `reasoning_content`, `tool_calls`, `tool_call_id` and `name`. An assistant message with
    `finish_reason: "length"` was cut off, so the tokens that would close it are not learned, and
    one with `weight: 0` is context only. An answer may also have its ids, under `WRITTEN`. An
    image is a marker in the content, as `images` explains.
    """

    messages: list[Message]
    source: str  # "file, line N", for error messages
    tools: list[dict[str, Any]] | None = None
    text: str | None = None  # beside token ids, it is what they should spell
    pieces: Pieces | None = None
    options: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template
    entry: int = 0  # which of `data.paths` it came from
    logged: bool = False  # it is one request of a log, so another row may go on with this chat
    answer_last: bool = False  # it has answers, and ends on a turn that the target is to answer
    served: dict[str, Any] | None = field(default=None, compare=False)  # for `data.traffic`

    @property
    def verbatim(self) -> bool:
        """Say whether it is learned as it stands, with no chat template."""
        return self.text is not None or self.pieces is not None

    @property
    def unanswered(self) -> bool:
        """Say whether the target must write an answer before this can be learned."""
        return self.answer_last or (
            not self.verbatim and all(m["role"] != "assistant" for m in self.messages)
        )

    def opening(self, last_turn: bool = False) -> list[Message]:
        """Return the turns before the first answer, or the last. A greeting is no answer."""
        roles = [message["role"] for message in self.messages]
        if "user" not in roles:
            return []
        asked = roles.index("user")
        if last_turn:
            return self.messages[: max(i for i, r in enumerate(roles) if r != "assistant") + 1]
        answered = "assistant" in roles[asked:]
        return self.messages[: roles.index("assistant", asked) if answered else asked + 1]

    def as_row(self) -> dict[str, Any]:
        """Return a row that is read back as this conversation."""
        text = {} if self.text is None else {"text": self.text}
        if self.pieces and self.pieces.are_tokens:
            mask = list(map(int, self.pieces.supervised))
            return {"input_ids": self.pieces.values, "loss_mask": mask, **text}
        if self.pieces:
            pairs = zip(*self.pieces, strict=True)
            return {"segments": [{"text": piece, "label": label} for piece, label in pairs]}
        answers = [message[WRITTEN] for message in self.messages if WRITTEN in message]
        ids = answers and {"format": _IDS_FORMAT, "answers": answers}
        extras = {WRITTEN: ids, "tools": self.tools, "chat_template_kwargs": self.options}
        messages = [in_parts(without_ids(message)) for message in self.messages]
        return text or {"messages": messages} | {k: v for k, v in extras.items() if v}


def is_learned(message: Message) -> bool:
    """Say whether a message is the assistant's, and is not marked as context only."""
    return message["role"] == "assistant" and message.get("weight") != 0


def reasoning_end(message: Message) -> int:
    """Return how many characters at the start of the content are reasoning, with its tags.

    The rest is plain text, whatever tags it holds.
    """
    content = message["content"]
    if message.get("reasoning_content") or "think>" not in content:
        return 0
    before, closed, after = content.partition(CLOSE)
    if content.lstrip().startswith(OPEN):
        cut = message.get("finish_reason") == "length"
        mentioned = not (closed or cut) and content.lstrip().startswith(f"{OPEN} ")
        return 0 if mentioned else len(before + closed)
    # Where the prompt opens the reasoning, the answer has only the closing tag.
    in_a_sentence = _IN_A_SENTENCE.search(before[-80:]) and not after.startswith("\n\n")
    if not closed or OPEN in before or before.count("```") % 2 or in_a_sentence:
        return 0
    return len(before + closed)


def with_ids(
    message: Message, ids: list[int], thinking: bool | None, vocabulary: str | None = None
) -> Message:
    """Return an answer with the ids that the target wrote for it, including any stop token.

    `thinking` is the `data.thinking` of its prompt. `vocabulary` names the tokenizer, if known.
    """
    about = {"thinking": thinking, "vocabulary": vocabulary}
    known = {key: value for key, value in about.items() if value is not None}
    return message | {WRITTEN: {"check": _check(message, ids), **known, "ids": ids}}


def without_ids(message: Message) -> Message:
    """Return a message as it would be with its text alone."""
    return {key: value for key, value in message.items() if key != WRITTEN}


def attach_ids(column: Any, messages: list[Message]) -> bool:
    """Give each answer its entry of the column. Return whether every entry found its answer."""
    try:
        if column["format"] > _IDS_FORMAT:
            raise Malformed(f"{WRITTEN} has format {column['format']}; upgrade asyncdflash")
        left = list(column["answers"])
        for message in (message for message in messages if message["role"] == "assistant"):
            for entry in left:
                if entry["ids"] and entry["check"] == _check(message, entry["ids"]):
                    message[WRITTEN] = entry
                    left.remove(entry)
                    break
    except (KeyError, TypeError):
        raise Malformed(f"{WRITTEN} is not as `generate` wrote it; remove it") from None
    return not left


def _check(message: Message, ids: list[int]) -> int:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    parts = [message["content"], message.get("reasoning_content") or "", calls, ids]
    return zlib.crc32(orjson.dumps([*parts, message.get("finish_reason") == "length"]))
