"""This engine has vLLM write the answers, in copies that it starts and stops."""

import logging
import os
from collections.abc import Generator, Iterable
from typing import Any

import torch

from asyncdflash.config.schema import WorkersConfig
from asyncdflash.data.read.images import as_url_part, keys_in
from asyncdflash.generate.batched import free_memory
from asyncdflash.generate.dialogue import Failure, Replies, Request, sampling_for
from asyncdflash.generate.engines.vllm_process import (
    Copies,
    Inbox,
    model_options,
    sampling_params,
    split_over,
)
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.pretrained import dtype_for, weight_files
from asyncdflash.model.target.span import devices_of
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.runtime.devices import check_devices, default_devices

log = logging.getLogger(__name__)

AHEAD = 1280  # requests that a copy holds: more than the 1,024 that vLLM decodes at once
_WINDOW = 8192  # for each card, so that the end of a window, when few answers are left, is brief
_WEIGHTS_SHARE = 0.7  # of a card. vLLM takes about 0.9, and needs the rest for keys and values.
_CPU_REQUESTS = 256  # which vLLM decodes at once there


def cards_of(workers: WorkersConfig) -> list[int]:
    """Return the GPUs that the workers name, or all. There are none if the target is on the CPU."""
    targets = workers.targets or default_devices()
    check_devices(named := [*targets, *(workers.drafters or [])])
    if {*targets} == {"cpu"}:
        return []
    names = {name for place in named for name in devices_of(place)} - {"cpu"}
    return sorted(int(name.removeprefix("cuda:")) for name in names)


def cards_per_copy(weights: int, memory: int, target: TargetSpec, cards: int) -> int:
    """Return the fewest of so many cards that hold these bytes of weights."""
    sizes = target.splits(cards)
    return next((size for size in sizes if weights <= _WEIGHTS_SHARE * memory * size), sizes[-1])


class VllmEngine:
    """This `Engine` gives vLLM our own prompts as token ids, and starts it only when it has one."""

    def __init__(self, prompter: Prompter, python: str) -> None:
        self.config, self._prompter = prompter.config, prompter
        self._cards = cards_of(self.config.workers)
        self.tokens, self.read, self.window = 0, 0, _WINDOW * max(1, len(self._cards))
        self._copies, self._inbox = Copies(python, "generate.engine"), Inbox()

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield replies as they end."""
        waiting = (request for request in requests if not request.saved)
        sent: dict[str, Request] = {}
        while True:
            while not (self._copies and len(self._copies.emptiest.waiting) >= AHEAD):
                if not (request := next(waiting, None)):
                    break
                if not self._copies:
                    self._start()
                self._copies.emptiest.send([self._order(request)], self._inbox)
                sent[request.key] = request
            if not sent:
                return
            results = self._copies.arrived(self._inbox)
            yield {one["key"]: self._reply(sent.pop(one["key"]), one) for one in results}

    def close(self) -> None:
        """End every copy, and wait until their devices are free."""
        self._copies.close()
        self._copies.clear()

    def options(self) -> dict[str, Any]:
        """Return the arguments of vLLM's `LLM`."""
        target, spec = self.config.target, self._prompter.target
        dtype = dtype_for(target, torch.device("cuda" if self._cards else "cpu"))
        length = self._prompter.longest + self.config.generate.max_new_tokens
        options, files = model_options(target, dtype, length), weight_files(target)
        if self._cards:
            memory = min(torch.cuda.get_device_properties(i).total_memory for i in self._cards)
            weights = sum(map(os.path.getsize, files))
            size = cards_per_copy(weights, memory, spec, len(self._cards))
            return options | split_over(size, spec)
        # On a CPU, vLLM would take nine tenths of the memory, and compile for minutes. It pads
        # each request to a whole block of 128 tokens.
        each = 2 * spec.layers * spec.kv_heads * spec.head_dim * dtype.itemsize * (length + 128)
        memory = min(_CPU_REQUESTS * each, max(2 * each, free_memory(torch.device("cpu")) // 4))
        return options | {"kv_cache_memory_bytes": memory, "enforce_eager": True}

    def _start(self) -> None:
        options, cards = self.options(), self._cards
        size = options.get("tensor_parallel_size", 1)
        groups = [cards[i : i + size] for i in range(0, len(cards) - size + 1, size)] or [[]]
        where = ", ".join("+".join(f"cuda:{index}" for index in group) for group in groups)
        log.info("vLLM writes the answers, on %s", where or "the CPU")
        self._copies.start(options, groups)

    def _order(self, request: Request) -> dict[str, Any]:
        options = sampling_for(request, self._prompter.sampling)
        sampling = sampling_params(options, self._prompter.stop, request.seed(self.config.seed))
        order = {"key": request.key, "prompt": request.prompt, "sampling": sampling}
        if keys := keys_in(request.prompt or []):
            asked = request.messages, request.tools, request.options
            order["prompt"] = self._prompter.template.prompt(*asked, expanded=False)
            order["images"] = [as_url_part(key)["image_url"]["url"] for key in keys]
        return order

    def _reply(self, request: Request, result: dict[str, Any]) -> dict[str, Any] | Failure:
        if result["end"] not in ("stop", "length"):
            return Failure(f"vLLM ended the answer with finish_reason {result['end']}")
        self.tokens += len(result["ids"])
        return self._prompter.answer(request, result["ids"])
