"""The one form that every layout of data is read into."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    """OpenAI-style messages, or plain text with no roles.

    A message has `role` (system, user, assistant or tool) and a string `content`, and may have
    `reasoning_content`, `tool_calls`, `tool_call_id` and `name`. An assistant message with
    `finish_reason: "length"` was cut off, so the tokens that would close it are not learned.
    """

    messages: list[Message]
    source: str  # "file, line N", for error messages
    tools: list[dict[str, Any]] | None = None
    text: str | None = None

    @property
    def unanswered(self) -> bool:
        """Whether this is a prompt, or several turns of prompts, that the target must answer."""
        return self.text is None and all(m["role"] != "assistant" for m in self.messages)
