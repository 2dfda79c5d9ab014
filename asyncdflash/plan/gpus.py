"""The GPUs as NVML sees them, under the numbers that CUDA gives them."""

import logging
import os
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import pynvml
import torch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Gpu:
    """One GPU, with its memory as it was when the plan was made."""

    name: str
    total: int  # bytes
    free: int
    handle: Any = None  # None where NVML cannot see it
    capability: tuple[int, int] = (9, 0)  # as CUDA numbers it; an H100's if torch cannot ask

    def reading(self) -> dict[str, float]:
        """What NVML will tell; some cards and containers withhold a part."""
        sensors = {
            "memory_gb": lambda: pynvml.nvmlDeviceGetMemoryInfo(self.handle).used / 2**30,
            "utilisation": lambda: pynvml.nvmlDeviceGetUtilizationRates(self.handle).gpu / 100,
            "watts": lambda: pynvml.nvmlDeviceGetPowerUsage(self.handle) / 1000,
        }
        found = {}
        for name, sense in sensors.items() if self.handle is not None else ():
            with suppress(pynvml.NVMLError):
                found[name] = round(sense(), 3)
        return found


def visible_gpus() -> dict[str, Gpu]:
    """By device name. If torch cannot use CUDA at all, these are the cards that it would see."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(count)]
        by_uuid = {str(pynvml.nvmlDeviceGetUUID(handle)): _card(handle) for handle in handles}
        trouble = "it does not list this device"
    except pynvml.NVMLError as error:
        by_uuid, trouble = {}, str(error)
    if not torch.cuda.is_available():
        return {f"cuda:{i}": by_uuid[uuid] for i, uuid in enumerate(_selected(list(by_uuid)))}
    gpus = {}
    for index in range(torch.cuda.device_count()):
        # CUDA numbers cards by speed and NVML by bus, so only the UUID is sure.
        seen = torch.cuda.get_device_properties(index)
        blind = Gpu(seen.name, seen.total_memory, seen.total_memory)
        gpu = by_uuid.get(f"GPU-{seen.uuid}", blind)
        gpus[f"cuda:{index}"] = replace(gpu, capability=(seen.major, seen.minor))
    if unseen := [name for name, gpu in gpus.items() if gpu.handle is None]:
        log.warning(
            "no NVML for %s (%s): carrying on without free memory, utilisation or power",
            ", ".join(unseen),
            trouble,
        )
    return gpus


def _card(handle: Any) -> Gpu:
    memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
    return Gpu(str(pynvml.nvmlDeviceGetName(handle)), memory.total, memory.free, handle)


def _selected(uuids: list[str]) -> list[str]:
    """CUDA_VISIBLE_DEVICES lists indices or UUID prefixes, and ends at the first bad entry."""
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    if setting is None:
        return uuids
    chosen = []
    for entry in map(str.strip, setting.split(",")):
        if entry.isdigit():
            matches = uuids[int(entry) : int(entry) + 1]
        else:
            matches = [uuid for uuid in uuids if entry and uuid.startswith(entry)]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen
