"""Compares a few compiled training steps on each device with the same steps, eager, on the CPU.

Each GPU has a process of its own, in which it is cuda:0, so GPUs of one kind compile only once.
"""

import logging
import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from asyncdflash.base.child import Call
from asyncdflash.base.errors import as_public
from asyncdflash.base.process import how_it_ended, kill_own_group
from asyncdflash.base.progress import phase
from asyncdflash.config import Config
from asyncdflash.doctor.check import Check
from asyncdflash.doctor.trial import STEPS, Trial, on_device, take_steps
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
    """Return a check for each device. They all run at once, and keep their logs in `folder`."""
    names = [""] if devices == ["cpu"] else visible_names()
    config, checks = on_device(config, devices[0], compiled=True), []
    with ExitStack() as stack, phase("compiling and stepping", len(devices), "devices") as progress:
        attempts = [
            stack.enter_context(closing(_Attempt(config, names[index], folder / f"{index}.log")))
            for index in range(len(devices))
        ]
        for device, attempt in zip(devices, attempts, strict=True):
            outcome = attempt.outcome()
            check = Check(f"steps on {device}", "failed", f"{outcome}. {_CURE}")
            if isinstance(outcome, Trial):
                check = compare(check.name, outcome, expected)
            notes = "".join(f". Warning: {warning}" for warning in attempt.warnings)
            checks.append(Check(check.name, check.status, check.detail + notes))
            progress.advance()
    return checks


def compare(name: str, found: Trial, expected: Trial) -> Check:
    """Compare each step's loss and gradient norm, and each tensor's gradients, with the CPU's."""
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


class _Attempt:
    """One device's steps, in a process of their own so that a crash or a hang is a finding."""

    def __init__(self, config: Config, gpu: str, log: Path) -> None:
        self.warnings: list[str] = []
        self._log, self._deadline = log, time.monotonic() + _MOST_SECONDS
        with log.open("wb") as file:
            self._call = Call(
                _try_steps,
                config,
                on_log=self._note,
                when_orphaned=kill_own_group,
                variables={"CUDA_VISIBLE_DEVICES": gpu},
                stderr=file,
            )

    def outcome(self) -> Trial | str:
        """Wait for what the steps computed, or for the reason why they failed."""
        if not self._call.wait(self._deadline - time.monotonic()):
            return f"they did not end within {_MOST_SECONDS} seconds"
        if (status := self._call.process.returncode) == 0:
            return self._call.result()
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"their process {how_it_ended(status)}" + (f" ({last})" if status > 0 else "")

    def close(self) -> None:
        """Kill the process if it is still running, and wait until it has gone."""
        self._call.kill()
        self._call.wait()

    def _note(self, record: logging.LogRecord) -> None:
        # The trial's cache is thrown away, so its warnings say nothing about a real run.
        if record.levelno >= logging.WARNING and not record.name.startswith("asyncdflash_cache"):
            self.warnings.append(record.getMessage())


def _try_steps(config: Config) -> Trial | str:
    """Take the steps, or return the error's message without its advice to run the doctor."""
    try:
        return take_steps(config)
    except Exception as error:
        return str(as_public(error)).partition("\nRun `asyncdflash doctor`")[0]
