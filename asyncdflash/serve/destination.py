"""`export` as users call it: to a folder, a GGUF file or the hub, whichever its options name."""

from pathlib import Path

from asyncdflash.errors import InputError
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.results import ExportResult
from asyncdflash.serve.export import export
from asyncdflash.serve.gguf_file import to_gguf
from asyncdflash.serve.hub import to_hub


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
    if not out:
        return to_hub(run, hub or "", step, public)
    if target_gguf:
        return to_gguf(run, out, target_gguf, step, quantize == "q8_0", draft_vocab)
    return export(RunFolder(run), out, step, anyway=step is not None)
