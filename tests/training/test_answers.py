"""Whose answers a run learns from, and how long they may be."""

import orjson
import pytest

from asyncdflash.config import load_config
from asyncdflash.generate.job import generate
from asyncdflash.generate.prompts import Prompter
from asyncdflash.generate.recorded import with_length
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import CHAT_TEMPLATE, save_letter_target, tiny_config, tiny_tokenizer

AUTO = {"data.regenerate": None, "generate.max_new_tokens": 16, "train.steps": 4}


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    """It writes letters, so digits are nothing that it would write."""
    return save_letter_target(tmp_path_factory.mktemp("letters"))


@pytest.fixture(scope="module")
def files(writer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("answers")
    foreign = write_rows(
        folder / "foreign.jsonl", [chat(f"ask {n}", "0123456789") for n in range(12)]
    )
    run = Run(writer, foreign, None, AUTO | {"data.regenerate": True})
    generate(run.config, marked := folder / "marked.jsonl")
    rows = [{"messages": row["messages"]} for row in read(marked)]
    return {"foreign": foreign, "marked": marked, "own": write_rows(folder / "own.jsonl", rows)}


def read(path):
    return [orjson.loads(line) for line in path.read_bytes().splitlines()]


def test_other_peoples_answers_are_rewritten_before_the_first_step(writer, files, tmp_path, cli):
    run = Run(writer, files["foreign"], tmp_path / "run", AUTO)
    done = cli(*run.arguments)
    assert "not the target's own, so it writes them again" in done.err
    assert read(run.out / "answers.jsonl") == read(files["marked"])
    asked = run.but({"data.regenerate": True}, tmp_path / "asked").train()
    assert run.losses == asked.losses
    assert run.losses != run.but({"data.regenerate": False}, tmp_path / "kept").train().losses


@pytest.mark.parametrize("name", ["own", "marked"])
def test_its_own_are_kept_and_marked_ones_need_no_test(writer, files, tmp_path, cli, name):
    run = Run(writer, files[name], tmp_path / "run", AUTO)
    done = cli(*run.arguments)
    assert "the target's own, so they are kept" in done.err and done.status == 0
    assert ("testing whether" in done.err) == (name == "own")
    assert not (run.out / "answers.jsonl").exists()


def test_another_checkpoints_answers_are_rewritten(tiny_target, files, tmp_path):
    run = Run(tiny_target, files["marked"], tmp_path / "run", AUTO).train()
    assert len(read(run.out / "answers.jsonl")) == 12


def test_one_foreign_source_is_enough_and_plain_text_stays_text(writer, files, tmp_path, cli):
    (text := tmp_path / "notes.txt").write_text("a line of plain text\n")
    run = Run(writer, files["own"], tmp_path / "run", AUTO)
    assert cli(*run.arguments, "--data", text, "--data", files["foreign"]).status == 0
    rows = read(run.out / "answers.jsonl")
    assert rows[12]["text"].strip() == "a line of plain text"
    assert rows[-1]["messages"][1]["content"].isalpha()


def test_a_resume_keeps_the_verdict_and_the_length(writer, files, tmp_path, monkeypatch):
    run = Run(writer, files["foreign"], tmp_path / "run", AUTO | {"train.checkpoint_every": 1})
    whole = run.but({}, tmp_path / "whole").train()
    broken_at(run, 3)
    monkeypatch.delattr("asyncdflash.training.answers.are_foreign")
    assert run.but({"generate.max_new_tokens": None}).train().result == whole.result


def test_held_out_answers_are_taken_from_the_runs_own(writer, files, tmp_path, monkeypatch):
    keys = AUTO | {"data.holdout": 3, "generate.max_new_tokens": 150}
    run = Run(writer, files["foreign"], tmp_path / "run", keys)
    short = run.but({"generate.max_new_tokens": 16}, tmp_path / "short").train()
    monkeypatch.setattr("asyncdflash.generate.recorded.complete", lambda *_: 1 / 0)
    assert read_held_out(run.train()) == read_held_out(short)


def read_held_out(run):
    kept = orjson.loads((run.out / "holdout.json").read_bytes())
    return sorted(zip(kept["prompts"], kept["answers"], strict=True))


@pytest.mark.parametrize(
    ("reasons", "answer", "keys", "length"),
    [
        (False, 10, {}, 512),
        (False, 900, {}, 1536),
        (False, 9000, {}, 3072),
        (False, 900, {"generate.max_new_tokens": 512}, 512),
        (True, 10, {}, 3072),
        (True, 10, {"data.max_length": 8000}, 8000),
        (True, 10, {"data.max_length": 30000}, 2769),
        (True, 10, {"data.thinking": False}, 512),
    ],
)
def test_the_length_follows_the_target_and_the_data(tmp_path, reasons, answer, keys, length):
    template = CHAT_TEMPLATE + "{% if enable_thinking is not false %}<think>{% endif %}" * reasons
    tiny_config(max_position_embeddings=32768).save_pretrained(tmp_path / "target")
    tiny_tokenizer(template).save_pretrained(tmp_path / "target")
    data = write_rows(tmp_path / "data.jsonl", [chat("ask", "x" * answer)])
    flags = {"target.model": str(tmp_path / "target"), "data.paths": [str(data)]}
    config = load_config(flags=flags | keys)
    assert with_length(config, Prompter(config)).generate.max_new_tokens == length
