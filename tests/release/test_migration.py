"""Runs that a release began, on data that is read differently now or that has changed."""

import re
import shutil
from pathlib import Path

import orjson
import pytest
from transformers import AutoTokenizer

from asyncdflash.outputs.folder import RunFolder
from tests.faults import fail, inject
from tests.release import surface
from tests.release.surface import SECOND_RUNS
from tests.runs import contents, follow_advice, write_rows

NOTICE = "goes on with the corrected tokens"
# With these columns, the address is no part of the question, whichever way the file is read.
COLUMNS = ["--set", "data.columns.prompt=input", "--set", "data.columns.answer=output"]
MISREAD = [*SECOND_RUNS["misread"], *COLUMNS, "--out", "misread"]
KEPT, PRUNED = ["--set", "cache.dir=cache"], ["--set", "cache.dir=empty"]
with_and_without_its_store = pytest.mark.parametrize(
    "cache", [KEPT, PRUNED], ids=["kept", "pruned"]
)


def held_out(run):
    prompts = orjson.loads(Path(run, "holdout.json").read_bytes())["prompts"]
    return AutoTokenizer.from_pretrained("target").batch_decode(prompts)


def edit_row(name, edit):
    rows = [*map(orjson.loads, Path(name).read_bytes().splitlines())]
    edit(rows[3])
    write_rows(Path(name), rows)


def refused(cli, run, *words):
    before, done = contents(Path(run)), cli(*words)
    assert (done.status, contents(Path(run))) == (2, before), done.err
    return done.err


@with_and_without_its_store
def test_a_misread_run_goes_on_with_corrected_tokens_and_says_so_once(
    cli, second, second_expected, monkeypatch, cache
):
    before = held_out("misread")
    with monkeypatch.context() as patch:
        inject("sum", 3, fail, patch.setattr)
        first = cli(*MISREAD, *cache)
    again = cli(*MISREAD, *cache, "--json")
    assert (first.err.count(NOTICE), again.err.count(NOTICE)) == (1, 0), first.err
    assert again.json["steps"] == 8 and "resuming after step 4" in again.err
    assert surface.losses("misread")[:4] == second_expected["losses"]["misread"][:4]
    assert not any("trained on" in finding for finding in again.json["findings"])
    for old, new in zip(before, held_out("misread"), strict=True):
        assert "@" in old and "@" not in new
        assert old.partition("What")[1:] == new.partition("What")[1:]


def test_a_misread_run_goes_on_with_its_own_command_or_the_setting_that_is_advised(cli, second):
    words = [*SECOND_RUNS["misread"], "--out", "misread"]
    if (done := cli(*words)).status == 2:
        advised = re.findall(r"data\.columns\.\w+=\w+", done.err)[0]
        done = cli(*words, "--set", advised)
    assert (done.status, done.err.count(NOTICE)) == (0, 1), done.err
    assert not any("@" in prompt for prompt in held_out("misread"))


def test_a_run_of_the_first_release_keeps_its_last_rows_when_one_is_corrected(cli, copy):
    before = held_out("stopped")
    # That release learned an answer that was marked as not to be learned.
    edit_row("chats.jsonl", lambda row: row["messages"][-1].update(loss=False))
    done = cli(*surface.STOPPED, *PRUNED, "--out", "stopped")
    assert (done.status, done.err.count(NOTICE), held_out("stopped")) == (0, 1, before), done.err


def test_a_run_of_the_first_release_keeps_its_defaults_in_every_resume(
    cli, copy, expected, monkeypatch
):
    question = {"role": "user", "content": "?"}  # which a new run would have answered
    edit_row("chats.jsonl", lambda row: row["messages"].append(question))
    with monkeypatch.context() as patch:
        inject("sum", 3, fail, patch.setattr)
        assert cli(*surface.STOPPED, "--out", "stopped").status == 1
    # The second release wrote today's default into such a run's config.toml, and ignored it.
    assert cli(*surface.STOPPED, "--out", "stopped", "--set=data.answer_last=true").status == 0
    assert surface.losses("stopped") == pytest.approx(expected["losses"]["stopped"], rel=1e-3)


@with_and_without_its_store
@pytest.mark.parametrize("release", ["copy", "second"])
def test_an_edit_of_plain_chats_is_refused(cli, request, release, cache):
    request.getfixturevalue(release)
    edit_row("chats.jsonl", lambda row: row["messages"][-1].update(content="another answer"))
    words = surface.STOPPED if release == "copy" else SECOND_RUNS["stopped"]
    assert "data.paths: content" in refused(cli, "stopped", *words, *cache, "--out", "stopped")


def test_a_change_of_misread_data_is_refused_where_it_can_be_told(cli, second):
    assert "data.paths" in refused(cli, "misread", *MISREAD, *PRUNED, "--set", "data.limit=12")
    table = Path("traffic.csv").read_text()
    Path("traffic.csv").write_text(table.replace("It is 5.", "It is 6."))
    assert "data.paths: content" in refused(cli, "misread", *MISREAD, *KEPT)
    Path("traffic.csv").write_text(table.replace("What comes after ", "Name the double of x"))
    assert "data.paths: content" in refused(cli, "misread", *MISREAD, *PRUNED)


def test_a_run_on_its_own_answers_refuses_other_prompts_and_other_sampling(cli, second):
    words = *SECOND_RUNS["answered"], "--out", "answered"
    hotter = "--set", "generate.temperature=1.0"
    assert "generate.temperature is 1.0" in refused(cli, "answered", *words, *hotter)
    edit_row("chats.jsonl", lambda row: row["messages"][0].update(content="another question"))
    assert "data.paths: files" in refused(cli, "answered", *words)


def test_a_warm_start_keeps_held_out_prompts_that_a_new_run_would_avoid(cli, second):
    words, before = SECOND_RUNS["stopped"], held_out("stopped")
    fewer = "--set=data.holdout=0", "--set=data.limit=15", "--set=train.steps=1"
    assert cli(*words, *fewer, "--out", "init").status == 0
    record = orjson.loads(Path("stopped/run.json").read_bytes())
    record["identity"]["drafter.init"] = True
    Path("stopped/run.json").write_bytes(orjson.dumps(record))
    done = cli(*words, "--set=drafter.init=init", "--set=train.lr=0.005", "--out", "stopped")
    assert (done.status, held_out("stopped")) == (0, before), done.err


def test_a_run_copied_without_its_hidden_files_resumes(cli, second, second_expected):
    shutil.copytree("answered", "copied", ignore=shutil.ignore_patterns(".*"))
    assert cli(*SECOND_RUNS["answered"], "--out", "copied").status == 0
    losses = second_expected["losses"]["answered"]
    assert surface.losses("copied") == pytest.approx(losses, rel=1e-3)


def test_a_run_of_the_first_release_refuses_other_weights(cli, copy):
    weights = copy / "target/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x3e")
    words = *surface.STOPPED, "--out", "stopped"
    assert "target.model: weights" in refused(cli, "stopped", *words)


@pytest.mark.parametrize("rename", range(3))
def test_a_migration_that_is_cut_short_loses_nothing(cli, second, monkeypatch, rename):
    shutil.copytree("misread", "unbroken")
    assert cli(*MISREAD, *KEPT, "--out", "unbroken").status == 0
    replace, left = Path.replace, iter(range(rename))

    def cut_short(path, to):
        if Path(to).parent.name == "misread" and next(left, None) is None:
            raise OSError("the power failed")
        return replace(path, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", cut_short)
        assert "the power failed" in cli(*MISREAD, *KEPT).err
    assert cli(*MISREAD, *KEPT).status == 0
    assert surface.checksums(Path("misread/drafter")) == surface.checksums(Path("unbroken/drafter"))
    assert RunFolder(Path("misread")).record() == RunFolder(Path("unbroken")).record()


@pytest.mark.parametrize("release", ["copy", "second"])
def test_a_resume_that_does_not_name_the_holdout_keeps_the_runs_own(cli, request, release):
    request.getfixturevalue(release)
    before, config = held_out("stopped"), Path("stopped/config.toml").read_text()
    Path("unnamed.toml").write_text(re.sub(r"(?m)^holdout = \d+$", "", config))
    done = cli("train", "unnamed.toml", "--out", "stopped")
    assert (done.status, held_out("stopped")) == (0, before), done.err


def test_the_advice_for_a_longer_max_length_keeps_a_releases_answers(cli, second, monkeypatch):
    words, written_again = [*SECOND_RUNS["answered"], "--set=data.max_length=160"], []
    monkeypatch.setattr(
        "asyncdflash.generate.job._Job._save", lambda *one: written_again.append(one)
    )
    new = follow_advice(refused(cli, "answered", *words, "--out", "answered"))
    done = cli(*words, "--out", new)
    assert done.status == 0, done.err
    assert written_again == []
    assert Path(new, "answers.jsonl").read_bytes() == Path("answered/answers.jsonl").read_bytes()


def test_a_run_on_prompts_from_the_hub_resumes_and_then_knows_its_data_set(
    cli, second, monkeypatch
):
    # For such a run, the releases kept a digest of the rows, which no file's checksum matches.
    config = Path("answered/config.toml")
    hub = re.sub(r"(?s)paths = \[.*?\]", 'paths = ["owner/prompts"]', config.read_text())
    config.write_text(hub)
    words = "train", config, "--out", "answered"
    with monkeypatch.context() as patch:
        inject("sum", 3, fail, patch.setattr)
        assert "resuming after step 4" in cli(*words).err
    assert "on the hub" in refused(cli, "answered", *words, "--data", "owner/other")
    assert cli(*words).status == 0
