"""A run's folder: its paths, its lock, its record and its summary."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import filelock

from asyncdflash.base import ownership
from asyncdflash.base.errors import Error, InputError, first_line
from asyncdflash.base.files import expanded, write_atomically
from asyncdflash.base.stored import Damaged, read_stored, with_fields_of, write_stored
from asyncdflash.config import Config
from asyncdflash.data.store.prompts import Keys, load_prompts
from asyncdflash.model.target.served import Served
from asyncdflash.run.checkpoint import Checkpoints
from asyncdflash.run.trackers import wanted
from asyncdflash_cache import CacheError

log = logging.getLogger(__name__)

SUMMARY_FORMAT = 1
# Of run.json. In format 1 a run holds out its last conversations, counts all its epochs, and reads
# its data under the defaults in `data/read/first_release.py`.
FORMAT = 2
_CURE = "move what is in the way, or pass another --out"


@dataclass
class Summary:
    """How an invocation of `train` ended, as `summary.json` holds it."""

    status: str = "failed"
    steps: int = 0
    cache: str = "off"
    compiles_after_warmup: int = 0
    seconds_to_first_step: float | None = None
    skipped_steps: int = 0
    out_of_memory_replays: int = 0
    acceptance_length: float | None = None
    acceptance_error: float | None = None
    lookup_acceptance_length: float | None = None
    initial_acceptance_length: float | None = None
    findings: list[str] = field(default_factory=list)
    by_source: dict[str, dict[str, Any]] = field(default_factory=dict)  # if there are several
    best_step: int | None = None
    advice: str | None = None
    error: str | None = None
    format: int = SUMMARY_FORMAT


class RunFolder:
    """The files of one run."""

    def __init__(self, path: Path) -> None:
        self.path = path = expanded(path)
        self.config, self.metrics = path / "config.toml", path / "metrics.jsonl"
        self.drafter, self.summary = path / "drafter", path / "summary.json"
        self.answers, self.holdout = path / "answers.jsonl", path / "holdout.json"
        self.timeline, self.traceback = path / "timeline.json", path / "traceback.txt"
        self.sample, self.features = path / "sample.json", path / "features"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self.prompts, self.lock = path / "trained.prompts", path / ".lock"
        self._record = path / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Make the folder, and keep other runs out of it."""
        ownership.require_ours({self.lock: ownership.is_lock}, _CURE)
        lock = filelock.FileLock(self.lock, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"another run is using {self.path}; pass another --out") from None
        except OSError as error:
            raise InputError(
                f"cannot write to {self.path} ({error.strerror}); pass another --out"
            ) from None
        try:
            yield
        finally:
            lock.release()

    def require_ours(self, config: Config) -> None:
        """Refuse the folder if a run with this config would touch a file that is not ours."""
        signs: dict[Path, ownership.Sign] = {
            self.config: ownership.is_config,
            self.metrics: ownership.is_metrics,
            self.summary: ownership.is_summary,
            self.traceback: ownership.is_traceback,
            self.prompts: ownership.is_prompt_list,
            self._reserve: ownership.is_reserve,
        }
        if config.data.holdout != 0:
            signs |= {self.holdout: ownership.is_holdout, self.sample: ownership.is_sample}
        if config.train.timeline:
            signs[self.timeline] = ownership.is_timeline
        for name in wanted(config.track):
            signs[self.path / f"{name}.log"] = ownership.is_tracker_log
        if config.track.wandb:
            signs[self.path / "wandb.json"] = ownership.is_wandb_record
        keeps_features = config.train.keep_features_gb and not config.train.features_dir
        if self.begun:
            signs |= self.checkpoints.signs()
            lone = ownership.has_drafter_tensors if self.checkpoints.steps() else ownership.never
            signs |= ownership.drafter_signs(self.drafter, lone)
        else:
            # A run writes these after its record, so even files like ours are not this run's.
            signs = dict.fromkeys([*signs, self.drafter, self.checkpoints.folder], ownership.never)
            if keeps_features:
                signs |= dict.fromkeys(sorted(self.features.glob("*")), ownership.is_feature_file)
        if keeps_features:
            signs[self.features] = Path.is_dir
        signs[self._record] = ownership.is_record
        taken = [path for path, sign in signs.items() if ownership.is_foreign(path, sign)]
        if taken:
            first = taken[0].relative_to(self.path)
            ownership.require_ours(
                signs, f"a run in this folder would overwrite its {first}, so {_CURE}"
            )

    @property
    def begun(self) -> bool:
        """Whether a run has written its record here."""
        return self._record.exists() and not ownership.is_foreign(self._record, ownership.is_record)

    @property
    def holds_work(self) -> bool:
        """Whether there is a checkpoint or a drafter, which another run must not replace."""
        return bool(self.checkpoints.steps()) or (self.drafter / "model.safetensors").exists()

    def record(self) -> dict[str, Any]:
        """`format`, `identity`, `target`, `served` and `began`, as `write_record` stored them."""
        try:
            return read_stored(self._record, FORMAT, "identity")
        except FileNotFoundError:
            raise InputError(f"{self.path} is not a run's folder: it has no run.json") from None
        except (OSError, Damaged) as error:
            raise InputError(f"{error}; restore it from a copy") from None

    def served(self) -> Served | None:
        """The target that work in this folder was done with, if there is any."""
        has_work = self.begun and (self.holds_work or self.answers.exists())
        return Served.recorded(self.record()) if has_work else None

    def finished(self) -> Summary | None:
        """The summary, if the run has finished and its drafter is still there."""
        try:
            summary = with_fields_of(Summary, read_stored(self.summary, SUMMARY_FORMAT))
        except (OSError, Damaged):
            return None
        whole = all((self.drafter / name).exists() for name in ("config.json", "model.safetensors"))
        return summary if summary.status == "finished" and whole else None

    def write_record(
        self, version: int, identity: dict[str, Any], target: Served, began: date
    ) -> None:
        """Store what a resume must agree with, and delete the last invocation's summary."""
        values = {"target": target.model, "began": str(began), "identity": identity}
        values["served"] = asdict(target)
        write_stored(self._record, version, values)
        self.summary.unlink(missing_ok=True)
        self.traceback.unlink(missing_ok=True)

    def drop_record(self) -> None:
        """Delete the record, so that a folder in which nothing was done is free again."""
        self._record.unlink(missing_ok=True)

    def begin(self, config: str, resumes: bool) -> None:
        """Store the resolved config. A run that starts over keeps no earlier held-out answers."""
        write_atomically(self.config, config.encode())
        stale = {self.holdout: ownership.is_holdout, self.sample: ownership.is_sample}
        for path, sign in stale.items():
            if not (resumes or ownership.is_foreign(path, sign)):
                path.unlink(missing_ok=True)
        self._reserve.write_bytes(bytes(65536))

    def fail(self, summary: Summary, error: BaseException, stopped: bool) -> None:
        """Write the summary of a run that `error` ended, or that a signal `stopped`."""
        explained = isinstance(error, Error | CacheError)
        summary.status = "interrupted" if stopped else "failed"
        summary.error = None if stopped else str(error) if explained else first_line(error)
        self.end(summary, None if stopped else error)

    def end(self, summary: Summary, cause: BaseException | None = None) -> None:
        """Write the summary, and the traceback of a failure."""
        try:
            self._reserve.unlink(missing_ok=True)
            write_stored(self.summary, SUMMARY_FORMAT, asdict(summary))
            if cause:
                self.traceback.write_text("".join(traceback.format_exception(cause)))
        except OSError as error:
            log.warning("cannot write the summary to %s: %s", self.path, error.strerror)

    @property
    def _reserve(self) -> Path:
        """Room that is given back at the end, so that even a full disk gets a summary."""
        return self.path / ".reserve"


def learned_prompts(drafter: Path) -> Keys | None:
    """The prompts that a drafter was trained on. They are known while it is in its run's folder."""
    run = RunFolder(drafter.resolve().parent)
    return load_prompts(run.prompts) if run.drafter == drafter.resolve() else None
