"""Reads only the ends of a target, for a run in which vLLM holds the layers between them."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import torch
from torch import Tensor, nn

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.files import utf8_name
from asyncdflash.model.target.features import decoder_of
from asyncdflash.model.target.pretrained import empty_model
from asyncdflash.model.target.source import files_of, locate, stored_tensors

_INSIDE = re.compile(r".*(\.\d+\.|\bmtp).*")  # a layer, or a model's own drafter
_LAST_NORM = re.compile(r"(final_|embedding_)?(layer_?)?norm(_f)?|ln_f")
_OTHER_NAMES = {"embed_tokens": ("embed",), "lm_head": ("head", "embed_out")}  # in some files
_PLAIN = ("F32", "F16", "BF16")


@dataclass(frozen=True)
class Tables:
    """A target's embedding and head, each [V, H], and the norm that comes before the head."""

    embedding: Tensor
    head: Tensor
    norm: nn.Module


def load_tables(target: TargetConfig, config: Any, dtype: torch.dtype) -> Tables:
    """Read them onto the host, whatever form the layers are stored in."""
    model = empty_model(config, torch.device("meta"), dtype, target.trust_remote_code)
    names = {id(weight): name for name, weight in model.named_parameters()}
    stored = {
        name: (path, tensor)
        for path in files_of(locate(target).base)
        for name, tensor in stored_tensors([path]).items()
        if not _INSIDE.fullmatch(name) and tensor.dtype in _PLAIN
    }

    def read(like: Tensor, name: str = "", otherwise: Tensor | None = None) -> Tensor:
        """Files may nest a module otherwise than transformers does, so the end of a name counts."""
        name = name or names[id(like)]
        module, part = f".{name}".split(".")[-2:]
        endings = tuple(f".{one}.{part}" for one in (module, *_OTHER_NAMES.get(module, ())))
        found = [
            key
            for key, (_, tensor) in stored.items()
            if f".{key}".endswith(endings) and tensor.shape == list(like.shape)
        ]
        if not found and otherwise is not None:
            return otherwise
        if not found:
            raise InputError(
                f"target.model: the safetensors files of {target.model} have no unquantised "
                f"{name}, which a drafter borrows. Train on the checkpoint that it was made from"
            )
        key = min(found, key=lambda key: len({*key.split(".")} ^ {*name.split(".")}))
        return _tensor(stored[key][0], key).to(dtype)

    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    rows = read(embedding)
    tied = head is embedding  # Even so, a head that the files hold is the one that is served.
    parts = decoder_of(model)[0].named_children()
    norm = next((one for name, one in parts if _LAST_NORM.fullmatch(name)), nn.Identity())
    norm.load_state_dict({key: read(one) for key, one in norm.named_parameters()}, assign=True)
    return Tables(rows, read(head, "lm_head.weight", rows) if tied else read(head), norm)


def _tensor(path: Path, key: str) -> Tensor:
    with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
        return file.get_tensor(key)
