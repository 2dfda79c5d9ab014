"""Kept features spare the target's passes, and change nothing but the rounding."""

import shutil
from types import SimpleNamespace

import pytest

from asyncdflash.errors import InputError
from asyncdflash.model.target.features import Target
from tests.runs import Run, broken_at, chat, write_rows
from tests.targets import save_letter_target, save_tiny_target

KEEP = {"train.keep_features_gb": 1.0, "train.steps": None, "train.epochs": 3}


@pytest.fixture
def passes(monkeypatch):
    """The conversations that the target reads for their features."""
    read, features = [], Target.features

    def counted(self, conversations, pad):
        read.extend(tokens.tobytes() for tokens in conversations)
        return features(self, conversations, pad)

    monkeypatch.setattr(Target, "features", counted)
    return read


@pytest.fixture(scope="module")
def whole(tiny_target, chats, tmp_path_factory):
    return Run(tiny_target, chats, tmp_path_factory.mktemp("kept"), KEEP).train()


def files(run):
    return sorted((run.out / "features").glob("*"))


def test_the_target_reads_each_conversation_once_and_only_the_rounding_changes(
    tiny_run, whole, passes
):
    one_target = {"workers.targets": ["cpu"]}  # two could both meet one at an epoch's turn
    kept = tiny_run.but(KEEP | one_target).train()
    assert len(set(passes)) == len(passes) == 24 + 1  # and warmup's
    assert not (kept.out / "features").exists()
    passes.clear()
    plain = tiny_run.but(KEEP | {"train.keep_features_gb": 0.0}, kept.out.parent / "plain").train()
    assert len(passes) > 3 * 24
    assert whole.losses == pytest.approx(plain.losses, rel=1e-4)


def test_the_budget_holds_and_the_rest_is_recomputed(tiny_run, whole, tmp_path):
    budget = 300_000
    changes = KEEP | {"train.keep_features_gb": budget / 2**30, "train.features_dir": str(tmp_path)}
    run = broken_at(tiny_run.but(changes), len(whole.steps) - 1)
    sizes = [path.stat().st_size for path in tmp_path.glob("asyncdflash-*/*")]
    assert 2 < len(sizes) < 24
    assert budget / 2 < sum(sizes) <= budget
    assert run.train().losses == pytest.approx(whole.losses, rel=1e-4)
    assert not list(tmp_path.glob("asyncdflash-*"))


def test_a_resume_ends_on_the_same_bytes_whatever_became_of_the_files(tiny_run, whole, caplog):
    run = broken_at(tiny_run.but(KEEP | {"train.checkpoint_every": 2}), len(whole.steps) // 2)
    gone, cut, flipped, *_ = files(run)
    gone.unlink()
    cut.write_bytes(cut.read_bytes()[:-128])
    flipped.write_bytes(b"\1\2\3\4" + flipped.read_bytes()[4:])
    (run.out / "features" / "mine.txt").write_text("not a feature")
    assert run.train().result == whole.result
    assert caplog.text.count("is damaged; computing features again") == 1
    assert [path.name for path in files(run)] == ["mine.txt"]


def test_another_targets_features_are_never_used(tiny_run, whole, tmp_path):
    other = Run(save_tiny_target(tmp_path / "other", seed=1), tiny_run.data, tiny_run.out, KEEP)
    assert files(broken_at(other, 6))
    assert tiny_run.but(KEEP).train().result == whole.result


def test_features_never_take_the_room_that_checkpoints_need(tiny_run, whole, monkeypatch, caplog):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=400_000))
    run = broken_at(tiny_run.but(KEEP), 6)
    assert not files(run)
    assert caplog.text.count("is needed for checkpoints") == 1
    assert run.train().result == whole.result


def test_a_folder_that_is_not_there_is_refused(tiny_run, tmp_path):
    with pytest.raises(InputError, match=r"train\.features_dir: .*nowhere"):
        tiny_run.but(KEEP | {"train.features_dir": str(tmp_path / "nowhere")}).train()


@pytest.mark.parametrize(("epochs", "objective"), [(1, "ce"), (2, "ce"), (1, "kl")])
def test_features_taken_while_answering_equal_those_of_a_later_pass(
    tmp_path, passes, epochs, objective
):
    target = save_letter_target(tmp_path / "target", stops=True)
    rows = [chat("Say " + "x" * (i % 7) + str(i), "No.") for i in range(12)]
    data = write_rows(tmp_path / "data.jsonl", [*rows, chat("One.", "No.", "Two.", "No.")])
    changes = {"data.regenerate": True, "generate.max_new_tokens": 20, "generate.batch_size": 5}
    changes |= {"train.objective": objective}
    run = Run(target, data, tmp_path / "run", KEEP | changes | {"train.epochs": epochs}).train()
    assert len(passes) == 2  # warmup's
    answers = (run.out / "answers.jsonl").read_text()
    assert 0 < answers.count('"length"') < 13
    plain = run.but({"train.keep_features_gb": 0.0}, tmp_path / "plain").train()
    assert run.losses == pytest.approx(plain.losses, rel=1e-4)
