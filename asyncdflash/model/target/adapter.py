"""This module reads what a PEFT adapter changes, and has peft apply it to its base model."""

import functools
import importlib.util
import re
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import nn

from asyncdflash.errors import InputError
from asyncdflash.model.target.source import (
    ADAPTER_CONFIG,
    Source,
    require_whole,
    stored_tensors,
    utf8_folder,
)

_EMBEDDING = re.compile(r".*\.(embed_tokens|embeddings|word_embeddings|wte|embed_in)\..*")
_HEAD = re.compile(r".*\.(lm_head|embed_out)\..*")
_PLAIN = re.compile(r".*\.layers\.\d+\..*\.lora_[AB]\.weight")
# When it saves whole tables, peft stores its wrappers' tensors a second time under these names.
_COPY = re.compile(r".*\.(modules_to_save|original_module|token_adapter|base_layer\.weight)\..*")
# These say where an adapter came from or how it was trained, and not what it computes.
_NOTES = ("base_model_name_or_path", "revision", "peft_version", "inference_mode", "auto_mapping")


class Adapter:
    """An adapter's settings and the shapes of its tensors, read with no need of peft."""

    def __init__(self, source: Source) -> None:
        self.source = source
        settings = source.json(ADAPTER_CONFIG)
        self.settings = {key: value for key, value in settings.items() if key not in _NOTES}
        for key in ("num_virtual_tokens", "alora_invocation_tokens", "layer_replication"):
            if settings.get(key):
                raise InputError(
                    f"target.model: the adapter {source.name} has {key}, so it changes more than "
                    "the weights, and no server runs a drafter beside it"
                )

    @functools.cached_property
    def file(self) -> Path:
        """The file of its weights, which is downloaded if need be."""
        names = "adapter_model.safetensors", "adapter_model.bin"
        if not (path := self.source.first_of(*names) or self.source.fetch(names[0])):
            raise InputError(
                f"target.model: the adapter {self.source.name} has no {names[0]}; "
                "save it again with save_pretrained"
            )
        return path

    @functools.cached_property
    def shapes(self) -> dict[str, list[int]]:
        """The shape of each of its tensors."""
        if self.file.suffix == ".safetensors":
            return {name: one.shape for name, one in stored_tensors([self.file]).items()}
        tensors = torch.load(self.file, map_location="meta", weights_only=True)
        return {name: list(tensor.shape) for name, tensor in tensors.items()}

    @property
    def vocab_size(self) -> int | None:
        """The rows of the embedding or head that it stores whole, as it does for added tokens."""
        return max((*self._rows(_EMBEDDING), *self._rows(_HEAD)), default=None)

    @property
    def is_of_the_text_model(self) -> bool:
        """Whether it names its layers as a text model does, and not as a multimodal wrapper."""
        return any(name.startswith("base_model.model.model.layers.") for name in self.shapes)

    @property
    def is_plain_lora(self) -> bool:
        """Whether it only adds low-rank products to the base's own matrices in decoder layers."""
        settings = self.settings
        # Other first values, such as PiSSA's, change the base's weights as the adapter is loaded.
        keeps_base = settings.get("init_lora_weights", True) in (True, False, "gaussian")
        special = ("alpha_pattern", "rank_pattern", "target_parameters", "use_bdlora")
        plain = keeps_base and not any(map(settings.get, special))
        return plain and settings["peft_type"] == "LORA" and all(map(_PLAIN.fullmatch, self.shapes))

    def require_peft(self) -> None:
        """Refuse the adapter if peft is not installed."""
        if not importlib.util.find_spec("peft"):
            raise InputError(
                f"target.model: {self.source.name} is an adapter, and applying it needs peft. "
                "Install the `adapters` extra, or: pip install peft"
            )

    def apply(self, model: Any, merge: bool) -> Any:
        """Return the adapted model. Quantised layers must not `merge`, which would round again."""
        import peft

        self._resize(model)
        with warnings.catch_warnings(), utf8_folder(str(self.file.parent)) as folder:
            # It warns of keys from its other releases, and of tied tables, which we untie below.
            warnings.simplefilter("ignore")
            settings = peft.PeftConfig.from_pretrained(folder)
            settings.inference_mode = True
            adapted: Any = peft.PeftModel(model, settings)
            found = adapted.load_adapter(folder, "default", torch_device="cpu")
            unread = [name for name in found.unexpected_keys if not _COPY.fullmatch(name)]
            require_whole(self.source.name, found.missing_keys, unread, model.config)
            self._untie(model)
            if merge:
                return adapted.merge_and_unload()
            model.set_input_embeddings(_merged(model.get_input_embeddings()))
            return model

    def _rows(self, table: re.Pattern[str]) -> list[int]:
        whole = (name for name in self.shapes if name.endswith(".weight") and "lora_" not in name)
        shapes = (self.shapes[name] for name in whole if table.fullmatch(name))
        return [shape[0] for shape in shapes if shape[1:] != [1]]  # bitsandbytes packs a column

    def _resize(self, model: Any) -> None:
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        if (rows := self.vocab_size) in (None, len(embedding.weight)):
            return
        shared = embedding.weight is head.weight and any(
            _EMBEDDING.fullmatch(name) or _HEAD.fullmatch(name)
            for name in self.shapes
            if not any(f".{saved}." in name for saved in self.settings.get("modules_to_save") or ())
        )
        if not (shared or self.settings.get("ensure_weight_tying")) and not (
            self._rows(_EMBEDDING) and self._rows(_HEAD)
        ):
            raise InputError(
                f"target.model: the adapter {self.source.name} has {rows:,} tokens, but lacks the "
                "embedding or the head for them; save it with save_embedding_layers=True"
            )
        model.resize_token_embeddings(rows, mean_resizing=False)

    def _untie(self, model: Any) -> None:
        """Give the head its own weights, or merging into one table would change the other too."""
        if any(_EMBEDDING.fullmatch(name) or _HEAD.fullmatch(name) for name in self.shapes):
            embedded = {one.data_ptr() for one in model.get_input_embeddings().parameters()}
            for layer in model.get_output_embeddings().modules():
                if type(layer) is nn.Linear and layer.weight.data_ptr() in embedded:
                    layer.weight = nn.Parameter(layer.weight.detach().clone())
            model.config.tie_word_embeddings = False
            model.config.get_text_config().tie_word_embeddings = False


def _merged(layer: Any) -> nn.Module:
    """Return one of peft's wrappers as the plain layer that computes the same."""
    if hasattr(layer, "unload_and_optionally_merge_module"):
        return layer.unload_and_optionally_merge_module(True, False, None)
    if hasattr(layer, "get_base_layer"):
        layer.merge()
        return layer.get_base_layer()
    return layer
