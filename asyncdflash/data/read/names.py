"""This module lists the names of each part of a conversation, and picks a row's column for it."""

import functools
import re
from collections.abc import Mapping
from typing import Any

from asyncdflash.base.errors import InputError
from asyncdflash.data.read.fields import plain_name

# Where a row has several names for one part, the first wins.
NAMES = {
    "messages": (
        *("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
        *("chosen_messages", "prompt_messages", "input_messages", "request_messages"),
    ),
    "prompt": (
        *("instruction", "prompt", "question", "problem", "query", "turns", "user", "human"),
        "message_1",
    ),
    "input": ("input", "context", "inputs", "article"),
    "answer": (
        *("output", "completion", "response", "answer", "solution", "chosen"),
        *("assistant", "outputs", "target", "targets"),
        *("reply", "generation", "completion_message", "output_messages", "message_2"),
    ),
    "system": ("system", "system_prompt", "system_message", "instructions", "system_instructions"),
    "history": ("history",),
    "reasoning": ("reasoning_content", "reasoning", "thinking"),
    "tools": ("tools", "functions"),
    "text": ("text", "content"),
    "tokens": ("input_ids", "token_ids"),
    "segments": ("segments",),
}
PART = {name: part for part, names in NAMES.items() for name in names}
ASKING = ("messages", "prompt", "input")
MAIN = (*ASKING, "text", "tokens", "segments")  # a row needs one of these

# What a log calls the whole of a request and of a reply, beside the names above.
REQUESTS = (
    *("request", "request_body", "request_json", "request_data", "req", "req_body", "req_payload"),
    *("request_payload", "raw_request", "proxy_server_request"),
)
ENVELOPES = ("body", "params", "payload")  # these may hold a request, or anything else
REPLIES = (
    *("response_body", "response_json", "response_data", "resp", "res", "resp_body", "res_body"),
    *("resp_payload", "response_payload", "raw_response", "response_obj", "result"),
)

# Columns that describe a row, and that nobody expects to be learned.
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?ids?|idx|index|time|timestamp|at|date|url|headers|usage|metadata|model|tags)"
    r"|ts|created|meta|object|method|status|user|user_agent|stop|source|category|license"
    r"|rejected.*|(finish|stop)_reason|response_format|tool_choice"
)


def checked_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """Check `data.columns`, and return it as a map from each part to its column's plain name."""
    parts = PART | {part: part for part in NAMES}
    for key in columns:
        if plain_name(key) not in parts:
            raise InputError(
                f'unknown key data.columns.{key}; write data.columns.PART = "your column", '
                f"where PART is one of {', '.join(NAMES)}"
            )
    return {parts[plain_name(key)]: plain_name(name) for key, name in columns.items()}


def is_known(column: str, columns: Mapping[str, str]) -> bool:
    """Say whether a column has a name that marks its line as the header of a table of data."""
    name = plain_name(column)
    if name in columns.values() or PART.get(name) in MAIN or name in (*REQUESTS, "custom_id"):
        return True
    return bool(re.fullmatch(r"(\w+\.)+(messages|input)|(\w+\.)*input\.value", name))


def choose(present: Any, columns: Mapping[str, str]) -> dict[str, str]:
    """Map each part to the name in `present` that holds it. The result is cached: never edit it."""
    return _choose(tuple(present), tuple(columns.items()))


@functools.lru_cache(maxsize=256)
def _choose(present: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Prefer the columns that the user named, and rule out the layouts that would compete."""
    named = dict(columns)
    chosen = {part: name for part, name in columns if name in present}
    barred: set[str] = set()
    if named.keys() & {"messages", "text", "tokens", "segments"}:
        barred = {*MAIN, "answer"}
    elif "prompt" in named:
        barred = {*MAIN}
    for part, names in NAMES.items():
        found = [name for name in names if name in present and name not in named.values()]
        if found and part not in named and part not in barred:
            chosen[part] = found[0]
    return chosen


@functools.lru_cache(maxsize=1024)
def is_bookkeeping(name: str) -> bool:
    """Say whether a column only describes its row, so that leaving it unread needs no notice."""
    return name not in NAMES["tokens"] and bool(_BOOKKEEPING.fullmatch(name))
