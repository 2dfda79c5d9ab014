"""A target may span several devices, written `cuda:0+cuda:1`. This decides what goes where."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from asyncdflash.model.target.features import decoder_layers

UNLOADED = "disk"  # accelerate leaves these in their files, and reads them only if they are run


def devices_of(place: str) -> list[str]:
    """Return the devices that a place such as `cuda:0+cuda:1` names."""
    return place.split("+")


def device_map(model: Any, devices: Sequence[str], depth: int | None) -> dict[str, str]:
    """Give each device a run of layers, so that all hold about as many parameters.

    All other modules go on the first device, which therefore takes fewer layers. Layers from
    `depth` on, which training does not need, are not loaded.
    """
    layers = decoder_layers(model)
    path = next(name for name, module in model.named_modules() if module is layers).split(".")
    places = {}
    for level, step in enumerate(path):
        holder = model.get_submodule(".".join(path[:level]))
        own = (*holder.named_parameters(recurse=False), *holder.named_buffers(recurse=False))
        for name, _ in (*holder.named_children(), *own):
            if name != step:
                places[".".join([*path[:level], name])] = devices[0]
    before = _size(model) - _size(layers)
    total = before + _size(layers[:depth])
    for index, layer in enumerate(layers):
        middle, before = before + _size(layer) // 2, before + _size(layer)
        needed = depth is None or index < depth
        name = ".".join([*path, str(index)])
        places[name] = devices[middle * len(devices) // total] if needed else UNLOADED
    return places


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
