"""These functions turn our messages into the JSON of the chat completions API, and back."""

from typing import Any

import orjson
from pydantic import AliasChoices, AliasPath, BaseModel, Field

from asyncdflash.base.files import as_text
from asyncdflash.config import Config
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.written import with_ids
from asyncdflash.data.store.tokenise import DEFAULT_MAX_LENGTH
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.endpoint import sendable
from asyncdflash.generate.invention import invitation, sampling_for
from asyncdflash.generate.prompts import Prompter

# vLLM and SGLang read the first three, and llama.cpp the others. Each ignores the rest.
_EXACTLY = {
    "return_token_ids": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "verbose": True,
    "return_tokens": True,
}
_TURN = "choices", 0, "message"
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

    def received(self) -> dict[str, Any]:
        """Return the call as a conversation holds it."""
        arguments = self.arguments or {}
        text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        call = {"type": "function", "function": {"name": self.name, "arguments": text}}
        return {"id": self.id, **call} if self.id else call


class Completion(BaseModel):
    """These are the parts of a server's reply that we read."""

    content: str | None = Field(None, validation_alias=AliasPath(*_TURN, "content"))
    reasoning: str | None = Field(None, validation_alias=AliasPath(*_TURN, "reasoning"))
    thought: str | None = Field(None, validation_alias=AliasPath(*_TURN, "reasoning_content"))
    calls: list[_Call] | None = Field(None, validation_alias=AliasPath(*_TURN, "tool_calls"))
    finish_reason: str | None = Field(
        None, validation_alias=AliasPath("choices", 0, "finish_reason")
    )
    tokens: int | None = Field(None, validation_alias=AliasPath("usage", "completion_tokens"))
    ids: list[int] | None = Field(None, validation_alias=_IDS)
    model: str | None = None
    # Only SGLang has this, and its `model` is whatever the request said.
    weight_version: Any = Field(None, validation_alias=AliasPath("metadata", "weight_version"))

    def answer(self, thinking: bool | None) -> Message:
        """Return the assistant's turn."""
        message: Message = {"role": "assistant", "content": self.content or ""}
        if reasoning := self.thought or self.reasoning:  # Servers differ in its name.
            message["reasoning_content"] = reasoning
        if self.calls:
            message["tool_calls"] = [call.received() for call in self.calls]
        if self.finish_reason in ("length", "content_filter"):
            message["finish_reason"] = "length"  # Either way the target did not close the turn.
        return with_ids(message, self.ids, thinking) if self.ids else message


def request_body(
    request: Request, config: Config, prompter: Prompter | None, extended: bool
) -> dict[str, Any]:
    """Make the JSON that asks for a reply. It extends the API only by what the user set.

    If it is `extended`, it also has all that makes vLLM, SGLang and llama.cpp answer as we do.
    """
    options = sampling_for(request, config.generate)
    seed = request.seed(config.seed)
    fields: dict[str, Any] = {
        "model": as_text(options.endpoint_model or config.target.model),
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
    if not extended:
        return fields
    filled = sampling_for(request, prompter.sampling) if prompter else options
    sampling = filled.model_dump(include={*OFF}, exclude_none=True)
    fields |= _EXACTLY | sampling
    if sampling.get("top_k") == 0:
        fields["top_k"] = -1  # SGLang refuses 0, and the others take either.
    if penalty := sampling.get("repetition_penalty"):
        fields["repeat_penalty"] = penalty  # llama.cpp's name. It looks back only 64 tokens.
        if penalty != 1:
            longest = config.data.max_length or DEFAULT_MAX_LENGTH
            fields["repeat_last_n"] = longest + options.max_new_tokens
    if prompter:
        fields["stop_token_ids"] = prompter.stop
    if not request.messages:  # Reasoning would use up a made-up prompt's few tokens.
        fields["chat_template_kwargs"] = thinking_switches(False) | {"reasoning_effort": "low"}
    return fields
