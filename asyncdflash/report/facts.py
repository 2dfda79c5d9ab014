"""What a run's folder says, whether the run is live, was killed or has ended."""

import tomllib
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from asyncdflash.errors import InputError, first_line
from asyncdflash.history import Entry, entries, step_of
from asyncdflash.run_folder import RunFolder
from asyncdflash_cache.locks import is_held

FORMAT = 1  # the newest of summary.json and sample.json that is understood


class Ending(BaseModel):
    """The part of `summary.json` that the page shows."""

    status: str
    error: str | None = None
    advice: str | None = None
    best_step: int | None = None
    compiles_after_warmup: int | None = None
    seconds_to_first_step: float | None = None


class Block(BaseModel):
    drafted: str
    target: str


class SampleAnswer(BaseModel):
    step: int
    prompt: str
    first: str
    blocks: list[Block]


@dataclass(frozen=True)
class Facts:
    run: RunFolder
    target: str
    config: dict[str, Any]
    config_text: str
    ending: Ending
    steps: list[Entry]
    events: dict[str, list[Entry]]  # by name
    last_step: int
    sample: SampleAnswer | None


def read_facts(run: RunFolder) -> Facts:
    lock = run.path / ".lock"
    if not run.config.exists() and is_held(lock):
        raise InputError(f"the run in {run.path} is still preparing its data; try again later")
    target = run.record()["target"]
    with _reading(run.config):
        text = run.config.read_text()
        config = tomllib.loads(text)
    ending = _stored(run.summary, Ending)
    steps: list[Entry] = []
    events: dict[str, list[Entry]] = defaultdict(list)
    last_step = 0
    with _reading(run.metrics):
        for entry in entries(run.metrics.read_bytes().splitlines() if run.metrics.exists() else []):
            (steps if "loss" in entry else events[entry["event"]]).append(entry)
            last_step = max(last_step, step_of(entry))
    return Facts(
        run,
        target,
        config,
        text,
        ending or Ending(status="running" if is_held(lock) else "killed"),
        steps,
        events,
        last_step,
        _stored(run.sample, SampleAnswer),
    )


def _stored(path: Path, model: type[Any]) -> Any:
    with _reading(path):
        try:
            values = orjson.loads(path.read_bytes())
        except FileNotFoundError:
            return None
        if values["format"] > FORMAT:
            raise InputError(f"{path} has format {values['format']}; upgrade asyncdflash")
        return model.model_validate(values)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValidationError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{path} is damaged ({first_line(error)}); restore it from a copy"
        ) from None
