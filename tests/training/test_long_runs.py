"""Changed targets, huge runs, stops at awkward moments, absurd numbers and divergence."""

import errno
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import numpy as np
import orjson
import pytest
import safetensors.torch
import torch

from asyncdflash.config import Config, known_keys, load_config
from asyncdflash.data.steps import Steps
from asyncdflash.errors import InputError, Interrupted, RunError
from asyncdflash.generate.journal import Journal
from asyncdflash.model.target import checksum
from asyncdflash.outputs import checkpoint
from asyncdflash.outputs.metrics import Metrics
from asyncdflash.outputs.report import write_report
from asyncdflash.training.features import KeptFeatures
from tests.data.test_steps import Numbered
from tests.faults import inject
from tests.runs import ROOT, Run, broken_at, chat, write_rows
from tests.targets import save_letter_target, save_tiny_target

ONE = {"workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
ANSWERING = ONE | {"data.regenerate": True, "generate.max_new_tokens": 12, "train.steps": 4}


def nudge(target):
    """Change the last number of one tensor, and leave the file's size and time as they were."""
    path = target / "model.safetensors"
    before, weights = path.stat(), safetensors.torch.load(path.read_bytes())
    weights["model.layers.0.mlp.up_proj.weight"][-1, -1] += 1
    path.write_bytes(safetensors.torch.save(weights, {"format": "pt"}))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def test_any_change_of_the_weights_is_noticed_and_they_are_read_once(
    tiny_run, tmp_path, monkeypatch
):
    target = shutil.copytree(tiny_run.target, tmp_path / "target")
    # The checksum of a file that was written a moment ago is not remembered.
    later = (target / "model.safetensors").stat().st_ctime_ns + 10**10
    monkeypatch.setattr(checksum, "time", SimpleNamespace(time_ns=lambda: later))
    run = Run(target, tiny_run.data, tiny_run.out, ONE | {"train.checkpoint_every": 2})
    broken_at(run, 4)
    reads, read = [], checksum._read
    monkeypatch.setattr(checksum, "_read", lambda path: reads.append(path) or read(path))
    broken_at(run, 2)
    assert not reads
    nudge(target)
    with pytest.raises(InputError, match=r"target\.model: weights is"):
        run.train()


def test_the_checksum_survives_a_re_shard(tiny_target, tmp_path):
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_target)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    configs = [load_config(flags={"target.model": str(one)}) for one in (tiny_target, tmp_path)]
    assert len(set(map(checksum.weights_checksum, configs))) == 1


def test_a_run_that_saved_nothing_keeps_nothing_of_another_target(tiny_run, tmp_path):
    changes = ONE | {"data.holdout": 1, "train.steps": 2, "data.max_length": 48}
    other = save_tiny_target(tmp_path / "other", seed=1)
    broken_at(Run(other, tiny_run.data, tiny_run.out, changes), 1)
    stale = (tiny_run.out / "holdout.json").read_bytes()
    runs = [tiny_run.but(changes, out).train() for out in (tiny_run.out, tmp_path / "fresh")]
    again, fresh = ((run.out / "holdout.json").read_bytes() for run in runs)
    assert again == fresh != stale


def test_answers_by_other_weights_are_not_taken_up(tiny_run, tmp_path, caplog):
    target = shutil.copytree(tiny_run.target, tmp_path / "target")
    run = broken_at(Run(target, tiny_run.data, tiny_run.out, ANSWERING | {"data.limit": 3}), 1)
    nudge(target)
    answers = [one.train().out / "answers.jsonl" for one in (run, run.but(out=tmp_path / "new"))]
    assert "written with other weights" in caplog.text
    assert answers[0].read_bytes() == answers[1].read_bytes()


def lengthen(run, steps):
    """Stretch the log of a stopped run, as if it had taken many more steps before its last."""
    lines = run.lines
    step = next(line for line in lines if "loss" in line)
    monitor = {"event": "monitor", "time": 1.0, "gpus": {}, "host": {"memory_gb": 1.0}}
    monitor["workers"] = {f"w-{n}": {"device": "cpu", "busy": 9, "waiting": 1} for n in range(4)}
    with (run.out / "metrics.jsonl").open("wb") as file:
        for number in range(1, steps + 1):
            rows = [step | {"step": number}]
            if number % 10 == 0:
                saved = {"event": "checkpoint", "time": 1.0, "of_step": number, "error": None}
                rows += [one | {"after_step": number} for one in (monitor, saved)]
            file.writelines(orjson.dumps(row) + b"\n" for row in rows)


def test_resuming_and_reporting_do_not_hold_the_log(unbroken, tmp_path):
    def peak(steps):
        run = unbroken.but(out=shutil.copytree(unbroken.out, tmp_path / str(steps)))
        lengthen(run, steps)
        tracemalloc.start()
        try:
            Metrics(run.out / "metrics.jsonl", steps - 1)
            assert write_report(run.out).steps == steps - 1
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(20_000) < peak(2_000) + 2**20


@pytest.mark.slow
def test_at_a_million_steps_resuming_and_report_take_little_more_memory(tiny_run, tmp_path):
    def megabytes(*words):
        # A process starts with its parent's peak, so a small one stands between this one and it.
        between = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = [sys.executable, "-c", between, sys.executable, "-m", "asyncdflash_cli", *words]
        return int(subprocess.check_output(command, cwd=ROOT).split()[-1]) // 1024

    peaks = []
    for steps in (100, 10**6):
        changes = ONE | {"train.steps": steps + 2, "train.checkpoint_every": 2}
        run = broken_at(tiny_run.but(changes | {"train.step_tokens": 1}, tmp_path / str(steps)), 4)
        saved = checkpoint.Checkpoints(run.out / "checkpoints")
        record = saved.newest()
        later = checkpoint.Record(step=steps, updates=steps, drafter=record.drafter)
        saved.save(later, saved.tensors(record.step), keep=1)
        lengthen(run, steps)
        peaks.append([megabytes(*run.arguments), megabytes("report", run.out)])
        assert run.summary["steps"] == steps + 2
    print("megabytes to resume and to report, at a hundred and at a million steps:", peaks)
    assert (np.diff(peaks, axis=0) < 300).all()


def test_a_huge_number_of_epochs_is_not_shuffled_in_advance(tiny_run, monkeypatch):
    epochs, cut = set(), Steps._cut
    monkeypatch.setattr(Steps, "_cut", lambda self, epoch: epochs.add(epoch) or cut(self, epoch))
    for length in ({"train.steps": None, "train.epochs": 10**9}, {"train.steps": 10**12}):
        assert broken_at(tiny_run.but(ONE | length), 2).steps == [1]
    assert len(epochs) <= 1000


def test_a_stored_place_gives_the_same_steps_with_no_earlier_shuffle(monkeypatch):
    def steps(**length):
        return Steps(Numbered([9, 20, 7, 30, 12]), 5, seed=0, step_tokens=32, anchors=2, **length)

    walked, skipped = (steps(steps=5000, epochs=None) for _ in range(2))
    expected = [[one.tokens[0] for one in walked.samples(step)] for step in range(901, 920)]
    skipped.skip_to(*walked.place(900))
    assert [[one.tokens[0] for one in skipped.samples(n)] for n in range(901, 920)] == expected
    assert len(skipped._before) < 20
    estimate = steps(steps=None, epochs=1500)
    assert estimate.epoch(estimate.total) == pytest.approx(1500, rel=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_the_captured_features_depend_on_neither_order_nor_restarts(tmp_path, seed):
    rng = random.Random(seed)
    texts = [[rng.randrange(3)] * rng.randint(3, 12) for _ in range(30)]

    def captured(folder, *orders):
        for order in orders:
            kept = KeptFeatures(folder, 400, 0, 1, torch.float32, lambda: "maker")
            for n in order:
                kept.capture(str(n), texts[n], torch.full((len(texts[n]), 1), float(n)))
        return {path.name: path.read_bytes() for path in folder.iterdir() if path != kept._ledger}

    whole, order = captured(tmp_path / "whole", range(30)), rng.sample(range(30), 30)
    assert 200 < sum(map(len, whole.values())) <= 400
    assert captured(tmp_path / "broken", order[:12], order[6:22], order[18:]) == whole


def stop_at_batch(monkeypatch, number, stop):
    sync, batches = Journal.sync, itertools.count(1)
    monkeypatch.setattr(Journal, "sync", lambda s: stop() if next(batches) == number else sync(s))


def test_a_stop_while_answering_leaves_a_summary_and_resumes_to_the_same_bytes(
    tmp_path, monkeypatch, cli
):
    target = save_letter_target(tmp_path / "target")
    rows = [chat("Say " + "x" * (5 * i % 13) + str(i)) for i in range(12)]
    changes = ANSWERING | {"generate.batch_size": 2, "train.keep_features_gb": 150_000 / 2**30}
    run = Run(target, write_rows(tmp_path / "data.jsonl", rows), tmp_path / "run", changes)
    whole = run.but(out=tmp_path / "whole").train()
    with monkeypatch.context() as patch, pytest.raises(Interrupted):
        stop_at_batch(patch, 2, lambda: signal.raise_signal(signal.SIGTERM))
        run.train()
    assert (run.summary["status"], run.summary["steps"]) == ("interrupted", 0)
    assert "stopped while it prepared its data" in cli("report", run.out).err
    with monkeypatch.context() as patch, pytest.raises(RunError, match="No space"):
        stop_at_batch(patch, 2, no_space)
        run.train()
    assert run.summary["status"] == "failed"
    assert run.train().result == whole.result


def no_space(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_claims_no_checkpoint_that_is_not_there(tiny_run, monkeypatch):
    monkeypatch.setattr(checkpoint, "_write", no_space)
    with pytest.raises(RunError, match="No step is saved yet; make room") as error:
        tiny_run.but(ONE | {"train.steps": 1}).train()
    assert "whole" not in str(error.value)


def test_every_number_has_a_range():
    numeric = 0
    for key in known_keys():
        section, _, name = key.rpartition(".")
        kind = str((type(getattr(Config(), section)) if section else Config).model_fields[name])
        if "int" in kind or "float" in kind:
            numeric += 1
            for value in (1e300, 10**20, -(10**20), [10**20]):
                with pytest.raises(InputError, match=key):
                    load_config(flags={key: value})
    assert numeric > 30
    with pytest.raises(InputError, match=r"train\.lr = 1e\+30: it should be less than or equal"):
        load_config(settings=["train.lr=1e30"])


def test_a_tilde_is_the_home_folder_in_every_path(cli, tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(home := tmp_path / "home"))
    shutil.copytree(tiny_run.target, home / "target")
    write_rows(home / "data.jsonl", [chat("a", "bcd")])
    (home / "c.toml").write_text('[train]\nfeatures_dir = "~"\n[cache]\ndir = "~/cache"')
    run = Run("~/target", "~/data.jsonl", "~/r", ONE | {"train.steps": 1})
    few = "--data=~/data.jsonl", "--set=generate.max_new_tokens=2"
    for words in (
        [*run.arguments, "~/c.toml"],
        ["report", "~/r"],
        ["export", "~/r", "--out=~/d"],
        ["eval", "~/d", *few],
        ["generate", "--target=~/target", *few, "--out=~/a.jsonl"],
        ["cache", "keygen", "~/k"],
        ["cache", "prune", "--dir=~/cache"],
    ):
        assert cli(*words).status == 0, words
    assert os.listdir(tmp_path) == ["home"]
    assert {"r", "d", "a.jsonl", "k.key", "cache"} <= set(os.listdir(home))
    assert cli("plan", "--target=~nobody-at-all/model").status == 2
    (tmp_path / "~").mkdir()
    (home / "r").rename(tmp_path / "~/r")
    assert "had already finished" in cli(*run.arguments).out


def test_a_run_that_diverged_exports_no_drafter(tiny_run, cli, tmp_path):
    done = cli(*tiny_run.but(ONE | {"train.lr": 1.0}).arguments)
    assert done.status == 1 and "the run is diverging" in done.err
    assert "had diverged by step 8: its loss rose" in tiny_run.summary["error"]
    assert not (tiny_run.out / "drafter").exists()
    words = "export", tiny_run.out, "--out", tmp_path / "drafter"
    assert cli(*words).status == 2
    assert "Do not serve this drafter" in cli(*words, "--step", 8).out
    assert "Do not serve this drafter" in (tmp_path / "drafter/README.md").read_text()


def scale_weights(factor):
    return lambda shard, *_: shard.replica.weights["norm.weight"].detach().mul_(factor)


def test_weights_that_blow_up_in_the_last_step_are_not_exported(tiny_run, monkeypatch):
    inject("update", 2, scale_weights(1e20), monkeypatch.setattr)
    with pytest.raises(RunError, match=r"its norm\.weight grew to"):
        tiny_run.but(ONE | {"train.steps": 2}).train()


def test_a_sound_best_step_is_exported_with_word_of_the_divergence(tiny_run, monkeypatch):
    scores = iter([1.0, 1.5])
    monkeypatch.setattr(
        "asyncdflash.training.holdout.acceptance_length", lambda _: next(scores, 1.0)
    )
    inject("update", 5, scale_weights(1000), monkeypatch.setattr)
    changes = {"data.holdout": 1, "train.holdout_every": 4, "data.max_length": 64}
    summary = tiny_run.but(ONE | changes).train().summary
    assert summary["best_step"] == 4
    assert summary["findings"][0].startswith("The run diverged after this step")


def test_a_loss_that_stays_at_zero_is_not_divergence(tiny_run, monkeypatch):
    monkeypatch.setattr("asyncdflash.training.optimiser.Shard.learn", lambda *_: None)
    run = tiny_run.but(ONE | {"data.holdout": 2, "data.max_length": 64}).train()
    assert set(run.losses) == {0}
    assert not any("diverged" in one for one in run.summary["findings"])
