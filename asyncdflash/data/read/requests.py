"""This module finds the request in a log's row, and lifts its fields to the top of the row."""

from typing import Any

from asyncdflash.data.read.fields import Fields, fields_of, is_filled, nested
from asyncdflash.data.read.messages import is_chat
from asyncdflash.data.read.names import ASKING, ENVELOPES, MAIN, NAMES, PART, REPLIES, REQUESTS
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed

# Objects in a request that hold more of its settings.
_SETTINGS = ("model_parameters", "optional_params", "invocation_params", "kwargs", "extra_body")
_SETTING_NAMES = ("tools", "chat_template_kwargs", "enable_thinking", "reasoning_effort")
_NOT_A_REQUEST = {*NAMES["answer"], *REPLIES, "rejected", "rejected_response"}


def unwrap_request(reading: Reading) -> None:
    """Leave the request's own fields at the top of the row, however deep they were."""
    while found := _envelope(reading):
        name, inner = found
        reading.take(name)
        reading.wrapped = True
        if any(PART.get(key) in ASKING for key in inner):
            # Beside a request, a column such as `user` or `query` is about the log, not the chat.
            for key in [key for key in reading.fields if PART.get(key) in MAIN]:
                reading.set_aside[key] = reading.fields.pop(key)
        reading.fields |= inner
        reading.columns = {part: key for part, key in reading.columns.items() if key != name}
    fields = reading.fields
    bare = [name for name in REQUESTS if name in fields and name not in reading.columns.values()]
    if bare:
        _take_bare(bare[0], reading)
    for name in _SETTINGS:
        if name in fields and (lifted := _settings(nested(fields[name]))):
            reading.take(name)
            fields |= lifted | fields
    if "input" in fields and (reading.wrapped or "model" in fields or is_chat(fields["input"])):
        # In the Responses API, these are the end user's id and the format of the answer.
        if "user" in fields and "user" not in reading.columns.values():
            reading.take("user")
            reading.spellings.add("a user's id")
        if isinstance(nested(fields.get("text")), dict):
            reading.take("text")


def _envelope(reading: Reading) -> tuple[str, Fields] | None:
    """Return the column that holds the request, with the fields inside it, or None."""
    if "." in "".join(reading.fields) and reading.filled_parts().keys().isdisjoint(MAIN):
        reading.fields = _undotted(reading.fields)
    fields = reading.fields
    objects = [name for name, item in fields.items() if _may_be_object(item)]
    if not objects:
        return None
    filled = reading.filled_parts()
    asking = [filled[part] for part in ASKING if part in filled]
    names = [name for name in asking if name in objects]
    if reading.columns.keys().isdisjoint(MAIN) and not is_chat(nested(fields.get("messages"))):
        names += [name for name in (*REQUESTS, *ENVELOPES) if name in objects]
        if {filled[part] for part in MAIN if part in filled} <= {"user"}:
            names += [name for name in objects if name not in _NOT_A_REQUEST]
    for name in names:
        value = fields[name]
        if name in asking and "messages" not in (name, PART.get(name)):
            value = reading.unpacked(value, _is_api_request, likely=True)
        else:
            value = nested(value)
        # Beside a prompt, only a whole request counts: `params` may be anything.
        fits = _holds_request if name in asking or asking in ([], ["user"]) else _is_api_request
        if isinstance(value, dict) and fits(value):
            return name, fields_of(value)
    return None


def _take_bare(name: str, reading: Reading) -> None:
    """Take a request that is only messages or text as the prompt, unless the row has one."""
    value = nested(reading.fields[name])
    if not reading.filled_parts().keys().isdisjoint(MAIN) or isinstance(value, dict):
        return
    if _may_be_object(value):
        raise Malformed(f"the {name} is not valid JSON; the log may have cut it short")
    value, reading.wrapped = value if is_chat(value) else reading.fields[name], True
    reading.take(name)
    reading.fields["messages" if is_chat(value) else "prompt"] = value


def _settings(value: Any) -> Fields:
    items = value.items() if isinstance(value, dict) else ()
    return fields_of({name: item for name, item in items if name in (*_SETTING_NAMES, *_SETTINGS)})


def _may_be_object(value: Any) -> bool:
    return isinstance(value, dict) or (isinstance(value, str) and value.lstrip().startswith("{"))


def _holds_request(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    fields = fields_of(value)
    inner = (nested(item) for name, item in fields.items() if name not in _NOT_A_REQUEST)
    asks = any(PART.get(name) in ASKING and name != "user" for name in fields)
    return asks or any(map(_holds_request, inner)) or any(map(_is_dotted_request, fields))


def _is_dotted_request(name: str) -> bool:
    return "." in name and any(PART.get(word) in ASKING for word in name.split("."))


def _is_api_request(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    asks = "model" in value and ("input" in value or "prompt" in value)
    return asks or is_chat(value.get("messages")) or is_chat(value.get("input"))


def _undotted(fields: Fields) -> Fields:
    """Undo flattening, so that `request.messages` becomes `messages` inside `request`."""
    tree: Fields = {}
    for name, value in fields.items():
        outer, dot, inner = name.partition(".")
        if not dot or outer in fields:
            tree[name] = value
        elif is_filled(value):
            tree.setdefault(outer, {})[inner] = value
    grown = tree.keys() - fields.keys()
    return tree | {name: _sole(_undotted(tree[name])) for name in grown}


def _sole(fields: Fields) -> Any:
    """OpenInference keeps a whole request as `input.value`, beside its `mime_type`."""
    return fields["value"] if fields.keys() - {"mime_type"} == {"value"} else fields
