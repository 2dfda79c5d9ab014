import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from asyncdflash_cache import Cache, key_of
from asyncdflash_cache.files import is_held
from tests.cache.bundles import FIELDS, FILES, KEY, OTHER, build, contents, served, warnings, write


def test_a_key_follows_names_and_values_but_not_their_order():
    assert key_of(dict(reversed(FIELDS.items()))) == KEY
    assert len({key_of(one) for one in ({"a": "bc"}, {"ab": "c"}, {"a": "bc", "d": ""})}) == 3


def test_a_miss_is_built_and_then_hits_in_a_private_folder(tmp_path):
    cache = Cache(tmp_path / "cache")
    with cache.open(FIELDS) as entry:
        assert (entry.key, entry.found, contents(entry.folder)) == (KEY, False, {})
        files = write(entry.folder, FILES)
        files[0].chmod(0o700)
        write(entry.folder, {"left-out.lock": b""})
        entry.publish(files)
    with cache.open(FIELDS) as one, cache.open(FIELDS) as two:
        assert one.found and contents(one.folder) == FILES
        assert os.access(one.folder / "ab/kernel.so", os.X_OK)
        assert one.folder.stat().st_mode & 0o077 == 0
        (one.folder / "graph.py").write_text("spoilt")
        assert contents(two.folder) == FILES
    assert set(contents(cache.root)) == {f"bundles/{KEY}.bundle", f"locks/{KEY}.build"}


def test_a_failed_build_leaves_nothing(tmp_path):
    cache = Cache(tmp_path / "cache")
    with pytest.raises(OSError, match="compiler"), cache.open(FIELDS) as entry:
        write(entry.folder, FILES)
        raise OSError("compiler")
    assert contents(cache.root) == {f"locks/{KEY}.build": b""}


def test_an_incomplete_bundle_can_be_replaced(builder):
    with builder.open(FIELDS) as entry:
        write(entry.folder, {"late.so": b"late"})
        entry.publish(entry.folder / name for name in contents(entry.folder))
    assert served(builder) == {**FILES, "late.so": b"late"}


def test_only_plain_files_of_the_folder_are_published(builder, team, caplog):
    with builder.open(OTHER) as entry:
        (entry.folder / "link").symlink_to(team.key)
        for path in (team.key, entry.folder / "link"):
            entry.publish([path])
    assert ["not a plain file inside" in line for line in warnings(caplog)] == [True, True]
    assert builder.keys() == [KEY]


def test_a_bundle_past_the_limit_is_not_kept(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("asyncdflash_cache.bundle.MAX_PAYLOAD_BYTES", 100)
    assert build(tmp_path / "cache").keys() == []
    assert ["too large" in line for line in warnings(caplog)] == [True]


def test_a_miss_is_explained_by_the_nearest_bundle(tmp_path):
    build(tmp_path / "cache", {"torch": "1.0", "isa": "neon"})
    cache = build(tmp_path / "cache", OTHER)
    why = "torch 2.13.0 here, 2.11.0 in the bundle"
    assert cache.explain(OTHER) is None
    assert cache.explain(FIELDS) == why
    assert cache.explain({**OTHER, "triton": "3"}) == "triton 3 here, unset in the bundle"
    with cache.open(FIELDS) as entry:
        assert entry.why_not == why


def test_explaining_writes_nothing(tmp_path):
    assert Cache(tmp_path / "new").explain(FIELDS) == "no bundle has been stored yet"
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("keep", [0, 30, -1])
def test_a_damaged_bundle_is_reported_once_and_rebuilt(builder, caplog, keep):
    builder.path(KEY).write_bytes(builder.path(KEY).read_bytes()[:keep])
    assert "truncated" in builder.explain(FIELDS)
    with builder.open(FIELDS) as entry:
        assert not entry.found and contents(entry.folder) == {}
        assert "truncated" in entry.why_not
        entry.publish(write(entry.folder, FILES))
    assert served(builder) == FILES
    assert [KEY in line for line in warnings(caplog)] == [True]


def test_a_root_that_is_a_file_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert served(build(tmp_path / "file")) is None
    assert len(warnings(caplog)) == 1


def test_another_thread_may_publish(tmp_path):
    cache = Cache(tmp_path / "cache")
    with cache.open(FIELDS) as entry, ThreadPoolExecutor() as pool:
        assert is_held(cache.locks / f"{KEY}.build")
        pool.submit(entry.publish, write(entry.folder, FILES)).result()
        assert not is_held(cache.locks / f"{KEY}.build")


@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_disk_with_no_locks_still_keeps_bundles(tmp_path, monkeypatch, caplog, number):
    root, flock = tmp_path / "cache", fcntl.flock

    def refusing(file, how):
        descriptor = file if isinstance(file, int) else file.fileno()
        if os.readlink(f"/proc/self/fd/{descriptor}").startswith(str(root)):
            raise OSError(number, os.strerror(number))
        flock(file, how)

    monkeypatch.setattr(fcntl, "flock", refusing)
    write(root, {f"locks/{KEY}.build": b""})  # A lock made of marker files would wait on this.
    assert served(build(root)) == FILES and warnings(caplog) == []


def test_a_disk_that_hides_other_hosts_locks_keeps_their_folders(builder, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "node-1")
    with builder.open(FIELDS) as entry:
        entry.folder.with_suffix(".lock").unlink()  # So the other host finds the lock free.
        monkeypatch.setattr("socket.gethostname", lambda: "node-2")
        assert served(builder) == contents(entry.folder) == FILES
        long_ago = time.time() - 31 * 86400
        os.utime(entry.folder, (long_ago, long_ago))
        assert served(builder) == FILES and not entry.folder.exists()


def test_a_write_removes_only_our_own_half_written_files_once_they_are_old(builder):
    old, live = (f".{KEY}.bundle.{digit * 16}.asyncdflash-partial" for digit in "01")
    paths = write(builder.store.folder, dict.fromkeys([old, ".notes.partial", live], b"half"))
    for path in paths[:2]:
        os.utime(path, (0, 0))
    build(builder.root, OTHER)
    assert [path.exists() for path in paths] == [False, True, True]
