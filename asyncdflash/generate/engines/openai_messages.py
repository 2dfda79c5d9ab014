"""These functions turn our messages into the JSON of the chat completions API, and back."""

from typing import Any

import orjson
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from asyncdflash.config import Config, GenerateConfig
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.written import with_ids
from asyncdflash.data.store.tokenise import DEFAULT_MAX_LENGTH
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.endpoint import sendable
from asyncdflash.generate.invention import invitation, sampling_for

# vLLM and SGLang read the first three, and llama.cpp the others. Each ignores the rest.
_EXACTLY = {
    "return_token_ids": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "verbose": True,
    "return_tokens": True,
}
_IDS = AliasChoices(
    AliasPath("choices", 0, "token_ids"),  # vLLM
    AliasPath("choices", 0, "response_token_ids"),  # SGLang
    AliasPath("__verbose", "tokens"),  # llama.cpp
)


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
    ids: list[int] | None = Field(None, validation_alias=_IDS)


def request_body(request: Request, config: Config) -> dict[str, Any]:
    """Make the JSON that asks for a reply, with no extension of the API but those the user set."""
    options = sampling_for(request, config.generate)
    seed = request.seed(config.seed)
    fields: dict[str, Any] = {
        "model": options.endpoint_model or config.target.model,
        "messages": sendable(request.messages or invitation(seed)),
        # The older of the limit's two names, which every compatible server reads.
        "max_tokens": options.max_new_tokens,
        "temperature": options.temperature,
        "seed": seed,
    }
    for key, off in OFF.items():
        value = getattr(options, key)
        if value is not None and (value != off or key == "top_p"):
            fields[key] = value
    if request.tools:
        fields["tools"] = request.tools
    thinking = config.data.thinking and bool(request.messages)
    if switches := thinking_switches(thinking) | request.options:
        fields["chat_template_kwargs"] = switches
    return fields


def extensions(
    request: Request, config: Config, options: GenerateConfig, stop: list[int]
) -> dict[str, Any]:
    """Return the fields that make vLLM, SGLang and llama.cpp answer as our own engines do.

    `options` are the settings with the target's defaults, and `stop` its stop tokens, where known.
    """
    sampling = sampling_for(request, options).model_dump(include={*OFF}, exclude_none=True)
    fields: dict[str, Any] = _EXACTLY | sampling
    if sampling.get("top_k") == 0:
        fields["top_k"] = -1  # SGLang refuses 0, and the others take either.
    if penalty := sampling.get("repetition_penalty"):
        fields["repeat_penalty"] = penalty  # llama.cpp's name. It looks back only 64 tokens.
        if penalty != 1:
            longest = config.data.max_length or DEFAULT_MAX_LENGTH
            fields["repeat_last_n"] = longest + options.max_new_tokens
    if stop:
        fields["stop_token_ids"] = stop
    if not request.messages:  # Reasoning would use up a made-up prompt's few tokens.
        fields["chat_template_kwargs"] = thinking_switches(False) | {"reasoning_effort": "low"}
    return fields


def parse_reply(content: bytes, thinking: bool | None = None) -> tuple[Message, int]:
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
    if completion.ids:
        return with_ids(message, completion.ids, thinking), len(completion.ids)
    return message, completion.tokens or 0


def _received(call: _Call) -> dict[str, Any]:
    arguments = call.arguments or {}
    if not isinstance(arguments, str):
        arguments = orjson.dumps(arguments).decode()
    function = {"name": call.name, "arguments": arguments}
    return {**({"id": call.id} if call.id else {}), "type": "function", "function": function}
