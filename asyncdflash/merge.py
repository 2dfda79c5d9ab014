"""`merge`: an adapter and its base as one model, for a server that cannot apply the adapter."""

import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asyncdflash.base.errors import InputError, RunError, first_line
from asyncdflash.base.files import expanded
from asyncdflash.base.progress import phase
from asyncdflash.base.stored import Damaged, read_stored, write_stored
from asyncdflash.config import Config
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.pretrained import load_model, load_model_config, load_tokenizer
from asyncdflash.model.target.source import ADAPTER_CONFIG, locate

FORMAT = 1
_RECORD = "merged.json"
# A multimodal base has these, and its server needs them.
_PROCESSORS = ("preprocessor_config", "processor_config", "video_preprocessor_config")


@dataclass(frozen=True)
class Merged:
    """The result of `merge`."""

    model: str
    dtype: str
    written: bool  # False if the folder already held this very model


def merge(config: Config, out: Path) -> Merged:
    """Write the model that training reads to a new folder, with its tokenizer and template."""
    target, out = config.target, expanded(out)
    if not (found := locate(target)).adapter:
        raise InputError(f"{target.model} has no {ADAPTER_CONFIG}, so there is nothing to merge")
    if target.dtype in ("auto", "fastest"):
        is_wide = str(load_model_config(target).dtype).endswith("float32")
        target = target.model_copy(update={"dtype": "float32" if is_wide else "bfloat16"})
    tokenizer = load_tokenizer(target)
    made_of = {
        "weights": weights_checksum(config),
        "tokenizer": ChatTemplate(tokenizer).fingerprint,
        "dtype": target.dtype,
    }
    if _holds(out, made_of):
        return Merged(str(out), target.dtype, written=False)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"--out {out} holds something else; move that, or name a new folder")
    with phase("merging the adapter"):
        model = load_model(target, "cpu", expand=True)
    try:
        out.absolute().parent.mkdir(parents=True, exist_ok=True)
        with phase("writing the model"), tempfile.TemporaryDirectory(dir=out.parent) as scratch:
            folder = Path(scratch, "model")
            model.save_pretrained(folder)
            tokenizer.save_pretrained(folder)
            for path in filter(None, (found.base.first_of(f"{n}.json") for n in _PROCESSORS)):
                (folder / path.name).write_bytes(path.read_bytes())
            write_stored(folder / _RECORD, FORMAT, {"made_of": made_of})
            folder.rename(out)
    except OSError as error:
        raise RunError(f"cannot write the model to {out}: {first_line(error)}") from error
    return Merged(str(out), target.dtype, written=True)


def _holds(out: Path, made_of: dict[str, Any]) -> bool:
    with suppress(OSError, Damaged):
        return read_stored(out / _RECORD, FORMAT, "made_of")["made_of"] == made_of
    return False
