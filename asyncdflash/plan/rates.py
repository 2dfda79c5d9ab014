"""The rates that a device keeps up in real work: a GPU's by its data sheet, a CPU's by a timing."""

import functools
import timeit
from typing import NamedTuple

import torch

from asyncdflash.plan.cards import Rental, card_of

_MATMUL_SHARE_OF_PEAK = 0.8  # An H100's data sheet says 989 TFLOP/s, and a large matmul gets 798.
# What whole passes reach of a large matmul's rate, or of the memory's. The GPU's share is reckoned
# from the kernels of a step, and the CPU's is what benchmarks/step.py measures.
_GPU_SHARE, _CPU_SHARE = 0.55, 0.69
_FLOAT32_SLOWDOWN = 15
_IF_UNKNOWN = "A100"


class Rates(NamedTuple):
    """What a device does in a second."""

    flops: float
    memory: float  # bytes read or written
    link: float  # bytes sent to another device
    source: str  # of these figures, in words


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
    transfers = (1e9 * _GPU_SHARE * rate for rate in (card.bandwidth, card.link))
    return Rates(1e12 * share * card.tflops, next(transfers), next(transfers), source)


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
    return Rates(_CPU_SHARE * flops, _CPU_SHARE * memory, _CPU_SHARE * memory, source)
