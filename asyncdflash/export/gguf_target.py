"""The target's GGUF file, from which a drafter's file takes its tokenizer."""

import logging
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from asyncdflash.base.errors import InputError, first_line
from asyncdflash.config import TargetConfig
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.model.target.pretrained import load_tokenizer

_TOKENS = "tokenizer.ggml.tokens"

log = logging.getLogger(__name__)


class TargetFile:
    """A target's GGUF file, opened for reading."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._reader = gguf.GGUFReader(path)
        except (OSError, ValueError, IndexError, KeyError) as error:
            raise InputError(
                f"--target-gguf: cannot read {path} ({first_line(error)}); name a whole GGUF "
                "file of the target, in f16 or a common quantisation"
            ) from None
        self._fields = self._reader.fields
        if _TOKENS not in self._fields or self.size("target_layers"):
            raise InputError(
                f"--target-gguf: {path} is not a target with a tokenizer. Name the file that "
                "llama-server gets as --model, which is the first if the model is split"
            )

    def size(self, key: str) -> Any:
        """The value of one of the architecture's keys, or 0 if the file lacks it."""
        field = self._fields.get(f"{self._fields['general.architecture'].contents()}.{key}")
        return field.contents() if field else 0

    def check_fits(self, drafter: Saved) -> None:
        """Refuse a file whose sizes or tokens are not those of the drafter's target."""
        spec, layers = drafter.spec, self.size("block_count") - self.size("nextn_predict_layers")
        pairs = {
            "width": (self.size("embedding_length"), spec.hidden_size),
            "number of layers": (layers, spec.target_depth or layers),
            "vocabulary size": (len(self._fields[_TOKENS].data), spec.vocab_size),
        }
        wrong = [f"its {what} is {a}, not {b}" for what, (a, b) in pairs.items() if a != b]
        if wrong := wrong or self._other_tokens(drafter):
            raise InputError(
                f"--target-gguf: {self.path} is not this drafter's target: {'; '.join(wrong[:3])}. "
                f"Name a GGUF file of {drafter.target or 'its own target'}"
            )

    def _other_tokens(self, drafter: Saved) -> list[str]:
        try:
            if not drafter.target:
                raise InputError("the drafter does not record its target")
            named = TargetConfig.model_validate({"model": drafter.target, **drafter.target_keys})
            ours = load_tokenizer(named).get_vocab()
        except InputError as error:
            log.warning("checking only the sizes of %s, and not its tokens: %s", self.path, error)
            return []
        tokens = self._fields[_TOKENS].contents()
        types = self._fields.get("tokenizer.ggml.token_type")
        # llama.cpp's converter normalises the spelling of added tokens, and of spaces in them.
        added = {
            *np.flatnonzero(np.array(types and types.contents()) == gguf.TokenType.USER_DEFINED)
        }
        return [
            f"its token {at} is {tokens[at]!r}, not {text!r}"
            for at, text in sorted((at, text) for text, at in ours.items())
            if at < len(tokens)
            and at not in added
            and tokens[at] not in (text, text.replace("▁", " "))
        ]

    def copy_tokenizer(self, writer: Any) -> None:
        """Give a `GGUFWriter` the tokenizer's keys, but for the mask token."""
        for key, field in self._fields.items():
            if key.startswith("tokenizer.") and key != gguf.Keys.Tokenizer.MASK_ID and field.data:
                writer.add_key_value(key, field.contents(), *field.types)

    def head_rows(self, tokens: NDArray[np.int64]) -> NDArray[np.float32]:
        """These tokens' rows [N, H] of the output head, which may be the embedding."""
        tensors = {tensor.name: tensor for tensor in self._reader.tensors}
        head = tensors.get("output.weight") or tensors.get("token_embd.weight")
        if (parts := self._fields.get("split.count")) and parts.contents() > 1:
            head = tensors.get("output.weight")  # If it is not here, it may be in another part.
        if head is None or "output.scale" in tensors:
            raise InputError(
                f"--draft-vocab needs the target's output head, which is not whole in {self.path}; "
                "name a single file of the target, in f16 or a common quantisation"
            )
        return gguf.quants.dequantize(np.array(head.data[tokens]), head.tensor_type)
