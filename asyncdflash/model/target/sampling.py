"""A server fills in the sampling settings that a request lacks, and so do we.

Their source is the target's `generation_config.json`.
"""

import logging
from typing import Any

from pydantic import ValidationError

from asyncdflash.config import GenerateConfig, TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.model.target.source import locate

log = logging.getLogger(__name__)

# The value with which each setting does nothing. Only the penalties change a greedy answer.
FILTERS_OFF = {"top_p": 1.0, "top_k": 0, "min_p": 0.0}
PENALTIES_OFF = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
OFF = FILTERS_OFF | PENALTIES_OFF


def generation_config(target: TargetConfig, downloads: bool = True) -> dict[str, Any]:
    """Read the target's `generation_config.json`, or else its `config.json`, as servers do."""
    found = locate(target, downloads)
    # An adapter's own file comes before its base's.
    values = found.named.json("generation_config.json")
    values = values or found.base.json("generation_config.json") or found.base.json("config.json")
    return {**values.get("text_config", {}), **values}


def with_defaults(options: GenerateConfig, generation: dict[str, Any]) -> GenerateConfig:
    """Give each unset sampling setting the target's value, and say so, or else turn it off."""
    unset = {key: off for key, off in OFF.items() if getattr(options, key) is None}
    taken = {
        key: generation[key]
        for key, off in unset.items()
        if generation.get(key) not in (None, off, -1 if key == "top_k" else off)
        and (options.temperature or key in PENALTIES_OFF)
    }
    try:
        filled = GenerateConfig.model_validate(options.model_dump() | unset | taken)
    except ValidationError as error:
        key = str(error.errors()[0]["loc"][0])
        raise InputError(
            f"the target's generation_config.json has {key} = {taken[key]!r}, which is out of "
            f"range; set generate.{key}"
        ) from None
    if taken:
        log.info(
            "taking %s from the target's generation_config.json, as a server does; "
            "the generate.* keys override it",
            ", ".join(f"{key} = {value}" for key, value in taken.items()),
        )
    return filled
