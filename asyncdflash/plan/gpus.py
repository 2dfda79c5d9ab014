"""The devices to plan for: a table of cards, the GPUs that are here or for rent, and rates."""

import functools
import logging
import math
import os
import re
import timeit
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pynvml
import torch

from asyncdflash.errors import InputError

log = logging.getLogger(__name__)

PER_MACHINE = 8
_NOISE = re.compile(r"NVIDIA|GEFORCE|RTX|SXM\d?(?!\d)|[\W_]")

_MATMUL_SHARE_OF_PEAK = 0.8  # An H100's data sheet says 989 TFLOP/s, and a large matmul gets 798.
# What whole passes reach of a large matmul's rate, or of the memory's. The GPU's share is reckoned
# from the kernels of a step, and the CPU's is what benchmarks/step.py measures.
_GPU_SHARE, _CPU_SHARE = 0.55, 0.69
_FLOAT32_SLOWDOWN = 15
_IF_UNKNOWN = "A100"


class Card(NamedTuple):
    """A model of GPU."""

    name: str
    gb: int  # as it is sold
    gib: float  # as its driver reports
    tflops: int  # at the peak of a dense bf16 matmul that sums in float32
    bandwidth: int  # of its memory, in GB/s
    link: int  # to each of a machine's other cards, one way, in GB/s: NVLink's or else PCIe's
    capability: tuple[int, int]


CARDS = (
    Card("B300", 288, 268.6, 2250, 8000, 900, (10, 3)),
    Card("B200", 180, 179.1, 2250, 7700, 900, (10, 0)),
    Card("H200", 141, 140.4, 989, 4800, 450, (9, 0)),
    Card("H100", 80, 79.6, 989, 3350, 450, (9, 0)),
    Card("H100-NVL", 94, 93.6, 835, 3900, 64, (9, 0)),
    Card("H100-PCIe", 80, 79.6, 756, 2000, 64, (9, 0)),
    Card("H800", 80, 79.6, 989, 3350, 200, (9, 0)),
    Card("A100", 80, 80.0, 312, 2039, 300, (8, 0)),
    Card("A100-40GB", 40, 40.0, 312, 1555, 300, (8, 0)),
    Card("A800", 80, 80.0, 312, 2039, 200, (8, 0)),
    Card("RTX-PRO-6000", 96, 95.6, 504, 1792, 64, (12, 0)),
    Card("H20", 96, 95.6, 148, 4000, 450, (9, 0)),
    Card("L40S", 48, 45.0, 362, 864, 32, (8, 9)),
    Card("L40", 48, 45.0, 181, 864, 32, (8, 9)),
    Card("A6000", 48, 48.0, 155, 768, 32, (8, 6)),
    Card("A40", 48, 45.0, 150, 696, 32, (8, 6)),
    Card("RTX-5090", 32, 31.8, 210, 1792, 64, (12, 0)),
    Card("RTX-4090", 24, 24.0, 165, 1008, 32, (8, 9)),
    Card("RTX-3090", 24, 24.0, 71, 936, 32, (8, 6)),
    Card("A10", 24, 22.5, 125, 600, 32, (8, 6)),
    Card("L4", 24, 22.5, 121, 300, 32, (8, 9)),
)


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


class Rental(NamedTuple):
    """Some GPUs of one model, as `--gpus` names them. More than eight are several machines."""

    number: int
    card: Card

    @classmethod
    def parse(cls, text: str) -> "Rental":
        """Read `8xH100`, `A100-40GB` or `2 x rtx 4090`."""
        found = re.fullmatch(r"(?:\s*(\d{1,6})\s*[X\xd7*])?(.*)", text.upper(), re.S)
        assert found
        count, asked = int(found[1] or 1), _NOISE.sub("", found[2])
        if not count or (count > PER_MACHINE and count % PER_MACHINE):
            raise InputError(
                f"--gpus {text}: name 1 to {PER_MACHINE} cards, or a multiple of {PER_MACHINE} for "
                "several machines"
            )
        for card in CARDS:
            known = _NOISE.sub("", card.name.upper())
            if {asked, f"{asked}B"} & {known, f"{known}{card.gb}GB"}:
                return cls(count, card)
        raise InputError(
            f"--gpus {text}: write a number and a card, as in 8xH100. The cards are "
            + ", ".join(card.name for card in CARDS)
        )

    @property
    def machines(self) -> int:
        """How many machines hold the cards."""
        return max(1, self.number // PER_MACHINE)

    @property
    def gpus(self) -> dict[str, Gpu]:
        """The idle GPUs of one machine, by device name."""
        size = int(self.card.gib * 2**30)
        gpu = Gpu(self.card.name, size, size, capability=self.card.capability)
        return {f"cuda:{index}": gpu for index in range(self.number // self.machines)}

    def __str__(self) -> str:
        return f"{self.number}x{self.card.name}"


def card_of(name: str) -> Card | None:
    """The card that a driver gives this name, if it is in the table. A MIG slice is not."""
    found = [
        card
        for card in CARDS
        if all(re.search(rf"{word}(?!\d)", name) for word in card.name.split("-"))
    ]
    return None if "MIG" in name else max(found, key=lambda card: len(card.name), default=None)


class Rates(NamedTuple):
    """What a device does in a second."""

    flops: float
    memory: float  # bytes read or written
    source: str  # of these figures, in words
    link: float = math.inf  # bytes sent to other devices


def gpu_rates(name: str, dtype: torch.dtype) -> Rates:
    """The rates of the GPU that has this name."""
    known = card_of(name)
    card = known or Rental.parse(_IF_UNKNOWN).card
    share = _MATMUL_SHARE_OF_PEAK * _GPU_SHARE
    share /= _FLOAT32_SLOWDOWN if dtype == torch.float32 else 1
    source = (
        f"{share:.0%} of the {card.tflops:,} TFLOP/s and {_GPU_SHARE:.0%} of the "
        f"{card.bandwidth:,} GB/s on the {card.name}'s data sheet"
    )
    source += "" if known else f", since {name} is not in the table of cards"
    memory, link = (1e9 * _GPU_SHARE * rate for rate in (card.bandwidth, card.link))
    return Rates(1e12 * share * card.tflops, memory, source, link)


@functools.cache
def cpu_rates(dtype: torch.dtype) -> Rates:
    """This CPU's rates, from the best of five tries at a matmul and at reading 256 MB."""
    square, block = torch.ones(1024, 1024, dtype=dtype), torch.ones(2**26)
    flops = 2 * len(square) ** 3 / min(timeit.repeat(lambda: square @ square, number=1, repeat=5))
    memory = block.nbytes / min(timeit.repeat(block.sum, number=1, repeat=5))
    source = (
        f"{_CPU_SHARE:.0%} of the {flops / 1e9:,.0f} GFLOP/s and {memory / 1e9:,.0f} GB/s that "
        "this CPU has just shown"
    )
    return Rates(_CPU_SHARE * flops, _CPU_SHARE * memory, source)
