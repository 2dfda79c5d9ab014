"""The seal: nothing compiles, on any thread, except inside `Seal.lifted`.

A compile is not safe beside other threads even with the flags patched: it rewinds their random
generators and patches `nn.Module.__call__`. So a call that would compile raises instead, and the
caller repeats it alone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from asyncdflash.compile import internals

_STANCE = "fail_on_recompile"


class Seal:
    """Forbids compiles, and counts those that it has allowed."""

    def __init__(self) -> None:
        self.compiles = 0
        self._lifted = False

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Forbid compiles on every thread while the body runs."""
        with torch.compiler.set_stance(_STANCE), internals.on_compile_start(self.admit):
            yield

    @contextmanager
    def lifted(self) -> Iterator[None]:
        """Let the calling thread compile. No other may be running torch code."""
        self._lifted = True
        try:
            with torch.compiler.set_stance("default"), internals.settings():
                yield
        finally:
            self._lifted = False

    def admit(self, _: Any = None) -> None:
        """Count a compile or the loading of a graph, or refuse it if the seal is not lifted.

        torch calls this too, since its stance alone lets a lazily compiled backward through.
        """
        if not self._lifted:
            raise RuntimeError(f"a compile began under {_STANCE}")
        self.compiles += 1


def was_refused(error: BaseException) -> bool:
    """Whether the error is the seal's refusal of a compile."""
    return isinstance(error, RuntimeError) and _STANCE in str(error)
