"""These functions turn our messages into the JSON of the chat completions API, and back."""

from typing import Any

import orjson
from pydantic import AliasPath, BaseModel, Field, ValidationError

from asyncdflash.config import Config
from asyncdflash.data.read.conversation import Message
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.invention import invitation, sampling_for

_OUR_KEYS = ("finish_reason", "weight")  # A message of the API has no such keys.


class _Call(BaseModel):
    """This is a tool call as the server parsed it."""

    id: str | None = None
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: str | dict[str, Any] | None = Field(
        None, validation_alias=AliasPath("function", "arguments")
    )


class _Message(BaseModel):
    """This is the assistant's turn. Servers differ in what they call its reasoning."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Completion(BaseModel):
    """These are the parts of a server's reply that we read."""

    message: _Message = Field(validation_alias=AliasPath("choices", 0, "message"))
    finish_reason: str | None = Field(
        None, validation_alias=AliasPath("choices", 0, "finish_reason")
    )
    tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))


def request_body(request: Request, config: Config) -> dict[str, Any]:
    """Make the JSON that asks a server for this request's reply."""
    options = sampling_for(request, config.generate)
    seed = request.seed(config.seed)
    fields: dict[str, Any] = {
        "model": options.endpoint_model or config.target.model,
        "messages": _sendable(request.messages or invitation(seed)),
        # The older of the limit's two names, which every compatible server reads.
        "max_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "top_p": options.top_p,
        "seed": seed,
    }
    if request.tools:
        fields["tools"] = request.tools
    # These two are extensions that a strict server refuses, so they go only when asked for.
    if options.top_k:
        fields["top_k"] = options.top_k
    if config.data.thinking is not None:
        # Reasoning would use up a made-up prompt's few tokens.
        thinking = config.data.thinking and bool(request.messages)
        fields["chat_template_kwargs"] = {"enable_thinking": thinking}
    if request.options:
        fields["chat_template_kwargs"] = fields.get("chat_template_kwargs", {}) | request.options
    return fields


def parse_reply(content: bytes) -> tuple[Message, int]:
    """Return the answer and its number of tokens. Raise `ValueError` if there is no answer."""
    try:
        completion = _Completion.model_validate_json(content)
    except ValidationError:
        raise ValueError("the reply is not a chat completion") from None
    if completion.finish_reason in ("abort", "error"):
        raise ValueError(f"the answer ended with finish_reason {completion.finish_reason}")
    message: Message = {"role": "assistant", "content": completion.message.content or ""}
    if reasoning := completion.message.reasoning_content or completion.message.reasoning:
        message["reasoning_content"] = reasoning
    if completion.message.tool_calls:
        message["tool_calls"] = [_received(call) for call in completion.message.tool_calls]
    if completion.finish_reason in ("length", "content_filter"):
        message["finish_reason"] = "length"  # Either way the target did not close the turn.
    return message, completion.tokens or 0


def _received(call: _Call) -> dict[str, Any]:
    arguments = call.arguments or {}
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    function = {"name": call.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def _sendable(messages: list[Message]) -> list[Message]:
    """Give each tool call and its result an id, which the API wants and many data sets lack."""
    sent = []
    open_calls: list[str] = []
    for turn, message in enumerate(messages):
        message = {key: value for key, value in message.items() if key not in _OUR_KEYS}
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {"id": f"c{turn:04}{index:04}"} | call for index, call in enumerate(calls)
            ]
            open_calls = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and open_calls:
            message.setdefault("tool_call_id", open_calls.pop(0))
        sent.append(message)
    return sent
