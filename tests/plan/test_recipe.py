"""The defaults, as they follow from the target, the data and the time."""

import itertools
import math

import orjson
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from asyncdflash.config import TrainConfig, load_config
from asyncdflash.errors import InputError
from asyncdflash.model.drafter.config_file import to_json
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.plan.schedule import Leg, Schedule
from benchmarks.shapes import qwen3_8b
from benchmarks.workloads import SMOLLM2
from tests.runs import chat, write_rows
from tests.targets import tiny_tokenizer


def llama(width, layers=24, **sizes):
    heads = {"num_attention_heads": width // 64, "num_key_value_heads": width // 64}
    return transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        vocab_size=49152,
        max_position_embeddings=8192,
        **heads | sizes,
    )


def recipe(model, on_gpus=True, **keys):
    flags = {key.replace("__", "."): value for key, value in keys.items()}
    return recipe_for(load_config(flags=flags), model, on_gpus)


def weights(spec):
    return sum(math.prod(shape) for name, shape in spec.shapes().items() if "layers." in name)


def test_much_data_on_gpus_gets_the_published_recipe():
    made = recipe(qwen3_8b()).for_data(10**9)
    spec, train = made.spec, made.train
    assert (spec.layers, spec.block_size, spec.target_layers) == (5, 16, (1, 9, 17, 25, 33))
    assert (spec.heads, spec.kv_heads, spec.head_dim, spec.mlp_size) == (32, 8, 128, 12288)
    assert (train.epochs, train.step_tokens, train.anchors, train.lr) == (6, 32768, 512, 6e-4)
    assert (train.first_block_size, spec.kind.selector_rank) == (16, 256)


@pytest.mark.parametrize("on_gpus", [False, True])
def test_no_width_is_a_cliff(on_gpus):
    made = [recipe(llama(width), on_gpus).for_data(10**6) for width in range(512, 4097, 128)]
    for one, wider in itertools.pairwise(made):
        for key in ("optimizer", "vocabulary", "objective"):
            assert getattr(one.train, key) == getattr(wider.train, key)
        assert abs(one.spec.layers - wider.spec.layers) <= 1
        assert abs(one.spec.block_size - wider.spec.block_size) <= 2
        for key in ("step_tokens", "anchors", "lr", "epochs"):
            assert 0.5 <= getattr(one.train, key) / getattr(wider.train, key) <= 2, key


@pytest.mark.parametrize("on_gpus", [False, True])
def test_more_minutes_buy_a_larger_drafter_up_to_the_published_one(on_gpus):
    specs = [recipe(llama(2048), on_gpus, train__minutes=0.1 * 4**n).spec for n in range(14)]
    sizes = [*map(weights, specs)]
    assert all(0.9 * one <= later <= 3 * one for one, later in itertools.pairwise(sizes))
    assert sizes[0] < sizes[-1] / 4 and specs[-1] == recipe(llama(2048)).spec


@given(st.integers(50_000, 10**10), st.sampled_from([576, 2048, 8192]), st.booleans())
def test_any_fair_amount_of_data_gets_hundreds_of_steps(tokens, width, on_gpus):
    train = recipe(llama(width), on_gpus).for_data(tokens).train
    assert tokens * train.epochs / train.step_tokens >= (200 if tokens >= 70_000 else 140)


@pytest.mark.parametrize(("width", "share"), [(256, 1), (2048, 0.25)])
def test_a_warm_starts_rate_falls_as_the_scale_grows(tmp_path, width, share):
    fresh = recipe(llama(width))
    (tmp_path / "config.json").write_bytes(orjson.dumps(to_json(fresh.spec)))
    (tmp_path / "model.safetensors").touch()
    warm = recipe(llama(width), drafter__init=str(tmp_path))
    assert warm.train.lr == pytest.approx(share * fresh.train.lr, abs=1e-5)


def test_the_keys_of_attention_are_obeyed_or_refused():
    spec = recipe(qwen3_8b(), drafter__heads=12, drafter__head_dim=64).spec
    assert (spec.heads, spec.kv_heads, spec.head_dim) == (12, 4, 64)
    assert recipe(llama(2048), False, drafter__kv_heads=16).spec.heads == 16
    with pytest.raises(InputError, match=r"drafter\.kv_heads is 5; it must divide the 32 heads"):
        recipe(qwen3_8b(), drafter__kv_heads=5)


def rates(schedule):
    return [schedule.rate(step) for step in range(1, schedule.total + 1)]


@pytest.mark.parametrize(("hold", "held"), [(0.0, 4), (0.5, 52)])
def test_the_rate_rises_is_held_and_falls_without_reaching_zero(hold, held):
    found = rates(Schedule(TrainConfig(lr=1.0, lr_hold=hold), 8, [Leg(0, 0, 100)]))
    assert found[:held] == [0.25, 0.5, 0.75] + [1.0] * (held - 3)
    assert all(one > later for one, later in itertools.pairwise(found[held - 1 :]))
    assert 0 < found[-1] < 0.003


def test_a_new_end_changes_no_step_that_has_been_taken():
    train = TrainConfig(lr=1.0, lr_hold=0.5, first_block_size=3)
    schedule = Schedule(train, 8, [Leg(0, 0, 100)])
    before = rates(schedule)
    schedule.end_at(200, after=30)
    assert rates(schedule) == before[:30] + rates(Schedule(train, 8, [Leg(0, 0, 200)]))[30:]
    schedule.end_at(300, after=200)
    assert rates(schedule)[200:] == before
    assert schedule.missing_slots(31) and not schedule.missing_slots(201)


@pytest.fixture
def plan(cli, tmp_path):
    """`plan` for a fine-tuning file, and a target of SmolLM2-1.7B's shape."""
    folder = tmp_path / "target"
    llama(2048).save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)

    def call(rows, *arguments):
        chats = [chat(f"question {n}", "a short answer") for n in range(rows)]
        data = write_rows(tmp_path / f"{rows}.jsonl", chats)
        return cli("plan", "--target", folder, "--data", data, "--gpus", "1xH100", *arguments)

    return call


def test_a_small_file_is_planned_with_new_answers_hundreds_of_steps_and_a_finding(plan):
    done = plan(500, "--json")
    found = done.json
    assert found["answers_to_write"] == 500 and found["steps"] >= 200
    assert found["answer_tokens"] == pytest.approx(484 * 256, rel=0.01)
    assert 3e8 < found["drafter_parameters"] < 5e8 and found["estimate"]["generate_hours"]
    assert "About 1,000 conversations would be enough" in found["findings"][0]
    assert "rewrites the data's answers" in done.err
    assert plan(1100, "--json").json["findings"] == []
    assert "rewrites 500" in (text := plan(500).out) and "\nfinding " in text
    kept = plan(500, "--json", "--set", "data.regenerate=false").json
    assert kept["answers_to_write"] == 0 and kept["answer_tokens"] < 484 * 20


def test_a_plan_for_some_minutes_fills_them(plan):
    short, long = (plan(500, "--json", "--minutes", minutes).json for minutes in (1, 20))
    assert short["answers_to_write"] < long["answers_to_write"] and short["steps"] < long["steps"]
    assert short["drafter_parameters"] < long["drafter_parameters"]
    hours = long["estimate"]["generate_hours"] + long["estimate"]["train_hours"]
    assert 0.6 * 20 < 60 * hours < 20


@pytest.mark.hub
def test_the_data_changes_the_steps_and_not_the_bundle(cli, tmp_path):
    def planned(rows):
        data = write_rows(tmp_path / f"{rows}.jsonl", [chat(f"ask {n}") for n in range(rows)])
        return cli("plan", "--target", SMOLLM2, "--json", *["--data", data] * bool(rows)).json

    none, few, many = map(planned, (0, 20, 5000))
    assert none["key"] == few["key"] == many["key"] and few["steps"] < many["steps"]
