import importlib.metadata
import os
import socket
import struct
import time

import orjson
import pytest

from asyncdflash.config import dump_config, load_config
from asyncdflash.outputs.trackers import open_metrics


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    """W&B offline. Every address that it knows leads here, and nothing may come."""
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    with socket.create_server(("127.0.0.1", 0)) as server:
        here = f"http://127.0.0.1:{server.getsockname()[1]}"
        settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": here}
        settings["X_STATS_COREWEAVE_METADATA_BASE_URL"] = here
        settings |= {f"{kind}_DIR": str(tmp_path / kind) for kind in ("CACHE", "CONFIG", "DATA")}
        for name, value in settings.items():
            monkeypatch.setenv(f"WANDB_{name}", value)
        yield
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.fixture
def steps(tmp_path):
    """What a run does to its metrics, with no model."""

    def take(first, last, track, leads=True, then=lambda metrics: None):
        config = load_config(flags={f"track.{key}": value for key, value in track.items()})
        (tmp_path / "config.toml").write_text(dump_config(config))
        with open_metrics(tmp_path / "metrics.jsonl", first - 1, config, leads) as metrics:
            for step in range(first, last + 1):
                loss = step + first / 4
                metrics.add({"step": step, "loss": loss, "tokens": 8, "seconds": 2, "time": 1.0})
                assert metrics.flush()
            then(metrics)

    return take


@pytest.fixture
def broken_wandb(tmp_path, monkeypatch):
    def install(source):
        (tmp_path / "site").mkdir()
        (tmp_path / "site/wandb.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def tensorboard(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    reader = EventAccumulator(str(run / "tensorboard")).Reload()
    tags = reader.Tags()["scalars"]
    return {tag: [(one.step, one.value) for one in reader.Scalars(tag)] for tag in tags}


def wandb(run):
    """Each offline process's run, rows and exit code, from the file that `wandb sync` sends."""
    from wandb.proto.wandb_internal_pb2 import Record

    for path in sorted(run.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        content, at, records = path.read_bytes(), 7, []
        while at < len(content):
            _, size, kind = struct.unpack_from("<IHB", content, at)
            assert kind == 1, "a record that spans blocks"
            records.append(Record.FromString(content[at + 7 : at + 7 + size]))
            at += 7 + size
        rows = [
            {"".join(one.nested_key) or one.key: orjson.loads(one.value_json) for one in items}
            for items in (record.history.item for record in records if record.HasField("history"))
        ]
        about = next(record.run for record in records if record.HasField("run"))
        yield about, rows, next(one.exit.exit_code for one in records if one.HasField("exit"))


def test_both_hold_what_a_run_logged(tiny_run, cli):
    run = tiny_run.but({"track.tensorboard": True, "track.wandb": "drafters", "data.holdout": 2})
    done = cli(*run.arguments)
    assert done.status == 0 and "track." not in done.err, done.err
    length = run.events("holdout")[-1]["acceptance_length"]
    scalars = tensorboard(run.out)
    assert dict(scalars["train/loss"]) == pytest.approx(dict(enumerate(run.losses, 1)))
    assert scalars["holdout/acceptance_length"][-1] == (8, pytest.approx(length))
    assert {"train/lr", "train/tokens_per_second", "cpu/busy", "cpu/memory_gb"} <= set(scalars)
    ((about, rows, exit_code),) = wandb(run.out)
    assert (about.project, about.display_name, exit_code) == ("drafters", "run", 0)
    assert "train" in {one.key for one in about.config.update}
    assert [(row["_step"], row["train/loss"]) for row in rows] == list(enumerate(run.losses, 1))
    assert rows[-1]["holdout/acceptance_length"] == length


def test_a_resume_goes_on_with_the_same_run(steps, tmp_path, caplog):
    def fail(_):
        raise ValueError

    both = {"tensorboard": True, "wandb": "drafters"}
    with pytest.raises(ValueError):
        steps(1, 4, both, then=fail)
    steps(3, 5, both)
    assert tensorboard(tmp_path)["train/loss"] == list(enumerate([1.25, 2.25, 3.75, 4.75, 5.75], 1))
    (before, _, failed), (after, rows, finished) = wandb(tmp_path)
    assert (before.run_id, failed, finished) == (after.run_id, 1, 0)
    assert [row["_step"] for row in rows] == [3, 4, 5]
    assert "track." not in caplog.text


def test_a_tracker_that_joins_late_gets_the_earlier_steps(steps, tmp_path):
    steps(1, 2, {"tensorboard": True}, leads=False)
    assert not (tmp_path / "tensorboard").exists()
    steps(3, 3, {"tensorboard": True})
    assert [step for step, _ in tensorboard(tmp_path)["train/loss"]] == [1, 2, 3]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise OSError('no login')", "OSError: no login"),
        ("import os; os.kill(os.getpid(), 9)", "its process was killed by signal 9 (Killed)"),
        ("import ctypes; ctypes.PyDLL(None).sleep(600)", "it hung for 1 seconds"),
    ],
)
def test_a_broken_one_is_named_once_while_training_goes_on(
    steps, broken_wandb, monkeypatch, caplog, source, reason
):
    def until_warned(metrics):
        deadline = time.monotonic() + 60
        while "track.wandb" not in caplog.text:
            assert metrics.flush() and time.monotonic() < deadline
            time.sleep(0.02)
        assert metrics.flush()

    broken_wandb(source)
    monkeypatch.setattr("asyncdflash.outputs.trackers.HUNG_SECONDS", 1 if "hung" in reason else 60)
    steps(1, 3, {"wandb": "drafters"}, then=until_warned)
    assert caplog.text.count("track.wandb") == caplog.text.count(f"stopped ({reason})") == 1


def test_a_slow_one_holds_up_no_step_and_is_left_behind(steps, broken_wandb, monkeypatch, caplog):
    broken_wandb("import time; time.sleep(600)")
    monkeypatch.setattr("asyncdflash.outputs.trackers.CLOSING_SECONDS", 0.1)
    steps(1, 3000, {"wandb": "drafters"})  # more than a pipe would hold
    assert caplog.text.count("track.wandb") == caplog.text.count("had not caught up") == 1


def test_a_missing_extra_is_refused_before_any_work(tiny_run, cli, monkeypatch):
    def absent(name):
        raise importlib.metadata.PackageNotFoundError(name)

    monkeypatch.setattr(importlib.metadata, "version", absent)
    done = cli(*tiny_run.but({"track.wandb": "drafters"}).arguments)
    assert (done.status, "pip install wandb" in done.err) == (2, True)
    assert not tiny_run.out.exists()
