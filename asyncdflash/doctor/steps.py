"""Holds each device's compiled steps against the CPU's eager ones.

Each GPU has a process of its own, in which it is cuda:0. So cards of one kind compile only once.
"""

import os
import pickle
import signal
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from asyncdflash.base.process import start_module
from asyncdflash.base.progress import phase
from asyncdflash.config import Config
from asyncdflash.doctor.check import Check
from asyncdflash.doctor.trial import STEPS, Trial, on_device
from asyncdflash.runtime.devices import visible_names

# The largest relative errors that pass, by dtype. docs/troubleshooting.md has the errors that
# rounding alone gives.
_LIMITS = {
    "float32": {"loss": 1e-3, "gradient norm": 1e-3, "gradients": 0.02},
    "bfloat16": {"loss": 0.02, "gradient norm": 0.1, "gradients": 0.3},
}
_MOST_SECONDS = 900
_CURE = (
    "Try another release of torch. If only this device fails, have it checked, and leave it out "
    "with CUDA_VISIBLE_DEVICES"
)


def check_steps(config: Config, expected: Trial, devices: list[str], folder: Path) -> list[Check]:
    """A check for each device. They all run at once, and keep their files in `folder`."""
    names = [""] if devices == ["cpu"] else visible_names()
    config, checks = on_device(config, devices[0], compiled=True), []
    with ExitStack() as stack, phase("compiling and stepping", len(devices), "devices") as progress:
        waits = [
            stack.enter_context(_started(config, names[index], folder / str(index)))
            for index in range(len(devices))
        ]
        for device, wait in zip(devices, waits, strict=True):
            outcome, warnings = wait()
            check = Check(f"steps on {device}", "failed", f"{outcome}. {_CURE}")
            if isinstance(outcome, Trial):
                check = compare(check.name, outcome, expected)
            notes = "".join(f". Warning: {warning}" for warning in warnings)
            checks.append(Check(check.name, check.status, check.detail + notes))
            progress.advance()
    return checks


def compare(name: str, found: Trial, expected: Trial) -> Check:
    """Hold every step's loss and gradient norm, and every tensor's gradients, against the CPU's."""
    by_tensor = [_error(found.gradients[key], one) for key, one in expected.gradients.items()]
    errors = {
        "loss": (torch.tensor(found.losses) / torch.tensor(expected.losses) - 1).abs(),
        "gradient norm": (torch.tensor(found.norms) / torch.tensor(expected.norms) - 1).abs(),
        "gradients": torch.stack(by_tensor),
    }
    worst = {what: float(each.max()) for what, each in errors.items()}  # NaN, if any is
    limits = _LIMITS[found.dtype]
    figures = ", ".join(f"{what} {worst[what]:.1e} (limit {limits[what]:g})" for what in limits)
    steps = f"{STEPS} compiled steps in {found.dtype}"
    if all(worst[what] <= limit for what, limit in limits.items()):
        return Check(name, "passed", f"{steps} agree with the CPU's eager ones: {figures}")
    tensor = list(expected.gradients)[int(errors["gradients"].argmax())]
    return Check(
        name,
        "failed",
        f"{steps} disagree with the CPU's eager ones: {figures}, at worst in {tensor}. The first "
        f"loss is {found.losses[0]:.4f}, and should be {expected.losses[0]:.4f}. {_CURE}",
    )


def _error(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found - expected).norm() / expected.norm()


@contextmanager
def _started(
    config: Config, gpu: str, out: Path
) -> Iterator[Callable[[], tuple[Trial | str, list[str]]]]:
    """Gives a way to wait for the process's outcome and warnings. It is killed at the end."""
    log, deadline = out.with_suffix(".log"), time.monotonic() + _MOST_SECONDS
    with log.open("wb") as file:
        child = start_module(
            *("asyncdflash.doctor.child", str(out)),
            variables={"CUDA_VISIBLE_DEVICES": gpu},
            stdout=file,
            stderr=file,
        )

    def wait() -> tuple[Trial | str, list[str]]:
        try:
            status = child.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            return f"they did not end within {_MOST_SECONDS} seconds", []
        if status == 0:
            return pickle.loads(out.read_bytes())
        if status < 0:
            return f"their process was killed by signal {-status} ({signal.strsignal(-status)})", []
        last = log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"their process ended with status {status} ({last})", []

    with child:
        try:
            assert child.stdin
            os.write(child.stdin.fileno(), pickle.dumps(config))
            yield wait
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
