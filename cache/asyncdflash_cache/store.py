"""What a store is, and the store that is a folder: a remote one, or the local cache's own."""

import os
import secrets
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from asyncdflash_cache.bundle import MAX_BYTES, MAX_HEADER_BYTES, Bundle, Header
from asyncdflash_cache.errors import StoreError, UsageError
from asyncdflash_cache.key import file_name
from asyncdflash_cache.locks import locked_if_possible, sweep
from asyncdflash_cache.ownership import is_half_written


class Store(ABC):
    """A flat set of files, each written whole or not at all. Failures raise `StoreError`."""

    name: str  # safe to show
    read_only = False

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """Return at most the first `limit` bytes of a file, or None if it is not there."""

    @abstractmethod
    def write(self, name: str, content: bytes) -> None:
        """Create or replace a file, atomically."""

    @abstractmethod
    def names(self) -> list[str] | None:
        """List the files' names, or return None if this kind of store cannot be listed."""

    def alone(self) -> AbstractContextManager[None]:
        """Keep other publishers away from the index, if this kind of store can."""
        return nullcontext()

    def require_writable(self) -> None:
        """Raise `UsageError` if this kind of store can only be read."""
        if self.read_only:
            raise UsageError(f"{self.name} is read-only: push to the folder or bucket behind it")

    def header(self, key: str) -> Header | None:
        """Read and check only the header of the key's bundle, or return None if there is none."""
        start = self.read(file_name(key), MAX_HEADER_BYTES)
        return None if start is None else Header.parse(key, start)

    def bundle(self, key: str) -> Bundle | None:
        """Read and check the key's bundle, or return None if there is none."""
        content = self.read(file_name(key), MAX_BYTES)
        return None if content is None else Bundle.parse(key, content)

    def put(self, bundle: Bundle) -> None:
        """Store a bundle under its key, in place of any that is there."""
        self.write(file_name(bundle.header.manifest.key), bundle.encode())


class FolderStore(Store):
    """A store in a folder. fsspec's local files would be neither atomic nor forced to the disk."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.name = str(folder)

    def read(self, name: str, limit: int) -> bytes | None:
        """Return at most the first `limit` bytes of a file, or None if it is not there."""
        try:
            with (self.folder / name).open("rb") as file:
                return file.read(min(limit, os.fstat(file.fileno()).st_size))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise StoreError(f"cannot read {self.folder / name}: {error.strerror}") from None

    def write(self, name: str, content: bytes) -> None:
        """Write the file under another name, force it to the disk, and rename it."""
        self.sweep()
        partial = self.folder / f".{name}.{secrets.token_hex(8)}.partial"
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked_if_possible(partial.with_suffix(".lock")):
                try:
                    with partial.open("xb") as file:
                        file.write(content)
                        file.flush()
                        os.fsync(file.fileno())
                    partial.replace(self.folder / name)
                finally:
                    partial.unlink(missing_ok=True)
        except OSError as error:
            raise StoreError(f"cannot write to {self.folder}: {error.strerror}") from None

    def names(self) -> list[str]:
        """List the folder."""
        try:
            return os.listdir(self.folder)
        except OSError as error:
            raise StoreError(f"cannot read {self.folder}: {error.strerror}") from None

    def alone(self) -> AbstractContextManager[None]:
        """Lock the index against other publishers, if the filesystem has locks."""
        return locked_if_possible(self.folder / ".index.lock")

    def require_folder(self) -> None:
        """Raise `UsageError` if the folder does not exist."""
        if not os.path.isdir(self.folder):
            raise UsageError(f"{self.folder} is not a folder: give the one that was pushed to")

    def sweep(self, dry_run: bool = False) -> list[Path]:
        """Remove what killed writers left half written. Returns what went, or would go."""
        try:
            left = list(filter(is_half_written, self.folder.glob(".*")))
        except OSError:
            return []
        return sweep((path.with_suffix(".lock") for path in left), ".partial", dry_run)
