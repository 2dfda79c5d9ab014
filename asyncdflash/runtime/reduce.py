"""The gradient sum within a machine by NCCL, in place of copies between its GPUs."""

from collections.abc import Sequence

import torch
import torch.cuda.nccl
from torch import Tensor


def reduce_with_nccl(shares: Sequence[Sequence[Tensor]]) -> None:
    """Sum into shares[i][i] every shares[r][i], replica r's gradients of what replica i owns."""
    for owner in range(len(shares)):
        if shares[owner][owner].numel():
            torch.cuda.nccl.reduce([replica[owner] for replica in shares], root=owner)
    for replica in shares:
        torch.cuda.current_stream(replica[0].device).synchronize()
