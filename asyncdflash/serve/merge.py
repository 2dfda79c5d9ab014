"""`merge`: an adapter and its base as one model, for a server that cannot apply the adapter."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import filelock
import safetensors
import torch
from torch import Tensor

from asyncdflash.config import Config, TargetConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.errors import InputError, RunError, first_line
from asyncdflash.files import (
    PARTIAL,
    Damaged,
    as_text,
    expanded,
    read_stored,
    sync,
    utf8_name,
    write_stored,
)
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.pretrained import (
    empty_model,
    load_model,
    load_model_config,
    load_tokenizer,
)
from asyncdflash.model.target.quantised import settings_of
from asyncdflash.model.target.source import ADAPTER_CONFIG, files_of, locate, stored_tensors
from asyncdflash.plan.placement import gb
from asyncdflash.progress import phase

FORMAT = 1
_RECORD = "merged.json"
_MTP = re.compile(r"(.*\.)?mtp\w*\.")
# A multimodal base has these, and its server needs them.
_PROCESSORS = ("preprocessor_config", "processor_config", "video_preprocessor_config")


@dataclass(frozen=True)
class Merged:
    """The result of `merge`."""

    model: str
    dtype: str
    written: bool  # False if the folder already held this very model


def merge(config: Config, out: Path, checksum: str | None = None) -> Merged:
    """Write the model that training reads to a new folder, with its tokenizer and template.

    A caller that has the weights' `checksum` already passes it in.
    """
    target, out = config.target, expanded(out)
    if as_text(place := str(out.absolute())) != place:
        raise InputError(f"no server can load {place}, as that is not UTF-8; pass another --out")
    if not (found := locate(target)).adapter:
        raise InputError(f"{target.model} has no {ADAPTER_CONFIG}, so there is nothing to merge")
    if target.dtype in ("auto", "fastest"):
        is_wide = str(load_model_config(target).dtype).endswith("float32")
        target = target.changed(dtype="float32" if is_wide else "bfloat16")
    tokenizer = load_tokenizer(target)
    made_of = {
        "weights": checksum or weights_checksum(config),
        "tokenizer": ChatTemplate(tokenizer).fingerprint,
        "dtype": target.dtype,
    }
    with suppress(OSError, Damaged):
        if read_stored(out / _RECORD, FORMAT, "made_of")["made_of"] == made_of:
            return Merged(str(out), target.dtype, written=False)
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"--out {out} holds something else; move that, or name a new folder")
    with _written_aside(out, _size(target)) as folder:
        with phase("merging the adapter"):
            model = load_model(target, "cpu", expand=True)
        with phase("writing the model"), _writing(out):
            model.save_pretrained(folder, state_dict=model.state_dict() | _own_drafter(target))
            tokenizer.save_pretrained(folder)
            for path in filter(None, (found.base.first_of(f"{n}.json") for n in _PROCESSORS)):
                (folder / path.name).write_bytes(path.read_bytes())
            write_stored(folder / _RECORD, FORMAT, {"made_of": made_of})
            for path in filter(Path.is_file, folder.iterdir()):
                shutil.copymode(folder / _RECORD, path)  # safetensors writes for the owner alone.
                sync(path)
            folder.rename(out)
    return Merged(str(out), target.dtype, written=True)


def _size(target: TargetConfig) -> int:
    dtype, meta = getattr(torch, target.dtype), torch.device("meta")
    model = empty_model(load_model_config(target), meta, dtype, target.trust_remote_code)
    return sum(parameter.nbytes for parameter in model.parameters())


def _own_drafter(target: TargetConfig) -> dict[str, Tensor]:
    """The base's multi-token prediction layers, which transformers drops and a server may want."""
    if settings_of(load_model_config(target)):
        return {}  # They may be quantised, and the merged model is not.
    tensors: dict[str, Tensor] = {}
    for path in files_of(locate(target).base):
        if names := [*filter(_MTP.match, stored_tensors([path]))]:
            with utf8_name(path) as readable, safetensors.safe_open(readable, "pt") as file:
                tensors |= {name: file.get_tensor(name) for name in names}
    return tensors


@contextmanager
def _written_aside(out: Path, size: int) -> Iterator[Path]:
    """Give a folder beside `out`, with room for `size` bytes, and remove what is left of it.

    Its name is always the same, so that the next merge also removes what a kill has left.
    """
    aside = Path(f"{out.absolute()}{PARTIAL}")
    lock, folder = filelock.FileLock(aside / "lock", blocking=False), aside / "model"
    with _writing(out):
        aside.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    try:
        shutil.rmtree(folder, ignore_errors=True)
        if (free := shutil.disk_usage(aside).free) < size:
            raise RunError(
                f"the model takes {gb(size)}, and {aside.parent} has only {gb(free)} free; "
                "make room, or pass another --out"
            )
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        lock.release()
        shutil.rmtree(aside, ignore_errors=True)


@contextmanager
def _writing(out: Path) -> Iterator[None]:
    try:
        yield
    except filelock.Timeout:
        raise InputError(f"another merge is writing {out}; wait for it to end") from None
    except Exception as error:  # safetensors and tokenizers raise no OSError on a full disk.
        raise RunError(
            f"cannot write the model to {out} ({first_line(error)}); make room, or pass another "
            "--out"
        ) from None
