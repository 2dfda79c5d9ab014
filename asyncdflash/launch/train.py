"""`train` as users call it: in this process, or in as many as the plan asks for."""

import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch

from asyncdflash import train as one_process
from asyncdflash.base.errors import Interrupted
from asyncdflash.base.progress import silence
from asyncdflash.config import Config
from asyncdflash.launch.group import run_group
from asyncdflash.launch.messages import Ended
from asyncdflash.launch.relay import Relay
from asyncdflash.plan.planner import Plan, plan_machine, under_torchrun
from asyncdflash.run.folder import RunFolder
from asyncdflash.runtime.devices import visible_names
from asyncdflash.runtime.signals import Signals
from asyncdflash.train import Trained

log = logging.getLogger(__name__)


def train(config: Config, out: Path) -> Trained | None:
    """Train, or resume. Under torchrun, only the process that wrote `out` gets a result."""
    if under_torchrun(config) or not _may_be_several(config) or RunFolder(out).finished():
        return one_process.train(config, out)
    signals = Signals()
    with signals.handled():
        with silence():  # The processes that train will say the same.
            plan = plan_machine(config)
        plan.check_runnable()
        if plan.processes > 1:
            with signals.deferred():
                return _launch(config, out, plan, signals)
    return one_process.train(config, out)


def _may_be_several(config: Config) -> bool:
    """Whether the run might use several processes. If not, no plan is needed to know it."""
    workers = config.workers
    if workers.processes:
        return workers.processes > 1
    return not (workers.targets or workers.drafters) and torch.cuda.device_count() > 1


def _launch(config: Config, out: Path, plan: Plan, signals: Signals) -> Trained:
    """Prepare the run in one child process, then train in `plan.processes` of them."""
    count, names = plan.processes, visible_names() if plan.gpus else []
    folder, each = RunFolder(out), len(names) // count
    relay = Relay(each)
    log.info("training in %d processes: %s", count, plan.why)

    def run(job: str, config: Config, environments: list[dict[str, str]]) -> Any:
        signals.raise_if_received()
        ended = run_group((job, config, out), environments, signals, partial(relay.show, job))
        _raise_the_cause(ended, signals, folder)
        return next((one.result for one in ended.values() if one.result), None)

    # One process checks the input and writes any answers, with all the GPUs and all the cores. It
    # is not this one, which would keep some memory on each GPU for as long as it lives.
    if not folder.checkpoints.steps():
        run("prepare", _in_one(config, plan), [{}])
    cores = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(plan.cores))
    shares = [",".join(names[rank * each : (rank + 1) * each]) for rank in range(count)]
    environments = [cores | {"CUDA_VISIBLE_DEVICES": share} for share in shares]
    # The run's config.toml names one process's devices, so it must also say how many there are.
    return run("train", _with_workers(config, processes=count), environments)


def _in_one(config: Config, plan: Plan) -> Config:
    """Return the config with which one process would use the devices of them all."""
    placements = plan.machine_placements if plan.gpus else [plan.placement]
    return _with_workers(
        config,
        targets=[place for placement in placements for place in placement.targets],
        drafters=[place for placement in placements for place in placement.drafters],
    )


def _with_workers(config: Config, **keys: object) -> Config:
    return config.model_copy(update={"workers": config.workers.model_copy(update=keys)})


def _raise_the_cause(ended: dict[int, Ended], signals: Signals, run: RunFolder) -> None:
    """Of all the errors, raise the one that explains the others."""
    failures = [
        (one.echo, isinstance(one.error, Interrupted), rank, one.error)
        for rank, one in ended.items()
        if one.error
    ]
    if not failures:
        return
    # A process's own error comes before an echo of another's, and a failure before a stop.
    *_, rank, error = min(failures)
    if isinstance(error, Interrupted):
        # They are always asked to stop with SIGTERM, whichever signal this process got.
        raise Interrupted(signals.received or error.status - 128, str(error).partition(": ")[2])
    if rank or not ended[rank].traceback:
        error.args = (f"in process {rank}: {error}",)
    if rank and 0 in ended and ended[0].echo:
        run.correct_failure(str(error), ended[rank].traceback)
    raise error
