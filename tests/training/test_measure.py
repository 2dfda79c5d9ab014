"""Held-out acceptance along the way, the best drafter, and the advice."""

from types import SimpleNamespace

import orjson
import pytest

from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.outputs.checkpoint import Record
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.training.holdout import acceptance_length, by_slot, rounds
from asyncdflash.training.measure import advise
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import save_letter_target


def test_rounds_are_replayed_from_where_the_last_one_ended():
    right = [2, 9, 9, 0, 1, 9, 2, 1]
    assert rounds(right) == [3, 1, 2, 2]
    assert acceptance_length([right, [0]]) == 9 / 5
    assert by_slot([right], 4) == [0.75, 0.25, 0]


def test_a_run_is_measured_along_the_way_and_an_interruption_changes_nothing(tiny_run, tmp_path):
    changes = {"data.holdout": 2, "train.holdout_every": 3}
    whole = tiny_run.but(changes, tmp_path / "whole").train()
    run = broken_at(tiny_run.but(changes | {"train.checkpoint_minutes": 1e-9}), 6).train()
    for one in (whole, run):
        assert [event["after_step"] for event in one.events("holdout")] == [3, 6, 8]
    assert run.result == whole.result
    assert run.summary["advice"] == whole.summary["advice"].replace(str(whole.out), str(run.out))


def test_a_drafter_that_has_memorised_its_data_is_told_to_get_more(tmp_path):
    target = save_letter_target(tmp_path / "target")
    data = write_rows(
        tmp_path / "data.jsonl", [chat(text) for text in ("Go on.", "Why not, then?")]
    )
    changes = {"train.steps": 60, "train.anchors": 64, "generate.max_new_tokens": 40}
    changes |= {"data.holdout": 1, "drafter.block_size": 4, "workers.drafters": ["cpu"]}
    run = Run(target, data, tmp_path / "run", changes).train()
    assert run.summary["advice"].startswith("More data would help")

    last = run.events("holdout")[-1]
    assert [event["after_step"] for event in run.events("holdout")] == [25, 50, 60]
    assert 1 + sum(last["by_slot"]) == pytest.approx(last["acceptance_length"], abs=1e-3)
    sample = orjson.loads((run.out / "sample.json").read_bytes())
    (answer,) = orjson.loads((run.out / "holdout.json").read_bytes())["answers"]
    text = sample["first"] + "".join(b["drafted"] + b["target"] for b in sample["blocks"])
    assert text == load_tokenizer(run.config.target).decode(answer)
    assert {len(block["target"]) for block in sample["blocks"]} == {1}
    assert (len(answer) - 1) / len(sample["blocks"]) == pytest.approx(
        last["acceptance_length"], abs=1e-3
    )


@pytest.mark.parametrize(
    ("last", "memorised", "words"),
    [
        (2.0, 1.02, "More epochs would still help"),
        (1.99, 1.4, "More data would help more than more epochs"),
        (1.8, 1.02, "fell from 2.00 at step 5 to 1.80"),
    ],
)
def test_advice(unbroken, last, memorised, words):
    start = SimpleNamespace(run=RunFolder(unbroken.out), plan=unbroken)
    start.dataset, best = SimpleNamespace(counts={}), Record(5, 5, {}, acceptance_length=2.0)
    advice = advise(start, Record(9, 9, {}, memorised, acceptance_length=last), best)
    assert words in advice and ("more.jsonl" in advice) == ("More epochs would" not in advice)
