"""What a run's folder says, whether the run is live, was killed or has ended."""

import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson
from pydantic import BaseModel, ValidationError

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.report.course import Course
from asyncdflash.run.folder import RunFolder
from asyncdflash.run.history import read_entries
from asyncdflash_cache.locks import is_held

FORMAT = 1  # the newest of summary.json and sample.json that is understood


class Ending(BaseModel):
    """The part of `summary.json` that the page shows."""

    status: str
    error: str | None = None
    advice: str | None = None
    findings: list[str] | None = None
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
    course: Course
    sample: SampleAnswer | None


def read_facts(run: RunFolder) -> Facts:
    """Read the folder, naming any file that is damaged."""
    lock = run.lock
    if not run.config.exists() and is_held(lock):
        raise InputError(f"the run in {run.path} is still preparing its data; try again later")
    if run.begun and not (run.config.exists() or run.metrics.exists()):
        raise InputError(
            f"the run in {run.path} stopped while it prepared its data; resume it first"
        )
    target = run.record()["target"]
    with _reading(run.config):
        text = run.config.read_text()
        config = tomllib.loads(text)
    ending = _stored(run.summary, Ending)
    course = Course(ending and ending.best_step)
    with _reading(run.metrics, "is not as training left it"):
        for entry in read_entries(run.metrics):
            course.add(entry)
    return Facts(
        run,
        target,
        config,
        text,
        ending or Ending(status="running" if is_held(lock) else "killed"),
        course,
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
def _reading(path: Path, fault: str = "is damaged") -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValidationError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} {fault} ({first_line(error)}); restore it from a copy") from None
