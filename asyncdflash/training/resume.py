"""What a run's folder already holds, and whether this invocation may go on from it."""

from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import expanded
from asyncdflash.config import Config
from asyncdflash.generate.output import begun_by_first_release
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.model.target.served import Served
from asyncdflash.run.checkpoint import Record
from asyncdflash.run.folder import FORMAT, RunFolder, Summary
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.training import identity


@dataclass(frozen=True)
class Earlier:
    """What the leader's folder says about the run in it. An empty folder holds a new run."""

    format: int  # of run.json, which decides the rules that the run follows
    began: date
    identity: dict[str, Any]  # as it was recorded
    binding: bool  # whether work is saved, so that the identity must stay the same
    finished: Summary | None

    @property
    def first_digest(self) -> str | None:
        """The digest of the tokens that a run of format 1 has saved work on."""
        known = self.binding and self.format == 1
        return self.identity.get("data.paths", {}).get("content") if known else None


def at_recorded_commit(config: Config, out: Path, cluster: Cluster) -> Config:
    """The config with its target at the commit on which the work in `out` was begun, if any."""
    with cluster.together():
        own = RunFolder(out).served()
    if not (recorded := next(filter(None, cluster.gather(own and asdict(own))), None)):
        return config
    return config.model_copy(update={"target": Served(**recorded).resumed(config.target)})


def read_folder(
    run: RunFolder, config: Config, settings: dict[str, Any], init: Saved | None, cluster: Cluster
) -> Earlier:
    """Refuse a folder that holds another run or files that are not ours, and else describe it."""
    with cluster.together():
        finished, record = (run.finished(), run.record()) if run.begun else (None, {})
        if not finished:
            run.require_ours(config)
        recorded = record.get("identity", {})
        binding = bool(recorded) and run.holds_work
        if binding:
            identity.check_same(settings, recorded, run.path)
        elif identity.differences(settings, recorded):
            record, recorded = {}, {}  # Nothing is saved, so the new settings start a new run.
        if init and not finished and init.folder.resolve() == run.drafter.resolve():
            raise InputError(
                f"this run would replace its drafter.init, {init.folder}; pass another --out"
            )
        version = record.get("format", 1 if _was_answering(run, config) else FORMAT)
    day = record.get("began", str(date.today()))
    mine = [version, day, recorded, binding, finished and asdict(finished)]
    version, day, recorded, binding, ended = cluster.from_leader(mine)
    return Earlier(version, date.fromisoformat(day), recorded, binding, ended and Summary(**ended))


def last_checkpoint(run: RunFolder, config: Config, out: Path, cluster: Cluster) -> Record | None:
    """The record of the leader's newest whole checkpoint, in every process."""
    with cluster.together():
        record, key = run.checkpoints.newest(), "drafter.mask_token_id"
        if record and (asked := config.drafter.mask_token_id) is not None:
            identity.check_same({key: asked}, {key: record.drafter["mask_token_id"]}, out)
    values = cluster.from_leader(record and asdict(record))
    return Record(**values) if values else None


def _was_answering(run: RunFolder, config: Config) -> bool:
    """Whether a run of format 1 stopped here while it wrote answers, before it had a record."""
    given = {expanded(path).resolve() for path in config.data.paths}
    own = run.answers.exists() and run.answers.resolve() not in given
    return own and not run.begun and begun_by_first_release(run.answers)
