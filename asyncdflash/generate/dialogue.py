"""What the target is asked for: each turn of a conversation, and any made-up prompts."""

import hashlib
import re
from collections import deque
from dataclasses import dataclass, field, replace
from random import Random
from typing import Any

import orjson

from asyncdflash.config import GenerateConfig
from asyncdflash.data.read.conversation import Conversation, Message, reasoning_end, without_ids
from asyncdflash.model.target.sampling import OFF

MAX_PROMPT_TOKENS = 256
TRIES_PER_PROMPT = 20
_VARIED_TEMPERATURE = 0.7  # of a further answer to a prompt that has its greedy one

# An endpoint cannot be given half a user turn to continue, so it is asked for one. Asked the same
# way each time, a model repeats itself.
_SUBJECTS = (
    "arithmetic, art, biology, business, chemistry, cooking, databases, economics, geography, "
    "geometry, health, history, languages, law, literature, music, personal finance, philosophy, "
    "physics, programming, sport, statistics, travel, work"
)
_KINDS = (
    "a short factual question",
    "a problem that takes several steps to solve",
    "a request for advice on a specific situation",
    "a request to explain an idea",
    "a request to write or rewrite a text",
    "a request to compare two things",
)


@dataclass(frozen=True)
class Failure:
    """A failure stands for the reply that an engine could not get. A later run asks again."""

    reason: str  # in our words, which quote no prompt and so may reach a run's report
    said: str = ""  # in the server's words, which are only logged
    refused: bool = False  # whether the server blamed the request, and not itself
    too_long: bool = False  # whether the server's context is too short for the conversation
    wait: float | None = None  # seconds after which it may pass; 0 if the server gave none
    unreachable: bool = False


# Replies by the key of their request. `None` means that these settings allow the prompt no answer.
Replies = dict[str, Message | Failure | None]


def is_empty(reply: Message) -> bool:
    """Tell whether an answer has no text, no reasoning and no tool call."""
    return not (reply["content"].strip() or reply.get("reasoning_content") or "tool_calls" in reply)


@dataclass(frozen=True)
class Request:
    """A request asks for the next assistant turn or, with no messages, for a made-up user turn."""

    key: str  # for an answer, `<dialogue's name>.<turn>`
    source: str  # where the row came from, for messages
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    last: bool = False  # whether the answer ends its conversation
    options: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template
    copy: int = 0  # how many earlier rows have the same prompt; negative for a varied answer
    prompt: list[int] | None = None  # its tokens, unless only a server knows them
    saved: bool = False  # whether the journal has its reply

    @property
    def digest(self) -> str:
        """Return a hash of what is asked, wherever in the data it stands."""
        return _hash([self.messages or self.key, self.tools, self.options])

    @property
    def tokens_digest(self) -> str | None:
        """Return a hash of the prompt's tokens, if they are known and tell it from other ones."""
        return _hash(self.prompt) if self.prompt and self.messages else None

    def seed(self, base: int) -> int:
        """Derive this request's seed from the run's. It has 31 bits, which every server accepts.

        It follows the prompt and not its row, so an edit of the data changes no other answer.
        """
        name = f"{self.tokens_digest or self.digest}/{self.copy}" if self.messages else self.key
        return int.from_bytes(hashlib.sha256(f"{base}/{name}".encode()).digest()[:4]) >> 1


def _hash(value: Any) -> str:
    return hashlib.sha256(orjson.dumps(value)).hexdigest()[:24]


class Dialogue:
    """A dialogue is one conversation whose assistant turns the target writes, one after another.

    Until it is `finished`, send its `request()` to an engine and `accept` the reply. With
    `regenerate`, recorded answers are written again; without it, only missing ones are written.
    `varied` answers are sampled, although the target will be served greedily.
    """

    def __init__(
        self, name: str, conversation: Conversation, regenerate: bool, varied: bool = False
    ) -> None:
        self.name, self.conversation, self.varied = name, conversation, varied
        self.messages: list[Message] = []
        self.events: list[str] = []  # what to count: "answers", "copied" or a key of `job.NOTES`
        self.failure: Failure | None = None
        self._pending: deque[Message | None] = deque()  # `None` is a turn for the target to write
        given = conversation.messages
        if conversation.verbatim or not (regenerate or conversation.unanswered):
            self._pending += given
            self.events.append("copied")
            if regenerate and conversation.pieces:
                self.events.append("kept_tokens")
        elif regenerate or not conversation.answer_last:
            self._plan(given, conversation.unanswered and not conversation.answer_last)
        else:
            self._pending += given
        if conversation.answer_last:
            self._pending.append(None)
        self._advance()

    @property
    def finished(self) -> bool:
        """Tell whether no turn is left for the target to write."""
        return not self._pending

    @property
    def as_served(self) -> bool:
        """Tell whether the target has written all its answers, with the job's own sampling."""
        answers = sum(message["role"] == "assistant" for message in self.messages)
        whole = answers == self.events.count("answers") and not self.conversation.verbatim
        return whole and not self.varied

    def request(self) -> Request:
        """Make the request for the next turn that the target must write."""
        key = f"{self.name}.{len(self.messages)}"
        asking, last = self.conversation, len(self._pending) == 1
        messages = [*map(without_ids, self.messages)]
        return Request(key, asking.source, messages, asking.tools, last, asking.options)

    def rehearse(self) -> Request:
        """Finish with dummy answers, and return the last and longest of the requests."""
        request, turn = self.request(), 0
        while not self.finished:
            turn = len(self.messages)
            self.accept({"role": "assistant", "content": "An answer."})
        return replace(request, messages=self.messages[:turn])

    def accept(self, reply: Message | Failure | None) -> None:
        """Add the reply to the last request.

        A prompt that is too long ends the conversation at its last answer, and any other failure
        leaves all of it out.
        """
        self._pending.popleft()
        if not isinstance(reply, dict):
            self._pending.clear()
            self.failure = reply
            if reply and not reply.too_long:
                self.messages, self.events = [], []
            while self.messages and self.messages[-1]["role"] != "assistant":
                self.messages.pop()
            self.events.append("failed" if reply else "shortened" if self.messages else "skipped")
            return
        self.messages.append(reply)
        self.events.append("answers")
        if reply.get("finish_reason") == "length":
            self.events.append("cut")
        elif is_empty(reply):
            self.events.append("empty")
        if reply.get("tool_calls") and self._pending:
            # Nobody can run the call, and a conversation cannot go on without its result.
            self._pending.clear()
            self.events.append("ended_at_call")
        self._advance()

    def row(self) -> dict[str, Any] | None:
        """Return the conversation as a row of the output, or `None` if nothing is left of it."""
        if not (self.messages or self.conversation.verbatim):
            return None
        return replace(self.conversation, messages=self.messages).as_row()

    def _plan(self, given: list[Message], unanswered: bool) -> None:
        """Queue each recorded turn that stays, and a `None` for each that the target writes."""
        for index, message in enumerate(given):
            following = given[index + 1]["role"] if index + 1 < len(given) else None
            if message["role"] != "assistant":
                self._pending.append(message)
                if unanswered and message["role"] != "system" and following != "tool":
                    self._pending.append(None)
            elif following == "tool":
                # The recorded result fits this call, not one that the target might make instead.
                self._pending.append(message)
                self.events.append("kept_calls")
            elif self.conversation.logged and following and message.get("weight") == 0:
                self._pending.append(message)  # Another row of the log asks for this answer.
            elif any(step is not None and step["role"] != "system" for step in self._pending):
                self._pending.append(None)
            else:
                self._pending.append(message)  # A greeting answers nothing; it is context.

    def _advance(self) -> None:
        """Take over the recorded turns up to the next one that the target writes."""
        while self._pending and (message := self._pending[0]) is not None:
            self.messages.append(message)
            self._pending.popleft()


def sampling_for(request: Request, options: GenerateConfig) -> GenerateConfig:
    """Return the settings to decode a request with: as a rule, the user's.

    Made-up prompts and varied answers are sampled, since greedy decoding would give only one.
    """
    if request.copy < 0:
        return options.changed(temperature=_VARIED_TEMPERATURE)
    changes = OFF | {"temperature": 1.0, "top_p": 0.95, "max_new_tokens": MAX_PROMPT_TOKENS}
    return options if request.messages else options.changed(**changes)


def invitation(seed: int) -> list[Message]:
    """Make a chat that asks for a prompt, of a kind and on a subject that the seed picks."""
    source = Random(seed)
    text = (
        f"Make up one message that a person might send to an assistant: {source.choice(_KINDS)}, "
        f"on {source.choice(_SUBJECTS.split(', '))}. It must stand alone. "
        "Reply with that message only, and do not answer it."
    )
    return [{"role": "user", "content": text}]


class Seen:
    """This holds the prompts met so far, as hashes that ignore case, spacing and punctuation."""

    def __init__(self) -> None:
        self._hashes = {_wording("")}

    def add(self, messages: list[Message]) -> None:
        """Add the user's turns of a conversation."""
        self._hashes |= {_wording(one["content"]) for one in messages if one["role"] == "user"}

    def admit(self, reply: Message | Failure | None) -> str | None:
        """Add the reply's text, less any reasoning, and return it, unless it is cut or a repeat."""
        if not isinstance(reply, dict) or "finish_reason" in reply:
            return None
        text = reply["content"][reasoning_end(reply) :].strip()
        if _wording(text) in self._hashes:
            return None
        self._hashes.add(_wording(text))
        return text


def _wording(prompt: str) -> int:
    return hash(tuple(re.findall(r"\w+", prompt.casefold())))
