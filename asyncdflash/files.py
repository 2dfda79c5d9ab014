"""The files that we write: their paths, atomic writes, versioned JSON, and which are ours.

We replace or delete only what we can tell that we wrote. A run's folder is ours if it holds our
mark, `run.json`, and then so are the names that a run writes in it. A file that stands alone, such
as an exported drafter, carries a mark of its own.

A *sign* is a function that says whether the file at a path is ours. It may raise on a file that it
cannot parse, which counts as no.
"""

import dataclasses
import logging
import os
import re
import stat
import struct
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import orjson

from asyncdflash.errors import InputError
from asyncdflash_cache.files import PARTIAL as PARTIAL
from asyncdflash_cache.files import PRIVATE as PRIVATE
from asyncdflash_cache.files import SHARED as SHARED
from asyncdflash_cache.files import create as create
from asyncdflash_cache.files import replacing as replacing
from asyncdflash_cache.files import sync as sync
from asyncdflash_cache.files import write_atomically as write_atomically

log = logging.getLogger(__name__)

T = TypeVar("T")

Sign = Callable[[Path], bool]

_HEAD_BYTES = 2**20
# A model card from before cards had a checksum. The pattern covers the whole text, so that a card
# which somebody has edited does not match.
_CARD_WITHOUT_CHECKSUM = re.compile(
    r"---\n(base_model: .*\n)?tags: \[dflash, speculative-decoding\]\n---\n\n"
    r"# A DFlash( \d+)? drafter for `.*`\n\nTrained with asyncdflash for .* beside its target\.\n\n"
    r"## Acceptance length\n\n(.* pooled\)|Not measured: .* eval`)\.\n\n## Serving\n\n"
    r"(\S+:\n\n    .*\n\n){3}`target\.gguf` .* script\.\n\n"
    r"## Recipe\n\n\| Key \| Value \|\n\|---\|---\|\n(\| `.*` \| .* \|\n)+"
)


def as_text(value: Any) -> Any:
    """Spell each byte of a name that is not UTF-8 as `\\xe9`, in a string or all through a value.

    JSON, TOML and HTML cannot hold such a byte. `as_name` gives the name back.
    """
    if dataclasses.is_dataclass(value):
        return as_text(vars(value))
    if isinstance(value, dict):
        return {as_text(key): as_text(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_text(inner) for inner in value]
    if isinstance(value, str):
        return re.sub("[\udc80-\udcff]", lambda byte: f"\\x{ord(byte[0]) & 0xFF:x}", value)
    return value


def as_name(text: str) -> str:
    """The path that `as_text` spelled as this text, unless a file has that very name."""
    name = re.sub(r"\\x([89a-f][0-9a-f])", lambda byte: chr(0xDC00 + int(byte[1], 16)), text)
    return text if os.path.lexists(text) else name


def expanded(path: Path | str) -> Path:
    """Expand a leading `~` as a shell would, unless the path exists only as it was typed."""
    meant = Path(as_name(os.path.expanduser(path)))
    if os.path.exists(path) and not os.path.exists(meant):
        log.warning("using %s, as there is no %s", os.path.abspath(path), meant)
        return Path(path).absolute()
    return meant


@contextmanager
def utf8_name(path: Path) -> Iterator[str]:
    """Another name for a file, for a library that takes only names in UTF-8."""
    with path.open("rb") as file:
        yield f"/dev/fd/{file.fileno()}"


def mode_like(data: Iterable[object], folder: Path) -> int:
    """The mode for a file in `folder` that holds text from the data's files.

    It lets in nobody who cannot read them all. Whatever is not a path, such as a data set on the
    hub, sets no limit. The umask still applies when the file is made.
    """
    folder = folder.resolve()
    nearest = next(one for one in (folder, *folder.parents) if os.path.exists(one)).stat()
    group = nearest.st_gid if nearest.st_mode & stat.S_ISGID else os.getegid()
    mode = SHARED
    for file in (one.resolve() for one in data if isinstance(one, Path)):
        # A folder that is above both guards the new file as it does the data.
        gates = [(one, stat.S_IXOTH) for one in file.parents if not folder.is_relative_to(one)]
        for path, bit in [(file, stat.S_IROTH), *gates]:
            found = path.stat()
            for_group, for_others = found.st_mode & bit << 3, found.st_mode & bit
            if not (for_group and (for_others or found.st_gid == group)):
                return PRIVATE
            if not for_others:
                mode &= ~stat.S_IRWXO
    return mode


def restrict(path: Path, mode: int) -> None:
    """Take away from a file or folder, if it is there, the access that `mode` does not give."""
    with suppress(FileNotFoundError, PermissionError):  # Only its owner may change it.
        before = stat.S_IMODE(path.stat().st_mode)
        shut = sum(who for who in (stat.S_IRWXG, stat.S_IRWXO) if not mode & who)
        if before & shut:
            path.chmod(before & ~shut)


def write_json(path: Path, value: Any, mode: int = SHARED) -> None:
    """Replace `path` at once with indented JSON."""
    options = orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE
    write_atomically(path, orjson.dumps(as_text(value), option=options), mode)


class Damaged(InputError):
    """A stored file is not as we wrote it."""

    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged: {why}")


def write_stored(path: Path, version: int, values: Mapping[str, Any], mode: int = SHARED) -> None:
    """Replace `path` at once with these values, marked with the version of their format."""
    write_json(path, {"format": version, **values}, mode)


def read_stored(path: Path, newest: int, *needed: str) -> dict[str, Any]:
    """The values in `path`, which must be of format `newest` or older, and have the `needed` keys.

    Raises `OSError` if it cannot be read, `Damaged` if it is not such a file, and a plain
    `InputError` if a later release wrote it.
    """
    try:
        values = orjson.loads(path.read_bytes())
        require_format(path, values["format"], newest)
        return values | {key: values[key] for key in needed}
    except (ValueError, KeyError, TypeError) as error:
        raise Damaged(path, error) from None


def require_format(path: Path, found: int, newest: int) -> None:
    """Refuse a file that a later release wrote."""
    if found > newest:
        raise InputError(f"{path} has format {found}; upgrade asyncdflash")


def with_fields_of(kind: type[T], values: Mapping[str, Any]) -> T:
    """Make a dataclass from those of the values that it has a field for."""
    names = {field.name for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    return kind(**{name: value for name, value in values.items() if name in names})


def is_foreign(path: Path, sign: Sign) -> bool:
    """Whether something is at `path` that lacks the sign, or that cannot be read for it."""
    try:
        return os.path.lexists(path) and not sign(path)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return os.path.lexists(path)


def require_ours(signs: Mapping[Path, Sign], cure: str) -> None:
    """Raise `InputError`, naming the paths, unless each is free or holds a file of ours."""
    if names := [str(path) for path, sign in signs.items() if is_foreign(path, sign)]:
        more = f" and {len(names) - 8:,} more" if len(names) > 8 else ""
        raise InputError(
            f"asyncdflash cannot tell that it wrote {', '.join(names[:8])}{more}, and never "
            f"replaces or deletes the files of others; {cure}"
        )


def is_lock(path: Path) -> bool:
    """Whether this could be one of our lock files, which are always empty."""
    return path.is_file() and not path.stat().st_size


def never(_: Path) -> bool:
    """Say no: this is the sign for a path at which nothing of ours can be."""
    return False


def _head(path: Path) -> bytes:
    if not path.is_file():
        raise ValueError("it is not a file")
    with path.open("rb") as file:
        return file.read(_HEAD_BYTES)


def _is_record(path: Path) -> bool:
    keys = {"format", "target", "began", "identity"}
    return path.is_file() and keys <= orjson.loads(path.read_bytes()).keys()


def is_run(folder: Path) -> bool:
    """Whether a folder is a run's. It is if it holds our mark, which is the run's record."""
    mark = folder / "run.json"
    return os.path.lexists(mark) and not is_foreign(mark, _is_record)


def is_report(path: Path) -> bool:
    """Whether this is our report, which has our name in its title."""
    return " · asyncdflash</title>".encode() in _head(path)


def with_checksum(card: str) -> str:
    """Add a last line to a model card, with a checksum by which any later edit shows."""
    return f"{card}\n<!-- asyncdflash card, format 1, {zlib.crc32(card.encode()):08x} -->\n"


def is_card(path: Path) -> bool:
    """Whether this is a model card that we wrote and that nobody has edited since."""
    text = _head(path).decode()
    return text == with_checksum(text.rpartition("\n<!--")[0]) or bool(
        _CARD_WITHOUT_CHECKSUM.fullmatch(text)
    )


def is_drafter_config(path: Path) -> bool:
    """Whether a drafter's config.json has our section and was not saved again by transformers.

    transformers keeps our section when it saves a drafter, and adds its own version.
    """
    values = orjson.loads(_head(path))
    return "format" in values["asyncdflash"] and "transformers_version" not in values


def has_drafter_tensors(path: Path) -> bool:
    """Whether a safetensors file is laid out as our drafters are, as another trainer's may be."""
    head = _head(path).ljust(8)
    tensors = orjson.loads(head[8 : 8 + struct.unpack_from("<Q", head)[0]])
    tensors.pop("__metadata__")
    return "hidden_norm.weight" in tensors and all(t["dtype"] == "BF16" for t in tensors.values())


def drafter_signs(folder: Path, lone_weights: Sign) -> dict[Path, Sign]:
    """Give the signs of the files that an export to `folder` would replace.

    Other weights there, which a server might load in place of ours, are never ours.

    Weights are known by the config beside them. An export that was killed may have left them with
    none, and then `lone_weights` decides.
    """
    config = folder / "config.json"

    def is_weights(path: Path) -> bool:
        if not config.exists():
            return lone_weights(path)
        return is_drafter_config(config) and has_drafter_tensors(path)

    others = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin")
    return {
        folder: Path.is_dir,
        **{path: never for pattern in others for path in sorted(folder.glob(pattern))},
        config: is_drafter_config,
        folder / "model.safetensors": is_weights,
        folder / "README.md": is_card,
    }
