"""The real commands on two pretend H100s, with the hub switched off."""

import re
import subprocess
import sys
from collections import Counter

import pytest

from tests.pretend.hollow import save_hollow
from tests.pretend.machine import ROOT, environment, rehearse
from tests.runs import Run
from tests.targets import tiny_config

# The narrowest target that gets the recipe of a large one.
SIZES = {"hidden_size": 1024, "intermediate_size": 256, "head_dim": 128, "num_hidden_layers": 8}
STEPS = 4


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_hollow(tiny_config("qwen3", **SIZES), tmp_path_factory.mktemp("target"))


@pytest.fixture
def run(target, tmp_path):
    run = Run(target, ROOT / "configs/quickstart/answers.jsonl", tmp_path / "run")
    # No row of a hollow embedding is better than another, so the mask token has to be named.
    run.values = {"drafter.mask_token_id": 3, "data.holdout": 2, "train.steps": STEPS}
    return run


def events_in(log):
    """How often each card saw each event of FAKE_LOG."""
    lines = (line.split("\t") for line in log.read_text().splitlines())
    return Counter((int(card), event) for _, card, _, event in lines)


def assert_sound(run, log):
    events = events_in(log)
    assert (run.summary["status"], run.steps) == ("finished", list(range(1, STEPS + 1)))
    assert run.summary["cache"] in ("hit", "miss")
    assert run.summary["compiles_after_warmup"] == 0
    assert run.events("holdout") and (run.out / "drafter/model.safetensors").is_file()
    assert events[0, "module loaded"] and events[1, "module loaded"]
    assert not [event for _, event in events if "ERROR" in event or "default stream" in event]
    # Flex attention spills 8 bytes with Triton 3.6, and hundreds with Inductor's own tile sizes.
    spills = [re.fullmatch(r"triton_tem_\w+ spills (\d+) bytes", event) for _, event in events]
    assert max([int(spill[1]) for spill in spills if spill], default=0) <= 32


def test_one_process_trains_on_both_cards_with_few_launches_and_waits(run, tmp_path):
    log = tmp_path / "log"
    steps, printed = rehearse(run.but({"workers.processes": 1}).arguments, cards=2, FAKE_LOG=log)
    assert_sound(run, log)
    assert "eagerly" not in printed
    tokens = {line["step"]: line["tokens"] for line in run.lines if "loss" in line}
    # The first step's counts hold the warmup, and the targets have nothing left to do in the last.
    for step in steps[1:-1]:
        counts, thousands = Counter(step["counts"]), tokens[step["step"]] / 1000
        assert min(counts["launches on card 0"], counts["launches on card 1"]) > 100 * thousands
        assert counts["launches"] < 750 * thousands
        assert counts["launches with the GIL held"] < 2 * thousands
        assert counts["peer copy"] == 4  # gradients and weights, each way
        assert counts["sync stream"] == 2 and not counts["sync device"]
        assert counts["sync event"] < 1.5 * thousands  # once for each of the targets' passes
        assert not counts["timings"] and not counts["module loaded"]


@pytest.mark.slow
@pytest.mark.parametrize("started_by", ["torchrun", "train"])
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
    assert events[0, "collective"] == events[1, "collective"] == STEPS
    assert all(min(line["slots_by_rank"]) > 0 for line in run.lines if "loss" in line)
