"""`data.weights`, and the figures of each source."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdflash.config import dump_config, load_config
from asyncdflash.data.steps import Mix
from asyncdflash.data.store.tokenise import open_data
from asyncdflash.errors import InputError
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.training.dataset import split
from tests.data.chats import template
from tests.runs import broken_at, chat, write_rows
from tests.targets import tiny_config

SOURCES = st.lists(
    st.tuples(st.integers(1, 60), st.integers(2, 900), st.floats(0.01, 1)), min_size=1, max_size=4
)


@settings(max_examples=40)
@given(SOURCES, st.integers(1, 10**9))
def test_every_epoch_has_the_shares(sources, epoch):
    sizes, longest, weights = map(np.array, zip(*sources, strict=True))
    entries = np.repeat(np.arange(len(sizes)), sizes)
    tokens = np.random.RandomState(0).randint(2, longest[entries] + 1)
    shares = weights / weights.sum()
    draws = Mix(entries, tokens, shares.tolist(), 0).epoch(epoch)
    drawn = np.bincount(entries[draws % len(entries)], tokens[draws % len(entries)])
    assert drawn / drawn.sum() == pytest.approx(shares, abs=0.02)
    assert len(set(draws)) == len(draws)


def test_a_large_source_is_gone_through_before_any_of_it_repeats():
    mix = Mix(np.repeat([0, 1], [400, 100]), np.full(500, 10), [0.2, 0.8], 0)
    draws = np.concatenate([mix.epoch(epoch) for epoch in (1, 2, 3, 4)])
    assert sorted(draws[draws < 400]) == [*range(400)]


@pytest.fixture
def mixed(tiny_run, tmp_path):
    """Short answers in `a`s to long prompts, fewer and longer ones in `b`s, and some in `c`s."""
    shapes = {"A-1.jsonl": (90, "a" * 9, 40), "b.jsonl": (14, "b" * 30, 1), "c.jsonl": (6, "cc", 1)}
    paths = [
        str(write_rows(tmp_path / name, [chat(f"{name}{n}" + "?" * k, a) for n in range(count)]))
        for name, (count, a, k) in shapes.items()
    ]
    weights = dict(zip(paths, [1, 3, 0], strict=True))
    return tiny_run.but({"data.paths": paths, "data.weights": weights, "data.holdout": 4})


def dataset_of(run, folder):
    config = run.but({"train.steps": None, "train.epochs": 2}).config
    return split(recipe_for(config, tiny_config()), open_data(config.data, template(), folder))


def test_the_steps_of_an_epoch_have_the_shares_and_repeats_have_other_anchors(mixed, tmp_path):
    dataset = dataset_of(mixed, tmp_path)
    steps, decode = dataset.steps, template().tokenizer.decode
    for epoch in (1, 2):
        numbers = [step for step in range(1, steps.total + 1) if steps.epoch(step) == epoch]
        samples = [sample for step in numbers for sample in steps.samples(step)]
        tokens = dict.fromkeys("abc", 0)
        for sample in samples:
            tokens[decode(sample.tokens[sample.anchors[0]])] += sample.supervised.sum()
        shares = np.array([*tokens.values()]) / sum(tokens.values())
        assert shares == pytest.approx([0.25, 0.75, 0], abs=0.02) and not tokens["c"]
        distinct = {(one.tokens.tobytes(), one.anchors.tobytes()) for one in samples}
        assert len(distinct) == len(samples) > len({one.tokens.tobytes() for one in samples})
    assert sorted(map(dataset.entry, dataset.held_out)) == [0, 1, 1, 1]


def test_a_mix_resumes_to_the_same_bytes_and_shows_each_source(cli, mixed, tmp_path):
    run = mixed.but({"train.checkpoint_every": 3})
    whole = run.but(out=tmp_path / "whole").train()
    broken_at(run, 5)
    paths = run.values["data.paths"]
    with pytest.raises(InputError, match=r"data\.weights is \[0\.5, 0\.5, 0\.0\] now"):
        run.but({"data.weights": dict(zip(paths, [1, 1, 0], strict=True))}).train()
    assert run.train().result == whole.result and run.events("resume")

    sources = run.summary["by_source"]
    assert [(one["share"], one["prompts"]) for one in sources.values()] == [
        *((0.25, 1), (0.75, 3), (0, 0))
    ]
    assert cli("report", run.out).status == 0
    table = (run.out / "report.html").read_text().partition('id="sources"')[2].split("</table>")[0]
    assert all(path in table for path in paths)
    assert f"{sources[paths[1]]['acceptance_length']:.2f}" in table

    def measured(*names):
        data = [word for name in names for word in ("--data", name)]
        return cli("eval", run.out, *data, "--max-new-tokens", 6, "--json").json

    few = str(write_rows(tmp_path / "few.jsonl", [{"prompt": "x"}, {"prompt": "y"}]))
    both, alone = measured(paths[2], few)["by_source"], measured(few)
    assert [*both] == [paths[2], few] and both[paths[2]]["prompts"] == 6
    assert both[few] == {key: alone[key] for key in both[few]}


def test_sources_stay_apart_when_the_target_answers(tiny_run, tmp_path):
    asked = write_rows(tmp_path / "asked.jsonl", [chat(f"q{n}", "an", "and?") for n in range(4)])
    paths = [str(tiny_run.data), str(asked)]
    changes = {"data.paths": paths, "data.weights": dict.fromkeys(paths, 1), "data.holdout": 2}
    run = tiny_run.but(changes | {"train.steps": 1, "generate.max_new_tokens": 4}).train()
    assert [one["prompts"] for one in run.summary["by_source"].values()] == [1, 1]
    last = (run.out / "answers.jsonl").read_text().splitlines()[-1]
    assert last.count('"role":"assistant"') == 2 and '"content":"an"' in last


def test_data_shows_each_source(cli, mixed):
    paths = mixed.values["data.paths"]
    weights = [f"--set=data.weights.{path}={n}" for path, n in zip(paths, (1, 3, 0), strict=True)]
    words = ["data", *paths, "--target", mixed.target, *weights]
    sources = cli(*words, "--json").json["by_source"].values()
    assert [(one["conversations"], one["supervised_tokens"], one["weight"]) for one in sources] == [
        *((90, 900, 0.25), (14, 434, 0.75), (6, 18, 0))
    ]
    assert "(32%); its weight is 75%, so an epoch reads it 2.34 times" in cli(*words).out


def test_paths_keep_their_spelling_in_a_config(tmp_path):
    path = tmp_path / "config.toml"
    path.write_text(
        '[data]\npaths = ["./My-Logs/", "b.jsonl"]\n[data.weights]\n"My-Logs" = 3\nb.jsonl = 1\n'
    )
    config = load_config(path)
    assert config.data.shares == [0.75, 0.25]
    path.write_text(dump_config(config))
    assert load_config(path, ['data.weights."b.jsonl"=9']).data.shares == [0.25, 0.75]


@pytest.mark.parametrize(
    ("weights", "cause"),
    [
        ({"a": 1, "b": 1, "c": 1}, "has 'c', which is not in data.paths"),
        ({"a": 1}, "no weight for 'b'"),
        ({"a": 0, "b": 0}, "nothing to train on"),
        ({"a": -1, "b": 1}, "greater than or equal to 0"),
        ({"a": 1, "./a": 1, "b": 1}, "one path twice"),
    ],
)
def test_bad_weights(weights, cause):
    with pytest.raises(InputError, match=cause):
        load_config(flags={"data.paths": ["a", "b"], "data.weights": weights})


def test_a_source_with_a_weight_and_no_tokens(mixed, tmp_path):
    write_rows(tmp_path / "b.jsonl", [{}])
    with pytest.raises(InputError, match=r"b\.jsonl a share, but it has nothing to train on"):
        dataset_of(mixed, tmp_path)
