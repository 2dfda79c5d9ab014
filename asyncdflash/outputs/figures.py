"""An acceptance length with its error, prompt lookup's beside it, and reasons to doubt it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

NEW_TOKENS = 128  # the most that a held-out answer has
FEWEST_PROMPTS = 8  # under this, even the error is too uncertain to go by
_LONGEST_MATCH = 3  # tokens that prompt lookup looks for
_FIRST_BAND = 256  # of positions; each later band ends twice as far in
# An answer loops if more than this share of its runs of this many tokens repeat an earlier run.
_LOOP_RUN = 8
_LOOP_SHARE = 1 / 3
_INFLATED = 1.05  # loops are named if they raise the acceptance length by more than this factor
_SEED_ERROR = 0.012  # of the acceptance length: what training with another seed typically changes


class Answer(NamedTuple):
    """One answer's tokens, and how many of them each verification committed.

    `rounds` has those counts with the drafter, and `lookup_rounds` with prompt lookup in its place.
    """

    tokens: Sequence[int]
    rounds: Sequence[int]
    lookup_rounds: Sequence[int]


@dataclass(kw_only=True)
class Figures:
    """What a drafter achieves on some prompts. Each is None if it could not be measured."""

    acceptance_length: float | None = None
    acceptance_error: float | None = None  # its standard error over the prompts
    lookup_acceptance_length: float | None = None
    initial_acceptance_length: float | None = None  # before the first step
    # Against the drafter that a run started from, on the prompts that neither has learned.
    gain: float | None = None
    gain_error: float | None = None
    verdict: str | None = None
    findings: list[str] = field(default_factory=list)  # why the figure may mislead or disappoint
    by_source: dict[str, dict[str, Any]] = field(default_factory=dict)  # see `apart`
    sampling: dict[str, float] = field(default_factory=dict)  # the temperature, and what else acts

    @classmethod
    def of(cls, holder: "Figures") -> Self:
        """Take the figures alone from a checkpoint's record or a summary."""
        return cls(**{name: getattr(holder, name) for name in cls.__dataclass_fields__})

    @property
    def how_sampled(self) -> str:
        """How the answers were sampled, as in "greedy, repetition_penalty 1.1"."""
        pairs = self.sampling.items()
        words = (f"{k} {v:g}" if (k, v) != ("temperature", 0) else "greedy" for k, v in pairs)
        return ", ".join(words)

    def comparisons(self) -> list[str]:
        """Put the known figures that the acceptance length is compared with into words."""
        known = {
            "standard error": self.acceptance_error,
            "prompt lookup": self.lookup_acceptance_length,
            "before the first step": self.initial_acceptance_length,
        }
        words = [f"{name} {value:.2f}" for name, value in known.items() if value is not None]
        if self.gain is not None:
            words.append(
                f"against its start: {Difference(self.gain, self.gain_error, self.verdict)}"
            )
        return words


class Difference(NamedTuple):
    """One drafter's acceptance length less another's, on the same answers."""

    value: float | None = None
    error: float | None = None  # its standard error over the prompts
    verdict: str | None = None  # "better", "worse" or "same"

    def __str__(self) -> str:
        error = "" if self.error is None else f" with a standard error of {self.error:.2f}"
        return f"{self.verdict}, {self.value:+.2f}{error}"

    def as_gain(self) -> dict[str, Any]:
        """The difference under the names that `Figures` has for it."""
        value, error = (one and round(one, 4) for one in self[:2])
        return {"gain": value, "gain_error": error, "verdict": self.verdict}


def compare(prompts: Iterable[Sequence[int]]) -> Difference:
    """Compare two drafters, given each prompt's committed tokens and each drafter's verifications.

    Most of a figure's error is the prompts' own, and cancels in a pair. A difference counts if it
    is outside the 95% interval of Student's t, for that error together with the luck of a seed.
    """
    if not (rows := [row for row in prompts if row[0]]):
        return Difference()
    tokens, ours, theirs = map(sum, zip(*rows, strict=True))
    length, other, free = tokens / ours, tokens / theirs, len(rows) - 1
    if not free:
        return Difference(length - other, None, "same")
    shares = ((n - length * a) / ours - (n - other * b) / theirs for n, a, b in rows)
    error = math.sqrt(sum(share**2 for share in shares) * len(rows) / free)
    quantile = 1.96 + 2.4 / free + 2.5 / free**2 + 5.85 / free**4  # within 3% for any number
    if abs(length - other) <= quantile * math.hypot(error, _SEED_ERROR * other):
        return Difference(length - other, error, "same")
    return Difference(length - other, error, "better" if length > other else "worse")


def judge(answers: Sequence[Answer]) -> Figures:
    """Pool the answers into figures, and add a finding for each reason to doubt them."""
    lookup = pooled([answer.lookup_rounds for answer in answers])
    answers = [answer for answer in answers if answer.rounds]
    if (length := pooled([answer.rounds for answer in answers])) is None:
        return Figures(lookup_acceptance_length=lookup)
    findings = []
    if lookup is not None and length <= lookup:
        findings.append(
            f"The drafter does not beat prompt lookup, which needs no training: {length:.2f} "
            f"against {lookup:.2f} on the same prompts."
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
    return Figures(
        acceptance_length=length,
        acceptance_error=_error(answers, length),
        lookup_acceptance_length=lookup,
        findings=findings,
    )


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


def propose(tokens: list[int], count: int) -> list[int]:
    """Prompt lookup: up to `count` tokens that last followed the longest known suffix."""
    for size in range(_LONGEST_MATCH, 0, -1):
        suffix = tokens[-size:]
        for end in range(len(tokens) - 1, size - 1, -1):
            if tokens[end - size : end] == suffix:
                return tokens[end : end + count]
    return []


def replay(prompt: list[int], answer: list[int], block_size: int) -> list[int]:
    """Return the tokens that each round of prompt lookup would commit on the way to `answer`.

    A proposal that is not random is accepted exactly when the target chooses the same token, so a
    finished answer, greedy or sampled, decides every round with no forward pass.
    """
    rounds = []
    done = 1  # The first token comes from reading the prompt.
    while done < len(answer):
        proposal = propose(prompt + answer[:done], block_size - 1)
        rounds.append(min(agreement(proposal, answer[done:]) + 1, len(answer) - done))
        done += rounds[-1]
    return rounds


def agreement(first: Sequence[object], second: Sequence[object]) -> int:
    """Return the length of the two sequences' common beginning."""
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
