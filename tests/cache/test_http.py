import base64
import http.server
import logging
import os
import socket
import threading
import traceback

import pytest

from asyncdflash_cache import Cache, Remote, redact
from asyncdflash_cache.credentials import censor
from asyncdflash_cache.errors import InputError
from tests.cache.bundles import FIELDS, FILES, KEY, OTHER, build, served, warnings


@pytest.fixture
def reader(tmp_path):
    return Cache(tmp_path / "reader")


def test_pull_needs_no_listing(web, team, reader, cli):
    pulled = cli("cache", "pull", web.url, "--trust", team.pub, "--dir", reader.root, "--json")
    assert pulled.json == [{"key": KEY, "result": "pulled", "reason": None}]
    assert served(reader) == FILES


def test_a_run_fetches_once_and_then_leaves_the_remote_alone(web, team, reader, tmp_path, cli):
    big = {"kernel.so": os.urandom(2**20)}
    source = build(tmp_path / "big", OTHER, big)
    cli("cache", "push", tmp_path / "store", "--sign", team.key, "--dir", source.root)
    remote = Remote(web.url + "/", [team.pub], False, 60)
    assert web.requests == []
    assert reader.explain(OTHER, remote) is None and not reader.root.exists()
    web.requests.clear()
    assert served(reader, OTHER, remote) == big and len(web.requests) == 1
    web.requests.clear()
    assert served(reader, OTHER, remote) == big and web.requests == []


def test_a_miss_is_explained_by_the_remotes_bundles(web, team, reader, caplog):
    remote = Remote(web.url, [team.pub], False, 60)
    assert reader.explain(OTHER, remote) == "torch 2.11.0 here, 2.13.0 in the bundle"
    assert warnings(caplog) == []
    assert "untrusted key" in reader.explain(FIELDS, Remote(web.url, [], False, 60))


@pytest.mark.parametrize(
    ("index", "reason"),
    [(None, "has no index.json"), (b"[1", "is damaged"), (b'{"format":2}', "is version 2")],
)
def test_a_whole_key_needs_no_index(web, store, team, reader, cli, index, reason):
    (store / "index.json").unlink()
    if index:
        (store / "index.json").write_bytes(index)
    pull = ("cache", "pull", web.url, "--trust", team.pub, "--dir", reader.root)
    assert reason in cli(*pull).err
    assert cli(*pull, "--key", KEY).status == 0 and served(reader) == FILES


def test_push_is_refused_without_a_request(web, builder, cli):
    pushed = cli("cache", "push", web.url, "--dir", builder.root)
    assert pushed.status == 2 and "read-only" in pushed.err and web.requests == []


def silent(handler):
    handler.server.closing.wait()


def trickle(handler):
    handler.send_response(200)
    handler.end_headers()
    while not handler.server.closing.wait(0.02):
        handler.wfile.write(b"a")


def endless(handler):
    handler.send_response(200)
    handler.end_headers()
    while not handler.server.closing.is_set():
        handler.wfile.write(b"a\n" * 2**12)


@pytest.mark.parametrize(
    ("answer", "seconds", "reason"),
    [
        (silent, 0.3, "took more than 0.3 s"),
        (trickle, 0.3, "took more than 0.3 s"),
        (endless, 60, "does not start as a bundle"),
        (lambda handler: handler.send_error(503), 60, "503"),
    ],
)
def test_a_bad_server_is_one_warning_and_a_miss(
    web, reader, caplog, monkeypatch, answer, seconds, reason
):
    monkeypatch.setattr("asyncdflash_cache.store.MAX_PAYLOAD_BYTES", 2**20)
    web.answer = answer
    with reader.open(FIELDS, Remote(web.url, [], True, seconds)) as entry:
        assert not entry.found and reason in entry.why_not
    assert [reason in line for line in warnings(caplog)] == [True]


def test_an_unreachable_server_is_one_warning_and_a_miss(reader, caplog):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        remote = Remote(f"http://127.0.0.1:{closed.getsockname()[1]}", [], True, 60)
        assert served(reader, FIELDS, remote) is None
    assert ["cannot read" in line for line in warnings(caplog)] == [True]


def test_a_name_lookup_that_hangs_does_not_block_exit(reader, spawn):
    script = """
        import socket, threading, httpx2
        asked = threading.Event()
        socket.getaddrinfo = lambda *_, **__: (asked.set(), threading.Event().wait())
        remote = Remote("http://localhost", [], True, 0.5)
        assert served(Cache(Path(sys.argv[1])), FIELDS, remote) is None
        assert asked.wait(30)
    """
    assert spawn(script, reader.root).wait(60) == 0


def test_credentials_are_sent_and_never_shown(web, team, reader, cli, caplog):
    caplog.set_level(logging.INFO)
    url = web.url.replace("://", "://alice:hunter%2F2@") + "?token=sesame"
    pull = ("cache", "pull", url, "--trust", team.pub, "--dir", reader.root)
    good = cli(*pull)
    assert good.status == 0
    assert web.requests[-1] == (
        f"/{KEY}.bundle?token=sesame",
        "Basic " + base64.b64encode(b"alice:hunter/2").decode(),
    )
    web.answer = lambda handler: handler.send_error(403, "no hunter/2 for alice, nor sesame")
    bad = cli(*pull)
    assert bad.status == 1 and "403" in bad.err
    why = reader.explain(OTHER, Remote(url, [team.pub], False, 60))
    shown = good.out + good.err + bad.out + bad.err + why + caplog.text
    assert not [secret for secret in ("alice", "hunter", "sesame") if secret in shown]


@pytest.mark.parametrize(
    "url",
    [
        "https://me:sesame/x@127.0.0.1/a",
        "https://me:sesame?x@127.0.0.1/a",
        "https://127.0.0.1/a?user=me@home&token=sesame",
        "https://me:sesame@127.0.0.1:port/a",
        "https://me:sesame@[/a",
        "s3://bucket/a?secret=sesame",
        "nonsense://me:sesame@127.0.0.1/a",
        "simplecache::https://me:sesame@127.0.0.1/a",
    ],
)
def test_a_bad_url_is_bad_input_and_is_not_quoted(url):
    with pytest.raises(InputError) as caught:
        Remote(url, [], True, 60)
    assert "sesame" not in "".join(traceback.format_exception(caught.value)) + redact(url)


def test_a_redirect_is_followed_and_another_server_gets_no_credentials(web, team, reader):
    class Moved(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(302)
            self.send_header("Location", f"{web.url}/{KEY}.bundle")
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Moved) as first:
        threading.Thread(target=first.handle_request, daemon=True).start()
        url = f"http://alice:hunter2@127.0.0.1:{first.server_port}?token=sesame"
        assert served(reader, FIELDS, Remote(url, [team.pub], False, 60)) == FILES
    assert web.requests == [(f"/{KEY}.bundle", None)]


def test_a_secret_is_censored_however_it_is_spelt():
    url = "https://alice:a%2Fb%22%3Cc@127.0.0.1/x?token=open-sesame"
    header = base64.b64encode(b'alice:a/b"<c').decode()
    for quoted in ('a/b"<c', 'a\\/b\\"<c', "a%2Fb%22%3Cc", "a/b&quot;&lt;c", header, "sk-key"):
        assert censor(f"got {quoted}", url, "sk-key").rstrip("=") == "got ***"
    assert censor(f"malice at {url}", url) == "malice at https://127.0.0.1/x?***"


def test_redacting_leaves_a_harmless_url_as_it_is():
    for url in ("s3://bucket/a", "https://127.0.0.1:8080/a/", "/mnt/me@home?"):
        assert redact(url) == url
