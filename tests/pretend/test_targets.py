"""Hybrid, expert and large targets on pretend H100s."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import orjson
import pytest

from tests.generate.test_vllm import StandIn, alive
from tests.pretend.hollow import save_hollow
from tests.pretend.machine import ROOT, environment, rehearse
from tests.pretend.test_training import events_in, on_machine
from tests.runs import Run
from tests.targets import HYBRID, SIZES, tiny_config

WIDE = {"hidden_size": 256, "head_dim": 64}
SMALL = {
    "drafter.kind": "dflash",
    "drafter.layers": 1,
    "drafter.target_layers": [0, 2],
    "drafter.mask_token_id": 3,
    "train.steps": 3,
    "train.optimizer": "adamw",
    "train.keep_features_gb": 0,
    "data.holdout": 0,
    "data.limit": 40,
    "data.regenerate": False,
}


def run_on(config, folder, changes):
    data = ROOT / "configs/quickstart/answers.jsonl"
    run = Run(save_hollow(config, folder / "target"), data, folder / "run")
    run.values = SMALL | changes
    return run


@pytest.mark.slow
@pytest.mark.timeout(1500)
def test_a_hybrid_of_experts_is_compiled_in_warmup_and_never_again(tmp_path):
    import transformers

    experts = {"num_experts": 16, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        "qwen3_5_moe_text", **SIZES | HYBRID | WIDE | experts
    )
    run, home, log = run_on(config, tmp_path, {}), tmp_path / "home", tmp_path / "log"
    assert on_machine(home, "warmup", *run.settings)["cache"] == "miss"
    cache = {"ASYNCDFLASH_CACHE_DIR": home / "cache"}
    steps, printed = rehearse(run.arguments, cards=2, FAKE_LOG=log, **cache)
    assert "eagerly" not in printed and "at a time" not in printed, printed
    assert (run.summary["cache"], run.summary["compiles_after_warmup"]) == ("hit", 0)
    assert not [event for _, event in events_in(log) if "ERROR" in event or event == "timing"]
    assert not steps[1]["counts"].get("sync device")


def test_vllm_gets_its_own_cards_and_this_process_leaves_them_alone(tmp_path):
    vllm, log = StandIn(tmp_path), tmp_path / "log"
    changes = {"generate.python": str(vllm.python), "compile.enabled": False, "data.holdout": 2}
    changes |= {"train.micro_tokens": 2048}
    changes |= {"workers.targets": ["cuda:0+cuda:1"], "workers.drafters": ["cuda:2"]}
    run = run_on(tiny_config("qwen3_moe", **WIDE), tmp_path, changes)
    steps, _ = rehearse(run.arguments, cards=3, FAKE_LOG=log, STAND_IN=vllm.notes)
    assert (run.summary["status"], run.steps) == ("finished", [1, 2, 3])
    options = orjson.loads(Path(f"{vllm.notes}.options").read_bytes())
    assert (options["cards"], options["tensor_parallel_size"]) == ("0,1", 2)
    assert options["enable_expert_parallel"] and 0.4 < options["gpu_memory_utilization"] < 0.6
    assert all(one["counts"]["launches on card 2"] == one["counts"]["launches"] for one in steps)
    assert steps[-1]["peak_reserved"][:2] == [0, 0]
    assert not [event for _, event in events_in(log) if "ERROR" in event]
    assert not alive(vllm.pids) and not Path(options["folder"]).exists()


@pytest.mark.slow
def test_a_span_has_a_micro_batch_under_way_for_each_card(tmp_path):
    changes = {"compile.enabled": False, "train.micro_tokens": 1024, "train.timeline": True}
    changes |= {"workers.targets": ["cuda:0+cuda:1"], "workers.drafters": ["cuda:2"]}
    config, log = tiny_config("qwen3", **WIDE), tmp_path / "log"
    run = run_on(config, tmp_path, changes | {"train.step_tokens": 8192})
    steps, _ = rehearse(run.arguments, cards=3, FAKE_LOG=log)
    assert all(steps[1]["counts"][f"launches on card {card}"] for card in range(3))
    assert not [e for _, e in events_in(log) if "ERROR" in e or "default stream" in e]
    jobs = orjson.loads((run.out / "timeline.json").read_bytes())
    assert len(Counter(job["tid"] for job in jobs if job["name"] == "the target's pass")) == 2


COMPILE = """
import sys, torch
from asyncdflash.compile import graphs

def function(x):
    made = torch.arange(len(x), device=x.device) * torch.randperm(len(x), device=x.device)
    return (x @ x).sin().cumsum(0) + made + torch.eye(len(x), device=x.device)

codes, portable = [], graphs._portable
graphs._portable = lambda one: codes.append(found := portable(one)) or found
for card in 0, 1:
    with torch.cuda.device(card):
        graphs.dumps(graphs.trace(function, (torch.zeros(64, 64, device="cuda"),), {}))
for card, code in enumerate(codes):
    open(f"{sys.argv[1]}/{card}.py", "w").write(code[1][1]["source_code"])
"""


@pytest.mark.slow
def test_a_graph_from_either_card_is_the_same_code(tmp_path):
    (tmp_path / "script.py").write_text(COMPILE)
    variables = environment(2, TORCHINDUCTOR_CACHE_DIR=tmp_path / "inductor")
    subprocess.run([sys.executable, tmp_path / "script.py", tmp_path], env=variables, check=True)

    def statements(card):
        """Without comments, the kernels' hashes, and the name of the variable for its stream."""
        lines = (tmp_path / f"{card}.py").read_text().replace(f"stream{card}", "").splitlines()
        return [re.sub(r"#.*|cache_dir\(\).*", "", line) for line in lines]

    assert statements(0) == statements(1) and "_DeviceGuard(_card)" in "".join(statements(1))
