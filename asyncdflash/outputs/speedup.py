"""What `bench` measured, as a run keeps it and as the commands and the report quote it.

It holds none of the user's prompts or addresses. This module needs no torch.
"""

import json
import logging
import zlib
from dataclasses import asdict, dataclass, field
from pathlib import Path

from asyncdflash import files
from asyncdflash.errors import InputError
from asyncdflash.files import Damaged, read_stored, with_fields_of, write_stored

log = logging.getLogger(__name__)

FORMAT = 1
NAME = "bench.json"
# The ways to decode that `bench` compares. A server does the last two with no drafter of ours.
PLAIN, DRAFTER, NGRAM, MTP = "plain", "drafter", "ngram", "mtp"
_TITLES = {PLAIN: "no drafter", DRAFTER: "drafter", NGRAM: "n-gram drafting", MTP: "MTP drafting"}
PAYS = 1.05  # the least speed-up that is worth a drafter
_MARK_BYTES = 2**22  # Every step changes the weights, so their start tells drafters apart.
_UNFAIR = ("The baseline ", "The figures are too high", "This machine")  # how such findings begin


@dataclass(frozen=True)
class Setting:
    """One way to start a server. The last two are for llama.cpp's drafter, as in `export`."""

    method: str
    drafted_tokens: int = 0
    draft_vocab: int | None = None
    quantize: str | None = None

    @property
    def title(self) -> str:
        """The method in words."""
        return _TITLES[self.method]

    def __str__(self) -> str:
        tokens = self.drafted_tokens and f"{self.drafted_tokens} drafted"
        vocabulary = self.draft_vocab and f"vocabulary of {self.draft_vocab}"
        return ", ".join(part for part in (self.title, tokens, vocabulary, self.quantize) if part)


@dataclass(frozen=True, kw_only=True)
class Trial(Setting):
    """A setting with its figures on the prompts that choose. Those are None if it failed."""

    timings: int
    tokens_per_second: float | None
    speedup: float | None
    acceptance_length: float | None
    # Each method's best setting is timed again, on the prompts that are reported.
    final_speedup: float | None
    command: str | None
    error: str | None


@dataclass(frozen=True, kw_only=True)
class Load:
    """The figures at one concurrency. A range is the lowest and the highest of the turns."""

    concurrency: int
    acceptance_length: float | None  # None if the server did not draft, or its counts are not ours
    tokens_per_second: float
    tokens_per_second_range: list[float]
    baseline_tokens_per_second: float | None = None  # These three are None with no baseline.
    speedup: float | None = None
    speedup_range: list[float] | None = None


@dataclass(frozen=True, kw_only=True)
class Bench(Load):
    """The result of `bench`. The fields of `Load` are those at the first concurrency."""

    server: str  # "vLLM", "SGLang" or "llama.cpp", as in `serving_commands`
    date: str
    prompts: int
    temperature: float
    loads: list[Load]  # one for each concurrency
    findings: list[str] = field(default_factory=list)  # each is a fault and its cure
    drafted_tokens: int | None = None  # the most that the server drafted in a round
    acceptance_by_slot: list[float] = field(default_factory=list)  # from slot 1, as in `eval`
    round_cost: float | None = None  # what drafting and verifying once costs, in plain steps
    other_traffic: bool | None = None  # whether any disturbed a turn; None if that is not known
    stops_paying_at: int | None = None  # the lowest concurrency with a speed-up of 1 or less
    # The rest are from `bench --server`.
    command: str | None = None  # the line that was measured, if its drafter is worth serving
    reason: str | None = None  # why there is no such line
    tried: list[Trial] = field(default_factory=list)
    best_drafted_tokens: int | None = None
    best_speedup_estimate: float | None = None  # on the prompts that chose it
    noise: float | None = None  # the share by which two timings of the same work differed

    @property
    def is_fair(self) -> bool:
        """Whether the speed-up is the drafter's own, so that it can be quoted with no findings."""
        said = [*self.findings, self.reason or ""]
        return not (self.other_traffic or any(one.startswith(_UNFAIR) for one in said))

    @property
    def proven_speedup(self) -> float | None:
        """The speed-up, if it is a drafter's and can be quoted."""
        return self.speedup if self.acceptance_length and self.is_fair else None


def gain_in_words(result: Bench | None) -> str:
    """The sentence that goes with the serving commands. It promises only what was measured."""
    if not (result and (speedup := result.proven_speedup)):
        return (
            "No speed-up has been measured, and a drafter can slow a server down, most of all on a "
            "CPU. `asyncdflash bench` measures yours, and finds its best settings."
        )
    drafted = result.drafted_tokens
    text = f"`asyncdflash bench` measured {result.server} at {speedup:.2f} times its baseline"
    text += f" at concurrency {result.concurrency}" + f", drafting {drafted}" * bool(drafted)
    text += "." if speedup > 1 else ", so the drafter slowed it down."
    return f"{text} {result.reason or ''}".rstrip()


def require_free(run: Path) -> None:
    """Refuse a run's folder whose `bench.json` is somebody else's."""
    files.require_ours({run / NAME: _is_ours}, "move it, since `bench` keeps its result there")


def save_bench(run: Path, result: Bench) -> None:
    """Keep a result in a run's folder, as that of the drafter which is there now."""
    require_free(run)
    try:
        write_stored(run / NAME, FORMAT, {"drafter_mark": _mark(run), **asdict(result)})
    except OSError as error:
        log.warning("cannot keep the result in %s: %s", run / NAME, error.strerror)


def load_bench(run: Path) -> Bench | None:
    """The result in a run's folder, or None if there is none for the drafter that is there now."""
    path = run / NAME
    if not path.exists():
        return None
    try:
        values = read_stored(path, FORMAT, "drafter_mark", "loads")
        loads = [with_fields_of(Load, load) for load in values["loads"]]
        tried = [with_fields_of(Trial, trial) for trial in values.get("tried", [])]
        result = with_fields_of(Bench, values | {"loads": loads, "tried": tried})
        return result if values["drafter_mark"] == _mark(run) else None
    except (OSError, InputError, TypeError, AttributeError) as error:
        why = error if isinstance(error, OSError | InputError) else Damaged(path, error)
        log.warning("%s; run `asyncdflash bench` again", why)
        return None


def _is_ours(path: Path) -> bool:
    return {"format", "drafter_mark"} <= json.loads(path.read_bytes()).keys()


def _mark(run: Path) -> str:
    with (run / "drafter/model.safetensors").open("rb") as weights:
        return f"{zlib.crc32(weights.read(_MARK_BYTES)):08x}"
