"""Exports to a GGUF file and to the hub, each from a run's checkpoint or a drafter's folder."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import expanded
from asyncdflash.export import gguf_file, hub
from asyncdflash.export.folder import export
from asyncdflash.export.gguf_target import TargetFile
from asyncdflash.export.vocabulary import commonest_tokens, coverage
from asyncdflash.model.drafter.folder import Saved, load_drafter
from asyncdflash.model.target.families import LLAMA_CPP
from asyncdflash.model.target.served import Served
from asyncdflash.run.folder import RunFolder
from asyncdflash.run.origin import run_of
from asyncdflash.run.serving import quote, serving_commands


@dataclass(frozen=True)
class Sent:
    """Where a drafter went. Its `step` is known only if it came from a run."""

    drafter: str
    step: int | None
    findings: list[str]
    serve: dict[str, str]
    coverage: float | None = None  # of the held-out answers, by a draft vocabulary


def to_gguf(
    source: Path,
    out: Path,
    target_gguf: Path,
    step: int | None = None,
    quantize: bool = False,
    draft_vocab: int | None = None,
) -> Sent:
    """Write a drafter for llama.cpp, in f16 or else in Q8_0, to be served beside `target_gguf`."""
    source, out, target_gguf = map(expanded, (source, out, target_gguf))
    gguf_file.require_free(out)
    with _drafter(source, step) as (drafter, step, findings):
        tokens = covered = None
        target = TargetFile(target_gguf)
        target.check_fits(drafter)
        if draft_vocab is not None:
            run = run_of(source) or RunFolder(source)
            tokens = commonest_tokens(run, drafter, draft_vocab)
            covered = coverage(run, tokens)
            findings.append(
                "The run held nothing out, so how much of new answers the draft vocabulary covers "
                "is not known."
                if covered is None
                else f"The draft vocabulary covers {covered:.1%} of the held-out answers."
            )
        gguf_file.write_gguf(drafter, target, out, quantize, tokens)
    if "base" in drafter.target_keys:
        findings.append("The target is an adapter: unless its file is merged, add --lora FILE.")
    usual = serving_commands(Served("TARGET"), "DRAFTER", drafter.spec, drafter.temperature)
    files = f"--model {quote(str(target_gguf))} --model-draft {quote(str(out))}"
    options = usual[LLAMA_CPP].partition("--model-draft drafter.gguf")[2]
    return Sent(str(out), step, findings, {LLAMA_CPP: f"llama-server {files}{options}"}, covered)


def to_hub(source: Path, name: str, step: int | None = None, public: bool = False) -> Sent:
    """Publish a drafter and its model card, in a repository that is private unless `public`."""
    hub.check_name(name)
    with _drafter(expanded(source), step) as (drafter, step, findings):
        return Sent(hub.upload(drafter.folder, name, public), step, findings, {})


@contextmanager
def _drafter(source: Path, step: int | None) -> Iterator[tuple[Saved, int | None, list[str]]]:
    """The drafter in a folder or in a run's checkpoint, with its step and its findings."""
    if (source / "config.json").is_file():
        if step is not None:
            raise InputError(f"--step needs a run's folder, and {source} is a drafter's")
        yield load_drafter(str(source)), None, []
        return
    with tempfile.TemporaryDirectory() as folder:
        done = export(RunFolder(source), Path(folder), step, anyway=step is not None)
        yield load_drafter(folder), done.step, done.findings
