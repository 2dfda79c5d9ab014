"""Our messages to and from the JSON of the chat completions API."""

from typing import Any

import orjson
from pydantic import BaseModel, Field, ValidationError

from asyncdflash.config import Config
from asyncdflash.data.read.conversation import Message
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.invention import inventing, invitation


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Usage(BaseModel):
    completion_tokens: int | None = None


class _Completion(BaseModel):
    choices: list[_Choice] = Field(min_length=1)
    usage: _Usage | None = None


def body(request: Request, config: Config) -> dict[str, Any]:
    options = config.generate if request.messages else inventing(config.generate)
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


def reply(content: bytes) -> tuple[Message, int]:
    """The answer and its number of tokens. Raises ValueError if there is none."""
    try:
        completion = _Completion.model_validate_json(content)
    except ValidationError:
        raise ValueError("the reply is not a chat completion") from None
    choice = completion.choices[0]
    if choice.finish_reason in ("abort", "error"):
        raise ValueError(f"the answer ended with finish_reason {choice.finish_reason}")
    message: Message = {"role": "assistant", "content": choice.message.content or ""}
    if reasoning := choice.message.reasoning_content or choice.message.reasoning:
        message["reasoning_content"] = reasoning
    if choice.message.tool_calls:
        message["tool_calls"] = [_received(call) for call in choice.message.tool_calls]
    if choice.finish_reason in ("length", "content_filter"):
        message["finish_reason"] = "length"  # Either way the target did not close the turn.
    return message, (completion.usage and completion.usage.completion_tokens) or 0


def _received(call: _Call) -> dict[str, Any]:
    arguments = call.function.arguments or {}
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    function = {"name": call.function.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}


def _sendable(messages: list[Message]) -> list[Message]:
    """The API wants an id on each call and on its result, which many data sets lack."""
    sent = []
    open_calls: list[str] = []
    for turn, message in enumerate(messages):
        message = {
            key: value for key, value in message.items() if key not in ("finish_reason", "weight")
        }
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                {"id": f"c{turn:04}{index:04}"} | call for index, call in enumerate(calls)
            ]
            open_calls = [call["id"] for call in message["tool_calls"]]
        elif message["role"] == "tool" and open_calls:
            message.setdefault("tool_call_id", open_calls.pop(0))
        sent.append(message)
    return sent
