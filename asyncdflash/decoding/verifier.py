"""The verifier is the target's side of speculative decoding."""

import copy
from typing import Any

from torch import Tensor
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from asyncdflash.config import GenerateConfig
from asyncdflash.decoding.kv_cache import KVCache
from asyncdflash.decoding.sampling import penalised, tally

MOST_PENDING = 32  # More pending tokens than this get a pass of their own.


class Verifier:
    """A verifier has the target read a block, and then forget the block's rejected end.

    Keys and values can be cropped, but a recurrent state cannot. So after a rejection a hybrid
    target goes back to its state before the pass, and the accepted tokens become pending: they
    are read again in front of the next block, at no extra pass.
    """

    def __init__(self, model: Any, options: GenerateConfig | None = None) -> None:
        """The logits that it returns have the penalties of `options`."""
        self._options = options or GenerateConfig()
        self._prompt: list[int] = []
        self._answer: list[int] = []
        self._cache = KVCache(model)
        self._layers = self._cache.inner.layers
        self._saved: dict[int, Any] = {}
        self._recurrent = []
        for index, layer in enumerate(self._layers):
            if isinstance(layer, LinearAttentionCacheLayerMixin):
                self._recurrent.append(index)
            elif hasattr(layer, "activate_past_recording"):
                layer.activate_past_recording()
        self._pending: list[int] = []
        self._block: list[int] = []

    def read(self, prompt: list[int]) -> Tensor:
        """Read the prompt, and return the logits after it, [1, V]."""
        self._prompt += prompt
        return self._penalised(self._cache.extend([prompt])[0], [[]])

    def verify(self, block: list[int]) -> Tensor:
        """Return the logits after each token of the block, [len(block), V]. `keep` must follow."""
        if len(self._pending) > MOST_PENDING:
            self._cache.extend([self._pending])
            self._pending = []
        self._saved = {index: copy.deepcopy(self._layers[index]) for index in self._recurrent}
        self._block = block
        logits = self._cache.extend([self._pending + block], keep=len(block))[0]
        return self._penalised(logits, [block[: slot + 1] for slot in range(len(block))])

    def _penalised(self, logits: Tensor, guesses: list[list[int]]) -> Tensor:
        seen = (tally(self._prompt, self._answer + guess) for guess in guesses)
        return penalised(logits, seen, self._options)

    def keep(self, count: int) -> None:
        """Accept the first `count` tokens of the block."""
        self._answer += self._block[:count]
        surplus = len(self._block) - count
        if surplus and self._recurrent:
            surplus = len(self._pending) + len(self._block)
            self._pending += self._block[:count]
        else:
            self._pending = []
        self._cache.length -= surplus
        for index, layer in enumerate(self._layers):
            if index not in self._saved:
                layer.crop(-surplus)
            elif surplus:
                self._layers[index] = self._saved[index]
