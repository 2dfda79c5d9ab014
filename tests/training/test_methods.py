"""Whole runs of each kind and objective, and runs that will be served at a temperature."""

import shlex

import orjson
import pytest
import torch

from asyncdflash.config import GenerateConfig, load_config
from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.errors import InputError
from asyncdflash.generate.batched import complete, for_drafts
from asyncdflash.generate.recorded import Loaded
from asyncdflash.generate.speculative import Draft, speculate
from asyncdflash.model.drafter.folder import load_drafter
from asyncdflash.model.transfer import TargetOutput
from asyncdflash.plan.planner import make_plan
from asyncdflash.train import train
from asyncdflash.training import holdout
from tests.compile.tracing import without_kernels
from tests.generate.plain import tiny_model
from tests.model.drafter.parts import random_weights, replica_for, spec_for
from tests.reference import features_of
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import save_letter_target
from tests.training.test_training import COMPILED, train_counting_compiles, workers

KINDS, OBJECTIVES = ("dflash", "dflash2", "dspark", "lilicorr"), ("ce", "kl", "lk", "l1")
QUICK = [("dflash2", "kl"), ("dspark", "l1"), ("lilicorr", "lk")]
EVERY = [
    pytest.param(*pair, marks=[] if pair in QUICK else [pytest.mark.slow])
    for pair in ((kind, objective) for kind in KINDS for objective in OBJECTIVES)
]


def method(run, kind, objective):
    return run.but({"drafter.kind": kind, "train.objective": objective, "train.steps": 5})


@pytest.mark.parametrize(("kind", "objective"), EVERY)
def test_any_layout_gives_the_same_losses_and_a_resume_the_same_bytes(
    tiny_run, tmp_path, kind, objective
):
    run = method(tiny_run, kind, objective).but({"train.checkpoint_every": 2})
    whole = run.but({}, tmp_path / "whole").train()
    assert whole.losses[-1] < whole.losses[0]
    assert broken_at(run, 3).train().result == whole.result
    other = workers(1, 3) | {"train.micro_tokens": 64, "train.keep_features_gb": 0.0}
    assert run.but(other, tmp_path / "other").train().losses == pytest.approx(
        whole.losses, rel=1e-4
    )


@pytest.mark.parametrize(("kind", "objective"), EVERY)
def test_nothing_is_traced_after_warmup(tiny_run, tmp_path, monkeypatch, kind, objective):
    without_kernels(monkeypatch)
    run = method(tiny_run, kind, objective).but(
        {"compile.target": False, "cache.dir": str(tmp_path / "cache")}
    )
    assert train_counting_compiles(run.but(COMPILED)) == 0
    assert run.losses == pytest.approx(run.but({}, tmp_path / "eager").train().losses, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "objective"), QUICK)
def test_the_compiled_kernels_give_the_eager_losses(tiny_run, tmp_path, kind, objective):
    run = method(tiny_run, kind, objective).but({"compile.target": False})
    assert train_counting_compiles(run.but(COMPILED)) == 0
    assert run.losses == pytest.approx(run.but({}, tmp_path / "eager").train().losses, rel=1e-4)


def test_only_a_run_that_needs_the_last_hidden_state_pays_for_it(tiny_run):
    plain, soft = (make_plan(tiny_run.but({"train.objective": one}).config) for one in ("ce", "kl"))
    assert (plain.config.depth, soft.config.depth) == (3, 4)
    assert (
        len(soft.config.tapped)
        == len(plain.config.tapped) + 1
        == len(plain.drafter.target_layers) + 1
    )
    assert 3 * soft.costs.target_flops() == 4 * plain.costs.target_flops()


@pytest.mark.parametrize(
    ("kind", "method_name", "tokens"), [("dspark", "dspark", 4), ("lilicorr", "dflash", 3)]
)
def test_a_new_kind_is_decoded_as_it_was_measured_and_served_by_its_own_commands(
    tmp_path, cli, kind, method_name, tokens
):
    target = save_letter_target(tmp_path / "target")
    data = write_rows(tmp_path / "data.jsonl", [chat(f"Go on, {'so ' * n}.") for n in range(6)])
    changes = {
        "train.steps": 20,
        "train.first_block_size": 4,
        "train.lr_hold": 0.0,
        "generate.max_new_tokens": 30,
        "data.max_length": 90,
        "data.holdout": 1,
    }
    run = Run(
        target, data, tmp_path / "run", changes | {"drafter.block_size": 4, "drafter.kind": kind}
    )
    trained = train(run.config, run.out)
    vllm, sglang, llama = map(shlex.split, trained.serve.values())
    assert orjson.loads(vllm[-1]) == {
        "method": method_name,
        "model": str(trained.drafter),
        "num_speculative_tokens": tokens,
    }
    assert sglang[sglang.index("--speculative-num-draft-tokens") + 1] == str(tokens + 1)
    assert method_name.upper() in sglang
    assert llama[-3:] == [f"draft-{method_name}", "--spec-draft-n-max", str(tokens)]
    found = cli("eval", run.out, "--data", data, "--max-new-tokens", 30, "--json").json
    assert found["identical"] and found["acceptance_length"] > 1.1
    assert len(found["acceptance_by_slot"]) == len(run.events("holdout")[-1]["by_slot"]) == tokens

    again = run.but(
        {"drafter.init": str(run.out), "train.steps": 1, "train.lr": 1e-12}, tmp_path / "again"
    )
    first, second = load_drafter(str(run.out)), load_drafter(str(again.train().out))
    assert first.spec == second.spec
    torch.testing.assert_close(first.weights, second.weights)
    if kind == "lilicorr":
        with pytest.raises(
            InputError, match=r"drafter\.block_size is 5 here and 4 in drafter\.init"
        ):
            again.but({"drafter.block_size": 5}, tmp_path / "wider").train()


@pytest.mark.parametrize("kind", ["dspark", "lilicorr"])
def test_a_dflash_grows_into_a_new_kind_and_loses_nothing(tiny_run, tmp_path, kind):
    old = tiny_run.but({"drafter.kind": "dflash", "data.holdout": 2}, tmp_path / "old").train()
    grown = tiny_run.but(
        {"drafter.kind": kind, "drafter.init": str(old.out), "data.holdout": 2, "train.steps": 1}
    ).train()
    assert load_drafter(str(grown.out)).spec.kind.name == kind
    assert grown.summary["initial_acceptance_length"] == pytest.approx(
        old.summary["acceptance_length"], abs=0.01
    )


def test_the_replay_of_sampled_answers_accepts_as_often_as_sampled_decoding_does():
    model = tiny_model("qwen3", vocab_size=6)
    spec = spec_for(model.config, block_size=4)
    weights, prompt = random_weights(spec), [1, 4, 2]
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    options, replica = (
        GenerateConfig(max_new_tokens=60, temperature=3.0, top_k=5),
        replica_for(spec, model),
    )
    sampled, greedy = [], []
    for answer in complete(model, [prompt] * 16, [], options, list(range(16))):
        tokens = torch.tensor(prompt + answer).int().numpy()
        supervised = torch.arange(len(tokens)).numpy() >= len(prompt)
        sample = Sample(tokens, supervised, possible_anchors(supervised))
        output = TargetOutput(features_of(model, sample.context, spec.target_layers))
        accepts = holdout.if_above(
            for_drafts(options), len(prompt), holdout.bars(Loaded(model), options, prompt, answer)
        )
        sampled.append(replica.guess(sample, output, accepts))
        greedy.append(replica.guess(sample, output))
    rounds = [
        count
        for seed in range(16)
        for count in speculate(
            model, Draft(spec, weights, *tables), prompt, [], options, seed
        ).rounds
    ]
    real = sum(rounds) / len(rounds)
    assert holdout.acceptance_length(sampled) == pytest.approx(real, rel=0.07)
    assert holdout.acceptance_length(greedy) < 0.8 * real


def test_the_serving_temperature_reaches_the_answers_the_figures_the_commands_and_eval(
    tmp_path, cli
):
    target = save_letter_target(tmp_path / "target")
    data = write_rows(tmp_path / "data.jsonl", [chat(f"Go on, {'so ' * n}.") for n in range(6)])
    changes = {
        "train.steps": 3,
        "generate.max_new_tokens": 20,
        "data.max_length": 70,
        "data.holdout": 2,
    }
    run = Run(
        target,
        data,
        tmp_path / "run",
        changes | {"serve.temperature": 0.7, "train.checkpoint_every": 1},
    )
    whole = run.but({}, tmp_path / "whole").train()
    assert broken_at(run, 2).train().result == whole.result
    stored = load_config(run.out / "config.toml")
    assert (stored.generate.temperature, stored.train.objective) == (0.7, "kl")
    greedy = run.but({"serve.temperature": None}, tmp_path / "greedy").train()
    answers = [
        orjson.loads((one.out / "holdout.json").read_bytes())["answers"] for one in (run, greedy)
    ]
    assert answers[0] != answers[1]
    for one, sampled in ((run, True), (greedy, False)):
        card = (one.out / "drafter/README.md").read_text()
        assert (
            card.count("probabilistic") == 2 * sampled and ("(temperature 0.7," in card) == sampled
        )
    flags = ("eval", run.out, "--data", data, "--limit", 1, "--max-new-tokens", 8, "--json")
    assert cli(*flags).json["identical"] is None
    assert cli(*flags, "--temperature", 0).json["identical"]
    assert (
        load_config(
            flags={"serve.temperature": 0.7, "generate.temperature": 0.0}
        ).generate.temperature
        == 0
    )


@pytest.mark.parametrize(
    "changes",
    [{"train.objective": "kl"}, {"serve.temperature": 1.0}, {"train.first_block_size": 3}],
)
def test_a_run_from_before_these_keys_resumes_only_as_it_began(tiny_run, changes):
    run = broken_at(tiny_run.but({"train.checkpoint_every": 2}), 3)
    record = orjson.loads((run.out / "run.json").read_bytes())
    del record["identity"][next(iter(changes))]
    record["format"] = 1
    (run.out / "run.json").write_bytes(orjson.dumps(record))
    with pytest.raises(InputError, match=f"{next(iter(changes))} is .* now, and was"):
        run.but(changes).train()
    assert run.train().steps[-1] == 8
