"""This module reads a row's columns into a conversation, once any log has been unwrapped."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from asyncdflash.data.read.conversation import Conversation, Message
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.fields import fields_of, is_filled, nested, plain_name, text_of
from asyncdflash.data.read.messages import is_chat, is_message, joined, read_chat, said
from asyncdflash.data.read.names import MAIN, NAMES, PART, REPLIES, REQUESTS, choose, is_bookkeeping
from asyncdflash.data.read.pieces import read_segments, read_tokens
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed, Row
from asyncdflash.data.read.switches import is_rejected, template_options
from asyncdflash.data.read.thoughts import CLOSE, OPEN, reasoning_end
from asyncdflash.data.read.tools import read_tools
from asyncdflash.data.read.written import WRITTEN, attach

_CURE = "name yours, as in --set data.columns.prompt=NAME --set data.columns.answer=NAME"
_MEDIA = {"image", "images", "video", "videos", "audio", "audios"}
# With one of these, a row of messages is one request of a log.
_OF_A_LOG = {"request_id", "trace_id", "session_id", "timestamp", "ts", "created_at", "usage"}
_OF_A_REPLY = {*REPLIES, *NAMES["answer"], "choices"} - {"result"}
_PROSE = re.compile(r"\S\s+\S|[^\x00-\x7f]{4}")


def rows_inside(row: Row, columns: Mapping[str, str]) -> Iterator[Row]:
    """Yield the rows in `{"data": [...]}` or in a table by column or by id; else the row itself."""

    def main_of(value: dict[str, Any]) -> str | None:
        """Return the main part that an object has, if it has the columns of a row."""
        parts = choose(map(plain_name, value), columns)
        return next((part for part in MAIN if part in parts), None)

    value, inner = row.value, None
    if isinstance(value, dict) and value:
        objects = all(isinstance(v, dict) and v for v in value.values())
        if objects and all(all(map(str.isdigit, v)) for v in value.values()):
            indices = next(iter(value.values()))
            inner = [{name: cells.get(i) for name, cells in value.items()} for i in indices]
        elif not main_of(value) and _words(value).isdisjoint((*REQUESTS, "custom_id")):
            lists = [v for v in value.values() if isinstance(v, list) and v]
            lists = [v for v in lists if isinstance(v[0], dict) and not is_chat(v)]
            if not _words(value).isdisjoint(_OF_A_REPLY):
                lists = [v for v in lists if main_of(v[0]) and "finish_reason" not in v[0]]
            if len(lists) == 1:
                inner = lists[0]
            elif objects and len(value) > 1 and len(kinds := {*map(main_of, value.values())}) == 1:
                inner = [*value.values()] if None not in kinds else None
    if inner is None:
        yield row
    else:
        yield from (Row(f"{row.source}, item {n}", item) for n, item in enumerate(inner, 1))


def _words(names: Iterable[str]) -> set[str]:
    return {word for name in names for word in plain_name(name).split(".")}


def take_row(value: Any, reading: Reading) -> None:
    """Give `reading` the fields of a row."""
    value = nested(value)
    if isinstance(value, list):
        value, reading.columns = {"messages": value}, {}
    if not isinstance(value, dict):
        raise Malformed(f'a row should be an object such as {{"prompt": ...}}, not {value!r:.60}')
    reading.fields = fields_of(value)


def read_layout(reading: Reading) -> Conversation | None:
    """Return the conversation in a row, or None if its fields are empty."""
    fields, place = reading.fields, reading.source
    if "role" in fields and is_message(fields) and not reading.columns:
        raise Malformed('the row is a single message; group each chat as {"messages": [...]}')
    logged = reading.wrapped or not _OF_A_LOG.isdisjoint(fields)
    options = template_options(reading)
    filled = reading.filled_parts()
    parts = choose(fields, reading.columns) | filled
    if filled.keys().isdisjoint(("messages", "prompt", "input")):
        if "tokens" in filled:
            text = text_of(reading.take(filled["text"]), "the text") if "text" in filled else None
            pieces = read_tokens(filled["tokens"], reading)
            return pieces and Conversation([], place, text=text, pieces=pieces)
        if "segments" in filled and "text" not in filled:
            pieces = read_segments(filled["segments"], reading)
            return pieces and Conversation([], place, pieces=pieces)
        if "text" in filled and "answer" not in filled:
            return Conversation([], place, text=text_of(reading.take(filled["text"]), "the text"))
    tools = read_tools(reading.take(filled["tools"]), reading) if "tools" in filled else None
    asked, is_request = _asked(parts, filled, reading)
    answer = _answer(asked, parts, filled, reading)
    messages = joined(reading.history + asked + answer, reading)
    if answer and answer[0]["role"] == "assistant" and not asked:
        raise Malformed(_no_prompt(parts, filled, reading))
    if all(m["role"] == "system" or (m["role"] == "user" and not m["content"]) for m in messages):
        return None
    if [*map(dict.keys, messages)] == [{"role", "content"}] and messages[0]["role"] == "assistant":
        reading.notes.add(Reason.LONE_ANSWER)
        return Conversation([], place, text=messages[0]["content"])
    messages = _system(messages, filled, reading) + messages
    _mark(messages, reading)
    if (ids := nested(fields.pop(WRITTEN, None))) and not attach(ids, messages):
        reading.notes.add(Reason.IDS_EDITED)
    logged = logged or bool(is_request and answer) or bool(reading.history or reading.response_id)
    return Conversation(messages, place, tools, options=options, logged=logged)


def unread_columns(reading: Reading, unanswered: bool) -> Iterator[str]:
    """Yield the columns that were not read, and whose content the user may have meant to use.

    Those are the ones with a known name or with prose. Beside a prompt with no answer, any text
    counts, since it may be the answer.
    """
    for name, value in (reading.set_aside | reading.fields).items():
        if not is_filled(value) or value in ("{}", "[]") or is_bookkeeping(name):
            continue
        if name in _MEDIA:
            reading.notes.add(Reason.MEDIA)
        elif (
            name in PART
            or (unanswered and not reading.wrapped and isinstance(value, str))
            or _has_prose(value)
        ):
            yield name


def _has_prose(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_prose, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and bool(_PROSE.search(value))


def _asked(
    parts: dict[str, str], filled: dict[str, str], reading: Reading
) -> tuple[list[Message], bool]:
    """Return the messages before the answer's column, and whether they came as messages."""
    if "messages" in filled:
        return read_chat(reading.take(filled["messages"]), reading), True
    if name := filled.get("prompt") or filled.get("input"):
        if "text" in filled and "answer" not in parts and reading.reply is None:
            raise Malformed(
                f"{filled['text']!r} could be the answer or the whole text; choose with --set "
                f"data.columns.answer={filled['text']} or --set data.columns.text={filled['text']}"
            )
        history = read_chat(reading.take(filled["history"]), reading) if "history" in filled else []
        prompt = reading.take(name)
        prompt = nested(prompt) if name == "turns" else reading.unpacked(prompt, is_chat, True)
        if is_message(prompt) or is_chat(prompt):
            return history + read_chat([prompt] if is_message(prompt) else prompt, reading), True
        several = isinstance(prompt, list) and all(isinstance(turn, str) for turn in prompt)
        turns = [m for one in (prompt if several else [prompt]) for m in said("user", one, reading)]
        if turns:
            turns[-1]["content"] += "".join(f"\n\n{text}" for text in _inputs(filled, reading))
        return history + turns, False
    if "text" in filled:
        return said("user", reading.take(filled["text"]), reading), False
    answered = "answer" in filled or reading.reply is not None
    if reading.fields and not answered and parts.keys().isdisjoint(MAIN):
        named = [*reading.columns.values()]
        wanted = f"the columns {named}" if named else "a known layout"
        raise Malformed(f"the fields {[*reading.fields]!r:.200} do not have {wanted}; {_CURE}")
    return [], False


def _inputs(filled: dict[str, str], reading: Reading) -> Iterator[str]:
    """Yield the texts that follow the prompt, from every column that is named like an input."""
    first, columns = filled.get("input"), reading.columns
    others = NAMES["input"] if first and "input" not in columns else ()
    for name in dict.fromkeys([first, *others]):
        value = reading.fields.get(name or "", "")
        texts = value if isinstance(value, list) else [value]
        if not (name and is_filled(value)) or (name != first and name in columns.values()):
            continue
        if name == first or all(isinstance(text, str) for text in texts):
            reading.take(name)
            if name != first or texts is value:
                reading.spellings.add("several inputs")
            yield from filter(str.strip, (text_of(text, f"the {name}") for text in texts))


def _answer(
    asked: list[Message], parts: dict[str, str], filled: dict[str, str], reading: Reading
) -> list[Message]:
    """Return the turns that follow `asked`, and remove from `asked` whatever they repeat."""
    complete = bool(asked) and asked[-1]["role"] == "assistant"
    if reading.reply is not None:
        turns = read_chat(reading.reply, reading)
    elif "answer" not in (filled if "messages" in filled or not asked else parts):
        return []
    elif complete and "messages" in filled:
        return []  # The column is a reference answer, or a copy.
    else:
        turns = _answer_column(asked, reading.take(parts["answer"]), filled, reading)
    if turns and turns[0]["role"] in ("system", "user"):
        asked.clear()  # Preference data repeats the prompt at the start of the chosen answer.
    elif complete and turns and reading.reply is not None:
        # The log has added the reply to the request, or the request began the answer.
        begun = asked.pop()["content"]
        if not joined(turns, reading)[0]["content"].startswith(begun):
            turns[0]["content"] = begun + turns[0]["content"]
    return turns


def _answer_column(
    asked: list[Message], value: Any, filled: dict[str, str], reading: Reading
) -> list[Message]:
    if isinstance(value, str) and value.startswith("[") and is_chat(inner := nested(value)):
        value = reading.unpacked(value, is_chat, _goes_on(asked, inner, filled, reading))
    if is_message(value) or is_chat(value):
        return read_chat([value] if is_message(value) else value, reading)
    turns = said("assistant", value, reading)
    if "reasoning" in filled:
        thought = text_of(reading.take(filled["reasoning"]), "the reasoning")
        turns[-1]["reasoning_content"] = thought
    return turns


def _goes_on(
    asked: list[Message], turns: list[Any], filled: dict[str, str], reading: Reading
) -> bool:
    """Say whether messages in an answer's JSON continue this chat, and are not merely its text."""
    scratch = Reading(reading.source, reading.entry, {}, reading.unpack_json)
    try:
        found = read_chat(turns, scratch)
    except Malformed:
        return False
    questions = [[m["content"] for m in chat if m["role"] == "user"] for chat in (asked, found)]
    if found[0]["role"] != "assistant":
        return questions[1][: len(questions[0])] == questions[0]
    structured = reading.wrapped or "messages" in filled or Reason.JSON_UNPACKED in reading.notes
    return not questions[1] and (structured or "instructions" in reading.fields)


def _no_prompt(parts: dict[str, str], filled: dict[str, str], reading: Reading) -> str:
    if reading.reply is not None:
        return "the row is a reply with no request; add the file that has the requests"
    if not parts.keys().isdisjoint(MAIN):
        return "the row has an answer but its prompt is empty"
    name = filled["answer"]
    return (
        f"the fields {[*reading.fields, name]!r:.200} have an answer and no prompt; {_CURE}, or "
        f"learn it as plain text with --set data.columns.text={name}"
    )


def _system(messages: list[Message], filled: dict[str, str], reading: Reading) -> list[Message]:
    """Return the system column's turn. Only `instructions` may precede another system turn."""
    name = filled.get("system")
    if not name or (messages[0]["role"] == "system" and "instructions" not in name):
        if name and reading.fields[name] == messages[0]["content"]:
            reading.take(name)
        return []
    system = reading.take(name)
    return read_chat(system, reading) if is_chat(system) else said("system", system, reading)


def _mark(messages: list[Message], reading: Reading) -> None:
    """Apply what the row says of its last answer, and count the guesses about tags."""
    last = messages[-1]
    if last["role"] == "assistant":
        if reason := reading.fields.pop("finish_reason", None):
            last.setdefault("finish_reason", text_of(reason, "finish_reason"))
        if is_rejected(reading):
            last["weight"] = 0
    for message in messages:
        if message["role"] == "assistant" and "think>" in (content := message["content"]):
            end = reasoning_end(message)
            if CLOSE in content[end:] or (not end and content.lstrip().startswith(OPEN)):
                reading.notes.add(Reason.TAG_AS_TEXT)
            if end and OPEN not in content[:end]:
                reading.notes.add(Reason.LONE_TAG)
