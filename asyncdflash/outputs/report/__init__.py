"""Fills in and writes the page about one run, or the one that sets runs side by side."""

import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import numpy as np
import orjson

from asyncdflash import files
from asyncdflash.errors import InputError, RunError, printable
from asyncdflash.files import PRIVATE, SHARED, as_text, expanded, with_fields_of, write_atomically
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.outputs.figures import Figures
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.report import charts
from asyncdflash.outputs.report.facts import Course, Facts, reading
from asyncdflash.outputs.serving import Drafting, commands_for
from asyncdflash.outputs.speedup import gain_in_words

# The loss chart is scaled without this first share of the run, which would flatten the rest.
_OPENING = 0.03
_DATA, _WEIGHTS = "the data's checksum", "the target's checksum"
# The settings in which runs must agree for a loss to mean the same in each.
_OF_THE_LOSS = (
    *(_DATA, _WEIGHTS, "drafter.kind", "drafter.block_size"),
    *("train.objective", "train.loss", "train.gamma", "train.vocabulary"),
)


@dataclass(frozen=True)
class Reported:
    """The page's path and its headline figures."""

    report: str
    status: str  # summary.json's, or else "running" or "killed"
    steps: int
    loss: float | None
    acceptance_length: float | None
    tokens_per_second: float | None
    cache: str | None


@dataclass(frozen=True)
class Compared:
    """The page's path, each run's headline figures, and each run's value of what differs."""

    report: str
    runs: list[dict[str, Any]]
    settings: dict[str, list[Any]]
    comparable: bool  # whether their acceptance lengths were measured on the same answers


def write_report(folder: Path, out: Path | None = None, sample: bool = False) -> Reported:
    """Write a run's page to `out` or its `report.html`, unless somebody else's file is there.

    It holds none of the data's text, unless a held-out prompt and its answer are its `sample`.
    """
    run = RunFolder(folder)
    path = _free_path(out or run.path / "report.html")
    facts = Facts(run, sample)
    with reading(f"{run.metrics} or {run.config}", "is not as training left it"):
        reported = _headline(facts, path)
        _write_page(path, "page.html", _values(facts) | {"head": reported}, sample)
    return reported


def write_comparison(folders: Sequence[Path], out: Path, sample: bool = False) -> Compared:
    """Write the page that compares these runs, unless somebody else's file is at `out`."""
    path, runs = _free_path(out), _named(folders, sample)
    rows, each = [], []
    for facts in runs.values():
        with reading(f"{facts.run.metrics} or {facts.run.config}", "is not as training left it"):
            figures = {k: v for k, v in asdict(_headline(facts, path)).items() if k != "report"}
            seconds = facts.course.throughput.weight
            rows.append({"run": str(facts.run.path), **figures, "seconds": seconds})
            each.append(_settings(facts))
    table = {key: [one.get(key) for one in each] for one in each for key in one}
    differing = {key: row for key, row in sorted(table.items()) if row.count(row[0]) < len(row)}
    measured = [facts.run for facts in runs.values() if facts.course.acceptance.means()]
    comparable = len({*map(_held_out, measured)}) <= 1
    together = _charts_together({name: facts.course for name, facts in runs.items()})
    values = {
        "name": f"{len(runs)} runs",
        "runs": list(zip(runs, runs.values(), rows, strict=True)),
        "settings": {key: list(map(_written, row)) for key, row in differing.items()},
        "unlike": [key for key in _OF_THE_LOSS if key in differing],
        "comparable": comparable,
        "charts": together if comparable else {"Loss": together["Loss"]},
    }
    _write_page(path, "comparison.html", values, sample)
    return Compared(str(path), rows, differing, comparable)


def _held_out(run: RunFolder) -> bytes | Path:
    """A run's held-out prompts and answers, or else something that equals no other run's."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        kept = orjson.loads(run.holdout.read_bytes())
        return orjson.dumps([kept["prompts"], kept["answers"], kept.get("bars")])
    return run.path


def _free_path(path: Path) -> Path:
    """Expand a page's path, and refuse it if what is there is not a report."""
    path = expanded(path)
    files.require_ours({path: files.is_report}, "move it, or pass another --out")
    return path


def _loss_ceiling(losses: Iterable[list[charts.Point]], last_step: int) -> float:
    """The highest loss that a chart should show. Every line's end is shown, however early."""
    opening = _OPENING * last_step
    shown = (value for one in losses for step, value in one if step >= min(opening, one[-1][0]))
    return max(shown, default=0.0)


def _headline(facts: Facts, path: Path) -> Reported:
    """A run's main figures, for the page at `path`."""
    course = facts.course
    return Reported(
        report=str(path),
        status=facts.ending.status,
        steps=course.last_step,
        loss=fmean(course.recent_losses) if course.recent_losses else None,
        acceptance_length=course.holdout["acceptance_length"] if course.holdout else None,
        tokens_per_second=course.throughput.mean,
        cache=course.cache,
    )


def _values(facts: Facts) -> dict[str, Any]:
    """What the page shows beside the facts themselves."""
    run, course, drafter = facts.run, facts.course, facts.config["drafter"]
    figures = with_fields_of(Figures, course.holdout or {})
    temperature = facts.config.get("serve", {}).get("temperature", 0.0)
    figures.sampling = figures.sampling or {"temperature": temperature}
    kind = KINDS.get(drafter.get("kind"))
    drafting = Drafting(
        str(run.drafter.absolute()),
        kind.name if kind else "dflash",
        drafter["block_size"] - (not drafter.get("sample_from_anchor")),
        temperature > 0,
        (drafter["heads"], drafter["kv_heads"]) if "kv_heads" in drafter else None,
    )
    return {
        "name": run.path.resolve().name,
        "facts": facts,
        "kind": kind.title if kind else "",
        "figures": figures,
        "charts": _charts(course),
        "serve": commands_for(facts.served, drafting, facts.bench),
        "gain": gain_in_words(facts.bench).replace("`", ""),
    }


def _charts(course: Course) -> dict[str, charts.Chart | None]:
    chart = partial(charts.chart, end=course.last_step)
    loss, devices = course.loss.means(), course.devices.items()
    return {
        "loss": chart({"loss": loss}, ceiling=_loss_ceiling([loss], course.last_step)),
        "acceptance": chart({"acceptance length": course.acceptance.means()}, floor=1.0),
        "throughput": chart({"tokens a second": course.throughput.means()}),
        "memory": chart({name: one.memory_gb.peaks() for name, one in devices}),
        "busy": chart({name: one.busy.means(100) for name, one in devices}, ceiling=100, unit="%"),
    }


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
    return {name: Facts(run, sample) for name, run in zip(names, runs, strict=True)}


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


def _charts_together(courses: dict[str, Course]) -> dict[str, list[charts.Chart | None]]:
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
        "Loss": both(loss, ceiling=_loss_ceiling(loss.values(), last_step)),
    }


def _write_page(path: Path, template: str, values: dict[str, Any], private: bool) -> None:
    """Fill a template in, and write it to `path`. Only its owner can read a `private` one."""
    page = _template(template).render(values, now=time.time())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode(), PRIVATE if private else SHARED)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        # Escaping leaves control characters and direction overrides, which could disguise text.
        finalize=lambda value: printable(as_text(value)) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "moment": _moment, "duration": _duration}
    environment.globals["frame"] = charts
    return environment.get_template(name)


def _number(value: float | None, style: str = ",.0f", unit: str = "") -> str:
    return "\N{EN DASH}" if value is None else f"{value:{style}}{unit}"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
