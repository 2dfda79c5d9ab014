"""Where training starts: the first weights, the features' scale and the mask token.

The first weights are random, apart from two skills that every drafter needs and learns slowly:
`look_nearby` has it read the last few tokens, and `copy_earlier` has it repeat what came before.
"""

import logging
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.drafter.spec import DrafterSpec

log = logging.getLogger(__name__)

_DEVIATION = 0.02
_STRENGTH = 3.0  # of `look_nearby`'s constant, over the random part of a query or key
_SLOWEST_TURN = 0.03  # radians a token; slower channels are left to match on content

# For `copy_earlier`.
CONVERSATIONS = 64  # to fit on
TOKENS = 512  # of each
_LEAST_HIDDEN_SIZE = 128  # A narrower target has no room for the codes.
# These bound the fit's time. It reads the first features, which know the tokens best.
_MOST_FEATURES, _MOST_VALUES, _MOST_AXES = 4096, 512, 1024
_FEWEST_CHANNELS = 8
_FASTEST_TURN = 0.0035  # radians a token; on faster channels RoPE would spoil a distant match
_RIDGE = 0.01  # of the features' mean square
_CODE_SIZE = 1.5  # of a code's channels, over that of the other mixed features
_SHARPNESS = 1.1  # of the attention
_GAIN = 2.0  # of the copied token, over an embedding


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
    # Otherwise their noise, which grows with the width, drowns the embeddings and what is copied.
    quieter = 0.3 * min(1, 576 / spec.hidden_size)
    for name, weight in weights.items():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight *= quieter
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


def can_copy(spec: DrafterSpec) -> bool:
    """Whether `copy_earlier` suits this drafter. The slot that guesses must see the anchor."""
    sees_anchor = spec.kind.layer.mixes_slots or not spec.kind.first_guess
    fits = spec.hidden_size >= _LEAST_HIDDEN_SIZE and len(_slow_channels(spec)) >= _FEWEST_CHANNELS
    return sees_anchor and fits and spec.layers > 1


def copy_earlier(
    weights: dict[str, Tensor],
    spec: DrafterSpec,
    embedding: Tensor,
    tokens: Sequence[Tensor],
    features: Sequence[Tensor],
) -> None:
    """Have one head of each group copy, in every layer but the first.

    Answers repeat their prompts and themselves, but a drafter learns to use that late, since a
    query, a key and a value must all be right before any of them is rewarded. So they are fitted in
    closed form, to some conversations' tokens [T] and their scaled features [T, K * H].

    A token's features say which token it is and, less well, which came before. Keys get a code of
    the token before, queries the same code of the anchor, and values a code of the token itself.
    """
    hidden, width, slow = spec.hidden_size, spec.head_dim, _slow_channels(spec)
    values = min(spec.kv_heads * width, hidden // 3, _MOST_VALUES)
    if (distinct := len(torch.cat([*tokens]).unique())) < min(hidden // 2, _MOST_VALUES):
        log.info("the drafter starts without copying: %d distinct tokens are too few", distinct)
        return
    rows = torch.cat([one[1:, : max(hidden, _MOST_FEATURES)] for one in features]).float()
    own, before = (
        embedding[torch.cat([one[part] for one in tokens])].float().cpu()
        for part in (slice(1, None), slice(-1))
    )
    # What all tokens share, and the mask, must match nothing.
    shared = torch.stack((own.mean(0), embedding[spec.mask_token_id].float().cpu()), 1)
    shared, size = torch.linalg.qr(shared).Q, _rms(own)
    own, before = ((one - one @ shared @ shared.T) / size for one in (own, before))
    axes = _main_axes(own)
    maps, codes = _fit(rows, own @ axes, before @ axes, values, len(slow))
    written, matched = (axes @ one for one in maps)

    # The two codes take over some directions of the mixed features.
    mix, rows = weights["fc.weight"], torch.cat([one[1::16] for one in features]).float()
    codes = [F.pad(code, (0, 0, 0, mix.shape[1] - len(code))) for code in codes]
    places = torch.linalg.qr(torch.cat((shared, mix[:, : values + len(slow)]), 1)).Q[:, 2:]
    code_size = _CODE_SIZE * _rms(rows @ mix.T)
    scaled = torch.cat([code * code_size / _rms(rows @ code) for code in codes], 1)
    mix += places @ (scaled.T - places.T @ mix)
    # What the mixed features' norm, and that scaling, leave of a token's code.
    left = code_size / _rms(rows @ mix.T) / _rms(rows @ codes[0])
    out = torch.zeros(hidden, spec.kv_heads * width)
    out[:, :values] = 2 * _GAIN * size / left * written

    for index in range(1, spec.layers):
        q, k, v, o = (weights[f"layers.{index}.self_attn.{name}_proj.weight"] for name in "qkvo")
        q.view(spec.kv_heads, -1, width, hidden)[:, 0].mul_(0.2)[:, slow] = matched.T
        k.view(spec.kv_heads, width, hidden).mul_(0.5)[:, slow] = places[:, values:].T
        v[:values] = places[:, :values].T / 2
        o.view(hidden, spec.kv_heads, -1, width)[:, :, 0] = out.view(hidden, -1, width)
        weights[f"layers.{index}.self_attn.k_norm.weight"] *= _SHARPNESS


def _main_axes(rows: Tensor) -> Tensor:
    """Orthonormal directions [H, at most _MOST_AXES] that hold most of these rows."""
    if rows.shape[1] <= _MOST_AXES:
        return torch.eye(rows.shape[1])
    start = torch.randn(rows.shape[1], _MOST_AXES, generator=torch.Generator().manual_seed(0))
    return torch.linalg.qr(rows.T @ (rows @ start)).Q


def _fit(
    rows: Tensor, own: Tensor, before: Tensor, values: int, keys: int
) -> tuple[list[Tensor], list[Tensor]]:
    """Codes of a token and of the one before, from features [N, K * H] and embeddings [N, H].

    Returns the maps to the two codes from an embedding, and then those from the features.
    """
    gram = (rows.T @ rows).double()
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    fitted = torch.linalg.solve(gram, (rows.T @ torch.cat((own, before), 1)).double())
    to_own, to_before = fitted.chunk(2, 1)
    spread, axes = _axes((own.T @ own).double())
    written = axes[:, -values:]
    # Of the whitened embedding, match on the directions in which the token before is best known.
    whiten = axes * (spread + 0.1 * spread.mean()).rsqrt()
    known = to_before @ whiten
    matched = whiten @ _axes(known.T @ gram @ known)[1][:, -keys:]
    matched /= matched.norm(dim=0).mean()
    from_features = to_own @ written, to_before @ matched
    return [written.float(), matched.float()], [one.float() for one in from_features]


def _axes(symmetric: Tensor) -> tuple[Tensor, Tensor]:
    """Eigenvalues, and eigenvectors whose signs do not depend on how the features were rounded."""
    spread, axes = torch.linalg.eigh(symmetric)
    return spread, axes * axes.sum(0).sign()


def _slow_channels(spec: DrafterSpec) -> Tensor:
    slow = (channel_turns(spec) < _FASTEST_TURN).repeat(2).nonzero()[:, 0]
    return slow[: spec.hidden_size // 8]


def _rms(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
