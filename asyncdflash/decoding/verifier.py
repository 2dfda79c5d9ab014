"""The target's side of speculative decoding: read a block, then forget its rejected end."""

import copy
from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from asyncdflash.decoding.kv_cache import Past

MOST_OWED = 32


class Verifier:
    """Keys and values can be cropped, but a recurrent state cannot.

    So after a rejection a hybrid target goes back to its state before the pass, and owes the
    accepted tokens. They are read again in front of the next block, at no extra pass.
    """

    def __init__(self, model: Any) -> None:
        self._past = Past(model)
        self._layers = self._past.cache.layers
        self._saved: dict[int, Any] = {}
        self._recurrent = []
        for index, layer in enumerate(self._layers):
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                self._recurrent.append(index)
            elif hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording()
        self._owed: list[int] = []
        self._block: list[int] = []

    def read(self, prompt: list[int]) -> Tensor:
        """The logits after the prompt, [1, V]."""
        return self._past.extend([prompt])[0]

    def verify(self, block: list[int]) -> Tensor:
        """The logits after each token of the block, [len(block), V]. `keep` must follow."""
        if len(self._owed) > MOST_OWED:
            self._past.extend([self._owed])
            self._owed = []
        self._saved = {index: copy.deepcopy(self._layers[index]) for index in self._recurrent}
        self._block = block
        return self._past.extend([self._owed + block], keep=len(block))[0]

    def keep(self, count: int) -> None:
        """Accept the first `count` tokens of the block."""
        surplus = len(self._block) - count
        if surplus and self._recurrent:
            surplus = len(self._owed) + len(self._block)
            self._owed += self._block[:count]
        else:
            self._owed = []
        self._past.length -= surplus
        for index, layer in enumerate(self._layers):
            if index not in self._saved:
                layer.crop(-surplus)
            elif surplus:
                self._layers[index] = self._saved[index]
