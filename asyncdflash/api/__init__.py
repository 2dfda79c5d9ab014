"""The public Python API: all that `__all__` lists, and nothing else. See docs/api.md.

Each call works in a process of its own. A run forbids compiling after warmup, sets thread counts
and ends its process if it hangs. None of that may happen to a notebook, which also wants its GPU
memory back.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from asyncdflash import make_compile_flags_thread_local
from asyncdflash.api import jobs
from asyncdflash.api.jobs import EvalResult, TrainResult, WarmupResult
from asyncdflash.api.waiting import awaitable, blocking
from asyncdflash.base.child import Call
from asyncdflash.base.errors import Error, InputError, Interrupted, RunError
from asyncdflash.config import load_config
from asyncdflash.config.load import load_eval_config
from asyncdflash.run.trackers import check_installed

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

_Place = str | os.PathLike[str]
_Data = _Place | Sequence[_Place]
_Settings = Mapping[str, object]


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
    return Call(jobs.run_training, loaded, Path(out))


def _warmup(
    config: _Place | None = None, *, target: _Place | None = None, settings: _Settings | None = None
) -> Call[WarmupResult]:
    """Compile all that `train` will run, and store it. Needs only the target's config.json."""
    loaded = load_config(Path(config) if config else None, flags=_flags(settings, target))
    return Call(jobs.run_warmup, loaded)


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
    return Call(jobs.run_evaluation, loaded, os.fspath(drafter), limit)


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


train, train_async = blocking(_train), awaitable(_train)
warmup, warmup_async = blocking(_warmup), awaitable(_warmup)
evaluate, evaluate_async = blocking(_evaluate), awaitable(_evaluate)
