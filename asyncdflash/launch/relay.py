"""Shows what the launched processes send as if this process had said it, and each thing once."""

import logging
import sys
import warnings
from typing import Any

from asyncdflash.base.progress import Phase
from asyncdflash.launch.messages import Logged, Printed, Warned
from asyncdflash.plan.planner import moved
from asyncdflash.run.history import Entry
from asyncdflash.runtime.signals import NOTICE


class Relay:
    """Passes the messages of a launch's processes on to this process's log and standard error."""

    def __init__(self, gpus_each: int) -> None:
        self._gpus_each = gpus_each
        # The job and rank that first said each line. This process logs NOTICE itself.
        self._said: dict[str, tuple[str, int]] = {NOTICE: ("", 0)}
        self._phases: dict[int | None, Phase] = {}
        self._monitors: dict[int, Entry] = {}

    def show(self, job: str, rank: int, message: Logged | Printed | Warned) -> None:
        """Pass one message on, unless another process has said the same."""
        # The live view's records are updates, so a repeated text must still get through.
        drawn = isinstance(message, Logged) and message.extra and message.level < logging.WARNING
        if not drawn and self._said.setdefault(message.text, (job, rank)) != (job, rank):
            return
        if isinstance(message, Printed):
            print(message.text, file=sys.stderr)
        elif isinstance(message, Warned):
            warnings.showwarning(message.text, message.category, message.file, message.line)
        else:
            source, extra = f"process {rank}: " if rank else "", self._extra(rank, message)
            logger = logging.getLogger(message.logger)
            logger.log(message.level, "%s%s", source, message.text, extra=extra)

    def _extra(self, rank: int, message: Logged) -> dict[str, Any]:
        """Rebuild the attributes that the live view reads, as a lone process would log them."""
        if arrived := message.extra.get("phase"):
            # The view needs the same object in every record of a phase, and each arrives as a copy.
            phase = self._phases.setdefault(message.phase_id, arrived)
            vars(phase).update(vars(arrived))
            if phase.ended:
                del self._phases[message.phase_id]
            return {"phase": phase}
        if "entries" not in message.extra:
            return message.extra
        entries = []
        for entry in message.extra["entries"]:
            if entry.get("event") == "monitor":
                self._monitors[rank] = entry
                entries.append(entry | self._all_devices())
            elif rank == 0:
                entries.append(entry)
        return {"entries": entries}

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
