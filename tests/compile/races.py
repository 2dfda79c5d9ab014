"""Races between threads, made certain with events. Each prints what the other thread saw.

They run in a process of their own, since the patch cannot be taken back.
"""

import sys
import threading
from contextlib import contextmanager

import orjson
import torch
from torch.compiler import is_compiling  # a reference taken before the patch
from torch.fx.experimental.proxy_tensor import make_fx

from asyncdflash import make_compile_flags_thread_local


@contextmanager
def parked_in(start):
    """Hold another thread inside `start(park)`, at its call of `park()`."""
    inside, release = threading.Event(), threading.Event()
    thread = threading.Thread(target=start, args=(lambda: (inside.set(), release.wait()),))
    thread.start()
    assert inside.wait(120)
    try:
        yield
    finally:
        release.set()
        thread.join()


def outcome(call):
    try:
        return call().tolist()
    except RuntimeError as error:
        return str(error)


def observe():
    double = torch.compile(lambda x: x * 2, backend="eager")
    x = torch.ones(1)
    double(x)
    seen = {}

    with parked_in(lambda park: make_fx(lambda y: (park(), y + 1)[1])(x)):
        seen["beside a trace"] = outcome(lambda: double(x))

    def compile_slowly(park):
        def backend(graph, inputs):
            seen["own is_compiling"] = is_compiling()
            park()
            return graph

        torch.compile(lambda y: y - 1, backend=backend)(x)

    with parked_in(compile_slowly):
        seen["other's is_compiling"] = is_compiling()
    seen["after"] = outcome(lambda: double(x)), is_compiling()
    seen["misuse"] = outcome(lambda: torch.fx.symbolic_trace(lambda y: double(y))(x))
    seen["inside compile"] = outcome(
        lambda: torch.compile(lambda y: y + is_compiling(), backend="eager", fullgraph=True)(x)
    )
    return seen


def scripted(x: torch.Tensor) -> torch.Tensor:
    return x + 1 if torch.compiler.is_compiling() else x


if __name__ == "__main__":
    before = observe()
    torch.compiler.reset()
    flags = [make_compile_flags_thread_local() for _ in range(2)]
    after = observe()
    if hasattr(torch.jit, "script"):  # torch 2.16 has dropped it
        after["scripted"] = torch.jit.script(scripted)(torch.ones(1)).tolist()
    sys.stdout.buffer.write(orjson.dumps({"before": before, "after": after, "flags": flags}))
