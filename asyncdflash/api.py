"""The public Python API: all that `__all__` lists, and nothing else.

Each call works in a process of its own. A run forbids compiling after warmup, sets thread counts
and ends its process if it hangs. None of that may happen to a notebook, which also wants its GPU
memory back. So the trainer is imported only in that process.

If the wait is interrupted or cancelled, the call is asked to save and stop, and is waited for once
more. If that wait is interrupted too, the call is killed.
"""

import inspect
import os
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

import anyio
import anyio.to_thread

from asyncdflash import make_compile_flags_thread_local
from asyncdflash.child import Call
from asyncdflash.config import Config, load_config, load_eval_config
from asyncdflash.errors import Error, InputError, Interrupted, RunError
from asyncdflash.files import with_fields_of
from asyncdflash.outputs.trackers import check_installed

__all__ = [
    "Error",
    "EvalResult",
    "InputError",
    "Interrupted",
    "RunError",
    "TrainResult",
    "WarmupResult",
    "evaluate",
    "evaluate_async",
    "make_compile_flags_thread_local",
    "train",
    "train_async",
    "warmup",
    "warmup_async",
]

P = ParamSpec("P")
T = TypeVar("T")

_Place = str | os.PathLike[str]
_Data = _Place | Sequence[_Place]
_Settings = Mapping[str, object]


@dataclass(frozen=True, kw_only=True)
class TrainResult:
    """What `train` returns: where the drafter is, how good it is, and how to serve it."""

    drafter: Path
    steps: int
    acceptance_length: float | None  # held-out; None if nothing was held out
    serve: dict[str, str]  # a command for each server
    acceptance_error: float | None = None
    findings: tuple[str, ...] = ()  # why the acceptance length may mislead or disappoint


@dataclass(frozen=True, kw_only=True)
class WarmupResult:
    """What `warmup` returns: the bundle's key, and whether the cache already held it."""

    key: str
    cache: str  # "hit" or "miss"
    graphs: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class EvalResult:
    """What `evaluate` returns: how the drafter did in real speculative decoding."""

    acceptance_length: float | None  # None if every answer ended at its first token
    lookup_acceptance_length: float | None
    acceptance_by_slot: list[float]
    speedup: float
    prompts: int
    identical: bool | None  # None when sampling
    by_source: dict[str, dict[str, Any]] = field(default_factory=dict)
    by_position: list[dict[str, Any]] = field(default_factory=list)
    acceptance_error: float | None = None
    findings: tuple[str, ...] = ()  # why the acceptance length may mislead or disappoint


def _train(
    config: _Place | None = None,
    *,
    target: _Place | None = None,
    data: _Data | None = None,
    out: _Place,
    settings: _Settings | None = None,
) -> Call[TrainResult]:
    """Warm up, train, and leave a drafter in `out`. The same call again resumes."""
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "under torchrun, start the command: torchrun --no-python asyncdflash train"
        )
    loaded = load_config(Path(config) if config else None, flags=_flags(settings, target, data))
    check_installed(loaded.track)
    return Call(_run_training, loaded, Path(out))


def _warmup(
    config: _Place | None = None, *, target: _Place | None = None, settings: _Settings | None = None
) -> Call[WarmupResult]:
    """Compile all that `train` will run, and store it. Needs only the target's config.json."""
    loaded = load_config(Path(config) if config else None, flags=_flags(settings, target))
    return Call(_run_warmup, loaded)


def _evaluate(
    drafter: _Place,
    *,
    data: _Data,
    target: _Place | None = None,
    limit: int | None = None,
    settings: _Settings | None = None,
) -> Call[EvalResult]:
    """Measure a drafter by real speculative decoding of the first `limit` prompts."""
    if limit is not None and limit < 1:
        raise InputError(f"limit = {limit}: it should be 1 or more, or None for all")
    loaded = load_eval_config([], _flags(settings, target, data))
    return Call(_run_evaluation, loaded, os.fspath(drafter), limit)


def _flags(
    settings: _Settings | None, target: _Place | None, data: _Data | None = None
) -> dict[str, object]:
    """Turn the arguments into config keys, as the command does with its flags."""
    given = {"target.model": target, "data.paths": data}
    flags = {**(settings or {}), **{key: one for key, one in given.items() if one is not None}}
    return {key: _as_in_toml(value) for key, value in flags.items()}


def _as_in_toml(value: object) -> object:
    """Give a value the type that it would have in a config file: a path becomes a string."""
    if isinstance(value, list | tuple):
        return [_as_in_toml(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run_training(config: Config, out: Path) -> TrainResult:
    """Train or resume, and return the public part of the result."""
    from asyncdflash.launch.parent import train

    trained = train(config, out)
    assert trained  # Only a process under torchrun gets no result, and the API refuses those.
    findings = tuple(trained.summary.findings)
    added = {"drafter": trained.drafter, "serve": trained.serve, "findings": findings}
    return with_fields_of(TrainResult, asdict(trained.summary) | added)


def _run_warmup(config: Config) -> WarmupResult:
    """Warm up, and return the public part of the result."""
    from asyncdflash.warmup import warmup

    return with_fields_of(WarmupResult, asdict(warmup(config)))


def _run_evaluation(config: Config, drafter: str, limit: int | None) -> EvalResult:
    """Evaluate a drafter, and return the public part of the result."""
    from asyncdflash.evaluate import evaluate

    result = evaluate(config, drafter, limit)
    return with_fields_of(EvalResult, asdict(result) | {"findings": tuple(result.findings)})


def _blocking(start: Callable[P, Call[T]]) -> Callable[P, T]:
    """Make the function that starts the call and blocks until it has a result."""

    def function(*arguments: P.args, **options: P.kwargs) -> T:
        call = start(*arguments, **options)
        try:
            call.wait()
        except BaseException:
            with _stopping(call):
                call.wait()
            raise
        return call.result()

    _describe(function, start, "")
    return function


def _awaitable(start: Callable[P, Call[T]]) -> Callable[P, Coroutine[Any, Any, T]]:
    """Make the coroutine function that starts the call and leaves the event loop free."""

    async def function(*arguments: P.args, **options: P.kwargs) -> T:
        call = start(*arguments, **options)
        try:
            await anyio.to_thread.run_sync(call.wait, abandon_on_cancel=True)
        except BaseException:
            with _stopping(call), anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(call.wait, abandon_on_cancel=True)
            raise
        return call.result()

    _describe(function, start, "_async")
    return function


@contextmanager
def _stopping(call: Call[T]) -> Iterator[None]:
    """Ask the call to save and stop. It is killed if it is still running after the block."""
    call.stop()
    try:
        yield
    finally:
        call.kill()


def _describe(function: Any, start: Callable[..., Any], suffix: str) -> None:
    """Make `help` show the public name, the arguments and the result."""
    signature = inspect.signature(start)
    (result,) = get_args(signature.return_annotation)
    function.__signature__ = signature.replace(return_annotation=result)
    function.__name__ = function.__qualname__ = start.__name__.lstrip("_") + suffix
    function.__module__, function.__doc__ = start.__module__, start.__doc__


train, train_async = _blocking(_train), _awaitable(_train)
warmup, warmup_async = _blocking(_warmup), _awaitable(_warmup)
evaluate, evaluate_async = _blocking(_evaluate), _awaitable(_evaluate)
