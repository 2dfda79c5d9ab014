"""A bundle's payload: a gzipped tar of plain files, checked whole before one is written."""

import gzip
import io
import stat
import tarfile
import zlib
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from asyncdflash_cache.errors import Refused, UsageError, excerpt


def pack(folder: Path, files: Iterable[Path]) -> tuple[bytes, int, int]:
    """Pack these files of the folder. Returns the payload, their count and the unpacked size."""
    root = folder.resolve()
    paths = sorted({(folder / file).parent.resolve() / file.name for file in files})
    tar = io.BytesIO()
    with tarfile.open(fileobj=tar, mode="w") as archive:
        for path in paths:
            mode = path.lstat().st_mode
            if not path.is_relative_to(root) or not stat.S_ISREG(mode):
                raise UsageError(f"cannot bundle {path}: it is not a plain file inside {folder}")
            content = path.read_bytes()
            member = tarfile.TarInfo(path.relative_to(root).as_posix())
            member.size = len(content)
            member.mode = 0o755 if mode & stat.S_IXUSR else 0o644
            archive.addfile(member, io.BytesIO(content))
    # The lowest level, because every miss waits for this.
    return gzip.compress(tar.getbuffer(), compresslevel=1, mtime=0), len(paths), tar.tell()


class Archive:
    """A payload whose members are all safe to write. Constructing one raises `Refused` if not."""

    def __init__(self, payload: bytes, unpacked_bytes: int) -> None:
        try:
            # One byte more than stated is enough to expose a bomb, and never inflates it.
            self._tar = zlib.decompressobj(wbits=31).decompress(payload, unpacked_bytes + 1)
            if len(self._tar) != unpacked_bytes:
                raise Refused(f"it does not unpack to its stated size, {unpacked_bytes} bytes")
            with tarfile.open(fileobj=io.BytesIO(self._tar), mode="r:") as archive:
                self.members = archive.getmembers()
        except (zlib.error, tarfile.TarError, ValueError):
            raise Refused("damaged: its payload is not a gzipped tar") from None
        _check(self.members)

    def unpack(self, folder: Path) -> None:
        """Write the files into the folder."""
        tar = memoryview(self._tar)
        for member in self.members:
            path = folder / member.name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(tar[member.offset_data : member.offset_data + member.size])
            if member.mode & stat.S_IXUSR:
                path.chmod(0o755)


def _check(members: list[tarfile.TarInfo]) -> None:
    taken = {str(parent) for member in members for parent in PurePosixPath(member.name).parents}
    for member in members:
        name = f"its member '{excerpt(member.name)}'"
        if member.issym() or member.islnk():
            raise Refused(f"{name} is a link")
        if not member.isreg() or member.issparse():
            raise Refused(f"{name} is not a plain file")
        parts = member.name.split("/")
        if {"", ".", ".."} & set(parts):
            raise Refused(f"{name} would leave the folder")
        if "\0" in member.name or any(len(part.encode(errors="replace")) > 255 for part in parts):
            raise Refused(f"{name} is not a possible file name")
        if member.name in taken:
            raise Refused(f"{name} appears twice")
        taken.add(member.name)
