"""A client for each tracker's library. Its `first_step` is the first step that it lacks."""

import secrets
import time
import tomllib
from pathlib import Path

from asyncdflash.base.errors import InputError
from asyncdflash.base.stored import Damaged, read_stored, write_stored

FORMAT = 1  # of wandb.json


class TensorBoard:
    """Writes event files into the run's `tensorboard/` folder."""

    def __init__(self, run: Path, resumed_after: int) -> None:
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run / "tensorboard"
        known = resumed_after and any(folder.glob("events.*"))
        self.first_step = resumed_after + 1 if known else 0
        self._event, self._file = event_pb2.Event, EventFileWriter(str(folder))
        # Readers then drop what an earlier process wrote about the steps that are taken again.
        restart = self._event(step=self.first_step, wall_time=time.time())
        restart.session_log.status = event_pb2.SessionLog.START
        self._file.add_event(restart)

    def write(self, step: int, moment: float, values: dict[str, float]) -> None:
        """Record a step's values, with the time at which the trainer logged them."""
        event = self._event(step=step, wall_time=moment)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._file.add_event(event)

    def flush(self) -> None:
        """Write what has been recorded to the file."""
        self._file.flush()

    def close(self, finished: bool) -> None:
        """Close the file. TensorBoard has no record of how a run ended."""
        self._file.close()


class WeightsAndBiases:
    """Logs to a W&B run, whose id is kept in `wandb.json` so that a resume continues it."""

    def __init__(self, run: Path, resumed_after: int) -> None:
        import wandb

        config, record = tomllib.loads((run / "config.toml").read_text()), run / "wandb.json"
        project = config["track"]["wandb"]
        known = _earlier_id(record, project) if resumed_after else None
        self._run = wandb.init(
            project=project,
            id=known or secrets.token_hex(8),
            resume="allow",
            name=None if wandb.setup().settings.run_name else run.absolute().name,
            dir=run,
            config=config,
            # W&B's own probes would describe this small process, not the trainer.
            settings=wandb.Settings(
                console="off",
                x_disable_stats=True,
                x_disable_meta=True,
                x_disable_machine_info=True,
            ),
        )
        write_stored(record, FORMAT, {"project": project, "id": self._run.id})
        # W&B's steps may only go up. Online it knows how far it got; offline it does not.
        offline = self._run.settings.mode == "offline"
        self.first_step = resumed_after + 1 if known and offline else self._run.step

    def write(self, step: int, moment: float, values: dict[str, float]) -> None:
        """Record a step's values. W&B gives them its own time."""
        self._run.log(values, step=step)

    def flush(self) -> None:
        """Do nothing, since W&B sends in the background."""

    def close(self, finished: bool) -> None:
        """End the W&B run, as failed unless training finished."""
        self._run.finish(exit_code=0 if finished else 1)


def _earlier_id(record: Path, project: str) -> str | None:
    """Return the id of the W&B run to continue, if there is one in the same project."""
    if not record.exists():
        return None
    try:
        earlier = read_stored(record, FORMAT, "project", "id")
    except Damaged:
        raise InputError(f"{record} is damaged; delete it to begin another W&B run") from None
    return earlier["id"] if earlier["project"] == project else None
