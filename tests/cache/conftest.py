import contextlib
import http.server
import os
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from asyncdflash_cache.signing import generate_keys
from tests.cache.bundles import build, start


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A temporary folder of the test's own, and no way to reach the user's proxies or cloud."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "FSSPEC_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AWS_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr("tempfile.tempdir", None)


@pytest.fixture
def team(tmp_path):
    key, pub = generate_keys(str(tmp_path / "team"))
    return SimpleNamespace(key=key, pub=pub)


@pytest.fixture
def builder(tmp_path):
    """A cache that holds one bundle."""
    return build(tmp_path / "builder")


@pytest.fixture
def store(tmp_path, builder, team, cli):
    """A folder to which the builder has pushed its bundle, signed by the team."""
    folder = tmp_path / "store"
    assert cli("cache", "push", folder, "--sign", team.key, "--dir", builder.root).status == 0
    return folder


@pytest.fixture
def spawn():
    with contextlib.ExitStack() as stack:

        def call(*arguments, **options):
            process = stack.enter_context(start(*arguments, **options))
            stack.callback(process.kill)
            return process

        yield call


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append((self.path, self.headers["Authorization"]))
        with contextlib.suppress(ConnectionError):
            (self.server.answer or http.server.SimpleHTTPRequestHandler.do_GET)(self)

    def list_directory(self, path):
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def web(store):
    """An HTTP server for the store, with no listings. Set `answer` to make it misbehave."""
    handler = partial(_Handler, directory=store)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.answer, server.closing = [], None, threading.Event()
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.closing.set()
        server.shutdown()
        thread.join()
