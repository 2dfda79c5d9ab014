"""This module shows images to a target, through the target's own processor."""

import functools
import inspect
import re
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from asyncdflash.data.read import images
from asyncdflash.data.read.row import Malformed
from asyncdflash.errors import InputError, first_line

_IMAGE_ALONE = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "a"}]}]


class Sight:
    """A sight makes an image's tokens and pixels. Most runs meet none, so it loads only then."""

    def __init__(self, load: Callable[[], Any], token: int) -> None:
        """`load` returns the processor. The model puts an image where it finds the `token`."""
        self._token = token
        self._load, self._lock = load, threading.RLock()  # A tokenizer serves one thread at a time.
        self._expansion = functools.lru_cache(4096)(self._expand)

    def __reduce__(self) -> tuple[Any, ...]:
        """Stay behind when a template goes to a child that tokenises, which gets no images."""
        return type(None), ()

    @functools.cached_property
    def _processor(self) -> Any:
        return self._load()

    @functools.cached_property
    def placeholder(self) -> str:
        """The token that the chat template writes for an image, which the processor expands."""
        with self._lock:
            processor, tokenizer = self._processor, self._processor.tokenizer
            try:
                text = tokenizer.apply_chat_template(_IMAGE_ALONE, tokenize=False)
            except Exception as error:  # A template is a program, and may raise anything.
                text = first_line(error)
        if (token := str(processor.image_token)) in text:
            return token
        raise InputError(
            f"the chat template of {tokenizer.name_or_path} has no place for an image. Give it the "
            "template that it is served with, or use the text alone with --set data.images=false"
        )

    def spelled(self, marker: re.Match[str]) -> str:
        """The text of an image's tokens. It follows from the size, which may be `Malformed`."""
        return self._expansion(int(marker[2]), int(marker[3]))[0]

    def signed(self, tokens: list[int], markers: Sequence[re.Match[str]]) -> list[int]:
        """Put the images' own placeholders into the tokens of a text that has them `spelled`."""
        own = iter(
            token
            for one in markers
            for token in images.placeholders(one[1], self._expansion(int(one[2]), int(one[3]))[1])
        )
        return [next(own, token) if token == self._token else token for token in tokens]

    def collapsed(self, tokens: NDArray[Any]) -> list[int]:
        """The tokens with each image as the one placeholder that a server's own processor takes."""
        kept, done = [], 0
        for key in images.keys_in(tokens):
            whole = self._processed([images.picture(key)])["input_ids"][0].tolist()
            start = done + int(images.are_images(tokens[done:]).argmax()) - whole.index(self._token)
            placeholder = self._processor.tokenizer.convert_tokens_to_ids(self.placeholder)
            kept += [*tokens[done:start].tolist(), placeholder]
            done = start + len(whole)
        return kept + tokens[done:].tolist()

    def inputs(self, model: Any, tokens: Sequence[int] | NDArray[Any]) -> dict[str, Any]:
        """The arguments with which a model reads these tokens from their start, with images."""
        shown = torch.from_numpy(images.are_images(tokens))[None]
        found = self._processed([*map(images.picture, images.keys_in(tokens))])
        found |= {name: shown.long() for name in found if name.endswith("token_type_ids")}
        found["input_ids"] = torch.tensor(np.asarray(tokens)[None]).long()
        found["input_ids"][shown] = self._token
        found["position_ids"] = torch.arange(len(tokens))[None]
        # Multimodal RoPE gives an image fewer positions than tokens. The model would keep that
        # difference as its own state, which threads cannot share.
        if holder := next((one for one in model.modules() if hasattr(one, "get_rope_index")), None):
            wanted = inspect.signature(holder.get_rope_index).parameters
            given = {name: value for name, value in found.items() if name in wanted}
            found["position_ids"] = holder.get_rope_index(**given)[0]
        table = model.get_input_embeddings().weight
        return {
            name: value.to(table.device, table.dtype if value.is_floating_point() else None)
            for name, value in found.items()
        }

    def _processed(self, pictures: list[Image.Image]) -> dict[str, Any]:
        text, options = self.placeholder * len(pictures), {"add_special_tokens": False}
        with self._lock:
            found = self._processor(text=[text], images=[pictures], return_tensors="pt", **options)
        return {name: value for name, value in found.items() if name != "attention_mask"}

    def _expand(self, width: int, height: int) -> tuple[str, int]:
        try:
            tokens = self._processed([Image.new("RGB", (width, height))])["input_ids"][0].tolist()
        except ValueError as error:
            raise Malformed(f"the processor refuses its image ({first_line(error)})") from None
        if (count := tokens.count(self._token)) < images.FEWEST_TOKENS:
            raise Malformed(f"its image of {width} by {height} pixels is too small")
        decode = self._processor.tokenizer.decode
        return decode(tokens, clean_up_tokenization_spaces=False), count
