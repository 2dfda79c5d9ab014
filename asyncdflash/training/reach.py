"""What a drafter needs of the target's output. One that slides sees only near its anchors."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.data.steps import Sample
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.transfer import TargetOutput, upload


def visible_positions(spec: DrafterSpec, anchors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the positions that some layer sees from some of these ascending anchors."""
    positions = np.arange(anchors[-1])
    if None in spec.windows:
        return positions
    following = anchors[anchors.searchsorted(positions, "right")]
    return positions[following - positions < max(filter(None, spec.windows))]


def needed_output(spec: DrafterSpec, sample: Sample, tapped: Tensor) -> TargetOutput:
    """Keep what is needed of features [tokens, K * H], and of a last hidden state after them."""
    width, context = len(spec.target_layers) * spec.hidden_size, len(sample.context)
    features, last = tapped[:context, :width], None
    if len(positions := visible_positions(spec, sample.anchors)) < context:
        features = features.index_select(0, upload(positions, tapped.device))
    if tapped.shape[1] > width:
        predicting = np.unique(sample.predicting(spec.drafted - sample.missing_slots))
        last = tapped[:, width:].index_select(0, upload(predicting, tapped.device))
    return TargetOutput(features, last)
