"""This module stops transformers from fetching GPU kernels from the hub, as it would by itself.

Fetched code needs the network, and a bundle's key cannot cover it. So it runs only for a
checkpoint that asks for it, and only with `target.trust_remote_code`.
"""

import functools
import importlib.util
import logging
from typing import Any

from torch import nn

from asyncdflash.base.errors import InputError
from asyncdflash.model.target.quantised import settings_of
from asyncdflash.model.target.source import CONFIG, Source

log = logging.getLogger(__name__)

# The quantisations that transformers runs with hub kernels, and whether it can expand them instead.
_CAN_EXPAND = {"fp8": True, "mxfp8": True, "mxfp4": True, "nvfp4": False, "eetq": False}
_CONSENT = "pass --set target.trust_remote_code=true to fetch and run them"


def keep_local(config: Any, name: str) -> None:
    """Change the config of the target `name`, so that loading it fetches no code."""
    # A config may name a hub kernel here, or flash attention, which falls back to one.
    config._attn_implementation = config._experts_implementation = None
    quantisation = settings_of(config)
    method = quantisation.get("quant_method")
    if method not in _CAN_EXPAND or quantisation.get("dequantize"):
        return
    if not _CAN_EXPAND[method]:
        raise InputError(
            f"target.model: the {method} weights of {name} run only with kernels from the hub; "
            f"{_CONSENT}, or use a checkpoint that is not quantised"
        )
    quantisation["dequantize"] = True
    _say_once(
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
