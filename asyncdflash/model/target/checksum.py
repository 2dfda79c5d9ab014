"""The checksum that tells whether a target's weights have changed. Runs and answers store it.

It covers every byte. A file is read only once: the cache remembers its checksum beside its size,
inode and times, which any write changes. It goes by tensor, so it survives a move, a copy and, for
safetensors, a re-shard. Its value must not change, or saved runs would no longer resume.
"""

import hashlib
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import orjson

from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.files import read_stored, write_stored
from asyncdflash.model.target.adapter import Adapter
from asyncdflash.model.target.pretrained import weight_files
from asyncdflash.model.target.source import locate
from asyncdflash.progress import phase
from asyncdflash_cache import Cache

FORMAT = 1
_CHUNK_BYTES = 2**22
_READERS = 8

_Spans = dict[str, tuple[int, int]]  # where each named part of a file starts and stops


def weights_checksum(config: Config) -> str:
    """Return the checksum of all the weights, which are downloaded if they are not here yet."""
    paths, total = weight_files(config.target), 0
    of_file = partial(_remembered, Cache(config.cache.folder).weights)
    readers = ThreadPoolExecutor(_READERS)
    try:
        with phase("checking the weights", len(paths), "files") as progress:
            for part in readers.map(of_file, paths):
                total ^= part
                progress.advance()
    finally:
        readers.shutdown(wait=False, cancel_futures=True)  # a signal need not wait for a shard
    if adapter := locate(config.target).adapter:  # Its settings scale its weights.
        settings = orjson.dumps(Adapter(adapter).settings, option=orjson.OPT_SORT_KEYS)
        total ^= int.from_bytes(hashlib.sha256(settings).digest()[:8])
    return f"{total:016x}"


def _remembered(folder: Path, path: Path) -> int:
    """Return a file's checksum: from its note in `folder` if the file is unchanged, or afresh."""
    file, began = path.stat(), time.time_ns()
    state = f"{file.st_size} {file.st_ino} {file.st_mtime_ns} {file.st_ctime_ns}"
    note = folder / f"{hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]}.json"
    with suppress(OSError, InputError, ValueError, TypeError):
        known = read_stored(note, FORMAT, "file", "checksum")
        if known["file"] == state:
            return int(known["checksum"], 16)
    checksum = _read(path)
    # A second write within one tick of the disk's clock would leave the times as they are.
    tick = 2 * 10**7 if file.st_ctime_ns % 10**9 else 2 * 10**9
    if abs(began - file.st_ctime_ns) > tick:
        with suppress(OSError):  # A cache that cannot be written costs only the reading.
            folder.mkdir(parents=True, exist_ok=True)
            write_stored(note, FORMAT, {"file": state, "checksum": f"{checksum:016x}"})
    return checksum


def _read(path: Path) -> int:
    """Checksum one file. CRC-32 keeps up with a disk, and only accidental changes must show."""
    total = 0
    for name, file, length in tensors_in(path, {path.name: (0, path.stat().st_size)}):
        digest = hashlib.sha256(name.encode())
        for left in range(length, 0, -_CHUNK_BYTES):
            digest.update(zlib.crc32(file.read(min(_CHUNK_BYTES, left))).to_bytes(4))
        total ^= int.from_bytes(digest.digest()[:8])
    return total


def tensors_in(path: Path, otherwise: _Spans) -> Iterator[tuple[str, BinaryIO, int]]:
    """Yield each tensor's name, the file at its first byte, and its length, in the disk's order.

    Only a safetensors file says where its tensors are. For any other, `otherwise` stands in.
    """
    with path.open("rb") as file:
        spans = _header(path, file) if path.suffix == ".safetensors" else otherwise
        for name, (start, stop) in sorted(spans.items(), key=lambda one: one[1]):
            file.seek(start)
            yield name, file, stop - start


def _header(path: Path, file: BinaryIO) -> _Spans:
    """Read from a safetensors file's header where each tensor starts and stops."""
    size, length = path.stat().st_size, int.from_bytes(file.read(8), "little")
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        index = orjson.loads(file.read(min(length, size)))
        index.pop("__metadata__", None)
        offsets = {name: tensor["data_offsets"] for name, tensor in index.items()}
        if all(0 <= start <= stop <= size - 8 - length for start, stop in offsets.values()):
            return {name: (8 + length + a, 8 + length + b) for name, (a, b) in offsets.items()}
    raise InputError(f"target.model: {path} is damaged; fetch it again")
