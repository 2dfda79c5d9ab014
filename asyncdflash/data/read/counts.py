"""This module counts what was kept, skipped, cut or changed, and where each first happened."""

import shlex
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from typing import Any, Self

from asyncdflash.errors import printable
from asyncdflash.files import with_fields_of

_MOST = 20  # unread columns, and layouts of one source


class Reason(Enum):
    """A reason says what happened to a row (its `effect`), and `why`."""

    MALFORMED = "skipped", "malformed"
    REFUSED = "skipped", "the chat template refuses it"
    EMPTY_ROW = "skipped", "the row is empty"
    FAILED = "skipped", "the request failed"
    NO_HISTORY = "skipped", "its previous_response_id is not among the rows shortly before it"
    RELOGGED = "skipped", "another row of the log goes on with this chat (see data.learn_once)"
    UNWANTED = "skipped", "every answer is marked as not to be learned"
    EMPTY_ANSWER = "skipped", "no answer has any text to learn"
    SHORT_ANSWER = "skipped", "the answer is a single token, which leaves nothing to draft"
    LONG_PROMPT = "skipped", "the prompt fills data.max_length"
    NO_SIGHT = "skipped", "it has an image, and the target takes none"
    NOT_AN_IMAGE = "skipped", "it has audio, video or a file that is not a whole image"
    IMAGE_URL = "skipped", "its image is a URL, and none is fetched; download it beside the data"
    IMAGE_MISSING = "skipped", "its image's file is missing; name its folder in data.image_folder"
    IMAGE_OUTSIDE = "skipped", "its image is outside the data's folder; set data.image_folder"
    IMAGE_TOO_LARGE = "skipped", "its images are over 11 MiB, 50 million pixels or a ratio of 200"
    IMAGE_ASTRAY = "skipped", "its images do not match its placeholders, or one is in an answer"
    TOO_LONG = "cut", "longer than data.max_length"
    LAST_TURNS = "cut", "the last turns have no answer"
    UNLEARNED_TURN = "cut", "an answer that is empty, has no prompt or is marked so is not learned"
    PARTLY_OFF = "cut", "a turn that is marked in part as not to be learned is not learned at all"
    PARTLY_RELOGGED = "cut", "answers that another row teaches are context (see data.learn_once)"
    OTHER_CHOICES = "cut", "only the first of a reply's choices is learned"
    HOSTED = (
        "cut",
        "a provider's own tool steps, and its hidden or summarised reasoning, are left out",
    )
    MEDIA = "cut", "images, audio and files are left out, as data.images is false"
    REASONING_OFF = "cut", "reasoning is left out, as thinking is off (see data.thinking)"
    TEXT_BESIDE_CALL = "cut", "the chat template leaves out the text beside a tool call"
    UNFINISHED = "changed", "an answer was cut off when it was written, so it has no end token"
    TOOLS_AS_TEXT = "changed", "the chat template cannot express these tools, so they are text"
    REASONING_AS_TEXT = "changed", "the chat template cannot express reasoning, so it is text"
    TEXT_AS_REASONING = "changed", "the chat template takes a tool call's text only as reasoning"
    SYSTEM_AS_TEXT = "changed", "the chat template has no system turn, so it joins the user's"
    SPLIT = "changed", "a server's prompt rewrites earlier turns, so each has its own sequence"
    JOINED = "changed", "the assistant's messages in a row are joined into one turn"
    NULLS = "changed", "the nulls with which a table padded tools and calls are left out"
    LAST_QUESTION = "changed", "the target is to answer the last turn (see data.answer_last)"
    MARKER = "changed", "a special token is spelled out in the text, and becomes that token"
    IDS_EDITED = "changed", "an answer was edited, so its text is learned and not its token ids"
    IDS_UNFIT = (
        "changed",
        "an answer's token ids are for another tokenizer or data.thinking, so its text is learned",
    )
    EMPTY_THOUGHT = (
        "changed",
        "an answer has no reasoning, so an empty thinking block is learned; if you serve with "
        "thinking off, --set data.thinking=false",
    )
    LONE_ANSWER = "guessed", "an assistant's message with no other is plain text"
    JSON_UNPACKED = (
        "guessed",
        "JSON in a text is read as the messages that it holds; to keep it as text, "
        "--set data.unpack_json=false",
    )
    JSON_AS_TEXT = (
        "guessed",
        "an answer that looks like messages in JSON is learned as text; to unpack it, "
        "--set data.unpack_json=true",
    )
    LONE_TAG = (
        "guessed",
        "the text before a lone </think> is reasoning; a tag in quotes or a code block is text",
    )
    TAG_AS_TEXT = (
        "guessed",
        "a think tag inside an answer is text; reasoning starts the answer with <think>, "
        "or is in reasoning_content",
    )

    def __init__(self, effect: str, why: str) -> None:
        self.effect, self.why = effect, why


# For these, the target cannot be given all that a row shows it.
UNSEEN = {one for one in Reason if "IMAGE" in one.name} | {Reason.NO_SIGHT}


class Skipped(Exception):
    """A row is sound, and has nothing to learn. Its one argument is the `Reason`."""


@dataclass
class Tally:
    """A tally says how often something happened, and where it first did."""

    count: int
    first: str  # "file, line N"
    part: str = ""  # of a conversation, that an unread column may be


@dataclass
class Counts:
    """These are the totals of some data, with a tally for each reason and each unread column."""

    conversations: int = 0  # those with something to learn
    sequences: int = 0  # more than `conversations` where some were split
    prompts_only: int = 0
    images: int = 0
    tokens: int = 0
    supervised_tokens: int = 0
    cut_tokens: int = 0  # about how many tokens of answers lie beyond data.max_length
    reasons: dict[Reason, Tally] = field(default_factory=dict)
    unread: dict[str, Tally] = field(default_factory=dict)  # by column
    layouts: dict[str, list[str]] = field(default_factory=dict)  # by the number of their source

    def note_columns(self, entry: int, layout: str, unread: dict[str, str], source: str) -> None:
        """Note a row's layout, and count its columns that have content but are not used."""
        if layout not in (used := self.layouts.setdefault(str(entry), [])) and len(used) < _MOST:
            used.append(layout)
        for column, part in unread.items():
            if column in self.unread or len(self.unread) < _MOST:
                self.unread.setdefault(column, Tally(0, source, part)).count += 1

    def note(self, reason: Reason, source: str, count: int = 1) -> None:
        """Count rows to which `reason` applies. Only the first `source` is kept."""
        self.reasons.setdefault(reason, Tally(0, source)).count += count

    def add(self, later: "Counts") -> None:
        """Add the totals and the reasons of a later batch."""
        for name in (one.name for one in fields(self) if one.type is int):
            setattr(self, name, getattr(self, name) + getattr(later, name))
        for reason, tally in later.reasons.items():
            self.note(reason, tally.first, tally.count)

    @property
    def skipped(self) -> int:
        """Return how many rows were skipped, for any reason."""
        return sum(t.count for reason, t in self.reasons.items() if reason.effect == "skipped")

    @property
    def unseen(self) -> int:
        """Return how many rows were skipped for an image, audio or a file."""
        return sum(tally.count for reason, tally in self.reasons.items() if reason in UNSEEN)

    @property
    def blind(self) -> int:
        """Return how many rows were read without their images, audio or files."""
        return self.reasons[Reason.MEDIA].count if Reason.MEDIA in self.reasons else 0

    def lines(self) -> list[str]:
        """Return the summary that the user sees, with a line for each reason and unread column."""
        lines = [
            f"{_many(self.conversations, 'conversation')} to learn from: "
            f"{_many(self.tokens, 'token')}, {self.supervised_tokens:,} supervised"
        ]
        if self.prompts_only:
            lines.append(f"{_many(self.prompts_only, 'prompt')} for the target to answer")
        if self.images:
            lines[0] += f"; {_many(self.images, 'image')} read"
        for reason in filter(self.reasons.__contains__, Reason):
            tally = self.reasons[reason]
            lines.append(f"{tally.count:,} {reason.effect}: {reason.why} (first: {tally.first})")
        if self.cut_tokens:
            share = self.cut_tokens / (self.cut_tokens + self.supervised_tokens)
            lines.append(
                f"data.max_length loses about {share:.1%} of the answers' tokens "
                f"({self.cut_tokens:,}); raise it to learn them"
            )
        for column, tally in self.unread.items():
            setting = shlex.quote(f"data.columns.{tally.part or 'PART'}={column}")
            which = "" if tally.part else ", where PART is answer, input, system or the like"
            lines.append(
                f"{tally.count:,} unread: the column {column!r} (first: {tally.first}); "
                f"to use it, --set {setting}{which}"
            )
        return [printable(line) for line in lines]

    def to_json(self) -> dict[str, Any]:
        """Return the counts as `--json` prints them and the token store keeps them."""
        reasons = {
            reason.name.lower(): {"effect": reason.effect, "count": one.count, "first": one.first}
            for reason in Reason
            if (one := self.reasons.get(reason))
        }
        return asdict(self) | {"skipped": self.skipped, "reasons": reasons}

    @classmethod
    def from_json(cls, value: dict[str, Any]) -> Self:
        """Read back what `to_json` returned."""
        counts = with_fields_of(cls, value | {"reasons": {}})
        counts.unread = {column: Tally(**one) for column, one in value["unread"].items()}
        for name, one in value["reasons"].items():
            counts.note(Reason[name.upper()], one["first"], one["count"])
        return counts


def about_images(blind: int, unseen: int) -> list[str]:
    """Return the findings for so many rows that lost their images, or were skipped for them."""
    return [
        f"The text alone was used: {blind:,} rows lost their images, audio or files, as "
        "data.images is false. The figures do not hold for requests that have those."
    ] * bool(blind) + [
        f"{unseen:,} rows are left out, as the target cannot be given their images, audio or files."
    ] * bool(unseen)


def _many(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
