"""The real commands on pretend H100s, with the hub switched off."""

import gzip
import re
import shutil
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import orjson
import pytest
import torch

from asyncdflash.model.drafter.folder import find_drafter, save_drafter
from asyncdflash.model.target.pretrained import load_model_config
from asyncdflash.plan.recipe import recipe_for
from tests.hub import stand_in_hub
from tests.model.drafter.parts import random_weights, spec_for
from tests.pictures import asking, png, save_seeing_target
from tests.pretend.hollow import save_hollow
from tests.pretend.machine import ROOT, environment, rehearse
from tests.runs import Run, chat, write_rows
from tests.targets import tiny_config

# A target that is quick to compile, and whose drafter is nearly the published one.
SIZES = {"hidden_size": 1024, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 8}
STEPS = 4


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_hollow(tiny_config("qwen3", **SIZES), tmp_path_factory.mktemp("target"))


def on_machine(home, *arguments, first="", **machine):
    """Run a command with its own home, cache and temporary folders, after any `first` code."""
    home.mkdir(exist_ok=True)
    places = {"HOME": home, "TMPDIR": home, "ASYNCDFLASH_CACHE_DIR": home / "cache"}
    main = f"{first}; from asyncdflash_cli.main import main; main()"
    start = ["-c", main] if first else ["-m", "asyncdflash_cli"]
    command = [sys.executable, *start, *map(str, arguments), "--json"]
    done = subprocess.run(command, env=environment(**places, **machine), capture_output=True)
    assert done.returncode == 0, done.stderr[-4000:].decode()
    return orjson.loads(done.stdout)


@pytest.fixture(scope="module")
def store(target, tmp_path_factory):
    """A store with a bundle built on one card, by a machine whose folders are now unusable."""
    folder = tmp_path_factory.mktemp("store")
    home, log = folder / "builder", folder / "log"
    assert on_machine(home, "warmup", "--target", target, FAKE_LOG=log)["cache"] == "miss"
    assert events_in(log)[0, "timing"] > 0
    on_machine(home, "cache", "keygen", folder / "team")
    on_machine(home, "cache", "push", folder / "bundles", "--sign", folder / "team.key")
    shutil.rmtree(home)
    home.touch()
    return folder


@pytest.fixture
def run(target, store, tmp_path):
    run = Run(target, ROOT / "configs/quickstart/answers.jsonl", tmp_path / "run")
    # No row of a hollow embedding is better than another, so the mask token has to be named.
    run.values = {"drafter.mask_token_id": 3, "data.holdout": 2, "train.steps": STEPS}
    run.values |= {"cache.remote": str(store / "bundles"), "cache.trust": str(store / "team.pub")}
    return run


def events_in(log):
    """How often each card saw each event of FAKE_LOG."""
    lines = (line.split("\t") for line in log.read_text().splitlines())
    return Counter((int(card), event) for _, card, _, event in lines)


def assert_sound(run, log, cards=2):
    events = events_in(log)
    assert (run.summary["status"], run.steps) == ("finished", list(range(1, STEPS + 1)))
    assert run.summary["cache"] == "hit"
    assert run.summary["compiles_after_warmup"] == 0
    assert run.events("holdout") and (run.out / "drafter/model.safetensors").is_file()
    assert all(events[card, "module loaded"] for card in range(cards))
    assert not [event for _, event in events if event == "timing"]
    assert not [event for _, event in events if "ERROR" in event or "default stream" in event]
    # Flex attention spills 8 bytes with Triton 3.6, and hundreds with Inductor's own tile sizes.
    spills = [re.fullmatch(r"triton_tem_\w+ spills (\d+) bytes", event) for _, event in events]
    assert max([int(spill[1]) for spill in spills if spill], default=0) <= 32


def test_a_bundle_from_one_card_serves_one_and_then_four_in_another_home(run, store, tmp_path):
    home = tmp_path / "home"
    on_machine(home, "cache", "pull", store / "bundles", "--trust", store / "team.pub")
    (bundle,) = home.glob("cache/bundles/*.bundle")
    assert b"/builder/cache" not in gzip.decompress(bundle.read_bytes().split(b"\n", 3)[3])
    changes = {"cache.remote": None, "cache.require": True, "workers.processes": 1}
    for cards in (1, 4):
        there, log = run.but(changes, tmp_path / f"on-{cards}"), tmp_path / f"log-{cards}"
        # Any attempt to build a kernel or its launcher would fail.
        on_machine(home, *there.arguments, cards=cards, FAKE_LOG=log, CC="false", CXX="false")
        assert_sound(there, log, cards)


def test_a_warm_start_with_a_causal_window_needs_no_other_bundle(run, tmp_path):
    spec = recipe_for(run.config, load_model_config(run.config.target), on_gpus=True).spec
    spec = replace(spec, windows=(64, *spec.windows[1:]), causal=None)
    weights = {name: torch.zeros(shape) for name, shape in spec.shapes().items()}
    save_drafter(tmp_path / "theirs", spec, weights, str(run.target))
    run, log = run.but({"drafter.init": str(tmp_path / "theirs")}), tmp_path / "log"
    on_machine(tmp_path / "home", *run.arguments, FAKE_LOG=log)
    assert_sound(run, log, cards=1)
    assert run.summary["verdict"] == "same" and find_drafter(str(run.out))[1] == spec


@pytest.mark.slow
def test_a_run_with_images_compiles_nothing_after_a_warmup_that_saw_none(tmp_path):
    sizes = SIZES | {"num_hidden_layers": 4}
    target, home = save_seeing_target(tmp_path / "target", "gemma3", **sizes), tmp_path / "home"
    answer = {"role": "assistant", "content": "It is a coloured shape."}
    rows = [{"messages": [asking("What is this?", png(n)), answer]} for n in range(12)]
    rows += [chat(f"And number {n}?", "That one has no picture.") for n in range(12)]
    run = Run(target, write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "run")
    run.values = {"drafter.mask_token_id": 3, "data.max_length": 256, "drafter.layers": 1}
    assert on_machine(home, "warmup", *run.settings)["cache"] == "miss"
    run.values |= {"data.holdout": 2, "train.steps": STEPS, "generate.max_new_tokens": 8}
    run.values |= {"data.regenerate": True, "train.keep_features_gb": 0}
    # The driver has no cuDNN, and transformers would read back a count of zero image tokens.
    variables = {"FAKE_LOG": tmp_path / "log", "TRANSFORMERS_DISABLE_TORCH_CHECK": 1}
    on_machine(
        home,
        *run.arguments,
        first="import torch; torch.backends.cudnn.enabled = False",
        **variables,
    )
    assert_sound(run, tmp_path / "log", cards=1)


@pytest.mark.slow
def test_a_useless_published_drafter_leaves_the_card_to_a_fresh_run(target, tmp_path, monkeypatch):
    """Whatever a pretend card computes is zero, so no drafter measures better than another."""
    run = Run(tmp_path / "Qwen3-8B", ROOT / "configs/quickstart/answers.jsonl", tmp_path / "run")
    run.target.symlink_to(target)
    run.values = {"drafter.mask_token_id": 3, "data.holdout": 2, "train.steps": 2}
    run.values |= {"compile.enabled": False, "data.regenerate": False, "data.limit": 20}
    spec = spec_for(load_model_config(run.config.target), layers=1)
    save_drafter(tmp_path / "theirs", spec, random_weights(spec), str(run.target))
    with stand_in_hub(tmp_path / "hub", monkeypatch) as hub:
        name, commit = "z-lab/Qwen3-8B-DFlash-b16", "a" * 40
        hub.commits[commit], hub.models[name] = tmp_path / "theirs", {"main": commit}
        hub.cards[name] = {}
        on_machine(tmp_path / "home", *run.arguments, HF_HUB_OFFLINE=0)
    assert "model.safetensors" in str(hub.heard) and run.steps == [1, 2]
    assert find_drafter(str(run.out))[1].kind.name == "dflash2"
    words = "--against", tmp_path / "theirs", "--data", run.data, "--limit", 2
    assert on_machine(tmp_path / "home", "eval", run.out, *words, "--max-new-tokens", 8)["verdict"]


@pytest.mark.slow
def test_a_bundle_from_the_second_card_serves_the_first(target, tmp_path):
    def warm_up(card, log):
        settings = ["--set", f"workers.drafters=cuda:{card}", "--set", "data.max_length=512"]
        return on_machine(tmp_path, "warmup", "--target", target, *settings, cards=2, FAKE_LOG=log)

    log = tmp_path / "log"
    assert [warm_up(1, tmp_path / "first")["cache"], warm_up(0, log)["cache"]] == ["miss", "hit"]
    events = events_in(log)
    assert events[0, "module loaded"] and not events[0, "timing"] and not events[1, "context made"]


@pytest.mark.slow
@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("kind", "objective"),
    [("dspark", "l1"), ("lilicorr", "lk"), ("dflash2", "kl"), ("dspark", "ce")],
)
def test_each_method_compiles_and_tunes_nothing_after_warmup(target, tmp_path, kind, objective):
    run = Run(target, ROOT / "configs/quickstart/answers.jsonl", tmp_path / "run")
    run.values = {
        "drafter.mask_token_id": 3,
        "data.holdout": 2,
        "train.steps": STEPS,
        "data.max_length": 512,
    }
    run.values |= {"drafter.kind": kind, "train.objective": objective, "compile.target": False}
    run.values |= {"train.step_tokens": 8192, "workers.processes": 1}
    if kind != "lilicorr":
        run.values |= {"train.first_block_size": 3}
    steps, _ = rehearse(run.arguments, cards=2)
    assert (run.summary["status"], run.summary["compiles_after_warmup"]) == ("finished", 0)
    for step in steps[1:-1]:
        counts = Counter(step["counts"])
        assert not counts["timings"] and not counts["module loaded"]
        assert counts["sync stream"] == 2 and not counts["sync device"]


def test_one_process_trains_on_both_cards_with_few_launches_and_waits(run, tmp_path):
    log = tmp_path / "log"
    much_data = {"train.step_tokens": 32768, "train.first_block_size": 12}
    run = run.but(much_data | {"workers.processes": 1})
    steps, printed = rehearse(run.arguments, cards=2, FAKE_LOG=log)
    assert_sound(run, log)
    assert "eagerly" not in printed
    tokens = {line["step"]: line["tokens"] for line in run.lines if "loss" in line}
    # The first step's counts hold the warmup, and the targets have nothing left to do in the last.
    for step in steps[1:-1]:
        counts, thousands = Counter(step["counts"]), tokens[step["step"]] / 1000
        assert min(counts["launches on card 0"], counts["launches on card 1"]) > 50 * thousands
        assert counts["launches"] < 400 * thousands
        assert counts["launches with the GIL held"] < 2 * thousands
        assert counts["peer copy"] == 4  # gradients and weights, each way
        assert counts["sync stream"] == 2 and not counts["sync device"]
        assert counts["sync event"] < 1.5 * thousands  # once for each of the targets' passes
        assert not counts["timings"] and not counts["module loaded"]


@pytest.mark.parametrize("started_by", [pytest.param("torchrun", marks=pytest.mark.slow), "train"])
def test_a_process_for_each_card(run, tmp_path, started_by):
    command = [sys.executable, "-m", "asyncdflash_cli", *run.arguments]
    if started_by == "torchrun":
        command[1:1] = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    else:
        command += ["--set", "workers.processes=2"]
    log = tmp_path / "log"
    done = subprocess.run(command, env=environment(2, FAKE_LOG=log), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    assert_sound(run, log)
    events = events_in(log)
    assert events[0, "collective"] == events[1, "collective"] == 1 + STEPS  # The first starts NCCL.
    assert all(min(line["slots_by_rank"]) > 0 for line in run.lines if "loss" in line)
