"""`drafter.init = "auto"`: which published drafter a run takes, and when it does without."""

import os
import shutil

import orjson
import pytest
import torch
from huggingface_hub import constants

from asyncdflash.config import load_config
from asyncdflash.model.drafter import published
from asyncdflash.model.drafter.folder import load_drafter, save_drafter
from asyncdflash.plan.gpus import Rental
from asyncdflash.plan.placement import DoesNotFit
from asyncdflash.plan.planner import make_plan, place
from benchmarks.shapes import hybrid_27b, qwen3_8b
from tests.hub import as_in_a_new_process, stand_in_hub
from tests.runs import Run, broken_at, chat, write_rows
from tests.runtime.test_cluster import free_port
from tests.targets import save_letter_target, save_tiny_adapter

TABLE = published.TABLE
NAME, FIRST, LATER = "z-lab/Qwen3-8B-DFlash-b16", "a" * 40, "b" * 40
SMALL = {"workers.targets": ["cpu"], "workers.drafters": ["cpu"], "data.max_length": 64}
SMALL |= {"generate.max_new_tokens": 32, "data.holdout": 8, "train.steps": 4, "train.lr": 0.002}
CREDIT = {"name": NAME, "revision": FIRST, "licence": "apache-2.0"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A trained run of a tiny target that bears a listed name. Its drafter is the published one."""
    folder = tmp_path_factory.mktemp("base")
    target = save_letter_target(folder / "Qwen3-8B")
    data = write_rows(folder / "data.jsonl", [chat(f"Tell {n * 37}.") for n in range(24)])
    keys = SMALL | {"drafter.init": "none", "drafter.kind": "dflash", "drafter.block_size": 4}
    keys |= {"train.steps": 40, "train.lr": 0.01, "drafter.layers": 1}
    run = Run(target, data, folder / "run", keys).train()
    (run.out / "drafter/modeling_dflash.py").write_text("raise SystemExit")
    return run


@pytest.fixture
def hub(base, tmp_path, monkeypatch):
    monkeypatch.setattr(published, "TABLE", TABLE)
    with stand_in_hub(tmp_path / "hub", monkeypatch) as server:
        server.commits[FIRST], server.models[NAME] = base.out / "drafter", {"main": FIRST}
        server.cards[NAME] = {"license": "apache-2.0"}
        yield server


@pytest.fixture
def run(base, tmp_path):
    return Run(base.target, base.data, tmp_path / "run", SMALL)


def origin_of(run):
    return orjson.loads((run.out / "run.json").read_bytes())["decided"]["origin"]


def go_offline(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    as_in_a_new_process()


def publish_useless(hub, base, folder):
    saved = load_drafter(str(base.out))
    weights = saved.weights | {"norm.weight": -saved.weights["norm.weight"]}
    save_drafter(folder, saved.spec, weights, "another/model")
    hub.commits[LATER], hub.models[NAME]["main"] = folder, LATER
    as_in_a_new_process()


@pytest.mark.parametrize(
    ("names", "shape", "drafter"),
    [
        (["unsloth/Meta-Llama-3.1-8B-Instruct-bnb-4bit"], None, "LLaMA3.1-8B"),
        (["qwen3-30b-a3b-instruct-2507-FP8"], ("qwen3_moe", 48, 2048), "A3B-Instruct-2507-spec"),
        (["Qwen/Qwen3.6-27B", "Qwen3.5-27B-mine"], ("qwen3_5", 64, 5120), "Qwen3.6-27B"),
        (["checkpoint-500"], ("qwen3_5", 64, 5120), "Qwen3.5-27B"),
        (["Qwen3-80B", "Qwen3-14B", "Kimi-K30"], ("qwen3", 40, 5120), None),
    ],
)
def test_a_name_comes_before_the_shape_and_the_longest_wins(monkeypatch, names, shape, drafter):
    monkeypatch.setattr(published, "TABLE", TABLE)
    found = published.published_for(names, shape or ("other", 1, 1))
    assert drafter in found if drafter else found is None


@pytest.mark.parametrize(("config", "name"), [(qwen3_8b, NAME), (hybrid_27b, "Qwen3.5-27B-DFlash")])
def test_a_real_shape_is_known_with_no_name(hub, cli, tmp_path, config, name):
    config().save_pretrained(tmp_path / "mine")
    done = cli("plan", "--target", tmp_path / "mine", "--gpus", "8xH200")
    assert done.status == 0 and name in done.err and "start        fresh weights" in done.out


@pytest.mark.parametrize("sign", ["adapter", "card", "none"])
def test_the_base_is_known_from_an_adapter_or_a_card(hub, run, cli, tmp_path, sign):
    run.target, base = tmp_path / "mine", run.target
    if sign == "adapter":
        save_tiny_adapter(run.target, base)
    else:
        shutil.copytree(base, run.target)
        named = "Qwen/Qwen3-8B" if sign == "card" else "[not YAML"
        (run.target / "README.md").write_text(f"---\nbase_model:\n- {named}\n---\nMine.\n")
    done = cli("plan", *run.settings, "--json")
    assert done.json["descends_from"] == (None if sign == "none" else CREDIT)
    assert done.err.count("no published one is known") == (sign == "none")
    assert not any("safetensors" in path for path, _ in hub.heard)


def test_a_run_takes_it_records_it_and_sends_nothing_of_the_users(hub, base, run, cli, tmp_path):
    done = cli(*run.arguments, "--json")
    assert done.err.count(f"starts from {NAME}@{FIRST} (licence: apache-2.0)") == 1
    assert done.json["initial_acceptance_length"] == base.summary["acceptance_length"] > 1.1
    assert origin_of(run)["credit"] == CREDIT and done.json["verdict"]
    assert all(one in (run.out / "drafter/README.md").read_text() for one in CREDIT.values())
    fetched = {path.rpartition("/")[2] for path, _ in hub.heard if "/resolve/" in path}
    assert fetched == {"config.json", "model.safetensors"}
    assert not any(word in str(hub.heard) for word in ("hf_made_up", "Tell", str(tmp_path)))

    further = run.but({"drafter.init": str(run.out)}, tmp_path / "further").train()
    assert FIRST in (further.out / "drafter/README.md").read_text()


def test_a_licence_that_is_no_plain_name_stays_out_of_the_card(hub, run):
    hub.cards[NAME] = {"license": "mit`\n<script>"}
    card = (run.train().out / "drafter/README.md").read_text()
    assert "licence is stated on its page" in card and "script" not in card


def test_a_resume_keeps_its_choice_and_needs_no_hub(hub, base, run, tmp_path, monkeypatch):
    run = run.but({"train.checkpoint_every": 1})
    whole = run.but(out=tmp_path / "whole").train()
    broken_at(run, 3)
    publish_useless(hub, base, tmp_path / "later")
    shutil.rmtree(tmp_path / "hub")
    go_offline(monkeypatch)
    assert run.train().result == whole.result


def test_offline_it_is_taken_only_if_it_was_downloaded(hub, run, cli, tmp_path, monkeypatch):
    assert cli("plan", *run.settings, "--json").json["descends_from"]  # This fetches no weights.
    with monkeypatch.context() as patch:
        go_offline(patch)
        assert cli("plan", *run.settings, "--json").json["drafter"]["init"] == "none"
        fresh = broken_at(run.but({"train.checkpoint_every": 1}, tmp_path / "fresh"), 3)
    as_in_a_new_process()
    assert origin_of(fresh.train()) is None and origin_of(run.train())
    go_offline(monkeypatch)
    assert origin_of(run.but(out=tmp_path / "again").train())["credit"]["revision"] == FIRST


@pytest.mark.parametrize("fault", ["absent", "no weights", "other keys", "useless"])
def test_a_run_that_cannot_use_it_says_so_once_and_is_a_fresh_run(
    hub, base, run, cli, tmp_path, fault
):
    if fault == "absent":
        hub.cards.clear()
    elif fault == "other keys":
        run = run.but({"drafter.layers": 3})
    else:
        publish_useless(hub, base, tmp_path / "later")
    if fault == "no weights":
        (tmp_path / "later/model.safetensors").write_bytes(b"cut short")
    done = cli(*run.arguments)
    assert done.status == 0 and done.err.count("starts from fresh weights, as z-lab/") == 1, (
        done.err
    )
    assert ("measures no better" in done.err) == (fault == "useless")
    hub.heard.clear()
    fresh = run.but({"drafter.init": "none"}, tmp_path / "fresh").train()
    assert (run.result, run.losses, hub.heard) == (fresh.result, fresh.losses, [])
    assert not (run.out / "checkpoints/start").exists()
    assert "had already finished" in cli(*run.arguments).out


def test_one_of_several_processes_does_not_divide_its_own_gpu_again(hub, run, monkeypatch):
    monkeypatch.setattr("asyncdflash.plan.planner.visible_gpus", lambda: Rental.parse("H100").gpus)
    keys = {"workers.targets": None, "workers.drafters": None, "workers.processes": 8}
    assert make_plan(run.but(keys).config).config.origin.credit == CREDIT


def test_one_that_does_not_fit_the_memory_is_given_up(hub, run, monkeypatch):
    def only_fresh(recipe, *rest):
        if recipe.origin:
            raise DoesNotFit("it needs too much", "Use more GPUs")
        return place(recipe, *rest)

    monkeypatch.setattr("asyncdflash.plan.planner.place", only_fresh)
    assert "does not suit this run: it needs too much" in make_plan(run.config).config.about_origin
    with pytest.raises(DoesNotFit):
        make_plan(run.but({"drafter.init": NAME}).config)


def test_a_bundle_from_warmup_serves_the_run_even_if_the_drafter_is_useless(
    hub, base, run, cli, tmp_path
):
    run = run.but({"compile.enabled": True, "compile.target": False})
    assert cli("warmup", *run.settings).status == 0
    run = run.but({"cache.require": True})
    assert origin_of(run.train()) and run.summary["cache"] == "hit"
    publish_useless(hub, base, tmp_path / "later")
    run = run.but(out=tmp_path / "fresh").train()
    assert (origin_of(run), run.summary["cache"], run.steps) == (None, "hit", [1, 2, 3, 4])


@pytest.mark.parametrize(
    "fault", ["one is offline", *(pytest.param(x, marks=pytest.mark.slow) for x in ("", "useless"))]
)
def test_several_processes_agree(hub, base, run, tmp_path, fault):
    if fault == "useless":
        publish_useless(hub, base, tmp_path / "later")
    meeting = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    meeting |= {"GLOO_SOCKET_IFNAME": "lo"}
    own = [{"RANK": "0"}, {"RANK": "1", "HF_HUB_CACHE": str(tmp_path / "other")}]
    own[1]["HF_HUB_OFFLINE"] = str(fault == "one is offline")
    processes = [run.start(env=os.environ | meeting | one) for one in own]
    said = [process.communicate()[1] for process in processes]
    assert [process.returncode for process in processes] == [0, 0], said
    assert bool(origin_of(run)) == (not fault) and run.steps == [1, 2, 3, 4]
    assert ("did not all find the same" in said[0]) == (fault == "one is offline")


def test_a_named_drafter_may_have_a_revision(hub, base, run, tmp_path):
    publish_useless(hub, base, tmp_path / "later")
    saved = load_drafter(f"{NAME}@{FIRST}")
    torch.testing.assert_close(saved.weights, load_drafter(str(base.out)).weights)
    assert make_plan(run.but({"drafter.init": NAME}).config).config.origin.source.endswith(LATER)


@pytest.mark.parametrize("word", ["none", "None", " NONE ", ""])
def test_none_may_be_typed_in_any_case(word):
    assert load_config(settings=[f"drafter.init={word}"]).drafter.init == "none"
