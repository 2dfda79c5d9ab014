"""Every layout, compiled or not, gives the reference trainer's losses."""

import threading
from unittest import mock

import orjson
import pytest
import torch
from dflash.model import dflash_generate
from torch.fx.experimental.proxy_tensor import make_fx

from asyncdflash.config import TargetConfig
from asyncdflash.evaluate import evaluate
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
from asyncdflash.training.assembly import Assembly
from tests.faults import inject
from tests.reference import authors_class, reference_losses
from tests.runs import Run, chat, write_rows
from tests.targets import SMOLLM2, save_letter_target

COMPILED = {"compile.enabled": True}


def workers(targets, drafters):
    return {"workers.targets": ["cpu"] * targets, "workers.drafters": ["cpu"] * drafters}


def train_counting_compiles(run):
    """Returns how many traces dynamo began after warmup, counted where every trace starts."""
    warm_up = Assembly.warm_up

    async def marked(self):
        outcome = await warm_up(self)
        assert self.compiler.graphs > 0
        traces.reset_mock()
        return outcome

    frames = torch._dynamo.convert_frame
    with (
        mock.patch.object(Assembly, "warm_up", marked),
        mock.patch.object(frames, "compile_frame", wraps=frames.compile_frame) as traces,
    ):
        run.train()
    assert run.summary["compiles_after_warmup"] == 0
    return traces.call_count


PAPER = {"drafter.kind": "dflash", "train.loss": "decay", "train.vocabulary": "full"}
PAPER |= {"train.keep_features_gb": 0.0, "train.first_block_size": 8}


@pytest.mark.parametrize(
    ("recipe", "tolerance"),
    # torch's Muon rounds to bf16.
    [({}, 1e-4), (PAPER, 1e-4), ({"train.optimizer": "muon", "train.muon_rows": 10**6}, 1e-2)],
    ids=["defaults", "paper", "muon"],
)
def test_losses_equal_the_reference(tiny_run, recipe, tolerance):
    changes = {"train.weight_decay": 0.5, "train.clip": 0.3, "train.lr_warmup": 0.3}
    run = tiny_run.but(changes | recipe).train()
    assert run.steps == list(range(1, 9))
    assert run.lines[-1]["time"] > 0
    assert max(line["epoch"] for line in run.lines if "loss" in line) > 1
    assert run.losses == pytest.approx(reference_losses(run.config, run.out), rel=tolerance)
    assert run.losses[-1] < 0.9 * run.losses[0]


@pytest.mark.parametrize(
    "changes",
    [
        workers(1, 1),
        workers(5, 5),
        workers(1, 9),  # more replicas than a step has conversations
        workers(3, 1) | {"train.micro_tokens": 1},
        {"train.micro_tokens": 100_000, "train.checkpoint_activations": True},
    ],
    ids=str,
)
def test_workers_and_micro_batches_change_only_the_rounding(tiny_run, unbroken, changes):
    assert tiny_run.but(changes).train().losses == pytest.approx(unbroken.losses, rel=1e-5)


def test_the_same_layout_repeats_bit_for_bit(tiny_run, unbroken):
    assert tiny_run.train().losses == unbroken.losses
    assert tiny_run.result == unbroken.result


@pytest.mark.parametrize(
    "changes",
    [
        {},
        workers(2, 3) | {"train.checkpoint_activations": True},
        pytest.param({"compile.target": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_compiled_runs_equal_eager_ones_and_never_compile_again(tiny_run, unbroken, changes):
    run = tiny_run.but(COMPILED | changes)
    assert train_counting_compiles(run) == 0
    assert run.losses == pytest.approx(unbroken.losses, rel=1e-5)


@pytest.mark.slow
def test_the_other_options_compile_nothing_after_warmup_either(tiny_run, tmp_path):
    changes = PAPER | {"train.optimizer": "muon", "data.holdout": 2, "compile.target": False}
    run = tiny_run.but(changes | COMPILED)
    assert train_counting_compiles(run) == 0
    eager = tiny_run.but(changes, tmp_path / "eager").train()
    assert run.losses == pytest.approx(eager.losses, rel=1e-3)


def test_another_threads_open_trace_changes_nothing(tiny_run, tmp_path, monkeypatch):
    quiet = tiny_run.but(COMPILED, tmp_path / "quiet").train()
    tracing, release = threading.Event(), threading.Event()

    def parked(x):
        tracing.set()
        release.wait()
        return x + 1

    tracer = threading.Thread(target=lambda: make_fx(parked)(torch.ones(2)))
    inject("read", 1, lambda *_: (tracer.start(), tracing.wait()), monkeypatch.setattr)
    try:
        run = tiny_run.but(COMPILED).train()
        assert tracer.is_alive()
    finally:
        release.set()
        tracer.join()
    assert run.losses == quiet.losses
    assert run.summary["compiles_after_warmup"] == 0


@pytest.mark.parametrize("kind", [pytest.param("dflash", marks=pytest.mark.slow), "dflash2"])
def test_an_overfitted_answer_is_accepted_in_whole_blocks_by_the_authors_decoder(
    tmp_path, monkeypatch, kind
):
    """Features shifted by one would still converge, and be useless to this outside decoder."""
    named = TargetConfig(model=str(save_letter_target(tmp_path / "target")))
    target, tokenizer = load_model(named, torch.device("cpu")), load_tokenizer(named)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "Go on."}] * 2)
    # The one prompt is both trained on and held out, so that the replay has whole blocks too.
    last = {"measured": [1], "withheld": [1]}
    monkeypatch.setattr("asyncdflash.training.dataset._choose_rows", lambda *_: last)
    changes = {
        "drafter.kind": kind,
        "train.steps": 250,
        "train.anchors": 200,
        "generate.max_new_tokens": 128,
    }
    changes |= workers(1, 1) | {"data.holdout": 1, "drafter.block_size": 4, "drafter.mlp_size": 256}
    run = Run(tmp_path / "target", prompts, tmp_path / "run", changes).train()

    drafter = authors_class(find_drafter(str(run.out))[1]).from_pretrained(
        run.out / "drafter", dtype=torch.float32
    )
    prompt = tokenizer.apply_chat_template(
        chat("Go on.")["messages"], add_generation_prompt=True, return_tensors="pt"
    )["input_ids"]
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    stats = dflash_generate(drafter, target, prompt, 128, [2], return_stats=True)

    assert len(set(stats.output_ids[0, prompt.shape[1] :].tolist())) > 8
    served = sum(stats.acceptance_lengths) / len(stats.acceptance_lengths)
    assert served > 3.6
    assert evaluate(run.config, str(run.out), limit=1).acceptance_length == served
    assert run.events("holdout")[-1]["acceptance_length"] == pytest.approx(served, rel=0.04)
    assert f"{run.summary['acceptance_length']:.2f}" in (run.out / "drafter/README.md").read_text()


def test_the_command_logs_each_step_and_prints_how_to_serve(tiny_run, cli):
    done = cli(*tiny_run.but({"data.holdout": 2, "train.timeline": True}).arguments)
    assert done.status == 0
    lines = [line for line in done.err.splitlines() if line.startswith("step=")]
    assert len(lines) == 8
    assert all("loss=" in line and "tok/s=" in line for line in lines)
    assert "held-out acceptance length: 1." in done.out
    assert '"num_speculative_tokens":7' in done.out
    assert "--speculative-num-draft-tokens 8" in done.out
    assert set(tiny_run.events("monitor")[-1]["workers"]) == {
        *("target-0", "target-1", "drafter-0", "drafter-1")
    }
    trace = orjson.loads((tiny_run.out / "timeline.json").read_bytes())
    rows = {event["tid"]: event["args"]["name"] for event in trace if event["ph"] == "M"}
    passes = [event for event in trace if event["name"] == "the drafter's pass"]
    assert {rows[event["tid"]] for event in passes} == {"drafter-0 on cpu", "drafter-1 on cpu"}
    assert {event["args"]["step"] for event in passes} == set(range(1, 9))


@pytest.mark.slow
def test_a_32000_token_conversation_trains(tiny_run, tmp_path):
    data = write_rows(tmp_path / "long.jsonl", [chat("Count.", "one two " * 4000)])
    run = Run(tiny_run.target, data, tiny_run.out, {"data.max_length": 32768, "train.steps": 2})
    run.but({"drafter.target_layers": [0]}).train()
    assert [line["tokens"] > 32_000 for line in run.lines if "loss" in line] == [True, True]
    assert run.losses[1] < run.losses[0]


@pytest.mark.hub
@pytest.mark.parametrize(
    "changes",
    [
        {"compile.target": True, "train.checkpoint_activations": True},
        pytest.param({"compile.target": True}, marks=pytest.mark.slow),
        pytest.param({"compile.target": False}, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_smollm2_on_real_conversations_of_every_length(shared_data, tmp_path, changes):
    rows = orjson.loads((shared_data / "alpaca_layout_self_instruct.json").read_bytes())
    rows.sort(key=lambda row: len(row["instruction"] + row["input"] + row["output"]))
    data = write_rows(tmp_path / "real.jsonl", [*rows[::45], rows[-12]])
    sizes = {"data.max_length": 512, "train.micro_tokens": 256, "train.step_tokens": 600}
    recipe = {"train.steps": None, "train.epochs": 1, "train.lr": 1e-3, "train.anchors": 8}
    run = Run(SMOLLM2, data, tmp_path / "run", COMPILED | workers(2, 3) | sizes | recipe | changes)
    assert train_counting_compiles(run) == 0
    assert len(run.losses) >= 3
    expected = reference_losses(run.config, run.out)
    assert run.losses[0] == pytest.approx(expected[0], rel=1e-5)
    # The first updates magnify rounding: noise of 1e-6 in the features moves a loss by 2e-5.
    assert run.losses == pytest.approx(expected, rel=1e-3)
