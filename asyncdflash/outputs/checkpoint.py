"""Checkpoints: a folder per step, written aside and renamed, and checked before use.

One is fit for use if its checksums hold, and if the run had not diverged by its step. A warm start
also keeps its first weights, as step 0. No run resumes from those, but they may be its best.
"""

import hashlib
import itertools
import logging
import math
import re
import shutil
import struct
import sys
from collections import deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median_low
from typing import Any, NamedTuple

import orjson
import safetensors.torch
import torch
from torch import Tensor

from asyncdflash.errors import RunError
from asyncdflash.files import (
    Damaged,
    as_text,
    read_stored,
    require_format,
    sync,
    utf8_name,
    with_fields_of,
    write_stored,
)
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.outputs.figures import Figures
from asyncdflash.outputs.metrics import Entry, read_entries

log = logging.getLogger(__name__)

FORMAT = 1
RECORD, TENSORS = "checkpoint.json", "state.safetensors"
FEATURE_SCALE = "feature_scale"

CURE = "Start again in another --out, with a lower train.lr"
_RECENT_STEPS = 5
# Over the first loss. An early, confident drafter can double the dpace loss for a few steps.
_DOUBTFUL, _DIVERGED = 1.5, 3.0
_LARGEST_WEIGHT = 1e6


@dataclass
class Record(Figures):
    """All that a checkpoint holds beside its tensors."""

    step: int
    updates: int  # the steps that were not skipped
    drafter: dict[str, Any]  # its config.json
    memorised: float | None = None  # in the last one; see `Measurer.memorised`
    # The step's epoch, and the steps before that epoch, so that a resume need not count them.
    place: list[int] | None = None
    verifications: list[int] | None = None  # of each held-out answer, at step 0


class Checkpoints:
    """The checkpoints of one run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        """The folder of one step's checkpoint."""
        return self.folder / (f"step-{step:08d}" if step else "start")

    def steps(self) -> list[int]:
        """The steps from 1 that have a checkpoint, whole or not, in order."""
        names = (
            re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", path.name)
            for path in self.folder.glob("step-*")
        )
        return sorted(int(name[1]) for name in names if name)

    def save(self, record: Record, tensors: Mapping[str, Tensor], keep: int) -> None:
        """Write a checkpoint, and then prune the others."""
        # Gradients that are not finite never get this far, but an absurd rate can overflow.
        if broken := [name for name, tensor in tensors.items() if not tensor.isfinite().all()]:
            raise RunError(
                f"{broken[0]} is not finite after step {record.step}, so it was not saved; "
                "start again with a lower train.lr"
            )
        partial = self.folder / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            body = as_text(record) | {
                "format": FORMAT,
                "sha256": _write(partial / TENSORS, tensors),
            }
            write_stored(partial / RECORD, FORMAT, body | {"record_sha256": _digest(body)})
            partial.rename(self.path(record.step))
            sync(self.folder)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
        self.prune(keep)

    def prune(self, keep: int) -> None:
        """Delete all but the last `keep` checkpoints and the best one."""
        best, doomed = self.best(), self.folder / ".partial"
        shutil.rmtree(doomed, ignore_errors=True)
        for step in self.steps()[:-keep]:
            if best and step == best.step:
                continue
            if {path.name for path in self.path(step).glob("*")} - {RECORD, TENSORS}:
                log.info("%s is kept, as it holds files that are not ours", self.path(step))
            else:
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                shutil.rmtree(self.path(step).rename(doomed))

    def records(self) -> list[Record]:
        """The records that are whole, the oldest first."""
        records, steps = [], self.steps()
        for step in [0, *steps] if steps else ():
            with suppress(Damaged):
                records.append(self._record(step)[0])
        return records

    def best(self) -> Record | None:
        """Of the records that are not worse than the start, the best, or the later of a tie."""
        scored = [record for record in self.records() if record.acceptance_length is not None]
        return max(
            scored,
            key=lambda one: ((one.gain or 0) >= 0, one.acceptance_length, one.step),
            default=None,
        )

    def verified(self, step: int) -> Record:
        """The record of a checkpoint, once its tensors have been found whole."""
        record, expected = self._record(step)
        path = self.path(step) / TENSORS
        try:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                    raise Damaged(path, "its checksum is wrong")
        except FileNotFoundError:
            raise Damaged(path, "it is missing") from None
        return record

    def tensors(self, step: int) -> dict[str, Tensor]:
        """The tensors of a checkpoint that has been `verified`."""
        with utf8_name(self.path(step) / TENSORS) as name:
            return safetensors.torch.load_file(name)

    def newest(self) -> Record | None:
        """The record of the newest checkpoint that is whole."""
        steps = self.steps()
        while steps:
            try:
                return self.verified(steps.pop())
            except Damaged as error:
                log.warning("%s; falling back to step %d", error, steps[-1] if steps else 0)
        return None

    def set_aside_after(self, step: int) -> None:
        """Free the names of damaged checkpoints, without deleting what may yet be rescued."""
        for later in self.steps():
            if later > step:
                name = f"damaged-{self.path(later).name}"
                names = itertools.chain([name], (f"{name}-{n}" for n in itertools.count(2)))
                free = next(one for one in names if not (self.folder / one).exists())
                self.path(later).rename(self.folder / free)

    def _record(self, step: int) -> tuple[Record, str]:
        path = self.path(step) / RECORD
        try:
            # The format is checked after the checksum, or damage could pass for a later format.
            body = read_stored(path, sys.maxsize, "record_sha256")
        except FileNotFoundError:
            raise Damaged(path, "it is missing") from None
        if body.pop("record_sha256") != _digest(body):
            raise Damaged(path, "its checksum is wrong")
        require_format(path, body["format"], FORMAT)
        if body["step"] != step:
            raise Damaged(path, f"it holds step {body['step']}")
        return with_fields_of(Record, body), body["sha256"]


def _digest(body: Mapping[str, Any]) -> str:
    return hashlib.sha256(orjson.dumps(body, option=orjson.OPT_SORT_KEYS)).hexdigest()


def _write(path: Path, tensors: Mapping[str, Tensor]) -> str:
    """Write float32 tensors as safetensors, and return the file's SHA-256.

    The library's writer would hold the GIL, and so every worker, and would need a second pass
    for the checksum.
    """
    arrays = {name: tensors[name].float().contiguous().numpy() for name in sorted(tensors)}
    index, offset = {}, 0
    for name, array in arrays.items():
        span = [offset, offset := offset + array.nbytes]
        index[name] = {"dtype": "F32", "shape": array.shape, "data_offsets": span}
    header = orjson.dumps(index)
    header += b" " * (-len(header) % 8)
    header = struct.pack("<Q", len(header)) + header
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for piece in (memoryview(header), *(array.data for array in arrays.values())):
            file.write(piece)
            digest.update(piece)
    sync(path)
    return digest.hexdigest()


class Trouble(NamedTuple):
    """What has gone wrong with a run, and whether that rules its drafter out."""

    reason: str
    diverged: bool


class Divergence:
    """Follows a run's steps, to tell when most recent losses are far above where it began.

    A warm start may begin very low, so a loss must also be far above that of a blind guess.
    """

    def __init__(self, spec: DrafterSpec, identity: Mapping[str, Any]) -> None:
        size = spec.drafted + 1
        objective = Objective(identity["train.loss"], identity["train.gamma"], size)
        choices = spec.vocab_size * spec.kind.candidates
        blind = torch.full((size - 1,), math.log(choices))
        total = float(blind @ objective.weights(blind, torch.arange(1, size), 1))
        self._blind = total / float(objective.shares().sum())
        self._first: float | None = None
        self._recent: deque[float] = deque(maxlen=_RECENT_STEPS)

    def add(self, step: Entry) -> None:
        """Take a step's line. One that was skipped has no loss, and counts as the highest."""
        if self._first is None:
            self._first = step.get("loss")
        else:
            self._recent.append(step.get("loss", math.inf))

    @property
    def trouble(self) -> Trouble | None:
        """How the loss has risen by now, or None if it is sound."""
        if self._first is None or not self._recent:
            return None
        loss, usual = median_low(self._recent), max(self._first, self._blind)
        if loss <= _DOUBTFUL * usual:
            return None
        return Trouble(
            f"its loss rose from {self._first:.3g} to {loss:.3g}", loss > _DIVERGED * usual
        )

    def by_step(self, metrics: Path, steps: Collection[int]) -> dict[int, Trouble]:
        """Follow a run's whole log, and give the trouble at each of `steps` that has any."""
        found = {}
        for entry in read_entries(metrics):
            if "step" in entry:
                self.add(entry)
                if entry["step"] in steps and (trouble := self.trouble):
                    found[entry["step"]] = trouble
        return found


def blown_up(weights: Mapping[str, Tensor]) -> Trouble | None:
    """The trouble, if some weight is absurd. Norms can then overflow to zero and hide the loss."""
    for name, weight in weights.items():
        if (largest := float(weight.abs().max())) > _LARGEST_WEIGHT:
            return Trouble(f"its {name} grew to {largest:.3g}", diverged=True)
    return None
