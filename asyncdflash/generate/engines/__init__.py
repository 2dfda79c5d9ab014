"""An engine runs the target to write answers. Each has a file here, and `engine_for` picks one."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Generator, Iterable
from typing import Protocol

from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.generate.batched import Capture
from asyncdflash.generate.dialogue import Replies, Request
from asyncdflash.generate.engines.server import ServerEngine
from asyncdflash.generate.engines.transformers_engine import TransformersEngine
from asyncdflash.generate.engines.vllm_engine import VllmEngine, cards_of
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.source import locate

_INSTALL = "install vLLM in any environment, and set generate.python to its bin/python"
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
    python = _python_with_vllm(options.python)
    if not cards_of(config.workers) and options.engine == "auto":
        return TransformersEngine(prompter, capture, "as on any CPU unless generate.engine is vllm")
    if locate(config.target).adapter:
        why = "the vLLM engine takes no adapter, so give it the model from `asyncdflash merge`"
    elif python:
        return VllmEngine(prompter, python)
    else:
        why = f"vLLM is a package that {sys.executable} lacks; {_INSTALL}"
    if options.engine == "vllm":
        raise InputError(f"generate.engine: {why}")
    return TransformersEngine(prompter, capture, f"{_SLOWER}: {why}")


def _python_with_vllm(named: str | None) -> str | None:
    """Return the interpreter that `generate.python` names, or else ours if it has vLLM."""
    if not named:
        return sys.executable if importlib.util.find_spec("vllm") else None
    if not (found := shutil.which(named)):
        raise InputError(f"generate.python: {named} is not a program; {_INSTALL}")
    return os.path.abspath(found)  # Not resolved: a link's own place says which environment it is.
