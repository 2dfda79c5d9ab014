"""This module decides how a quantised checkpoint is read, and what its weights then take.

FP8 and compressed-tensors weights are expanded as they load, which gives an ordinary model with the
rounded weights. Activations are not rounded. Other forms stay packed, in their library's layers.

Fetched code needs the network, and a bundle's key cannot cover it. So it runs only for a
checkpoint that asks for it, and only with `target.trust_remote_code`.
"""

import functools
import importlib.util
import logging
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from asyncdflash.errors import InputError
from asyncdflash.files import utf8_name
from asyncdflash.model.target.source import CONFIG, Source, Stored

log = logging.getLogger(__name__)

_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO")
_BLOCK = [128, 128]
_SCALES = ("weight_scale", "weight_scale_inv", "scale", "qscale_weight")
_BITS = {"fp8": 8, "mxfp8": 8, "fbgemm_fp8": 8, "eetq": 8, "mxfp4": 4, "nvfp4": 4}

# The quantisations that transformers runs with hub kernels, and whether it can expand them instead.
_CAN_EXPAND = {"fp8": True, "mxfp8": True, "mxfp4": True, "nvfp4": False, "eetq": False}
# Our notes among a config's quantisation settings, which matter only if transformers is to load it.
_REFUSAL, _WARNING = "asyncdflash_refusal", "asyncdflash_warning"
_CONSENT = "pass --set target.trust_remote_code=true to fetch and run them"


def settings_of(config: Any) -> dict[str, Any]:
    """Return a config's own table of quantisation settings, which is empty if it has none."""
    holders = (config, config.get_text_config())
    return next(filter(None, (getattr(one, "quantization_config", None) for one in holders)), {})


def recognise(config: Any, source: Source) -> None:
    """Put the config's quantisation in a form that transformers reads, or note that it cannot."""
    # Older releases of ModelOpt describe the checkpoint only in this file.
    beside = source.json("hf_quant_config.json").get("quantization", {})
    if not (settings := settings_of(config) or beside):
        return
    method = settings.get("quant_method") or ""
    algorithm = settings.get("quant_algo") or settings.get("quantization", beside).get("quant_algo")
    if algorithm and (not method or method.startswith("modelopt")):
        config.quantization_config = {"quant_method": "fp8", "dequantize": True}
        if algorithm not in _MODELOPT_FP8:
            config.quantization_config = {"bits": 4 if "4" in algorithm else 8}
            _refuse(config, source, f"ModelOpt's {algorithm}")
    elif method == "compressed-tensors":
        if settings.get("transform_config"):
            _refuse(config, source, "compressed-tensors' rotations (transform_config)")
        # transformers expands every layer by one scheme, so it cannot be left to expand a mix.
        settings["dequantize"] = len(settings.get("config_groups") or ()) == 1
        settings["kv_cache_scheme"] = None
    elif not (settings.get("load_in_4bit") or settings.get("load_in_8bit")):
        from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

        if method not in AUTO_QUANTIZER_MAPPING:
            _refuse(config, source, method or f"a method with no name ({', '.join(settings)})")


def _refuse(config: Any, source: Source, method: str) -> None:
    config.quantization_config = settings_of(config) | {
        _REFUSAL: f"target.model: {source.name} is quantised with {method}, which transformers "
        "cannot read. `train` and `generate` can run it on GPUs where vLLM is installed. Otherwise "
        "name the checkpoint that it was made from; a drafter fits both"
    }


def refusal(config: Any) -> str | None:
    """Say why transformers cannot read these weights, if it cannot."""
    return settings_of(config).get(_REFUSAL)


def require_readable(config: Any) -> None:
    """Refuse weights that transformers cannot read, and warn once if it must expand them."""
    if why := refusal(config):
        raise InputError(why)
    if warning := settings_of(config).pop(_WARNING, None):
        _say_once(warning)


def needs_vllm(config: Any) -> str | None:
    """Say why vLLM, which runs weights as they are stored, suits these better, if it does."""
    settings = settings_of(config)
    if refusal(config):
        return "transformers cannot read its weights"
    unpacked = settings.get("dequantize") or settings.get("quant_method") == "compressed-tensors"
    return "transformers would expand its weights" if unpacked else None


def require_library(config: Any, name: str) -> None:
    """Refuse a checkpoint whose library is one of our extras, and is not installed."""
    method = settings_of(config).get("quant_method")
    known = method in ("compressed-tensors", "bitsandbytes")
    if known and not importlib.util.find_spec(str(method).replace("-", "_")):
        raise InputError(
            f"target.model: reading {name} needs {method}. Install the `quantised` extra, or: "
            f"pip install {method}"
        )


def expand_for(config: Any, capability: tuple[int, int]) -> None:
    """Note in the config that transformers expands FP8 on a device with no arithmetic for it.

    `capability` is the GPU's compute capability, or (0, 0) for the CPU.
    """
    settings = settings_of(config)
    least = {"fp8": (8, 9), "mxfp8": (8, 9), "mxfp4": (7, 5)}.get(settings.get("quant_method", ""))
    if least and capability < least:
        settings["dequantize"] = True


def stays_packed(config: Any) -> bool:
    """Tell whether the loaded model has its library's layers in place of plain ones."""
    return bool(settings := settings_of(config)) and not settings.get("dequantize")


def bytes_per_weight(config: Any, dtype: torch.dtype) -> float:
    """Return what a weight of the loaded layers takes."""
    unpacked = settings_of(config).get("quant_method") == "compressed-tensors"
    packed = stays_packed(config) and not unpacked
    return stored_bytes_per_weight(config, dtype) if packed else dtype.itemsize


def stored_bytes_per_weight(config: Any, dtype: torch.dtype) -> float:
    """Return what a weight of the layers takes on disk. An unknown form counts as `dtype`."""
    settings = settings_of(config)
    by_flag = 4 if settings.get("load_in_4bit") else 8 if settings.get("load_in_8bit") else None
    groups = (settings.get("config_groups") or {}).values()
    by_group = max(((one.get("weights") or {}).get("num_bits", 0) for one in groups), default=0)
    by_method = _BITS.get(settings.get("quant_method", ""))
    bits = by_flag or by_group or settings.get("bits") or by_method
    return bits / 8 + 0.05 if bits else dtype.itemsize  # with the scales


def unscaled(tensors: Mapping[str, Stored]) -> list[str]:
    """List the scales that a checkpoint's FP8 weights lack. transformers would take them as 1."""
    owners = (
        name.removesuffix("weight")
        for name, tensor in tensors.items()
        if name.endswith(".weight") and tensor.dtype.startswith("F8")
    )
    return [f"{own}weight_scale" for own in owners if all(own + s not in tensors for s in _SCALES)]


def fp8_tensors(paths: Iterable[Path], config: Any) -> dict[str, Tensor]:
    """Map an FP8 checkpoint into memory, with each scale as a grid that divides its weight evenly.

    That is the form that transformers expands. ModelOpt has other names and shapes for its scales,
    and a block-scaled weight may end in part of a block.
    """
    tensors: dict[str, Tensor] = {}
    for path in paths:
        with utf8_name(path) as readable:
            tensors |= safetensors.torch.load_file(readable)
    block = settings_of(config).get("weight_block_size") or _BLOCK
    for name in [name for name in tensors if name.endswith((".weight_scale", ".weight_scale_inv"))]:
        owner = name.rpartition(".")[0]
        weight = tensors.get(f"{owner}.weight")
        if weight is None or weight.ndim != 2 or weight.dtype != torch.float8_e4m3fn:
            continue
        scale = tensors.pop(name)
        scale = scale.reshape(len(scale) if scale.ndim else 1, -1)
        for axis, (size, step) in enumerate(zip(weight.shape, block, strict=True)):
            if size % step and 1 < scale.shape[axis] == math.ceil(size / step):
                unit = math.gcd(size, step)
                scale = scale.index_select(axis, torch.arange(0, size, unit) // step)
        tensors[f"{owner}.weight_scale_inv"] = scale
    return tensors


def unpack(model: Any, packed: bool) -> None:
    """Leave compressed-tensors' layers expanded, and rounding no activation.

    For those that are still `packed`, its own hook would wait for a call of the whole model.
    """
    if any(hasattr(layer, "quantization_scheme") for layer in model.modules()):
        from compressed_tensors.quantization import disable_quantization

        if packed:
            model.hf_quantizer.compressor.decompress_model(model)
        model.apply(disable_quantization)


@torch.no_grad()
def expand_tables(model: Any, dtype: torch.dtype) -> None:
    """Give the model a plain head and embedding, whose weights a drafter can borrow."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not (isinstance(embedding, nn.Embedding) and embedding.weight.dtype.itemsize > 1):
        raise InputError(
            f"target.model: its embedding stays quantised ({type(embedding).__name__}), so a "
            "drafter cannot borrow it. Train on the checkpoint that it was made from"
        )
    if type(head) is not nn.Linear:
        # Whatever its form, a linear layer gives its own weights for the identity.
        width, device = embedding.weight.shape[1], embedding.weight.device
        identity = torch.eye(width, dtype=dtype, device=device)
        bias = head(torch.zeros_like(identity[:2]))[0]
        plain = nn.Linear(width, len(bias), bias=bool(bias.any()), device="meta")
        plain.weight = nn.Parameter((head(identity) - bias).T.contiguous())
        plain.bias = nn.Parameter(bias) if bias.any() else plain.bias
        model.set_output_embeddings(plain)


def keep_local(config: Any, name: str) -> None:
    """Change the config of the target `name`, so that loading it fetches no code."""
    # A config may name a hub kernel here, or flash attention, which falls back to one.
    config._attn_implementation = config._experts_implementation = None
    quantisation = settings_of(config)
    method = quantisation.get("quant_method")
    if method not in _CAN_EXPAND or quantisation.get("dequantize"):
        return
    if not _CAN_EXPAND[method]:
        quantisation[_REFUSAL] = (
            f"target.model: the {method} weights of {name} run only in vLLM, or with kernels from "
            f"the hub; {_CONSENT}, or use a checkpoint that is not quantised"
        )
        return
    quantisation["dequantize"] = True
    quantisation[_WARNING] = (
        f"the {method} weights of {name} are expanded as they load, which takes more memory. "
        f"Keeping them as they are needs kernels from the hub: {_CONSENT}"
    )


def as_if_trusted(config: Any, source: Source) -> bool:
    """Undo the expansion that `keep_local` asked for, and tell whether there was one.

    This is for planning: loading the config with trust could run the target's own code.
    """
    values = source.json(CONFIG)
    stored = {**values.get("text_config", {}), **values}.get("quantization_config") or {}
    expanded = stored.get("quant_method") in _CAN_EXPAND and not stored.get("dequantize")
    return expanded and settings_of(config).pop("dequantize", False)


def note_missing_fla(config: Any) -> None:
    """Warn once if a hybrid target lacks flash-linear-attention, which transformers would use."""
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if "linear_attention" in layer_types and not importlib.util.find_spec("fla"):
        _say_once(
            "flash-linear-attention is not installed, so the target's linear-attention layers "
            "take many more GPU launches, and the GPU will wait for the host. "
            "Install the `hybrid` extra, or: pip install flash-linear-attention"
        )


def remove_switches(layers: nn.Module) -> None:
    """Take off the wrappers with which the `kernels` package would swap in its own functions.

    They write to a global at each call. Compiled, that leaves the global set, and takes a second
    graph.
    """
    for kind in {type(module) for module in layers.modules()}:
        forward: Any = kind.forward
        if getattr(forward, "__globals__", {}).get("__name__", "").startswith("kernels."):
            kind.forward = getattr(forward, "__wrapped__", forward)


@functools.cache
def _say_once(text: str) -> None:
    log.warning("%s", text)
