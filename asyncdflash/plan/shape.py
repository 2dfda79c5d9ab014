"""The drafter's shape, from the config, the target and the arithmetic that the run can afford.

No data and no timing enters, so a bundle from `warmup` serves the run. With time to spare, a target
of 2,048 channels or more gets the published shape. docs/training.md gives the rule in words.
"""

import dataclasses
import math
from typing import Any, NamedTuple, Self

from asyncdflash.config.schema import DEFAULT_KIND, DrafterConfig
from asyncdflash.errors import InputError
from asyncdflash.model.drafter.config_file import from_json
from asyncdflash.model.drafter.folder import check_fits
from asyncdflash.model.drafter.kind import Kind
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.spec import DrafterSpec, drafter_rope
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan.origin import Started

# Round figures for any GPU and any CPU, so that all machines of a kind choose alike.
_GPU_FLOPS, _CPU_FLOPS = 4e14, 1e11
_CPU_MINUTES = 10  # that a drafter is sized for if the run has no limit. A GPU then has none.
_LEAST_ATTENTION, _LEAST_MLP, _MLP_UNIT = 2048, 512, 256
# The published drafters go no wider, whatever their targets do: 32 heads of 128, with 8 KV heads.
_MOST_QUERIES, _MOST_HEAD, _MOST_KV_HEADS, _MOST_MLP = 4096, 128, 8, 18432
_MOST_CARDS = 8  # among which a server divides a drafter


def along(value: float, low: float, high: float) -> float:
    """Where a value lies between two others on a logarithmic scale, from 0 to 1."""
    return math.log(min(max(value, low), high) / low) / math.log(high / low)


class Means(NamedTuple):
    """What a run can afford."""

    tokens: float  # that the target could read in all the run's time
    width: float  # the weights of the drafter's layers, for each of the target's channels
    scale: float  # from 0 for the least drafter to 1 for the published one

    @classmethod
    def of(cls, minutes: float | None, target: TargetSpec, on_gpus: bool) -> Self:
        """The means of a run of this many minutes."""
        rate, usual = (_GPU_FLOPS, math.inf) if on_gpus else (_CPU_FLOPS, _CPU_MINUTES)
        flops = 60 * (minutes or usual) * rate
        layer = _attention(target.heads, target.kv_heads, target.head_dim) + 3 * target.mlp_size
        tokens = flops / (2 * target.layers * target.hidden_size * layer)
        scale = min(along(tokens, 2**17, 2**25), along(target.hidden_size, 256, 2048))
        # This curve joins the sizes that did best on two cores to the published ones at an hour.
        return cls(tokens, 9000 * (flops / 3e14) ** 0.4, scale)


def shape_for(config: Started, target: TargetSpec, means: Means) -> DrafterSpec:
    """The drafter of a run. Its mask token is 0 unless the config or `drafter.init` names one."""
    if config.origin:
        return _warm_start(from_json(config.origin.config), config.drafter, target, means)
    return _fresh(config.drafter, target, means)


def as_keys(spec: DrafterSpec) -> dict[str, Any]:
    """The `drafter.*` keys that give this shape."""
    sliding = [index for index, window in enumerate(spec.windows) if window]
    sizes = ("layers", "block_size", "heads", "kv_heads", "head_dim", "mlp_size", "mask_token_id")
    return {
        "kind": spec.kind.name,
        **{key: getattr(spec, key) for key in sizes},
        "target_layers": list(spec.target_layers),
        **{key: getattr(spec.kind, key) for key in spec.kind.keys},
        "sliding_window": spec.windows[sliding[0]] if sliding else None,
        "sliding_layers": sliding or None,
        "causal": spec.causal,
    }


def _fresh(asked: DrafterConfig, target: TargetSpec, means: Means) -> DrafterSpec:
    layers = asked.layers or round(2 + 3 * means.scale)
    block_size = asked.block_size or 8 + 2 * int(4 * means.scale)
    ids = asked.target_layers or _spread(max(layers, 4), target.layers, means.scale)
    if ids != sorted(set(ids)) or ids[-1] > target.layers - 2 or target.layers < 2:
        raise InputError(
            f"drafter.target_layers = {ids}: list ascending, distinct layers from 0 to "
            f"{target.layers - 2}. The target has {target.layers}, and the last cannot be used"
        )
    if (asked.mask_token_id or 0) >= target.vocab_size:
        raise InputError(
            f"drafter.mask_token_id must be under the vocabulary's {target.vocab_size}"
        )
    heads, kv_heads, head_dim, mlp_size = _widths(asked, target, means.width / layers)
    return DrafterSpec(
        layers=layers,
        block_size=block_size,
        target_layers=tuple(ids),
        target_depth=target.layers,
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        mlp_size=mlp_size,
        norm_eps=target.norm_eps,
        max_positions=target.max_positions,
        rope=drafter_rope(target.rope),
        logit_multiplier=target.logit_multiplier,
        logit_cap=target.logit_cap,
        windows=_windows(asked, layers, block_size),
        mask_token_id=asked.mask_token_id or 0,
        kind=_kind(asked, DEFAULT_KIND, target, means),
        causal=bool(asked.causal),
    )


def _usual_widths(target: TargetSpec) -> tuple[int, int, int, int]:
    """The target's heads, KV heads, head and MLP, within those of the published drafters.

    The counts of heads keep their factors of two, so a server can divide the drafter among as many
    GPUs as the target.
    """
    wide = target.head_dim > _MOST_HEAD or target.heads * target.head_dim > _MOST_QUERIES
    head_dim = _MOST_HEAD if wide else target.head_dim
    parts = max(1, target.head_dim // head_dim)  # A wider head becomes several.
    heads = min(parts * target.heads, _MOST_QUERIES // head_dim)
    kv_heads = parts * target.kv_heads
    if kv_heads > _MOST_KV_HEADS or heads % kv_heads:
        kv_heads = math.gcd(heads, _MOST_KV_HEADS)
    # An expert target's own size is one expert's, or that of a few dense layers.
    mlp = 3 * target.hidden_size if target.experts else target.mlp_size
    return heads, kv_heads, head_dim, min(mlp, _MOST_MLP)


def _widths(asked: DrafterConfig, target: TargetSpec, room: float) -> tuple[int, int, int, int]:
    """The usual attention and MLP, narrowed to about `room` weights for each channel."""
    heads, kv_heads, head_dim, mlp = _usual_widths(target)
    head_dim, most = asked.head_dim or head_dim, max(room / 2, room - 3 * mlp, _LEAST_ATTENTION)
    unit = math.lcm(asked.kv_heads or 1, math.gcd(heads, _MOST_CARDS))
    while _attention(heads, kv_heads, head_dim) > most and not heads % (2 * unit):
        heads, kv_heads = heads // 2, math.gcd(heads // 2, kv_heads)
    heads = asked.heads or heads
    kv_heads = asked.kv_heads or math.gcd(heads, kv_heads)
    if heads % kv_heads:
        raise InputError(f"drafter.kv_heads is {kv_heads}; it must divide the {heads} heads")
    if (left := (room - _attention(heads, kv_heads, head_dim)) / 3) < mlp:
        mlp = min(mlp, max(_LEAST_MLP, _MLP_UNIT * round(left / _MLP_UNIT)))
    return heads, kv_heads, head_dim, asked.mlp_size or mlp


def _attention(heads: int, kv_heads: int, head_dim: int) -> int:
    return 2 * (heads + kv_heads) * head_dim


def _kind(asked: DrafterConfig, otherwise: str, target: TargetSpec, means: Means) -> Kind:
    kind = KINDS[asked.kind or otherwise]
    for other in KINDS.values():
        for key in other.keys:
            if getattr(asked, key) is not None and key not in kind.keys:
                raise InputError(f'drafter.{key} needs drafter.kind = "{other.name}"')
    return kind.sized(asked, target.hidden_size, means.scale)


def _spread(count: int, depth: int, scale: float) -> list[int]:
    """Evenly from layer 1 to the third from last. A lesser drafter reads later ones."""
    low, high = round(1 + (1 - scale) * ((depth - 2) // 4)), round(depth - 2 - scale)
    if depth < 8:
        low, high = (1, depth - 3) if depth >= 6 else (0, max(0, depth - 2))
    return sorted({math.ceil(low + i * (high - low) / (count - 1)) for i in range(count)})


def _windows(asked: DrafterConfig, layers: int, block_size: int) -> tuple[int | None, ...]:
    window, sliding = asked.sliding_window, asked.sliding_layers
    if sliding and not window:
        raise InputError("drafter.sliding_layers needs drafter.sliding_window")
    if (window or math.inf) <= block_size:
        raise InputError(f"drafter.sliding_window must be over the block size, {block_size}")
    if max(sliding or [0]) >= layers:
        raise InputError(f"drafter.sliding_layers: the drafter's layers are 0 to {layers - 1}")
    return tuple(window if sliding is None or i in sliding else None for i in range(layers))


def _warm_start(
    spec: DrafterSpec, asked: DrafterConfig, target: TargetSpec, means: Means
) -> DrafterSpec:
    check_fits(spec, target)
    resized = dataclasses.replace(spec, block_size=asked.block_size or spec.block_size)
    fits = all(resized.block_size <= window for window in spec.windows if window)
    spec = dataclasses.replace(
        resized if fits and resized.shapes() == spec.shapes() else spec,
        causal=spec.causal if asked.causal is None else asked.causal,
        target_depth=target.layers,
        logit_multiplier=target.logit_multiplier,
        logit_cap=target.logit_cap,
    )
    if not spec.kind.shapes(spec):  # The backbone alone can grow into any kind.
        spec = dataclasses.replace(spec, kind=_kind(asked, spec.kind.name, target, means))
    for key, found in as_keys(spec).items():
        if (given := getattr(asked, key)) not in (None, found):
            raise InputError(
                f"drafter.{key} is {given} here and {found} in drafter.init; leave the key unset"
            )
    return spec
