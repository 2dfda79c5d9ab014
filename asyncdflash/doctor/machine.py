"""The checks that need torch, in order: the compilers, the driver, the GPUs, memory and disk."""

import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import pynvml
import torch

from asyncdflash.compile import compiler
from asyncdflash.config import Config, TargetConfig, load_config
from asyncdflash.doctor import Check, judged
from asyncdflash.doctor.steps import Trial, check_steps, on_device, save_target, take_steps
from asyncdflash.errors import InputError, as_public, first_line
from asyncdflash.files import expanded
from asyncdflash.model.target.pretrained import load_model_config
from asyncdflash.model.target.source import ADAPTER_CONFIG, CONFIG, locate
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan.gpus import Gpu, visible_gpus
from asyncdflash.plan.placement import gb
from asyncdflash.plan.planner import Plan, plan_machine
from asyncdflash.progress import silence

_LEAST_BYTES = 2 * 2**30  # the least free memory or disk that passes, whatever the target
_NO_DRIVER = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED
_INSTALL_TORCH = "Install a CUDA build of torch that suits it"


def examine(target: str | None) -> Iterator[Check]:
    """Yield each check in turn.

    With a target, it also checks that a default run on it fits, and the trial steps use that
    target's kinds of layer.
    """
    config = load_config(flags=_folders_of(target)) if target else Config()
    like = _model_config(config) if target else None
    driver, gpus = find_gpus()
    missing = compiler.missing(bool(gpus))  # The steps then try the programs that are there.
    for_gpus = ", with a C compiler and Triton" if gpus else ""
    yield judged("compiler", f"a C++ compiler and Python's headers{for_gpus}", missing)
    yield driver
    yield check_gpus(gpus)
    plan = None
    if target:
        try:
            plan = plan_machine(config)
            used = ", ".join(device for one in plan.machine_placements for device in one.devices)
            yield Check("plan", "passed", f"a default run on {target} would use {used}")
        except InputError as error:
            yield Check("plan", "failed", str(error))
    yield check_memory(gpus, plan)
    yield check_disk(config, plan)
    yield from _steps(like, list(gpus) or ["cpu"], can_compile=not missing)
    # This comes last since it opens the GPUs here, and a GPU may allow only one process.
    yield check_peers(gpus)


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


def find_gpus() -> tuple[Check, dict[str, Gpu]]:
    """Check the NVIDIA driver. Returns that check, and the GPUs that torch can use."""
    cure = f"{_INSTALL_TORCH}, or update the driver"
    try:
        pynvml.nvmlInit()
        major, minor = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        driver = f"driver {pynvml.nvmlSystemGetDriverVersion()}, for CUDA up to {major}.{minor}"
    except pynvml.NVMLError as error:
        driver = f"a driver that NVML cannot read ({error})"
        if not torch.cuda.is_available():
            if error.value in _NO_DRIVER:
                hint = "If there is a GPU, install one, or start the container with --gpus all"
                return Check("driver", "skipped", f"no NVIDIA driver is loaded. {hint}"), {}
            cure = "Restart the machine after a driver update, and see that nvidia-smi works"
            return Check("driver", "failed", f"this machine has {driver}. {cure}"), {}
    build = f"torch is built for CUDA {torch.version.cuda}"
    try:
        if not (gpus := visible_gpus()):
            hint = "See CUDA_VISIBLE_DEVICES if there should be one"
            return Check("driver", "skipped", f"{driver}, with no visible GPU. {hint}"), {}
        if not torch.backends.cuda.is_built():
            fault = f"this machine has {driver}, but torch is built without CUDA"
            return Check("driver", "failed", f"{fault}. {_INSTALL_TORCH}"), {}
        torch.cuda.init()
    except RuntimeError as error:
        fault = f"{build}, and cannot start on {driver} ({first_line(error)})"
        return Check("driver", "failed", f"{fault}. {cure}"), {}
    return Check("driver", "passed", f"{driver}; {build}"), gpus


def check_gpus(gpus: Mapping[str, Gpu]) -> Check:
    """Check that each GPU computes in bf16, and that this torch has kernels for it."""
    if not gpus:
        return Check("cards", "skipped", "there is no GPU that torch can use")
    found, faults = [], []
    built = torch.cuda.get_arch_list()
    for device, gpu in gpus.items():
        major, minor = torch.cuda.get_device_capability(device)
        found.append(f"{device} {gpu.name} (sm_{major}{minor})")
        if major < 8:
            cure = "Use an Ampere card or a later one, or leave it out with CUDA_VISIBLE_DEVICES"
            faults.append(f"{found[-1]} has no bf16. {cure}")
        elif not any(arch.startswith((f"sm_{major}", "compute_")) for arch in built):
            faults.append(f"torch has no kernels for {found[-1]}. {_INSTALL_TORCH}")
    return judged("cards", ", ".join(found), faults)


def check_memory(gpus: Mapping[str, Gpu], plan: Plan | None) -> Check:
    """Check for free memory. Making the plan has already checked that the run fits the GPUs."""
    free = {"the host": psutil.virtual_memory().available}
    free |= {device: gpu.free for device, gpu in gpus.items()}
    needed = dict.fromkeys(free, _LEAST_BYTES)
    if plan:
        on_host = plan.placement.needs(plan.costs).get("cpu")
        each = plan.costs.checkpoint_bytes + (on_host.tensors if on_host else 0)
        needed["the host"] = max(_LEAST_BYTES, plan.processes * each)
    faults = [
        f"{place} has {gb(free[place])} free, and a run needs {gb(size)}. Stop what else uses it"
        + (", or train a smaller drafter" if plan else "")
        for place, size in needed.items()
        if free[place] < size
    ]
    found = ", ".join(f"{gb(size)} free on {place}" for place, size in free.items())
    return judged("memory", found, faults)


def check_peers(gpus: Mapping[str, Gpu]) -> Check:
    """Check that a copy between any two GPUs arrives whole. Some boards corrupt direct copies."""
    pairs = list(itertools.permutations(gpus, 2))
    if not pairs:
        return Check("peer access", "skipped", "there are fewer than two GPUs")
    try:
        direct = sum(itertools.starmap(torch.cuda.can_device_access_peer, pairs))
        wrong = [f"{a} to {b}" for a, b in pairs if not _arrives(a, b)]
    except RuntimeError as error:
        cure = "See that the cards are idle and in the default compute mode, with nvidia-smi"
        return Check("peer access", "failed", f"a copy failed ({first_line(error)}). {cure}")
    if wrong:
        cure = "Switch off the IOMMU and PCIe ACS in the firmware, or train on one card"
        return Check("peer access", "failed", f"copies from {', '.join(wrong)} are wrong. {cure}")
    slower = "; the rest go through the host, which is slower" * (direct < len(pairs))
    found = f"copies arrive whole, and {direct} of {len(pairs)} routes are direct{slower}"
    return Check("peer access", "passed", found)


def _arrives(source: str, destination: str) -> bool:
    sent = torch.rand(2**21)  # It is new each time, since memory may still hold an earlier copy.
    return sent.to(source).to(destination).cpu().equal(sent)


def check_disk(config: Config, plan: Plan | None) -> Check:
    """Check for room for the cache, for temporary files and, with a plan, for the checkpoints."""
    places = [
        (config.cache.folder, "the cache", _LEAST_BYTES, "point ASYNCDFLASH_CACHE_DIR"),
        (Path(tempfile.gettempdir()), "temporary files", _LEAST_BYTES // 4, "point TMPDIR"),
    ]
    if plan:
        size = plan.costs.all_checkpoints_bytes
        places.append((Path("runs").absolute(), "checkpoints", size, "point train's --out"))
    found, faults = [], []
    for folder, use, size, cure in places:
        nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
        free = shutil.disk_usage(nearest).free
        found.append(f"{gb(free)} free for {use} in {folder}")
        if not (nearest.is_dir() and os.access(nearest, os.W_OK)):
            faults.append(f"{folder}, for {use}, cannot be written. Mend that, or {cure} elsewhere")
        elif free < size:
            faults.append(f"{found[-1]} is under {gb(size)}. Free some, or {cure} elsewhere")
    return judged("disk", ", ".join(found), faults)
