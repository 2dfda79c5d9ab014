"""Markers are what a chat template writes around a turn's text, such as `<think>`."""

from dataclasses import dataclass
from typing import Self

from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.row import Malformed

_PROMPT, _REASONING, _CONTENT = "ZQPROMPTQZ", "ZQREASONQZ", "ZQANSWERQZ"


@dataclass(frozen=True)
class Markers:
    """These are one template's markers, which tell an answer's reasoning from its content."""

    before_prompt: str  # all that precedes the first user's words
    before_content: str  # what the target writes before an answer with no reasoning
    before_reasoning: str
    after_reasoning: str  # empty if the template has no place for reasoning

    @classmethod
    def of(cls, dialect: Dialect) -> Self:
        """Find the markers by rendering chats whose texts are placeholders."""

        def render(*turns: Message) -> str:
            try:
                messages = [{"role": "user", "content": _PROMPT}, *turns]
                return dialect.render(messages, prompt=not turns)
            except Malformed:
                return ""  # A template that refuses reasoning has no markers for it.

        prompt = render()

        def lead(turn: Message) -> str:
            text = render(turn)
            fits = text.startswith(prompt) and _CONTENT in text
            return text[len(prompt) :].partition(_CONTENT)[0] if fits else ""

        plain = {"role": "assistant", "content": _CONTENT}
        # Templates differ in what they call the field.
        thought = dict.fromkeys(("reasoning_content", "thinking"), _REASONING)
        before, _, after = lead(plain | thought).partition(_REASONING)
        return cls(prompt.partition(_PROMPT)[0], lead(plain).strip(), before.strip(), after.strip())

    def split(self, text: str, cut: bool) -> Message:
        """Split what the target wrote into the fields that the template renders back as `text`.

        `cut` says that it stopped at the token limit, perhaps in the middle of its reasoning.
        """
        bare = text.lstrip()
        if self.after_reasoning and bare.startswith(self.before_reasoning):
            rest = bare.removeprefix(self.before_reasoning)
            reasoning, closed, content = rest.partition(self.after_reasoning)
            if closed or cut or self.before_reasoning:
                return {"content": content.lstrip(), "reasoning_content": reasoning.strip()}
        if self.before_content and bare.startswith(self.before_content):
            return {"content": bare.removeprefix(self.before_content).lstrip()}
        return {"content": text}
