"""Push and pull against a real S3 server: seaweedfs, on loopback."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import orjson
import pytest

from asyncdflash_cache import Cache, Remote
from asyncdflash_cache.commands import push
from asyncdflash_cache.signing import Signer
from tests.cache.bundles import FIELDS, FILES, KEY, OTHER, build, served, wait_until

ACCESS, SECRET = "tester-access", "open/sesame"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    weed = shutil.which("weed")
    if not weed:
        pytest.skip("needs seaweedfs: `weed` is not on PATH")
    s3fs = pytest.importorskip("s3fs")
    folder = tmp_path_factory.mktemp("weed")
    account = {
        "name": "tester",
        "credentials": [{"accessKey": ACCESS, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "List", "Write"],
    }
    (folder / "s3.json").write_bytes(orjson.dumps({"identities": [account]}))
    ports = {}
    with contextlib.ExitStack() as stack:
        for part in ("master", "volume", "filer", "s3"):
            for kind in ("port", "port.grpc"):
                taken = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
                ports[f"{part}.{kind}"] = taken.getsockname()[1]
    flags = (
        "-ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -dir=. -s3 -s3.config=s3.json "
        "-s3.port.iceberg=0 -filer.localSocket=filer.sock -s3.localSocket=s3.sock "
        "-master.volumeSizeLimitMB=64 -volume.minFreeSpace=0 -master.peers=none"
    )
    command = [weed, "server", *flags.split(), *(f"-{flag}={n}" for flag, n in ports.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(
            command,
            cwd=folder,
            stdout=log,
            stderr=log,
            env={"HOME": str(folder)},
        ) as process,
    ):
        endpoint = f"http://127.0.0.1:{ports['s3.port']}"

        def listening():
            assert process.poll() is None, (folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

        try:
            wait_until(listening)
            yield s3fs.S3FileSystem(
                endpoint_url=endpoint, key=ACCESS, secret=SECRET, use_listings_cache=False
            )
        finally:
            process.kill()
            # No flag moves these.
            for part in ("master", "volume", "filer", "s3"):
                grpc = ports[f"{part}.port.grpc"]
                Path(f"/tmp/seaweedfs-{part}-grpc-{grpc}.sock").unlink(missing_ok=True)


@pytest.fixture
def bucket(server, isolated, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint_url)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", ACCESS)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    if not server.exists("tests"):
        server.mkdir("tests")
    return f"s3://tests/{secrets.token_hex(4)}"


def test_push_pull_and_fetch(bucket, builder, team, tmp_path, cli):
    remote = Remote(bucket, [team.pub], False, 60)
    run = Cache(tmp_path / "run")
    assert run.explain(FIELDS, remote) == "no bundle has been stored yet"

    sending = ("cache", "push", bucket, "--sign", team.key, "--dir", builder.root, "--json")
    assert [cli(*sending).json[0]["result"] for _ in range(2)] == ["pushed", "present"]
    assert cli("cache", "pull", bucket, "--trust", team.pub, "--dir", tmp_path / "a").status == 0
    assert served(Cache(tmp_path / "a")) == FILES

    assert run.explain(OTHER, remote) == "torch 2.11.0 here, 2.13.0 in the bundle"
    assert served(run, FIELDS, remote) == FILES


def test_an_emptied_object_is_refused_and_a_push_repairs_it(server, bucket, builder, tmp_path, cli):
    server.pipe_file(f"{bucket}/{KEY}.bundle", b"")
    pull = ("cache", "pull", bucket, "--allow-unsigned", "--dir", tmp_path / "reader")
    assert f"{KEY}: truncated" in cli(*pull).err
    assert cli("cache", "push", bucket, "--dir", builder.root).status == 0
    assert cli(*pull).status == 0


def test_publishers_at_once(server, bucket, team, tmp_path):
    builds = [{"kernel.so": os.urandom(2**20)} for _ in range(3)]
    caches = [build(tmp_path / str(n), FIELDS, files) for n, files in enumerate(builds)]
    for n, cache in enumerate(caches):
        build(cache.root, {"only": str(n)})
    remote = Remote(bucket, [team.pub], False, 60)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda cache: push(cache, remote, [], Signer(team.key)), caches))
    assert served(Cache(tmp_path / "reader"), FIELDS, remote) in builds
    assert len(orjson.loads(server.cat_file(f"{bucket}/index.json"))["bundles"]) == 4


def test_keys_in_the_url_are_used_and_never_shown(bucket, builder, cli):
    for secret, status in (("open%2Fsesame", 0), ("wrong-sesame", 1)):
        url = bucket.replace("://", f"://{ACCESS}:{secret}@")
        pushed = cli("cache", "push", url, "--dir", builder.root)
        assert pushed.status == status
        assert "sesame" not in pushed.out + pushed.err and ACCESS not in pushed.out + pushed.err


def test_a_missing_bucket_is_named(bucket, tmp_path, cli):
    pulled = cli("cache", "pull", "s3://absent/x", "--allow-unsigned", "--dir", tmp_path)
    assert pulled.status == 1 and "no bucket absent" in pulled.err


def test_a_silent_server_holds_up_neither_the_run_nor_its_exit(tmp_path, spawn, monkeypatch):
    pytest.importorskip("s3fs")
    script = """
        with Cache(Path(sys.argv[1])).open(FIELDS, Remote(sys.argv[2], [], True, 3)) as entry:
            assert "took more than 3 s" in entry.why_not
    """
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        assert spawn(script, tmp_path, "s3://tester:sesame@tests/x").wait(50) == 0


def test_without_s3fs_the_cure_is_named(spawn):
    script = """
        sys.modules["s3fs"] = None
        try:
            Remote("s3://tests/x", [], True, 60)
        except Exception as error:
            print(error.status, error)
    """
    said = spawn(script).communicate()[0]
    assert said.startswith("2 ") and "asyncdflash[s3]" in said
