"""The work of each public function, which is done in the call's own process.

Each imports the trainer only when it runs, since the caller's process must not import torch.
"""

from dataclasses import asdict
from pathlib import Path

from asyncdflash.api.results import EvalResult, TrainResult, WarmupResult
from asyncdflash.base.stored import with_fields_of
from asyncdflash.config import Config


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
