"""Every worker's jobs in Chrome's trace format: open it in ui.perfetto.dev or chrome://tracing."""

import logging
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.runtime.worker import Job, Worker

log = logging.getLogger(__name__)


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
