"""This module reads an API's reply, whole or as the chunks of a stream."""

import re
from collections import defaultdict
from typing import Any

from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.messages import is_chat, role_of
from asyncdflash.data.read.row import Fields, Malformed, fields_of, nested

_EVENT = re.compile(r"^data: ?(\{.*\})\s*$", re.M)
_OPENS_A_REPLY = re.compile(r'\s*\{\s*"(id": ?"(chatcmpl-|resp_|msg_)|choices": ?\[\s*\{)')


def opened(value: Any, replied: bool, notes: set[Reason]) -> tuple[Any, Any]:
    """Return a reply's messages or text, and why it ended, or None if its stream broke off."""
    inner = nested(value)
    if inner is value and isinstance(value, str) and _OPENS_A_REPLY.match(value):
        raise Malformed("the reply is not valid JSON; the log may have cut it short")
    if replied and (chunks := chunks_of(value)):
        try:
            return _assembled(chunks)
        except (AttributeError, LookupError, TypeError) as error:
            raise Malformed(f"a chunk of the streamed reply is damaged ({error!r:.60})") from None
    if replied and are_choices(inner) and not is_chat(inner):
        notes |= {Reason.OTHER_CHOICES} if len(inner) > 1 else set()
        return _first_choice(inner)
    return inner if replied and (role_of(inner) or is_chat(inner)) else value, ""


def are_choices(value: Any) -> bool:
    """Say whether a list is a reply's choices or candidates, and not those of a quiz."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        not fields_of(first).keys().isdisjoint(("message", "delta", "finish_reason"))
        or isinstance(first.get("content"), dict)
    )


def _first_choice(choices: list[Any]) -> tuple[Fields, Any]:
    choice = fields_of(choices[0])
    if "delta" in choice and "message" not in choice:
        raise Malformed("the reply is one chunk of a stream; log them all, or the whole reply")
    message = nested(choice.get("message") or choice.get("content"))
    if not isinstance(message, dict):
        message = {"content": choice.get("text", message)}
    return message | {"role": "assistant"}, choice.get("finish_reason", "")


def chunks_of(value: Any) -> list[Any] | None:
    """Return the chunks of a stream, from a list or from server-sent events; else None."""
    if isinstance(value, str) and value.startswith(("data:", "event:")):
        value = [nested(event) for event in _EVENT.findall(value)]
    first = value[0] if isinstance(value := nested(value, "["), list) and value else None
    streamed = isinstance(first, dict) and (
        first.get("object") == "chat.completion.chunk"
        or first.get("type") in ("response.created", "message_start")
        or are_choices(first.get("choices") or first.get("candidates"))
    )
    return value if streamed else None


def _assembled(chunks: list[Any]) -> tuple[Any, Any]:
    if chunks[0].get("type") == "message_start":
        return _anthropic(chunks)
    if chunks[0].get("type") != "response.created":
        return _gemini(chunks) if "candidates" in chunks[0] else _openai(chunks)
    whole = chunks[-1].get("response") or {}
    ended = whole.get("status") in ("completed", "incomplete")
    return whole.get("output"), (whole.get("incomplete_details") or "") if ended else None


def _openai(chunks: list[Any]) -> tuple[Fields, Any]:
    message: Fields = {"role": "assistant"}
    calls: defaultdict[int, Fields] = defaultdict(dict)
    ending = None
    for choice in (c for chunk in chunks for c in chunk.get("choices") or () if not c.get("index")):
        ending = ending or choice.get("finish_reason")
        delta = choice.get("delta") or {"content": choice.get("text")}
        _append(message, delta, ("content", "reasoning_content", "reasoning", "refusal"))
        for call in delta.get("tool_calls") or ():
            piece = {"id": call.get("id"), **(call.get("function") or {})}
            _append(calls[call.get("index", 0)], piece, ("id", "name", "arguments"))
    return message | {"tool_calls": [*calls.values()]}, ending


def _anthropic(chunks: list[Any]) -> tuple[Fields, Any]:
    blocks: dict[int, Fields] = {}
    ending = None
    for chunk in chunks:
        if chunk["type"] == "content_block_start":
            blocks[chunk["index"]] = dict(chunk["content_block"])
        elif chunk["type"] == "content_block_delta":
            piece = chunk["delta"] | {"arguments": chunk["delta"].get("partial_json")}
            _append(blocks[chunk["index"]], piece, ("text", "thinking", "arguments"))
        elif chunk["type"] == "message_delta":
            ending = chunk["delta"].get("stop_reason") or "stop"
    return {"role": "assistant", "content": [*blocks.values()]}, ending


def _gemini(chunks: list[Any]) -> tuple[Fields, Any]:
    thought, text, others, ending = {"text": "", "thought": True}, {"text": ""}, [], None
    for message, reason in (_first_choice(c["candidates"]) for c in chunks if c.get("candidates")):
        ending = reason or ending
        for part in message.get("parts") or ():
            if part.get("text") is None:
                others.append(part)
            _append(thought if part.get("thought") else text, part, ("text",))
    return {"role": "assistant", "parts": [thought, text, *others]}, ending


def _append(whole: Fields, piece: Fields, names: tuple[str, ...]) -> None:
    for name in names:
        if piece.get(name):
            whole[name] = whole.get(name, "") + piece[name]
