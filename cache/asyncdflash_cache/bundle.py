"""The bundle format: three lines of text, then a gzipped tar of plain files.

The lines are the format's version, the manifest, and the proofs: a checksum of the first two lines,
and the signatures over them. The signatures travel in the same file as what they sign, so one
rename or one PUT publishes both. A bundle is held in memory, so the bytes that were verified are
the bytes that get unpacked.
"""

import gzip
import hashlib
import io
import re
import tarfile
import time
import zlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Self

import orjson

from asyncdflash_cache.errors import FutureVersion, Refused, excerpt
from asyncdflash_cache.signing import Signatures, fingerprint, is_signature

Fields = Mapping[str, str]  # the named strings that describe some compiled code

FORMAT = 1
KEY = "[0-9a-f]{32}"  # the pattern of a whole key
MAX_HEADER_BYTES = 2**18
MAX_PAYLOAD_BYTES = 2**30  # packed, and unpacked too
_MAX_NUMBER = 2**37  # As seconds, this is still a date.
_MAGIC = b"asyncdflash-bundle "


def key_of(fields: Fields) -> str:
    """Return the key of these fields, which is their hash. Their order does not matter."""
    return _sha256(orjson.dumps(dict(fields), option=orjson.OPT_SORT_KEYS))[:32]


def are_fields_of(key: str, fields: object) -> bool:
    """Whether something read from a store is the set of fields that gives `key`."""
    return (
        isinstance(fields, dict)
        and all(isinstance(value, str) for value in fields.values())
        and key_of(fields) == key
    )


@dataclass(frozen=True)
class Manifest:
    """A bundle's description of itself: its key, the key's fields, and its payload's hash."""

    key: str
    created: int  # Unix seconds
    files: int
    unpacked_bytes: int
    payload_bytes: int
    payload_sha256: str
    fields: dict[str, str]

    def check(self, key: str) -> None:
        """Raise `Refused` unless this describes a bundle of the key, within the limits."""
        if self.key != key or not are_fields_of(key, self.fields):
            raise Refused(f"renamed: it was built as {key_of(self.fields)}")
        numbers = (self.created, self.files, self.payload_bytes, self.unpacked_bytes)
        if not all(type(number) is int and 0 <= number < _MAX_NUMBER for number in numbers):
            raise Refused("damaged: its manifest holds an impossible number")
        if (size := max(self.payload_bytes, self.unpacked_bytes)) > MAX_PAYLOAD_BYTES:
            raise Refused(f"too large: {size} bytes, and the limit is {MAX_PAYLOAD_BYTES}")


@dataclass(frozen=True)
class Bundle:
    """The compiled code of one key, as one file."""

    manifest: Manifest
    # The first two lines, as stored. They hold the key and the payload's hash, so a signature
    # over them binds the one to the other.
    signed: bytes
    signatures: Signatures
    payload: bytes

    @classmethod
    def build(cls, fields: Fields, folder: Path, files: Iterable[Path]) -> Self:
        """Pack these files of the folder into an unsigned bundle."""
        root, tar = folder.resolve(), io.BytesIO()
        paths = sorted({(folder / file).parent.resolve() / file.name for file in files})
        with tarfile.open(fileobj=tar, mode="w") as archive:
            for path in paths:
                if path.is_symlink() or not path.is_relative_to(root):
                    raise Refused(f"{path} is not a plain file inside {folder}")
                content = path.read_bytes()
                member = tarfile.TarInfo(str(path.relative_to(root)))  # with no owner and no time
                member.size, member.mode = len(content), path.stat().st_mode & 0o755
                archive.addfile(member, io.BytesIO(content))
        return cls.around(fields, tar.getvalue(), len(paths))

    @classmethod
    def around(cls, fields: Fields, tar: bytes, files: int) -> Self:
        """Make an unsigned bundle from a tar of this many files."""
        # The lowest level, because every miss waits for this.
        payload = gzip.compress(tar, compresslevel=1, mtime=0)
        manifest = Manifest(
            key=key_of(fields),
            created=int(time.time()),
            files=files,
            unpacked_bytes=len(tar),
            payload_bytes=len(payload),
            payload_sha256=_sha256(payload),
            fields=dict(fields),
        )
        manifest.check(manifest.key)  # Never store what a reader would refuse.
        return cls(manifest, b"%b%d\n%b\n" % (_MAGIC, FORMAT, orjson.dumps(manifest)), {}, payload)

    @classmethod
    def parse_header(cls, key: str, start: bytes) -> Self:
        """Check and read the three lines of the key's file. The result has no payload."""
        lines = start[:MAX_HEADER_BYTES].split(b"\n", 3)
        if len(lines) > 1:
            _check_version(lines[0])
        if len(lines) < 4:
            raise Refused("truncated: its header is incomplete")
        try:
            signatures = {
                bytes.fromhex(one["public_key"]): bytes.fromhex(one["signature"])
                for one in orjson.loads(lines[2])["signatures"]
            }
            manifest = Manifest(**orjson.loads(lines[1]))
            header = cls(manifest, b"%b\n%b\n" % (lines[0], lines[1]), signatures, b"")
            # Encoding recomputes the checksum, so this leaves no byte of the header unchecked.
            if not start.startswith(header.encode()):
                raise Refused("damaged: its manifest does not match its checksum")
            manifest.check(key)
        except (ValueError, TypeError, KeyError):
            raise Refused("damaged: its header cannot be read") from None
        for public, signature in signatures.items():
            if not is_signature(signature, header.signed, public):
                raise Refused(f"its signature by key {fingerprint(public)} is invalid")
        return header

    @classmethod
    def parse(cls, key: str, content: bytes) -> Self:
        """Check every byte of the key's file. Nothing is decompressed."""
        header = cls.parse_header(key, content)
        payload = content[len(header.encode()) :]
        if _sha256(payload) != header.manifest.payload_sha256:
            raise Refused("truncated or damaged: its payload does not match its checksum")
        return replace(header, payload=payload)

    def encode(self) -> bytes:
        """Return the bundle as it is stored."""
        signatures = [
            {"public_key": public.hex(), "signature": signature.hex()}
            for public, signature in self.signatures.items()
        ]
        proofs = orjson.dumps({"sha256": _sha256(self.signed), "signatures": signatures})
        return self.signed + proofs + b"\n" + self.payload

    def with_signatures(self, more: Signatures) -> Self:
        """Return the bundle with these signatures added."""
        return replace(self, signatures=self.signatures | more)

    def unpack(self, folder: Path) -> None:
        """Write the files into an empty folder."""
        tar, members = self.inflate()
        for member in members:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar[member.offset_data : member.offset_data + member.size])
            path.chmod(member.mode & 0o755)

    def inflate(self) -> tuple[bytes, list[tarfile.TarInfo]]:
        """Return the tar and its members, or raise `Refused` unless all are safe to write."""
        size = self.manifest.unpacked_bytes
        try:
            # One byte more than stated is enough to expose a bomb, and never inflates it.
            tar = zlib.decompressobj(wbits=31).decompress(self.payload, size + 1)
            if len(tar) != size:
                raise Refused(f"it does not unpack to its stated size, {size} bytes")
            with tarfile.open(fileobj=io.BytesIO(tar), mode="r:") as archive:
                members = archive.getmembers()
        except (zlib.error, tarfile.TarError, ValueError):
            raise Refused("damaged: its payload is not a gzipped tar") from None
        # tarfile's data filter would let links through, and Python has it only from 3.11.4.
        folders = {folder for member in members for folder in PurePosixPath(member.name).parents}
        for member in members:
            name = PurePosixPath(member.name)
            if not member.isfile() or name.is_absolute() or ".." in name.parts or name in folders:
                raise Refused(f"its member '{excerpt(member.name)}' is not a plain file inside it")
        return tar, members


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _check_version(line: bytes) -> None:
    found = re.fullmatch(_MAGIC + rb"([1-9]\d{0,8})", line)
    if not found:
        raise Refused("damaged: it does not start as a bundle does")
    if int(found[1]) > FORMAT:
        raise FutureVersion(
            f"its format is version {int(found[1])}, and this release reads version {FORMAT}: "
            "upgrade asyncdflash"
        )
