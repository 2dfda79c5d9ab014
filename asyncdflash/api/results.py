"""The API's results. They stay the same when the trainer's own types change, and need no torch."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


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
