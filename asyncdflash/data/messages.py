"""One message, as any chat log spells it, in the form that `Conversation` describes."""

import ast
import functools
import json
import math
import re
import warnings
from typing import Any
from unicodedata import normalize

from asyncdflash.data.conversation import Message
from asyncdflash.data.counts import Reason
from asyncdflash.data.row import Malformed, check_limits, too_deep

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai"], "assistant"),
    **dict.fromkeys(["bard", "bing", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response"], "tool"),
}
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_MEDIA = re.compile("image|audio|video|file|document|inline_data")
_LARGEST_LITERAL = 2**20  # Python's parser takes far more memory than JSON's


@functools.lru_cache(maxsize=1024)
def plain_name(name: str) -> str:
    """A column's name, whatever its letter case and spacing: `toolCalls` is `tool_calls`."""
    words = re.sub(
        r"(?<=[a-z])(?=[A-Z][a-z])", "_", normalize("NFKC", name).strip().strip("\ufeff")
    )
    return re.sub(r"[\s-]+", "_", words).lower()


def fields_of(value: dict[str, Any]) -> dict[str, Any]:
    """By plain name, less the nulls and the NaNs that pandas writes for them."""
    fields: dict[str, Any] = {}
    for key, item in value.items():
        if item is None or (isinstance(item, float) and math.isnan(item)):
            continue
        name = plain_name(key) if isinstance(key, str) else key
        if name in fields and fields[name] != item:
            raise Malformed(f"two fields are named {name!r} but for letter case; rename one")
        fields[name] = item
    return fields


def first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    for key in keys:
        if key in fields:
            return fields[key]
    return None


def is_message(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    keys = {plain_name(str(key)) for key in value}
    return not keys.isdisjoint(_ROLE_KEYS) and not keys.isdisjoint(_CONTENT_KEYS)


def nested(value: Any) -> Any:
    """The list or object that a string holds, as JSON or as pandas writes one; else the value."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        inner = json.loads(value, strict=False)
    except RecursionError:
        raise too_deep() from None
    except ValueError:
        if len(value) > _LARGEST_LITERAL:
            return value
        try:
            with warnings.catch_warnings(action="ignore"):
                inner = json.loads(json.dumps(ast.literal_eval(value.strip())))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return value
    check_limits(inner)
    return inner


def text_of(value: Any, what: str) -> str:
    if isinstance(value, bool | int | float):
        return json.dumps(value)
    if not isinstance(value, str):
        raise Malformed(f"{what} should be text, not {value!r:.60}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Malformed(f"{what} holds half a character or bytes that are not UTF-8") from None
    return value


def read_message(value: Any, notes: set[Reason]) -> list[Message]:
    """Usually one message; tool results that came as parts of a user's turn precede it."""
    value = nested(value)
    if not isinstance(value, dict):
        raise Malformed(f"a message should have a role and content, not be {value!r:.60}")
    fields = fields_of(value)
    given = first_of(fields, _ROLE_KEYS)
    spelled = plain_name(given) if isinstance(given, str) else ""
    if spelled not in _ROLES:
        problem = "a message has no role" if given is None else f"unknown role {given!r:.40}"
        raise Malformed(f"{problem}; use system, user, assistant or tool")
    message: Message = {"role": _ROLES[spelled], "content": ""}
    content = first_of(fields, _CONTENT_KEYS)
    calls = fields.get("tool_calls") or fields.get("function_call")
    reasoning = first_of(fields, REASONING_KEYS)
    results: list[Message] = []
    if spelled in ("function_call", "tool_call"):
        calls = content
    elif content is None:
        strays = [k for k in fields if k not in (*_ROLE_KEYS, "name", "finish_reason", "weight")]
        if strays and not calls and not reasoning and message["role"] != "tool":
            raise Malformed(f"a message has no content, only {strays!r:.80}")
    elif message["role"] == "tool" and not isinstance(content, str) and not _are_parts(content):
        message["content"] = as_json(content)
    else:
        results = read_content(content, message, notes)
    if message["role"] == "assistant":
        if reasoning:
            message["reasoning_content"] = text_of(reasoning, "the reasoning")
        if calls := _listed(calls):
            message["tool_calls"] = [_tool_call(call) for call in calls]
        if fields.get("weight") == 0:
            message["weight"] = 0
    for key in ("name", "tool_call_id", "finish_reason"):
        if fields.get(key):
            message[key] = text_of(fields[key], key)
    return results if results and not message["content"] else [*results, message]


def read_content(content: Any, message: Message, notes: set[Reason]) -> list[Message]:
    """Put text or content parts into `message`, and return any tool results among them."""
    if isinstance(content, str) and content.startswith(('[{"type"', "[{'type'")):
        # An answer may itself be JSON, so only a list of known parts is unpacked.
        content = parts if _are_parts(parts := nested(content)) else content
    if not isinstance(content, list | dict):
        message["content"] = text_of(content, "the content")
        return []
    texts, results = [], []
    for part in _listed(content):
        fields = fields_of(part) if isinstance(part, dict) else {"text": part}
        kind = str(fields.get("type") or next(iter(fields), ""))
        if kind in ("thinking", "reasoning"):
            thought = text_of(first_of(fields, (kind, "text")), "the reasoning")
            message["reasoning_content"] = message.get("reasoning_content", "") + thought
        elif kind == "tool_use":
            message.setdefault("tool_calls", []).append(_tool_call(fields))
        elif kind == "tool_result":
            result = {"role": "tool", "tool_call_id": fields.get("tool_use_id")}
            results += read_message(result | {"content": fields.get("content")}, notes)
        elif _MEDIA.search(kind):
            notes.add(Reason.MEDIA)
        elif (text := first_of(fields, ("text", "refusal", "content", "value"))) is not None:
            texts.append(text_of(text, "a part of the content"))
        else:
            raise Malformed(f"the content has a part that is not text or media: {part!r:.60}")
    message["content"] = "\n".join(texts)  # as vLLM joins them
    return results


def read_tools(value: Any) -> list[dict[str, Any]] | None:
    tools = []
    for tool in map(nested, _listed(value)):
        if not isinstance(tool, dict):
            raise Malformed(f"a tool should be a JSON schema, not {tool!r:.60}")
        if "function" in tool:
            tool = tool | {"function": nested(tool["function"])}
        elif "name" in tool:
            bare = {key: item for key, item in tool.items() if key != "type"}
            if "input_schema" in bare:
                bare["parameters"] = bare.pop("input_schema")
            tool = {"type": "function", "function": bare}
        function = tool.get("function")
        if isinstance(function, dict) and "parameters" in function:
            tool["function"] = function | {"parameters": nested(function["parameters"])}
        tools.append(tool)
    as_json(tools)
    return tools or None


def as_json(value: Any) -> str:
    try:
        return text_of(json.dumps(value, ensure_ascii=False), "a tool's JSON")
    except TypeError:
        raise Malformed(f"{value!r:.60} is not JSON") from None


def _tool_call(value: Any) -> dict[str, Any]:
    call = nested(value)
    function = nested(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise Malformed(f"a tool call should have a name and arguments, not be {value!r:.60}")
    arguments = first_of(fields_of(function), ("arguments", "parameters", "input", "args")) or {}
    # A string, as OpenAI's API has it; models do write arguments that are not valid JSON.
    text = text_of(arguments, "arguments") if isinstance(arguments, str) else as_json(arguments)
    named = {"id": text_of(call["id"], "a call's id")} if call.get("id") else {}
    name = text_of(function["name"], "a tool's name")
    return named | {"type": "function", "function": {"name": name, "arguments": text}}


def _listed(value: Any) -> list[Any]:
    value = nested(value)
    return value if isinstance(value, list) else [value] if value else []


def _are_parts(value: Any) -> bool:
    return (
        isinstance(value, list)
        and bool(value)
        and all(
            isinstance(part, dict)
            and isinstance(kind := part.get("type"), str)
            and (kind == "text" or bool(_MEDIA.search(kind)))
            and (kind in part or len(part) == 1 or "source" in part)
            for part in value
        )
    )
