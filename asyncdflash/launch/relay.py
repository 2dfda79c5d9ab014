"""Shows what the launched processes send as if this process had said it, and each thing once."""

import logging
import sys
import threading
import warnings

from asyncdflash.base.progress import Phase
from asyncdflash.plan.planner import moved
from asyncdflash.run.history import Entry
from asyncdflash.runtime.signals import NOTICE


class Relay:
    """Passes the records of a launch's processes on to this process's log and standard error."""

    def __init__(self, gpus_each: int) -> None:
        self._gpus_each = gpus_each
        # The job and rank that first said each line. This process logs NOTICE itself.
        self._said: dict[str, tuple[str, int]] = {NOTICE: ("", 0)}
        self._phases: dict[int, Phase] = {}
        self._monitors: dict[int, Entry] = {}
        self._one_at_a_time = threading.Lock()

    def show(self, job: str, rank: int, record: logging.LogRecord) -> None:
        """Pass a record on. The first process speaks for the run; others add only what is new."""
        text, extra = record.getMessage(), vars(record)
        with self._one_at_a_time:
            if "entries" in extra:
                extra["entries"] = self._entries(rank, extra["entries"])
            elif record.levelno < logging.WARNING and rank:
                return
            elif "phase" in extra:
                extra["phase"] = self._same_phase(extra["phase"])
            elif self._said.setdefault(text, (job, rank)) != (job, rank):
                return
            if "printed" in extra:
                print(text, file=sys.stderr)
            elif "warned" in extra:
                warnings.showwarning(text, *extra["warned"])
            elif (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                record.msg = f"process {rank}: {text}" if rank else text
                logger.handle(record)

    def _same_phase(self, arrived: Phase) -> Phase:
        """The view needs the same object in every record of a phase, and each arrives as a copy."""
        phase = self._phases.setdefault(arrived.key, arrived)
        vars(phase).update(vars(arrived))
        if phase.ended:
            del self._phases[phase.key]
        return phase

    def _entries(self, rank: int, arrived: list[Entry]) -> list[Entry]:
        """The lines of the log that a lone process would have written."""
        entries = []
        for entry in arrived:
            if entry.get("event") == "monitor":
                self._monitors[rank] = entry
                entries.append(entry | self._all_devices())
            elif rank == 0:
                entries.append(entry)
        return entries

    def _all_devices(self) -> Entry:
        """Merge every process's latest readings, with the GPUs numbered as on the whole machine."""
        workers: Entry = {}
        gpus: Entry = {}
        for rank, monitor in sorted(self._monitors.items()):
            first = rank * self._gpus_each
            gpus |= {moved(device, first): seen for device, seen in monitor["gpus"].items()}
            for name, seen in monitor["workers"].items():
                workers[f"{rank}/{name}"] = seen | {"device": moved(seen["device"], first)}
        memory = sum(one.get("host", {}).get("memory_gb", 0) for one in self._monitors.values())
        return {"workers": workers, "gpus": gpus, "host": {"memory_gb": memory}}
