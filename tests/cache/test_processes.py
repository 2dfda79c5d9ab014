"""Several processes at once, killed ones, and disks that refuse."""

import os
import shutil
import subprocess
import time

import orjson
import pytest

from asyncdflash_cache import Cache, Remote, key_of
from asyncdflash_cache.commands import prune
from tests.cache.bundles import FIELDS, FILES, KEY, OTHER, build, contents, served

WARM = """
with Cache(Path(sys.argv[1])).open(FIELDS) as entry:
    if not entry.found:
        print("compiling")
        input()
        entry.publish(write(entry.folder, FILES))
    print("ready", contents(entry.folder) == FILES)
    sys.stdin.read()
"""

# Dies just before the Nth call that could change a file, or halfway through it if it is a write.
DIE = """
import fcntl, itertools, threading
def die_at(count):
    calls = itertools.count()
    def watch(frame, event, function):
        if event != "c_call":
            return
        writes = function.__qualname__ == "BufferedWriter.write"
        changes = function in (os.mkdir, os.fsync, os.replace, os.unlink, fcntl.flock)
        if (writes or changes) and next(calls) == count:
            if writes:
                os.write(function.__self__.fileno(), b"asyncdflash-bundle 1")
            os.kill(os.getpid(), signal.SIGKILL)
    sys.setprofile(watch)
    threading.setprofile(watch)

def at_every_point(job):
    for count in itertools.count():
        if (child := os.fork()) == 0:
            die_at(count)
            job(count)
            os._exit(0)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status != -signal.SIGKILL:
            print(count)
            sys.exit(status)
"""

PUSH = """
from asyncdflash_cache.commands import push
from asyncdflash_cache.signing import Signer
cache, signer = Cache(Path(sys.argv[1])), Signer(Path(sys.argv[2]))
"""


def say(process):
    process.stdin.write("\n")
    process.stdin.flush()


def test_processes_that_warm_one_key_compile_once(tmp_path, spawn):
    first = spawn(WARM, tmp_path)
    assert first.stdout.readline() == "compiling\n"
    others = [spawn(WARM, tmp_path) for _ in range(3)]
    for other in others:
        assert "waiting for another process" in other.stdout.readline()
    say(first)
    # Nobody has exited yet: publishing is what frees the lock.
    assert [one.stdout.readline() for one in (first, *others)] == ["ready True\n"] * 4


def test_a_killed_builder_frees_the_key_and_its_folder_is_swept(tmp_path, spawn):
    root = tmp_path / "cache"
    first = spawn(WARM, root)
    assert first.stdout.readline() == "compiling\n"
    second = spawn(WARM, root)
    assert "waiting" in second.stdout.readline()
    first.kill()
    first.wait()
    assert second.stdout.readline() == "compiling\n"
    say(second)
    assert second.stdout.readline() == "ready True\n"
    assert served(Cache(root)) == FILES
    assert [contents(folder) for folder in root.glob("scratch/*/")] == [FILES]


def test_prune_spares_a_bundle_until_its_last_run_has_gone(builder, spawn, cli):
    runs = [spawn(WARM, builder.root) for _ in range(2)]
    assert [run.stdout.readline() for run in runs] == ["ready True\n"] * 2
    words = ("cache", "prune", "--max-gb", 0, "--json", "--dir", builder.root)
    runs[0].communicate()
    assert cli(*words).json["in_use"] == builder.keys() == [KEY]
    runs[1].kill()
    runs[1].wait()
    assert cli(*words).json["removed"] == [KEY]
    assert contents(builder.root) == {}


def test_a_builder_killed_at_any_point_leaves_a_usable_cache(tmp_path, spawn, caplog):
    job = "at_every_point(lambda count: build(Path(sys.argv[1], str(count))))"
    process = spawn(DIE + job, tmp_path)
    points = int(process.communicate()[0])
    assert process.returncode == 0
    outcomes = [served(Cache(tmp_path / str(count))) for count in range(points)]
    assert None in outcomes and FILES in outcomes
    assert all(outcome in (None, FILES) for outcome in outcomes) and not caplog.records
    for count in range(points):
        cache = build(tmp_path / str(count))
        assert served(cache) == FILES
        assert not list(cache.root.glob("scratch/*/"))
    with pytest.MonkeyPatch.context() as patch:
        next_month = time.time() + 31 * 86400
        patch.setattr(time, "time", lambda: next_month)
        for count in range(points):
            prune(Cache(tmp_path / str(count)))
            assert list(contents(tmp_path / str(count))) == [f"bundles/{KEY}.bundle"]


def test_a_publisher_killed_at_any_point_leaves_a_usable_store(store, team, tmp_path, spawn, cli):
    other = build(tmp_path / "other", OTHER)
    job = """
import shutil
def fresh(count):
    copy = shutil.copytree(sys.argv[3], sys.argv[3] + str(count))
    return Remote(copy, [], False, 60)
remotes = [fresh(count) for count in range(40)]
at_every_point(lambda count: push(cache, remotes[count], [], signer))
"""
    process = spawn(DIE + PUSH + job, other.root, team.key, store)
    points = int(process.communicate()[0])
    assert process.returncode == 0
    seen = set()
    for count in range(points):
        folder = tmp_path / f"store{count}"
        reader = ("--trust", team.pub, "--json", "--dir", tmp_path / f"reader{count}")
        pulled = {one["key"] for one in cli("cache", "pull", folder, *reader).json}
        listed = set(orjson.loads((folder / "index.json").read_bytes())["bundles"])
        assert KEY in listed and listed <= pulled
        seen.add((len(pulled), len(listed)))
        for left in folder.glob(".*"):
            os.utime(left, (0, 0))
        assert cli("cache", "push", folder, "--sign", team.key, "--dir", other.root).status == 0
        assert len(orjson.loads((folder / "index.json").read_bytes())["bundles"]) == 2
        assert not list(folder.glob(".*"))
    assert seen == {(1, 1), (2, 1), (2, 2)}


def test_publishers_at_once_leave_whole_bundles_and_a_full_index(tmp_path, team, spawn):
    builds = [{"kernel.so": os.urandom(2**20)} for _ in range(2)]
    caches = [build(tmp_path / str(n), FIELDS, files) for n, files in enumerate(builds)]
    for n, cache in enumerate(caches):
        build(cache.root, {"only": str(n)})
    job = """
for folder in sys.stdin:
    push(cache, Remote(folder.strip(), [], False, 60), [], signer)
    print("pushed")
"""
    publishers = [spawn(PUSH + job, cache.root, team.key) for cache in caches]
    for attempt in range(10):
        store = tmp_path / f"store{attempt}"
        for publisher in publishers:
            publisher.stdin.write(str(store))
            say(publisher)
        assert [publisher.stdout.readline() for publisher in publishers] == ["pushed\n"] * 2
        remote = Remote(str(store), [team.pub], False, 60)
        assert served(Cache(tmp_path / f"reader{attempt}"), FIELDS, remote) in builds
        assert len(orjson.loads((store / "index.json").read_bytes())["bundles"]) == 3


def test_a_stale_index_is_put_right_by_its_writer(store, tmp_path):
    late = build(tmp_path / "late", OTHER).store.bundle(key_of(OTHER))

    remote = Remote(str(store), [], False, 60)
    write = remote.store.write

    def overtaken(name, content):
        write(f"{key_of(OTHER)}.bundle", late.encode())
        write(name, content)

    remote.store.write = overtaken
    remote.refresh_index()
    assert set(orjson.loads((store / "index.json").read_bytes())["bundles"]) == {KEY, key_of(OTHER)}


@pytest.fixture
def mounting(spawn):
    """Run a script that may mount things, which only it will see."""
    unshare = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("needs mount namespaces")
    mount = """
import subprocess
def mount(*arguments):
    if subprocess.run(["mount", *map(str, arguments)]).returncode:
        sys.exit(77)
root = Path(sys.argv[1])
"""

    def call(script, *arguments):
        process = spawn(mount + script, *arguments, under=unshare)
        lines = process.communicate()[0].splitlines()
        if process.returncode == 77:
            pytest.skip("may not mount")
        assert process.returncode == 0
        return [line for line in lines if line.startswith("WARNING")]

    return call


def test_a_full_disk_is_one_warning_and_spoils_nothing(tmp_path, mounting):
    script = """
mount("-t", "tmpfs", "-o", "size=64k", "tmpfs", root)
cache = build(root)
build(root, OTHER, {"big.so": os.urandom(2**20)})
assert list(contents(root / "bundles")) == [f"{KEY}.bundle"]
assert subprocess.run(["cp", "/dev/zero", root / "filler"], capture_output=True).returncode
assert served(cache) == FILES
"""
    (tmp_path / "small").mkdir()
    (warning,) = mounting(script, tmp_path / "small")
    assert "No space left" in warning


def test_a_full_store_fails_the_push_and_keeps_what_it_had(tmp_path, builder, mounting):
    script = """
from asyncdflash_cache.errors import StoreError
from asyncdflash_cache.commands import push
mount("-t", "tmpfs", "-o", "size=64k", "tmpfs", root)
remote = Remote(str(root), [], True, 60)
push(Cache(Path(sys.argv[2])), remote, [], None)
before = contents(root)
try:
    push(build(root.with_name("big"), OTHER, {"big.so": os.urandom(2**20)}), remote, [], None)
except StoreError as error:
    assert "No space left" in str(error) and contents(root) == before
else:
    sys.exit("the push succeeded")
"""
    (tmp_path / "small").mkdir()
    mounting(script, tmp_path / "small", builder.root)


def test_a_read_only_cache_serves_hits_builds_and_fetches(tmp_path, store, team, mounting):
    script = """
mount("--bind", root, root)
mount("-o", "remount,bind,ro", root)
cache = Cache(root)
assert served(cache, OTHER) == FILES
assert served(cache, FIELDS, Remote(sys.argv[2], [sys.argv[3]], False, 60)) == FILES
build(root, {"new": "code"})
"""
    lines = mounting(script, build(tmp_path / "frozen", OTHER).root, store, team.pub)
    assert ["Read-only file system" in line for line in lines] == [True, True]
    assert contents(tmp_path / "tmp") == {}


def test_a_mount_that_cannot_run_code_is_not_unpacked_to(tmp_path, mounting):
    script = """
mount("-t", "tmpfs", "-o", "noexec,size=1g", "tmpfs", root)
with build(root).open(FIELDS) as entry:
    assert entry.found and not entry.folder.is_relative_to(root)
"""
    (tmp_path / "noexec").mkdir()
    assert mounting(script, tmp_path / "noexec") == []
