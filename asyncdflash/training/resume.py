"""Opening a run: its folder is locked, and every process learns what the folder holds."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path

from asyncdflash.base.errors import RunError
from asyncdflash.base.files import as_text, expanded
from asyncdflash.config import Config
from asyncdflash.model.target.served import Served
from asyncdflash.run.checkpoint import Record
from asyncdflash.run.folder import RunFolder, RunRecord, Summary
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.training import identity


@dataclass(frozen=True)
class Run:
    """An open run. An empty folder holds a new one."""

    out: Path
    folder: RunFolder  # at `out` in the leader, and a throwaway one in every other process
    cluster: Cluster
    record: RunRecord | None  # if the folder holds any work, be it only answers
    binding: bool  # whether there is a checkpoint or a drafter, so that nothing may change
    finished: Summary | None

    @property
    def saved(self) -> RunRecord | None:
        """The record that this invocation must agree with, if any."""
        return self.record if self.binding else None

    @property
    def began(self) -> date:
        """The day on which the work in the folder was begun."""
        return date.fromisoformat(self.record["began"]) if self.record else date.today()

    def as_it_began(self, config: Config) -> Config:
        """The config at the run's own commit of the target, and with the run's own defaults."""
        if not self.record:
            return config
        defaults = self.record["defaults"] if self.binding else {}
        target = Served.recorded(self.record).resumed(config.target)
        return config.model_copy(
            update={"target": target, "data": config.data.model_copy(update=defaults)}
        )

    def last_checkpoint(self, config: Config) -> Record | None:
        """The record of the leader's newest whole checkpoint, in every process."""
        with self.cluster.together():
            record, key = self.folder.checkpoints.newest(), "drafter.mask_token_id"
            if record and (asked := config.drafter.mask_token_id) is not None:
                identity.check_same({key: asked}, {key: record.drafter["mask_token_id"]}, self.out)
        values = self.cluster.from_leader(record and asdict(record))
        return Record(**values) if values else None


@contextmanager
def open_run(out: Path, cluster: Cluster) -> Iterator[Run]:
    """Choose the leader, which locks `out` and reads it for all."""
    out = expanded(out)
    # With no shared disk, the run goes on from whichever machine holds the most of it.
    cluster.elect(max(RunFolder(out).checkpoints.steps(), default=0))
    with ExitStack() as held:
        with cluster.together():
            path = out if cluster.leads else Path(held.enter_context(tempfile.TemporaryDirectory()))
            folder = RunFolder(path)
            held.enter_context(folder.locked())
            binding = folder.begun and folder.holds_work
            record = folder.record() if binding or (folder.begun and folder.answer_files) else None
            finished = folder.finished() if binding else None
        record, binding, ended = cluster.from_leader(as_text([record, binding, finished]))
        try:
            yield Run(out, folder, cluster, record, binding, ended and Summary(**ended))
        except OSError as error:
            raise RunError(f"{error}; mend that, and run the same command to go on") from error
