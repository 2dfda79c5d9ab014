"""What a run leaves on the disk: who can read it, and that it works from anywhere."""

import errno
import os
import shutil
import stat

import pytest

from asyncdflash.config import load_config
from tests.runs import Run, broken_at, chat, write_rows

LATIN = os.fsdecode(b"caf\xe9")
SMALL = {"workers.targets": ["cpu"], "workers.drafters": ["cpu"], "data.max_length": 64}
SMALL |= {"train.steps": 4, "train.checkpoint_every": 2, "data.holdout": 2}
SMALL |= {"generate.max_new_tokens": 4}
WITHOUT_TEXT = {".lock", "run.json", "config.toml", "metrics.jsonl", "README.md"}
WITHOUT_TEXT |= {"checkpoint.json", "state.safetensors", "config.json", "model.safetensors"}


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def readable_by_others(*folders):
    files = (path for folder in folders for path in folder.rglob("*") if path.is_file())
    return {path.name for path in files if stat.S_IMODE(path.stat().st_mode) & 0o077}


@pytest.mark.parametrize("regenerate", [False, True])
def test_files_with_the_datas_text_are_no_more_readable_than_it(tiny_run, tmp_path, regenerate):
    data, cache = shutil.copy(tiny_run.data, tmp_path), tmp_path / "cache"
    os.chmod(data, 0o600)
    changes = SMALL | {"cache.dir": str(cache), "data.regenerate": regenerate}
    run = broken_at(Run(tiny_run.target, data, tiny_run.out, changes), 4)
    assert all((run.out / name).exists() for name in ("traceback.txt", "sample.json", "features"))
    assert readable_by_others(run.out) <= WITHOUT_TEXT
    assert {name[32:] for name in readable_by_others(cache / "tokens")} <= {".lock"}
    assert {"model.safetensors", "summary.json"} <= readable_by_others(run.train().out)


def test_a_run_follows_its_data_from_shared_to_private(tiny_run, tmp_path):
    data = shutil.copy(tiny_run.data, tmp_path)
    os.chmod(data, 0o644)
    run = broken_at(Run(tiny_run.target, data, tiny_run.out, SMALL), 4)
    assert {"holdout.json", "sample.json", "traceback.txt"} <= readable_by_others(run.out)
    os.chmod(data, 0o600)
    assert readable_by_others(broken_at(run, 1).out) <= WITHOUT_TEXT


def test_the_runs_config_means_the_same_in_any_working_folder(tiny_run, cli, tmp_path, monkeypatch):
    (home := tmp_path / "a [1]").mkdir()
    for name in ("one.jsonl", "two.jsonl"):
        shutil.copy(tiny_run.data, home / name)
    monkeypatch.chdir(home)
    weights = {"data.weights.one.jsonl": 1, "data.weights.tw*": 3, "cache.dir": "cache"}
    run = Run(tiny_run.target, "one.jsonl", tiny_run.out, SMALL | weights)
    assert cli(*run.arguments, "--data", "tw*").status == 0
    monkeypatch.chdir(tmp_path)
    assert load_config(run.out / "config.toml").cache.folder == home / "cache"
    assert "had already finished" in cli("train", run.out / "config.toml", "--out", run.out).out


def test_a_run_inside_its_data_folder_is_not_read_as_data(tiny_run, unbroken, cli, tmp_path):
    (data := tmp_path / "data").mkdir()
    shutil.copy(tiny_run.data, data)
    run = Run(tiny_run.target, data, data / "run", {"train.checkpoint_every": 2})
    assert broken_at(run, 4).train().losses == unbroken.losses
    assert "is the data's folder" in cli(*run.but(out=data).arguments).err

    write_rows(data / "more.jsonl", [chat("A question with no answer")])
    answering = Run(tiny_run.target, data, data / "other", SMALL)
    assert broken_at(answering, 4).train().summary["status"] == "finished"


@pytest.mark.parametrize("regenerate", [False, True])
def test_names_that_are_not_utf_8_work_in_every_path(tiny_run, cli, tmp_path, regenerate):
    (home := tmp_path / LATIN).mkdir()
    one, two = (shutil.copy(tiny_run.data, home / f"{LATIN}{n}.jsonl") for n in (1, 2))
    changes = SMALL | {"data.regenerate": regenerate}
    run = Run(tiny_run.target, one, home / LATIN, changes)
    places = [f"--set={key}={home}" for key in ("cache.dir", "train.features_dir")]
    done = cli(*run.arguments, "--data", two, *places, "--json")
    assert done.json["drafter"].endswith(r"caf\xe9/caf\xe9/drafter")
    (run.out / "summary.json").unlink()
    assert "resuming" in cli("train", run.out / "config.toml", "--out", run.out).err
    assert run.summary["status"] == "finished"

    further = run.but(out=home / "further")
    for words in (
        [*further.arguments, f"--set=drafter.init={run.out}"],
        ["report", run.out, "--json"],
        ["export", run.out, "--out", home / "exported", "--json"],
        ["eval", run.out, "--data", one, "--limit", 1, "--max-new-tokens", 4, "--json"],
        ["data", one, "--target", run.target, "--json"],
    ):
        done = cli(*words)
        assert done.status == 0, (words, done.err)


def test_a_warm_start_holds_out_no_prompt_that_its_drafter_learned(tiny_run, tmp_path):
    first = tiny_run.but(SMALL | {"data.holdout": 0, "data.limit": 14}).train()
    warm = SMALL | {"drafter.init": str(first.out), "data.holdout": 4}
    findings = tiny_run.but(warm, tmp_path / "warm").train().summary["findings"]
    assert findings and not any("were trained on" in finding for finding in findings)


def test_a_disk_with_no_locks_costs_only_a_warning(tiny_run, cli, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", flock)
    done = cli(*tiny_run.but(SMALL).arguments)
    assert (done.status, done.err.count("has no locks")) == (0, 1), done.err
