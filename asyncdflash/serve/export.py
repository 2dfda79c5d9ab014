"""`export`: a servable drafter, with its model card, from any checkpoint.

A GGUF file and an upload to the hub begin with the same drafter, which `opened` gives them.
"""

import logging
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from asyncdflash import files
from asyncdflash.errors import InputError, RunError
from asyncdflash.files import Damaged, as_text, expanded, with_checksum, write_atomically
from asyncdflash.model.drafter.config_file import from_json
from asyncdflash.model.drafter.folder import Saved, load_drafter, save_drafter, weights_file
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.checkpoint import CURE, FEATURE_SCALE, Divergence, Record, blown_up
from asyncdflash.outputs.figures import NEW_TOKENS, Figures
from asyncdflash.outputs.folder import RunFolder, served_settings
from asyncdflash.outputs.results import ExportResult
from asyncdflash.outputs.serving import serving_commands
from asyncdflash.outputs.speedup import gain_in_words

log = logging.getLogger(__name__)


class Diverged(InputError):
    """The checkpoint is from a run that had diverged by then."""


def export_to(
    run: Path,
    out: Path | None,
    step: int | None,
    target_gguf: Path | None,
    quantize: str | None,
    draft_vocab: int | None,
    hub: str | None,
    public: bool,
) -> ExportResult:
    """Refuse options that do not go together, and then write or upload the drafter."""
    is_gguf = out is not None and out.suffix.lower() == ".gguf"
    faults = {
        "pass either --out PATH or --hub OWNER/NAME": (out is None) == (hub is None),
        "--public needs --hub OWNER/NAME": public and hub is None,
        "--out FILE.gguf needs --target-gguf FILE, for its tokenizer": is_gguf and not target_gguf,
        "--target-gguf, --quantize and --draft-vocab need --out FILE.gguf": not is_gguf
        and (target_gguf, quantize, draft_vocab) != (None, None, None),
        f"--quantize takes f16 or q8_0, not {quantize}": quantize not in (None, "f16", "q8_0"),
    }
    if fault := next((text for text, holds in faults.items() if holds), None):
        raise InputError(fault)
    # A run ends with an export to a folder, which has no use for these two modules' libraries.
    if not out:
        from asyncdflash.serve.hub import to_hub

        return to_hub(run, hub or "", step, public)
    if target_gguf:
        from asyncdflash.serve.gguf_file import to_gguf

        return to_gguf(run, out, target_gguf, step, quantize == "q8_0", draft_vocab)
    return export(RunFolder(run), out, step)


def export(run: RunFolder, out: Path, step: int | None = None) -> ExportResult:
    """Write a drafter from the checkpoint of `step`, or else from the one that `train` reports.

    One that had diverged is refused, unless its `step` is named. Its card then says so.
    """
    about, steps, out = run.record(), run.checkpoints.steps(), expanded(out)
    if step is not None and step not in steps:
        raise InputError(f"{run.path} has no checkpoint of step {step}; it has steps {steps}")
    _require_free(out, files.has_drafter_tensors)
    record = _best(run) if step is None else run.checkpoints.verified(step)
    tensors = run.checkpoints.tensors(record.step)
    spec, figures = from_json(record.drafter), Figures.of(record)
    weights = {name: tensors[f"weights/{name}"] for name in spec.shapes()}
    troubles = Divergence(spec, about["identity"]).by_step(run.metrics, steps)
    trouble, last = blown_up(weights) or troubles.get(record.step), troubles.get(steps[-1])
    if trouble and trouble.diverged and step is None:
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
    settings, credit = served_settings(run), (about["decided"]["origin"] or {}).get("credit")
    figures.sampling = figures.sampling or {"temperature": temperature}
    try:
        save_drafter(out, spec, weights, target.model, target.keys, temperature, settings, credit)
        card = model_card(target, spec, about["identity"], record.step, figures, credit)
        write_atomically(out / "README.md", card.encode())
    except OSError as error:
        raise RunError(
            f"cannot write the drafter to {out}: {error.strerror}. The checkpoint is safe; "
            f"run `asyncdflash export {run.path} --out DIR` once there is room"
        ) from None
    if as_text(place := str(out.absolute())) != place:
        log.warning("vLLM and SGLang cannot load %s until it is moved to a path in UTF-8", place)
    commands = serving_commands(target, place, spec, temperature)
    return ExportResult(drafter=str(out), step=record.step, serve=commands, **vars(figures))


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


def _require_free(out: Path, lone_weights: files.Sign) -> None:
    if out.is_file():
        raise InputError(f"--out {out} is a file; name a folder")
    cure = f"{out} is not a drafter as we left it, so move that or pass another --out"
    files.require_ours(files.drafter_signs(out, lone_weights), cure)


@contextmanager
def opened(source: Path, step: int | None) -> Iterator[tuple[Saved, int | None, list[str]]]:
    """The drafter in a folder or in a run's checkpoint, with its step and its findings."""
    if (source / "config.json").is_file():
        if step is not None:
            raise InputError(f"--step needs a run's folder, and {source} is a drafter's")
        yield load_drafter(str(source)), None, []
        return
    with tempfile.TemporaryDirectory() as folder:
        done = export(RunFolder(source), Path(folder), step)
        yield load_drafter(folder), done.step, done.findings


def model_card(
    served: Served,
    spec: DrafterSpec,
    identity: Mapping[str, Any],
    step: int,
    figures: Figures,
    credit: Mapping[str, Any] | None = None,
) -> str:
    """The README of the drafter that a run had after `step`."""
    measured = "Not measured at this step. Use `asyncdflash eval`."
    temperature = identity.get("serve.temperature", 0.0)
    if figures.acceptance_length is not None:
        measured = (
            f"**{figures.acceptance_length:.2f}** tokens per verification, out of at most "
            f"{spec.drafted + 1}, on {identity['data.holdout']} held-out prompts "
            f"({figures.how_sampled}, up to "
            f"{NEW_TOKENS} new tokens, pooled)."
        )
        if beside := figures.comparisons():
            measured += f" Beside it: {', '.join(beside)}."
    measured = "\n\n".join([measured, *figures.findings])
    recipe = [
        f"| `{key}` | {value} |"
        for key, value in identity.items()
        if value is not None and not isinstance(value, dict)
    ]
    commands = [
        f"{server}:\n\n    {command}\n"
        for server, command in serving_commands(served, "DRAFTER_FOLDER", spec, temperature).items()
    ]
    target = served.model
    base = [] if Path(target).is_absolute() else [f"base_model: {target}"]
    descent = []
    if credit:
        licence = f"`{credit['licence']}`" if credit["licence"] else "stated on its page"
        descent.append(
            f"Its weights descend from `{credit['name']}` at commit `{credit['revision']}`, whose "
            f"licence is {licence}.\n"
        )
    card = "\n".join(
        [
            *("---", *base, "tags: [dflash, speculative-decoding]", "---\n"),
            f"# A {spec.kind.title} drafter for `{target}`\n",
            f"Trained with asyncdflash for {step:,} steps. It drafts "
            f"{spec.drafted} tokens at a time, and works only beside its target.\n",
            *descent,
            f"## Acceptance length\n\n{measured}\n",
            f"## Serving\n\n{gain_in_words(None)}\n",
            *commands,
            "`target.gguf` is the target, as llama.cpp's `convert_hf_to_gguf.py` writes it.\n",
            "## Recipe\n\n| Key | Value |\n|---|---|",
            *recipe,
            "",
        ]
    )
    return with_checksum(as_text(card))
