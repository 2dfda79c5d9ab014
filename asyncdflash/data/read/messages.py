"""This module reads messages, as any log spells them, into the form that `Conversation` has."""

import re
from collections.abc import Iterable
from typing import Any

from asyncdflash.data.read.conversation import Message, is_learned
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.fields import (
    Fields,
    as_json,
    fields_of,
    first_of,
    listed,
    nested,
    plain_name,
    text_of,
)
from asyncdflash.data.read.names import NAMES, choose
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed
from asyncdflash.data.read.switches import SWITCHES, is_off
from asyncdflash.data.read.tools import read_call

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["bard", "bing", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response", "tool_result"], "tool"),
}
# What each `type` of part holds. The Responses API lists the same things beside its messages.
_PARTS = {
    **dict.fromkeys(["text", "input_text", "output_text", "refusal", "reasoning_text"], "text"),
    **dict.fromkeys(["thinking", "reasoning"], "reasoning"),
    **dict.fromkeys(["tool_use", "tool_call", "function_call", "custom_tool_call"], "call"),
    **dict.fromkeys(["tool_result", "tool_call_response", "function_call_output"], "result"),
    "custom_tool_call_output": "result",
}
_MEDIA = re.compile("image|audio|video|file|document|inline_data")
# These types are steps that a provider ran or hid on its side. They were never a turn's text.
_HOSTED = re.compile(r"\w+_(call|call_output|tool_use|tool_result)|redacted_thinking|mcp_\w+")
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_TEXT_KEYS = ("text", "refusal", "content", "value")
_BESIDE_CONTENT = {*_ROLE_KEYS, *SWITCHES, "name", "finish_reason", "annotations", "type"}


def is_message(value: Any) -> bool:
    """Say whether a value has a role, and content or tool calls."""
    if not isinstance(value, dict):
        return False
    keys = {plain_name(str(key)) for key in value}
    return not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint((*_CONTENT_KEYS, "tool_calls"))


def is_chat(value: Any) -> bool:
    """Say whether a value is a list of messages, or of the Responses API's items."""
    if not (isinstance(value, list) and value):
        return False
    return is_message(value[0]) or (all(map(_is_item, value)) or any(map(is_message, value)))


def read_chat(value: Any, reading: Reading) -> list[Message]:
    """Read a list of messages, of pairs, or of strings that alternate from the user."""
    turns = nested(value)
    if isinstance(turns, dict) and turns and all(isinstance(v, list) for v in turns.values()):
        # `datasets` stores a sequence of structs as a struct of sequences.
        by_turn = zip(*turns.values(), strict=False)
        turns = [dict(zip(turns, cells, strict=False)) for cells in by_turn]
    if not isinstance(turns, list):
        raise Malformed(f"the messages should be a JSON list, not {value!r:.60}")
    if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
        turns = [text for pair in turns for text in pair]
    turns = [turn if not is_message(inner := nested(turn)) else inner for turn in turns]
    if all(isinstance(turn, str) for turn in turns):
        turns = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(turns)]
    return [message for turn in turns for message in _read_turn(turn, reading)]


def said(role: str, content: Any, reading: Reading) -> list[Message]:
    """Read text or parts as a message of `role`. Tool results among the parts come before it."""
    return _read_turn({"role": role, "content": content}, reading)


def joined(messages: Iterable[Message], reading: Reading) -> list[Message]:
    """Join consecutive messages of the assistant into the one turn that the model wrote."""
    turns: list[Message] = []
    for message in messages:
        if not (turns and turns[-1]["role"] == message["role"] == "assistant"):
            turns.append(message)
            continue
        reading.notes.add(Reason.JOINED)
        first = turns.pop()
        if is_learned(first) != is_learned(message):
            reading.notes.add(Reason.PARTLY_OFF)
        turn = {key: item for key, item in first.items() if key != "finish_reason"} | message
        for key in ("content", "reasoning_content"):
            if key in turn:
                turn[key] = _followed(first.get(key, ""), message.get(key, ""))
        if "tool_calls" in turn:
            turn["tool_calls"] = first.get("tool_calls", []) + message.get("tool_calls", [])
        turns.append(turn)
    return turns


def _followed(first: str, second: str) -> str:
    apart = first[-1:].strip() and second[:1].strip()
    return f"{first}\n{second}" if apart else first + second


def _is_item(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and _PARTS.get(kind, "text") != "text"


def _read_turn(value: Any, reading: Reading) -> list[Message]:
    value = nested(value)
    if not isinstance(value, dict):
        raise Malformed(f"a message should have a role and content, not be {value!r:.60}")
    fields = fields_of(value)
    given = first_of(fields, _ROLE_KEYS)
    if given is None:
        return _read_roleless(fields, reading)
    spelled = plain_name(given) if isinstance(given, str) else ""
    if spelled not in _ROLES:
        raise Malformed(f"unknown role {given!r:.40}; use system, user, assistant or tool")
    reading.spellings.add(spelled)
    role = _ROLES[spelled]
    reading.padded |= role == "user" and value.get("tool_calls", ...) is None
    message: Message = {"role": role, "content": ""}
    content = first_of(fields, _CONTENT_KEYS)
    calls = fields.get("tool_calls") or fields.get("function_call")
    reasoning = first_of(fields, NAMES["reasoning"])
    results: list[Message] = []
    if spelled in ("function_call", "tool_call"):
        calls = content
    elif content is None:
        strays = [key for key in fields if key not in _BESIDE_CONTENT and fields[key] != []]
        if strays and not calls and not reasoning and role != "tool":
            raise Malformed(f"a message has no content, only {strays!r:.80}")
    elif role == "tool" and not isinstance(content, str) and not _are_parts(content):
        message["content"] = as_json(content)
    else:
        results = _read_content(content, message, reading)
    if role == "assistant":
        if reasoning:
            message["reasoning_content"] = _text(reasoning, message, reading)
        if calls:
            # No table has padded calls that came as one JSON string. Passing them on as strings
            # makes `read_call` keep their nulls.
            each = map(as_json, listed(calls)) if isinstance(calls, str) else listed(calls)
            if found := [read_call(call, reading) for call in each]:
                message["tool_calls"] = found
        if len(fields) > 2 and is_off(fields, reading):
            message["weight"] = 0
    for key in ("name", "tool_call_id", "finish_reason"):
        if fields.get(key):
            message[key] = text_of(fields[key], key)
    return results if results and not message["content"] else [*results, message]


def _read_roleless(fields: Fields, reading: Reading) -> list[Message]:
    """Read a Responses API item, a message whose type is its role, or a prompt and answer."""
    reading.spellings.add("no role")
    kind, pair = str(fields.get("type", "")), choose(fields, {})
    if _is_item(fields) or _HOSTED.fullmatch(kind):
        return said("assistant", [fields], reading)
    if kind in _ROLES:  # LangChain's
        inner = fields["data"] if isinstance(fields.get("data"), dict) else fields
        return _read_turn(inner | {"role": kind}, reading)
    if asked := pair.get("prompt") or pair.get("input"):
        roles = {"system": pair.get("system"), "user": asked, "assistant": pair.get("answer")}
        return [m for role, key in roles.items() if key for m in said(role, fields[key], reading)]
    raise Malformed("a message has no role; use system, user, assistant or tool")


def _read_content(content: Any, message: Message, reading: Reading) -> list[Message]:
    """Put text or parts into `message`, and return any tool results among them."""
    if isinstance(content, str) and content.startswith(('[{"type"', "[{'type'")):
        likely = message["role"] != "assistant" or Reason.JSON_UNPACKED in reading.notes
        content = reading.unpacked(content, _are_parts, likely)
    if not isinstance(content, list | dict):
        message["content"] = text_of(content, "the content")
        return []
    texts, results, marks = [], [], set()
    for part in listed(content):
        fields = fields_of(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type") or next(iter(fields), ""))
        holds = _PARTS.get(kind)
        if holds:
            reading.spellings.add(f"{kind} part" + " with a value" * ("value" in fields))
        marks.add(message["role"] == "assistant" and is_off(fields, reading))
        if holds == "reasoning":
            thought = _text(first_of(fields, (kind, *_TEXT_KEYS)) or "", message, reading)
            if not thought and (fields.get("summary") or fields.get("encrypted_content")):
                reading.notes.add(Reason.HOSTED)
            if thought := message.get("reasoning_content", "") + thought:
                message["reasoning_content"] = thought
        elif holds == "call":
            call = read_call(first_of(fields, ("value", kind)) or fields, reading)
            message.setdefault("tool_calls", []).append(call)
        elif holds == "result":
            result = {
                "role": "tool",
                "tool_call_id": first_of(fields, ("tool_use_id", "call_id", "id")),
                "content": first_of(fields, ("content", "output", "response", "result", "value")),
            }
            results += _read_turn(result, reading)
        elif _HOSTED.fullmatch(kind):
            reading.notes.add(Reason.HOSTED)
        elif _MEDIA.search(kind):
            reading.notes.add(Reason.MEDIA)
        elif (text := first_of(fields, _TEXT_KEYS)) is not None:
            texts.append(text_of(text, "a part of the content"))
        else:
            raise Malformed(f"the content has a part that is not text or media: {part!r:.60}")
    if True in marks:
        message["weight"] = 0
        if False in marks:
            reading.notes.add(Reason.PARTLY_OFF)
    message["content"] = "\n".join(texts)  # as vLLM joins them
    return results


def _text(reasoning: Any, message: Message, reading: Reading) -> str:
    """Return reasoning as text. If part of it is not to be learned, mark all of `message` so."""
    if not isinstance(reasoning, list):
        return text_of(reasoning, "the reasoning")
    reading.spellings.add("reasoning in parts")
    inner: Message = {"role": "assistant"}
    _read_content(reasoning, inner, reading)
    if not is_learned(inner):
        message["weight"] = 0
    return inner["content"] or inner.get("reasoning_content", "")


def _are_parts(value: Any) -> bool:
    """Say whether a list is a message's parts, and not just JSON whose objects have a `type`."""

    def is_part(part: Any) -> bool:
        kind = part.get("type") if isinstance(part, dict) else None
        if not isinstance(kind, str):
            return False
        if _MEDIA.search(kind):
            return kind in part or len(part) == 1 or "source" in part or "image_url" in part
        return kind in _PARTS and (len(part) == 1 or "text" in part or {*part} == {"type", "value"})

    def is_result(part: Any) -> bool:
        return isinstance(part, dict) and _PARTS.get(str(part.get("type"))) == "result"

    parts = value if isinstance(value, list) else []
    return bool(parts) and all(is_part(part) or is_result(part) for part in parts)
