"""This module finds the reply in a log's row, or the sign that the request failed."""

import re
from typing import Any

from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.fields import Fields, fields_of, first_of, is_filled, listed, nested
from asyncdflash.data.read.messages import is_chat, is_message
from asyncdflash.data.read.names import ASKING, MAIN, NAMES, REPLIES
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed
from asyncdflash.data.read.streams import assembled, events, is_stream

# An envelope holds the next one in a field of `_INSIDE`. The innermost may hold text in `_TEXT`.
_INSIDE = (*NAMES["answer"], *REPLIES, "body", "data", "json", "message", "messages")
_TEXT = ("content", "text", "output_text")
_OF_A_PART = ("content", "text", "value", "refusal", "thinking", "reasoning")
_ERRORS = ("error", "error_str", "error_message", "exception")
_STATUSES = ("status", "status_code", "http_status", "response_status", "level", "type")
_FAILED = re.compile(r"fail(ed|ure)?|error(ed)?|cancell?ed|expired|timeout|timed_out")
_HTTP_ERROR = re.compile(r"[45]\d\d(\.0)?")
_ENDINGS = ("finish_reason", "stop_reason", "done_reason", "incomplete_details")
_CUT = re.compile(
    r"\b(length|max_(output_)?tokens|model_context_window_exceeded|content_filter|abort)\b"
)
_OPENS_A_REPLY = re.compile(r'\s*\{\s*"(id": ?"(chatcmpl-|resp_|msg_)|choices": ?\[\s*\{)')


def unwrap_reply(reading: Reading) -> None:
    """Set `reading.reply` or `reading.failed`. An answer that is plain text stays in its column."""
    fields, filled = reading.fields, reading.filled_parts()
    asked = [fields[filled[part]] for part in ASKING if part in filled]
    if not asked and not filled.keys().isdisjoint(MAIN):
        return  # Plain text, or token ids.
    levels = [dict(fields)]
    if _has_choices(fields):
        reading.reply, reading.wrapped = _choice(reading.take("choices"), levels, reading), True
    elif asked and "content" in fields and ("stop_reason" in fields or "role" in fields):
        reading.reply, reading.wrapped = _assistant(nested(reading.take("content"))), True
    else:
        _open_column(reading, asked, levels)
    if "output" in levels[-1] and str(levels[-1].get("id")).startswith("resp"):
        reading.response_id = levels[-1]["id"]
    answered = "answer" in filled or (asked and _ends_answered(asked[0]))
    # Among the columns of other data, `error` and `status` may be about anything.
    logged = reading.wrapped or not answered or ("answer" in filled and "messages" in filled)
    reading.failed = any(_says_failed(level, logged, reading) for level in levels)
    if any(_CUT.search(str(level[key])) for level in levels for key in _ENDINGS if key in level):
        if reading.fields.get("finish_reason") != "length":
            reading.spellings.add("cut off")
        reading.fields["finish_reason"] = "length"


def _open_column(reading: Reading, asked: list[Any], levels: list[Fields]) -> None:
    """Take the reply from the answer's column, or else from any column that holds one."""
    fields, answer = reading.fields, reading.filled_parts().get("answer")
    found: dict[str, Any] = {}
    if answer:
        likely = reading.wrapped or not asked or is_chat(nested(asked[0]))
        value = events(fields[answer]) if likely else fields[answer]
        value = reading.unpacked(value, _is_reply, likely)
        # A lone message or content part is no envelope. It stays in its column, as an answer.
        bare = value is fields[answer] and is_message(value) and "stop_reason" not in value
        envelope = (
            isinstance(value, dict)
            and bool(value)
            and (reading.wrapped or value.keys().isdisjoint(_OF_A_PART))
        )
        envelope |= likely and reading.unpack_json is not False and _is_cut_short(value)
        if is_stream(value) or (not bare and (envelope or _is_reply(value))):
            found[answer] = value
    if not found and "answer" not in reading.columns:
        for name, cell in fields.items():
            usual = name in REPLIES and is_filled(cell)
            if (usual or reading.wrapped) and name != answer and "rejected" not in name:
                value = nested(events(cell))
                if _is_reply(value):
                    found[name] = value
                elif usual and not answer and (reading.wrapped or not asked):
                    found[name] = cell
    if found:
        name = min(found, key=lambda name: name not in REPLIES)
        reading.take(name)
        reading.spellings.add("a reply")
        reading.wrapped = True
        reading.reply = _opened(found[name], levels, reading)


def _opened(value: Any, levels: list[Fields], reading: Reading) -> list[Any] | None:
    """Return the messages of a reply, and add each envelope on the way to `levels`."""
    value = events(value)
    if isinstance(value, str) and (_is_reply(inner := nested(value)) or is_chat(inner)):
        value = inner
    if _is_cut_short(value):
        raise Malformed("the reply is not valid JSON; the log may have cut it short")
    if is_stream(value):
        value = assembled(value)
    if not isinstance(value, dict):
        return value if is_chat(value) else _assistant(value)
    fields = fields_of(value)
    levels.append(fields)
    if (choices := listed(fields.get("choices"))) and isinstance(choices[0], dict):
        return _choice(choices, levels, reading)
    if is_message(fields):
        return [value]
    if _says_failed(fields, True, reading):
        return None
    if inside := next((name for name in _INSIDE if is_filled(fields.get(name, ""))), None):
        return _opened(fields[inside], levels, reading)
    if not fields.keys().isdisjoint((*_TEXT, *_INSIDE, "choices")):
        text = first_of(fields, _TEXT) or ""
        return [fields | {"role": "assistant", "content": "" if isinstance(text, dict) else text}]
    if any(_says_failed(level, True, reading) for level in levels):
        return None
    raise Malformed(
        f"the reply has the fields {[*value]!r:.120}, and none is known to hold an answer; "
        "save it as OpenAI's or Anthropic's API returns it, or as text"
    )


def _assistant(content: Any) -> list[Any]:
    return [{"role": "assistant", "content": content}]


def _choice(choices: Any, levels: list[Fields], reading: Reading) -> list[Any]:
    first, *others = listed(choices)
    if others:
        reading.notes.add(Reason.OTHER_CHOICES)
    levels.append(first := fields_of(first))
    if "delta" in first and "message" not in first:
        raise Malformed("the reply is one chunk of a stream; log them all, or the whole reply")
    message = nested(first.get("message"))
    if isinstance(message, dict):
        return [message | {"role": "assistant"}]
    return _assistant(first.get("text", message))


def _has_choices(fields: Fields) -> bool:
    """Say whether `choices` are a completion's, and not a multiple-choice question's."""
    choices = nested(fields.get("choices"))
    first = choices[0] if isinstance(choices, list) and choices else None
    return isinstance(first, dict) and not first.keys().isdisjoint(
        ("message", "delta", "finish_reason")
    )


def _is_reply(value: Any) -> bool:
    """Say whether a value has the shape of an API's reply, which other JSON seldom has."""
    if not isinstance(value, dict):
        return is_stream(value)
    error = value.get("error")
    return (
        _has_choices(value)
        or is_chat(value.get("output"))
        or (is_message(value) and value.get("role") == "assistant")
        or (isinstance(error, dict) and "message" in error and not error.keys() <= {"message"})
        or any(_is_reply(nested(value[name])) for name in _INSIDE if name in value)
    )


def _is_cut_short(value: Any) -> bool:
    return isinstance(value, str) and bool(_OPENS_A_REPLY.match(value)) and nested(value) is value


def _ends_answered(asked: Any) -> bool:
    turns = nested(asked)
    if not isinstance(turns, list) or len(turns) < 2:
        return False
    last = turns[-1]
    return not (isinstance(last, dict) and last.get("role") in ("user", "tool"))


def _says_failed(fields: Fields, logged: bool, reading: Reading) -> bool:
    taken = reading.columns.values()
    for name in _STATUSES:
        if name in fields and name not in taken:
            status = str(fields[name]).lower()
            if "status" in name and _HTTP_ERROR.fullmatch(status):
                return True
            if (reading.wrapped or (logged and "status" in name)) and _FAILED.fullmatch(status):
                return True
    errors = (nested(fields[name]) for name in _ERRORS if name in fields and name not in taken)
    said = any(error and str(error).lower() not in ("none", "null", "false") for error in errors)
    return logged and (said or fields.get("success") is False)
