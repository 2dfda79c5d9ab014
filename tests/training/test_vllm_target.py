"""Our side of a target in vLLM, with a stand-in for it. tests/servers has the real one."""

import os
from pathlib import Path

import orjson
import psutil
import pytest
import torch

from asyncdflash.config import TargetConfig
from asyncdflash.errors import InputError
from asyncdflash.model.target.features import LAST, Target
from asyncdflash.model.target.pretrained import load_model, load_model_config
from asyncdflash.model.target.tables import load_tables
from asyncdflash.training import vllm_target
from tests.faults import inject
from tests.generate.test_vllm import alive, until, vllm  # noqa: F401
from tests.model.target.test_families import ROWS
from tests.runs import broken_at
from tests.targets import FAMILIES, save_tiny_adapter, save_tiny_target


@pytest.fixture
def run(tiny_run, vllm):  # noqa: F811
    changes = {"target.engine": "vllm", "generate.python": str(vllm.python)}
    run = tiny_run.but(changes | {"train.keep_features_gb": 0, "train.checkpoint_every": 2})
    run.vllm = vllm
    return run


def starts(vllm):  # noqa: F811
    return [*map(orjson.loads, Path(f"{vllm.notes}.options").read_bytes().splitlines())]


def nothing_is_left(run):
    folders = [Path(one["folder"]) for one in starts(run.vllm)]
    return not (alive(run.vllm.pids) or any(map(Path.exists, folders)))


@pytest.mark.parametrize("family", [*FAMILIES, "nemotron_h", "llama4_text", "lfm2"])
def test_the_ends_alone_are_the_whole_models(family, tmp_path):
    named = TargetConfig(model=str(save_tiny_target(tmp_path, family)))
    model = load_model(named, "cpu")
    for name, weight in model.named_parameters():
        weight += 0.3 * torch.randn_like(weight) * ("norm" in name)
    model.save_pretrained(tmp_path)
    tables = load_tables(named, load_model_config(named), torch.float32)
    target = Target(model, [3, LAST])
    assert torch.equal(tables.embedding, target.embedding) and torch.equal(tables.head, target.head)
    before, after = target.features(ROWS[:1], int)[0].chunk(2, 1)
    torch.testing.assert_close(tables.norm(before), after)


def test_files_never_pile_up_and_transformers_loads_nothing(run, monkeypatch):
    monkeypatch.delattr("asyncdflash.training.models.load_model")
    monkeypatch.delattr("asyncdflash.training.answers.load_model")
    held = []

    def look(*_):
        folder = Path(starts(run.vllm)[-1]["folder"])
        held.append((folder.stat().st_mode & 0o777, len([*folder.iterdir()])))

    for call in range(1, 17):
        inject("sum", call, look, monkeypatch.setattr)
    done = run.but({"data.holdout": 2, "data.regenerate": "auto", "generate.engine": "vllm"})
    assert done.train().summary["status"] == "finished"
    assert {mode for mode, _ in held} == {0o700} and max(count for _, count in held) <= 12
    assert nothing_is_left(run)


@pytest.mark.parametrize(
    ("fault", "value", "said"),
    [
        ("STAND_IN_FAILS", "1", "ValueError: no room"),
        ("STAND_IN_FAILS_AT", "30", "AssertionError"),
        ("STAND_IN_HANGS_AFTER", "30", "vLLM has hung"),
        ("STAND_IN_CHANCE", "0.5", "do not give its own logits"),
    ],
)
def test_a_failing_engine_gives_one_error_and_leaves_nothing(
    run, cli, fault, value, said, monkeypatch, tmp_path
):
    monkeypatch.setenv(fault, value)
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(temporary))
    done = cli(*run.but({"workers.timeout_seconds": 3 if "HANGS" in fault else 600}).arguments)
    assert done.status == 1 and " ".join(done.err.split()).count(said) == 1
    assert nothing_is_left(run) and not [*temporary.glob("vllm*")]


def test_a_killed_run_leaves_no_process_and_no_file(run):
    with run.start(env=os.environ | {"STAND_IN_HANGS_AFTER": "30"}) as process:
        try:
            until(lambda: run.vllm.notes.exists() and len(run.vllm.answered) == 30)
            started = [one.pid for one in psutil.Process(process.pid).children(recursive=True)]
            assert not nothing_is_left(run)
        finally:
            process.kill()
    until(lambda: not alive(started), 30)
    assert nothing_is_left(run)


def test_the_weights_are_looked_for_once(run, cli):
    assert cli(*run.but({"train.steps": 1}).arguments).err.count("finding the weights") == 1


def test_a_resume_keeps_the_engine_unless_it_names_the_other(run, tmp_path):
    broken_at(run, 3).but({"target.engine": None}).train()
    assert len(starts(run.vllm)) == 2
    other = broken_at(run.but(out=tmp_path / "other"), 3).but({"target.engine": "transformers"})
    assert other.train().steps[-1] == 8 and len(starts(run.vllm)) == 3


@pytest.mark.slow
def test_each_of_several_processes_has_its_own(run, cli):
    done = cli(*run.but({"workers.processes": 2, "data.holdout": 2}).arguments)
    assert done.status == 0, done.err
    assert run.steps[-1] == 8 and len(starts(run.vllm)) == 2 and nothing_is_left(run)


def test_a_target_with_several_streams_trains_on_its_tokens_alone(run, tmp_path, monkeypatch):
    monkeypatch.setenv("STAND_IN_CHANCE", "0.5")
    run.target = save_tiny_target(tmp_path / "streams", "deepseek_v4")
    with pytest.raises(InputError, match="does not give the last hidden state"):
        run.but({"train.objective": "kl"}).train()
    assert run.but({"train.steps": 1}).train().steps == [1]


def test_what_vllm_lacks_is_refused_before_it_starts(run, tmp_path, monkeypatch):
    with pytest.raises(InputError, match="lacks; install vLLM"):
        run.but({"generate.python": None}).train()
    adapted = run.but()
    save_tiny_adapter(tmp_path / "adapter", run.target)
    adapted.target = tmp_path / "adapter"
    with pytest.raises(InputError, match="asyncdflash merge"):
        adapted.train()
    monkeypatch.setattr(vllm_target, "MEMORY", str(tmp_path / "none"))
    with pytest.raises(InputError, match="--shm-size"):
        run.train()
    assert not run.vllm.notes.exists()
