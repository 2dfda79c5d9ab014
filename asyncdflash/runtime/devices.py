"""The devices that exist, and everything that a worker does differently on CUDA."""

import gc
import itertools
import os
import subprocess
import sys
from collections.abc import Iterable, Sequence

import torch
import torch.cuda.nccl
from torch import Tensor

from asyncdflash.errors import InputError
from asyncdflash.model.target.span import devices_of

_COUNT_DEVICES = """
import ctypes
driver, count = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


def visible_names() -> list[str]:
    """What CUDA_VISIBLE_DEVICES would call each visible GPU, found without starting CUDA here.

    torch's own count starts CUDA where it cannot use NVML, as with MIG slices. After that, a
    change to the variable has no effect.
    """
    if not torch.backends.cuda.is_built():
        return []
    setting = os.environ.get("CUDA_VISIBLE_DEVICES")
    listed = [name.strip() for name in (setting or "").split(",")]
    if listed[0].startswith("MIG-"):
        # Some drivers show a process only one slice, however many are listed.
        return list(itertools.takewhile(lambda name: name.startswith("MIG-"), listed))
    asked = subprocess.run([sys.executable, "-IS", "-c", _COUNT_DEVICES], capture_output=True)
    count = int(asked.stdout or 0)  # With no driver, it prints nothing.
    return listed[:count] if setting else [str(index) for index in range(count)]


def default_devices() -> list[str]:
    """Every visible GPU, or else the CPU."""
    return [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["cpu"]


def cpu_lanes(cores: int) -> list[str]:
    """The CPU workers of one role. Two keep the cores busy through each other's serial parts."""
    return ["cpu"] * (2 if cores % 2 == 0 else 1)


def check_devices(names: Iterable[str], count: int | None = None) -> None:
    """Refuse a device that this process, which sees `count` GPUs, does not have."""
    count = torch.cuda.device_count() if count is None else count
    for name in itertools.chain(*map(devices_of, names)):
        if name != "cpu" and int(name.removeprefix("cuda:")) >= count:
            have = ", ".join(["cpu", *(f"cuda:{index}" for index in range(count))])
            raise InputError(
                f"there is no device {name}: this process sees {have}. "
                "Change workers.targets and workers.drafters, or CUDA_VISIBLE_DEVICES"
            )


def limit_threads(threads: int) -> None:
    """Set how many cores the calling thread's operators use."""
    torch.get_num_threads()  # or this thread's first operator would undo the next line
    torch.set_num_threads(threads)


def enter(device: torch.device, threads: int, peers: Iterable[str] = ()) -> None:
    """Pin the calling thread to a device, with a stream and a share of the cores of its own.

    A copy between GPUs runs on the source's stream, so the thread gets one on each of the `peers`
    too. On their default streams, all the workers' copies would wait for one another.
    """
    limit_threads(threads)
    if device.type == "cuda":
        for name in sorted({str(device), *peers} - {"cpu"}):
            torch.cuda.set_stream(torch.cuda.Stream(name))
        torch.cuda.set_device(device)
        # cuDNN's attention builds a plan for each new length, and ours keep changing.
        torch.backends.cuda.enable_cudnn_sdp(False)
        # Activations are recomputed on autograd's own thread, and graphs are guarded on the count.
        probe = torch.zeros((), device=device, requires_grad=True)
        probe.register_hook(lambda _: limit_threads(threads))
        (probe * 2).backward()


def release_memory() -> None:
    """Collect garbage, and give the GPUs' unused memory back to the driver."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    """Whether torch, Triton, cuBLAS or the host's allocator ran out of memory."""
    signs = ("out of memory", "cublas_status_alloc_failed", "can't allocate memory")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (
        isinstance(error, RuntimeError) and any(sign in str(error).lower() for sign in signs)
    )


def reduce_with_nccl(shares: Sequence[Sequence[Tensor]]) -> None:
    """Sum into shares[i][i] every shares[r][i], replica r's gradients of what replica i owns."""
    for owner in range(len(shares)):
        if shares[owner][owner].numel():
            torch.cuda.nccl.reduce([replica[owner] for replica in shares], root=owner)
    for replica in shares:
        torch.cuda.current_stream(replica[0].device).synchronize()
