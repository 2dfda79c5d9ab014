"""This engine asks a server with an OpenAI-compatible chat completions API, such as vLLM's."""

import logging
import math
import random
import re
import time
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from typing import Any

import anyio
import httpx2
import orjson
from anyio.from_thread import start_blocking_portal
from pydantic import AliasPath, BaseModel, Field, ValidationError

from asyncdflash.config import Config
from asyncdflash.data.chat.dialect import thinking_switches
from asyncdflash.data.read.conversation import Message, with_ids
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
from asyncdflash.generate.endpoint import (
    CURES,
    IDS,
    REFUSALS,
    Endpoint,
    cards_in,
    field_at,
    is_name_for,
    sampling_fields,
    sendable,
)
from asyncdflash.generate.journal import model_name
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.sampling import OFF

log = logging.getLogger(__name__)

# After this many failures in a row, a simple question tells whether the rows or the server are bad.
STREAK = 16
FIRST_DELAY, _LONGEST_RETRY_AFTER = 0.5, 120  # seconds
_ROUGH_COUNT = 0.9  # A server's own count of an answer may leave out its special tokens.
_SIMPLE = Request("simple", "a simple question", [{"role": "user", "content": "Say hello."}])
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
_SHORT = "the server's context is too short"
_NO_TOOL_PARSER = re.compile(r"tool[ _-]choice")
# vLLM and SGLang read the first three, and llama.cpp the others. Each ignores the rest.
_EXACTLY = {
    "return_token_ids": True,
    "skip_special_tokens": False,
    "spaces_between_special_tokens": False,
    "verbose": True,
    "return_tokens": True,
}


class _Call(BaseModel):
    """This is a tool call as the server parsed it."""

    id: str | None = None
    name: str = Field(validation_alias=AliasPath("function", "name"))
    arguments: str | dict[str, Any] | None = field_at("function.arguments")

    def received(self) -> dict[str, Any]:
        """Return the call as a conversation holds it."""
        arguments = self.arguments or {}
        text = arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode()
        call = {"type": "function", "function": {"name": self.name, "arguments": text}}
        return {"id": self.id, **call} if self.id else call


class _Completion(BaseModel):
    """These are the parts of a server's reply that we read."""

    content: str | None = field_at("choices.0.message.content")
    reasoning: str | None = field_at("choices.0.message.reasoning")
    thought: str | None = field_at("choices.0.message.reasoning_content")
    calls: list[_Call] | None = field_at("choices.0.message.tool_calls")
    finish_reason: str | None = field_at("choices.0.finish_reason")
    tokens: int | None = field_at("usage.completion_tokens")
    ids: list[int] | None = field_at(*IDS)
    model: str | None = None
    # Only SGLang has this, and its `model` is whatever the request said.
    weight_version: Any = field_at("metadata.weight_version")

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
        self._model = as_text(config.generate.endpoint_model or config.target.model)  # to ask for
        self._cards: list[dict[str, Any]] | None = None
        self._accepted: set[str | None] = set()  # the names in replies that were the target's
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
        count = len(ids) or completion.tokens or 0
        if end == "length" and 0 < count < (limit if ids else _ROUGH_COUNT * limit):
            return Failure(f"{_SHORT}: it cut an answer at {count:,} tokens", too_long=True)
        if request is not _SIMPLE:
            self.tokens += count
        if not ids and self._takes_extensions:
            self._say("returns no token ids, so its answers will be tokenised from their text")
        return answer

    async def _post(self, client: httpx2.AsyncClient, request: Request) -> httpx2.Response:
        """Send a request. If the server refuses a part that it can do without, send it again."""
        extended, parsed = self._takes_extensions is not False, self._parses_tools
        while True:
            body = {"model": self._model} | _body(request, self.config, self._prompter, extended)
            if request.tools and not parsed:
                body["tool_choice"] = "none"  # vLLM then still shows the model the tools.
            response = await client.post(self._endpoint.url("chat/completions"), json=body)
            if response.status_code == 200:
                break
            refused = response.status_code in REFUSALS and not _TOO_LONG.search(response.text)
            names = await self._listed_names(client) if response.status_code == 404 else []
            if names and body["model"] != names[0]:
                self._model = names[0]  # vLLM takes a name only as it was typed there.
                self._say(f"is asked for {self._censor(self._model)}, its name for the target")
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
        if reply.model in self._accepted:
            return
        served = [reply.model] if reply.model else []
        wanted = [model_name(self.config), self._model, self._model.rpartition(":")[2]]
        if is_sglang := reply.weight_version is not None:
            # SGLang applies an adapter only if it is asked for `base:adapter`.
            cards, adapted = await self._listing(client), ":" in self._model
            served = [card["id"] for card in cards if adapted or not card.get("parent")] or served
        known = not served or any(is_name_for(one, name) for one in served for name in wanted)
        if not known and (is_sglang or reply.model not in await self._listed_names(client)):
            name = self._censor(served[0])
            raise InputError(
                f"{self._shown} answers with the model {name}, and not {self._model}. Serve the "
                f"target there or, if that is its name for it, set generate.endpoint_model={name}"
            )
        self._accepted.add(reply.model)

    async def _listed_names(self, client: httpx2.AsyncClient) -> list[str]:
        """Return the server's names for our model. vLLM lists each with its path, or `root`."""
        return [
            card["id"]
            for card in await self._listing(client)
            if any(is_name_for(str(card[key]), self._model) for key in card.keys() & {"id", "root"})
        ]

    async def _listing(self, client: httpx2.AsyncClient) -> list[dict[str, Any]]:
        if self._cards is None:
            self._cards = cards_in(await client.get(self._endpoint.url("models")))
        return self._cards

    def _refusal(self, response: httpx2.Response, request: Request) -> Failure:
        """Return what a bad status means for its row, or raise if it would be the same for all."""
        status, text = response.status_code, response.text
        reason, said = f"HTTP {status}", f": {self._endpoint.said(response)}"
        if status in REFUSALS and _TOO_LONG.search(text):
            return Failure(_SHORT, said, too_long=True)
        if status in REFUSALS:
            return Failure(reason, said, refused=True)
        if status >= 500 or (status in (408, 409, 429) and "insufficient_quota" not in text):
            seconds = re.fullmatch(r"\d+(\.\d+)?", response.headers.get("Retry-After", ""))
            return Failure(reason, said, wait=float(seconds[0]) if seconds else 0)
        cure = CURES.get(status, "check the URL and the generate.* settings")
        # Its words may quote the prompt, and an error is kept in a run's summary and report.
        self._say(f"says{said}")
        raise InputError(f"{self._shown} refused {request.source} ({reason}); {cure}")


def _body(
    request: Request, config: Config, prompter: Prompter | None, extended: bool
) -> dict[str, Any]:
    """Make the JSON that asks for a reply. It extends the API only by what the user set.

    If it is `extended`, it also has all that makes vLLM, SGLang and llama.cpp answer as we do.
    """
    options = sampling_for(request, config.generate)
    seed = request.seed(config.seed)
    fields: dict[str, Any] = {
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
    fields |= _EXACTLY | sampling_fields(filled)
    if filled.repetition_penalty not in (None, 1):  # llama.cpp would look back only 64 tokens.
        longest = config.data.max_length or DEFAULT_MAX_LENGTH
        fields["repeat_last_n"] = longest + options.max_new_tokens
    if prompter:
        fields["stop_token_ids"] = prompter.stop
    if not request.messages:  # Reasoning would use up a made-up prompt's few tokens.
        fields["chat_template_kwargs"] = thinking_switches(False) | {"reasoning_effort": "low"}
    return fields
