"""This engine asks a server with an OpenAI-compatible chat completions API, such as vLLM's."""

import logging
import math
import os
import random
import re
import time
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import cache, partial
from itertools import islice
from typing import Any

import anyio
import httpx2
import orjson
from anyio.from_thread import start_blocking_portal
from pydantic import AliasChoices, AliasPath, BaseModel, Field, ValidationError

from asyncdflash.config import Config
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.written import with_ids
from asyncdflash.data.store.tokenise import DEFAULT_MAX_LENGTH
from asyncdflash.errors import InputError, RunError, first_line
from asyncdflash.files import as_text
from asyncdflash.generate.dialogue import (
    Failure,
    Replies,
    Request,
    invitation,
    is_empty,
    sampling_for,
)
from asyncdflash.generate.endpoint import REFUSALS, Endpoint, sendable
from asyncdflash.generate.journal import alias_of, model_name, same_name
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.sampling import OFF

log = logging.getLogger(__name__)

# After this many failures in a row, a simple question tells whether the rows or the server are bad.
STREAK = 16
FIRST_DELAY, _LONGEST_RETRY_AFTER = 0.5, 120  # seconds
_SIMPLE = Request("simple", "a simple question", [{"role": "user", "content": "Say hello."}])
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
_SHORT = "the server's context is too short"
_NO_TOOL_PARSER = re.compile(r"tool[ _-]choice")
_CURES = {
    401: "set OPENAI_API_KEY to the server's key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check the URL, and set generate.endpoint_model to the server's name for the model",
    429: "the account's quota is spent",
}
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


class _Completion(BaseModel):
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


class ServerEngine:
    """This `Engine` keeps `generate.concurrency` requests in flight."""

    def __init__(self, config: Config, prompter: Prompter | None) -> None:
        self.config, self._prompter = config, prompter
        self._options = prompter.sampling if prompter else config.generate
        self.tokens, self.read, self.window = 0, 0, max(8192, 16 * config.generate.concurrency)
        self._endpoint = Endpoint(config.generate.endpoint or "", "--endpoint (generate.endpoint)")
        self._shown, self._censor = self._endpoint.shown, self._endpoint.censor
        if unset := [key for key in OFF if getattr(self._options, key) is None]:
            log.info("the target's files are not here, so the server chooses %s", ", ".join(unset))
        self._takes_extensions: bool | None = None  # None until a reply has shown it
        self._parses_tools = True
        self._listed: list[str] | None = None  # SGLang's models
        self._streak, self._last_warning = 0, -math.inf
        self._say = cache(partial(log.warning, "%s %s", self._shown))  # It says each fact once.

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield replies as the server gives them."""
        waiting = (request for request in requests if not request.saved)
        with ExitStack() as stack:
            # The event loop has its own thread, so that writing to the disk never blocks it.
            portal = stack.enter_context(start_blocking_portal())
            client = self._endpoint.connect(self._options.timeout_seconds)
            stack.enter_context(portal.wrap_async_context_manager(client))
            jobs: dict[Future[Message | Failure], str] = {}  # the key of each request in flight
            stack.callback(lambda: [job.cancel() for job in jobs])
            while True:
                for request in islice(waiting, self._options.concurrency - len(jobs)):
                    jobs[portal.start_task_soon(self._ask, client, request)] = request.key
                if not jobs:
                    return
                done = wait(jobs, timeout=1, return_when=FIRST_COMPLETED).done
                yield {jobs.pop(job): job.result() for job in done if not job.exception()}
                for job in done:
                    job.result()  # Raised only now that the others' replies are saved.

    def close(self) -> None:
        """Do nothing, since no connection outlives a call of `write`."""

    async def _ask(self, client: httpx2.AsyncClient, request: Request) -> Message | Failure:
        """Get one reply, and stop the job if a streak of failures turns out to be the server's."""
        reply = await self._persist(client, request)
        self._streak = self._streak + 1 if isinstance(reply, Failure) else 0
        if isinstance(reply, Failure) and self._streak == STREAK:
            if isinstance(await self._persist(client, _SIMPLE), Failure):
                log.warning("no answer for %s (%s%s)", request.source, reply.reason, reply.said)
                raise (InputError if reply.refused else RunError)(
                    f"{self._shown} gave no answer for {STREAK} rows on end, nor to a simple "
                    f"question (last: {request.source}: {reply.reason}); check the server and the "
                    "generate.* settings, then run the same command to resume"
                )
            self._streak = 0
        return reply

    async def _persist(self, client: httpx2.AsyncClient, request: Request) -> Message | Failure:
        """Try until there is a reply, or until `generate.retries` are spent."""
        reply = await self._reply(client, request)
        for spent in range(self._options.retries):
            if isinstance(reply, dict) or reply.wait is None or reply.wait > _LONGEST_RETRY_AFTER:
                break
            seconds = reply.wait or FIRST_DELAY * 2 ** min(spent, 4) * random.uniform(0.75, 1)
            if time.monotonic() - self._last_warning > 10:
                self._last_warning = time.monotonic()
                log.warning("%s: %s; trying again in %.0f s", self._shown, reply.reason, seconds)
            await anyio.sleep(seconds)
            reply = await self._reply(client, request)
        if isinstance(reply, Failure) and reply.unreachable:
            raise RunError(
                f"cannot reach {self._shown} ({reply.reason}); check the server, then run the same "
                "command to resume"
            )
        return reply

    async def _reply(self, client: httpx2.AsyncClient, request: Request) -> Message | Failure:
        """Try once. Only an answer that nothing is wrong with is returned as one."""
        try:
            response = await self._post(client, request)
            if response.status_code != 200:
                return self._refusal(response, request)
            completion = _Completion.model_validate_json(response.content)
            await self._require_the_target(client, completion)
        except (httpx2.ConnectError, httpx2.ConnectTimeout) as error:
            return Failure(self._censor(first_line(error)), wait=0, unreachable=True)
        except httpx2.TimeoutException:
            return Failure("no reply within generate.timeout_seconds", wait=0)
        except httpx2.RequestError as error:
            return Failure(self._censor(first_line(error)), wait=0)
        except ValidationError:
            return Failure("the reply is not a chat completion", wait=0)
        if (end := completion.finish_reason) in ("abort", "error"):
            return Failure(f"the answer ended with finish_reason {end}", wait=0)
        if is_empty(answer := completion.answer(self.config.data.thinking)):
            return Failure("an empty answer", wait=0)
        limit, ids = sampling_for(request, self._options).max_new_tokens, completion.ids or []
        if end == "length" and 0 < len(ids) < limit:
            return Failure(f"{_SHORT}: it cut an answer at {len(ids):,} tokens", too_long=True)
        if request is not _SIMPLE:
            self.tokens += len(ids) or completion.tokens or 0
        if not ids and self._takes_extensions:
            self._say("returns no token ids, so its answers will be tokenised from their text")
        return answer

    async def _post(self, client: httpx2.AsyncClient, request: Request) -> httpx2.Response:
        """Send a request. If the server refuses a part that it can do without, send it again."""
        extended, parsed = self._takes_extensions is not False, self._parses_tools
        renamed: dict[str, str] = {}
        while True:
            body = _body(request, self.config, self._prompter, extended) | renamed
            if request.tools and not parsed:
                body["tool_choice"] = "none"  # vLLM then still shows the model the tools.
            response = await client.post(self._endpoint.url("chat/completions"), json=body)
            if response.status_code == 200:
                break
            refused = response.status_code in REFUSALS and not _TOO_LONG.search(response.text)
            if response.status_code == 404 and os.path.normpath(body["model"]) != body["model"]:
                renamed["model"] = os.path.normpath(body["model"])  # The shell completed `model/`.
            elif refused and parsed and request.tools and _NO_TOOL_PARSER.search(response.text):
                parsed = False
            elif refused and extended and not self._takes_extensions:
                extended = False
            else:
                return response
        if self._takes_extensions is None:
            self._takes_extensions = extended
        if not self._takes_extensions:
            self._say(
                "refuses the fields that vLLM, SGLang and llama.cpp add to the API, so it gives no "
                "token ids, and chooses the sampling settings that you did not set"
            )
        if not parsed:
            self._parses_tools = False
            self._say("has no tool parser, so its calls stay in the answers' text")
        return response

    async def _require_the_target(self, client: httpx2.AsyncClient, reply: _Completion) -> None:
        """Stop the job at a reply by a model that the user has not named."""
        served = [reply.model] if reply.model else []
        if reply.weight_version is not None:
            if self._listed is None:
                listing = await client.get(self._endpoint.url("models"))
                self._listed = []
                with suppress(ValueError, LookupError, TypeError):  # A gateway may have no list.
                    self._listed = [str(card["id"]) for card in listing.json()["data"]]
            served = self._listed or served
        # SGLang calls an adapter `base:adapter`.
        asked = alias_of(self.config) or model_name(self.config)
        wanted = model_name(self.config), asked, asked.rpartition(":")[2]
        if served and not any(same_name(one, other) for one in served for other in wanted):
            name = self._censor(served[0])
            raise InputError(
                f"{self._shown} answers with the model {name}, and not {asked}. Serve the "
                f"target there or, if that is its name for it, set generate.endpoint_model={name}"
            )

    def _refusal(self, response: httpx2.Response, request: Request) -> Failure:
        """Return what a bad status means for its row, or raise if it would be the same for all."""
        status, text = response.status_code, response.text
        reason, said = f"HTTP {status}", f": {' '.join(self._censor(text).split())[:300]}"
        if status in REFUSALS and _TOO_LONG.search(text):
            return Failure(_SHORT, said, too_long=True)
        if status in REFUSALS:
            return Failure(reason, said, refused=True)
        if status >= 500 or (status in (408, 409, 429) and "insufficient_quota" not in text):
            seconds = re.fullmatch(r"\d+(\.\d+)?", response.headers.get("Retry-After", ""))
            return Failure(reason, said, wait=float(seconds[0]) if seconds else 0)
        cure = _CURES.get(status, "check the URL and the generate.* settings")
        raise InputError(f"{self._shown} refused {request.source} ({reason}{said}); {cure}")


def _body(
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
