"""This module reads messages as any API or trainer spells them.

First come the tests that tell a message, a chat or a reply from other JSON. `MessageReader` then
reads messages with their parts and tools, and `opened` takes them out of a reply or a stream.
"""

import html
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from asyncdflash.data.read.conversation import Message, is_learned
from asyncdflash.data.read.counts import Reason, Skipped
from asyncdflash.data.read.images import PLACEHOLDER, Album, location
from asyncdflash.data.read.layouts import ANSWER, INPUT, PROMPT, REASONING, SYSTEM
from asyncdflash.data.read.row import (
    Fields,
    Malformed,
    as_json,
    fields_of,
    first_of,
    listed,
    nested,
    plain_name,
    text_of,
    without_nulls,
)

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human", "prompter"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bot", "model", "ai", "bard"], "assistant"),
    **dict.fromkeys(["bing", "aimessage_chunk", "function_call", "tool_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "observation", "ipython"], "tool"),
    **dict.fromkeys(["function_response", "tool_response", "tool_result"], "tool"),
}
# What a part holds, by its `type` or else its key. The Responses API has them beside messages.
_PARTS = {
    **dict.fromkeys(["text", "input_text", "output_text", "refusal", "reasoning_text"], "text"),
    **dict.fromkeys(["guard_content", "citations_content"], "text"),
    **dict.fromkeys(["thinking", "reasoning", "reasoning_content"], "reasoning"),
    **dict.fromkeys(["tool_use", "tool_call", "function_call", "custom_tool_call"], "call"),
    **dict.fromkeys(["tool_result", "tool_call_response", "function_call_output"], "result"),
    **dict.fromkeys(["custom_tool_call_output", "function_response"], "result"),
}
_MEDIA = re.compile("image|audio|video|file|document|inline_data")
# These are steps that a provider ran or hid on its side. They were never a turn's text.
_HOSTED = re.compile(
    r"\w+_(call|call_output|tool_use|tool_result)|redacted_\w+|mcp_\w+|executable_code|code_exec\w+"
)
_ROLE_KEYS = ("role", "from", "speaker")
_CONTENT_KEYS = ("content", "value", "text", "parts", "refusal")
_TEXT_KEYS = ("text", "refusal", "content", "value")
_ID_KEYS = ("tool_use_id", "tool_call_id", "call_id", "id")
_ARGUMENT_KEYS = ("partial_json", "arguments", "parameters", "input", "args")
_LEARN = ("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "train", "training")
_NO_CONTENT = {*_ROLE_KEYS, *_LEARN, "name", "finish_reason", "annotations", "type"}
_OF_A_TOOL = {"function", "description", "parameters", "input_schema"}
_MAY_BE_NULL = ("default", "const", "example", "examples")  # in a JSON schema
_STREAMED = ("text", "thinking", "arguments", "partial_json")  # Each chunk adds to these.
_EVENT = re.compile(r"^data: ?(\{.*\})\s*$", re.M)
_OPENS_A_REPLY = re.compile(r'\s*\{\s*"(id": ?"(chatcmpl-|resp_|msg_)|choices": ?\[\s*\{)')
_DETAILS = re.compile(r'<details type="(\w+)".*?</summary>\n?(.*?)\n?</details>\n*', re.S)


def role_of(value: Any) -> str | None:
    """Return the role of a message, as it is given, or None if the value is no message."""
    fields = fields_of(value) if isinstance(value, dict) else {}
    role, kind = first_of(fields, _ROLE_KEYS), plain_name(str(fields.get("type")))
    if role is not None and {*map(plain_name, value)} & {*_CONTENT_KEYS, "tool_calls"}:
        return _ROLES.get(plain_name(str(role)), str(role))
    if kind in _ROLES and kind not in _PARTS and ("content" in fields or "data" in fields):
        return _ROLES[kind]  # LangChain's
    if "tool_calls" in fields or {"content", "reasoning_content"} <= fields.keys():
        return "assistant"
    return "user" if isinstance(fields.get("parts"), list) else None  # Gemini's default


def is_chat(value: Any) -> bool:
    """Say whether a value is a list of messages, or of the Responses API's items."""
    return isinstance(value, list) and (
        any(map(role_of, value)) or (bool(value) and all(map(_is_item, value)))
    )


def are_parts(value: Any) -> bool:
    """Say whether a list is a message's parts, and not just JSON whose objects have a `type`."""

    def is_part(part: Any) -> bool:
        kind = _type_of(part) if isinstance(part, dict) else ""
        if _MEDIA.search(kind):
            return len(part) == 1 or not part.keys().isdisjoint((kind, "source", "image_url"))
        plain = kind in _PARTS and ("text" in part or part.keys() <= {"type", "value"})
        return plain or _PARTS.get(kind) == "result"

    return isinstance(value, list) and bool(value) and all(map(is_part, value))


def are_choices(value: Any) -> bool:
    """Say whether a list is a reply's choices or candidates, and not those of a quiz."""
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and (
        not fields_of(first).keys().isdisjoint(("message", "delta", "finish_reason"))
        or isinstance(first.get("content"), dict)
    )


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


@dataclass
class MessageReader:
    """This reads the messages and tools of one row, and notes whatever it changes."""

    unpack_json: bool | None
    notes: set[Reason]
    html: bool = False
    tools: list[Fields] = field(default_factory=list)
    padded: bool = False  # the row has been in a table that filled its gaps with nulls
    images: bool | None = False  # as `data.images`
    album: Album | None = None
    awaited: int = 0  # how many of its images stand in a column

    def shown(self, media: Any, role: str) -> str:
        """Return the text that stands for an image, or skip a row that the target cannot see."""
        if self.images is False or not self.album:
            self.notes.add(Reason.MEDIA)
            return ""
        kind = _type_of(media) if isinstance(media, dict) else ""
        if re.search("audio|video", kind):
            raise Skipped(Reason.NOT_AN_IMAGE)
        if not self.images or role == "assistant":
            raise Skipped(Reason.IMAGE_ASTRAY if self.images else Reason.NO_SIGHT)
        if place := location(media):
            return self.album.marker(place)
        self.awaited += 1
        return PLACEHOLDER

    def unpacked(self, text: str, likely: bool) -> Any:
        """Return the messages or parts in a text's JSON if they are meant so, or else the text."""
        if self.unpack_json is None:
            self.notes.add(Reason.JSON_UNPACKED if likely else Reason.JSON_AS_TEXT)
        return nested(text) if (likely if self.unpack_json is None else self.unpack_json) else text

    def chat(self, value: Any) -> list[Message]:
        """Read a message, or a list of messages, of pairs, or of strings that take turns."""
        turns = nested(value)
        if isinstance(turns, dict) and not isinstance(first_of(turns, _ROLE_KEYS), list):
            turns = [turns]
        elif isinstance(turns, dict):  # `datasets` stores a list of structs as a struct of lists.
            by_turn = zip(*map(listed, turns.values()), strict=False)
            turns = [dict(zip(turns, cells, strict=True)) for cells in by_turn]
        if not isinstance(turns, list):
            raise Malformed(f"the messages should be a JSON list, not {value!r:.60}")
        if all(isinstance(turn, list) and len(turn) == 2 for turn in turns):
            turns = [text for pair in turns for text in pair]
        if all(isinstance(turn, str) and not role_of(nested(turn)) for turn in turns):
            turns = [{"role": ("user", "ai")[i % 2], "content": t} for i, t in enumerate(turns)]
        return [message for turn in turns for message in self._turn(nested(turn))]

    def said(self, role: str, content: Any) -> list[Message]:
        """Read text or parts as a message of `role`. Tool results among the parts precede it."""
        return self._turn({"role": role, "content": content})

    def joined(self, messages: list[Message]) -> list[Message]:
        """Join consecutive messages of the assistant into the one turn that the model wrote."""
        turns: list[Message] = []
        for message in messages:
            if not (turns and turns[-1]["role"] == message["role"] == "assistant"):
                turns.append(message)
                continue
            self.notes.add(Reason.JOINED)
            first = turns.pop()
            if is_learned(first) != is_learned(message):
                self.notes.add(Reason.PARTLY_OFF)
            turn = {key: item for key, item in first.items() if key != "finish_reason"} | message
            for key in {"content", "reasoning_content", "tool_calls"} & {*first} & {*message}:
                one, two = first[key], message[key]
                apart = key != "tool_calls" and one[-1:].strip() and two[:1].strip()
                turn[key] = f"{one}\n{two}" if apart else one + two
            turns.append(turn)
        return turns

    def offer(self, value: Any) -> None:
        """Add the schemas of the tools that a request offers to `tools`."""
        tools = [*map(nested, listed(value))]
        if _is_padded(tools):
            self.padded = True
            self.notes.add(Reason.NULLS)
        for tool in without_nulls(tools) if self.padded else tools:
            fields = fields_of(tool) if isinstance(tool, dict) else {}
            typed = isinstance(fields.get("type"), str)
            if inner := first_of(fields, ("function_declarations", "tool_spec")):
                self.offer(inner)
            elif typed or _OF_A_TOOL & fields.keys() or {*fields} == {"name"}:
                self.tools.append(_schema(tool))
            elif fields and all(isinstance(item, dict) for item in fields.values()):
                self.notes.add(Reason.HOSTED)  # such as Gemini's `googleSearch`
            else:
                raise Malformed(f"a tool should be a JSON schema, not {tool!r:.60}")
        as_json(self.tools)

    def _turn(self, value: Any) -> list[Message]:
        if not isinstance(value, dict):
            raise Malformed(f"a message should have a role and content, not be {value!r:.60}")
        # Most messages need none of what follows, and a million rows should not wait for it.
        usual = len(value) == 2 and value.get("role") in ("user", "assistant") and not self.html
        if usual and isinstance(text := value.get("content"), str) and not text.startswith("["):
            return [{"role": value["role"], "content": text_of(text, "the content")}]
        fields = fields_of(value)
        if (given := first_of(fields, _ROLE_KEYS)) is None:
            return self._roleless(fields | {"type": _type_of(value)})
        if not (role := _ROLES.get(spelled := plain_name(str(given)))):
            raise Malformed(f"unknown role {given!r:.40}; use system, user, assistant or tool")
        self.padded |= role == "user" and value.get("tool_calls", ...) is None
        message: Message = {"role": role, "content": ""}
        content, results = first_of(fields, _CONTENT_KEYS), []
        if isinstance(more := fields.get("additional_kwargs"), dict):  # LangChain's
            fields = fields_of(more) | fields
        calls = fields.get("tool_calls") or fields.get("function_call")
        reasoning = first_of(fields, REASONING)
        if spelled in ("function_call", "tool_call"):
            calls = content
        elif content is None:
            strays = [key for key in fields if key not in _NO_CONTENT and fields[key] != []]
            if strays and not calls and not reasoning and role != "tool":
                raise Malformed(f"a message has no content, only {strays!r:.80}")
        elif role != "tool" or isinstance(content, str) or are_parts(content) or "parts" in fields:
            results = self._content(content, message)
        elif len(fields) == 2 and isinstance(content, dict) and {*content} == {"type", "function"}:
            self.offer(content)  # Langfuse lists a LangChain request's tools as messages.
            return []
        else:
            message["content"] = as_json(content)
        if beside := [self.shown(one, role) for one in listed(fields.get("images"))]:  # Ollama's
            message["content"] = "\n".join(filter(None, [*beside, message["content"]]))
        if role == "assistant":
            if reasoning:
                message["reasoning_content"] = self._text(reasoning, message)
            # No table has padded calls that came as one JSON string, so they stay strings.
            each = map(as_json, listed(calls)) if isinstance(calls, str) else listed(calls)
            if found := [*map(self._call, each)]:
                message["tool_calls"] = found
            if len(fields) > 2 and _is_off(fields):
                message["weight"] = 0
        for key in ("name", "tool_call_id", "finish_reason"):
            if fields.get(key):
                message[key] = text_of(fields[key], key)
        return results if results and not message["content"] else [*results, message]

    def _roleless(self, fields: Fields) -> list[Message]:
        """Read a Responses API item, a message whose role is implied, or a prompt and answer."""
        if _is_item(fields) or _HOSTED.fullmatch(fields["type"]):
            return self.said("assistant", [fields])
        if role := role_of(fields):
            inner = fields["data"] if isinstance(fields.get("data"), dict) else fields
            return self._turn(inner | {"role": role})
        pair = {"system": SYSTEM, "user": (*PROMPT, "user", *INPUT), "assistant": ANSWER}
        texts = {role: first_of(fields, names) for role, names in pair.items()}
        if not isinstance(texts["user"], str | list):
            raise Malformed("a message has no role; use system, user, assistant or tool")
        return [m for role, t in texts.items() if t is not None for m in self.said(role, t)]

    def _content(self, content: Any, message: Message) -> list[Message]:
        """Put text or parts into `message`, and return any tool results among them."""
        answer = message["role"] == "assistant"
        if isinstance(content, str):
            if content.startswith(('[{"type"', "[{'type'")) and are_parts(nested(content)):
                content = self.unpacked(content, not answer or Reason.JSON_UNPACKED in self.notes)
            elif self.html and answer:
                content = _html_parts(content)
        if not isinstance(content, list | dict):
            message["content"] = text_of(content, "the content")
            return []
        texts: list[str] = []
        results, marks = [], set()
        for part in listed(content):
            fields = fields_of(part) if isinstance(part, dict) else {"text": part}
            kind = _type_of(fields) or min(fields, key=_is_unknown, default="")
            holds = "reasoning" if fields.get("thought") is True else _PARTS.get(kind)
            marks.add(answer and _is_off(fields))
            if holds == "reasoning":
                thought = self._text(first_of(fields, (kind, *_TEXT_KEYS)) or "", message)
                if not thought and (fields.get("summary") or fields.get("encrypted_content")):
                    self.notes.add(Reason.HOSTED)
                if thought := message.get("reasoning_content", "") + thought:
                    message["reasoning_content"] = thought
            elif holds == "call":
                call = self._call(first_of(fields, ("value", kind)) or fields)
                message.setdefault("tool_calls", []).append(call)
            elif holds == "result":
                results += self._result(fields, kind)
            elif _HOSTED.fullmatch(kind):
                self.notes.add(Reason.HOSTED)
            elif _MEDIA.search(kind):
                texts += filter(None, [self.shown(fields | {"type": kind}, message["role"])])
            elif (text := first_of(fields, _TEXT_KEYS + (kind,) * bool(holds))) is not None:
                texts.append(self._text(text, message))
            elif kind not in ("cache_point", "thought_signature"):
                raise Malformed(f"the content has a part that is not text or media: {part!r:.60}")
        if True in marks:
            message["weight"] = 0
            if False in marks:
                self.notes.add(Reason.PARTLY_OFF)
        message["content"] = "\n".join(texts)  # as vLLM joins them
        return results

    def _text(self, value: Any, message: Message) -> str:
        """Return the text in parts. If any is not to be learned, mark all of `message` so."""
        if not isinstance(value, list | dict):
            return text_of(value, "a part of the content")
        inner: Message = {"role": "assistant"}
        self._content(value, inner)
        if not is_learned(inner):
            message["weight"] = 0
        return inner["content"] or inner.get("reasoning_content", "")

    def _result(self, part: Fields, kind: str) -> list[Message]:
        keyed = isinstance(part.get(kind), dict)  # as in Gemini and Bedrock
        part = fields_of(part[kind]) if keyed else part
        content = first_of(part, ("content", "output", "response", "result", "value"))
        named = {"role": "tool", "tool_call_id": first_of(part, _ID_KEYS)}
        if keyed and isinstance(content, list):
            content = [_json_block(block) for block in content]
            return self._turn(named | {"parts": content})
        return self._turn(named | {"content": content, "name": keyed and part.get("name")})

    def _call(self, value: Any) -> Fields:
        """Read one call. Its arguments stay a string, as models write some that are not JSON."""
        call = nested(value)
        function = nested(call.get("function", call)) if isinstance(call, dict) else None
        fields = fields_of(function) if isinstance(function, dict) else {}
        if not (tool := first_of(fields, ("name", "tool_name"))):
            raise Malformed(f"a tool call should have a name and arguments, not be {value!r:.60}")
        given = first_of(fields, _ARGUMENT_KEYS) or {}
        if self.padded and call is value and without_nulls(given) != given:
            self.notes.add(Reason.NULLS)
            given = without_nulls(given)
        arguments = text_of(given, "arguments") if isinstance(given, str) else as_json(given)
        function = {"name": text_of(tool, "a tool's name"), "arguments": arguments}
        name = first_of(fields_of(call), _ID_KEYS)
        named = {"id": text_of(name, "a call's id")} if name else {}
        return named | {"type": "function", "function": function}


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
        choice = fields_of(inner[0])
        if "delta" in choice and "message" not in choice:
            raise Malformed("the reply is one chunk of a stream; log them all, or the whole reply")
        message = nested(choice.get("message") or choice.get("content"))
        if not isinstance(message, dict):
            message = {"content": choice.get("text", message)}
        return message | {"role": "assistant"}, choice.get("finish_reason", "")
    return inner if replied and (role_of(inner) or is_chat(inner)) else value, ""


def _assembled(chunks: list[Any]) -> tuple[Any, Any]:
    """Put the pieces of a stream together. Return its message, and why it ended if it did."""
    if chunks[0].get("type") == "response.created":  # The Responses API ends with the whole.
        whole = chunks[-1].get("response") or {}
        ended = whole.get("status") in ("completed", "incomplete")
        return whole.get("output"), (whole.get("incomplete_details") or "") if ended else None
    parts: defaultdict[Any, Fields] = defaultdict(dict)
    for place, piece in (one for chunk in chunks for one in _pieces(chunk)):
        for name, value in piece.items():
            if name in _STREAMED and value is not None:
                parts[place][name] = parts[place].get(name, "") + value
            elif value:
                parts[place].setdefault(name, value)
    ending = parts.pop("ending", {}).get("reason")
    return {"role": "assistant", "parts": [*parts.values()]}, ending


def _pieces(chunk: Fields) -> Iterator[tuple[Any, Fields]]:
    """Yield each piece of a part in a chunk, after a key that tells the part from the others."""
    if chunk.get("type") == "message_delta":  # Anthropic's
        yield "ending", {"reason": chunk["delta"].get("stop_reason") or "stop"}
    elif block := chunk.get("content_block") or chunk.get("delta"):
        yield chunk["index"], block
    for choice in chunk.get("choices") or chunk.get("candidates") or ():
        if choice.get("index"):
            continue
        yield "ending", {"reason": choice.get("finish_reason") or choice.get("finishReason")}
        for part in (choice.get("content") or {}).get("parts") or ():  # Gemini's
            yield id(part) if part.get("text") is None else f"text {part.get('thought')}", part
        delta = choice.get("delta") or {"content": choice.get("text")}  # OpenAI's
        yield "thought", {"thinking": delta.get("reasoning_content") or delta.get("reasoning")}
        yield "text", {"text": delta.get("content") or delta.get("refusal")}
        for call in delta.get("tool_calls") or ():
            function = call.get("function") or {}
            yield call.get("index", 0), {"type": "tool_call", "id": call.get("id"), **function}


def _type_of(part: Fields) -> str:
    """Return the type of a part. Vercel's SDK gives none to the calls in a reply."""
    call = {"toolName", "toolCallId"} <= part.keys() and not part.keys().isdisjoint(_ARGUMENT_KEYS)
    return str(part.get("type") or ("tool_call" if call else "")).replace("-", "_")


def _is_item(value: Any) -> bool:
    return isinstance(value, dict) and _PARTS.get(_type_of(value), "text") != "text"


def _is_unknown(key: str) -> bool:
    return not (key in _PARTS or _HOSTED.fullmatch(key))


def _is_off(fields: Fields) -> bool:
    """Say whether a message or a part is marked, even partly, as not to be learned."""
    spans = listed(fields.get("train_detail") or fields.get("training_detail"))
    return any(fields.get(name) in (0, "0", "0.0", "false", "False") for name in _LEARN) or any(
        _is_off(span) for span in spans if isinstance(span, dict)
    )


def _json_block(block: Any) -> Any:
    return as_json(block["json"]) if isinstance(block, dict) and "json" in block else block


def _html_parts(content: str) -> list[Any]:
    """Split an answer that Open WebUI stored into its reasoning, its tool steps and its text."""
    parts: list[Any] = [_DETAILS.sub("", content)]
    for kind, inner in _DETAILS.findall(content):
        text = html.unescape(re.sub(r"(?m)^> ?", "", inner))
        parts.append({"type": kind if kind == "reasoning" else "hosted_call", "text": text})
    return parts


def _schema(tool: Fields) -> Fields:
    if "function" not in tool and "name" not in tool:
        return tool
    function = nested(tool.get("function")) or {k: v for k, v in tool.items() if k != "type"}
    if isinstance(function, dict):
        for key in [k for k in function if re.fullmatch(r"parameters.*|input_?[sS]chema", k)]:
            schema = nested(function[key])
            function = {k: v for k, v in function.items() if k != key or k == "parameters"}
            wrapped = isinstance(schema, dict) and schema.keys() == {"json"}
            function["parameters"] = schema["json"] if wrapped else schema
    return (tool if "function" in tool else {"type": "function"}) | {"function": function}


def _is_padded(schema: Any) -> bool:
    """Say whether there is a null where a schema has no use for one."""
    if isinstance(schema, list):
        return any(map(_is_padded, schema))
    return isinstance(schema, dict) and any(
        item is None or _is_padded(item) for key, item in schema.items() if key not in _MAY_BE_NULL
    )
