"""This module keeps an answer's token ids beside its text, and tells whether they still belong.

In memory, the ids are a field of the message. In a file they are a column of the row, so that
`messages` stays as other tools expect it. A checksum ties each entry to its answer's text.
"""

import zlib
from typing import Any

import orjson

from asyncdflash.data.read.row import Malformed

WRITTEN = "answer_tokens"  # names both the field and the column
FORMAT = 1

_Message = dict[str, Any]


def with_ids(
    message: _Message, ids: list[int], thinking: bool | None, vocabulary: str | None = None
) -> _Message:
    """Return an answer with the ids that the target wrote for it, including any stop token.

    `thinking` is the `data.thinking` of its prompt. `vocabulary` names the tokenizer, if known.
    """
    about = {"thinking": thinking, "vocabulary": vocabulary}
    known = {key: value for key, value in about.items() if value is not None}
    return message | {WRITTEN: {"check": _check(message, ids), **known, "ids": ids}}


def without_ids(message: _Message) -> _Message:
    """Return a message as it would be with its text alone."""
    return {key: value for key, value in message.items() if key != WRITTEN}


def as_columns(messages: list[_Message]) -> dict[str, Any]:
    """Return the columns of a row that holds these messages."""
    answers = [message[WRITTEN] for message in messages if WRITTEN in message]
    ids = {WRITTEN: {"format": FORMAT, "answers": answers}} if answers else {}
    return {"messages": [*map(without_ids, messages)], **ids}


def attach(column: Any, messages: list[_Message]) -> bool:
    """Give each answer its entry of the column. Return whether every entry found its answer."""
    try:
        if column["format"] > FORMAT:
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


def _check(message: _Message, ids: list[int]) -> int:
    calls = [call["function"] for call in message.get("tool_calls", ())]
    parts = [message["content"], message.get("reasoning_content") or "", calls, ids]
    return zlib.crc32(orjson.dumps([*parts, message.get("finish_reason") == "length"]))
