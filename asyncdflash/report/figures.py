"""The numbers, series and events that the page shows, from the lines of `metrics.jsonl`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean

from asyncdflash.history import DeviceUse, Entry, device_use, step_of, tokens_per_second
from asyncdflash.report.charts import Chart, Point, buckets, chart
from asyncdflash.report.facts import Facts

_OPENING = 0.03  # the share of a run whose loss would flatten the rest of the chart
_RECENT_STEPS = 20
_MOST_EVENTS = 100
_KINDS = ("routine", "trouble", "beginning")  # in a long list, each makes way for the next


@dataclass(frozen=True)
class Device:
    workers: dict[str, float]  # each one's busy share, over the run
    busy: float | None
    utilisation: float | None
    peak_gb: float | None


@dataclass(frozen=True)
class Event:
    step: int
    time: float
    text: str
    kind: str  # one of _KINDS


def recent_loss(facts: Facts) -> float | None:
    return _loss(facts.steps[-_RECENT_STEPS:]) if facts.steps else None


def served_holdout(facts: Facts) -> Entry | None:
    """The measurement of the step that the drafter's folder holds, or else the latest."""
    measured = facts.events["holdout"]
    served = [entry for entry in measured if step_of(entry) == facts.ending.best_step]
    return (served or measured)[-1] if measured else None


def training_charts(facts: Facts) -> dict[str, Chart | None]:
    def over_steps(value: Callable[[Sequence[Entry]], float]) -> list[Point]:
        return [(run[-1]["step"], value(run)) for run in buckets(facts.steps)]

    loss, last = over_steps(_loss), facts.last_step
    ceiling = max((value for _, value in loss[int(len(loss) * _OPENING) :]), default=None)
    lengths = [(step_of(one), one["acceptance_length"]) for one in facts.events["holdout"]]
    return {
        "loss": chart({"loss": loss}, last, ceiling=ceiling),
        "acceptance": chart({"acceptance length": _thinned(lengths)}, last, floor=1.0),
        "throughput": chart({"tokens a second": over_steps(tokens_per_second)}, last),
    }


def devices(facts: Facts) -> tuple[dict[str, Device], dict[str, Chart | None]]:
    """Each device over the whole run, and the charts of their memory and busy time."""
    samples: dict[str, list[tuple[int, DeviceUse]]] = defaultdict(list)
    for entry in facts.events["monitor"]:
        for name, use in device_use(entry).items():
            samples[name].append((step_of(entry), use))
    overall, memory, busy = {}, {}, {}
    for name, uses in samples.items():
        shares = defaultdict(list)
        for _, use in uses:
            for worker, share in use.workers.items():
                shares[worker].append(share)
        held = [(step, use.memory_gb) for step, use in uses if use.memory_gb is not None]
        working = [(step, use.busy) for step, use in uses if use.busy is not None]
        used = [use.utilisation for _, use in uses if use.utilisation is not None]
        overall[name] = Device(
            {worker: fmean(values) for worker, values in shares.items()},
            fmean(share for _, share in working) if working else None,
            fmean(used) if used else None,
            max((size for _, size in held), default=None),
        )
        memory[name] = _thinned(held, max)
        busy[name] = _thinned([(step, 100 * share) for step, share in working])
    return overall, {
        "memory": chart(memory, facts.last_step),
        "busy": chart(busy, facts.last_step, ceiling=100, unit="%"),
    }


def events(facts: Facts) -> tuple[list[Event], int]:
    """All but the measurements, in the order of the steps; and how many more had no room."""
    found = [
        Event(step_of(entry), entry["time"], *_told(name, entry))
        for name, some in facts.events.items()
        if name not in ("monitor", "holdout")
        for entry in some
    ]
    shown = sorted(found, key=lambda one: (_KINDS.index(one.kind), one.time))[-_MOST_EVENTS:]
    return sorted(shown, key=lambda one: (one.step, one.time)), len(found) - len(shown)


def _told(name: str, entry: Entry) -> tuple[str, str]:
    """What happened, and its kind."""
    match name:
        case "start" | "resume":
            verb = "Started" if name == "start" else "Resumed"
            return f"{verb}; compile cache {entry['cache']}", "beginning"
        case "checkpoint" if entry["error"]:
            return (
                f"The checkpoint of step {entry['of_step']:,} failed: {entry['error']}",
                "trouble",
            )
        case "checkpoint":
            return f"Saved the checkpoint of step {entry['of_step']:,}", "routine"
        case "skipped":
            return "Skipped: the loss or its gradients were not finite", "trouble"
        case "out_of_memory":
            return f"{entry['worker']} ran out of memory, and its pass was replayed", "trouble"
    details = (f"{k} = {v}" for k, v in entry.items() if k not in ("event", "after_step", "time"))
    return f"{name}: {', '.join(details)}", "routine"


def _loss(steps: Sequence[Entry]) -> float:
    return fmean(step["loss"] for step in steps)


def _thinned(points: Sequence[Point], merge: Callable[[list[float]], float] = fmean) -> list[Point]:
    return [(run[-1][0], merge([value for _, value in run])) for run in buckets(points)]
