"""Long conversations: what a cut loses, what a sliding drafter holds, and figures by position."""

import random

import numpy as np
import pytest

from asyncdflash.generate.speculative import Draft
from asyncdflash.model.target import features
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.outputs.figures import by_position
from asyncdflash.training.replica import Replica
from tests.reference import reference_losses
from tests.runs import Run, chat, write_rows
from tests.targets import tiny_config

SLIDING = {"drafter.sliding_window": 12, "train.anchors": 4, "train.steps": 3}


def words(seed, count):
    return "".join(random.Random(seed).choices("abc ", k=count))


def test_data_says_how_much_of_the_answers_a_cut_loses(cli, tiny_target, tmp_path):
    rows = [chat("a", words(0, 900)), chat(words(1, 400), words(2, 300)), chat("b", "short")]
    data = "data", write_rows(tmp_path / "long.jsonl", rows), "--target", tiny_target
    whole, cut = (cli(*data, "--set", f"data.max_length={n}", "--json").json for n in (2000, 300))
    assert whole["cut_tokens"] == 0
    lost = whole["supervised_tokens"] - cut["supervised_tokens"]
    assert cut["cut_tokens"] == pytest.approx(lost, rel=0.01)
    assert "loses about 76." in cli(*data, "--set", "data.max_length=300").out


def test_a_sliding_drafter_gets_only_what_it_sees_and_learns_the_same(tiny_run, monkeypatch):
    learn, sizes = Replica.learn, []

    def counted(replica, samples, given):
        sizes.extend((len(one.context), len(own)) for one, own in zip(samples, given, strict=True))
        learn(replica, samples, given)

    monkeypatch.setattr(Replica, "learn", counted)
    monkeypatch.setattr(features, "PIECE_TOKENS", 50)
    run = tiny_run.but(SLIDING).train()
    assert run.losses == pytest.approx(reference_losses(run.config, run.out), rel=1e-4)
    whole, held = np.array(sizes[2:]).max(0)  # The first two are warmup's.
    assert held <= 4 * 11 and whole > 100


def test_attention_that_holds_all_its_scores_gets_shorter_pieces():
    spec = TargetSpec.of(tiny_config(num_attention_heads=32, hidden_size=64))
    lengths = [features.piece_length(spec, n, eager) for n in (3072, 32768) for eager in (0, 1)]
    assert lengths == [3072, 3072, 8192, 512]


def test_a_verification_counts_in_the_band_of_its_anchor():
    bands = by_position([(250, [4, 4, 2]), (1024, [3])])
    assert [tuple(band.values()) for band in bands] == [
        (0, 256, 2, 4.0),
        (256, 512, 1, 2.0),
        (1024, 2048, 1, 3.0),
    ]


def test_eval_and_the_report_show_acceptance_by_position(tiny_target, tmp_path, cli, monkeypatch):
    rows = [chat(f"{n}", words(n, 300), words(-n, 300), words(n, 80)) for n in range(4)]
    changes = SLIDING | {"data.max_length": 1024, "data.holdout": 1}
    run = Run(tiny_target, write_rows(tmp_path / "long.jsonl", rows), tmp_path / "run", changes)
    bands = run.train().events("holdout")[-1]["by_position"]
    assert [band["start"] for band in bands] == [0, 256, 512]
    assert not cli("report", run.out).status
    assert "512 to 1,023" in (run.out / "report.html").read_text()

    extend, held = Draft.extend, []

    def counted(draft, given):
        extend(draft, given)
        held.append(len(draft.cache[0][0]))

    monkeypatch.setattr(Draft, "extend", counted)
    command = "eval", run.out, "--data", run.data, "--limit", 1, "--max-new-tokens", 16
    first, last = cli(*command, "--json").json, cli(*command, "--last-turn", "--json").json
    assert [band["start"] for one in (first, last) for band in one["by_position"]] == [0, 512]
    assert last["by_position"][0]["acceptance_length"] == last["acceptance_length"]
    assert max(held) == 12
    monkeypatch.setattr("asyncdflash.generate.batched.PREFILL_TOKENS", 100)
    in_pieces = cli(*command, "--last-turn", "--json").json
    assert in_pieces["identical"] and in_pieces["by_position"] == last["by_position"]
    assert "By position        0-255: " in cli(*command).out
