"""A drafter whose layers all slide sees only the context near its anchors, and holds no more."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.transfer import upload


def visible_positions(spec: DrafterSpec, anchors: NDArray[np.int64]) -> NDArray[np.int64]:
    """Return the positions that some layer sees from some of these ascending anchors."""
    positions = np.arange(anchors[-1])
    if None in spec.windows:
        return positions
    following = anchors[anchors.searchsorted(positions, "right")]
    return positions[following - positions < max(filter(None, spec.windows))]


def visible_features(spec: DrafterSpec, anchors: NDArray[np.int64], features: Tensor) -> Tensor:
    """Keep the visible rows of a context's features [tokens, K * H], unless that has been done."""
    positions = visible_positions(spec, anchors)
    if len(positions) == len(features):
        return features
    return features.index_select(0, upload(positions, features.device))
