"""Common GPUs by their makers' figures, so that a run can be planned for cards it does not have."""

import re
from typing import NamedTuple

from asyncdflash.base.errors import InputError
from asyncdflash.plan.gpus import Gpu

PER_MACHINE = 8
_NOISE = re.compile(r"NVIDIA|GEFORCE|RTX|SXM\d?(?!\d)|[\W_]")


class Card(NamedTuple):
    """A model of GPU."""

    name: str
    gb: int  # as it is sold
    gib: float  # as its driver reports
    tflops: int  # at the peak of a dense bf16 matmul that sums in float32
    bandwidth: int  # of its memory, in GB/s
    link: int  # GB/s in one direction to another card, by NVLink or PCIe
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
    Card("A6000", 48, 45.0, 155, 768, 32, (8, 6)),
    Card("A40", 48, 45.0, 150, 696, 32, (8, 6)),
    Card("RTX-5090", 32, 31.8, 210, 1792, 64, (12, 0)),
    Card("RTX-4090", 24, 24.0, 165, 1008, 32, (8, 9)),
    Card("RTX-3090", 24, 24.0, 71, 936, 32, (8, 6)),
    Card("A10", 24, 22.5, 125, 600, 32, (8, 6)),
    Card("L4", 24, 22.5, 121, 300, 32, (8, 9)),
)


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
