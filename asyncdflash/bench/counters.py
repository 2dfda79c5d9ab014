"""What vLLM, SGLang and llama.cpp count, in a reply and on their `/metrics` page."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families
from pydantic import AliasChoices, AliasPath, BaseModel, Field

_TOKENS = "generation_tokens_total", "tokens_predicted_total"
_ROUNDS, _ACCEPTED = "spec_decode_num_drafts_total", "spec_decode_num_accepted_tokens_total"
_SLOT = "spec_decode_num_accepted_tokens_per_pos_total"
_LLAMA_CPP_DIGITS = 6  # It prints its totals, but not those by slot, to this many digits.


@dataclass(frozen=True)
class Tally:
    """A count of verifications, of the drafted tokens that they accepted, and of those by slot."""

    rounds: int = 0
    accepted: int = 0
    by_slot: tuple[int, ...] = ()  # an entry for each drafted token; empty if the server gives none

    @classmethod
    def of_histogram(cls, counts: Sequence[int], drafted: int) -> Self:
        """Make a tally from the numbers of verifications that accepted 0, 1, 2 ... tokens."""
        by_slot = tuple(sum(counts[slot + 1 :]) for slot in range(drafted))
        return cls(sum(counts), sum(by_slot), by_slot)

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


def _at(*paths: str) -> Any:
    parts = ([int(key) if key.isdigit() else key for key in path.split(".")] for path in paths)
    return Field(None, validation_alias=AliasChoices(*(AliasPath(*one) for one in parts)))  # type: ignore[arg-type]


class Reply(BaseModel):
    """The parts of a completion that `bench` reads, wherever each server puts them."""

    tokens: int = Field(validation_alias=AliasPath("usage", "completion_tokens"))
    prompt_tokens: int = Field(validation_alias=AliasPath("usage", "prompt_tokens"))
    finish_reason: str | None = _at("choices.0.finish_reason")
    ids: list[int] | None = _at(
        "choices.0.token_ids", "choices.0.response_token_ids", "__verbose.tokens"
    )
    prompt: list[int] | str | None = _at(
        "prompt_token_ids", "choices.0.prompt_token_ids", "__verbose.prompt"
    )
    # SGLang gives these when asked, and vLLM under --per-request-spec-decode-metrics.
    histogram: list[int] | None = _at(
        "metrics.speculative_decoding.acceptance_histogram",
        "sglext.spec_tokens_details.spec_correct_drafts_histogram",
    )
    proposed: int | None = _at("sglext.spec_tokens_details.spec_num_proposed_drafts")
    # These are llama.cpp's.
    accepted: int | None = _at("timings.draft_n_accepted")
    decode_ms: float | None = _at("timings.predicted_ms")

    def allowed(self, asked: int) -> int:
        """How many of the tokens that were `asked` for the server had room for."""
        return (
            min(self.tokens, asked) if self.finish_reason == "length" or not self.tokens else asked
        )

    @property
    def tally(self) -> Tally:
        """This answer's verifications, of which there are none if the reply tells of none."""
        if self.histogram and (rounds := sum(self.histogram)):
            # SGLang's histogram ends at the most that was ever accepted.
            drafted = self.proposed // rounds if self.proposed else len(self.histogram) - 1
            return Tally.of_histogram(self.histogram, drafted)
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
