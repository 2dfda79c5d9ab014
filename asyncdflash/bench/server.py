"""Sends requests to one running server, and keeps its counts of them apart from other traffic."""

import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple

import anyio
import httpx2

from asyncdflash.base.errors import Error, InputError, RunError, first_line
from asyncdflash.bench.counters import Page, Reply, Tally
from asyncdflash.config import GenerateConfig
from asyncdflash.generate.endpoint import REFUSALS, Endpoint
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM

log = logging.getLogger(__name__)

_OWNERS = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP}
# These ask for the tokens and the counts, and change no answer.
_DETAILS = {
    VLLM: {"return_token_ids": True},
    SGLANG: {"return_token_ids": True, "return_spec_tokens_details": True},
    LLAMA_CPP: {"verbose": True, "return_tokens": True},
}
_SAMPLING = {
    *("temperature", "top_p", "top_k", "min_p"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
}
_CURES = {
    401: "set OPENAI_API_KEY to the server's key",
    403: "set OPENAI_API_KEY to a key that may use this model",
    404: "check that the URL ends in /v1, and generate.endpoint_model if you set it",
    503: "wait until the server has loaded its model",
}


class Ask(NamedTuple):
    """A request's fields, which have `messages` or else a `prompt`, and where it came from."""

    source: str
    fields: dict[str, Any]

    def but(self, **fields: Any) -> "Ask":
        """The same request, with these fields too."""
        return Ask(self.source, self.fields | fields)

    def sampled(self, options: GenerateConfig) -> "Ask":
        """The same request with the sampling of `options`. What is unset is left to the server."""
        fields = options.model_dump(include=_SAMPLING, exclude_none=True)
        if "repetition_penalty" in fields:  # Each server ignores the other's name for it.
            fields["repeat_penalty"] = fields["repetition_penalty"]
        if fields.get("top_k") == 0:
            fields["top_k"] = -1  # SGLang refuses 0, and the others take either.
        return self.but(**fields)


@dataclass(frozen=True)
class Turn:
    """What a server did with some requests."""

    replies: list[Reply | None]  # None for a request that it refused
    tokens: int
    seconds: float
    decode_seconds: float  # summed over the requests; it leaves the prompts out where that is known
    request_seconds: float  # the same with the prompts
    tally: Tally | None  # None if the server's counts cannot be told from other traffic's
    disturbed: bool | None  # whether there was other traffic; None if the server does not show it


class Server:
    """A running vLLM, SGLang or llama.cpp. Make one with `connect`."""

    def __init__(self, endpoint: Endpoint, client: httpx2.AsyncClient, flag: str) -> None:
        self._endpoint, self._client = endpoint, client
        self.shown = f"{flag} {endpoint.shown.removesuffix('/chat/completions')}"
        self.name = self.model = ""
        self.card: dict[str, Any] = {}  # the model's entry in /v1/models
        self.slots: int | None = None  # the most requests that it decodes at once, if it says
        self._has_page = True
        self._refused: set[str] = set()

    async def introduce(self, model: str | None, adapter: bool) -> None:
        """Find out which server this is, and what to call its model or its `adapter`."""
        response = await self._send("models")
        try:
            cards = self._require_success(response, "the list of models").json()["data"]
            adapters = [card for card in cards if adapter and card.get("parent")]
            named = [card for card in cards if card["id"] == model]
            self.card = (named or adapters or cards)[0]
            self.name, self.model = _OWNERS[self.card["owned_by"]], self.card["id"]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(
                f"{self.shown} is not vLLM, SGLang or llama.cpp, going by its list of models; "
                "name the server itself, and not a gateway in front of it"
            ) from None
        if self.name == SGLANG and self.card.get("parent"):
            self.model = f"{self.card['parent']}:{self.model}"
        self.model = model or self.model
        log.info("%s is %s, and is asked for the model %s", self.shown, self.name, self.model)
        if self.name == LLAMA_CPP:
            with suppress(ValueError):
                self.slots = (await self._send("props", versioned=False)).json().get("total_slots")
        self._has_page = await self._page() is not None

    async def take_turn(self, asks: Sequence[Ask], concurrency: int) -> Turn:
        """Answer the requests, with `concurrency` of them in flight."""
        replies: list[Reply | None] = [None] * len(asks)
        waiting, waits = iter(enumerate(asks)), []

        async def work() -> None:
            for index, ask in waiting:
                sent = perf_counter()
                replies[index] = await self._ask(ask)
                waits.append(perf_counter() - sent)

        before, began = await self._page(), perf_counter()
        try:
            async with anyio.create_task_group() as group:
                for _ in range(concurrency):
                    group.start_soon(work)
        except* Error as errors:
            raise errors.exceptions[0] from None
        seconds, after = perf_counter() - began, await self._page()

        given = [reply for reply in replies if reply]
        tokens = sum(reply.tokens for reply in given)
        decoding = sum(reply.decode_ms or 0 for reply in given) / 1000
        own = Tally.total(reply.tally for reply in given)
        # Only vLLM may draft without a word of it in its replies.
        tally = own if own.rounds or self.name != VLLM or (after and not after.can_draft) else None
        disturbed = None
        if before and after:
            # Fewer tokens than ours mean that the page is another replica's, which is no better.
            disturbed = abs(after.tokens - before.tokens - tokens) > after.error
            disturbed |= before.is_busy or after.is_busy
            if not disturbed:
                decoding = decoding or after.decode_seconds - before.decode_seconds
                if (counted := after.since(before)).rounds or after.error:
                    tally = replace(own, by_slot=counted.by_slot) if after.error else counted
                tally = tally or own
        return Turn(replies, tokens, seconds, decoding or sum(waits), sum(waits), tally, disturbed)

    async def _ask(self, ask: Ask) -> Reply | None:
        route = "chat/completions" if "messages" in ask.fields else "completions"
        response = await self._send(route, {"model": self.model} | _DETAILS[self.name] | ask.fields)
        if response.status_code in REFUSALS:
            if ask.source not in self._refused:
                self._refused.add(ask.source)
                log.warning("%s, so it is left out", self._refusal(response, ask.source))
            return None
        try:
            return Reply.model_validate_json(self._require_success(response, ask.source).content)
        except ValueError:
            raise RunError(
                f"{self.shown} answered {ask.source} with no completion; see the server's log"
            ) from None

    async def _page(self) -> Page | None:
        if self._has_page and (response := await self._send("metrics", versioned=False)).is_success:
            with suppress(ValueError):
                return Page(response.text)
        return None

    async def _send(self, route: str, body: Any = None, versioned: bool = True) -> httpx2.Response:
        """Nothing is tried twice, as that would be timed. So no idle connection is used again."""
        method, url = "GET" if body is None else "POST", self._endpoint.url(route, versioned)
        try:
            return await self._client.request(
                method, url, json=body, headers={"Connection": "close"}
            )
        except httpx2.TimeoutException:
            raise RunError(
                f"{self.shown} gave no reply in time; raise generate.timeout_seconds"
            ) from None
        except httpx2.RequestError as error:
            reason = self._endpoint.censor(first_line(error))
            raise RunError(f"cannot reach {self.shown} ({reason}); check the server") from None

    def _require_success(self, response: httpx2.Response, what: str) -> httpx2.Response:
        if not response.is_success:
            cure = _CURES.get(response.status_code, "see the server's log")
            kind = RunError if response.status_code >= 500 else InputError
            raise kind(f"{self._refusal(response, what)}; {cure}")
        return response

    def _refusal(self, response: httpx2.Response, what: str) -> str:
        reason = " ".join(self._endpoint.censor(response.text).split())[:300]
        return f"{self.shown} refused {what} (HTTP {response.status_code}: {reason})"


@asynccontextmanager
async def connect(
    endpoint: Endpoint, flag: str, options: GenerateConfig, adapter: bool
) -> AsyncIterator[Server]:
    """Open the server that `flag` named. With `adapter`, its adapter is asked if it has one."""
    async with endpoint.connect(options.timeout_seconds) as client:
        server = Server(endpoint, client, flag)
        await server.introduce(options.endpoint_model, adapter)
        yield server
