"""This module reads tools and tool calls into the form of OpenAI's chat completions."""

from typing import Any

from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.fields import as_json, fields_of, first_of, listed, nested, text_of
from asyncdflash.data.read.reading import Reading
from asyncdflash.data.read.row import Malformed, without_nulls

_ARGUMENTS = ("arguments", "parameters", "input", "args")
_MAY_BE_NULL = ("default", "const", "example", "examples")  # in a JSON schema


def read_tools(value: Any, reading: Reading) -> list[dict[str, Any]] | None:
    """Return the schemas of the tools that a request offers, or None if there are none."""
    tools = [*map(nested, listed(value))]
    for tool in tools:
        if not isinstance(tool, dict):
            raise Malformed(f"a tool should be a JSON schema, not {tool!r:.60}")
    if _is_padded(tools):
        reading.padded = True
        reading.notes.add(Reason.NULLS)
    tools = [_schema(without_nulls(tool) if reading.padded else tool) for tool in tools]
    as_json(tools)
    return tools or None


def read_call(value: Any, reading: Reading) -> dict[str, Any]:
    """Read one call. Its arguments stay a string, since models write some that are not JSON."""
    call = nested(value)
    function = nested(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not function.get("name"):
        raise Malformed(f"a tool call should have a name and arguments, not be {value!r:.60}")
    arguments = first_of(fields_of(function), _ARGUMENTS) or {}
    # A table pads objects with nulls, but cannot pad a call that is JSON in a string.
    if reading.padded and call is value and (bare := without_nulls(arguments)) != arguments:
        reading.notes.add(Reason.NULLS)
        arguments = bare
    text = text_of(arguments, "arguments") if isinstance(arguments, str) else as_json(arguments)
    given = call.get("call_id") or call.get("id")
    named = {"id": text_of(given, "a call's id")} if given else {}
    name = text_of(function["name"], "a tool's name")
    return named | {"type": "function", "function": {"name": name, "arguments": text}}


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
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
    return tool


def _is_padded(schema: Any) -> bool:
    """Say whether there is a null where a schema has no use for one."""
    if isinstance(schema, list):
        return any(map(_is_padded, schema))
    return isinstance(schema, dict) and any(
        item is None or _is_padded(item) for key, item in schema.items() if key not in _MAY_BE_NULL
    )
