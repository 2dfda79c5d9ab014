"""Fills the report's template in, and writes the page."""

import time
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2

from asyncdflash.base import ownership
from asyncdflash.base.errors import RunError, printable
from asyncdflash.base.files import PRIVATE, SHARED, as_text, expanded, write_atomically
from asyncdflash.base.stored import with_fields_of
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.report import charts
from asyncdflash.report.course import Course
from asyncdflash.report.facts import Facts, read_facts, reading
from asyncdflash.run.bench import gain_in_words
from asyncdflash.run.figures import Figures
from asyncdflash.run.folder import RunFolder
from asyncdflash.run.serving import Drafting, commands_for

# The loss chart is scaled without this first share of the run, which would flatten the rest.
_OPENING = 0.03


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


def write_report(folder: Path, out: Path | None = None, sample: bool = False) -> Reported:
    """Write a run's page to `out` or its `report.html`, unless somebody else's file is there.

    It holds none of the data's text, unless a held-out prompt and its answer are its `sample`.
    """
    run = RunFolder(folder)
    path = free_path(out or run.path / "report.html")
    facts = read_facts(run, sample)
    with reading(f"{run.metrics} or {run.config}", "is not as training left it"):
        reported, values = headline(facts, path), _values(facts)
    write_page(path, "page.html", values | {"head": reported}, sample)
    return reported


def free_path(path: Path) -> Path:
    """Expand a page's path, and refuse it if what is there is not a report."""
    path = expanded(path)
    ownership.require_ours({path: ownership.is_report}, "move it, or pass another --out")
    return path


def write_page(path: Path, template: str, values: dict[str, Any], private: bool) -> None:
    """Fill a template in, and write it to `path`. Only its owner can read a `private` one."""
    page = _template(template).render(values, now=time.time())
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, page.encode(), PRIVATE if private else SHARED)
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None


def loss_ceiling(losses: Iterable[list[charts.Point]], last_step: int) -> float:
    """The highest loss that a chart should show. Every line's end is shown, however early."""
    opening = _OPENING * last_step
    shown = (value for one in losses for step, value in one if step >= min(opening, one[-1][0]))
    return max(shown, default=0.0)


def headline(facts: Facts, path: Path) -> Reported:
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
    run, course, drafter = facts.run, facts.course, facts.config["drafter"]
    figures = with_fields_of(Figures, course.holdout or {})
    drafting = Drafting(
        str(run.drafter.absolute()),
        KINDS.get(drafter.get("kind"), KINDS["dflash"]).name,
        drafter["block_size"] - (not drafter.get("sample_from_anchor")),
        bool(facts.config.get("serve", {}).get("temperature")),
    )
    return {
        "name": run.path.resolve().name,
        "facts": facts,
        "drafter": drafter,
        "kind": kind.title if (kind := KINDS.get(drafter.get("kind"))) else "",
        "holdout": course.holdout,
        "comparisons": figures.comparisons(),
        "findings": facts.ending.findings or figures.findings,
        "sources": figures.by_source,
        "positions": course.by_position,
        "charts": _charts(course),
        "devices": course.devices,
        "events": course.events,
        "events_left_out": course.events_left_out,
        "tokens": course.throughput.total,
        "seconds": course.throughput.weight,
        "exported": run.drafter.is_dir(),
        "serve": commands_for(facts.served, drafting, facts.bench),
        "gain": gain_in_words(facts.bench).replace("`", ""),
    }


def _charts(course: Course) -> dict[str, charts.Chart | None]:
    chart = partial(charts.chart, end=course.last_step)
    loss, devices = course.loss.means(), course.devices.items()
    return {
        "loss": chart({"loss": loss}, ceiling=loss_ceiling([loss], course.last_step)),
        "acceptance": chart({"acceptance length": course.acceptance.means()}, floor=1.0),
        "throughput": chart({"tokens a second": course.throughput.means()}),
        "memory": chart({name: one.memory_gb.peaks() for name, one in devices}),
        "busy": chart({name: one.busy.means(100) for name, one in devices}, ceiling=100, unit="%"),
    }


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
