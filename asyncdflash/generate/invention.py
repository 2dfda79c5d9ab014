"""The target can make up prompts for a user who has no data (`data.invent`)."""

import re
from random import Random

from asyncdflash.config import GenerateConfig
from asyncdflash.data.read.conversation import Message, reasoning_end
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.dialogue import Failure, Request

MAX_PROMPT_TOKENS = 256
TRIES_PER_PROMPT = 20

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


def sampling_for(request: Request, options: GenerateConfig) -> GenerateConfig:
    """Return the settings to decode a request with: the user's, unless it is for a made-up prompt.

    Prompts are always sampled, since greedy decoding would give only one.
    """
    changes = OFF | {"temperature": 1.0, "top_p": 0.95, "max_new_tokens": MAX_PROMPT_TOKENS}
    return options if request.messages else options.model_copy(update=changes)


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
        self._hashes = {_hash("")}

    def add(self, messages: list[Message]) -> None:
        """Add the user's turns of a conversation."""
        self._hashes |= {_hash(one["content"]) for one in messages if one["role"] == "user"}

    def admit(self, reply: Message | Failure | None) -> str | None:
        """Add the reply's text, less any reasoning, and return it, unless it is cut or a repeat."""
        if not isinstance(reply, dict) or "finish_reason" in reply:
            return None
        text = reply["content"][reasoning_end(reply) :].strip()
        if _hash(text) in self._hashes:
            return None
        self._hashes.add(_hash(text))
        return text


def _hash(prompt: str) -> int:
    return hash(tuple(re.findall(r"\w+", prompt.casefold())))
