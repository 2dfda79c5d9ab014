"""`train` as users call it: in this process, or in several that look like one to the user.

torch's elastic agent is not used. It allows a stopping process only a fixed time, looks the host's
name up, and listens on every interface. These processes meet in a file, and talk over loopback.
"""

import logging
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asyncdflash import train as one_process
from asyncdflash.child import Call
from asyncdflash.config import Config
from asyncdflash.errors import Interrupted, RunError
from asyncdflash.launch import vanish, work
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.metrics import Entry
from asyncdflash.plan.planner import Plan, moved, plan_machine, under_torchrun
from asyncdflash.process import how_it_ended
from asyncdflash.progress import silence
from asyncdflash.runtime.cluster import MEETING_PLACE, Echo
from asyncdflash.runtime.devices import visible_names
from asyncdflash.runtime.signals import NOTICE, Signals
from asyncdflash.train import Trained
from asyncdflash.training.resume import as_stored, lengthens

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05
# After one process has failed, the others nearly always notice and end by themselves.
_SECONDS_TO_NOTICE, _SECONDS_TO_STOP = 10.0, 60.0
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def train(config: Config, out: Path, began: float | None = None) -> Trained | None:
    """Train, or resume. Under torchrun, only the process that wrote `out` gets a result."""
    began, folder = began or time.time(), RunFolder(out)
    if (
        under_torchrun(config)
        or not _may_be_several(config)
        or (folder.finished() and not lengthens(config, folder.record()))
    ):
        return one_process.train(config, out, began)
    signals = Signals()
    with signals.handled():
        with silence():  # The processes that train will say the same.
            plan = plan_machine(as_stored(config, folder))
        plan.check_runnable()
        if plan.processes > 1:
            with signals.deferred():
                return _launch(config, out, plan, signals, began)
    return one_process.train(config, out, began)


def _may_be_several(config: Config) -> bool:
    """Whether the run might use several processes. If not, no plan is needed to know it."""
    workers = config.workers
    if workers.processes:
        return workers.processes > 1
    return not (workers.targets or workers.drafters) and torch.cuda.device_count() > 1


def _launch(config: Config, out: Path, plan: Plan, signals: Signals, began: float) -> Trained:
    """Prepare the run in one child process, then train in `plan.processes` of them."""
    count, names = plan.processes, visible_names() if plan.gpus else []
    folder, each = RunFolder(out), len(names) // count
    relay = Relay(each)
    log.info("training in %d processes: %s", count, plan.why)

    if plan.config.by_vllm:  # On its own share of the GPUs, a process might choose otherwise.
        config = _unasked(config, "target", engine="vllm")

    def run(job: str, config: Config, environments: list[dict[str, str]], *more: Any) -> Any:
        signals.raise_if_received()
        request = job, config, out, began, *more
        ended = _run_group(request, environments, signals, partial(relay.show, job))
        _raise_the_cause(ended, signals, folder)
        return next(filter(None, (call.result() for call in ended.values())), None)

    # One process checks the input and writes any answers, with all the GPUs and all the cores. It
    # is not this one, which would keep some memory on each GPU for as long as it lives.
    choice = None if folder.checkpoints.steps() else run("prepare", _in_one(config, plan), [{}])
    cores = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(plan.cores))
    shares = [",".join(names[rank * each : (rank + 1) * each]) for rank in range(count)]
    environments = [cores | {"CUDA_VISIBLE_DEVICES": share} for share in shares]
    # The run's config.toml names one process's devices, so it must also say how many there are.
    return run("train", _unasked(config, "workers", processes=count), environments, choice)


def _in_one(config: Config, plan: Plan) -> Config:
    """Return the config with which one process would use the devices of them all."""
    placements = plan.machine_placements if plan.gpus else [plan.placement]
    targets = [place for placement in placements for place in placement.targets]
    drafters = [place for placement in placements for place in placement.drafters]
    return _unasked(config, "workers", targets=targets, drafters=drafters)


def _unasked(config: Config, section: str, **keys: Any) -> Config:
    """The config with these keys of a section, which do not count as set by the user."""
    table = getattr(config, section)
    filled = table.model_construct(table.model_fields_set, **dict(table) | keys)
    return config.changed(**{section: filled})


def _run_group(
    request: tuple[Any, ...],
    environments: list[dict[str, str]],
    signals: Signals,
    show: Callable[[int, logging.LogRecord], None],
) -> dict[int, Call[Any]]:
    """Run a process in each environment, and return by rank those that ended by themselves.

    Once `signals` has received one, they are asked to stop, and have as long as they need.
    """
    size, calls = len(environments), []
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="asyncdflash-"))
            for rank, own in enumerate(environments):
                place = f"file://{folder}/store?world_size={size}&rank={rank}"
                own = own | {"WORLD_SIZE": str(size), "RANK": str(rank), MEETING_PLACE: place}
                own |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), _LOOPBACK)
                call = Call(
                    work,
                    *request,
                    on_log=partial(show, rank),
                    level=logging.DEBUG,
                    when_orphaned=partial(vanish, folder),
                    variables=own,
                )
                stack.callback(call.wait)
                stack.callback(call.kill)
                calls.append(call)
        except OSError as error:
            raise RunError(
                f"cannot start the processes ({error}); point TMPDIR at a writable folder, or set "
                "workers.processes = 1"
            ) from error
        failed_at = float("inf")
        while running := [call for call in calls if not call.wait(0)]:
            if any(call.error() for call in calls):
                failed_at = min(failed_at, time.monotonic())
            if (since_failure := time.monotonic() - failed_at) > _SECONDS_TO_STOP:
                break
            if signals.received or since_failure > _SECONDS_TO_NOTICE:
                for call in running:
                    call.stop()
            running[0].wait(_TICK_SECONDS)
        return {rank: call for rank, call in enumerate(calls) if call not in running}


def _raise_the_cause(ended: dict[int, Call[Any]], signals: Signals, run: RunFolder) -> None:
    """Of all the errors, raise the one that explains the others."""
    echoes = {rank for rank, call in ended.items() if call.raised == Echo.__name__}
    failures = [
        (rank in echoes, isinstance(error, Interrupted), rank, error)
        for rank, call in ended.items()
        if (error := call.error())
    ]
    if not failures:
        return
    # A process's own error comes before an echo of another's, and a failure before a stop.
    *_, rank, error = min(failures)
    call = ended[rank]
    if isinstance(error, Interrupted):
        # They are always asked to stop with SIGTERM, whichever signal this process got.
        raise Interrupted(signals.received or error.status - 128, str(error).partition(": ")[2])
    if not call.raised:
        error = _death(call.process.returncode)
    if rank or not call.raised:
        error.args = (f"in process {rank}: {error}",)
    if rank and 0 in echoes:
        run.correct_failure(str(error), call.traceback)
    raise error


def _death(status: int) -> RunError:
    """Make the error for a process that ended without a last message."""
    hint = ", as when the host runs out of memory" if status == -signal.SIGKILL else ""
    if status >= 0:
        hint = "; its reason may be above"
    return RunError(f"it {how_it_ended(status)}{hint}. Run the same command to go on")


class Relay:
    """Passes the records of a launch's processes on to this process's log and standard error."""

    def __init__(self, gpus_each: int) -> None:
        self._gpus_each = gpus_each
        # The job and rank that first said each line. This process logs NOTICE itself.
        self._said: dict[str, tuple[str, int]] = {NOTICE: ("", 0)}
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
                pass  # Its bar moves with every record, whatever the words.
            elif self._said.setdefault(text, (job, rank)) != (job, rank):
                return
            if "printed" in extra:
                print(text, file=sys.stderr)
            elif (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
                record.msg = f"process {rank}: {text}" if rank else text
                logger.handle(record)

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
