"""`export`: a servable drafter, with its model card, from any checkpoint."""

from dataclasses import dataclass
from pathlib import Path

from asyncdflash.card import model_card, serving_commands
from asyncdflash.checkpoint import FEATURE_SCALE
from asyncdflash.errors import InputError, RunError
from asyncdflash.files import write_atomically
from asyncdflash.model.description import from_json
from asyncdflash.model.folder import find_drafter, save_drafter
from asyncdflash.run_folder import RunFolder


@dataclass(frozen=True)
class Exported:
    drafter: str
    step: int
    acceptance_length: float | None
    serve: dict[str, str]


def export(run: RunFolder, out: Path, step: int | None = None) -> Exported:
    """From the checkpoint of `step`, or else the newest whole one."""
    about, steps = run.record(), run.checkpoints.steps()
    if step is not None and step not in steps:
        raise InputError(f"{run.path} has no checkpoint of step {step}; it has steps {steps}")
    _check_free(out)
    found = run.checkpoints.newest() if step is None else run.checkpoints.load(step)
    if found is None:
        raise InputError(f"{run.path} has no whole checkpoint to export")
    record, tensors = found
    spec = from_json(record.drafter)
    weights = {name: tensors[f"weights/{name}"] for name in spec.shapes()}
    weights["fc.weight"] = weights["fc.weight"] * tensors[FEATURE_SCALE]
    try:
        save_drafter(out, spec, weights, about["target"])
        card = model_card(about["target"], spec, about["identity"], record)
        write_atomically(out / "README.md", card.encode())
    except OSError as error:
        raise RunError(
            f"cannot write the drafter to {out}: {error.strerror}. The checkpoint is safe; "
            f"run `asyncdflash export {run.path} --out DIR` once there is room"
        ) from None
    commands = serving_commands(about["target"], str(out.absolute()), spec.block_size)
    return Exported(str(out), record.step, record.acceptance_length, commands)


def _check_free(out: Path) -> None:
    """Another drafter may be replaced; a model, whose files have the same names, may not."""
    if out.is_file():
        raise InputError(f"--out {out} is a file; name a folder")
    if (out / "config.json").exists():
        try:
            find_drafter(str(out), adapt=True)
        except InputError:
            raise InputError(
                f"{out} holds a model that is not a drafter; pass another --out"
            ) from None
    elif (out / "README.md").exists():
        raise InputError(f"the model card would overwrite {out / 'README.md'}; pass another --out")
