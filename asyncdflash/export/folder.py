"""`export`: a servable drafter, with its model card, from any checkpoint."""

import logging
from dataclasses import dataclass
from pathlib import Path

from asyncdflash.base import ownership
from asyncdflash.base.errors import InputError, RunError
from asyncdflash.base.files import as_text, expanded, write_atomically
from asyncdflash.base.stored import Damaged
from asyncdflash.model.drafter.description import from_json
from asyncdflash.model.drafter.folder import save_drafter, weights_file
from asyncdflash.model.target.served import Served
from asyncdflash.run.card import model_card
from asyncdflash.run.checkpoint import FEATURE_SCALE, Record
from asyncdflash.run.divergence import CURE, Divergence, blown_up
from asyncdflash.run.figures import Figures
from asyncdflash.run.folder import RunFolder
from asyncdflash.run.origin import served_settings
from asyncdflash.run.serving import serving_commands
from asyncdflash.training.holdout import read_kept

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Exported(Figures):
    """A drafter that was written, with the figures of its step."""

    drafter: str
    step: int
    serve: dict[str, str]


class Diverged(InputError):
    """The checkpoint is from a run that had diverged by then."""


def export(run: RunFolder, out: Path, step: int | None = None, anyway: bool = False) -> Exported:
    """Write a drafter from the checkpoint of `step`, or else from the one that `train` reports.

    One that had diverged is refused, unless it is wanted `anyway`. Its card then says so.
    """
    about, steps, out = run.record(), run.checkpoints.steps(), expanded(out)
    if step is not None and step not in steps:
        raise InputError(f"{run.path} has no checkpoint of step {step}; it has steps {steps}")
    _require_free(out, ownership.has_drafter_tensors)
    record = _best(run) if step is None else run.checkpoints.verified(step)
    tensors = run.checkpoints.tensors(record.step)
    spec, figures = from_json(record.drafter), Figures.of(record)
    weights = {name: tensors[f"weights/{name}"] for name in spec.shapes()}
    troubles = Divergence(spec, about["identity"]).by_step(run.metrics, steps)
    trouble, last = blown_up(weights) or troubles.get(record.step), troubles.get(steps[-1])
    if trouble and trouble.diverged and not anyway:
        raise Diverged(
            f"the run in {run.path} had diverged by step {record.step}: {trouble.reason}. "
            f"{CURE}, or export one of steps {steps} with --step"
        )
    if trouble:
        verdict = (
            "Do not serve this drafter: the run had" if trouble.diverged else "The run may have"
        )
        figures.findings.insert(0, f"{verdict} diverged, as {trouble.reason}. {CURE}.")
    elif last and last.diverged:
        figures.findings.insert(0, f"The run diverged after this step: {last.reason}. {CURE}.")
    weights["fc.weight"] = weights["fc.weight"] * tensors[FEATURE_SCALE]
    # Weights with no config are ours if this very export was killed after writing them.
    _require_free(out, lambda path: path.read_bytes() == weights_file(spec, weights))
    target, temperature = Served.recorded(about), about["identity"].get("serve.temperature", 0.0)
    settings, sampling = served_settings(run), read_kept(run.holdout).get("sampling", {})
    try:
        save_drafter(out, spec, weights, target.model, target.keys, temperature, settings)
        card = model_card(target, spec, about["identity"], record.step, figures, sampling)
        write_atomically(out / "README.md", card.encode())
    except OSError as error:
        raise RunError(
            f"cannot write the drafter to {out}: {error.strerror}. The checkpoint is safe; "
            f"run `asyncdflash export {run.path} --out DIR` once there is room"
        ) from None
    if as_text(place := str(out.absolute())) != place:
        log.warning("vLLM and SGLang cannot load %s until it is moved to a path in UTF-8", place)
    commands = serving_commands(target, place, spec, temperature)
    return Exported(drafter=str(out), step=record.step, serve=commands, **vars(figures))


def _best(run: RunFolder) -> Record:
    """The checkpoint with the best held-out figure, or with none measured the newest whole one."""
    if best := run.checkpoints.best():
        newest = run.checkpoints.records()[-1]
        if newest.acceptance_length is None:
            log.info("step %d is newer, but was not measured; --step exports it", newest.step)
        try:
            return run.checkpoints.verified(best.step)
        except Damaged as error:
            log.warning("%s; exporting the last step in place of the best", error)
    if record := run.checkpoints.newest():
        return record
    raise InputError(f"{run.path} has no whole checkpoint to export")


def _require_free(out: Path, lone_weights: ownership.Sign) -> None:
    if out.is_file():
        raise InputError(f"--out {out} is a file; name a folder")
    cure = f"{out} is not a drafter as we left it, so move that or pass another --out"
    ownership.require_ours(ownership.drafter_signs(out, lone_weights), cure)
