"""A stand-in for the hub on loopback, from which models and drafters are downloaded."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import orjson
from huggingface_hub import constants

from asyncdflash.model.drafter import published
from asyncdflash.model.target import source


class Hub(BaseHTTPRequestHandler):
    """It serves `server.commits` (folders) under `server.models` (each one's refs).

    It describes and lists only the models that have one of `server.cards`.
    """

    def do_HEAD(self):
        self.server.heard.append((self.path, dict(self.headers)))
        if self.path.startswith("/api/models/"):
            return self.describe(*urlsplit(self.path).path.split("/")[3:])
        name, found, rest = self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        refs = self.server.models.get(name)
        if not found:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        if refs is None:
            return self.reply(404, {"X-Error-Code": "RepoNotFound"})
        if (commit := refs.get(revision, revision)) not in self.server.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        if name == "our/gated" and file.endswith(self.server.gated):
            return self.reply(403, {"X-Error-Code": "GatedRepo"})
        if not (path := self.server.commits[commit] / file).is_file():
            return self.reply(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        body = path.read_bytes()
        tag = f'"{hashlib.sha256(body).hexdigest()}"'
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": tag}, body)

    do_GET = do_HEAD

    def describe(self, owner, model, call="revision", revision="main", *_):
        if (name := f"{owner}/{model}") not in self.server.cards:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        commit = self.server.models[name].get(revision, revision)
        files = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": "0" * 40}
            for path in self.server.commits[commit].iterdir()
        ]
        about = {"id": name, "sha": commit, "cardData": self.server.cards[name]}
        about["siblings"] = [{"rfilename": file["path"]} for file in files]
        return self.reply(200, {}, orjson.dumps(files if call == "tree" else about))

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def as_in_a_new_process():
    source._on_hub.cache_clear()
    published.hub_entry.cache_clear()


@contextmanager
def stand_in_hub(cache, monkeypatch):
    """Send every request of this process, and of those that it starts, to an empty hub."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        vars(server).update(commits={}, models={}, cards={}, heard=[])
        address = f"http://127.0.0.1:{server.server_port}"
        settings = {"HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_XET": True}
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
            monkeypatch.setenv(name, str(value))
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setenv("HF_ENDPOINT", address)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)  # It keeps one.
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        as_in_a_new_process()
        yield server
        as_in_a_new_process()
        server.shutdown()
