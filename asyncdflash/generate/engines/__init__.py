"""An engine runs the target to write answers. Each has a file here, and `engine_for` picks one."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Generator
from typing import Protocol

from asyncdflash.base.errors import InputError
from asyncdflash.config import Config
from asyncdflash.decoding.batched import Capture
from asyncdflash.generate.dialogue import Replies, Request
from asyncdflash.model.target.source import locate

_INSTALL = "install vLLM in any environment, and set generate.python to its bin/python"


class Engine(Protocol):
    """An engine turns requests into the target's replies, in this process or through a server."""

    window: int  # how many conversations it should be given at once

    @property
    def tokens(self) -> int:
        """Count the tokens that it has written so far."""

    def check(self, request: Request) -> None:
        """Raise `InputError` if the request cannot be made. This must not load the weights."""

    def write(self, requests: list[Request], known: set[str]) -> Generator[Replies, None, None]:
        """Yield replies as they arrive, and `{}` each idle second to keep the progress moving.

        The requests are all for answers, or all for made-up prompts. Those whose keys are `known`
        have their replies, and must not be answered again. They are passed so that an engine can
        form the batches of an unbroken run, since other batches would round differently.
        """

    def close(self) -> None:
        """Free what the engine holds, since training may need its devices next."""


def engine_for(config: Config, capture: Capture | None) -> Engine:
    """Make the engine that the config asks for. One that sees no features ignores `capture`."""
    # Each is imported only when it is picked, so that no run pays for another engine's libraries.
    options = config.generate
    if options.endpoint:
        if options.engine != "auto":
            raise InputError("generate.engine and --endpoint both say who answers; drop one")
        from asyncdflash.generate.engines.openai import OpenAIEngine

        return OpenAIEngine(config)
    from asyncdflash.generate.engines.transformers import TransformersEngine
    from asyncdflash.generate.engines.vllm.engine import VllmEngine, cards_of

    if options.engine == "transformers":
        return TransformersEngine(config, capture)
    python, on_gpus = _python_with_vllm(options.python), bool(cards_of(config.workers))
    if locate(config.target).adapter and (on_gpus or options.engine == "vllm"):
        why = "the vLLM engine takes no adapter, so give it the model from `asyncdflash merge`"
        if options.engine == "vllm":
            raise InputError(f"generate.engine: {why}")
        return TransformersEngine(
            config, capture, f"transformers writes the answers, slowly: {why}"
        )
    if python and (on_gpus or options.engine == "vllm"):
        return VllmEngine(config, python)
    if options.engine == "vllm":
        raise InputError(f"generate.engine is vllm, which {sys.executable} lacks; {_INSTALL}")
    if on_gpus:
        why = f"which takes an estimated 3 to 8 times as long as vLLM on a GPU; {_INSTALL}"
    else:
        why = "as it does on a CPU unless generate.engine is vllm"
    return TransformersEngine(config, capture, f"transformers writes the answers, {why}")


def _python_with_vllm(named: str | None) -> str | None:
    """Return the interpreter that `generate.python` names, or else ours if it has vLLM."""
    if not named:
        return sys.executable if importlib.util.find_spec("vllm") else None
    if not (found := shutil.which(named)):
        raise InputError(f"generate.python: {named} is not a program; {_INSTALL}")
    return os.path.abspath(found)  # Not resolved: a link's own place says which environment it is.
