"""What was kept, and what was skipped, cut or changed on the way, with where it first happened."""

from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, Self

from asyncdflash.errors import printable


class Reason(Enum):
    """Each is what happened to the row, and why."""

    MALFORMED = "skipped", "malformed"
    REFUSED = "skipped", "the chat template refuses it"
    EMPTY_ROW = "skipped", "the row is empty"
    EMPTY_ANSWER = "skipped", "no answer has any text to learn"
    SHORT_ANSWER = "skipped", "the answer is a single token, which leaves nothing to draft"
    LONG_PROMPT = "skipped", "the prompt fills data.max_length"
    TOO_LONG = "cut", "longer than data.max_length"
    LAST_TURNS = "cut", "the last turns have no answer"
    UNLEARNED_TURN = "cut", "an answer that is empty, has no prompt or has weight 0 is not learned"
    MEDIA = "cut", "images, audio and files are left out"
    REASONING_OFF = "cut", "reasoning is left out, as thinking is off (see data.thinking)"
    TEXT_BESIDE_CALL = "cut", "the chat template leaves out the text beside a tool call"
    UNFINISHED = "changed", "an answer was cut off when it was written, so it has no end token"
    TOOLS_AS_TEXT = "changed", "the chat template cannot express these tools, so they are text"
    REASONING_AS_TEXT = "changed", "the chat template cannot express reasoning, so it is text"
    TEXT_AS_REASONING = "changed", "the chat template takes a tool call's text only as reasoning"
    SYSTEM_AS_TEXT = "changed", "the chat template has no system turn, so it joins the user's"
    SPLIT = "changed", "the chat template rewrites earlier turns, so each has its own sequence"

    def __init__(self, effect: str, why: str) -> None:
        self.effect, self.why = effect, why


@dataclass
class Tally:
    count: int
    first: str  # "file, line N"


@dataclass
class Counts:
    conversations: int = 0  # those with something to learn
    sequences: int = 0  # more than `conversations` where some were split
    prompts_only: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    reasons: dict[Reason, Tally] = field(default_factory=dict)

    def note(self, reason: Reason, source: str, count: int = 1) -> None:
        self.reasons.setdefault(reason, Tally(0, source)).count += count

    def add(self, later: "Counts") -> None:
        self.conversations += later.conversations
        self.sequences += later.sequences
        self.prompts_only += later.prompts_only
        self.tokens += later.tokens
        self.supervised_tokens += later.supervised_tokens
        for reason, tally in later.reasons.items():
            self.note(reason, tally.first, tally.count)

    @property
    def skipped(self) -> int:
        return sum(t.count for reason, t in self.reasons.items() if reason.effect == "skipped")

    def lines(self) -> list[str]:
        lines = [
            f"{_many(self.conversations, 'conversation')} to learn from: "
            f"{_many(self.tokens, 'token')}, {self.supervised_tokens:,} supervised"
        ]
        if self.prompts_only:
            lines.append(f"{_many(self.prompts_only, 'prompt')} for the target to answer")
        for reason in Reason:
            if tally := self.reasons.get(reason):
                lines.append(
                    f"{tally.count:,} {reason.effect}: {reason.why} (first: {tally.first})"
                )
        return [printable(line) for line in lines]

    def to_json(self) -> dict[str, Any]:
        reasons = {
            reason.name.lower(): {"effect": reason.effect, **asdict(self.reasons[reason])}
            for reason in Reason
            if reason in self.reasons
        }
        return vars(self) | {"skipped": self.skipped, "reasons": reasons}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        reasons = {
            Reason[name.upper()]: Tally(tally["count"], tally["first"])
            for name, tally in value["reasons"].items()
        }
        totals = {name: n for name, n in value.items() if name not in ("skipped", "reasons")}
        return cls(**totals, reasons=reasons)


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
