"""A run on answers that a server writes: what is lost is said, and nothing is asked for twice."""

import shutil

import pytest

from asyncdflash.errors import Error
from tests.generate.mock import completion
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import CHAT_TEMPLATE, tiny_tokenizer


@pytest.fixture
def run(tiny_run, tmp_path, server):
    changes = {"generate.endpoint": server.url, "generate.retries": 0, "generate.concurrency": 1}
    changes |= {"workers.targets": ["cpu"], "workers.drafters": ["cpu"], "data.max_length": 96}
    changes |= {"train.steps": 4, "train.checkpoint_every": 2, "generate.max_new_tokens": 16}
    data = write_rows(tmp_path / "prompts.jsonl", [chat(f"Question {n}") for n in range(20)])
    return Run(tiny_run.target, data, tiny_run.out, changes)


def answering(server, refused=(), cut=()):
    def answer(body):
        number = int(body["messages"][-1]["content"].split()[1])
        if number in refused:
            return 429, {"error": {"message": "busy"}}
        return completion(f"Answer {number}", "length" if number in cut else "stop")

    server.answer = answer
    server.asked.clear()


@pytest.mark.parametrize("holdout", [0, 2])
def test_lost_rows_and_cut_answers_are_findings_after_a_resume_too(run, server, holdout):
    answering(server, refused=[3, 4], cut=range(10, 17))
    run = broken_at(run.but({"data.holdout": holdout}), 4)
    answering(server)
    findings = run.train().summary["findings"]
    lost, cut = ([one for one in findings if part in one] for part in ("2 of 20", "7 of the 18"))
    assert (len(lost), len(cut), server.asked) == (1, 1, [])
    card = (run.out / "drafter/README.md").read_text()
    assert lost[0] in card and cut[0] in card


def test_a_run_that_lost_most_rows_fails_and_goes_on_in_a_copy_with_other_settings(
    run, server, tmp_path
):
    answering(server, refused=range(8, 12))
    with pytest.raises(Error):
        run.but({"data.limit": 12}).train()
    assert (run.summary["status"], run.checkpoints) == ("failed", [])

    copy = shutil.copytree(run.out, tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    answering(server)
    harmless = {"data.max_length": 128, "data.skip_malformed": True, "target.dtype": "bfloat16"}
    assert run.but(harmless | {"train.lr": 0.001}, copy).train().summary["findings"] == []
    asked = sorted(int(body["messages"][-1]["content"].split()[1]) for *_, body in server.asked)
    assert asked == [*range(8, 20)]


def test_a_finished_run_asks_for_nothing_once_its_answers_are_cleared(run, server, cli):
    answering(server)
    for path in run.train().out.glob("answers.*"):
        path.unlink()
    answering(server)
    assert ("had already finished" in cli(*run.arguments).out, server.asked) == (True, [])


def test_the_weights_are_found_and_checked_once(run, cli):
    err = cli(*run.but({"generate.endpoint": None, "data.limit": 3}).arguments).err
    assert (err.count("finding the weights"), err.count("checking the weights")) == (1, 1)


def test_skip_malformed_holds_for_the_answers_too(run, server, tmp_path):
    answering(server)
    run.target = shutil.copytree(run.target, tmp_path / "picky")
    refusal = "{% if messages[-1].content == 'odd' %}{{ raise_exception('no') }}{% endif %}"
    tiny_tokenizer(refusal + CHAT_TEMPLATE).save_pretrained(run.target)
    write_rows(run.data, [chat("Question 0"), chat("Kept", "as it is"), chat("Refused", "odd")])
    with pytest.raises(Error, match="skip_malformed"):
        run.train()
    assert run.but({"data.skip_malformed": True}).train().summary["status"] == "finished"
