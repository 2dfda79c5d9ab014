"""`export --hub`, against a stand-in hub on loopback."""

import base64
import hashlib
import shutil
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import orjson
import pytest
from huggingface_hub import close_session, constants

from asyncdflash import files
from asyncdflash.model.drafter.folder import load_drafter
from tests.runs import Run, chat, write_rows
from tests.targets import save_tiny_adapter

NAME, TOKEN, COMMIT = "me/drafter", "hf_madeupfortests", "a" * 40
FILES = {"config.json", "model.safetensors", "README.md"}


class Hub(BaseHTTPRequestHandler):
    """One repository, with the calls that huggingface_hub makes to create it and commit to it."""

    def answer(self):
        hub, path = self.server, urlsplit(self.path).path
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        hub.heard += self.path.encode() + bytes(self.headers) + body
        if path.startswith("/large/"):
            hub.large[path.removeprefix("/large/")] = body
            return 200, {}
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return 401, {"error": "Invalid credentials"}
        if path == "/api/repos/create":
            asked, url = orjson.loads(body), {"url": f"{hub.url}/{NAME}"}
            if hub.private is not None:
                return 409, url
            hub.private = bool(asked.get("private") or asked.get("visibility") == "private")
            return 200, url
        if path == f"/api/models/{NAME}":
            files = [{"rfilename": name} for name in hub.files]
            return 200, {"id": NAME, "sha": COMMIT, "private": hub.private, "siblings": files}
        if path.startswith(f"/{NAME}/resolve/{COMMIT}/"):
            return 200, hub.files[path.rpartition("/")[2]]
        if path.endswith("/preupload/main"):
            names = [file["path"] for file in orjson.loads(body)["files"]]
            modes = {name: "lfs" if "safetensors" in name else "regular" for name in names}
            files = [{"path": k, "uploadMode": v, "shouldIgnore": False} for k, v in modes.items()]
            return 200, {"files": files}
        if path.endswith("/lfs/objects/batch"):
            objects = orjson.loads(body)["objects"]
            for one in objects:
                one["actions"] = {"upload": {"href": f"{hub.url}/large/{one['oid']}"}}
            return 200, {"objects": objects}
        if path.endswith("/commit/main") and not hub.broken:
            for line in body.splitlines()[1:]:
                file = orjson.loads(line)["value"]
                content = hub.large.get(file.get("oid")) or base64.b64decode(file["content"])
                hub.files[file["path"]] = content
            return 200, {"commitUrl": f"{hub.url}/{NAME}/commit/{COMMIT}", "commitOid": COMMIT}
        return (200, {}) if path == "/api/validate-yaml" else (400, {"error": "No such call"})

    def do_POST(self):
        status, reply = self.answer()
        reply = reply if isinstance(reply, bytes) else orjson.dumps(reply)
        self.send_response(status)
        self.send_header("Content-Length", str(len(reply)))
        self.send_header("ETag", hashlib.sha1(reply).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else reply)

    do_GET = do_PUT = do_HEAD = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(monkeypatch):
    def only_the_stand_in(address, *others, connect=socket.create_connection, **options):
        assert address == server.server_address, f"a request went to {address}"
        return connect(address, *others, **options)

    close_session()  # It may hold a connection that another test opened.
    monkeypatch.setattr(socket, "create_connection", only_the_stand_in)
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        vars(server).update(private=None, files={}, large={}, heard=b"", broken=False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        template = server.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def downloaded(hub, folder):
    folder.mkdir()
    for name, content in hub.files.items():
        (folder / name).write_bytes(content)
    return folder


@pytest.mark.parametrize("inside", ["", "drafter"])
def test_a_drafter_arrives_whole_and_private(hub, cli, unbroken, tmp_path, inside):
    done = cli("export", unbroken.out / inside, "--hub", NAME, "--json").json
    assert done["drafter"] == f"{hub.url}/{NAME}" and hub.private and {*hub.files} == FILES
    assert hub.files["model.safetensors"] == (
        (unbroken.out / "drafter/model.safetensors").read_bytes()
    )
    folder = downloaded(hub, tmp_path / "copy")
    assert load_drafter(str(folder)).spec == load_drafter(str(unbroken.out)).spec
    assert files.is_card(folder / "README.md")
    assert b"vllm serve TARGET_FOLDER " in hub.files["README.md"]


@pytest.mark.parametrize("options", [None, {}, {"use_dora": True}], ids=["whole", "lora", "merged"])
def test_no_prompt_or_path_leaves_the_machine(hub, cli, tiny_target, tmp_path, options):
    home = tmp_path / "canary's home"
    target = shutil.copytree(tiny_target, home / "canary model")
    if options is not None:
        save_tiny_adapter(home / "canary model 2", target, **options)
        target = home / "canary model 2"
    rows = [chat(f"canary {n}", f"a canary sings {n}") for n in range(12)]
    data = [str(write_rows(home / f"canary{n}.jsonl", rows[n::2])) for n in (0, 1)]
    changes = {"train.steps": 1, "data.holdout": 2, "data.paths": data}
    run = Run(target, data[0], home / "canary run", changes).train()
    assert b"canary" in (run.out / "drafter/README.md").read_bytes()
    assert cli("export", run.out, "--hub", NAME).status == 0
    everything = hub.heard + b"".join(hub.files.values())
    assert {*hub.files} == FILES
    assert b"canary" not in everything and bytes(tmp_path) not in everything


def test_a_target_on_the_hub_keeps_its_name(hub, cli, unbroken, tmp_path):
    run = shutil.copytree(unbroken.out, tmp_path / "run")
    record = orjson.loads((run / "run.json").read_bytes())
    record["served"]["model"] = "some/model"
    (run / "run.json").write_bytes(orjson.dumps(record))
    assert cli("export", run, "--hub", NAME, "--public").status == 0
    assert hub.private is False and b"base_model: some/model\n" in hub.files["README.md"]
    assert load_drafter(str(downloaded(hub, tmp_path / "copy"))).target == "some/model"


@pytest.mark.parametrize(("private", "flags"), [(False, []), (True, ["--public"])])
def test_a_repository_of_the_other_visibility_is_refused(hub, cli, unbroken, private, flags):
    hub.private = private
    done = cli("export", unbroken.out, "--hub", NAME, *flags)
    assert done.status == 2 and "--public" in done.err
    assert not hub.files and not hub.large and hub.private == private


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "pytorch_model.bin"])
def test_another_model_is_never_replaced(hub, cli, unbroken, name):
    hub.private, hub.files = True, {name: b"{}"}
    done = cli("export", unbroken.out, "--hub", NAME)
    assert done.status == 2 and "did not upload" in done.err and hub.files == {name: b"{}"}


def test_a_later_upload_replaces_ours_but_not_an_edited_card(hub, cli, unbroken):
    assert cli("export", unbroken.out, "--hub", NAME).status == 0
    first = dict(hub.files)
    hub.files["README.md"] = files.with_checksum("An older card\n").encode()
    assert cli("export", unbroken.out, "--hub", NAME).status == 0 and hub.files == first
    hub.files |= {"README.md": b"Mine", "model.safetensors": b"older"}
    assert "keeping the README.md" in cli("export", unbroken.out, "--hub", NAME).err
    assert hub.files == first | {"README.md": b"Mine"}


def test_failures_name_their_cure(hub, cli, unbroken, monkeypatch):
    for name in ("drafter", "a/b/c", "me/a b"):
        done = cli("export", unbroken.out, "--hub", name)
        assert done.status == 2 and "OWNER/NAME" in done.err and not hub.heard
    hub.broken = True
    done = cli("export", unbroken.out, "--hub", NAME)
    assert done.status == 1 and "same command again" in done.err and not hub.files
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    done = cli("export", unbroken.out, "--hub", NAME)
    assert done.status == 2 and "hf auth login" in done.err
