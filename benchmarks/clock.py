"""Seconds by part of a step."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asyncdflash.model.transfer import settle


class Clock:
    """Time goes to the innermost part that is running. On a GPU, each switch waits for it."""

    def __init__(self, device: torch.device) -> None:
        self.seconds: Counter[str] = Counter()
        self._device, self._part, self._since = device, None, 0.0

    def switch(self, part: str | None) -> str | None:
        settle(self._device)
        now, before = time.perf_counter(), self._part
        if before:
            self.seconds[before] += now - self._since
        self._part, self._since = part, now
        return before

    @contextmanager
    def __call__(self, part: str) -> Iterator[None]:
        before = self.switch(part)
        yield
        self.switch(before)

    def timing(self, part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def timed(*arguments: Any, **options: Any) -> Any:
            with self(part):
                return function(*arguments, **options)

        return timed
