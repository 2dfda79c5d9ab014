"""This module fits messages to one chat template. What that cannot express becomes text."""

import json
from typing import Any

from asyncdflash.data.chat.dialect import Dialect, Tools
from asyncdflash.data.read.conversation import CLOSE, OPEN, Message, reasoning_end
from asyncdflash.data.read.counts import Reason


def adapt(
    messages: list[Message],
    tools: Tools,
    dialect: Dialect,
    notes: set[Reason],
    tools_as_text: bool = False,
) -> tuple[list[Message], Tools]:
    """Return the messages and tools as the template takes them, and add each change to `notes`.

    `tools_as_text` writes tools, calls and results as text even if the template knows them.
    """
    messages = [_assistant(m, dialect, notes) if m["role"] == "assistant" else m for m in messages]
    most_calls = max((len(m.get("tool_calls") or ()) for m in messages), default=0)
    if (most_calls or any(m["role"] == "tool" for m in messages)) and (
        tools_as_text
        or not dialect.has_tool_calls
        or (most_calls > 1 and not dialect.has_parallel_calls)
    ):
        notes.add(Reason.TOOLS_AS_TEXT)
        messages = _calls_as_text(messages)
    if tools and (tools_as_text or not dialect.has_tool_list):
        notes.add(Reason.TOOLS_AS_TEXT)
        listing = _tagged("tools", "\n".join(map(_json, tools)))
        if messages and messages[0]["role"] == "system":
            messages[0] = messages[0] | {"content": _joined(messages[0]["content"], listing)}
        else:
            messages.insert(0, {"role": "system", "content": listing})
        tools = None
    if any(m["role"] == "system" for m in messages) and not dialect.has_system:
        notes.add(Reason.SYSTEM_AS_TEXT)
        messages = _as_user(messages, "system")
    return messages, tools or None


def without_reasoning(message: Message) -> Message:
    """Return an answer less its reasoning, whether that is in a field or in the text."""
    plain = {k: v for k, v in message.items() if k not in ("reasoning_content", "thinking")}
    _, closed, rest = message["content"].partition(CLOSE)
    return plain | {"content": rest.lstrip("\n")} if closed else plain


def _assistant(message: Message, dialect: Dialect, notes: set[Reason]) -> Message:
    """Move an answer's reasoning to where the template looks for it, and parse its calls."""
    message = dict(message)
    content, reasoning = message["content"], message.get("reasoning_content")
    has_field = dialect.has_reasoning or dialect.around_reasoning
    end = reasoning_end(message)
    if CLOSE in content[end:] or (not end and content.lstrip().startswith(OPEN)):
        notes.add(Reason.TAG_AS_TEXT)
    if end:
        if OPEN not in content[:end]:
            notes.add(Reason.LONE_TAG)
        if has_field:
            thought, _, content = content.partition(CLOSE)
            reasoning = thought.lstrip().removeprefix(OPEN).strip("\n")
            message["content"] = content.lstrip("\n")
    elif reasoning and not has_field:
        notes.add(Reason.REASONING_AS_TEXT)
        unfinished = not content and message.get("finish_reason") == "length"
        rest = "" if unfinished else f"\n{CLOSE}\n\n{content}"
        message["content"] = f"{OPEN}\n" + reasoning.strip("\n") + rest
        del message["reasoning_content"]
        reasoning = None
    if reasoning:
        text = message["content"]
        if text and message.get("tool_calls") and dialect.refuses_text_with_reasoned_call:
            notes.add(Reason.TEXT_AS_REASONING)
            reasoning, message["content"] = _joined(reasoning, text), ""
        message["reasoning_content"] = message["thinking"] = reasoning
    if message.get("tool_calls"):
        message["tool_calls"] = [_parsed(call) for call in message["tool_calls"]]
    return message


def _parsed(call: dict[str, Any]) -> dict[str, Any]:
    """Parse a call's arguments if they are JSON, as servers do before they apply a template."""
    try:
        arguments = json.loads(call["function"]["arguments"])
        _json(arguments).encode()
    except (ValueError, TypeError, RecursionError):
        return call
    return call | {"function": call["function"] | {"arguments": arguments}}


def _calls_as_text(messages: list[Message]) -> list[Message]:
    plain = []
    for message in messages:
        message = dict(message)
        if calls := message.pop("tool_calls", None):
            text = "\n".join(_tagged("tool_call", _json(call["function"])) for call in calls)
            message["content"] = _joined(message["content"], text)
        if message["role"] == "tool":
            message["content"] = _tagged("tool_response", message["content"])
        plain.append(message)
    return _as_user(plain, "tool")


def _as_user(messages: list[Message], role: str) -> list[Message]:
    """Give the turns of `role` to the user, merged with neighbours so that roles alternate."""
    merged: list[Message] = []
    moved_last = False
    for message in messages:
        moved = message["role"] == role
        if moved:
            message = {"role": "user", "content": message["content"]}
        if (moved or moved_last) and merged and merged[-1]["role"] == message["role"] == "user":
            message = message | {"content": _joined(merged.pop()["content"], message["content"])}
        merged.append(message)
        moved_last = moved
    return merged


def _joined(first: str, second: str) -> str:
    return f"{first}\n\n{second}" if first else second


def _tagged(tag: str, text: str) -> str:
    return f"<{tag}>\n{text}\n</{tag}>"


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
