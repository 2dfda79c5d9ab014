"""An author is all that decides the answer to a prompt: the model and the sampling.

The engine, the dtype, the devices and the batches are no part of it, as they change only rounding.
"""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import as_text, expanded
from asyncdflash.config import Config
from asyncdflash.generate.defaults import FILTERS_OFF, OFF
from asyncdflash.generate.prompts import Prompter

WEIGHTS, ALIAS = "weights", "generate.endpoint_model"
_ONLY_IF_SAMPLED = {"seed", *(f"generate.{key}" for key in FILTERS_OFF)}


@dataclass(frozen=True)
class Author:
    """An author has the facts that are known. A server without the target's files leaves gaps."""

    name: str  # the model's, which stands in for its weights where those are not known
    facts: dict[str, Any]
    chosen: list[str]  # the facts that the user set, and which a gap therefore does not match

    def differences(self, saved: "Author", inventing: bool = False) -> list[str]:
        """Name what keeps the answers of a `saved` author from being this one's, if anything.

        Made-up prompts have a sampling of their own, so only the model and the seed count for them.
        """
        keys = self.facts.keys() & saved.facts.keys() | {*self.chosen, *saved.chosen}
        if inventing:
            keys &= {WEIGHTS, ALIAS, "seed"}
        elif not self.facts["generate.temperature"]:
            keys -= _ONLY_IF_SAMPLED
        found = [key for key in sorted(keys) if self.facts.get(key) != saved.facts.get(key)]
        if WEIGHTS not in keys and not same_name(self.name, saved.name):
            found.append("target.model")
        return found


def author_of(config: Config, prompter: Prompter | None, weights: Callable[[], str]) -> Author:
    """Describe who answers under this config. There is no `prompter` without the target's files."""
    options, name = config.generate, model_name(config)
    sampling = prompter.sampling if prompter else options
    values = sampling.model_dump(include={"temperature", *OFF}, exclude_none=True)
    facts = {"seed": config.seed} | {f"generate.{key}": value for key, value in values.items()}
    if prompter:
        rope = [prompter.target.rope.get(key) for key in ("rope_type", "rope_theta", "factor")]
        facts |= {"stop tokens": prompter.stop, "RoPE": rope}
    if not options.endpoint:
        facts[WEIGHTS] = weights()
    else:
        facts[ALIAS] = alias_of(config)
        if config.target.model and expanded(config.target.model).is_dir():
            with suppress(InputError):  # A server needs none of the target's files.
                facts[WEIGHTS] = weights()
    chosen = [f"generate.{key}" for key in OFF if getattr(options, key) is not None]
    return Author(name, facts, chosen)


def model_name(config: Config) -> str:
    """Return the target's name, or the server's for it if that is the only one."""
    return as_text(config.target.model or config.generate.endpoint_model)


def alias_of(config: Config) -> str:
    """Return the server's name for the model, or nothing if that is the target's own."""
    alias = as_text(config.generate.endpoint_model or model_name(config))
    return "" if same_name(alias, model_name(config)) else os.path.normpath(alias)


def same_name(one: str, other: str) -> bool:
    """Tell whether two names are of one model, as `model/` and `/models/model` are."""
    paths = (os.path.normpath(name.casefold()).split("/") for name in (one, other))
    shorter, longer = sorted(([p for p in path if p not in ("", "..")] for path in paths), key=len)
    return longer[-len(shorter) :] == shorter
