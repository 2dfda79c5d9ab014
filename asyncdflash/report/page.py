"""Filling the template in, and writing the page."""

import time
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from asyncdflash.card import serving_commands
from asyncdflash.errors import InputError, RunError, first_line, printable
from asyncdflash.files import write_atomically
from asyncdflash.history import tokens_per_second
from asyncdflash.report import charts, figures
from asyncdflash.report.facts import Facts, read_facts
from asyncdflash.run_folder import RunFolder


@dataclass(frozen=True)
class Reported:
    report: str
    status: str  # summary.json's, or else "running" or "killed"
    steps: int
    loss: float | None
    acceptance_length: float | None
    tokens_per_second: float | None
    cache: str | None


def write_report(folder: Path) -> Reported:
    facts, path = read_facts(RunFolder(folder)), folder / "report.html"
    try:
        reported = _headline(facts, path)
        values = _values(facts)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{facts.run.metrics} or {facts.run.config} is not as training left it "
            f"({first_line(error)}); restore it from a copy"
        ) from error
    page = _template().render(values, head=reported)
    try:
        write_atomically(path, page.encode())
    except OSError as error:
        raise RunError(f"cannot write {path}: {error.strerror}") from None
    return reported


def _headline(facts: Facts, path: Path) -> Reported:
    holdout = figures.served_holdout(facts)
    starts = sorted(facts.events["start"] + facts.events["resume"], key=lambda one: one["time"])
    return Reported(
        report=str(path),
        status=facts.ending.status,
        steps=facts.last_step,
        loss=figures.recent_loss(facts),
        acceptance_length=holdout["acceptance_length"] if holdout else None,
        tokens_per_second=tokens_per_second(facts.steps) if facts.steps else None,
        cache=starts[-1]["cache"] if starts else None,
    )


def _values(facts: Facts) -> dict[str, Any]:
    run, drafter = facts.run, facts.config["drafter"]
    devices, device_charts = figures.devices(facts)
    events, left_out = figures.events(facts)
    return {
        "name": run.path.resolve().name,
        "facts": facts,
        "drafter": drafter,
        "holdout": figures.served_holdout(facts),
        "charts": figures.training_charts(facts) | device_charts,
        "devices": devices,
        "events": events,
        "events_left_out": left_out,
        "tokens": sum(step["tokens"] for step in facts.steps),
        "seconds": sum(step["seconds"] for step in facts.steps),
        "exported": run.drafter.is_dir(),
        "serve": serving_commands(facts.target, str(run.drafter.absolute()), drafter["block_size"]),
        "now": time.time(),
    }


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        # Escaping leaves control characters and direction overrides, which could disguise text.
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": _number, "moment": _moment, "duration": _duration}
    return environment.get_template("page.html", globals={"frame": charts})


def _number(value: float | None, style: str = ",.0f", unit: str = "") -> str:
    return "\N{EN DASH}" if value is None else f"{value:{style}}{unit}"


def _moment(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M} UTC"


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
