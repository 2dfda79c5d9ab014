"""Runs on data that has images, with a tiny target that takes them and with one that does not."""

import shutil
import stat

import orjson
import pytest

from asyncdflash.data.read.images import keys_in
from asyncdflash.data.store import pack
from asyncdflash.errors import InputError
from asyncdflash.plan.planner import make_plan
from tests.pictures import asking, png, save_seeing_target
from tests.runs import Run, broken_at, write_rows


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_seeing_target(tmp_path_factory.mktemp("seeing"), "qwen3_vl")


@pytest.fixture
def run(target, tmp_path):
    """Twelve pictures with one question, a chat that goes on after its picture, and a plain one."""
    for number in range(12):
        (tmp_path / f"{number}.png").write_bytes(png(number))
    rows = [{"prompt": "What is this?", "image": f"{number}.png"} for number in range(12)]
    rows += [{"messages": [asking("One?", png(20)), asking("And?", png(21, (32, 64)))]}]
    data = write_rows(tmp_path / "rows.jsonl", [*rows, {"prompt": "No picture?"}])
    changes = {"data.holdout": 2, "generate.max_new_tokens": 12, "train.steps": 4}
    changes |= {"train.checkpoint_every": 2, "train.step_tokens": 200}
    return Run(target, data, tmp_path / "run", changes)


def test_a_run_sees_its_images_from_the_answers_to_eval(run, cli, tmp_path):
    counted = cli("data", run.data, "--target", run.target, "--json").json
    assert (counted["images"], counted["duplicates"]) == (14, 0)
    assert cli("plan", "--data", run.data, *run.settings, "--json").json["answers_to_write"]
    (tmp_path / "3.png").chmod(0o600)
    run.train()
    answers = run.out / "answers.jsonl"
    rows = [*map(orjson.loads, answers.read_bytes().splitlines())]
    assert rows[5]["messages"][0] == asking("What is this?", png(5))
    assert len({str(row["answer_tokens"]["answers"][0]["ids"]) for row in rows[:12]}) > 6
    assert stat.S_IMODE(answers.stat().st_mode) == 0o600  # It holds a copy of a private picture.
    assert any(map(keys_in, orjson.loads((run.out / "holdout.json").read_bytes())["prompts"]))
    assert "text alone" not in str(run.summary["findings"])
    shown = cli("data", answers, "--target", run.target, "--show", 1).out
    assert "<|vision_start|>[image]<|vision_end|>What is this?" in shown

    words = "eval", run.out, "--data", run.data, "--max-new-tokens", 12, "--json"
    result = cli(*words, "--against", run.out).json
    assert (result["identical"], result["prompts"], result["trained_prompts"]) == (True, 14, 12)
    assert result["other_acceptance_length"] == pytest.approx(result["acceptance_length"])

    assert cli("report", run.out, "--sample").status == 0
    more = write_rows(tmp_path / "more.jsonl", [{"messages": [asking("New?", png(30))]}] * 4)
    words = "--from", run.out, "--data", more, "--out", tmp_path / "next", "--json"
    assert cli("train", *words).json["status"] == "finished"
    assert b"data:image/png" in next((tmp_path / "next").glob("earlier-*")).read_bytes()

    # Features that were kept as the answers were written are those that a step would compute.
    computed = run.but({"train.keep_features_gb": 0}, tmp_path / "computed").train()
    assert computed.losses == pytest.approx(run.losses, rel=1e-3)


def test_a_run_resumes_on_its_images_and_refuses_another(run, cli, tmp_path):
    rows = [{"prompt": "What?", "answer": "A shape.", "image": f"{n}.png"} for n in range(12)]
    write_rows(run.data, rows)
    whole = run.but(out=tmp_path / "whole").train()
    broken_at(run, 3)
    (tmp_path / "4.png").write_bytes(png(99))
    with pytest.raises(InputError, match=r"data\.paths"):
        run.train()
    (tmp_path / "4.png").write_bytes(png(4))
    assert run.train().losses == whole.losses


@pytest.mark.parametrize("answered", [False, True])
def test_nothing_is_learned_blind_unless_that_is_asked_for_and_then_said(
    run, cli, tiny_target, answered
):
    rows = [{"prompt": f"What is {n}?", "image": f"{n}.png"} for n in range(12)]
    write_rows(run.data, [row | {"answer": "A shape."} if answered else row for row in rows])
    run.target = tiny_target
    done = cli(*run.arguments)
    assert done.status == 2 and "the target takes none" in done.err and not run.out.exists()
    assert "takes no images" in cli(*run.but({"data.images": True}).arguments).err
    run.but({"data.images": False}).train()
    said = "The text alone was used: 12 rows"
    assert said in str(run.summary["findings"])
    assert said in (run.out / "drafter/README.md").read_text()


def test_children_tokenise_the_text_and_leave_the_images_to_us(run, cli, monkeypatch):
    rows = [{"prompt": f"{n}?", "answer": "A shape."} for n in range(12)]
    write_rows(
        run.data, [row | {"image": "1.png"} if n in (1, 7) else row for n, row in enumerate(rows)]
    )
    words = "data", run.data, "--target", run.target, "--show", 12, "--json"
    expected = cli(*words).json
    monkeypatch.setattr(pack, "_BATCH_CONVERSATIONS", 2)
    monkeypatch.setattr(pack, "BATCHES_BEFORE_CHILDREN", 1)
    monkeypatch.setattr(pack, "child_count", lambda size: 2)
    done = cli(*words)
    assert done.json == expected and "one process" not in done.err


@pytest.mark.slow
def test_two_processes_both_answer_with_the_images(run, cli, tmp_path):
    alone = run.but(out=tmp_path / "alone").train()
    two = {"workers.processes": 2, "workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
    assert cli(*run.but(two).arguments).status == 0
    assert run.losses == pytest.approx(alone.losses, rel=1e-3)


def test_text_needs_no_processor_and_images_name_the_missing_file(run, cli, chats, tmp_path):
    run.target = shutil.copytree(run.target, tmp_path / "bare")
    (run.target / "processor_config.json").unlink()
    assert cli("data", chats, "--target", run.target, "--json").json["conversations"]
    done = cli(*run.arguments)
    assert done.status == 2 and "has no preprocessor_config.json" in done.err


def test_the_plan_counts_the_tower_and_the_bundle_is_the_same_without_it(run):
    seeing, blind = (make_plan(run.but({"data.images": one}).config) for one in (None, False))
    more, less = (plan.placement.needs(plan.costs)["cpu"] for plan in (seeing, blind))
    assert more.target > less.target and more.activations > less.activations
    assert seeing.key_fields() == blind.key_fields()
