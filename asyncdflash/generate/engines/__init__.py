"""An engine runs the target to write answers. Each has a file here, and `engine_for` picks one."""

from collections.abc import Generator
from typing import Protocol

from asyncdflash.config import Config
from asyncdflash.decoding.batched import Capture
from asyncdflash.generate.dialogue import Replies, Request


class Engine(Protocol):
    """An engine turns requests into the target's replies, in this process or through a server."""

    tokens: int  # how many it has written so far

    def check(self, request: Request) -> None:
        """Raise `InputError` if the request cannot be made. This must not load the weights."""

    def write(self, requests: list[Request], known: Replies) -> Generator[Replies, None, None]:
        """Yield replies as they arrive, and `{}` each idle second to keep the progress moving.

        The requests are all for answers, or all for made-up prompts. Those in `known` were
        answered before a resume and must not be answered again. They are passed so that an engine
        can form the batches of an unbroken run, since other batches would round differently.
        """

    def close(self) -> None:
        """Free what the engine holds, since training may need its devices next."""


def engine_for(config: Config, capture: Capture | None) -> Engine:
    """Make the engine that the config asks for. One that sees no features ignores `capture`."""
    # Each is imported only when it is picked, so that no run pays for another engine's libraries.
    if config.generate.endpoint:
        from asyncdflash.generate.engines.openai import OpenAIEngine

        return OpenAIEngine(config)
    from asyncdflash.generate.engines.transformers import TransformersEngine

    return TransformersEngine(config, capture)
