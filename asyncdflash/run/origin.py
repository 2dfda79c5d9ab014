"""The target and the settings that a drafter was trained for, so that it is measured under them."""

from pathlib import Path
from typing import Any

import orjson
from pydantic import ValidationError

from asyncdflash.base.errors import InputError
from asyncdflash.config import Config, load_config
from asyncdflash.run.folder import RunFolder

# The keys that decide what the target writes in serving. The temperature is recorded beside them.
_SERVED = {
    "data": {"thinking"},
    "generate": {
        *("top_p", "top_k", "min_p"),
        *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    },
}


def run_of(drafter: Path) -> RunFolder | None:
    """The run whose `drafter/` folder this is, if it is one's."""
    run = RunFolder(drafter.resolve().parent)
    return run if run.drafter == drafter.resolve() and run.begun else None


def served_settings(run: RunFolder) -> dict[str, dict[str, Any]]:
    """The thinking switch and the sampling keys that a run set, by section.

    Those that it left unset follow from the target, and so are not recorded.
    """
    config = load_config(run.config) if run.config.exists() else Config()
    sections = config.model_dump(include=_SERVED, exclude_none=True)
    return {name: values for name, values in sections.items() if values}


def as_trained(drafter: Path, asked: Config) -> Config:
    """Fill in the target, the thinking switch and the sampling that a command did not give.

    The folder may be somebody else's, so nothing else is taken, least of all trust in any code.
    """
    path, run = drafter / "config.json", run_of(drafter)
    ours = orjson.loads(path.read_bytes()).get("asyncdflash", {})
    if not (asked.target.model or ours.get("target")):
        raise InputError(f"{drafter} does not record its target; pass --set target.model=MODEL")
    values = served_settings(run) if run else ours.get("settings", {})
    try:
        recorded = Config.model_validate(values).model_dump(include=_SERVED)
        recorded["generate"]["temperature"] = ours.get("temperature", 0.0)
        if not asked.target.model:
            recorded["target"] = {"model": ours["target"], "revision": ours.get("revision")}
            if not asked.target.base:
                recorded["target"] |= {key: ours.get(key) for key in ("base", "base_revision")}
        given = asked.model_dump(exclude_unset=True)
        return Config.model_validate(
            given | {name: own | given.get(name, {}) for name, own in recorded.items()}
        )
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} records a wrong {key}; export the drafter again") from None
