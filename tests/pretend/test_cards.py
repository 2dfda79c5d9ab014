"""A run on cards other than the H100, which have other kernels and less shared memory."""

import pytest

from tests.pretend.hollow import save_hollow
from tests.pretend.machine import ROOT
from tests.pretend.test_training import events_in, on_machine
from tests.runs import Run
from tests.targets import tiny_config

# The most shared memory that a block may ask for, from CUDA's programming guide.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
CASES = [
    pytest.param(
        capability, head, marks=() if (capability, head) == (89, 256) else pytest.mark.slow
    )
    for capability in SHARED_KIB
    for head in (64, 128, 256)
]


@pytest.mark.parametrize(("capability", "head"), CASES)
def test_warmup_and_two_steps(tmp_path, capability, head):
    config = tiny_config("qwen3", hidden_size=256, head_dim=head)
    data, log = ROOT / "configs/quickstart/answers.jsonl", tmp_path / "log"
    run = Run(save_hollow(config, tmp_path / "target"), data, tmp_path / "run")
    run.values = {"drafter.kind": "dflash", "drafter.layers": 1, "drafter.head_dim": head}
    run.values |= {"drafter.mask_token_id": 3, "train.steps": 2, "train.optimizer": "adamw"}
    run.values |= {"data.holdout": 0, "data.limit": 20, "data.regenerate": False}
    card = {"FAKE_CAPABILITY": capability, "FAKE_SHARED_MEMORY": 1024 * SHARED_KIB[capability]}
    result = on_machine(tmp_path / "home", *run.arguments, FAKE_LOG=log, **card)
    assert (result["steps"], result["compiles_after_warmup"]) == (2, 0)
    events = [event for _, event in events_in(log)]
    assert not [event for event in events if "ERROR" in event]
