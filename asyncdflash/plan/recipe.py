"""The recipe: a run's config with the defaults that follow from its target filled in.

The defaults are the paper's sizes, scaled down for small targets.
"""

import dataclasses
import math
from typing import Any

from pydantic import Field, InstanceOf

from asyncdflash.config import Config
from asyncdflash.config.schema import (
    DEFAULT_KIND,
    DataConfig,
    DrafterConfig,
    LossName,
    ObjectiveName,
    TrainConfig,
)
from asyncdflash.data.steps import Mix, Steps
from asyncdflash.data.store.tokenise import TokenStore, default_max_length
from asyncdflash.errors import InputError
from asyncdflash.model.drafter.folder import check_fits, find_drafter
from asyncdflash.model.drafter.kind import Kind
from asyncdflash.model.drafter.kinds import KINDS
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.drafter.spec import DrafterSpec, drafter_rope
from asyncdflash.model.target.features import LAST
from asyncdflash.model.target.spec import TargetSpec

_SMALL_HIDDEN_SIZE = 1024
_GROWING_SHARE = 0.8  # of the steps, after which the blocks are whole
_SMALL_RATES = {"adamw": 5e-4, "muon": 5e-3}


class _Data(DataConfig):
    max_length: int


class _Train(TrainConfig):
    step_tokens: int
    anchors: int
    objective: ObjectiveName
    loss: LossName
    gamma: float
    keep_features_gb: float
    lr: float


class Recipe(Config):
    """The one value that holds a run's settings, as training reads them and as the run stores them.

    The planner adds the keys that follow from the machine.
    """

    data: _Data
    train: _Train
    # These two follow from the keys and the target, and are not stored.
    spec: InstanceOf[DrafterSpec] = Field(exclude=True)
    objective: InstanceOf[Objective] = Field(exclude=True)

    @property
    def ahead(self) -> int:
        """How far past an anchor the target reads. It is 0 unless its logits are needed."""
        return self.spec.drafted if self.objective.soft or self.spec.kind.reads_target else 0

    @property
    def tapped(self) -> tuple[int, ...]:
        """The target's layers whose outputs are taken, perhaps with its last hidden state."""
        return (*self.spec.target_layers, LAST) if self.ahead else self.spec.target_layers

    @property
    def depth(self) -> int:
        """How many of the target's layers run."""
        return self.spec.target_depth if self.ahead else max(self.spec.target_layers) + 1

    @property
    def slots_per_token(self) -> float:
        """How many slots a conversation of the greatest length has for each of its tokens."""
        return min(self.train.anchors / self.data.max_length, 1) * self.spec.block_size

    def steps_over(self, store: TokenStore, trained: int, mix: Mix | None = None) -> Steps:
        """The steps of a run on the first `trained` sequences of this store."""
        return Steps(
            store,
            trained,
            seed=self.seed,
            step_tokens=self.train.step_tokens,
            anchors=self.train.anchors,
            steps=self.train.steps,
            epochs=self.train.epochs,
            mix=mix,
        )

    def missing_slots(self, step: int, total: int) -> int:
        """How many slots the blocks of this step lack. They grow evenly from `first_block_size`."""
        whole = self.spec.block_size
        left = max(0.0, 1 - (step - 1) / (_GROWING_SHARE * total))
        return round((whole - (self.train.first_block_size or whole)) * left) if step < total else 0


def recipe_for(config: Config, model_config: Any) -> Recipe:
    """Fill in the defaults for this target.

    The mask token is still 0 unless the config names one: choosing it takes the target's weights.
    """
    target = TargetSpec.of(model_config)
    small = target.hidden_size < _SMALL_HIDDEN_SIZE
    spec = (_warm_start if config.drafter.init else _fresh)(config, target, small)
    temperature = config.serve.temperature
    # Servers apply these only to a DFlash 2. To a greedy DFlash they make no difference.
    if not spec.kind.shaped or (temperature and not spec.kind.shapes(spec)):
        spec = dataclasses.replace(spec, logit_multiplier=1.0, logit_cap=None)
    optimizer = config.train.optimizer or ("muon" if small else "adamw")
    _check_savings(config.train, spec, optimizer)
    rate = _SMALL_RATES[optimizer] if small else 6e-4
    max_length = config.data.max_length or default_max_length(model_config)
    config = config.with_defaults(
        drafter=_as_keys(spec) | ({} if config.drafter.init else {"mask_token_id": None}),
        data={"max_length": max_length},
        train={
            "epochs": None if config.train.steps else 3 if small else 6,
            "step_tokens": 1536 if small else 32768,
            "anchors": 32 if small else 512,
            "lr": rate / 4 if config.drafter.init else rate,
            "objective": "lk" if temperature else "ce",
            "loss": "dpace",
            "vocabulary": "seen" if small else "full",
            "optimizer": optimizer,
            "keep_features_gb": 8.0 if small else 0.0,
            "gamma": _gamma(spec.block_size),
        },
    )
    data, train = _Data(**dict(config.data)), _Train(**dict(config.train))
    shaping = target.logit_multiplier, target.logit_cap
    objective = Objective(train.loss, train.gamma, spec.drafted + 1, train.objective, shaping)
    tables = dict(config.changed(data=data, train=train))
    return Recipe(**tables, spec=spec, objective=objective)


def _check_savings(train: TrainConfig, spec: DrafterSpec, optimizer: str) -> None:
    if train.muon_rows and optimizer != "muon":
        raise InputError('train.muon_rows needs train.optimizer = "muon"; set that, or unset it')
    if (first := train.first_block_size or spec.block_size) > spec.block_size:
        raise InputError(
            f"train.first_block_size is {first}; lower it to the block size, {spec.block_size}"
        )
    if dataclasses.replace(spec, block_size=first).shapes() != spec.shapes():
        raise InputError(f"a {spec.kind.title}'s block cannot grow; unset train.first_block_size")


def _gamma(block_size: int) -> float:
    """The authors' 7, 5 and 4 for blocks of 16, 10 and 8, and the lines through them."""
    return block_size / 2 if block_size <= 10 else 5 + (block_size - 10) / 3


def _fresh(config: Config, target: TargetSpec, small: bool) -> DrafterSpec:
    asked = config.drafter
    layers = asked.layers or (2 if small else 5)
    block_size = asked.block_size or (8 if small else 16)
    ids = asked.target_layers or _spread(max(layers, 4), target.layers)
    if ids != sorted(set(ids)) or ids[-1] > target.layers - 2 or target.layers < 2:
        raise InputError(
            f"drafter.target_layers = {ids}: list ascending, distinct layers from 0 to "
            f"{target.layers - 2}. The target has {target.layers}, and the last cannot be used"
        )
    if (asked.mask_token_id or 0) >= target.vocab_size:
        raise InputError(
            f"drafter.mask_token_id must be under the vocabulary's {target.vocab_size}"
        )
    if target.model_type == "deepseek_v4":
        # Its own heads are too wide for flex attention, and its MLP's size is one expert's.
        heads = max(1, target.hidden_size // 128)
        target = dataclasses.replace(
            target,
            heads=heads,
            kv_heads=math.gcd(heads, 8),
            head_dim=min(target.head_dim, 128),
            mlp_size=3 * target.hidden_size,
        )
    return DrafterSpec(
        layers=layers,
        block_size=block_size,
        target_layers=tuple(ids),
        target_depth=target.layers,
        hidden_size=target.hidden_size,
        vocab_size=target.vocab_size,
        heads=target.heads,
        kv_heads=target.kv_heads,
        head_dim=target.head_dim,
        mlp_size=asked.mlp_size or target.mlp_size,
        norm_eps=target.norm_eps,
        max_positions=target.max_positions,
        rope=drafter_rope(target.rope),
        logit_multiplier=target.logit_multiplier,
        logit_cap=target.logit_cap,
        windows=_windows(config, layers, block_size),
        mask_token_id=asked.mask_token_id or 0,
        kind=_kind(asked, DEFAULT_KIND, target, small),
    )


def _kind(asked: DrafterConfig, otherwise: str, target: TargetSpec, small: bool) -> Kind:
    kind = KINDS[asked.kind or otherwise]
    for other in KINDS.values():
        for key in other.keys:
            if getattr(asked, key) is not None and key not in kind.keys:
                raise InputError(f'drafter.{key} needs drafter.kind = "{other.name}"')
    return kind.sized(asked, target.hidden_size, small)


def _spread(count: int, depth: int) -> list[int]:
    """Evenly from layer 1 to the third from last, as far as a shallow target allows."""
    low, high = (1, depth - 3) if depth >= 6 else (0, max(0, depth - 2))
    return sorted({round(low + i * (high - low) / (count - 1)) for i in range(count)})


def _windows(config: Config, layers: int, block_size: int) -> tuple[int | None, ...]:
    window, sliding = config.drafter.sliding_window, config.drafter.sliding_layers
    if sliding and not window:
        raise InputError("drafter.sliding_layers needs drafter.sliding_window")
    if (window or math.inf) <= block_size:
        raise InputError(f"drafter.sliding_window must be over the block size, {block_size}")
    if max(sliding or [0]) >= layers:
        raise InputError(f"drafter.sliding_layers: the drafter's layers are 0 to {layers - 1}")
    return tuple(window if sliding is None or i in sliding else None for i in range(layers))


def _as_keys(spec: DrafterSpec) -> dict[str, Any]:
    sliding = [index for index, window in enumerate(spec.windows) if window]
    return {
        "kind": spec.kind.name,
        "layers": spec.layers,
        "block_size": spec.block_size,
        "target_layers": list(spec.target_layers),
        "mlp_size": spec.mlp_size,
        **{key: getattr(spec.kind, key) for key in spec.kind.keys},
        "mask_token_id": spec.mask_token_id,
        "sliding_window": spec.windows[sliding[0]] if sliding else None,
        "sliding_layers": sliding or None,
    }


def _warm_start(config: Config, target: TargetSpec, small: bool) -> DrafterSpec:
    _, spec, _ = find_drafter(str(config.drafter.init), adapt=True)
    check_fits(spec, target)
    resized = dataclasses.replace(spec, block_size=config.drafter.block_size or spec.block_size)
    spec = dataclasses.replace(
        resized if resized.shapes() == spec.shapes() else spec,
        target_depth=target.layers,
        logit_multiplier=target.logit_multiplier,
        logit_cap=target.logit_cap,
    )
    if not spec.kind.shapes(spec):  # The backbone alone can grow into any kind.
        spec = dataclasses.replace(spec, kind=_kind(config.drafter, spec.kind.name, target, small))
    for key, found in _as_keys(spec).items():
        if (asked := getattr(config.drafter, key)) not in (None, found):
            raise InputError(
                f"drafter.{key} is {asked} here and {found} in drafter.init; leave the key unset"
            )
    return spec


def mask_token_candidates(tokenizer: Any, vocab_size: int) -> list[int]:
    """Rows of the embedding that text never uses, the best first, then the rarest ordinary ones."""
    in_use = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.unk_token_id}
    template = str(tokenizer.chat_template)
    special = [
        index
        for index, token in sorted(tokenizer.added_tokens_decoder.items(), reverse=True)
        if token.special and index not in in_use and token.content not in template
    ]
    spare = range(len(tokenizer), vocab_size)[:16]
    rare = range(min(len(tokenizer), vocab_size))[:-1024:-1]
    ordered = (tokenizer.mask_token_id, *special, *spare, *rare)
    return [index for index in ordered if index is not None and index < vocab_size]
