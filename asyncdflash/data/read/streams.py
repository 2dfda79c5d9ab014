"""This module assembles a reply that was logged as a stream of chunks into a whole one."""

import re
from collections import defaultdict
from typing import Any

from asyncdflash.data.read.fields import Fields, nested
from asyncdflash.data.read.row import Malformed

_EVENT = re.compile(r"^data: ?(\{.*\})\s*$", re.M)
_BROKEN_OFF = {"error": "the stream broke off"}


def events(value: Any) -> Any:
    """Parse a stream that was saved as server-sent events. Return any other value unchanged."""
    if isinstance(value, str) and value.startswith(("data:", "event:")):
        chunks = [nested(event) for event in _EVENT.findall(value)]
        return chunks if is_stream(chunks) else value
    return value


def is_stream(value: Any) -> bool:
    """Say whether a value is a list of chunks of Chat Completions, Responses or Anthropic's API."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        first.get("object") == "chat.completion.chunk"
        or first.get("type") in ("response.created", "message_start")
        or "'delta':" in str(first.get("choices"))
    )


def assembled(chunks: list[Any]) -> Fields:
    """Return the whole reply. A stream that never reached its end is a failed request."""
    try:
        match chunks[0].get("type"):
            case "response.created":
                whole = chunks[-1].get("response") if len(chunks) > 1 else None
                return whole if whole and whole.get("status") != "in_progress" else _BROKEN_OFF
            case "message_start":
                return _message(chunks)
        return _completion(chunks)
    except (AttributeError, KeyError, TypeError) as error:
        raise Malformed(f"a chunk of the streamed reply is damaged ({error!r:.60})") from None


def _completion(chunks: list[Any]) -> Fields:
    choices = [c for chunk in chunks for c in chunk.get("choices") or () if not c.get("index")]
    message: Fields = {}
    calls: defaultdict[int, Fields] = defaultdict(dict)
    for delta in (choice.get("delta") or {} for choice in choices):
        _append(message, delta, ("content", "reasoning_content", "reasoning", "refusal"))
        for call in delta.get("tool_calls") or ():
            piece = {"id": call.get("id"), **(call.get("function") or {})}
            _append(calls[call.get("index", 0)], piece, ("id", "name", "arguments"))
    if reason := next(filter(None, (choice.get("finish_reason") for choice in choices)), None):
        message["tool_calls"] = [*calls.values()]
        return {"choices": [{"message": message, "finish_reason": reason}]}
    return _BROKEN_OFF


def _message(chunks: list[Any]) -> Fields:
    blocks: dict[int, Fields] = {}
    for chunk in chunks:
        if chunk["type"] == "content_block_start":
            blocks[chunk["index"]] = dict(chunk["content_block"])
        elif chunk["type"] == "content_block_delta":
            piece = chunk["delta"] | {"arguments": chunk["delta"].get("partial_json")}
            _append(blocks[chunk["index"]], piece, ("text", "thinking", "arguments"))
        elif chunk["type"] == "message_delta":
            return chunk["delta"] | {"role": "assistant", "content": [*blocks.values()]}
    return _BROKEN_OFF


def _append(whole: Fields, piece: Fields, names: tuple[str, ...]) -> None:
    for name in names:
        if piece.get(name):
            whole[name] = whole.get(name, "") + piece[name]
