"""The recipe: a run's config, with the defaults that follow from its target, data and time.

Each default moves by degrees, from what did best in short runs on two cores to the published
recipes. Those that follow from the data come last, and no compiled code depends on them.
"""

import dataclasses
import math
from typing import Any, Self

from pydantic import Field, InstanceOf

from asyncdflash.config import Config
from asyncdflash.config.schema import DataConfig, LossName, ObjectiveName, TrainConfig
from asyncdflash.data.steps import Conversations, Mix, Steps
from asyncdflash.data.store.tokenise import default_max_length
from asyncdflash.errors import InputError
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.features import LAST
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan.origin import Started, started
from asyncdflash.plan.schedule import Leg, Schedule
from asyncdflash.plan.shape import Means, along, as_keys, shape_for

FROM_THE_DATA = ("train.step_tokens", "train.first_block_size", "train.muon_rows")
LEAST_STEP_TOKENS, MOST_STEP_TOKENS = 1024, 32768
_FEWEST_STEPS = 200  # unless the steps would then be smaller than the least
_FEWEST_ANSWERS, _SHORTEST_ANSWERS = 2048, 128  # In a short time, many answers beat long ones.
_LEAST_BLOCK, _PUBLISHED_RATE = 3, 6e-4


class _Data(DataConfig):
    max_length: int


class _Train(TrainConfig):
    anchors: int
    objective: ObjectiveName
    loss: LossName
    gamma: float
    lr: float


class Recipe(Started):
    """The one value that holds a run's settings, as training reads them and as the run stores them.

    The planner adds the keys that follow from the machine, and `for_data` the rest.
    """

    data: _Data
    train: _Train
    # These follow from the keys and the target, and are not stored.
    spec: InstanceOf[DrafterSpec] = Field(exclude=True)
    objective: InstanceOf[Objective] = Field(exclude=True)
    means: InstanceOf[Means] = Field(exclude=True)

    @property
    def ahead(self) -> int:
        """How far past an anchor the target reads. It is 0 unless its logits are needed."""
        return self.spec.drafted if self.objective.soft or self.spec.kind.reads_target else 0

    @property
    def tapped(self) -> tuple[int, ...]:
        """The target's layers whose outputs are taken, perhaps with its last hidden state."""
        return (*self.spec.target_layers, LAST) if self.ahead else self.spec.target_layers

    @property
    def by_vllm(self) -> bool:
        """Whether vLLM computes the features."""
        return self.target.engine == "vllm"

    @property
    def depth(self) -> int:
        """How many of the target's layers run."""
        whole = self.ahead or self.by_vllm
        return self.spec.target_depth if whole else max(self.spec.target_layers) + 1

    @property
    def slots_per_token(self) -> float:
        """How many slots a conversation of the greatest length has for each of its tokens."""
        return min(self.train.anchors / self.data.max_length, 1) * self.spec.block_size

    @property
    def usual_epochs(self) -> int:
        """The epochs of a run that is given no length."""
        return round(3 + 3 * self.means.scale)

    @property
    def longest_answer(self) -> float:
        """The most tokens that an answer is worth in the run's time."""
        if not self.train.minutes:
            return math.inf
        return max(_SHORTEST_ANSWERS, 2 ** int(math.log2(self.means.tokens / _FEWEST_ANSWERS)))

    def for_data(self, tokens: float, affordable: float | None = None) -> Self:
        """Fill in the rest, for data of so many tokens and time to train on `affordable` ones."""
        train, spec = self.train, self.spec
        in_all = tokens * (train.epochs or self.usual_epochs)
        if affordable is not None:
            in_all = max(1, min(in_all, affordable) if train.epochs or train.steps else affordable)
        step = min(2 * 4**self.means.scale * in_all**0.5, in_all / _FEWEST_STEPS)
        step = train.step_tokens or int(min(max(step, LEAST_STEP_TOKENS), MOST_STEP_TOKENS))
        # In a long run, the drafter would outgrow its blocks.
        first = _LEAST_BLOCK + (spec.block_size - _LEAST_BLOCK) * along(in_all, 2**20, 2**28)
        grows = _can_grow(spec) and not self.origin
        # With these rows, Muon takes at most a tenth of a step's arithmetic.
        rows = 2 ** max(6, round(math.log2(step * spec.block_size / 192)))
        return self.with_defaults(
            train={
                "step_tokens": step,
                "first_block_size": min(round(first) if grows else math.inf, spec.block_size),
                "muon_rows": rows if train.optimizer == "muon" else None,
            }
        )

    def steps_over(self, store: Conversations, trained: int, mix: Mix | None = None) -> Steps:
        """The steps of a run on the first `trained` sequences of this store."""
        train = self.train
        return Steps(
            store,
            trained,
            seed=self.seed,
            step_tokens=train.step_tokens or MOST_STEP_TOKENS,
            anchors=train.anchors,
            steps=train.steps or (None if train.epochs else 10**12),  # The clock then ends it.
            epochs=train.epochs,
            mix=mix,
        )

    def schedule(self, total: int) -> Schedule:
        """The schedule of a run that is to take this many steps."""
        return Schedule(self.train, self.spec.block_size, [Leg(0, 0, total)])


def recipe_for(config: Config, model_config: Any, on_gpus: bool = False) -> Recipe:
    """Fill in the defaults for this target.

    The mask token is still 0 unless the config names one: choosing it takes the target's weights.
    """
    target, asked = TargetSpec.of(model_config), config.train
    config = started(config, target)
    warm = bool(config.origin)
    means = Means.of(asked.minutes, target, on_gpus)
    spec, temperature = shape_for(config, target, means), config.serve.temperature
    # Servers apply these only to a DFlash 2. To a greedy DFlash they make no difference.
    if not spec.kind.shaped or (temperature and not spec.kind.shapes(spec)):
        spec = dataclasses.replace(spec, logit_multiplier=1.0, logit_cap=None)
    optimizer = asked.optimizer or "muon"
    _check_savings(asked, spec, optimizer)
    rate = _PUBLISHED_RATE
    if optimizer == "muon":  # The same step moves a wider layer's outputs further.
        rate = round(min(max(rate, 3e-3 * 576 / target.hidden_size), 5e-3), 5)
    config = config.with_defaults(
        drafter=as_keys(spec) | ({} if warm else {"mask_token_id": None}),
        data={"max_length": default_max_length(model_config)},
        train={
            "anchors": 32 * 2 ** int(4 * means.scale),
            # A drafter of the published size has learned more, and so has more to lose.
            "lr": round(rate / 4**means.scale, 5) if warm else rate,
            "lr_hold": 0.5,
            "objective": "kl" if temperature else "ce",
            "loss": "dpace",
            # A drafter that has learned every token must not forget those that this data lacks.
            "vocabulary": "full" if warm else "seen",
            "optimizer": optimizer,
            "gamma": _gamma(spec.block_size),
        },
    )
    data, train = _Data(**dict(config.data)), _Train(**dict(config.train))
    shaping = target.logit_multiplier, target.logit_cap
    objective = Objective(train.loss, train.gamma, spec.drafted + 1, train.objective, shaping)
    tables = dict(config.changed(data=data, train=train))
    recipe = Recipe(**tables, spec=spec, objective=objective, means=means)
    if train.steps or train.minutes:
        return recipe
    return recipe.with_defaults(train={"epochs": recipe.usual_epochs})


def _check_savings(train: TrainConfig, spec: DrafterSpec, optimizer: str) -> None:
    if train.muon_rows and optimizer != "muon":
        raise InputError('train.muon_rows needs train.optimizer = "muon"; set that, or unset it')
    if (first := train.first_block_size or spec.block_size) > spec.block_size:
        raise InputError(
            f"train.first_block_size is {first}; lower it to the block size, {spec.block_size}"
        )
    if first < spec.block_size and not _can_grow(spec):
        raise InputError(f"a {spec.kind.title}'s block cannot grow; unset train.first_block_size")


def _can_grow(spec: DrafterSpec) -> bool:
    return dataclasses.replace(spec, block_size=spec.block_size - 1).shapes() == spec.shapes()


def _gamma(block_size: int) -> float:
    """The authors' 7, 5 and 4 for blocks of 16, 10 and 8, and the lines through them."""
    return block_size / 2 if block_size <= 10 else 5 + (block_size - 10) / 3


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
