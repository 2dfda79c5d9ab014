"""All the checks that need torch, in order. One that fails does not stop the rest."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from asyncdflash.base.errors import InputError, as_public
from asyncdflash.base.files import expanded
from asyncdflash.base.progress import silence
from asyncdflash.config import Config, TargetConfig, load_config
from asyncdflash.doctor import machine
from asyncdflash.doctor.check import Check
from asyncdflash.doctor.made_up import save_target
from asyncdflash.doctor.steps import check_steps
from asyncdflash.doctor.trial import Trial, on_device, take_steps
from asyncdflash.model.target.pretrained import load_model_config
from asyncdflash.model.target.source import ADAPTER_CONFIG, CONFIG, locate
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan.planner import plan_machine


def examine(target: str | None) -> Iterator[Check]:
    """Yield each check in turn.

    With a target, it also checks that a default run on it fits, and the trial steps use that
    target's kinds of layer.
    """
    config = load_config(flags=_folders_of(target)) if target else Config()
    like = _model_config(config) if target else None
    driver, gpus = machine.find_gpus()
    yield (compiler := machine.check_compiler(bool(gpus)))
    yield driver
    yield machine.check_gpus(gpus)
    plan = None
    if target:
        try:
            plan = plan_machine(config)
            used = ", ".join(device for one in plan.machine_placements for device in one.devices)
            yield Check("plan", "passed", f"a default run on {target} would use {used}")
        except InputError as error:
            yield Check("plan", "failed", str(error))
    yield machine.check_memory(gpus, plan)
    yield machine.check_disk(config, plan)
    yield from _steps(like, list(gpus) or ["cpu"], can_compile=compiler.status == "passed")
    # This comes last since it opens the GPUs here, and a GPU may allow only one process.
    yield machine.check_peers(gpus)


def _steps(like: Any, devices: list[str], can_compile: bool) -> Iterator[Check]:
    if not can_compile:
        yield from (Check(f"steps on {one}", "skipped", "they need a compiler") for one in devices)
        return
    try:
        with tempfile.TemporaryDirectory(prefix="asyncdflash-") as name:
            yield from _steps_in(Path(name), like, devices)
    except Exception as error:
        cure = "Mend any failure above, or install asyncdflash again in a new virtual environment"
        yield Check("eager steps on cpu", "failed", f"{as_public(error)}. {cure}")


def _steps_in(folder: Path, like: Any, devices: list[str]) -> Iterator[Check]:
    try:
        config, expected = _reference(like, folder)
    except Exception as error:
        if like is None:
            raise
        why = f"a small {like.model_type} model could not be made and run ({as_public(error)})"
        yield Check("the target's layers", "skipped", f"{why}, so the steps use Qwen3's")
        config, expected = _reference(None, folder)
    yield from check_steps(config, expected, devices, folder)


def _reference(like: Any, folder: Path) -> tuple[Config, Trial]:
    """Make a small target like the config `like`, and take the eager steps on the CPU."""
    with silence():  # The log would tell of a run that the user did not ask for.
        config = save_target(like, folder)
        return config, take_steps(on_device(config, "cpu", compiled=False))


def _folders_of(target: str) -> dict[str, str]:
    """Find the folders of the target and its base. A hub name must have been downloaded."""
    try:
        found = locate(TargetConfig(model=target), downloads=False)
    except InputError:
        if expanded(target).exists():
            raise
        raise InputError(
            f"--target: {target} is not a folder, and no config.json of that name has been "
            "downloaded. doctor uses no network, so run `asyncdflash plan` on it first"
        ) from None
    sources = {"target.model": found.named} | ({"target.base": found.base} if found.adapter else {})
    files = {key: one.first_of(ADAPTER_CONFIG, CONFIG) for key, one in sources.items()}
    return {key: str(file.parent) for key, file in files.items() if file}


def _model_config(config: Config) -> Any:
    try:
        found = load_model_config(config.target)
    except InputError as error:
        if "trust_remote_code" in str(error):
            raise InputError("doctor runs no target's own code; leave --target out") from error
        raise
    TargetSpec.of(found)  # It refuses a model that can have no drafter.
    return found
