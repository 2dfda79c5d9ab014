"""One conversation on its way to being answered: which turns to ask for, and what came back."""

import hashlib
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from asyncdflash.data.read.conversation import Conversation, Message

# Replies by the key of their request. `None` means that the prompt cannot be answered.
Replies = dict[str, Message | None]


@dataclass(frozen=True)
class Request:
    """The next assistant turn or, with no messages, a made-up user turn."""

    key: str
    source: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    last: bool = False  # whether the answer ends its conversation
    options: dict[str, Any] = field(default_factory=dict)  # the row's own, for the chat template

    @property
    def conversation(self) -> str:
        """The name of the conversation that asks."""
        return self.key.rpartition(".")[0]

    def seed(self, base: int) -> int:
        """31 bits, which every server accepts."""
        return int.from_bytes(hashlib.sha256(f"{base}/{self.key}".encode()).digest()[:4]) >> 1


class Writer(Protocol):
    """The target, in this process or behind an endpoint."""

    tokens: int  # written so far

    def check(self, request: Request) -> None:
        """Raise InputError if the request could not be made."""

    def write(self, requests: list[Request], known: Replies) -> Generator[Replies, None, None]:
        """Yield the replies that are not `known` as they arrive, and `{}` each idle second."""

    def close(self) -> None: ...


class Script:
    def __init__(self, name: str, conversation: Conversation, regenerate: bool) -> None:
        self.name, self.conversation = name, conversation
        self.messages: list[Message] = []
        self.events: list[str] = []  # keys of `generate.NOTES`, or "answers"
        self._left: deque[Message | None] = deque()  # `None` is a turn for the target to write
        given = conversation.messages
        if conversation.verbatim or not (regenerate or conversation.unanswered):
            self._left += given
            self.events.append("copied")
            if regenerate and conversation.pieces:
                self.events.append("kept_tokens")
        elif regenerate or not conversation.answer_last:
            self._plan(given, conversation.unanswered and not conversation.answer_last)
        else:
            self._left += given
        if conversation.answer_last:
            self._left.append(None)
        self._advance()

    @property
    def finished(self) -> bool:
        return not self._left

    def request(self) -> Request:
        key = f"{self.name}.{len(self.messages)}"
        asking, last = self.conversation, len(self._left) == 1
        return Request(key, asking.source, [*self.messages], asking.tools, last, asking.options)

    def accept(self, reply: Message | None) -> None:
        self._left.popleft()
        if reply is None:
            self._left.clear()
            while self.messages and self.messages[-1]["role"] != "assistant":
                self.messages.pop()
            self.events.append("shortened" if self.messages else "skipped")
            return
        self.messages.append(reply)
        self.events.append("answers")
        if reply.get("finish_reason") == "length":
            self.events.append("cut")
        elif not (reply["content"] or reply.get("tool_calls")):
            self.events.append("empty")
        if reply.get("tool_calls") and self._left:
            # Nobody can run the call, and a conversation cannot go on without its result.
            self._left.clear()
            self.events.append("ended_at_call")
        self._advance()

    def row(self) -> dict[str, Any] | None:
        if not (self.messages or self.conversation.verbatim):
            return None
        return replace(self.conversation, messages=self.messages).as_row()

    def _plan(self, given: list[Message], unanswered: bool) -> None:
        for index, message in enumerate(given):
            following = given[index + 1]["role"] if index + 1 < len(given) else None
            if message["role"] != "assistant":
                self._left.append(message)
                if unanswered and message["role"] != "system" and following != "tool":
                    self._left.append(None)
            elif following == "tool":
                # The recorded result fits this call, not one that the target might make instead.
                self._left.append(message)
                self.events.append("kept_calls")
            elif self.conversation.logged and following and message.get("weight") == 0:
                self._left.append(message)  # Another row of the log asks for this answer.
            elif any(step is not None and step["role"] != "system" for step in self._left):
                self._left.append(None)
            else:
                self._left.append(message)  # A greeting answers nothing; it is context.

    def _advance(self) -> None:
        while self._left and (message := self._left[0]) is not None:
            self.messages.append(message)
            self._left.popleft()
