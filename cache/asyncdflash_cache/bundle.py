"""The bundle format: three lines of text, then the payload.

The lines are the format's version, the manifest, and the proofs: a checksum of the first two lines,
and the signatures over them.

The signatures travel in the same file as what they sign, so one rename or one PUT publishes both
and no race can pair one publisher's payload with another's signature. A bundle is held in memory,
so the bytes that were verified are the bytes that get unpacked.
"""

import hashlib
import re
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import orjson

from asyncdflash_cache.archive import Archive, pack
from asyncdflash_cache.errors import FutureVersion, Refused, excerpt
from asyncdflash_cache.key import Fields, are_fields_of, key_of
from asyncdflash_cache.signing import Signature, fingerprint

FORMAT = 1
MAX_HEADER_BYTES = 2**18
MAX_PAYLOAD_BYTES = 2**30  # packed, and unpacked too
MAX_BYTES = MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES

_MAGIC = b"asyncdflash-bundle "
_YEAR_10000 = 253402300800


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


@dataclass(frozen=True)
class Header:
    """A bundle's three lines of text, which can be checked without its payload."""

    manifest: Manifest
    # The first two lines, as stored. They hold the key and the payload's hash, so a signature
    # over them binds the one to the other.
    signed: bytes
    signatures: tuple[Signature, ...] = ()

    @classmethod
    def parse(cls, key: str, start: bytes) -> Self:
        """Check and read the header from the start of the file that a store holds under `key`."""
        lines = start[:MAX_HEADER_BYTES].split(b"\n", 3)
        if len(lines) > 1:
            _check_version(lines[0])
        if len(lines) < 4:
            raise Refused("truncated: its header is incomplete")
        try:
            signatures = tuple(
                Signature(bytes.fromhex(one["public_key"]), bytes.fromhex(one["signature"]))
                for one in orjson.loads(lines[2])["signatures"]
            )
            header = cls(
                Manifest(**orjson.loads(lines[1])), b"%b\n%b\n" % (*lines[:2],), signatures
            )
        except (ValueError, TypeError, KeyError):
            raise Refused("damaged: its header cannot be read") from None
        # Encoding recomputes the checksum, so this leaves no byte of the header unchecked.
        if not start.startswith(header.encode()):
            raise Refused("damaged: its manifest does not match its checksum")
        _check_manifest(key, header.manifest)
        for signature in signatures:
            if not signature.matches(header.signed):
                raise Refused(f"its signature by key {fingerprint(signature.public)} is invalid")
        return header

    def encode(self) -> bytes:
        """Return the three lines as they are stored."""
        proofs = {
            "sha256": hashlib.sha256(self.signed).hexdigest(),
            "signatures": [
                {"public_key": one.public.hex(), "signature": one.value.hex()}
                for one in self.signatures
            ],
        }
        return self.signed + orjson.dumps(proofs) + b"\n"

    @property
    def signers(self) -> frozenset[bytes]:
        """The public keys that signed the bundle."""
        return frozenset(signature.public for signature in self.signatures)

    @property
    def fingerprints(self) -> list[str]:
        """The signers' short names, in order."""
        return sorted(map(fingerprint, self.signers))


@dataclass(frozen=True)
class Bundle:
    """The compiled code of one key, as one file: a header and a packed payload."""

    header: Header
    payload: bytes

    @classmethod
    def build(cls, fields: Fields, folder: Path, files: Iterable[Path]) -> Self:
        """Pack these files of the folder into an unsigned bundle."""
        return cls.around(fields, *pack(folder, files))

    @classmethod
    def around(cls, fields: Fields, payload: bytes, files: int, unpacked_bytes: int) -> Self:
        """Make an unsigned bundle from a payload that is already packed."""
        manifest = Manifest(
            key=key_of(fields),
            created=int(time.time()),
            files=files,
            unpacked_bytes=unpacked_bytes,
            payload_bytes=len(payload),
            payload_sha256=hashlib.sha256(payload).hexdigest(),
            fields=dict(fields),
        )
        signed = b"%b%d\n%b\n" % (_MAGIC, FORMAT, orjson.dumps(asdict(manifest)))
        return cls(Header(manifest, signed), payload)

    @classmethod
    def parse(cls, key: str, content: bytes) -> Self:
        """Check every byte of the file that a store holds under `key`. Nothing is decompressed."""
        header = Header.parse(key, content)
        payload = content[len(header.encode()) :]
        stated = header.manifest.payload_bytes
        if len(payload) < stated:
            raise Refused(f"truncated: {len(payload)} of its payload's {stated} bytes are there")
        if hashlib.sha256(payload).hexdigest() != header.manifest.payload_sha256:
            raise Refused("damaged: its payload does not match its checksum")
        return cls(header, payload)

    def encode(self) -> bytes:
        """Return the bundle as it is stored."""
        return self.header.encode() + self.payload

    def with_signatures(self, more: Iterable[Signature]) -> Self:
        """Return the bundle with these signatures added, and one at most from each signer."""
        by_key = {one.public: one for one in (*self.header.signatures, *more)}
        return replace(self, header=replace(self.header, signatures=tuple(by_key.values())))

    def archive(self) -> Archive:
        """Decompress the payload, and raise `Refused` unless every member is safe to write."""
        return Archive(self.payload, self.header.manifest.unpacked_bytes)


def _check_version(line: bytes) -> None:
    found = re.fullmatch(_MAGIC + rb"([1-9]\d{0,8})", line)
    if not found:
        raise Refused("damaged: it does not start as a bundle does")
    if int(found[1]) > FORMAT:
        raise FutureVersion(
            f"its format is version {int(found[1])}, and this release reads version {FORMAT}: "
            "upgrade asyncdflash"
        )


def _check_manifest(key: str, manifest: Manifest) -> None:
    if manifest.key != key:
        raise Refused(f"renamed: it was built as {excerpt(str(manifest.key))}")
    if not are_fields_of(key, manifest.fields):
        raise Refused("renamed: its fields do not give its key")
    numbers = (manifest.created, manifest.files, manifest.payload_bytes, manifest.unpacked_bytes)
    if not all(type(n) is int and n >= 0 for n in numbers) or manifest.created >= _YEAR_10000:
        raise Refused("damaged: its manifest holds an impossible number")
    size = max(manifest.payload_bytes, manifest.unpacked_bytes)
    if size > MAX_PAYLOAD_BYTES:
        raise Refused(f"too large: {size} bytes, and the limit is {MAX_PAYLOAD_BYTES}")
