"""This module turns a request into the tokens of its prompt, and written tokens into an answer."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, Self

from asyncdflash.config import Config, GenerateConfig
from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.read.conversation import Message, with_ids
from asyncdflash.data.store.tokenise import default_max_length
from asyncdflash.errors import InputError
from asyncdflash.generate.dialogue import Request
from asyncdflash.model.target.pretrained import load_model_config, load_template
from asyncdflash.model.target.sampling import generation_config, with_defaults
from asyncdflash.model.target.spec import TargetSpec

log = logging.getLogger(__name__)

_PROMPT, _REASONING, _CONTENT = "ZQPROMPTQZ", "ZQREASONQZ", "ZQANSWERQZ"


@dataclass(frozen=True)
class Markers:
    """Markers are what a chat template writes around a turn's text, such as `<think>`."""

    before_prompt: str  # all that precedes the first user's words
    before_content: str  # what the target writes before an answer with no reasoning
    before_reasoning: str
    after_reasoning: str  # empty if the template has no place for reasoning

    @classmethod
    def of(cls, dialect: Dialect) -> Self:
        """Find the markers by rendering chats whose texts are placeholders."""

        def render(*turns: Message) -> str:
            # A template that refuses reasoning has no markers for it.
            messages = [{"role": "user", "content": _PROMPT}, *turns]
            return dialect.try_render(messages, prompt=not turns) or ""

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


class Prompter:
    """A prompter turns requests into tokens, and the tokens that follow them into answers."""

    def __init__(self, config: Config, today: date | None = None) -> None:
        self.config = config
        model_config = load_model_config(config.target)
        self.target = TargetSpec.of(model_config)
        room = self.target.max_positions - config.generate.max_new_tokens
        if room < 1:
            raise InputError(
                f"generate.max_new_tokens = {config.generate.max_new_tokens}: it should be less "
                f"than the {self.target.max_positions:,} positions of {config.target.model}"
            )
        # Training would cut off all of the answer to a prompt that fills data.max_length.
        self.longest = min(room, (config.data.max_length or default_max_length(model_config)) - 1)
        self.template = load_template(config, today)
        self.tokenizer = self.template.tokenizer

    @cached_property
    def sampling(self) -> GenerateConfig:
        """Return the `generate.*` settings, with the unset ones as a server would fill them."""
        return with_defaults(self.config.generate, generation_config(self.config.target))

    @cached_property
    def stop(self) -> list[int]:
        """Return the tokens that end an answer."""
        return stop_tokens(
            generation_config(self.config.target).get("eos_token_id"), self.tokenizer
        )

    def answer(self, request: Request, ids: list[int]) -> Message:
        """Make the assistant's turn from the tokens that the target wrote."""
        cut = ids[-1] not in self.stop
        # Special tokens stay: they mark reasoning and tool calls.
        text = self.tokenizer.decode(ids if cut else ids[:-1], clean_up_tokenization_spaces=False)
        if cut:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # half a character
        # A row's own template options, such as its thinking switch, may change the markers.
        options = request.options
        markers = Markers.of(self.template.dialect.given(options)) if options else self.markers
        fields = markers.split(text, cut) if request.messages else {"content": text}
        message = {"role": "assistant", **fields, **({"finish_reason": "length"} if cut else {})}
        return with_ids(message, ids, self.config.data.thinking, self.template.vocabulary.name)

    @cached_property
    def markers(self) -> Markers:
        """Return the markers of the chat template under the run's own options."""
        return Markers.of(self.template.dialect)

    def render(self, request: Request) -> list[int]:
        """Return the request's prompt, of any length, or raise if the template refuses it."""
        if request.messages:
            return self.template.prompt(request.messages, request.tools, request.options)
        # A space at the end belongs to the first word's token.
        if not (opening := self.markers.before_prompt.rstrip(" ")):
            raise InputError(
                f"data.invent: the chat template of {self.config.target.model} writes nothing "
                "before a user's turn for the target to continue; pass --data instead"
            )
        return self.tokenizer.encode(opening, add_special_tokens=False)

    def tokens(self, request: Request) -> list[int] | None:
        """Return the request's prompt, or `None` if it is too long.

        One that the template refuses is an `InputError`, or `None` under `data.skip_malformed`.
        """
        _ = self.markers  # A template that can render no chat fails here, so no row is blamed.
        try:
            tokens = self.render(request)
        except InputError as error:
            if self.config.data.skip_malformed:
                return None
            raise InputError(
                f"{request.source}: {error}; correct the row, or pass "
                "--set data.skip_malformed=true"
            ) from None
        return tokens if 0 < len(tokens) <= self.longest else None


def prompter_for(config: Config, today: date) -> Prompter | None:
    """Make the job's prompter. A server can do without, so nothing is downloaded for one."""
    if not config.generate.endpoint:
        return Prompter(config, today)
    with suppress(InputError):
        generation_config(config.target, downloads=False)
        return Prompter(config, today)
    return None


def stop_tokens(eos: int | list[int] | None, tokenizer: Any) -> list[int]:
    """Return the generation config's `eos`, the tokenizer's, and the template's ends of a turn."""
    known = {*(eos if isinstance(eos, list) else [eos]), tokenizer.eos_token_id}
    ends = Dialect(tokenizer, None).stop_tokens if tokenizer.chat_template else []
    if unlisted := [token for token in ends if token not in known]:
        log.warning(
            "answers also stop at %s, which ends a turn in the chat template. vLLM and SGLang run "
            "past it until you add %s to eos_token_id in the target's generation_config.json",
            " and ".join(tokenizer.convert_ids_to_tokens(unlisted)),
            " and ".join(map(str, unlisted)),
        )
    return sorted(token for token in {*known, *ends} if token is not None)
