"""A run's folder: its paths, its lock, its record and its summary."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

import filelock
import orjson

from asyncdflash.checkpoint import Checkpoints
from asyncdflash.errors import InputError
from asyncdflash.files import write_atomically, write_json

log = logging.getLogger(__name__)

FORMAT = 1


@dataclass
class Summary:
    status: str = "failed"
    steps: int = 0
    cache: str = "off"
    compiles_after_warmup: int = 0
    seconds_to_first_step: float | None = None
    skipped_steps: int = 0
    out_of_memory_replays: int = 0
    acceptance_length: float | None = None
    best_step: int | None = None
    advice: str | None = None
    error: str | None = None
    format: int = FORMAT


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.metrics = path / "config.toml", path / "metrics.jsonl"
        self.drafter, self.summary = path / "drafter", path / "summary.json"
        self.answers, self.holdout = path / "answers.jsonl", path / "holdout.json"
        self.timeline, self.traceback = path / "timeline.json", path / "traceback.txt"
        self.sample, self.features = path / "sample.json", path / "features"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._record = path / "run.json"

    @contextmanager
    def locked(self) -> Iterator[None]:
        lock = filelock.FileLock(self.path / ".lock", blocking=False)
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
            ours = (self.config, self.metrics, self.drafter, self.summary, self.checkpoints.folder)
            if not self._record.exists() and (taken := [p.name for p in ours if p.exists()]):
                raise InputError(
                    f"{self.path} is not a run's folder, and training would overwrite its "
                    f"{taken[0]}; pass another --out"
                )
            yield
        finally:
            lock.release()

    def record(self) -> dict[str, Any]:
        """`identity`, `target` and `began`, as `begin` stored them."""
        try:
            record = orjson.loads(self._record.read_bytes())
            version, _ = record["format"], record["identity"]
        except FileNotFoundError:
            raise InputError(f"{self.path} is not a run's folder: it has no run.json") from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{self._record} is damaged ({error}); restore it from a copy"
            ) from None
        if version > FORMAT:
            raise InputError(f"{self._record} has format {version}; upgrade asyncdflash")
        return record

    def finished(self) -> Summary | None:
        try:
            values = orjson.loads(self.summary.read_bytes())
            summary = Summary(
                **{k: v for k, v in values.items() if k in Summary.__dataclass_fields__}
            )
        except (OSError, ValueError, AttributeError):
            return None
        whole = all((self.drafter / name).exists() for name in ("config.json", "model.safetensors"))
        return summary if summary.status == "finished" and whole else None

    def begin(self, identity: dict[str, Any], target: str, began: date, config: str) -> None:
        write_json(
            self._record,
            {"format": FORMAT, "target": target, "began": str(began), "identity": identity},
        )
        write_atomically(self.config, config.encode())
        self.summary.unlink(missing_ok=True)
        self.traceback.unlink(missing_ok=True)
        self._reserve.write_bytes(bytes(65536))

    def end(self, summary: Summary, cause: BaseException | None = None) -> None:
        try:
            self._reserve.unlink(missing_ok=True)
            write_json(self.summary, asdict(summary))
            if cause:
                self.traceback.write_text("".join(traceback.format_exception(cause)))
        except OSError as error:
            log.warning("cannot write the summary to %s: %s", self.path, error.strerror)

    @property
    def _reserve(self) -> Path:
        """Room that is given back at the end, so that even a full disk gets a summary."""
        return self.path / ".reserve"
