"""Where training starts: the first weights, the features' scale and the mask token."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.drafter.spec import DrafterSpec

_DEVIATION = 0.02
_STRENGTH = 3.0  # of `look_nearby`'s constant, over the random part of a query or key
_SLOWEST_TURN = 0.03  # radians a token; slower channels are left to match on content


def initial_weights(spec: DrafterSpec, head: Tensor, seed: int) -> dict[str, Tensor]:
    """Float32 weights on the host, drawn from a generator that nothing else uses."""
    generator, added = torch.Generator().manual_seed(seed), spec.kind.shapes(spec)
    weights = {name: torch.ones(s) for name, s in spec.shapes().items() if name not in added}
    for weight in weights.values():
        if weight.ndim > 1:
            weight.normal_(std=_DEVIATION, generator=generator)
    weights |= spec.kind.initial_weights(spec, head, generator)
    # Start with logits of a spread under 1, or the first steps go to undoing confident noise.
    spread = float(some_rows(head).norm(dim=1).median()) * spec.logit_multiplier
    weights["norm.weight"] *= round(0.8 / max(spread, 0.8), 2) or 0.01
    return weights


def look_nearby(
    weights: dict[str, Tensor], spec: DrafterSpec, embedding: Tensor, features: Sequence[Tensor]
) -> None:
    """Have fresh weights attend, in the first layer, to the few tokens before each slot.

    Every drafter must learn that before anything else, and from random weights it takes long.
    Queries and keys get a constant part, which RoPE turns into a preference for one distance per
    head. With no biases, the constant must come from the inputs: the mask's embedding, the mean
    embedding, and whichever mix of the scaled `features` [tokens, K * H] is nearest to 1.
    """
    rows = some_rows(_without_sinks(features)).double()
    ridge = torch.eye(len(rows)) * rows.shape[1] / 10
    ones = (rows.T @ torch.linalg.solve(rows @ rows.T + ridge, rows.new_ones(len(rows)))).float()
    mean = F.normalize(some_rows(embedding).mean(0), dim=0).cpu()
    mask = F.normalize(embedding[spec.mask_token_id].float(), dim=0).cpu()
    context = (rows.float() @ weights["fc.weight"].T).norm(dim=1).mean()
    weights["fc.weight"] += 0.7 * context * mean.outer(ones)

    turns = channel_turns(spec)
    fast = F.normalize((turns > _SLOWEST_TURN).float(), dim=0).repeat(2)

    def constant(back: int) -> Tensor:
        pairs = torch.cat(((turns * back).cos(), -(turns * back).sin()))
        return _STRENGTH * _DEVIATION * spec.head_dim**0.5 * fast * pairs

    distances = [1 + sum(divmod(head, spec.heads // spec.kv_heads)) for head in range(spec.heads)]
    queries = torch.cat([constant(distance) for distance in distances])
    weights["layers.0.self_attn.q_proj.weight"] += queries.outer(mask)
    weights["layers.0.self_attn.k_proj.weight"] += constant(0).repeat(spec.kv_heads).outer(mean)
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= 0.3  # Otherwise their noise drowns what attention finds.
    spec.kind.look_nearby(weights)


def channel_turns(spec: DrafterSpec) -> Tensor:
    """The radians by which RoPE turns each pair of a head's channels for a token."""
    return spec.rope["rope_theta"] ** -torch.arange(0, 1, 2 / spec.head_dim)[: spec.head_dim // 2]


def token_codes(head: Tensor, rank: int, generator: torch.Generator) -> Tensor:
    """A random projection of the head, [V, rank], so that tokens which are alike start alike."""
    mix = torch.randn(head.shape[1], rank, generator=generator).to(head.device)
    centre = some_rows(head).mean(0)
    codes = torch.cat([((rows.float() - centre) @ mix).cpu() for rows in head.split(8192)])
    return F.normalize(codes) * rank**0.25


def feature_scale(features: Sequence[Tensor]) -> Tensor:
    """Per channel, the power of two that brings the features [tokens, K * H] near unit RMS.

    A few channels of a residual stream are hundreds of times larger than the rest. A power of two
    is exact in any dtype, so it folds into `fc` with no change to the result.
    """
    rms = _without_sinks(features).square().mean(0).sqrt()
    return torch.exp2(-rms.clamp(min=max(float(rms.median()) / 64, 1e-6)).log2().round())


def first_usable_row(embedding: Tensor, candidates: Sequence[int]) -> int:
    """The first of the candidates whose embedding is not near zero.

    Unused rows often are, and a zero query could not tell one slot from the next.
    """
    usual = some_rows(embedding).norm(dim=1).median()
    return next(row for row in candidates if embedding[row].float().norm() > usual / 10)


def _without_sinks(features: Sequence[Tensor]) -> Tensor:
    """The features without each first token, which is an attention sink and unlike the rest."""
    return torch.cat([one[1:] if len(one) > 1 else one for one in features]).float().cpu()


def some_rows(table: Tensor) -> Tensor:
    """An even sample of a thousand or so rows, in float32."""
    return table[:: max(1, len(table) // 1024)].float()
