"""The public Python API: all that `__all__` lists, and nothing else.

Each call works in a process of its own. A run forbids compiling after warmup, sets thread counts
and ends its process if it hangs. None of that may happen to a notebook, which also wants its GPU
memory back. So the trainer is imported only in that process.

If the wait is interrupted or cancelled, the call is asked to save and stop, and is waited for once
more. If that wait is interrupted too, the call is killed.
"""

import inspect
import os
import pkgutil
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, get_args

import anyio
import anyio.to_thread

from asyncdflash import make_compile_flags_thread_local
from asyncdflash.child import Call
from asyncdflash.config import Config, load_config, load_eval_config, load_generate_config
from asyncdflash.errors import Error, InputError, Interrupted, RunError
from asyncdflash.outputs.results import (
    EvalResult,
    ExportResult,
    GenerateResult,
    PlanResult,
    Summary,
    WarmupResult,
)
from asyncdflash.outputs.speedup import Bench as BenchResult
from asyncdflash.outputs.trackers import check_installed
from asyncdflash.serve import BenchOptions

__all__ = [
    "BenchResult",
    "Error",
    "EvalResult",
    "ExportResult",
    "GenerateResult",
    "InputError",
    "Interrupted",
    "PlanResult",
    "RunError",
    "TrainResult",
    "WarmupResult",
    "bench",
    "bench_async",
    "evaluate",
    "evaluate_async",
    "export",
    "export_async",
    "generate",
    "generate_async",
    "make_compile_flags_thread_local",
    "plan",
    "plan_async",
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


@dataclass(kw_only=True)
class TrainResult(Summary):
    """What `train` returns: where the drafter is, how good it is, and how to serve it."""

    drafter: Path
    serve: dict[str, str]  # a command for each server


def _plan(
    config: _Place | None = None,
    *,
    target: _Place | None = None,
    data: _Data | None = None,
    gpus: str | None = None,
    settings: _Settings | None = None,
) -> Call[PlanResult]:
    """Say whether a run fits and what it will cost, here or on `gpus` such as "8xH100"."""
    return Call(_run_plan, load_config(_path(config), flags=_flags(settings, target, data)), gpus)


def _generate(
    *,
    target: _Place | None = None,
    data: _Data | None = None,
    out: _Place,
    endpoint: str | None = None,
    settings: _Settings | None = None,
) -> Call[GenerateResult]:
    """Have the target write the answers into the file `out`. The same call again resumes."""
    flags = _flags(settings, target, data, endpoint)
    return Call(_run, "generate.job:generate", load_generate_config([], flags), Path(out))


def _train(
    config: _Place | None = None,
    *,
    target: _Place | None = None,
    data: _Data | None = None,
    out: _Place,
    settings: _Settings | None = None,
    from_run: _Place | None = None,
) -> Call[TrainResult]:
    """Warm up, train, and leave a drafter in `out`. The same call again resumes.

    `from_run` is an earlier run, whose settings and drafter this one takes.
    """
    if os.environ.get("WORLD_SIZE", "1") != "1":
        raise InputError(
            "under torchrun, start the command: torchrun --no-python asyncdflash train"
        )
    if config and from_run:
        raise InputError("from_run takes the place of a config file; pass one of the two")
    flags = _flags(settings, target, data)
    loaded = load_config(_path(config), flags=flags)
    check_installed(loaded.track)
    return Call(_run_training, loaded, Path(out), time.time(), _path(from_run), flags)


def _warmup(
    config: _Place | None = None, *, target: _Place | None = None, settings: _Settings | None = None
) -> Call[WarmupResult]:
    """Compile all that `train` will run, and store it. Needs only the target's config.json."""
    loaded = load_config(_path(config), flags=_flags(settings, target))
    return Call(_run, "warmup:warmup", loaded)


def _evaluate(
    drafter: _Place,
    *,
    data: _Data,
    target: _Place | None = None,
    limit: int | None = None,
    settings: _Settings | None = None,
    against: _Place | None = None,
    last_turn: bool = False,
) -> Call[EvalResult]:
    """Measure a drafter by real speculative decoding, alone or `against` another."""
    _require_positive(limit=limit)
    loaded, other = load_eval_config([], _flags(settings, target, data)), _name(against)
    return Call(_run_evaluation, loaded, os.fspath(drafter), limit, last_turn, other)


def _export(
    run: _Place,
    *,
    out: _Place | None = None,
    step: int | None = None,
    target_gguf: _Place | None = None,
    quantize: str | None = None,
    draft_vocab: int | None = None,
    hub: str | None = None,
    public: bool = False,
) -> Call[ExportResult]:
    """Write a run's drafter to a folder or a GGUF file, or upload it to the hub."""
    options = _path(out), step, _path(target_gguf), quantize, draft_vocab, hub, public
    return Call(_run, "serve.export:export_to", Path(run), *options)


def _bench(
    run: _Place | None = None,
    *,
    server: str | None = None,
    data: _Data | None = None,
    server_program: _Place | None = None,
    server_args: str = "",
    target_gguf: _Place | None = None,
    endpoint: str | None = None,
    baseline: str | None = None,
    drafter: _Place | None = None,
    concurrency: int | Sequence[int] = 1,
    limit: int | None = None,
    settings: _Settings | None = None,
) -> Call[BenchResult]:
    """Find a run's best settings in a `server`, or measure the running one at `endpoint`."""
    loads = [concurrency] if isinstance(concurrency, int) else [*concurrency]
    _require_positive(limit=limit, concurrency=min(loads, default=0))
    loaded = load_eval_config([], _flags(settings, None, data, endpoint), needs_data=False)
    started = server, _name(server_program), server_args, _path(target_gguf)
    options = BenchOptions(_path(run), loads, limit, *started, baseline, _name(drafter))
    return Call(_run, "serve.bench:bench", loaded, options)


def _require_positive(**numbers: int | None) -> None:
    for name, number in numbers.items():
        if number is not None and number < 1:
            raise InputError(f"{name} = {number}: it should be 1 or more")


def _path(place: _Place | None) -> Path | None:
    return Path(place) if place else None


def _name(place: _Place | None) -> str | None:
    return None if place is None else os.fspath(place)


def _flags(
    settings: _Settings | None,
    target: _Place | None,
    data: _Data | None = None,
    endpoint: str | None = None,
) -> dict[str, object]:
    """Turn the arguments into config keys, as the command does with its flags."""
    given = {"target.model": target, "data.paths": data, "generate.endpoint": endpoint}
    flags = {**(settings or {}), **{key: one for key, one in given.items() if one is not None}}
    return {key: _as_in_toml(value) for key, value in flags.items()}


def _as_in_toml(value: object) -> object:
    """Give a value the type that it would have in a config file: a path becomes a string."""
    if isinstance(value, list | tuple):
        return [_as_in_toml(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _run(function: str, *arguments: Any) -> Any:
    """Call a function of the trainer, which is imported only now."""
    return pkgutil.resolve_name(f"asyncdflash.{function}")(*arguments)


def _run_plan(config: Config, gpus: str | None) -> PlanResult:
    from asyncdflash.plan.gpus import Rental
    from asyncdflash.preview import preview

    return PlanResult(**preview(config, None if gpus is None else Rental.parse(gpus)))


def _run_training(
    config: Config, out: Path, began: float, earlier: Path | None, flags: _Settings
) -> TrainResult:
    from asyncdflash.launch.parent import train
    from asyncdflash.training.refresh import refreshed

    trained = train(refreshed(earlier, out, [], flags) if earlier else config, out, began)
    assert trained  # Only a process under torchrun gets no result, and the API refuses those.
    return _sealed(
        TrainResult(**vars(trained.summary), drafter=trained.drafter, serve=trained.serve)
    )


def _run_evaluation(*arguments: Any) -> EvalResult:
    return _sealed(_run("evaluate:evaluate", *arguments))


def _sealed(result: Any) -> Any:
    """The API gives the findings of a run or of `evaluate` as a tuple."""
    return replace(result, findings=tuple(result.findings))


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


plan, plan_async = _blocking(_plan), _awaitable(_plan)
generate, generate_async = _blocking(_generate), _awaitable(_generate)
train, train_async = _blocking(_train), _awaitable(_train)
warmup, warmup_async = _blocking(_warmup), _awaitable(_warmup)
evaluate, evaluate_async = _blocking(_evaluate), _awaitable(_evaluate)
export, export_async = _blocking(_export), _awaitable(_export)
bench, bench_async = _blocking(_bench), _awaitable(_bench)
