"""Stores of bundles: a folder, a web server, and S3 or whatever else fsspec can write to.

httpx2 and fsspec are imported on use, since they are slow to import and most runs have no URL.
"""

import logging
import os
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from asyncdflash_cache.bundle import KEY, MAX_HEADER_BYTES, MAX_PAYLOAD_BYTES, Bundle
from asyncdflash_cache.credentials import censor, login, redact, split_url
from asyncdflash_cache.errors import InputError, StoreError, excerpt
from asyncdflash_cache.files import PARTIAL, write_atomically

_S3 = ("s3", "s3a")
# In these an object appears whole or not at all. Other filesystems need a rename.
_BUCKETS = (*_S3, "gs", "gcs", "az", "abfs")
_HALF_WRITTEN = rf"\.({KEY}\.bundle|index\.json)\.[0-9a-f]{{16}}\..*partial"
_ABANDONED_SECONDS = 3600


class Store(ABC):
    """A flat set of files, each written whole or not at all. Failures raise `StoreError`."""

    def __init__(self, url: str) -> None:
        self.name = redact(url, marked=False).rstrip("/")  # safe to show
        self._url = url

    @abstractmethod
    def read(self, name: str, limit: int) -> bytes | None:
        """Return at most the first `limit` bytes of a file, or None if it is not there."""

    def write(self, name: str, content: bytes) -> None:
        """Create or replace a file, if this kind of store can."""
        raise StoreError(f"{self.name} is read-only")

    def names(self) -> list[str]:
        """List the files' names, if this kind of store can."""
        raise StoreError(f"{self.name} cannot be listed")

    def header(self, key: str) -> Bundle | None:
        """Read and check only the header of the key's bundle, or return None if there is none."""
        start = self.read(f"{key}.bundle", MAX_HEADER_BYTES)
        return None if start is None else Bundle.parse_header(key, start)

    def bundle(self, key: str) -> Bundle | None:
        """Read and check the key's bundle, or return None if there is none."""
        content = self.read(f"{key}.bundle", MAX_HEADER_BYTES + MAX_PAYLOAD_BYTES)
        return None if content is None else Bundle.parse(key, content)

    def put(self, bundle: Bundle) -> None:
        """Store a bundle under its key, in place of any that is there."""
        self.write(f"{bundle.manifest.key}.bundle", bundle.encode())

    def list_keys(self) -> list[str]:
        """List the keys of the bundles."""
        matches = (re.fullmatch(rf"({KEY})\.bundle", name) for name in self.names())
        return sorted(match[1] for match in matches if match)

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Every backend has exceptions of its own, and their text may quote credentials.
            reason = excerpt(censor(str(error) or type(error).__name__, self._url), 300)
            raise StoreError(f"cannot {verb} {self.name}: {reason}") from None


class FolderStore(Store):
    """A store in a folder: a remote one, or the local cache's own."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.name, self._url = folder, str(folder), ""

    def read(self, name: str, limit: int) -> bytes | None:
        """Read the start of a file."""
        absent = suppress(FileNotFoundError, NotADirectoryError)
        with self._trying_to("read"), absent, (self.folder / name).open("rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size))
        return None

    def write(self, name: str, content: bytes) -> None:
        """Write a file under another name, and rename it."""
        self.sweep()
        with self._trying_to("write to"):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / name, content, alone=False)

    def names(self) -> list[str]:
        """List the folder."""
        with self._trying_to("read"):
            return os.listdir(self.folder)

    def sweep(self, dry_run: bool = False) -> list[Path]:
        """Remove what killed writers left half written. Returns what went, or would go."""
        gone = []
        with suppress(OSError):
            for path in sorted(self.folder.glob(".*partial")):
                age = time.time() - path.lstat().st_mtime
                if re.fullmatch(_HALF_WRITTEN, path.name) and age > _ABANDONED_SECONDS:
                    if not dry_run:
                        path.unlink()
                    gone.append(path)
        return gone


class HttpStore(Store):
    """A store behind a static web server, which can be neither written nor listed."""

    def __init__(self, url: str, timeout_seconds: float) -> None:
        super().__init__(url)
        self._seconds = timeout_seconds + 1  # The caller's own timeout comes first.

    def read(self, name: str, limit: int) -> bytes | None:
        """Download the start of a file, with one GET."""
        import httpx2

        logging.getLogger("httpx2").setLevel(logging.WARNING)  # It logs each URL with its query.
        url = urlsplit(self._url)
        url = url._replace(path=f"{url.path.rstrip('/')}/{name}")
        content = bytearray()
        get = httpx2.stream("GET", url.geturl(), follow_redirects=True, timeout=self._seconds)
        with self._trying_to("read"), get as response:
            if response.status_code == 404:
                return None
            if not response.is_success:
                raise StoreError(f"status {response.status_code} for {name}")
            for chunk in response.iter_bytes():
                content += chunk
                if len(content) >= limit:
                    break
        return bytes(memoryview(content)[:limit])


class FsspecStore(Store):
    """A store in S3, or in any other filesystem that fsspec can write to."""

    def __init__(self, url: str) -> None:
        import fsspec

        super().__init__(url)
        self._scheme = urlsplit(url).scheme
        if urlsplit(url).query:
            raise InputError(
                f"{self.name}: only HTTP stores take a query. "
                "Set options in the environment, such as AWS_ENDPOINT_URL"
            )
        try:
            fsspec.get_filesystem_class(self._scheme)
        except ValueError:
            raise InputError(
                f"{self.name}: unknown kind of store. Use a folder, s3://, http:// or https://"
            ) from None
        except ImportError as error:
            cure = "run `pip install 'asyncdflash[s3]'`" if self._scheme in _S3 else str(error)
            raise InputError(f"{self.name} needs a package that is missing: {cure}") from None

    @cached_property
    def _place(self) -> tuple[Any, str]:
        """The connected filesystem, and the store's path in it."""
        import fsspec

        fresh = {"skip_instance_cache": True, "use_listings_cache": False}
        key, secret = login(self._url)
        if self._scheme in _S3 and key:
            return fsspec.url_to_fs(self.name, key=key, secret=secret, **fresh)
        return fsspec.url_to_fs(self._url.rstrip("/"), **fresh)

    def read(self, name: str, limit: int) -> bytes | None:
        """Download the start of a file."""
        with self._trying_to("read"), suppress(FileNotFoundError):
            files, root = self._place
            path = f"{root}/{name}"
            # S3 refuses any range of an empty object.
            return files.cat_file(path, start=0, end=limit) if files.size(path) else b""
        return None

    def write(self, name: str, content: bytes) -> None:
        """Upload a file in one PUT or, where that is not atomic, under another name first."""
        with self._trying_to("write to"):
            files, root = self._place
            if self._scheme in _BUCKETS:
                files.pipe_file(f"{root}/{name}", content)
                return
            partial = f"{root}/.{name}.{secrets.token_hex(8)}{PARTIAL}"
            files.makedirs(root, exist_ok=True)
            files.pipe_file(partial, content)
            files.mv(partial, f"{root}/{name}")

    def names(self) -> list[str]:
        """List the files' names."""
        with self._trying_to("read"):
            files, root = self._place
            with suppress(FileNotFoundError):
                return [path.rpartition("/")[2] for path in files.ls(root, detail=False)]
            # An unused prefix is an empty store, but a missing bucket is a mistake.
            bucket = root.partition("/")[0]
            if self._scheme in _BUCKETS and not files.exists(bucket):
                raise StoreError(f"no bucket {bucket}")
            return []


def store_at(url: str, timeout_seconds: float) -> Store:
    """Make the store for a folder or a URL, without connecting to it."""
    path = url.removeprefix("file://").removeprefix("local://")
    if not path:
        raise InputError("the remote is empty: give a folder or a URL")
    # `s3:/bucket` and `host:folder` are slips, and a push to a folder of that name reaches nobody.
    if "://" not in path and not re.match("[A-Za-z][^/]*:", path):
        return FolderStore(Path(os.path.expanduser(path)).absolute())
    if not (parts := split_url(url)):
        raise InputError(
            "the remote is not a URL of the form scheme://[user:password@]host/path. "
            "Percent-encode any of / ? # @ inside its parts, or begin a folder's name with ./"
        )
    if parts.scheme in ("http", "https"):
        return HttpStore(url, timeout_seconds)
    return FsspecStore(url)
