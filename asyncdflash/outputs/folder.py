"""A run's folder: its paths, lock, record and summary, and what it tells about its drafter."""

import errno
import glob
import logging
import os
import shutil
import stat
import traceback
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, TypedDict

import orjson
from pydantic import ValidationError

from asyncdflash import files
from asyncdflash.config import Config, dump_config, load_config
from asyncdflash.config.schema import PATH, SERVED, by_section, known_keys
from asyncdflash.data.store.prompts import Keys, load_prompts
from asyncdflash.errors import Error, InputError, first_line
from asyncdflash.files import (
    PRIVATE,
    SHARED,
    Damaged,
    as_text,
    expanded,
    read_stored,
    restrict,
    with_fields_of,
    write_atomically,
    write_stored,
)
from asyncdflash.outputs import migration
from asyncdflash.outputs.checkpoint import Checkpoints
from asyncdflash.outputs.results import SUMMARY_FORMAT, Summary
from asyncdflash_cache.files import locked

log = logging.getLogger(__name__)

FORMAT = 4  # of run.json
_CURE = "move what is in the way, or pass another --out"


class HeldOutRows(TypedDict):
    """Which conversations a run holds out, by their numbers in its token store."""

    measured: list[int]  # one for each prompt
    withheld: list[int]  # those, and the other copies of their prompts


class Decided(TypedDict):
    """What a run has decided from the target's weights, the hub, the free disk or the clock."""

    origin: dict[str, Any] | None  # an `Origin`
    answers: dict[str, Any] | None  # a `Choice`
    keep_features_gb: float | None
    engine: str  # of the target
    legs: list[list[int]]  # of its schedule
    seconds: float  # of its `train.minutes` that are spent


class RunRecord(TypedDict):
    """What a resume goes by, as `run.json` holds it. The file also marks the folder as a run's."""

    target: str
    served: dict[str, Any]  # a `Served`
    began: str  # the date that a chat template prints
    identity: dict[str, Any]
    asked: list[str]  # the keys that the user set, which `train --from` takes over
    defaults: dict[str, Any]  # `data.*` keys that the run keeps, whatever a config says
    # The rest are known once the data has been tokenised.
    files: str | None  # a checksum of the data's files
    held_out: HeldOutRows | None
    answers: dict[str, int]  # how many the target wrote, failed on, cut and so on
    decided: Decided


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
        self.mode = PRIVATE  # of the files that hold the data's text; `train` sets it from the data
        self.changed = False  # whether this invocation has written the record

    @contextmanager
    def locked(self, cure: str = "pass another --out") -> Iterator[None]:
        """Make the folder, and keep other runs out of it. A new one that stays empty goes again."""
        files.require_ours({self.lock: files.is_lock}, _CURE)
        made = [one for one in (self.path, *self.path.parents) if not os.path.exists(one)]
        with ExitStack() as held:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                held.enter_context(locked(self.lock))
            except TimeoutError:
                raise InputError(f"another run is using {self.path}; {cure}") from None
            except OSError as error:
                if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                    raise InputError(
                        f"cannot write to {self.path} ({error.strerror}); pass another --out"
                    ) from None
                log.warning("the disk of %s has no locks; start no second run there", self.path)
            if made:
                held.callback(self._remove_if_unused, made)
            yield

    def _remove_if_unused(self, folders: list[Path]) -> None:
        with suppress(OSError):
            if [*self.path.iterdir()] == [self.lock]:
                self.lock.unlink()
                for folder in folders:
                    folder.rmdir()

    def require_ours(self, data: Iterable[Path]) -> None:
        """Refuse the folder if a run on this data would touch a file that is not ours."""
        names = [self._record, self.config, self.metrics, self.summary, self.traceback]
        names += [self.holdout, self.sample, self.prompts, self.timeline]
        names += [self.path / name for name in ("tensorboard.log", "wandb.log", "wandb.json")]
        signs: dict[Path, files.Sign]
        if self.begun:
            inputs = {file.resolve() for file in data}
            signs = {path: files.never for path in names if path.resolve() in inputs}
            lone = files.has_drafter_tensors if self.checkpoints.steps() else files.never
            signs |= files.drafter_signs(self.drafter, lone)
        else:
            signs = dict.fromkeys([*names, self.drafter, self.checkpoints.folder], files.never)
        signs = dict.fromkeys([self.features, self.checkpoints.folder], Path.is_dir) | signs
        if taken := [path for path, sign in signs.items() if files.is_foreign(path, sign)]:
            first = taken[0].relative_to(self.path)
            files.require_ours(
                signs, f"a run in this folder would overwrite its {first}, so {_CURE}"
            )

    @property
    def begun(self) -> bool:
        """Whether a run has written its record here."""
        return files.is_run(self.path)

    @property
    def holds_work(self) -> bool:
        """Whether there is a checkpoint or a drafter, which another run must not replace."""
        return bool(self.checkpoints.steps()) or (self.drafter / "model.safetensors").exists()

    @property
    def answer_files(self) -> list[Path]:
        """The answers that the target has begun to write here, with what `generate` keeps."""
        names = self.answers.name, f"{self.answers.name}.journal", migration.ANSWERS_FOLDER
        return [self.path / name for name in names if (self.path / name).exists()]

    def record(self) -> RunRecord:
        """The run's record in today's format, whichever release wrote it."""
        try:
            return migration.upgraded(read_stored(self._record, FORMAT, "identity"), self.path)
        except FileNotFoundError:
            raise InputError(f"{self.path} is not a run's folder: it has no run.json") from None
        except (OSError, Damaged) as error:
            raise InputError(f"{error}; restore it from a copy") from None

    def finished(self) -> Summary | None:
        """The summary, if the run has finished and its drafter is still there."""
        try:
            summary = self._read_summary()
        except (OSError, Damaged):
            return None
        whole = all((self.drafter / name).exists() for name in ("config.json", "model.safetensors"))
        return summary if summary.status == "finished" and whole else None

    def write_record(self, record: RunRecord) -> None:
        """Store what a resume must agree with, and delete the last invocation's summary."""
        write_stored(self._record, FORMAT, record)
        self.changed = True
        self.summary.unlink(missing_ok=True)
        self.traceback.unlink(missing_ok=True)

    def drop_record(self) -> None:
        """Delete the record, so that a folder in which nothing was done is free again."""
        self._record.unlink(missing_ok=True)

    def begin(self, config: Config, resumes: bool) -> None:
        """Store the resolved config. A run that starts over keeps no earlier measurement."""
        if not resumes:
            shutil.rmtree(self.checkpoints.path(0), ignore_errors=True)
        write_atomically(self.config, dump_config(_from_anywhere(config)).encode())
        for path in (self.holdout, self.sample):
            if resumes:
                restrict(path, self.mode)
            else:
                path.unlink(missing_ok=True)

    def fail(self, summary: Summary, error: BaseException, stopped: bool) -> None:
        """Write the summary of a run that `error` ended, or that a signal `stopped`."""
        explained = isinstance(error, Error)
        summary.status = "interrupted" if stopped else "failed"
        summary.error = None if stopped else str(error) if explained else first_line(error)
        self._end(summary, "" if stopped else "".join(traceback.format_exception(error)))

    def finish(self, summary: Summary) -> None:
        """Write the summary of a run that has left its drafter."""
        summary.status = "finished"
        self._end(summary, "")

    def _end(self, summary: Summary, trace: str) -> None:
        try:
            mode = self.mode if summary.error else SHARED  # An error may quote the data.
            write_stored(self.summary, SUMMARY_FORMAT, asdict(summary), mode)
            if trace:
                write_atomically(self.traceback, as_text(trace).encode(errors="replace"), mode)
        except OSError as error:
            log.warning("cannot write the summary to %s: %s", self.path, error.strerror)

    def correct_failure(self, error: str, trace: str) -> None:
        """Put the real error into a summary whose author knew only that it had lost a process."""
        with suppress(OSError, InputError):
            summary = self._read_summary()
            if self.begun and summary.status == "failed":
                self.mode = stat.S_IMODE(self.summary.stat().st_mode)
                self._end(replace(summary, error=error), trace)

    def _read_summary(self) -> Summary:
        return with_fields_of(Summary, read_stored(self.summary, SUMMARY_FORMAT))


def _from_anywhere(config: Config) -> Config:
    """The config with absolute paths, so that it means the same in any working folder."""

    def anchored(value: Any) -> Any:
        if isinstance(value, list):
            return [*map(anchored, value)]
        if isinstance(value, dict):
            return {anchored(name): weight for name, weight in value.items()}
        # Anything else is a name on the hub, a program on the PATH, or in a home folder.
        if value and os.path.lexists(value):
            return as_text(str(Path(value).absolute()))
        if value and next(glob.iglob(value, recursive=True), None):
            return as_text(os.path.join(glob.escape(os.getcwd()), value))
        return as_text(value)

    paths = {key: anchored(value) for key, value in config.values_of(known_keys(PATH)).items()}
    paths["drafter.init"] = as_text(config.drafter.init)  # The plan has settled it already.
    return config.with_keys(paths)


def run_of(drafter: Path) -> RunFolder | None:
    """The run whose `drafter/` folder this is, if it is one's."""
    run = RunFolder(drafter.resolve().parent)
    return run if run.drafter == drafter.resolve() and run.begun else None


def learned_prompts(drafter: Path) -> Keys | None:
    """The prompts that a drafter was trained on. They are known while it is in its run's folder."""
    run = run_of(drafter)
    return load_prompts(run.prompts) if run else None


def served_settings(run: RunFolder) -> dict[str, dict[str, Any]]:
    """The thinking switch and the sampling keys that a run set, by section.

    Those that it left unset follow from the target, and so are not recorded.
    """
    config = load_config(run.config) if run.config.exists() else Config()
    values = config.values_of(known_keys(SERVED))
    return by_section({key: value for key, value in values.items() if value is not None})


def as_trained(drafter: Path, asked: Config) -> Config:
    """Fill in the target, the thinking switch and the sampling that a command did not give.

    The folder may be somebody else's, so nothing else is taken, least of all trust in any code.
    """
    path, run = drafter / "config.json", run_of(drafter)
    ours = orjson.loads(path.read_bytes()).get("asyncdflash", {})
    if not (asked.target.model or ours.get("target")):
        raise InputError(f"{drafter} does not record its target; pass --set target.model=MODEL")
    values = served_settings(run) if run else ours.get("settings", {})
    try:
        recorded = by_section(Config.model_validate(values).values_of(known_keys(SERVED)))
        recorded["generate"]["temperature"] = ours.get("temperature", 0.0)
        if not asked.target.model:
            recorded["target"] = {"model": ours["target"], "revision": ours.get("revision")}
            if not asked.target.base:
                recorded["target"] |= {key: ours.get(key) for key in ("base", "base_revision")}
        given = asked.model_dump(exclude_unset=True)
        return Config.model_validate(
            given | {name: own | given.get(name, {}) for name, own in recorded.items()}
        )
    except ValidationError as error:
        key = ".".join(map(str, error.errors()[0]["loc"]))
        raise InputError(f"{path} records a wrong {key}; export the drafter again") from None
