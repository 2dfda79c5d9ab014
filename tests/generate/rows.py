"""Data files for the tests of `generate`."""

import orjson


def write_rows(path, rows):
    path.write_bytes(b"".join(orjson.dumps(row) + b"\n" for row in rows))
    return path


def read_rows(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


def chat(*turns):
    """`chat("user: hi", "assistant: hello")`; a dict is a message as it stands."""
    keys = "role", "content"
    return {
        "messages": [
            turn if isinstance(turn, dict) else dict(zip(keys, turn.split(": ", 1), strict=True))
            for turn in turns
        ]
    }


CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}],
}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
