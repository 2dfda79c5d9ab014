"""Each ends with status 2 and a message that names the cause, before anything compiles."""

import shutil

import orjson
import pytest
import transformers

from asyncdflash.outputs.folder import RunFolder
from asyncdflash.training import assembly
from tests.runs import Run, chat, write_rows


@pytest.fixture
def refused(cli, monkeypatch):
    monkeypatch.setattr(assembly, "open_compiler", lambda *_: pytest.fail("it began to compile"))

    def check(run, message):
        done = cli(*run.but({"compile.enabled": True}).arguments)
        assert (done.status, done.out) == (2, ""), done.err
        assert message in done.err.split("error: ")[-1]

    return check


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.stps": 3}, "did you mean train.steps"),
        ({"train.lr": -1}, "train.lr = -1"),
        ({"train.epochs": 2}, "not both"),
        ({"workers.drafters": ["cuda:63"]}, "no device cuda:63"),
        ({"workers.targets": ["gpu"]}, "workers.targets"),
        ({"drafter.target_layers": [1, 3]}, "the last cannot be used"),
        ({"drafter.target_layers": [2, 1]}, "ascending"),
        ({"drafter.mask_token_id": 264}, "drafter.mask_token_id"),
        ({"drafter.sliding_window": 4}, "drafter.sliding_window"),
        ({"drafter.sliding_layers": [0]}, "needs drafter.sliding_window"),
        ({"drafter.init": "/no/such/drafter"}, "/no/such/drafter"),
        ({"data.holdout": 24}, "data.holdout"),
        ({"cache.remote": "/somewhere", "cache.trust": ["/no/key.pub"]}, "/no/key.pub"),
    ],
    ids=str,
)
def test_a_bad_setting(tiny_run, refused, changes, message):
    refused(tiny_run.but(changes), message)


def test_a_missing_model_or_part_of_one(tiny_run, refused, tmp_path):
    refused(Run(tmp_path / "absent", tiny_run.data, tiny_run.out), "absent/config.json")
    for name, message in [("model.safetensors", "weights"), ("tokenizer.json", "tokenizer")]:
        folder = shutil.copytree(tiny_run.target, tmp_path / message)
        (folder / name).unlink()
        refused(Run(folder, tiny_run.data, tiny_run.out), f"cannot load the {message}")


def test_a_target_that_cannot_have_a_drafter(tiny_run, refused, tmp_path):
    transformers.T5Config().save_pretrained(tmp_path / "t5")
    refused(Run(tmp_path / "t5", tiny_run.data, tiny_run.out), "not a decoder-only")


def test_remote_code_runs_only_when_asked(tiny_run, refused, tmp_path):
    custom = {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}
    (tmp_path / "config.json").write_bytes(orjson.dumps(custom))
    (tmp_path / "mine.py").write_text("raise SystemExit('it ran')")
    refused(Run(tmp_path, tiny_run.data, tiny_run.out), "target.trust_remote_code=true")


def test_bad_data_before_any_weights_are_fetched(tiny_run, refused, tmp_path, monkeypatch):
    monkeypatch.setattr("asyncdflash.model.target.checksum.weight_files", pytest.fail)
    data = tmp_path / "chats.jsonl"
    run = Run(tiny_run.target, data, tiny_run.out)
    refused(run, "chats.jsonl")
    data.write_bytes(orjson.dumps(chat("a", "bc")) + b"\n{broken\n")
    refused(run, "chats.jsonl, line 2")
    write_rows(data, [chat("x" * 300, "too late")])
    refused(run, "nothing to learn")


def test_two_runs_cannot_share_a_folder(tiny_run, refused):
    with RunFolder(tiny_run.out).locked():
        refused(tiny_run, "another run is using")


def test_someone_elses_files_are_not_overwritten(tiny_run, refused):
    tiny_run.out.mkdir()
    (tiny_run.out / "config.toml").write_text("# mine")
    refused(tiny_run, "would overwrite its config.toml")
    assert (tiny_run.out / "config.toml").read_text() == "# mine"
