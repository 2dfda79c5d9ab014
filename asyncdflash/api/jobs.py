"""The work of each public function, which is done in the call's own process, and its result.

The results stay the same when the trainer's own types change. Each job imports the trainer only
when it runs, since the caller's process must not import torch.
"""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from asyncdflash.base.stored import with_fields_of
from asyncdflash.config import Config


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


def run_training(config: Config, out: Path) -> TrainResult:
    """Train or resume, and return the public part of the result."""
    from asyncdflash.launch.train import train

    trained = train(config, out)
    assert trained  # Only a process under torchrun gets no result, and the API refuses those.
    findings = tuple(trained.summary.findings)
    added = {"drafter": trained.drafter, "serve": trained.serve, "findings": findings}
    return with_fields_of(TrainResult, asdict(trained.summary) | added)


def run_warmup(config: Config) -> WarmupResult:
    """Warm up, and return the public part of the result."""
    from asyncdflash.warmup import warmup

    return with_fields_of(WarmupResult, asdict(warmup(config)))


def run_evaluation(config: Config, drafter: str, limit: int | None) -> EvalResult:
    """Evaluate a drafter, and return the public part of the result."""
    from asyncdflash.evaluate import evaluate

    result = evaluate(config, drafter, limit)
    return with_fields_of(EvalResult, asdict(result) | {"findings": tuple(result.findings)})
