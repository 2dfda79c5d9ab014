"""A checksum of every byte of a target's weights, for which each file is read only once.

The cache remembers a file's checksum beside its size, inode and times, which any write changes.
The checksum is by tensor, so it survives a move, a copy and a re-shard.
"""

import hashlib
import os
import struct
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import BinaryIO

import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.base.files import write_json
from asyncdflash.base.progress import phase
from asyncdflash.config import Config, TargetConfig
from asyncdflash.model.target.pretrained import weight_files
from asyncdflash_cache import Cache

FORMAT = 1
_CHUNK_BYTES = 2**22
_READERS = 8
_SAMPLE_BYTES = 4096


def weights_checksum(config: Config) -> str:
    """The checksum of the target's weights, which are downloaded if they are not here yet."""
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
    return f"{total:016x}"


def tensor_spans(path: Path, file: BinaryIO) -> dict[str, tuple[int, int]]:
    """Where each tensor of a safetensors file starts and stops."""
    size = os.fstat(file.fileno()).st_size
    try:
        (length,) = struct.unpack("<Q", file.read(8))
        index = orjson.loads(file.read(min(length, size)))
        index.pop("__metadata__", None)
        offsets = {name: tensor["data_offsets"] for name, tensor in index.items()}
        if all(0 <= start <= stop <= size - 8 - length for start, stop in offsets.values()):
            return {name: (8 + length + a, 8 + length + b) for name, (a, b) in offsets.items()}
    except (ValueError, KeyError, TypeError, AttributeError, struct.error):
        pass
    raise InputError(f"target.model: {path} is damaged; fetch it again")


def _remembered(folder: Path, path: Path) -> int:
    file, began = path.stat(), time.time_ns()
    state = {
        "format": FORMAT,
        "file": f"{file.st_size} {file.st_ino} {file.st_mtime_ns} {file.st_ctime_ns}",
    }
    note = folder / f"{hashlib.sha256(bytes(path.resolve())).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, KeyError, AttributeError, TypeError):
        known = orjson.loads(note.read_bytes())
        if known.items() >= state.items():
            return int(known["checksum"], 16)
    checksum = _read(path)
    # A second write within one tick of the disk's clock would leave the times as they are.
    tick = 2 * 10**7 if file.st_ctime_ns % 10**9 else 2 * 10**9
    if abs(began - file.st_ctime_ns) > tick:
        with suppress(OSError):  # A cache that cannot be written costs only the reading.
            folder.mkdir(parents=True, exist_ok=True)
            write_json(note, state | {"checksum": f"{checksum:016x}"})
    return checksum


def _read(path: Path) -> int:
    """CRC-32 is as fast as a disk, and it is changes by accident that must show."""
    total = 0
    with path.open("rb") as file:
        whole = {path.name: (0, path.stat().st_size)}
        spans = tensor_spans(path, file) if path.suffix == ".safetensors" else whole
        for name, (start, stop) in sorted(spans.items(), key=lambda one: one[1]):
            digest = hashlib.sha256(name.encode())
            file.seek(start)
            for at in range(start, stop, _CHUNK_BYTES):
                digest.update(zlib.crc32(file.read(min(_CHUNK_BYTES, stop - at))).to_bytes(4))
            total ^= int.from_bytes(digest.digest()[:8])
    return total


def weights_digest(target: TargetConfig) -> str:
    """From the start of every tensor. It is all that a run of format 1 knows of its target."""
    samples: dict[str, str] = {}
    for path in weight_files(target):
        samples |= _samples(path)
    return hashlib.sha256(orjson.dumps(samples, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def _samples(path: Path) -> dict[str, str]:
    size = path.stat().st_size
    with path.open("rb") as file:
        if path.suffix == ".safetensors":
            spans = tensor_spans(path, file)
        else:
            spans = {f"{path.name}:{i}": (size * i // 1024, size) for i in range(1024)}
        samples = {}
        for name, (start, stop) in spans.items():
            file.seek(start)
            samples[name] = hashlib.sha256(file.read(min(_SAMPLE_BYTES, stop - start))).hexdigest()
    return samples
