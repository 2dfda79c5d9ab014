"""This engine asks a server with an OpenAI-compatible chat completions API, such as vLLM's."""

import logging
import math
import re
import time
from collections.abc import Generator
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import ExitStack, suppress
from typing import Any

import httpx2
import openai
from anyio.from_thread import start_blocking_portal

from asyncdflash.base.errors import InputError, RunError, first_line
from asyncdflash.config import Config
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.written import WRITTEN
from asyncdflash.decoding.stops import stop_tokens
from asyncdflash.generate.defaults import OFF, generation_config, with_defaults
from asyncdflash.generate.dialogue import Failure, Replies, Request
from asyncdflash.generate.endpoint import REFUSALS, Endpoint
from asyncdflash.generate.engines.openai_messages import extensions, parse_reply, request_body
from asyncdflash.model.target.pretrained import load_tokenizer

log = logging.getLogger(__name__)

# After this many failures in a row, a simple question tells whether the rows or the server are bad.
STREAK = 16
_SIMPLE = Request("simple", "a simple question", [{"role": "user", "content": "Say hello."}])
_TOO_LONG = re.compile(r"context[ _](length|size|window)|maximum model length", re.IGNORECASE)
_NO_TOOL_PARSER = re.compile(r"tool[ _-]choice")
_CURES = {
    401: "set OPENAI_API_KEY to the server's key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check the URL, and set generate.endpoint_model to the server's name for the model",
    429: "the account's quota is spent",
}
_UNUSABLE = "x-asyncdflash-unusable"  # a header of ours, with what is wrong with a reply of 200
_EMPTY = "an empty answer"


class OpenAIEngine:
    """This `Engine` keeps `generate.concurrency` requests in flight. `openai` does the retries."""

    def __init__(self, config: Config) -> None:
        self.config, self._options = config, config.generate
        self.tokens, self.window = 0, max(8192, 16 * config.generate.concurrency)
        self._endpoint = Endpoint(config.generate.endpoint or "", "--endpoint (generate.endpoint)")
        self._shown, self._censor = self._endpoint.shown, self._endpoint.censor
        self._stop: list[int] = []
        if (generation := generation_config(config.target, downloads=False)) is not None:
            self._options = with_defaults(config.generate, generation)
            with suppress(InputError):  # A server needs none of the target's files.
                tokenizer = load_tokenizer(config.target)
                self._stop = stop_tokens(generation.get("eos_token_id"), tokenizer)
        elif unset := [key for key in OFF if getattr(config.generate, key) is None]:
            log.info("the target's files are not here, so the server chooses %s", ", ".join(unset))
        self._takes_extensions: bool | None = None  # None until a reply has shown it
        self._parses_tools = True
        self._has_answered = False
        self._streak = 0
        self._said: set[str] = set()
        self._last_warning = -math.inf

    def check(self, request: Request) -> None:
        """Check nothing, since only the server knows its chat template."""

    def write(self, requests: list[Request], known: set[str]) -> Generator[Replies, None, None]:
        """Yield replies as the server gives them, and `None` for a prompt that is too long."""
        self._has_answered |= bool(known)
        waiting = [request for request in reversed(requests) if request.key not in known]
        with ExitStack() as stack:
            # The event loop has its own thread, so that writing to the disk never blocks it.
            portal = stack.enter_context(start_blocking_portal())
            client = stack.enter_context(portal.wrap_async_context_manager(self._client()))
            jobs: dict[Any, str] = {}  # the key of each request in flight
            stack.callback(lambda: [job.cancel() for job in jobs])
            while waiting or jobs:
                while waiting and len(jobs) < self._options.concurrency:
                    request = waiting.pop()
                    jobs[portal.start_task_soon(self._ask, client, request)] = request.key
                done = wait(jobs, timeout=1, return_when=FIRST_COMPLETED).done
                yield {jobs.pop(job): job.result() for job in done if not job.exception()}
                for job in done:
                    job.result()  # Raised only now that the others' replies are saved.

    def close(self) -> None:
        """Do nothing, since no connection outlives a call of `write`."""

    def _client(self) -> openai.AsyncOpenAI:
        return self._endpoint.client(
            self._inspect,
            timeout=self._options.timeout_seconds,
            max_retries=self._options.retries,
            on_retry=self._retrying,
        )

    async def _inspect(self, response: httpx2.Response) -> None:
        """Have `openai` try again after a 200 with no answer in it, and not for a spent quota."""
        content = await response.aread()
        if b"insufficient_quota" in content and response.status_code == 429:
            response.headers["x-should-retry"] = "false"
        elif response.status_code == 200:
            try:
                message, _ = parse_reply(content)
                if not any(
                    map(message.get, ("content", "reasoning_content", "tool_calls", WRITTEN))
                ):
                    raise ValueError(_EMPTY)
            except ValueError as problem:
                response.status_code, response.headers[_UNUSABLE] = 502, str(problem)

    def _retrying(self, event: Any) -> None:
        if time.monotonic() - self._last_warning > 10:
            self._last_warning = time.monotonic()
            reason = f"HTTP {event.status_code}" if event.status_code else event.reason
            log.warning("%s: %s; trying again in %.0f s", self._shown, reason, event.planned_delay)

    async def _ask(self, client: openai.AsyncOpenAI, request: Request) -> Message | Failure | None:
        """Get one reply, and stop the job if a streak of failures turns out to be the server's."""
        reply = await self._reply(client, request)
        self._streak = self._streak + 1 if isinstance(reply, Failure) else 0
        if isinstance(reply, Failure) and self._streak == STREAK:
            if isinstance(await self._reply(client, _SIMPLE, counted=False), Failure):
                raise (InputError if reply.refused else RunError)(
                    f"{self._shown} gave no answer for {STREAK} rows on end, nor to a simple "
                    f"question (last: {request.source}: {reply.reason}); check the server and the "
                    "generate.* settings, then run the same command to resume"
                )
            self._streak = 0
        return reply

    async def _reply(
        self, client: openai.AsyncOpenAI, request: Request, counted: bool = True
    ) -> Message | Failure | None:
        try:
            content = await self._post(client, request)
        except openai.APITimeoutError:
            seconds = self._options.timeout_seconds
            return Failure(f"no reply in generate.timeout_seconds = {seconds:g}")
        except openai.APIConnectionError as error:
            reason = self._censor(first_line(error.__cause__ or error))
            if isinstance(error.__cause__, httpx2.ConnectError):
                raise RunError(
                    f"cannot reach {self._shown} ({reason}); check the server, then run the same "
                    "command to resume"
                ) from None
            return Failure(reason)
        except openai.APIStatusError as error:
            if error.response.headers.get(_UNUSABLE) != _EMPTY or not self._has_answered:
                return self._failure(error.response, request.source)
            content = error.response.content  # The server works, so this is the target's answer.
        message, tokens = parse_reply(content, self.config.data.thinking)
        self.tokens += tokens * counted
        self._has_answered = True
        if WRITTEN not in message and self._takes_extensions:
            self._say("returns no token ids, so its answers will be tokenised from their text")
        return message

    async def _post(self, client: openai.AsyncOpenAI, request: Request) -> bytes:
        """Send a request. If the server refuses a part that it can do without, send it again."""
        extended, parsed = self._takes_extensions is not False, self._parses_tools
        while True:
            body = request_body(request, self.config)
            if extended:
                body |= extensions(request, self.config, self._options, self._stop)
            if request.tools and not parsed:
                body["tool_choice"] = "none"  # vLLM then still shows the model the tools.
            url, headers = self._endpoint.url("chat/completions"), self._endpoint.headers
            try:
                response = await client.post(
                    url, body=body, cast_to=httpx2.Response, options={"headers": headers}
                )
                break
            except openai.APIStatusError as error:
                text = error.response.text
                if error.status_code not in REFUSALS or _TOO_LONG.search(text):
                    raise
                if parsed and request.tools and _NO_TOOL_PARSER.search(text):
                    parsed = False
                elif extended and not self._takes_extensions:
                    extended = False
                else:
                    raise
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
        return response.content

    def _failure(self, response: httpx2.Response, source: str) -> Failure | None:
        """Return what a bad reply means for its row, or raise if it would be the same for all."""
        status, text = response.status_code, response.text
        reason = response.headers.get(_UNUSABLE)
        reason = reason or f"HTTP {status}: {' '.join(self._censor(text).split())[:300]}"
        if status in REFUSALS:
            return None if _TOO_LONG.search(text) else Failure(reason, refused=True)
        if status >= 500 or (status in (408, 409, 429) and "insufficient_quota" not in text):
            return Failure(reason)
        cure = _CURES.get(status, "check the URL and the generate.* settings")
        raise InputError(f"{self._shown} refused {source} ({reason}); {cure}")

    def _say(self, fact: str) -> None:
        if fact not in self._said:
            self._said.add(fact)
            log.warning("%s %s", self._shown, fact)
