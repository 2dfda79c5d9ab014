"""How full and how busy the devices and the workers are, and the timeline of their jobs."""

import logging
import time
from collections import deque
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson
import psutil

from asyncdflash.plan.gpus import Gpu
from asyncdflash.plan.placement import best_splits
from asyncdflash.runtime.crew import Job, Worker

log = logging.getLogger(__name__)

SECONDS_BETWEEN_SAMPLES = 10.0
_LASTING_SAMPLES = 12
_WORTH_SAYING = 1.15


class Monitor:
    """Samples the workers and GPUs, and says once if another placement would be faster."""

    def __init__(
        self,
        targets: Sequence[Worker],
        drafters: Sequence[Worker],
        gpus: Mapping[str, Gpu],
        processes: int = 1,
    ) -> None:
        """`processes` is how many like this one `train` has started on the machine."""
        self._targets, self._drafters = targets, drafters
        self._busy = {worker: worker.busy_seconds for worker in (*targets, *drafters)}
        self._gpus, self._processes = gpus, processes
        self._since = time.monotonic()
        self._work: deque[tuple[float, float]] = deque(maxlen=_LASTING_SAMPLES)
        # Workers name only the first GPU of a span, so there is no sound advice for those.
        self._warned = len(gpus) > len(self._busy)

    @property
    def due(self) -> bool:
        """Whether it is time for the next sample."""
        return time.monotonic() - self._since >= SECONDS_BETWEEN_SAMPLES

    def sample(self) -> dict[str, Any]:
        """The seconds that each worker spent busy and waiting since the last sample."""
        now = time.monotonic()
        totals = {worker: worker.busy_seconds for worker in self._busy}
        busy = {worker: total - self._busy[worker] for worker, total in totals.items()}
        elapsed, self._since, self._busy = now - self._since, now, totals
        self._work.append(
            (sum(map(busy.__getitem__, self._targets)), sum(map(busy.__getitem__, self._drafters)))
        )
        if not self._warned and len(self._work) == _LASTING_SAMPLES:
            self._consider()
        workers = {
            worker.name: {
                "device": worker.device,
                "busy": round(seconds, 3),
                "waiting": round(max(0.0, elapsed - seconds), 3),
            }
            for worker, seconds in busy.items()
        }
        return {
            "workers": workers,
            "gpus": {name: gpu.reading() for name, gpu in self._gpus.items()},
            "host": {"memory_gb": round(psutil.Process().memory_info().rss / 2**30, 3)},
        }

    def _consider(self) -> None:
        targets, drafters = (
            [str(w.device) for w in role] for role in (self._targets, self._drafters)
        )
        target_work, drafter_work = map(sum, zip(*self._work, strict=True))
        if advice := better_placement(
            targets, drafters, target_work, drafter_work, self._processes
        ):
            self._warned = True
            log.warning("%s", advice)


def better_placement(
    targets: list[str],
    drafters: list[str],
    target_work: float,
    drafter_work: float,
    processes: int = 1,
) -> str | None:
    """Advice, where devices have one role each and that role's share of the work is far off."""
    devices = [*targets, *drafters]
    if len(set(devices)) < len(devices) or "cpu" in devices or not (target_work and drafter_work):
        return None

    def seconds(count: int) -> float:
        return max(target_work / count, drafter_work / (len(devices) - count))

    def keys(new_targets: list[str], new_drafters: list[str]) -> str:
        lists = [orjson.dumps(names).decode() for names in (new_targets, new_drafters)]
        # These devices are one process's, and without the count `train` would start only one.
        count = f"workers.processes = {processes}, " if processes > 1 else ""
        return f"{count}workers.targets = {lists[0]} and workers.drafters = {lists[1]}"

    now, best = seconds(len(targets)), best_splits(len(devices), target_work, drafter_work)[0]
    shared = (target_work + drafter_work) / len(devices)
    idle = "targets" if target_work / len(targets) < now else "drafters"
    if now / seconds(best) >= _WORTH_SAYING:
        better, gain = keys(devices[:best], devices[best:]), now / seconds(best)
    elif now / shared >= _WORTH_SAYING:
        better, gain = f"{keys(devices, devices)}, if both roles fit on a GPU,", now / shared
    else:
        return None
    return (
        f"the {idle} keep waiting. {better} should be {gain:.1f} times as fast; "
        "stop the run and resume it with that"
    )


class Timeline:
    """The writer of a run's timeline.json."""

    def __init__(self, path: Path, workers: Sequence[Worker]) -> None:
        self._path, self._start = path, time.monotonic()
        self._rows = {worker: row for row, worker in enumerate(workers)}
        self._events: deque[dict[str, Any]] = deque(
            {"ph": "M", "name": "thread_name", "pid": 0, "tid": row, "args": {"name": str(worker)}}
            for worker, row in self._rows.items()
        )
        self._begun = self._failed = False

    def add(self, worker: Worker, job: Job) -> None:
        """Note a job that has just ended."""
        self._events.append(
            {
                "ph": "X",
                "name": job.label,
                "pid": 0,
                "tid": self._rows[worker],
                "ts": round((job.started - self._start) * 1e6),
                "dur": round((time.monotonic() - job.started) * 1e6),
                "args": {"step": job.step},
            }
        )

    def flush(self) -> None:
        """Append what is new, and leave the file whole, so that a live run can be looked at."""
        lines = [orjson.dumps(self._events.popleft()) for _ in range(len(self._events))]
        if not lines or self._failed:
            return
        try:
            with self._path.open("r+b" if self._begun else "wb") as file:
                if self._begun:
                    file.seek(-1, 2)
                file.write((b",\n" if self._begun else b"[") + b",\n".join(lines) + b"]")
            self._begun = True
        except OSError as error:
            self._failed = True
            log.warning("cannot write %s (%s), so it ends here", self._path, error.strerror)
