"""What `merge` leaves on the disk. `model/target/test_adapter.py` checks the merged weights."""

import os
import resource
import shutil
import signal
import stat
from types import SimpleNamespace

import filelock
import pytest
import safetensors.torch
import torch

from tests.targets import save_tiny_adapter


@pytest.fixture
def merge(cli, tiny_target, tmp_path):
    save_tiny_adapter(tmp_path / "adapter", shutil.copytree(tiny_target, tmp_path / "base"))
    return lambda: cli("merge", tmp_path / "adapter", "--out", tmp_path / "models/merged")


def test_whoever_can_read_the_config_can_read_the_weights(merge, tmp_path):
    before = os.umask(0o027)
    try:
        assert merge().status == 0
    finally:
        os.umask(before)
    files = [*(tmp_path / "models/merged").iterdir()]
    assert len(files) > 3 and {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}
    assert os.listdir(tmp_path / "models") == ["merged"]


def test_a_disk_that_fills_up_gives_an_error_and_keeps_nothing(merge, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        done = merge()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert done.status == 1 and "make room" in done.err and "Traceback" not in done.err
    assert not os.listdir(tmp_path / "models")


def test_too_little_room_is_refused_before_the_weights_are_loaded(merge, tmp_path, monkeypatch):
    size = (tmp_path / "base/model.safetensors").stat().st_size
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=int(0.9 * size)))
    done = merge()
    assert done.status == 1 and "has only" in done.err and "merging" not in done.err
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=size))
    assert merge().status == 0


def test_what_a_kill_left_is_removed_and_a_live_merge_is_left_alone(merge, tmp_path, monkeypatch):
    def die(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:  # A kill runs no clean-up.
        patch.setattr("asyncdflash.serve.merge.write_stored", die)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)
        assert merge().status
    (left,) = (tmp_path / "models").iterdir()
    with filelock.FileLock(left / "lock"):
        assert "another merge is writing" in merge().err and [*left.rglob("*.safetensors")]
    assert merge().status == 0 and os.listdir(tmp_path / "models") == ["merged"]


def test_the_bases_own_drafting_layers_are_kept(merge, tmp_path):
    path, own = tmp_path / "base/model.safetensors", torch.arange(4.0)
    tensors = safetensors.torch.load(path.read_bytes()) | {"mtp.fc.weight": own}
    safetensors.torch.save_file(tensors, path, {"format": "pt"})
    assert merge().status == 0
    merged = safetensors.torch.load_file(tmp_path / "models/merged/model.safetensors")
    assert merged.keys() == tensors.keys() and merged["mtp.fc.weight"].equal(own)
