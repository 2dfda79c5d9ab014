"""Hub names and their commits, against a hub on loopback."""

import os
import shutil

import orjson
import pytest
from huggingface_hub import constants

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.model.target import source
from asyncdflash.model.target.pretrained import load_model_config, load_tokenizer, weight_files
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import Drafting, commands_for
from tests.hub import stand_in_hub
from tests.runs import Run, broken_at, write_rows
from tests.targets import save_tiny_adapter, save_tiny_target

OLD, NEW, ADAPTER = "a" * 40, "b" * 40, "c" * 40


@pytest.fixture
def hub(tiny_target, tmp_path, monkeypatch):
    with stand_in_hub(tmp_path / "hub", monkeypatch) as server:
        server.commits = {OLD: tiny_target, NEW: save_tiny_target(tmp_path / "new", seed=1)}
        server.models = {"our/model": {"main": OLD, "v2": NEW}, "our/gated": {"main": OLD}}
        yield server


def moves_on(hub):
    hub.models["our/model"]["main"] = NEW
    source._on_hub.cache_clear()  # as in a new process


@pytest.mark.parametrize("revision", [None, pytest.param("main", marks=pytest.mark.slow)])
def test_a_run_resumes_on_the_commit_that_it_began_with(revision, hub, unbroken, tmp_path, cli):
    changes = {"target.revision": revision, "train.checkpoint_every": 2}
    run = broken_at(Run("our/model", unbroken.data, tmp_path / "run", changes), 3)
    moves_on(hub)
    with pytest.raises(InputError, match="model: weights is"):
        run.but({"target.revision": "v2"}).train()
    assert run.train().losses == unbroken.losses
    assert f'revision = "{OLD}"' in (run.out / "config.toml").read_text()
    assert (run.out / "drafter/README.md").read_text().count(f"our/model --revision {OLD}") == 2

    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "count"}])
    assert not cli("eval", run.out, "--data", prompts, "--max-new-tokens", 4).status
    assert run.but(out=tmp_path / "new run").train().losses != unbroken.losses


def test_an_adapter_on_the_hub_resumes_on_its_bases_commit(hub, tiny_run, tmp_path):
    pytest.importorskip("peft")
    save_tiny_adapter(tmp_path / "adapter", tiny_run.target)
    path = tmp_path / "adapter/adapter_config.json"
    named = {"base_model_name_or_path": "our/model"}
    path.write_bytes(orjson.dumps(orjson.loads(path.read_bytes()) | named))
    hub.commits[ADAPTER], hub.models["our/adapter"] = path.parent, {"main": ADAPTER}
    changes = {"train.steps": 3, "train.checkpoint_every": 1}
    run = broken_at(Run("our/adapter", tiny_run.data, tiny_run.out, changes), 2)
    moves_on(hub)
    assert run.train().events("resume")
    card = (run.out / "drafter/README.md").read_text()
    assert f"vllm serve our/model --revision {OLD}" in card
    assert f"hf download our/adapter --revision {ADAPTER}" in card


@pytest.mark.parametrize(
    ("keys", "gated", "message"),
    [
        ({"model": "our/gated"}, "", "is gated"),
        ({"model": "our/gated"}, "safetensors", "is gated"),
        ({"model": "our/typo"}, "", "neither a folder nor a model on the hub"),
        ({"model": "our/model", "revision": "v3"}, "", "no branch, tag or commit v3"),
    ],
)
def test_each_refusal_of_the_hub_has_its_own_message(keys, gated, message, hub):
    hub.gated = gated
    with pytest.raises(InputError, match=message):
        weight_files(TargetConfig(**keys))


def test_offline_only_what_was_not_downloaded_is_refused(hub, monkeypatch):
    target = TargetConfig(model="our/model")
    load_model_config(target)
    source._on_hub.cache_clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert source.pinned(target).revision == OLD
    with pytest.raises(InputError, match=r"model\.safetensors has not been downloaded"):
        weight_files(target)
    with pytest.raises(InputError, match="the hub cannot be reached"):
        load_model_config(TargetConfig(model="our/other"))


def test_a_folder_has_no_revision(tiny_target):
    with pytest.raises(InputError, match="is a folder, which has no revision"):
        load_model_config(TargetConfig(model=str(tiny_target), revision="v2"))


@pytest.mark.parametrize("trusted", [True, False])
def test_servers_are_told_to_trust_code_where_we_were(trusted, tiny_target):
    served = Served.of(TargetConfig(model=str(tiny_target), trust_remote_code=trusted))
    commands = commands_for(served, Drafting("drafter", "dflash", 7, False))
    assert ["--trust-remote-code" in one for one in commands.values()] == [trusted, trusted, False]


MLX = orjson.dumps({"model": "our/model", "fine_tune_type": "lora", "lora_parameters": {"rank": 8}})


@pytest.mark.parametrize(
    ("files", "name", "message"),
    [
        ({"m.Q4.gguf": b"GGUF"}, "m.Q4.gguf", "is a model in GGUF.*converted from"),
        ({"m.Q4.gguf": b"GGUF"}, "", "is a model in GGUF"),
        ({"params.json": b"{}", "consolidated.safetensors": b""}, "", "consolidated format"),
        ({"adapter_config.json": MLX}, "", "MLX adapter.*mlx_lm.fuse --model our/model"),
        (
            {f"checkpoint-{step}/config.json": b"{}" for step in (90, 500, 1000)},
            "",
            "the folder above a model's.*such as .*/checkpoint-1000$",
        ),
        ({"checkpoint-5/adapter_config.json": b"{}"}, "", "such as .*/checkpoint-5$"),
        ({"model.safetensors": b""}, "model.safetensors", "is a file; name the folder"),
    ],
)
def test_what_is_no_target_is_named_for_what_it_is(files, name, message, tmp_path):
    for file, content in files.items():
        (tmp_path / file).parent.mkdir(exist_ok=True)
        (tmp_path / file).write_bytes(content)
    with pytest.raises(InputError, match=message):
        load_model_config(TargetConfig(model=str(tmp_path / name)))


def test_a_checkpoint_that_lacks_a_part_says_which(tiny_target, tmp_path):
    shutil.copy(tiny_target / "config.json", tmp_path)
    (tmp_path / "params.json").write_text("{}")
    with pytest.raises(InputError, match=r"has no tokenizer.*Copy tokenizer\.json"):
        load_tokenizer(TargetConfig(model=str(tmp_path)))
    with pytest.raises(InputError, match="consolidated format"):
        weight_files(TargetConfig(model=str(tmp_path)))


def test_a_target_trains_from_a_folder_whose_name_is_not_utf8(tiny_run, tiny_target, tmp_path):
    folder = shutil.copytree(tiny_target, tmp_path / os.fsdecode(b"mod\xe8le"))
    assert (
        tiny_run.but({"target.model": str(folder), "train.steps": 1}).train().summary["status"]
        == "finished"
    )
