"""The engines that run the target here give it a prompt as tokens, and get tokens back."""

from functools import cached_property

from asyncdflash.base.errors import InputError
from asyncdflash.config import Config, GenerateConfig
from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.written import with_ids
from asyncdflash.data.store.tokenise import default_max_length
from asyncdflash.decoding.stops import stop_tokens
from asyncdflash.generate.defaults import generation_config, with_defaults
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.markers import Markers
from asyncdflash.model.target.pretrained import load_model_config, load_tokenizer
from asyncdflash.model.target.spec import TargetSpec


class Prompter:
    """A prompter turns requests into tokens, and the tokens that follow them into answers."""

    def __init__(self, config: Config) -> None:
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
        self.tokenizer = load_tokenizer(config.target)
        self.template = ChatTemplate(self.tokenizer, config.data.thinking)
        self._dialect = Dialect(self.tokenizer, config.data.thinking)

    @cached_property
    def sampling(self) -> GenerateConfig:
        """Return the `generate.*` settings, with the unset ones as a server would fill them."""
        return with_defaults(self.config.generate, generation_config(self.config.target) or {})

    @cached_property
    def stop(self) -> list[int]:
        """Return the tokens that end an answer."""
        generation = generation_config(self.config.target) or {}
        return stop_tokens(generation.get("eos_token_id"), self.tokenizer)

    def answer(self, request: Request, ids: list[int]) -> Message:
        """Make the assistant's turn from the tokens that the target wrote."""
        cut = ids[-1] not in self.stop
        # Special tokens stay: they mark reasoning and tool calls.
        text = self.tokenizer.decode(ids if cut else ids[:-1], clean_up_tokenization_spaces=False)
        if cut:
            text = text.rstrip("\N{REPLACEMENT CHARACTER}")  # half a character
        markers = self.markers_for(request)
        fields = markers.split(text, cut) if request.messages else {"content": text}
        message = {"role": "assistant", **fields, **({"finish_reason": "length"} if cut else {})}
        return with_ids(message, ids, self.config.data.thinking, self.template.vocabulary.name)

    @cached_property
    def markers(self) -> Markers:
        """Return the markers of the chat template under the run's own options."""
        return Markers.of(self._dialect)

    def markers_for(self, request: Request) -> Markers:
        """Return the markers under a row's own template options, such as its thinking switch."""
        return Markers.of(self._dialect.given(request.options)) if request.options else self.markers

    def tokens(self, request: Request) -> list[int] | None:
        """Return the request's prompt, or `None` if it is too long.

        One that the template refuses is an `InputError`, or `None` under `data.skip_malformed`.
        """
        # A template that can render no chat at all fails here, so that no row gets the blame.
        opening = self.markers.before_prompt
        if not request.messages:
            if not opening.strip(" "):
                raise InputError(
                    f"data.invent: the chat template of {self.config.target.model} writes nothing "
                    "before a user's turn for the target to continue; pass --data instead"
                )
            # A space at the end belongs to the first word's token.
            tokens = self.tokenizer.encode(opening.rstrip(" "), add_special_tokens=False)
        else:
            try:
                tokens = self.template.prompt(request.messages, request.tools, request.options)
            except InputError as error:
                if self.config.data.skip_malformed:
                    return None
                raise InputError(
                    f"{request.source}: {error}; correct the row, or pass "
                    "--set data.skip_malformed=true"
                ) from None
        return tokens if 0 < len(tokens) <= self.longest else None
