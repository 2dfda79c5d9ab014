"""What passes between workers, and moving it to a device without making the host wait."""

from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor


class TargetOutput(NamedTuple):
    """What a target hands to a drafter for one conversation."""

    features: Tensor  # [tokens, K * H], of the positions that the drafter can see
    # Its last hidden state, [positions, H], wherever it predicts the token of a trained slot.
    last: Tensor | None = None


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copy an array to a device without waiting for the copy."""
    tensor = torch.from_numpy(array)
    if device.type == "cuda" and tensor.numel():
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=True)


def receive(tensor: Tensor, device: torch.device) -> Tensor:
    """Take a finished tensor that another worker made, on another stream or device."""
    if tensor.is_cuda:
        # Its memory must not go back to its maker while this thread's stream still reads it.
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor.to(device, non_blocking=device.type == "cuda")


def settle(device: torch.device) -> None:
    """Wait, asleep, for the work that this thread has queued on a device."""
    if device.type == "cuda":
        done = torch.cuda.Event(blocking=True)
        done.record(torch.cuda.current_stream(device))
        done.synchronize()
