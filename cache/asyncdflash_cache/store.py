"""Stores of bundles: a folder, a web server, and S3 or whatever else fsspec can write to.

A `Remote` is a store that others write to, so it adds whose bundles to trust and how long to wait.

A store's `index.json` lists the keys and their fields for readers that cannot list the store. It is
only a hint: fetching by key never reads it, it needs no signature, and any push rebuilds it.

httpx2 and fsspec are imported on use, since they are slow to import and most runs have no URL.
"""

import logging
import os
import re
import secrets
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

import orjson

from asyncdflash_cache.bundle import (
    KEY,
    MAX_HEADER_BYTES,
    MAX_PAYLOAD_BYTES,
    Bundle,
    Fields,
    are_fields_of,
)
from asyncdflash_cache.credentials import censor, login, redact, split_url
from asyncdflash_cache.errors import (
    FutureVersion,
    InputError,
    NoIndex,
    Refused,
    StoreError,
    excerpt,
)
from asyncdflash_cache.files import PARTIAL, write_atomically
from asyncdflash_cache.signing import fingerprint, read_public_key

log = logging.getLogger(__name__)

T = TypeVar("T")
Catalog = dict[str, Fields | None]  # None is a bundle whose header this release cannot read

_INDEX = "index.json"
_INDEX_FORMAT = 1
_MAX_INDEX_BYTES = 2**26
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

    def catalog(self) -> Catalog:
        """Give the fields of each bundle. The listing overrules the index."""
        known: Catalog = {}
        with suppress(NoIndex):
            known = self._read_index()
        return {key: known.get(key) or self._fields(key) for key in self.list_keys()}

    def _fields(self, key: str) -> Fields | None:
        with suppress(Refused):
            if header := self.header(key):
                return header.manifest.fields
        return None

    def _read_index(self) -> Catalog:
        content = self.read(_INDEX, _MAX_INDEX_BYTES)
        cure = "`cache push` writes one, and `--key` with a whole key needs none"
        if content is None:
            raise NoIndex(f"{self.name} has no {_INDEX}: check the URL. {cure}")
        try:
            index = orjson.loads(content)
            if index["format"] > _INDEX_FORMAT:
                raise NoIndex(
                    f"{self.name}/{_INDEX} is version {index['format']}, and this release reads "
                    f"version {_INDEX_FORMAT}: upgrade asyncdflash"
                )
            return {
                key: fields if are_fields_of(key, fields) else None
                for key, fields in index["bundles"].items()
                if re.fullmatch(KEY, key)
            }
        except (ValueError, TypeError, KeyError, AttributeError):
            raise NoIndex(f"{self.name}/{_INDEX} is damaged. {cure}") from None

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

    def catalog(self) -> Catalog:
        """Give the fields of each bundle in the index."""
        return self._read_index()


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


class Remote:
    """A remote store. Constructing one checks the URL and the key files, and connects to nothing.

    The methods that use the store can block for ever, so call them through `in_time`.
    """

    def __init__(
        self, url: str, trust: Sequence[Path], allow_unsigned: bool, timeout_seconds: float
    ) -> None:
        if not 0 < timeout_seconds <= 1e9:
            raise InputError(f"the timeout must be over 0 and at most 1e9, not {timeout_seconds:g}")
        self.store = store_at(url, timeout_seconds)
        self.name = self.store.name
        self._trusted = {read_public_key(Path(path)) for path in trust}
        self._allow_unsigned = allow_unsigned
        self._timeout_seconds = timeout_seconds

    def in_time(self, job: Callable[..., T], *arguments: object) -> T:
        """Return the job's result, or abandon it and raise `StoreError` after the timeout.

        Socket timeouts are no bound: a trickle resets them, clients retry, and a dead NFS mount
        has none. So the job runs on a daemon thread, which the process's exit does not wait for.
        """
        future: Future[T] = Future()

        def work() -> None:
            try:
                future.set_result(job(*arguments))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=work, name="cache-store", daemon=True).start()
        if not wait([future], self._timeout_seconds).done:
            raise StoreError(f"{self.name} took more than {self._timeout_seconds:g} s")
        return future.result()

    def fetch(self, key: str, *, whole: bool = True) -> Bundle | None:
        """Download the key's bundle or only its header, if it is there. A bad one is `Refused`."""
        bundle = self.store.bundle(key) if whole else self.store.header(key)
        if bundle and not self._allow_unsigned:
            self._require_trusted(bundle)
        if bundle and whole:
            bundle.inflate()
        return bundle

    def _require_trusted(self, bundle: Bundle) -> None:
        if bundle.signatures.keys() & self._trusted:
            return
        fault = "unsigned: push it with --sign"
        if signers := ", ".join(map(fingerprint, bundle.signatures)):
            fault = (
                f"signed by an untrusted key ({signers}): "
                "name its publisher's .pub file in --trust or cache.trust"
            )
        raise Refused(f"{fault}, or accept the risk with --allow-unsigned or cache.allow_unsigned")

    def send(self, ours: Bundle, replace: bool) -> bool:
        """Upload a bundle, unless the store has one as good. Returns whether it was sent."""
        key, theirs = ours.manifest.key, None
        try:
            theirs = self.store.bundle(key)
        except FutureVersion as reason:
            raise Refused(f"the remote's bundle was left alone, as {reason}") from None
        except Refused as reason:
            log.warning("replacing bundle %s in %s, which is unusable: %s", key, self.name, reason)
        if theirs:
            if theirs.signed == ours.signed:
                ours = ours.with_signatures(theirs.signatures)
            gained = ours.signatures.keys() - theirs.signatures.keys()
            lost = theirs.signatures.keys() - ours.signatures.keys()
            if gained and lost and not replace:
                raise Refused(
                    f"the remote has another build, signed by {', '.join(map(fingerprint, lost))}, "
                    "which that key's readers would lose. To add your signature, prune yours, "
                    "pull theirs and push again. Or pass --replace"
                )
            if not gained and (lost or ours.manifest.created <= theirs.manifest.created):
                return False
        if not ours.signatures:
            log.warning("bundle %s is unsigned, so readers will refuse it: see --sign", key)
        self.store.put(ours)
        return True

    def require_writable(self) -> None:
        """Refuse a store that can only be read, or whose `index.json` is somebody else's."""
        if isinstance(self.store, HttpStore):
            raise InputError(f"{self.name} is read-only: push to the folder or bucket behind it")
        start = self.store.read(_INDEX, 256)
        if start and not re.match(rb'\{\s*"format":\s*\d+,\s*"bundles":\s*\{', start):
            raise InputError(
                f"asyncdflash did not write {self.name}/{_INDEX}, and never replaces the files of "
                "others; move it, or push to another place"
            )

    def refresh_index(self) -> None:
        """Make the index match the bundles.

        There is no lock, so a slow publisher can overwrite a newer index with an older one. But
        each looks again after it writes, so whoever writes last sees every earlier bundle.
        """
        written = None
        while (current := self.store.catalog()) != written:
            self.store.write(_INDEX, orjson.dumps({"format": _INDEX_FORMAT, "bundles": current}))
            written = current
