"""What each command reports. The Python API returns these too, so this module needs no torch."""

from dataclasses import dataclass, field
from typing import Any

from asyncdflash.outputs.figures import Figures

SUMMARY_FORMAT = 1


@dataclass
class Summary(Figures):
    """How an invocation of `train` ended, as `summary.json` holds it."""

    status: str = "failed"
    steps: int = 0
    cache: str = "off"
    compiles_after_warmup: int = 0
    seconds_to_first_step: float | None = None
    skipped_steps: int = 0
    out_of_memory_replays: int = 0
    best_step: int | None = None
    advice: str | None = None
    error: str | None = None
    format: int = SUMMARY_FORMAT

    def take_figures(self, holder: Figures) -> None:
        """Take the held-out figures of a checkpoint, an export or a measurement."""
        vars(self).update(vars(Figures.of(holder)))


@dataclass(frozen=True, kw_only=True)
class PlanResult:
    """What a run would do and cost. A figure that needs the data is None without any."""

    processes: int
    why_processes: str
    workers: dict[str, list[str]]
    devices: dict[str, dict[str, Any]]
    dtype: str
    drafter: dict[str, Any]  # its config keys
    drafter_parameters: int
    drafter_kv_bytes: int
    engine: str
    descends_from: dict[str, str | None] | None  # a published drafter's name, revision and licence
    micro_tokens: int
    checkpoint_activations: bool
    compile_target: bool
    shapes: dict[str, int]
    steps: int | None
    answers_to_write: int | None
    answer_tokens: int | None
    cache: str
    key: str | None
    why: str | None  # the cache would miss
    estimate: dict[str, Any]
    findings: list[str]


@dataclass(frozen=True)
class WarmupResult:
    """The bundle's key, and whether the cache already held it."""

    key: str
    cache: str  # "hit" or "miss"
    graphs: int
    seconds: float
    compile_seconds: float


@dataclass(frozen=True)
class GenerateResult:
    """What a file of answers holds. It counts the whole file, whichever runs answered it."""

    out: str
    conversations: int
    answers: int  # turns that the target wrote
    copied: int  # conversations that were taken over as they were
    invented: int  # conversations whose prompt the target made up
    notes: dict[str, int]
    tokens: int  # written by this run alone
    seconds: float
    failed: list[str]  # the source of each row that failed
    findings: list[str]


@dataclass(kw_only=True)
class EvalResult(Figures):
    """How a drafter did in real speculative decoding."""

    target: str
    device: str
    dtype: str
    block_size: int
    prompts: int
    tokens: int
    verifications: int
    acceptance_by_slot: list[float]  # from slot 1: the share of verifications that committed it
    tokens_per_second: float
    plain_tokens_per_second: float
    speedup: float
    identical: bool | None  # None when sampling
    differing: list[str]  # the sources of the prompts whose outputs differ
    trained_prompts: int | None  # how many the drafter was trained on; None if that is not known
    by_position: list[dict[str, Any]]  # in the conversation
    # Against another drafter, on the same answers. `verdict` then goes by these.
    other_acceptance_length: float | None = None
    difference: float | None = None
    difference_error: float | None = None


@dataclass(kw_only=True)
class ExportResult(Figures):
    """Where a drafter went. A folder also has the figures of its step."""

    drafter: str
    step: int | None  # None if it came from a drafter's folder, and not from a run
    serve: dict[str, str] = field(default_factory=dict)
    coverage: float | None = None  # of the held-out answers, by a draft vocabulary
