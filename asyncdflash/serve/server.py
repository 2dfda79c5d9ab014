"""A running vLLM, SGLang or llama.cpp: sending it requests, and reading its counts of them."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import zip_longest
from time import perf_counter
from typing import Any, NamedTuple, Self

import anyio
import httpx2
from prometheus_client.parser import text_string_to_metric_families
from pydantic import AliasPath, BaseModel, Field

from asyncdflash.config import GenerateConfig
from asyncdflash.errors import Error, InputError, RunError, first_line
from asyncdflash.generate.endpoint import (
    CURES,
    IDS,
    REFUSALS,
    Endpoint,
    cards_in,
    field_at,
    sampling_fields,
)
from asyncdflash.model.target.families import LLAMA_CPP, SGLANG, VLLM

log = logging.getLogger(__name__)

_TOKENS = "generation_tokens_total", "tokens_predicted_total"
_ROUNDS, _ACCEPTED = "spec_decode_num_drafts_total", "spec_decode_num_accepted_tokens_total"
_SLOT = "spec_decode_num_accepted_tokens_per_pos_total"
_LLAMA_CPP_DIGITS = 6  # It prints its totals, but not those by slot, to this many digits.
_OWNERS = {"vllm": VLLM, "sglang": SGLANG, "llamacpp": LLAMA_CPP}
# These ask for the tokens and the counts, and change no answer.
_DETAILS = {
    VLLM: {"return_token_ids": True},
    SGLANG: {"return_token_ids": True, "return_spec_tokens_details": True},
    LLAMA_CPP: {"verbose": True, "return_tokens": True},
}


@dataclass(frozen=True)
class Tally:
    """A count of verifications, of the drafted tokens that they accepted, and of those by slot."""

    rounds: int = 0
    accepted: int = 0
    by_slot: tuple[int, ...] = ()  # an entry for each drafted token; empty if the server gives none

    @classmethod
    def total(cls, tallies: Iterable["Tally | None"]) -> Self:
        """Add up the known tallies. The slots are kept only if every tally has them."""
        known = [one for one in tallies if one and one.rounds]
        slots = [one.by_slot for one in known]
        by_slot = tuple(map(sum, zip_longest(*slots, fillvalue=0))) if all(slots) else ()
        return cls(sum(one.rounds for one in known), sum(one.accepted for one in known), by_slot)

    @property
    def length(self) -> float | None:
        """The acceptance length, which includes the target's own token."""
        return 1 + self.accepted / self.rounds if self.rounds else None


class Reply(BaseModel):
    """The parts of a completion that `bench` reads, wherever each server puts them."""

    tokens: int = Field(validation_alias=AliasPath("usage", "completion_tokens"))
    prompt_tokens: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    finish_reason: str | None = field_at("choices.0.finish_reason")
    ids: list[int] | None = field_at(*IDS)
    prompt: list[int] | str | None = field_at(
        "prompt_token_ids", "choices.0.prompt_token_ids", "__verbose.prompt"
    )
    # SGLang gives these when asked, and vLLM under --per-request-spec-decode-metrics.
    histogram: list[int] | None = field_at(
        "metrics.speculative_decoding.acceptance_histogram",
        "sglext.spec_tokens_details.spec_correct_drafts_histogram",
    )
    proposed: int | None = field_at("sglext.spec_tokens_details.spec_num_proposed_drafts")
    # These are llama.cpp's.
    accepted: int | None = field_at("timings.draft_n_accepted")
    decode_ms: float | None = field_at("timings.predicted_ms")

    def allowed(self, asked: int) -> int:
        """How many of the tokens that were `asked` for the server had room for."""
        return (
            min(self.tokens, asked) if self.finish_reason == "length" or not self.tokens else asked
        )

    @property
    def tally(self) -> Tally:
        """This answer's verifications, of which there are none if the reply tells of none."""
        if self.histogram and (rounds := sum(self.histogram)):
            # It counts the rounds that accepted 0, 1, 2 ... tokens. SGLang's ends at the most that
            # was ever accepted.
            drafted = self.proposed // rounds if self.proposed else len(self.histogram) - 1
            by_slot = tuple(sum(self.histogram[slot + 1 :]) for slot in range(drafted))
            return Tally(rounds, sum(by_slot), by_slot)
        if self.accepted is None:
            return Tally()
        # The prompt's pass gives the first token, and each round one more than it accepted.
        return Tally(max(1, self.tokens - 1 - self.accepted), self.accepted)


class Page:
    """One reading of `/metrics`. It counts everybody's requests, over all engines and models."""

    def __init__(self, text: str) -> None:
        self._values: Counter[str] = Counter()
        self._slots: Counter[int] = Counter()
        self._rounded = "llamacpp:" in text
        for family in text_string_to_metric_families(text):
            for sample in family.samples:
                if name := re.fullmatch(r"(?:vllm|sglang|llamacpp):(.*)", sample.name):
                    self._values[name[1]] += sample.value  # type: ignore[assignment]
                    if name[1] == _SLOT:
                        self._slots[int(sample.labels["position"])] += int(sample.value)
        if not self._values.keys() & _TOKENS:
            raise ValueError("it does not count the tokens that were written")
        self.tokens = int(sum(self._values[name] for name in _TOKENS))
        self.decode_seconds: float = self._values["request_decode_time_seconds_sum"]
        self.can_draft = _ROUNDS in self._values
        # llama.cpp counts a request only at its end, so one that is under way shows only here.
        self.is_busy = self._values["requests_processing"] > 0

    @property
    def error(self) -> int:
        """How far a difference of `tokens` may be out through rounding."""
        hidden = len(str(self.tokens)) - _LLAMA_CPP_DIGITS
        return 10**hidden if self._rounded and hidden > 0 else 0

    def since(self, before: "Page") -> Tally:
        """The verifications between an earlier reading and this one."""
        rounds, accepted = (int(self._values[n] - before._values[n]) for n in (_ROUNDS, _ACCEPTED))
        by_slot = tuple(self._slots[slot] - before._slots[slot] for slot in sorted(self._slots))
        return Tally(rounds, accepted, by_slot)


class Ask(NamedTuple):
    """A request's fields, which have `messages` or else a `prompt`, and where it came from."""

    source: str
    fields: dict[str, Any]

    def but(self, **fields: Any) -> "Ask":
        """The same request, with these fields too."""
        return Ask(self.source, self.fields | fields)

    def sampled(self, options: GenerateConfig) -> "Ask":
        """The same request with the sampling of `options`. What is unset is left to the server."""
        return self.but(**sampling_fields(options))


@dataclass(frozen=True)
class Turn:
    """What a server did with some requests."""

    replies: list[Reply | None]  # None for a request that it refused
    tokens: int
    seconds: float
    decode_seconds: float  # summed over the requests; it leaves the prompts out where that is known
    tally: Tally | None  # None if the server's counts cannot be told from other traffic's
    disturbed: bool | None  # whether there was other traffic; None if the server does not show it


class Server:
    """A running vLLM, SGLang or llama.cpp. `flag` named it. Call `introduce` first."""

    def __init__(self, endpoint: Endpoint, client: httpx2.AsyncClient, flag: str) -> None:
        self._endpoint, self._client = endpoint, client
        self.shown = f"{flag} {endpoint.shown}"
        self.name = self.model = ""
        self.card: dict[str, Any] = {}  # the model's entry in /v1/models
        self.slots: int | None = None  # the most requests that it decodes at once, if it says
        self._has_page = True
        self._refused: set[str] = set()

    async def introduce(self, model: str | None, adapter: bool) -> None:
        """Find out which server this is, and what to call its model or its `adapter`."""
        cards = cards_in(self._require_success(await self._send("models"), "the list of models"))
        adapters = [card for card in cards if adapter and card.get("parent")]
        named = [card for card in cards if card["id"] == model]
        self.card = (named or adapters or cards or [{}])[0]
        if self.card.get("owned_by") not in _OWNERS:
            raise InputError(
                f"{self.shown} is not vLLM, SGLang or llama.cpp, going by its list of models; "
                "name the server itself, and not a gateway in front of it"
            )
        self.name, self.model = _OWNERS[self.card["owned_by"]], self.card["id"]
        if self.name == SGLANG and self.card.get("parent"):
            self.model = f"{self.card['parent']}:{self.model}"
        self.model = model or self.model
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
        return Turn(replies, tokens, seconds, decoding or sum(waits), tally, disturbed)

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
            cure = CURES.get(response.status_code, "see the server's log")
            kind = RunError if response.status_code >= 500 else InputError
            raise kind(f"{self._refusal(response, what)}; {cure}")
        return response

    def _refusal(self, response: httpx2.Response, what: str) -> str:
        reason = self._endpoint.said(response)
        return f"{self.shown} refused {what} (HTTP {response.status_code}: {reason})"
