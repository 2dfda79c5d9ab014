"""No command replaces or deletes a file unless it can tell that it wrote it."""

import os
import random
import shutil

import orjson
import pytest
import safetensors.torch
import torch

from asyncdflash.model.drafter.folder import load_drafter
from asyncdflash_cache import Cache
from tests.cache.bundles import KEY, build
from tests.release.surface import FIXTURES
from tests.runs import Run, broken_at, write_rows

FOREIGN = [
    b"my notes, with no line end",
    b'{"format": 1, "status": "finished", "identity": {}, "prompts": []}\n',
    b'{"step": 1, "loss": 2.5}\n',
    b'[{"prompt": "a", "answer": "bc"}]',
    b"format = 1\n[train]\nlr = 0.1\n",
    b'Traceback (most recent call last):\n  File "other.py", line 1\n',
    b"\x08\0\0\0\0\0\0\0{}      \xff",
]
DRAFTER = ["config.json", "model.safetensors", "README.md"]
MARKED = {
    *("config.toml", "metrics.jsonl", "summary.json", "traceback.txt", "holdout.json"),
    *("sample.json", "timeline.json", "trained.prompts", ".reserve", "checkpoints/.partial/a"),
    "checkpoints/step-00000001/checkpoint.json",
}
# For each command, the names that it writes, and some that are close to them.
NAMES = {
    "train": [
        *("run.json", "config.toml", "metrics.jsonl", "summary.json", "traceback.txt", ".lock"),
        *("holdout.json", "sample.json", "timeline.json", "trained.prompts", ".reserve"),
        *("answers.jsonl", "answers.jsonl.journal", ".run.json.partial", "drafter"),
        *(f"drafter/{name}" for name in DRAFTER),
        *("features", "features/a.features", "checkpoints", "checkpoints/.partial/a"),
        *("checkpoints/step-00000001/checkpoint.json", "checkpoints/step-1/a"),
        *("checkpoints/step-00000002/notes.txt", "checkpoints/damaged-step-00000002/a"),
    ],
    "export": [*DRAFTER, "model-00001-of-00002.safetensors", ".config.json.partial"],
    "report": ["report.html", ".report.html.partial"],
    "generate": ["a.jsonl", "a.jsonl.journal", ".a.jsonl.generate/state.json"],
    "prune": [
        *("locks/mine", f"locks/{KEY}.use", "tokens/a.tokens", "tokens/a.partial"),
        *("bundles/a.bundle", "scratch/asyncdflash-scratch-mine/a"),
        "bundles/.a.json.0123456789abcdef.partial",
    ],
    "push": ["index.json", ".index.lock"],
    "keygen": ["team.key", "team.pub"],
}
RESUMED = {"train.steps": 4, "train.checkpoint_every": 1, "train.keep_checkpoints": 1}
RESUMED |= {"data.holdout": 1, "train.timeline": True, "data.max_length": 40}
RESUMED |= {"workers.targets": ["cpu"], "workers.drafters": ["cpu"]}


def put(path, content):
    """Leave a file at `path`, in place of whatever is in its way."""
    for parent in path.parents:
        if parent.is_file():
            parent.unlink()
    if path.is_dir():
        shutil.rmtree(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def refused(cli):
    """The command ends with status 2, names the file, and changes nothing in the folder."""

    def check(path, folder, *words):
        before = files(folder)
        done = cli(*words)
        assert (done.status, done.out) == (2, ""), done.err
        assert str(path) in done.err.split("error: ")[-1]
        assert files(folder).items() - {(folder / ".lock", b"")} == before.items() - {
            (folder / ".lock", b"")
        }

    return check


@pytest.fixture(scope="module")
def stopped(tiny_target, chats, tmp_path_factory):
    return broken_at(Run(tiny_target, chats, tmp_path_factory.mktemp("stopped"), RESUMED), 3)


@pytest.mark.parametrize("command", NAMES)
def test_foreign_files_of_our_names_are_never_changed(cli, command, stopped, unbroken, tmp_path):
    rng, cache = random.Random(command), build(tmp_path / "cache")
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": "a"}])
    answering = stopped.but({"data.regenerate": None, "generate.max_new_tokens": 2}).settings
    answering += ["--data", prompts]
    words, ours = {
        "train": (lambda out: stopped.but(out=out).arguments, stopped.out),
        "export": (lambda out: ["export", unbroken.out, "--out", out], unbroken.out / "drafter"),
        "report": (lambda out: ["report", out], unbroken.out),
        "generate": (lambda out: ["generate", *answering, "--out", out / "a.jsonl"], None),
        "prune": (lambda out: ["cache", "prune", "--max-gb", 0, "--dir", out], cache.root),
        "push": (lambda out: ["cache", "push", out, "--dir", cache.root], None),
        "keygen": (lambda out: ["cache", "keygen", out / "team"], None),
    }[command]
    if ours is None:
        (ours := tmp_path / "ours").mkdir()
        assert cli(*words(ours)).status == 0
    # Each name alone, in an empty folder and among our own files; then some together.
    trials = [([name], used) for name in NAMES[command] for used in (False, True)]
    trials += [(rng.sample(NAMES[command], 2), rng.random() < 0.5) for _ in range(4)]
    if command == "train":  # In a folder that has our mark, a run's own names are ours.
        trials = [(names, used) for names, used in trials if not (used and {*names} & MARKED)]
    statuses = set()
    for number, (names, used) in enumerate(trials):
        folder = tmp_path / str(number)
        shutil.copytree(ours, folder) if used else folder.mkdir()
        paths = [put(folder / name, rng.choice(FOREIGN)) for name in names]
        planted = {path: path.read_bytes() for path in paths if path.is_file()}
        done = cli(*words(folder))
        assert done.status in (0, 2), (names, used, done.err)
        assert planted.items() <= files(folder).items(), (names, used)
        statuses.add(done.status)
    assert 2 in statuses


@pytest.mark.parametrize(
    "name",
    [
        *("run.json", "metrics.jsonl", "config.toml", "summary.json", "traceback.txt"),
        *("sample.json", "holdout.json", "drafter/a", "features", "tensorboard.log"),
    ],
)
def test_train_refuses_another_tools_file_by_name(tiny_run, refused, name):
    run = tiny_run.but({"data.holdout": 1, "track.tensorboard": True})
    put(run.out / name, b'{"mine": 1}')
    refused(run.out / name.split("/")[0], run.out, *run.arguments)


@pytest.mark.parametrize("begun", [False, True])
def test_a_runs_own_data_is_safe_in_its_folder(tiny_run, stopped, refused, begun):
    if begun:
        shutil.copytree(stopped.out, tiny_run.out)
    data = put(tiny_run.out / "sample.json", tiny_run.data.read_bytes())
    refused(data, tiny_run.out, *Run(tiny_run.target, data, tiny_run.out, RESUMED).arguments)


def test_a_cleared_run_keeps_its_drafter_from_other_data(tiny_run, unbroken, refused, tmp_path):
    shutil.copytree(unbroken.out, tiny_run.out, ignore=shutil.ignore_patterns("check*", "summ*"))
    other = write_rows(tmp_path / "other.jsonl", [{"prompt": "a", "answer": "bcd"}])
    refused(
        "data.paths: content", tiny_run.out, *Run(tiny_run.target, other, tiny_run.out).arguments
    )


@pytest.mark.parametrize(
    "record", [b'{"format": 1, "target": "a", "status": "done"}', b'["format"]', b""]
)
def test_another_tools_run_json_makes_no_folder_ours(tiny_run, refused, record):
    put(tiny_run.out / "metrics.jsonl", b'{"step": 1, "loss": 2.5}\n')
    refused(put(tiny_run.out / "run.json", record), tiny_run.out, *tiny_run.arguments)


@pytest.mark.parametrize("names", [DRAFTER[:2], DRAFTER[1:2]])
def test_a_drafter_that_was_put_into_a_stopped_run_stays(cli, stopped, unbroken, tmp_path, names):
    run = stopped.but(out=shutil.copytree(stopped.out, tmp_path / "run"))
    config = orjson.loads(unbroken.result["config.json"])
    del config["asyncdflash"]
    theirs = unbroken.result | {"config.json": orjson.dumps(config)}
    planted = {put(run.out / "drafter" / name, theirs[name]): theirs[name] for name in names}
    assert cli(*run.arguments).status == 2
    assert files(run.out / "drafter") == planted


def test_bad_input_leaves_no_claim_on_a_folder(tiny_run, cli, tmp_path):
    assert cli(*Run(tiny_run.target, tmp_path / "none.jsonl", tiny_run.out).arguments).status == 2
    assert not tiny_run.out.exists()


def test_export_never_replaces_a_model(unbroken, refused, tmp_path):
    model = shutil.copytree(unbroken.target, tmp_path / "model")
    shutil.copytree(unbroken.out / "drafter", model / "drafter")
    refused(model / "config.json", model, "export", unbroken.out, "--out", model)
    alone = put(tmp_path / "alone/model.safetensors", (model / "model.safetensors").read_bytes())
    refused(alone, alone.parent, "export", unbroken.out, "--out", alone.parent)


@pytest.mark.parametrize("change", ["another trainer's", "saved again", "edited card", "sharded"])
def test_export_never_replaces_a_drafter_that_it_did_not_leave_so(
    unbroken, refused, tmp_path, change
):
    folder = shutil.copytree(unbroken.out / "drafter", tmp_path / "drafter")
    path, config = folder / "config.json", orjson.loads((folder / "config.json").read_bytes())
    if change == "another trainer's":
        del config["asyncdflash"]
    elif change == "saved again":
        config["transformers_version"] = "5.17.0"
    elif change == "edited card":
        path = put(folder / "README.md", b"Mine.\n" + (folder / "README.md").read_bytes())
    else:
        path = (folder / "model.safetensors").rename(folder / "model-00001-of-00001.safetensors")
    (folder / "config.json").write_bytes(orjson.dumps(config))
    refused(path, folder, "export", unbroken.out, "--out", folder)


def test_old_shards_beside_an_export_are_not_loaded(unbroken, tmp_path):
    folder = shutil.copytree(unbroken.out / "drafter", tmp_path / "drafter")
    ours = load_drafter(str(folder)).weights
    old = {name: torch.zeros_like(weight) for name, weight in ours.items()}
    safetensors.torch.save_file(old, folder / "model-00001-of-00001.safetensors")
    assert torch.equal(load_drafter(str(folder)).weights["fc.weight"], ours["fc.weight"])


def test_export_replaces_our_own_whichever_release_wrote_it(cli, unbroken, refused, tmp_path):
    folder = shutil.copytree(FIXTURES / "drafters/dflash2", tmp_path / "drafter")
    card = (folder / "README.md").read_bytes()
    put(folder / "README.md", card + b"\nMy notes.\n")
    refused(folder / "README.md", folder, "export", unbroken.out, "--out", folder)
    put(folder / "README.md", card)
    for lost in ("", "", "config.json"):  # the last as if an export had been killed
        if lost:
            (folder / lost).unlink()
        assert cli("export", unbroken.out, "--out", folder).status == 0
        assert all((folder / name).read_bytes() == unbroken.result[name] for name in DRAFTER)


def test_a_finished_run_whose_card_was_edited_is_still_finished(cli, tiny_run, unbroken):
    shutil.copytree(unbroken.out, tiny_run.out)
    put(tiny_run.out / "drafter/README.md", b"Mine.")
    assert "had already finished" in cli(*tiny_run.arguments).out


def test_report_replaces_only_its_own_page(cli, unbroken, refused, tmp_path):
    run = shutil.copytree(unbroken.out, tmp_path / "run")
    assert [cli("report", run).status for _ in range(2)] == [0, 0]
    refused(put(run / "report.html", b"<title>Mine</title>"), run, "report", run)


@pytest.mark.parametrize("name", ["locks/mine.lock", "tokens/vocabulary.tokens"])
def test_prune_refuses_a_folder_that_is_not_a_cache(refused, tmp_path, name):
    path = put(tmp_path / name, b"")
    refused(path, tmp_path, "cache", "prune", "--max-gb", 0, "--dir", tmp_path)


def test_a_dry_run_lists_all_that_prune_removes(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    cache: Cache = build(tmp_path / "cache")
    left = [f"locks/{KEY}.build", f"tokens/{KEY}.tokens", f"tokens/{KEY}.partial"]
    left += [
        f"bundles/.{KEY}.bundle.{'a' * 16}.partial",
        f"scratch/asyncdflash-scratch-{'b' * 16}/a",
    ]
    for name in left:
        put(cache.root / name, b"" if "locks" in name else b"half")
    os.utime(cache.root / left[3], (0, 0))
    before, words = files(cache.root), ("cache", "prune", "--max-gb", 0, "--dir", cache.root)
    said, listed = cli(*words, "--dry-run").out, cli(*words, "--dry-run", "--json").json
    assert files(cache.root) == before
    assert all(name.removesuffix("/a") in said for name in left)
    assert (cli(*words, "--json").json, files(cache.root)) == (listed, {})
