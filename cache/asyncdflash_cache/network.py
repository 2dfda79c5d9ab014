"""Stores behind a URL, through fsspec: read-only HTTP, S3, and whatever else is installed."""

import base64
import io
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any
from urllib.parse import quote

import fsspec
from fsspec.asyn import get_loop

from asyncdflash_cache.address import Address
from asyncdflash_cache.deadline import DaemonExecutor
from asyncdflash_cache.errors import CacheError, StoreError, UsageError
from asyncdflash_cache.store import Store

_S3 = ("s3", "s3a")
# In these an object appears whole or not at all. Other filesystems need a rename.
_ATOMIC = (*_S3, "gs", "gcs", "az", "abfs")


def network_store(url: str, timeout_seconds: float) -> Store:
    """Make the store for a URL. This checks that its kind is supported, and does not connect."""
    address = Address.parse(url)
    try:
        fsspec.get_filesystem_class(address.scheme)
    except ValueError:
        raise UsageError(
            f"{address.bare}: unknown kind of store. Use a folder, s3://, http:// or https://"
        ) from None
    except ImportError as error:
        cure = "run `pip install 'asyncdflash[s3]'`" if address.scheme in _S3 else str(error)
        raise UsageError(f"{address.bare} needs a package that is missing: {cure}") from None
    if address.scheme in ("http", "https"):
        return HttpStore(address, timeout_seconds)
    if address.query:
        raise UsageError(
            f"{address.bare}: only HTTP stores take a query. "
            "Set options in the environment, such as AWS_ENDPOINT_URL"
        )
    return ObjectStore(address, timeout_seconds)


class _UrlStore(Store):
    """What the stores behind a URL share: connecting, and errors with no credentials in them."""

    def __init__(self, address: Address, timeout_seconds: float) -> None:
        self.name = address.bare
        self._address = address
        self._timeout_seconds = timeout_seconds

    @contextmanager
    def _trying_to(self, verb: str) -> Iterator[None]:
        try:
            yield
        except CacheError:
            raise
        except Exception as error:
            # Every backend has exceptions of its own, and their text may quote credentials.
            reason = self._address.describe(error)
            raise StoreError(f"cannot {verb} {self.name}: {reason}") from None

    def _connect(self, url: str, **options: Any) -> tuple[Any, str]:
        # Names are resolved in this loop's executor. With the default one, a name server that
        # does not answer would hold up the process's exit.
        get_loop().set_default_executor(DaemonExecutor())
        return fsspec.url_to_fs(url, skip_instance_cache=True, use_listings_cache=False, **options)


class _Enough(Exception):
    """A download has reached its limit."""


class _Sink(io.BytesIO):
    """Ends a download at a limit, since a server may ignore Range or never stop sending."""

    def __init__(self, limit: int) -> None:
        super().__init__()
        self._limit = limit

    def write(self, chunk: Any, /) -> int:
        """Keep the chunk, and raise `_Enough` at the limit."""
        written = super().write(chunk[: self._limit - self.tell()])
        if self.tell() == self._limit:
            raise _Enough
        return written


class HttpStore(_UrlStore):
    """A store behind a static web server, which can be neither written nor listed."""

    read_only = True

    @cached_property
    def _files(self) -> Any:
        from aiohttp import ClientTimeout

        # Credentials go beside the URL, which fsspec logs, and not in it.
        headers = {}
        if self._address.user or self._address.password:
            pair = f"{self._address.user}:{self._address.password}"
            headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        # The caller's deadline comes first. This one ends the transfer that it abandons.
        session = {"timeout": ClientTimeout(total=self._timeout_seconds + 1), "trust_env": True}
        options = {"client_kwargs": session, "headers": headers, "params": self._address.query}
        return self._connect(self.name, **options)[0]

    def read(self, name: str, limit: int) -> bytes | None:
        """Download at most `limit` bytes of a file, or return None if it is not there."""
        sink = _Sink(limit)
        with self._trying_to("read"), suppress(_Enough):
            try:
                self._files.get_file(f"{self.name}/{name}", sink)
            except FileNotFoundError:
                return None
        return sink.getvalue()

    def write(self, name: str, content: bytes) -> None:
        """Refuse, since the store is read-only."""
        self.require_writable()

    def names(self) -> None:
        """Return None, since a web server need not give listings."""
        return


class ObjectStore(_UrlStore):
    """A store in S3, or in any other filesystem that fsspec can write to."""

    @cached_property
    def _place(self) -> tuple[Any, str]:
        address = self._address
        if not address.user:
            return self._connect(self.name)
        if address.scheme in _S3:
            return self._connect(self.name, key=address.user, secret=address.password)
        login = ":".join(quote(part, safe="") for part in (address.user, address.password) if part)
        return self._connect(self.name.replace("://", f"://{login}@", 1))

    def read(self, name: str, limit: int) -> bytes | None:
        """Download at most `limit` bytes of a file, or return None if it is not there."""
        with self._trying_to("read"):
            files, root = self._place
            path = f"{root}/{name}"
            try:
                # S3 refuses any range of an empty object.
                return files.cat_file(path, start=0, end=limit) if files.size(path) else b""
            except FileNotFoundError:
                return None

    def write(self, name: str, content: bytes) -> None:
        """Upload a file in one PUT or, where that is not atomic, under another name first."""
        with self._trying_to("write to"):
            files, root = self._place
            if self._address.scheme in _ATOMIC:
                files.pipe_file(f"{root}/{name}", content)
                return
            partial = f"{root}/.{name}.{secrets.token_hex(8)}.partial"
            files.makedirs(root, exist_ok=True)
            files.pipe_file(partial, content)
            files.mv(partial, f"{root}/{name}")

    def names(self) -> list[str]:
        """List the files' names. A missing bucket is an error."""
        with self._trying_to("read"):
            files, root = self._place
            try:
                return [path.rpartition("/")[2] for path in files.ls(root, detail=False)]
            except FileNotFoundError:
                # An unused prefix is an empty store, but a missing bucket is a mistake.
                bucket = root.partition("/")[0]
                if self._address.scheme in _ATOMIC and not files.exists(bucket):
                    raise StoreError(f"cannot read {self.name}: no bucket {bucket}") from None
                return []
