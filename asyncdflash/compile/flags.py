"""Make torch's two process-wide "a trace is running" flags per thread.

`_is_fx_tracing_flag` makes other threads' compiled functions raise; `_is_compiling_flag` sends
their libraries down tracing-only paths, silently. References to the readers are held in closures
all over torch, so the functions are changed in place rather than rebound.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch
import torch.fx._symbolic_trace

TRACING, COMPILING = "_is_fx_tracing_flag", "_is_compiling_flag"

_patching = threading.Lock()


class _Flag(threading.local):
    """A flag that each thread has its own copy of."""

    up = False


def patch() -> list[str]:
    """Make the flags thread-local, and return the names of those that now are."""
    tracing: Any = torch.fx._symbolic_trace
    compiler: Any = torch.compiler
    with _patching:
        if _is_shared(tracing, TRACING):
            flag = _redirect(tracing, TRACING)
            tracing.is_fx_tracing.__code__ = _is_fx_tracing.__code__
            tracing.is_fx_symbolic_tracing.__code__ = _is_fx_symbolic_tracing.__code__
            tracing.Tracer.trace = _raising(flag, tracing.Tracer.trace)
        if _is_shared(compiler, COMPILING):
            flag = _redirect(compiler, COMPILING)
            compiler.is_compiling.__code__ = _is_compiling.__code__
            if hasattr(compiler, "_compile_session_context"):
                compiler._compile_session_context = functools.partial(_raised, flag)
    flags = ((tracing, TRACING), (compiler, COMPILING))
    return [name for module, name in flags if hasattr(type(module), name)]


def _is_shared(module: ModuleType, name: str) -> bool:
    return isinstance(vars(module).get(name), bool) and not hasattr(type(module), name)


def _redirect(module: ModuleType, name: str) -> _Flag:
    """Send `module.name` to a thread-local, which the module's own code finds as `_thread_flag`."""
    flag = vars(module)["_thread_flag"] = _Flag()
    attribute = property(lambda _: flag.up, lambda _, value: setattr(flag, "up", value))
    module.__class__ = type("Module", (type(module),), {name: attribute})
    return flag


@contextmanager
def _raised(flag: _Flag) -> Iterator[None]:
    before, flag.up = flag.up, True
    try:
        yield
    finally:
        flag.up = before


def _raising(flag: _Flag, function: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with _raised(flag):
            return function(*arguments, **options)

    return wrapper


# These bodies run inside torch's functions, with the globals of torch's modules.
_thread_flag: _Flag
is_fx_tracing_warning: Callable[[], None]


def _is_fx_tracing() -> bool:
    is_fx_tracing_warning()  # noqa: F821
    return _thread_flag.up  # noqa: F821


def _is_fx_symbolic_tracing() -> bool:
    return _thread_flag.up and not torch.compiler.is_compiling()  # noqa: F821


def _is_compiling() -> bool:
    # TorchScript compiles this source, and skips a branch only in this exact form.
    if torch.jit.is_scripting():
        return False
    else:  # noqa: RET505
        return _thread_flag.up  # noqa: F821
