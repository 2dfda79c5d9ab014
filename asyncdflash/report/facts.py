"""Reads what the report needs from a run's folder, whether the run is live, killed or ended."""

import logging
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.base.stored import Damaged, read_stored
from asyncdflash.model.target.served import Served
from asyncdflash.report.course import Course
from asyncdflash.run.bench import Bench, load_bench
from asyncdflash.run.folder import RunFolder
from asyncdflash.run.history import read_entries
from asyncdflash_cache.files import is_held

log = logging.getLogger(__name__)

M = TypeVar("M", bound=BaseModel)

FORMAT = 1  # the newest format of summary.json and sample.json that the report reads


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
    """One verification in a sample answer: the accepted draft, then the target's own token."""

    drafted: str
    target: str


class SampleAnswer(BaseModel):
    """The held-out answer in `sample.json`, split into its blocks."""

    step: int
    prompt: str
    first: str
    blocks: list[Block]


@dataclass(frozen=True)
class Facts:
    """All that the report has read from a run's folder."""

    run: RunFolder
    target: str
    served: Served
    config: dict[str, Any]
    config_text: str
    ending: Ending
    course: Course
    sample: SampleAnswer | None
    bench: Bench | None
    identity: dict[str, Any]  # what a resume must agree on, with the checksums of the inputs


def read_facts(run: RunFolder, sample: bool = False) -> Facts:
    """Read the folder, naming any file that is damaged. Only a `sample` holds the user's text."""
    lock = run.lock
    if not run.config.exists() and is_held(lock):
        raise InputError(f"the run in {run.path} is still preparing its data; try again later")
    if run.begun and not (run.config.exists() or run.metrics.exists()):
        raise InputError(
            f"the run in {run.path} stopped while it prepared its data; resume it first"
        )
    record = run.record()
    served = Served.recorded(record)
    with reading(run.config):
        text = run.config.read_text("utf-8")
        config = tomllib.loads(text)
    if sample and not run.sample.exists():
        log.warning("%s has measured no held-out answer, so it has no sample to show", run.path)
    ending = _stored(run.summary, Ending)
    course = Course(ending.best_step if ending else None)
    with reading(run.metrics, "is not as training left it"):
        for entry in read_entries(run.metrics):
            course.add(entry)
    return Facts(
        run,
        served.model,
        served,
        config,
        text,
        ending or Ending(status="running" if is_held(lock) else "killed"),
        course,
        _stored(run.sample, SampleAnswer) if sample else None,
        load_bench(run.path),
        record["identity"],
    )


def _stored(path: Path, model: type[M]) -> M | None:
    with reading(path), suppress(FileNotFoundError):
        return model.model_validate(read_stored(path, FORMAT))
    return None


@contextmanager
def reading(what: Path | str, fault: str = "is damaged") -> Iterator[None]:
    """Turn an error in reading a run's file into an `InputError` that names it."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {what}: {error.strerror}") from None
    except Damaged as error:
        raise InputError(f"{error}; restore it from a copy") from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{what} {fault} ({first_line(error)}); restore it from a copy") from None
