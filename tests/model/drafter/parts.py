"""A drafter replica and samples, with no run around them."""

import dataclasses

import numpy as np
import torch

from asyncdflash.compile.shapes import Shapes
from asyncdflash.config import load_config
from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan import recipe
from asyncdflash.training.replica import Replica, needed_output

GAMMA = 4.0


def spec_for(model_config, **drafter):
    drafter = {"kind": "dflash"} | drafter
    config = load_config(flags={f"drafter.{key}": value for key, value in drafter.items()})
    return dataclasses.replace(recipe.recipe_for(config, model_config).spec, mask_token_id=3)


def random_weights(spec):
    """Large enough, norms included, that every part of the model shows in the logits."""
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator) / 4 + (len(shape) == 1)
        for name, shape in spec.shapes().items()
    }


def replica_for(
    spec, target, sparse=False, kernels=None, checkpointing=False, most=512, loss="decay", name="ce"
):
    tables = target.get_input_embeddings().weight, target.get_output_embeddings().weight
    shapes = Shapes(most, most, sparse, vocabulary_tile=100)
    own = TargetSpec.of(target.config)
    objective = Objective(
        loss, GAMMA, spec.drafted + 1, name, (own.logit_multiplier, own.logit_cap)
    )
    replica = Replica(spec, *tables, shapes, kernels or Kernels(), objective, checkpointing)
    replica.assign(random_weights(spec))
    return replica


def random_outputs(spec, samples, last=False):
    width = spec.hidden_size * (len(spec.target_layers) + last)
    return [needed_output(spec, one, torch.randn(len(one.tokens), width)) for one in samples]


def random_sample(length, anchors, seed=0):
    """Two answers, with a gap between them that is shorter than a block."""
    random = np.random.RandomState(seed)
    supervised = np.arange(length) >= length // 4
    supervised[length // 2 : length // 2 + 2] = length < 12
    chosen = np.sort(random.permutation(possible_anchors(supervised))[:anchors])
    return Sample(random.randint(4, 260, length).astype(np.int32), supervised, chosen)
