"""This module decides how many copies of vLLM run on which cards, and deals them the requests."""

import logging
import os
from collections.abc import Generator, Iterable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

import torch

from asyncdflash.base.errors import InputError
from asyncdflash.base.progress import phase
from asyncdflash.config.schema import WorkersConfig
from asyncdflash.decoding.batched import free_memory
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.dialogue import Failure, Replies, Request
from asyncdflash.generate.engines.vllm.process import VllmProcess
from asyncdflash.generate.invention import sampling_for
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.pretrained import dtype_for, weight_files
from asyncdflash.model.target.source import locate
from asyncdflash.model.target.spanning import devices_of
from asyncdflash.runtime.devices import check_devices, default_devices, visible_names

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


def cards_per_copy(weights: int, memory: int, heads: int, cards: int) -> int:
    """Return the fewest cards that hold these bytes of weights. They share the heads evenly."""
    sizes = [size for size in range(1, cards + 1) if heads % size == 0]
    return next((size for size in sizes if weights <= _WEIGHTS_SHARE * memory * size), sizes[-1])


class VllmEngine:
    """This `Engine` gives vLLM our own prompts as token ids, and starts it only when it has one."""

    def __init__(self, prompter: Prompter, python: str) -> None:
        self.config, self._prompter, self._python = prompter.config, prompter, python
        self._cards = cards_of(self.config.workers)
        self.tokens, self.read, self.window = 0, 0, _WINDOW * max(1, len(self._cards))
        self._copies: list[VllmProcess] = []
        self._inbox: SimpleQueue[tuple[VllmProcess, dict[str, Any]]] = SimpleQueue()

    def write(self, requests: Iterable[Request]) -> Generator[Replies, None, None]:
        """Yield replies as they end."""
        waiting = (request for request in requests if not request.saved)
        sent: dict[str, Request] = {}
        while True:
            while not (self._copies and self._emptiest.pending >= AHEAD):
                if not (request := next(waiting, None)):
                    break
                self._start()
                self._emptiest.send(self._order(request))
                sent[request.key] = request
            if not sent:
                return
            replies: Replies = {}
            for copy, result in self._arrived():
                copy.pending -= 1
                replies[result["key"]] = self._reply(sent.pop(result["key"]), result)
            yield replies
            if self._inbox.empty():  # What a dead copy had finished is saved first.
                for copy in self._copies:
                    copy.require_alive()

    def close(self) -> None:
        """End every copy, and wait until their devices are free."""
        copies, self._copies = self._copies, []
        for copy in copies:
            copy.stop()
        for copy in copies:
            copy.wait()

    def options(self) -> dict[str, Any]:
        """Return the arguments of vLLM's `LLM`."""
        target, spec = self.config.target, self._prompter.target
        dtype = dtype_for(target, torch.device("cuda" if self._cards else "cpu"))
        length = self._prompter.longest + self.config.generate.max_new_tokens
        source, files = locate(target).base, weight_files(target)
        options: dict[str, Any] = {
            "model": source.name,
            "revision": source.revision,
            "dtype": str(dtype).removeprefix("torch."),
            "trust_remote_code": target.trust_remote_code,
            "max_model_len": length,
            "generation_config": "vllm",  # Each request has all its settings.
        }
        if self._cards:
            memory = min(torch.cuda.get_device_properties(i).total_memory for i in self._cards)
            weights = sum(map(os.path.getsize, files))
            size = cards_per_copy(weights, memory, spec.heads, len(self._cards))
            return options | {"tensor_parallel_size": size}
        # On a CPU, vLLM would take nine tenths of the memory, and compile for minutes. It pads
        # each request to a whole block of 128 tokens.
        each = 2 * spec.layers * spec.kv_heads * spec.head_dim * dtype.itemsize * (length + 128)
        memory = min(_CPU_REQUESTS * each, max(2 * each, free_memory(torch.device("cpu")) // 4))
        return options | {"kv_cache_memory_bytes": memory, "enforce_eager": True}

    @property
    def _emptiest(self) -> VllmProcess:
        return min(self._copies, key=lambda copy: copy.pending)

    def _start(self) -> None:
        if self._copies:
            return
        options = self.options()
        size, names = options.get("tensor_parallel_size", 1), visible_names() if self._cards else []
        cards = [names[index] for index in self._cards]
        groups = [cards[i : i + size] for i in range(0, len(cards) - size + 1, size)] or [[]]
        where = ", ".join("+".join(group) for group in groups)
        log.info("vLLM writes the answers, on %s", f"GPU {where}" if cards else "the CPU")
        with phase("starting vLLM", len(groups), "copies") as starting:
            try:
                for group in groups:
                    self._copies.append(VllmProcess(self._python, options, group, self._inbox))
            except OSError as error:
                raise InputError(
                    f"generate.python: cannot run {self._python} ({error.strerror}); name the "
                    "Python of the environment that has vLLM"
                ) from None
            while starting.done < len(groups):
                starting.advance(len(self._arrived()), self._copies[0].last_words())
                for copy in self._copies:
                    copy.require_alive()

    def _arrived(self) -> list[tuple[VllmProcess, dict[str, Any]]]:
        """Return the messages that have come, after waiting up to a second for the first."""
        messages = []
        with suppress(Empty):
            messages.append(self._inbox.get(timeout=1))
            while True:
                messages.append(self._inbox.get_nowait())
        return messages

    def _order(self, request: Request) -> dict[str, Any]:
        options = sampling_for(request, self._prompter.sampling)
        sampling = options.model_dump(include={"temperature", *OFF}) | {
            "max_tokens": options.max_new_tokens,
            "stop_token_ids": self._prompter.stop,
            "seed": request.seed(self.config.seed),
        }
        return {"key": request.key, "prompt": request.prompt, "sampling": sampling}

    def _reply(self, request: Request, result: dict[str, Any]) -> dict[str, Any] | Failure:
        if result["end"] not in ("stop", "length"):
            return Failure(f"vLLM ended the answer with finish_reason {result['end']}")
        self.tokens += len(result["ids"])
        return self._prompter.answer(request, result["ids"])
