"""Which of a row's fields hold the conversation."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from asyncdflash.data.conversation import Conversation, Message
from asyncdflash.data.counts import Reason
from asyncdflash.data.messages import (
    REASONING_KEYS,
    fields_of,
    is_message,
    nested,
    plain_name,
    read_content,
    read_message,
    read_tools,
    text_of,
)
from asyncdflash.data.row import Malformed, Row
from asyncdflash.errors import InputError

# What each part of a conversation may be called. Where a row has several, the first wins.
NAMES = {
    "messages": ("messages", "conversations", "conversation", "chat", "dialog", "dialogue"),
    "prompt": ("instruction", "prompt", "question", "problem", "query", "turns", "user", "human"),
    "input": ("input", "context", "inputs"),
    "answer": (
        *("output", "completion", "response", "answer", "solution", "chosen"),
        *("assistant", "outputs", "target", "targets"),
    ),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "reasoning": REASONING_KEYS,
    "tools": ("tools", "functions"),
    "text": ("text", "content"),
}
_PART = {name: part for part, names in NAMES.items() for name in names}
_MAIN = ("messages", "prompt", "input", "text")
_CURE = "name yours, as in --set data.columns.prompt=NAME --set data.columns.answer=NAME"


def checked_columns(columns: Mapping[str, str]) -> dict[str, str]:
    """`data.columns`, as part of a conversation -> the plain name of its column."""
    parts = _PART | {part: part for part in NAMES}
    for key in columns:
        if plain_name(key) not in parts:
            raise InputError(
                f'unknown key data.columns.{key}; write data.columns.PART = "your column", '
                f"where PART is one of {', '.join(NAMES)}"
            )
    return {parts[plain_name(key)]: plain_name(name) for key, name in columns.items()}


def known_columns(columns: Mapping[str, str]) -> set[str]:
    return {*columns.values(), *(name for part in _MAIN for name in NAMES[part])}


def unwrapped(row: Row, columns: Mapping[str, str]) -> Iterator[Row]:
    """The rows inside `{"data": [...]}` or pandas' table of columns; else the row itself."""
    value, inner = row.value, None
    if isinstance(value, dict) and value:
        if not _choose(tuple(map(plain_name, value)), tuple(columns.items())).keys() & _MAIN:
            lists = [v for v in value.values() if isinstance(v, list) and v]
            lists = [v for v in lists if isinstance(v[0], dict) and not is_message(v[0])]
            inner = lists[0] if len(lists) == 1 else None
        elif all(isinstance(v, dict) and v and all(map(str.isdigit, v)) for v in value.values()):
            indices = next(iter(value.values()))
            inner = [{name: cells.get(i) for name, cells in value.items()} for i in indices]
    if inner is None:
        yield row
    else:
        yield from (Row(f"{row.source}, item {n}", item) for n, item in enumerate(inner, 1))


def read_layout(row: Row, columns: Mapping[str, str], notes: set[Reason]) -> Conversation | None:
    """The conversation in a row; None if its fields are empty."""
    value = nested(row.value)
    if isinstance(value, list):
        value, columns = {"messages": value}, {}
    if not isinstance(value, dict):
        raise Malformed(f'a row should be an object such as {{"prompt": ...}}, not {value!r:.60}')
    fields = fields_of(value)
    if not fields:
        return None
    if "role" in fields and is_message(fields) and not columns:
        raise Malformed('the row is a single message; group each chat as {"messages": [...]}')
    named = tuple(columns.items())
    # In a table with several layouts, the cells of the other layouts are empty.
    filled = _choose(tuple(name for name, item in fields.items() if item not in ("", [])), named)
    parts = {part: fields[name] for part, name in (_choose(tuple(fields), named) | filled).items()}
    if not filled.keys() & _MAIN:
        if parts.keys() & _MAIN and "answer" not in filled:
            return None
        if parts.keys() & _MAIN:
            raise Malformed("the row has an answer but its prompt is empty")
        wanted = f"the columns {[*columns.values()]}" if columns else "a known layout"
        raise Malformed(f"the fields {[*value]!r:.200} do not have {wanted}; {_CURE}")
    messages = _messages(parts, filled, notes)
    if messages is None:
        return Conversation([], row.source, text=text_of(parts["text"], "the text"))
    if all(m["role"] == "system" or (m["role"] == "user" and not m["content"]) for m in messages):
        return None
    if parts.get("system") and messages[0]["role"] != "system":
        messages.insert(0, _message("system", parts["system"], notes))
    if (reason := fields.get("finish_reason")) and messages[-1]["role"] == "assistant":
        messages[-1].setdefault("finish_reason", text_of(reason, "finish_reason"))
    return Conversation(messages, row.source, read_tools(parts.get("tools")))


@functools.lru_cache(maxsize=256)
def _choose(present: tuple[str, ...], columns: tuple[tuple[str, str], ...]) -> dict[str, str]:
    """Part -> the field that holds it. Columns that the user named replace the usual layouts."""
    named = dict(columns)
    chosen = {part: name for part, name in columns if name in present}
    barred: set[str] = set()
    if named.keys() & {"messages", "text"}:
        barred = {*_MAIN, "answer"}
    elif "prompt" in named:
        barred = {*_MAIN}
    for part, names in NAMES.items():
        found = [name for name in names if name in present and name not in named.values()]
        if found and part not in named and part not in barred:
            chosen[part] = found[0]
    return chosen


def _messages(
    parts: dict[str, Any], filled: dict[str, str], notes: set[Reason]
) -> list[Message] | None:
    if "messages" in filled:
        messages = _chat(parts["messages"], notes)
        if "answer" not in filled or (messages and messages[-1]["role"] == "assistant"):
            return messages
    elif "prompt" in filled or "input" in filled:
        if "text" in filled and "answer" not in parts:
            raise Malformed(
                f"{filled['text']!r} could be the answer or the whole text; choose with --set "
                f"data.columns.answer={filled['text']} or --set data.columns.text={filled['text']}"
            )
        messages = _history(parts.get("history"), notes) + _prompt(parts, filled, notes)
    elif "answer" in filled:
        messages = [_message("user", parts["text"], notes)]
    else:
        return None
    if "answer" not in parts:
        return messages
    if _is_chat(answer := _unpacked(parts["answer"])):
        turns = _chat(answer, notes)
        # Preference data repeats the prompt at the start of the chosen answer.
        return turns if turns[0]["role"] != "assistant" else messages + turns
    messages.append(_message("assistant", answer, notes))
    if parts.get("reasoning"):
        messages[-1]["reasoning_content"] = text_of(parts["reasoning"], "the reasoning")
    return messages


def _prompt(parts: dict[str, Any], filled: dict[str, str], notes: set[Reason]) -> list[Message]:
    part = "prompt" if "prompt" in filled else "input"
    prompt = nested(parts[part]) if filled[part] == "turns" else _unpacked(parts[part])
    if _is_chat(prompt):
        return _chat(prompt, notes)
    several = isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt)
    messages = [_message("user", turn, notes) for turn in (prompt if several else [prompt])]
    if part == "prompt" and "input" in filled and messages:
        extra = text_of(parts["input"], f"the {filled['input']}")
        messages[-1]["content"] += f"\n\n{extra}" if extra.strip() else ""
    return messages


def _chat(value: Any, notes: set[Reason]) -> list[Message]:
    turns = nested(value)
    if isinstance(turns, dict) and turns and all(isinstance(v, list) for v in turns.values()):
        # `datasets` stores a sequence of structs as a struct of sequences.
        turns = [
            dict(zip(turns, cells, strict=False)) for cells in zip(*turns.values(), strict=False)
        ]
    if not isinstance(turns, list):
        raise Malformed(f"the messages should be a JSON list, not {value!r:.60}")
    turns = [turn if not is_message(inner := nested(turn)) else inner for turn in turns]
    if all(isinstance(turn, str) for turn in turns):
        return [_message(("user", "assistant")[i % 2], t, notes) for i, t in enumerate(turns)]
    return [message for turn in turns for message in read_message(turn, notes)]


def _history(value: Any, notes: set[Reason]) -> list[Message]:
    turns = nested(value) or []
    if isinstance(turns, list) and all(isinstance(t, list) and len(t) == 2 for t in turns):
        turns = [text for pair in turns for text in pair]
    return _chat(turns, notes)


def _message(role: str, content: Any, notes: set[Reason]) -> Message:
    message = {"role": role}
    read_content(content, message, notes)
    return message


def _unpacked(value: Any) -> Any:
    """A prompt or an answer may itself be JSON, so only a list of messages is unpacked."""
    if isinstance(value, str) and value.startswith("[") and _is_chat(inner := nested(value)):
        return inner
    return [value] if is_message(value) else value


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and is_message(value[0])
