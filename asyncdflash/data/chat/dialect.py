"""This module finds out what a chat template can express, and fits messages to that.

There is no table of model families. Each question is answered by rendering a small conversation
that holds `MARK`, and looking for the mark in the result. `adapt` then writes as text whatever the
template cannot express.
"""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from asyncdflash.data.read.conversation import CLOSE, OPEN, Message, reasoning_end
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.images import in_parts, markers_in
from asyncdflash.data.read.row import Malformed
from asyncdflash.errors import InputError, first_line

Tools = list[dict[str, Any]] | None
MARK = "Zq7markZq7"

_MOST_VARIANTS = 64
_CLOCK = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_USER = {"role": "user", "content": "question"}
_ANSWER = {"role": "assistant", "content": MARK}
_THOUGHT = {"reasoning_content": MARK, "thinking": MARK}
_RESULT = {"role": "tool", "content": MARK, "tool_call_id": "call00000"}


class Seeing(Protocol):
    """This is what a template needs of a target that takes images. `Sight` explains it."""

    @property
    def placeholder(self) -> str: ...
    def spelled(self, marker: re.Match[str]) -> str: ...
    def signed(self, tokens: list[int], markers: Sequence[re.Match[str]]) -> list[int]: ...


class Ending(NamedTuple):
    """An ending is the text that follows an answer's own."""

    generated: str  # by the model, up to and including its end-of-turn token
    trailer: str  # by the template, after that
    missing: bool  # the template writes `generated` only once another turn follows


def thinking_switches(thinking: bool | None) -> dict[str, Any]:
    """Return the template's variables for `data.thinking`. Templates know one name or the other."""
    return {} if thinking is None else dict.fromkeys(("enable_thinking", "thinking"), thinking)


class Dialect:
    """A dialect renders messages with one chat template, and says what the template can do."""

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool | None,
        today: date | None = None,
        sight: Seeing | None = None,
    ) -> None:
        self.tokenizer, self.today, self.sight = tokenizer, today or date.today(), sight
        self.options = thinking_switches(thinking)
        self._variants: dict[str, Dialect] = {}

    def given(self, options: Mapping[str, Any]) -> "Dialect":
        """Return the dialect for a request whose own template variables override ours."""
        template = str(self.tokenizer.chat_template) if options else ""
        used = {k: v for k, v in options.items() if k in template and k not in self._reserved}
        if not used:
            return self
        key = repr(sorted(used.items()))
        if key not in self._variants:
            if len(self._variants) == _MOST_VARIANTS:
                self._variants.clear()
            variant = self._variants[key] = Dialect(self.tokenizer, None, self.today, self.sight)
            variant.options = self.options | used
        return self._variants[key]

    @cached_property
    def _reserved(self) -> set[str]:
        """Return the names that steer transformers or hold the chat, which data must not set."""
        steering = inspect.signature(self.tokenizer.apply_chat_template).parameters
        return {*steering, *self.tokenizer.special_tokens_map, "messages", "conversations", "self"}

    def first_question(self, text: str) -> str | None:
        """Find the first user's turn in a chat that this template rendered; None if it cannot."""
        header, end = self._around_question
        _, found, rest = text.partition(header) if header else ("", "", "")
        return rest.partition(end)[0] if found and end else None

    @cached_property
    def _around_question(self) -> tuple[str, str]:
        """Return the text before and after a user's turn, or empty strings if it is unknown."""
        probe = [_USER, _ANSWER, _USER | {"content": MARK}]
        chat = self.tokenizer.chat_template and self.try_render(probe, prompt=True)
        if not chat or MARK not in chat:
            return "", ""
        *_, header, after = chat.split(MARK)
        if not self.ending.missing:
            header = header.removeprefix(self.ending.generated).lstrip()
        token = self._added.search(after)
        return header, token[0] if token else after

    def spells_a_special_token(self, messages: list[Message]) -> bool:
        """Say whether any message has text that the tokenizer would turn into a special token."""
        return any(self._special.search(message["content"]) for message in messages)

    @cached_property
    def _special(self) -> re.Pattern[str]:
        added = self.tokenizer.added_tokens_decoder.values()
        special = {token.content for token in added if token.special} - {OPEN, CLOSE}
        return re.compile("|".join(map(re.escape, special)) or "(?!)")

    def render(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        """Render the messages, followed by the header of the next answer if `prompt` is set.

        Raises `Malformed` if the template refuses them.
        """
        if not self.tokenizer.chat_template:
            raise InputError(
                f"the target {self.tokenizer.name_or_path} has no chat template, which "
                "conversations need; use its instruct version, put the template that you serve "
                'it with in its folder as chat_template.jinja, or give rows of {"text": ...}'
            )
        markers = markers_in(messages) if self.sight else []
        if markers:
            messages = [in_parts(one, lambda _: {"type": "image"}) for one in messages]
        if self._wants_parts:
            messages = [_in_parts(one) if type(one["content"]) is str else one for one in messages]
        text = self._apply(messages, tools, prompt)
        if not (markers and self.sight):
            return text
        for marker in markers:
            self.sight.spelled(marker)  # It refuses now, while the row is known.
        first, *rest = text.split(self.sight.placeholder)
        if len(rest) != len(markers):
            raise Malformed(
                f"it has {len(markers)} images, and its prompt has places for {len(rest)}"
            )
        return first + "".join(one[0] + after for one, after in zip(markers, rest, strict=True))

    def try_render(
        self, messages: list[Message], tools: Tools = None, prompt: bool = False
    ) -> str | None:
        """Render as `render` does, but return None if the template refuses the messages."""
        try:
            return self.render(messages, tools, prompt)
        except Malformed:
            return None

    def _apply(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                tools=tools,
                add_generation_prompt=prompt,
                tokenize=False,
                chat_template=self._dated(self.tokenizer.get_chat_template(tools=tools)),
                **self.options,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Malformed(
                f"the target's chat template refuses it ({first_line(error)})"
            ) from None

    def _dated(self, template: str) -> str:
        """Write `today` into the template, since transformers lets no caller replace its clock."""
        return _CLOCK.sub(lambda call: repr(self.today.strftime(call[2])), template)

    @cached_property
    def _wants_parts(self) -> bool:
        """Some vision-language templates see text only in a list of content parts."""
        question = _USER | {"content": MARK}
        for message in (question, _in_parts(question)):
            with suppress(Malformed):
                if MARK in self._apply([message], prompt=True):
                    return message is not question
        return False

    @cached_property
    def has_thinking_switch(self) -> bool:
        """Say whether turning thinking on or off changes the prompt."""
        prompts = {Dialect(self.tokenizer, thinking).opening for thinking in (True, False)}
        return len(prompts - {None}) == 2

    @cached_property
    def adds_empty_thought(self) -> bool:
        """Say whether the template puts an empty thinking block between a prompt and its answer."""
        return self.lead.replace("\n", "") == OPEN + CLOSE

    @cached_property
    def has_system(self) -> bool:
        """Say whether the template shows a system turn."""
        return self._shows([{"role": "system", "content": MARK}, _USER], prompt=True)

    @cached_property
    def has_reasoning(self) -> bool:
        """Say whether the template shows the reasoning field of the last answer."""
        return self._shows([_USER, _ANSWER | {"content": "answer"} | _THOUGHT])

    @cached_property
    def around_reasoning(self) -> tuple[str, str] | None:
        """Return the text around reasoning, if the template shows it only before a tool call.

        Gemma 4's does so, yet the model writes the same before any answer.
        """
        if self.has_reasoning:
            return None
        bare, reasoned = (self.try_render([_USER, _calling("f") | one]) for one in ({}, _THOUGHT))
        if not (bare and reasoned and MARK in reasoned):
            return None
        # Both may go on with the same characters, which would be mistaken for the header's.
        header = (self.try_render([_USER, _ANSWER]) or "").partition(MARK)[0]
        before, _, after = reasoned.removeprefix(header).partition(MARK)
        call = bare.removeprefix(header)
        fits = bare.startswith(header) and after.endswith(call) and after != call
        return (before, after.removesuffix(call)) if fits else None

    @cached_property
    def opening(self) -> str | None:
        """Return the prompt for one question, by which two settings of a template are compared."""
        return self.try_render([_USER], prompt=True)

    @cached_property
    def end_of_call(self) -> str:
        """Return the token with which the model hands over to a tool, or "" if it has none."""
        if not (self.has_tool_calls and self.ending.generated):
            return ""
        call = self.render([_USER, _calling("f")])
        if not self.ending.missing:
            return self._last_special(call)
        answered = self.try_render([_USER, _calling("f"), _RESULT]) or ""
        header = answered.startswith(call) and self._special.match(answered[len(call) :].lstrip())
        return header[0] if header else ""

    @cached_property
    def stop_tokens(self) -> list[int]:
        """Return the special tokens with which the model ends a turn or a tool call."""
        ends = {self._last_special(self.ending.generated), self.end_of_call} - {""}
        return sorted(self.tokenizer.convert_tokens_to_ids([*ends]))

    def _last_special(self, text: str) -> str:
        """Return the special token that ends `text`, or "" if something else does."""
        last = ["", *self._special.findall(text)][-1]
        return last if text.rstrip().endswith(last) else ""

    @cached_property
    def has_tool_list(self) -> bool:
        """Say whether the template shows the tools that a request offers."""
        parameters = {"type": "object", "properties": {}, "required": []}
        function = {"name": MARK, "description": "a tool", "parameters": parameters}
        return self._shows([_USER], [{"type": "function", "function": function}], prompt=True)

    @cached_property
    def has_tool_calls(self) -> bool:
        """Say whether the template shows a tool call and its result."""
        return self._shows([_USER, _calling(MARK)]) and self._shows([_USER, _calling("f"), _RESULT])

    @cached_property
    def has_parallel_calls(self) -> bool:
        """Say whether the template shows a second tool call in the same turn."""
        return self._shows([_USER, _calling("f", MARK)])

    @cached_property
    def refuses_text_with_reasoned_call(self) -> bool:
        """Say whether a call may not have both reasoning and text: gpt-oss has room for one."""
        call = _calling(MARK) | {"content": "text", "reasoning_content": "why", "thinking": "why"}
        return self.has_tool_calls and not self._shows([_USER, call])

    @cached_property
    def lead(self) -> str:
        """Return what the model writes before an answer's text, such as gpt-oss's channel."""
        prompt = self.render([_USER], prompt=True)
        before = self.render([_USER, _ANSWER]).rpartition(MARK)[0]
        return before[len(prompt) :] if before.startswith(prompt) else ""

    @cached_property
    def ending(self) -> Ending:
        """Return what the model, and then the template, write after an answer's text."""
        try:
            _, found, last = self.render([_USER, _ANSWER]).rpartition(MARK)
        except Malformed as problem:
            raise InputError(f"cannot render one question and its answer: {problem}") from None
        if not found:
            raise InputError(
                f"the chat template of {self.tokenizer.name_or_path} leaves the assistant's "
                "answer out; give the target the template that it is served with"
            )
        followed = self.try_render([_USER, _ANSWER, _USER], prompt=True)
        between = last if followed is None else followed.rpartition(MARK)[2]
        # The model does not write what appears only after the last turn, as Phi's end of text does.
        in_both = last[: shared_length(last, between)]
        if end := self._end_of_turn(in_both) or self._end_of_turn(last):
            return Ending(last[:end], last[end:], missing=False)
        # GLM ends its turn by writing the user's header.
        if header := re.match(rf"\s*(?:{self._added.pattern})", between):
            return Ending(header[0], last, missing=True)
        return Ending("", last, missing=False)

    @cached_property
    def _added(self) -> re.Pattern[str]:
        tokens = [token for token in self.tokenizer.get_added_vocab() if token.strip()]
        return re.compile("|".join(map(re.escape, sorted(tokens, key=len)[::-1])) or "(?!)")

    def _end_of_turn(self, text: str) -> int:
        """Return where the end-of-turn token ends in `text`, or 0 if there is none.

        It is the first added token, unless an end-of-sequence token follows with only added tokens
        between.
        """
        first = token = self._added.search(text)
        while token:
            if token[0] == self.tokenizer.eos_token:
                return token.end()
            token = self._added.match(text, token.end())
        return first.end() if first else 0

    def _shows(self, messages: list[Message], tools: Tools = None, prompt: bool = False) -> bool:
        return MARK in (self.try_render(messages, tools, prompt) or "")


def shared_length(first: str, second: str) -> int:
    """Count the characters that both texts start with."""
    differing = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differing, min(len(first), len(second)))


def _in_parts(message: Message) -> Message:
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _calling(*names: str) -> Message:
    calls = [
        {"id": f"call{i:05}", "type": "function", "function": {"name": name, "arguments": {"a": 1}}}
        for i, name in enumerate(names)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}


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
