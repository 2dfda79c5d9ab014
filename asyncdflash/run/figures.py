"""The figures that go with an acceptance length, and the plain warnings that they call for."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

NEW_TOKENS = 128  # the most that a held-out answer has
FEWEST_PROMPTS = 8  # under this, even the error is too uncertain to go by
_FIRST_BAND = 256  # of positions; each later band ends twice as far in
# An answer loops if more than this share of its runs of this many tokens repeat an earlier run.
_LOOP_RUN = 8
_LOOP_SHARE = 1 / 3
_INFLATED = 1.05  # loops are named if they raise the acceptance length by more than this factor
_GAIN = 1.02  # a warm start must raise it by at least this factor


class Answer(NamedTuple):
    """One answer's tokens, and how many of them each verification committed.

    `rounds` has those counts with the drafter, and `lookup_rounds` with prompt lookup in its place.
    """

    tokens: Sequence[int]
    rounds: Sequence[int]
    lookup_rounds: Sequence[int]


@dataclass(frozen=True)
class Figures:
    """What a drafter achieves on some prompts. Each is None if it could not be measured."""

    acceptance_length: float | None = None
    acceptance_error: float | None = None  # its standard error over the prompts
    lookup_acceptance_length: float | None = None
    initial_acceptance_length: float | None = None  # before the first step
    findings: list[str] = field(default_factory=list)  # why the figure may mislead or disappoint
    by_source: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `apart`

    @classmethod
    def of(cls, holder: object) -> Self:
        """Take the figures from a checkpoint's record or a summary, which have the same fields."""
        return cls(**{name: getattr(holder, name) for name in cls.__dataclass_fields__})

    def comparisons(self) -> list[str]:
        """Put the known figures that the acceptance length is compared with into words."""
        known = {
            "standard error": self.acceptance_error,
            "prompt lookup": self.lookup_acceptance_length,
            "before the first step": self.initial_acceptance_length,
        }
        return [f"{name} {value:.2f}" for name, value in known.items() if value is not None]


def judge(answers: Sequence[Answer], initial: float | None = None, warm: bool = False) -> Figures:
    """Pool the answers into figures, and add a finding for each reason to doubt them.

    `initial` is the acceptance length before the first step, and `warm` says whether the run began
    from an existing drafter.
    """
    lookup = pooled([answer.lookup_rounds for answer in answers])
    answers = [answer for answer in answers if answer.rounds]
    if (length := pooled([answer.rounds for answer in answers])) is None:
        return Figures(lookup_acceptance_length=lookup)
    findings = against_lookup(length, lookup)
    if warm and initial is not None and length < _GAIN * initial:
        findings.append(
            f"The warm start gained nothing: drafter.init gave {initial:.2f} before the first "
            f"step, and this drafter gives {length:.2f}."
        )
    if sound := [answer.rounds for answer in answers if not loops(answer.tokens)]:
        if (without := pooled(sound)) and length > _INFLATED * without:
            findings.append(
                f"Answers that loop inflate the figure: {len(answers) - len(sound):,} of "
                f"{len(answers):,} repeat themselves, and the others give {without:.2f}."
            )
    else:
        findings.append(
            "Answers that loop inflate the figure: every one repeats itself, and a loop is far "
            "easier to draft than other text."
        )
    return Figures(length, _error(answers, length), lookup, initial, findings)


def apart(
    answers: Sequence[Answer], entries: Sequence[int], names: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """Give each data source's figures, by name. `entries` has each answer's index in `names`."""
    sources = {}
    for entry, name in enumerate(names):
        own = [answer for answer, at in zip(answers, entries, strict=True) if at == entry]
        figures = judge(own)
        sources[name] = {
            "prompts": len(own),
            "acceptance_length": figures.acceptance_length,
            "acceptance_error": figures.acceptance_error,
            "lookup_acceptance_length": figures.lookup_acceptance_length,
        }
    return sources


def sampling_in_words(temperature: float, others: Mapping[str, float]) -> str:
    """Say how answers were sampled, as in "greedy, repetition_penalty 1.1"."""
    first = f"temperature {temperature:g}" if temperature else "greedy"
    return ", ".join([first, *(f"{key} {value:g}" for key, value in others.items())])


def band_of(position: int) -> tuple[int, int]:
    """Return the start and the stop of the band of positions that holds this one."""
    stop = max(_FIRST_BAND, 1 << position.bit_length())
    return stop // 2 if stop > _FIRST_BAND else 0, stop


def by_position(stretches: Iterable[tuple[int, Sequence[int]]]) -> list[dict[str, Any]]:
    """Pool verifications by their anchor's position in the conversation.

    A stretch is the position of its first anchor, and the tokens that each of its rounds committed.
    """
    bands = defaultdict(list)
    for position, rounds in stretches:
        for count in rounds:
            bands[band_of(position)].append(count)
            position += count
    return [
        {
            "start": start,
            "stop": stop,
            "verifications": len(own),
            "acceptance_length": pooled([own]),
        }
        for (start, stop), own in sorted(bands.items())
    ]


def against_lookup(length: float, lookup: float | None) -> list[str]:
    """Return a finding if the drafter is no better than prompt lookup, and otherwise none."""
    if lookup is None or length > lookup:
        return []
    return [
        f"The drafter does not beat prompt lookup, which needs no training: {length:.2f} "
        f"against {lookup:.2f} on the same prompts."
    ]


def pooled(rounds: Sequence[Sequence[int]]) -> float | None:
    """Return the tokens committed per verification over all the answers, or None with no round."""
    count = sum(map(len, rounds))
    return sum(map(sum, rounds)) / count if count else None


def loops(tokens: Sequence[int]) -> bool:
    """Whether much of an answer repeats its own earlier text."""
    runs = [tuple(tokens[at : at + _LOOP_RUN]) for at in range(len(tokens) - _LOOP_RUN + 1)]
    return len(runs) - len(set(runs)) > _LOOP_SHARE * len(runs)


def _error(answers: Sequence[Answer], length: float) -> float | None:
    """The standard error of a ratio. Prompts are independent, and one answer's rounds are not."""
    if (count := len(answers)) < 2:
        return None
    squares = sum((sum(one.rounds) - length * len(one.rounds)) ** 2 for one in answers)
    return math.sqrt(squares * count / (count - 1)) / sum(len(one.rounds) for one in answers)
