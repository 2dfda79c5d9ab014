"""A span is a target whose layers lie on several devices, which is written `cuda:0+cuda:1`."""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from asyncdflash.model.transfer import settle

UNLOADED = "disk"  # accelerate leaves these in their files, and reads them only if they are run


def devices_of(place: str) -> list[str]:
    """Return the devices that a place such as `cuda:0+cuda:1` names."""
    return place.split("+")


def device_map(
    model: Any, layers: nn.ModuleList, devices: Sequence[str], depth: int | None
) -> dict[str, str]:
    """Give each device a run of layers, so that all hold about as many parameters.

    All other modules go on the first device, which therefore takes fewer layers. Layers from
    `depth` on, which training does not need, are not loaded.
    """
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


class Relay:
    """A relay gives each device of a span to one thread's pass at a time.

    So the passes follow each other down the span, and all its devices work at once. Left alone,
    passes that began together would share each device in turn, while the others stood idle.
    """

    def __init__(self, layers: nn.ModuleList) -> None:
        self._local = threading.local()
        stages = [(device, next(run)) for device, run in itertools.groupby(layers, _device_of)]
        for device, first in stages if len(stages) > 1 else ():
            first.register_forward_pre_hook(partial(self._enter, device, threading.Lock()))

    @contextmanager
    def passing(self) -> Iterator[None]:
        """Enclose one pass, which gives up its device however it ends."""
        with ExitStack() as self._local.held:
            yield

    def _enter(self, device: torch.device, turn: Any, *_: Any) -> None:
        self._local.held.close()
        self._local.held.enter_context(turn)
        self._local.held.callback(settle, device)


def _device_of(layer: nn.Module) -> torch.device:
    return next(layer.parameters()).device
