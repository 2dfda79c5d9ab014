"""An engine runs the target to write answers. Each has a file here, and `engine_for` picks one."""

from collections.abc import Generator, Iterable
from typing import Protocol

from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.generate.batched import Capture
from asyncdflash.generate.dialogue import Replies, Request
from asyncdflash.generate.engines.server import ServerEngine
from asyncdflash.generate.engines.transformers_engine import TransformersEngine
from asyncdflash.generate.engines.vllm_engine import VllmEngine, cards_of
from asyncdflash.generate.engines.vllm_process import python_with_vllm, why_no_vllm
from asyncdflash.generate.prompts import Prompter

_SLOWER = "which takes an estimated 3 to 8 times as long as vLLM on a GPU"


class Engine(Protocol):
    """An engine turns requests into the target's replies, in this process or through a server."""

    window: int  # how many conversations it should be given at once
    tokens: int  # that it has written so far
    read: int  # tokens of prompts that it has read, as far as it can tell

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield replies as they arrive, and `{}` each idle second to keep the progress moving.

        The requests are all for answers, or all for made-up prompts. Those that are `saved` must
        not be answered again. They are passed so that an engine can form the batches of an unbroken
        run, since other batches would round differently.
        """

    def close(self) -> None:
        """Free what the engine holds, since training may need its devices next."""


def engine_for(config: Config, prompter: Prompter | None, capture: Capture | None) -> Engine:
    """Make the engine that the config asks for. One that sees no features ignores `capture`."""
    options = config.generate
    if options.endpoint:
        if options.engine != "auto":
            raise InputError("generate.engine and --endpoint both say who answers; drop one")
        return ServerEngine(config, prompter)
    assert prompter
    if options.engine == "transformers":
        return TransformersEngine(prompter, capture)
    python = python_with_vllm(options.python)
    if not cards_of(config.workers) and options.engine == "auto":
        return TransformersEngine(prompter, capture, "as on any CPU unless generate.engine is vllm")
    if not (why := why_no_vllm(config.target, bool(python))):
        return VllmEngine(prompter, str(python))
    if options.engine == "vllm":
        raise InputError(f"generate.engine: {why}")
    return TransformersEngine(prompter, capture, f"{_SLOWER}: {why}")
