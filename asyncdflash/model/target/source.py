"""This module finds a target's files, in a folder or at one commit on the hub.

`locate` finds the model and any adapter, or says what else the name stands for. The rest lists the
files of the weights and the tensors in them, and refuses weights that are not whole.
"""

import functools
import re
import shlex
import tempfile
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import orjson
import safetensors
import transformers
from huggingface_hub import errors

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError, first_line
from asyncdflash.files import as_text, expanded, utf8_name

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
_CONFIGS = CONFIG, ADAPTER_CONFIG
CONSOLIDATED = (
    "is in Mistral's or Meta's consolidated format. Name the same model in transformers' format, "
    "or convert it with transformers' convert_mistral_weights_to_hf.py or its like for Llama"
)

# These change no weight: the scales with which a server rounds activations and its KV cache, a
# model's own drafting layers, and RoPE's frequencies, which follow from the config.
_NOT_NEEDED = re.compile(
    r"(.*\.)?((input|activation|output|q|k|v|kv|prob)_(global_)?(scale|scale_ub|zero_point)"
    r"|inv_freq|mtp\w*\..*)"
)


class Offline(InputError):
    """A file has not been downloaded, and the hub cannot be asked for it."""


@dataclass(frozen=True)
class Source:
    """A source is a folder, by its absolute path, or a hub name with a commit."""

    name: str
    revision: str | None = None
    downloads: bool = True

    def fetch(self, file: str) -> Path | None:
        """Return a file, which is downloaded if need be, or None if the source has no such file."""
        if Path(self.name).is_absolute():
            return path if (path := Path(self.name, file)).is_file() else None
        options = {"revision": self.revision, "local_files_only": not self.downloads}
        try:
            found = transformers.utils.cached_file(self.name, file, **options)
        except OSError as error:
            if error.__cause__ is None and error.errno is None:
                return None
            raise self._explained(error.__cause__ or error, file) from error
        return Path(found) if found else None

    def first_of(self, *files: str) -> Path | None:
        """Return the first of these files that exists. Offline, that is among those downloaded."""
        for file in files:
            try:
                if found := self.fetch(file):
                    return found
            except Offline:
                continue
        return None

    def json(self, file: str) -> dict[str, Any]:
        """Read a JSON file that the source need not have."""
        if not (path := self.first_of(file)):
            return {}
        try:
            return {**orjson.loads(path.read_bytes())}
        except (OSError, ValueError, TypeError) as error:
            raise InputError(
                f"target.model: {path} is damaged ({first_line(error)}); fetch it again"
            ) from error

    def _explained(self, error: BaseException, file: str) -> InputError:
        if isinstance(error, errors.GatedRepoError):
            return InputError(
                f"target.model: {self.name} is gated. Accept its licence on its page on the hub, "
                "then run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            return InputError(
                f"target.model: {self.name} is neither a folder nor a model on the hub. Check the "
                "name; if the model is private, run `hf auth login` or set HF_TOKEN"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return InputError(
                f"target.revision: {self.name} has no branch, tag or commit {self.revision}"
            )
        if isinstance(error, errors.LocalEntryNotFoundError):
            return Offline(
                f"target.model: {self.name} is not a folder, its {file} has not been downloaded, "
                "and the hub cannot be reached. Check the network and HF_HUB_OFFLINE, or copy the "
                "model here and name its folder"
            )
        return InputError(
            f"target.model: cannot fetch the {file} of {self.name} ({first_line(error)}); "
            "check the name or the folder"
        )


@dataclass(frozen=True)
class Sources:
    """A target is a whole model, and perhaps a PEFT adapter that is applied to it."""

    base: Source
    adapter: Source | None = None

    @property
    def named(self) -> Source:
        """The one that `target.model` names."""
        return self.adapter or self.base


def locate(target: TargetConfig, downloads: bool = True) -> Sources:
    """Find the target's sources. A hub name gives the same commit for as long as a process runs."""
    if not target.model:
        raise InputError("no target: pass --target MODEL, or set target.model in the config")
    named = _source("target.model", target.model, target.revision, downloads)
    if "lora_parameters" in (settings := named.json(ADAPTER_CONFIG)) or "lora_layers" in settings:
        fuse = ["mlx_lm.fuse", "--model", str(settings.get("model", "BASE")), "--adapter-path"]
        raise InputError(
            f"target.model: {target.model} is an MLX adapter, which peft cannot read. Run "
            f"`{shlex.join([*fuse, target.model, '--dequantize'])}`, and name the folder it writes"
        )
    if not settings:
        if target.base or target.base_revision:
            raise InputError(
                f"target.base and target.base_revision are for an adapter, and {target.model} has "
                f"no {ADAPTER_CONFIG}; unset them"
            )
        return Sources(named)
    if named.first_of(CONFIG) and named.first_of(
        "model.safetensors.index.json", "model.safetensors"
    ):
        raise InputError(
            f"target.model: {target.model} holds both a whole model and an adapter, which may be "
            "merged into it already; keep each in a folder of its own"
        )
    name = target.base or settings.get("base_model_name_or_path") or ""
    revision = target.base_revision or (None if target.base else settings.get("revision"))
    try:
        if not name:
            raise InputError(f"its {ADAPTER_CONFIG} names none")
        folder = expanded(name).is_dir() and not target.base_revision
        base = _source("target.base", name, None if folder else revision, downloads)
        if base.first_of(ADAPTER_CONFIG):
            raise InputError(f"{name} is an adapter too")
    except InputError as error:
        raise type(error)(
            f"cannot find the base model of the adapter {target.model}: "
            f"{str(error).removeprefix('target.model: ')}. "
            "To name the base yourself, pass --set target.base=MODEL"
        ) from error
    return Sources(base, named)


def pinned(target: TargetConfig) -> TargetConfig:
    """Return the same target, with each hub name's revision resolved to its commit."""
    found = locate(target)
    base_revision = found.base.revision if found.adapter else None
    return target.changed(revision=found.named.revision, base_revision=base_revision)


def _source(key: str, name: str, revision: str | None, downloads: bool) -> Source:
    folder = expanded(name)
    if not (name.startswith((".", "/", "~")) or name.count("/") > 1 or folder.exists()):
        return _on_hub(name, revision, downloads)
    source = Source(str(folder.absolute()))
    if not source.first_of(CONFIG, ADAPTER_CONFIG):
        raise InputError(f"{key}: {_what_it_is(folder)}")
    if revision:
        raise InputError(f"{key}: {name} is a folder, which has no revision {revision}; unset that")
    return source


def _what_it_is(path: Path) -> str:
    """Say what a path with no config holds, and how to get a target from that."""
    if path.suffix.lower() == ".gguf" or any(path.glob("*.gguf")):
        return (
            f"{path} is a model in GGUF, which cannot be trained on. Name the model that it was "
            "converted from; `export --target-gguf` then fits the drafter to this file"
        )
    if (path / "params.json").is_file():
        return f"{path} {CONSOLIDATED}"
    if path.is_file():
        return f"{path} is a file; name the folder that holds the whole model, with its {CONFIG}"
    patterns = (f"{inner}/{name}" for inner in ("*", "snapshots/*") for name in _CONFIGS)
    if inside := {file.parent for pattern in patterns for file in path.glob(pattern)}:
        last = max(inside, key=lambda one: ([*map(int, re.findall(r"\d+$", one.name))], one))
        return f"{path} is the folder above a model's; name the one that you serve, such as {last}"
    return (
        f"{path / CONFIG} does not exist; name a hub model, or the folder that save_pretrained "
        "wrote"
    )


@functools.cache
def _on_hub(name: str, revision: str | None, downloads: bool) -> Source:
    asked = Source(name, revision, downloads)
    if not (path := asked.first_of(CONFIG, ADAPTER_CONFIG) or asked.fetch(CONFIG)):
        if asked.first_of("params.json"):
            raise InputError(f"target.model: {name} {CONSOLIDATED}")
        raise InputError(
            f"target.model: {name} has neither {CONFIG} nor {ADAPTER_CONFIG}; name a model in "
            "transformers' format, and not a GGUF copy of it"
        )
    return Source(name, path.parent.name, downloads)  # The hub's cache has a folder per commit.


class Stored(NamedTuple):
    """This is what a safetensors file says about one tensor."""

    dtype: str
    shape: list[int]


def files_of(source: Source, on_shard: Callable[..., None] = lambda note: None) -> list[Path]:
    """Return the files that hold a whole model's weights, which are downloaded if need be."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := source.first_of(name):
            return [whole]
        if shards := sorted({*source.json(f"{name}.index.json").get("weight_map", {}).values()}):
            paths = []
            for shard in shards:
                paths.append(_required(source, shard))
                on_shard(note=f"of {len(shards)}")
            return paths
    if source.first_of("params.json"):
        raise InputError(f"target.model: {source.name} {CONSOLIDATED}")
    return [_required(source, "model.safetensors")]


def _required(source: Source, file: str) -> Path:
    if path := source.fetch(file):
        return path
    raise InputError(
        f"target.model: cannot load the weights of {source.name} (it has no {file}); "
        "check the name or the folder"
    )


def stored_tensors(paths: Iterable[Path]) -> dict[str, Stored]:
    """List the tensors of those files that are safetensors, without reading any."""
    tensors = {}
    for path in (path for path in paths if path.suffix == ".safetensors"):
        try:
            with utf8_name(path) as name, safetensors.safe_open(name, "pt") as file:
                for key in file.offset_keys():
                    part = file.get_slice(key)
                    tensors[key] = Stored(part.get_dtype(), part.get_shape())
        except (OSError, safetensors.SafetensorError) as error:
            raise InputError(f"target.model: {path} is damaged; fetch it again") from error
    return tensors


@contextmanager
def utf8_folder(name: str) -> Iterator[str]:
    """Yield a link to a folder whose name tokenizers and safetensors could not open."""
    if as_text(name) == name:
        yield name
        return
    with tempfile.TemporaryDirectory() as scratch:
        (link := Path(scratch, "target")).symlink_to(name)
        yield str(link)


def require_whole(name: str, missing: Collection[str], unread: Iterable[str], config: Any) -> None:
    """Refuse weights of which some were left random, or which hold more than the model took."""
    if missing:
        raise InputError(
            f"the weights of {name} lack {len(missing)} tensors, such as {min(missing)}; "
            "save the whole model with save_pretrained"
        )
    text = config.get_text_config()
    # Some families number their own drafting layers on from the last decoder layer.
    drafting = [
        f".layers.{text.num_hidden_layers + index}."
        for index in range(getattr(text, "num_nextn_predict_layers", None) or 0)
    ]
    unread = [
        key
        for key in unread
        if not (_NOT_NEEDED.fullmatch(key) or any(layer in key for layer in drafting))
    ]
    if unread:
        raise InputError(
            f"the weights of {name} hold {len(unread)} tensors that were left unread, such as "
            f"{min(unread)}, so the features would not be the served model's. Restore the config "
            "files that belong to these weights, or save the model again with save_pretrained"
        )
