"""The page that sets runs side by side: their figures, their curves, and how they differ."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.generate.defaults import OFF
from asyncdflash.report import charts
from asyncdflash.report.course import Course
from asyncdflash.report.facts import Facts, read_facts, reading
from asyncdflash.report.page import free_path, headline, loss_ceiling, write_page
from asyncdflash.run.folder import RunFolder

_DATA, _WEIGHTS = "the data's checksum", "the target's checksum"
# The settings in which runs must agree for a figure to mean the same in each.
_MEASURED_ALIKE = {
    "losses": (
        *(_DATA, _WEIGHTS, "drafter.kind", "drafter.block_size"),
        *("train.objective", "train.loss", "train.gamma", "train.vocabulary"),
    ),
    "acceptance lengths": (
        *(_DATA, _WEIGHTS, "data.holdout", "serve.temperature"),
        *(f"generate.{key}" for key in OFF),
    ),
}


@dataclass(frozen=True)
class Compared:
    """The page's path, each run's headline figures, and each run's value of what differs."""

    report: str
    runs: list[dict[str, Any]]
    settings: dict[str, list[Any]]


def write_comparison(folders: Sequence[Path], out: Path, sample: bool = False) -> Compared:
    """Write the page that compares these runs, unless somebody else's file is at `out`."""
    path, runs = free_path(out), _named(folders, sample)
    rows, each = [], []
    for facts in runs.values():
        with reading(f"{facts.run.metrics} or {facts.run.config}", "is not as training left it"):
            figures = {k: v for k, v in asdict(headline(facts, path)).items() if k != "report"}
            seconds = facts.course.throughput.weight
            rows.append({"run": str(facts.run.path), **figures, "seconds": seconds})
            each.append(_settings(facts))
    table = {key: [one.get(key) for one in each] for one in each for key in one}
    differing = {key: row for key, row in sorted(table.items()) if row.count(row[0]) < len(row)}
    unlike = {what: [k for k in keys if k in differing] for what, keys in _MEASURED_ALIKE.items()}
    values = {
        "name": f"{len(runs)} runs",
        "runs": list(zip(runs, runs.values(), rows, strict=True)),
        "settings": {key: list(map(_written, row)) for key, row in differing.items()},
        "unlike": {what: keys for what, keys in unlike.items() if keys},
        "charts": _charts({name: facts.course for name, facts in runs.items()}),
    }
    write_page(path, "comparison.html", values, sample)
    return Compared(str(path), rows, differing)


def _named(folders: Sequence[Path], sample: bool) -> dict[str, Facts]:
    """Read the runs, and name each by as many of its path's last parts as tell them all apart."""
    runs = [RunFolder(folder) for folder in folders]
    paths = [run.path.resolve() for run in runs]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"{twice[0]} is given twice; name each run once")
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    names = (str(Path(*path.parts[-depth:])) for path in paths)
    return {name: read_facts(run, sample) for name, run in zip(names, runs, strict=True)}


def _settings(facts: Facts) -> dict[str, Any]:
    """A run's config by key, with the checksums of its inputs. An empty value counts as unset."""
    found: dict[str, Any] = {}
    for name, value in facts.config.items():
        keys = (
            {f"{name}.{k}": v for k, v in value.items()} if type(value) is dict else {name: value}
        )
        found |= {key: one for key, one in keys.items() if one not in ({}, [])}
    data = facts.identity.get("data.paths") or {}
    return found | {
        _DATA: data.get("content"),
        _WEIGHTS: facts.identity.get("target.model: weights"),
    }


def _written(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else orjson.dumps(value).decode()


def _charts(courses: dict[str, Course]) -> dict[str, list[charts.Chart | None]]:
    """Each figure by step and by time. The time is that of the steps, so no pause counts."""
    last_step = max(course.last_step for course in courses.values())
    longest = max(course.throughput.weight for course in courses.values())
    along, size = ("h", 3600) if longest >= 7200 else ("min", 60) if longest >= 120 else ("s", 1)

    def timed(name: str, points: list[charts.Point]) -> list[charts.Point]:
        steps, seconds = zip((0, 0), *courses[name].throughput.running_weights(), strict=True)
        return [(float(np.interp(step, steps, seconds)) / size, value) for step, value in points]

    def both(series: dict[str, list[charts.Point]], **scale: Any) -> list[charts.Chart | None]:
        by_time = {name: timed(name, points) for name, points in series.items()}
        return [
            charts.chart(series, last_step, **scale),
            charts.chart(by_time, longest / size, along=along, **scale),
        ]

    loss = {name: course.loss.means() for name, course in courses.items()}
    acceptance = {name: course.acceptance.means() for name, course in courses.items()}
    return {
        "Acceptance length": both(acceptance, floor=1.0),
        "Loss": both(loss, ceiling=loss_ceiling(loss.values(), last_step)),
    }
