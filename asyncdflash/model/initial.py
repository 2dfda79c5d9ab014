"""Where training starts: the first weights, the features' scale and the mask token."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.spec import PREDECESSORS, SELECTOR_PROJECTION, SUCCESSORS, DrafterSpec


def initial_weights(spec: DrafterSpec, head: Tensor, seed: int) -> dict[str, Tensor]:
    """Float32 weights on the host, from a private generator.

    DFlash 2's parts start with no effect, so a DFlash drafter that gains them drafts as before.
    """
    generator = torch.Generator().manual_seed(seed)
    weights = {}
    for name, shape in spec.shapes().items():
        weights[name] = weight = torch.zeros(shape)
        if len(shape) == 1:
            weight.fill_(1.0)
        elif name.endswith("base_kernel"):
            weight[:, 0] = 1.0
        elif name in (PREDECESSORS, SUCCESSORS):
            weight.copy_(_codes(head, shape[1], generator))
        elif name != SELECTOR_PROJECTION and "kernel_projection" not in name:
            weight.normal_(std=0.02, generator=generator)
    # Start with logits of a spread under 1, or the first steps go to undoing confident noise.
    spread = float(_some_rows(head).norm(dim=1).median()) * spec.logit_multiplier
    weights["norm.weight"] *= round(0.8 / max(spread, 0.8), 2) or 0.01
    return weights


def _codes(head: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """A random projection of the head, so that tokens which are alike start alike."""
    mix = torch.randn(head.shape[1], rank, generator=generator).to(head.device)
    centre = _some_rows(head).mean(0)
    codes = torch.cat([((rows.float() - centre) @ mix).cpu() for rows in head.split(8192)])
    return F.normalize(codes) * rank**0.25


def feature_scale(features: Sequence[Tensor]) -> Tensor:
    """Per channel, the power of two that brings the features [tokens, K * H] near unit RMS.

    A few channels of a residual stream are hundreds of times larger than the rest. A power of two
    is exact in any dtype, so it folds into `fc` with no change to the result.
    """
    # A conversation's first token is an attention sink, unlike every other.
    rows = torch.cat([one[1:] if len(one) > 1 else one for one in features]).float().cpu()
    rms = rows.square().mean(0).sqrt()
    return torch.exp2(-rms.clamp(min=max(float(rms.median()) / 64, 1e-6)).log2().round())


def first_usable_row(embedding: Tensor, candidates: Sequence[int]) -> int:
    """Unused rows are often zero, and a zero query could not tell one slot from the next."""
    usual = _some_rows(embedding).norm(dim=1).median()
    return next(row for row in candidates if embedding[row].float().norm() > usual / 10)


def _some_rows(table: Tensor) -> Tensor:
    return table[:: max(1, len(table) // 1024)].float()
