"""Work that release 0.1.0 began on data that is read differently now.

Each test changes the data in a way that the release ignored, so the stored work is still its own.
"""

import orjson
import pytest

from asyncdflash.config import DataConfig, TargetConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store import tokenise as store
from asyncdflash.model.target.pretrained import load_tokenizer
from tests.release import surface
from tests.runs import contents, write_rows

RESUME = [*surface.STOPPED, "--out", "stopped", "--set", "cache.dir=cache", "--json"]


def change(folder, name, edit):
    rows = [*map(orjson.loads, (folder / name).read_bytes().splitlines())]
    edit(rows[3])
    write_rows(folder / name, rows)
    return store.content_key(DataConfig(paths=[name]))


def switch_off(row):
    row["messages"][-1]["loss"] = False


def with_its_store(folder, content):
    """The release's store, under the name that the release gives it for the changed data."""
    template = ChatTemplate(load_tokenizer(TargetConfig(model="target")))
    (path,) = (folder / "cache/tokens").glob("*.tokens")
    path.rename(store._path(path.parent, 1, content, template, 128, False))


def test_a_run_does_not_take_up_the_new_defaults(cli, copy, expected):
    change(
        copy, "chats.jsonl", lambda row: row["messages"].append({"role": "user", "content": "?"})
    )
    assert cli(*RESUME).json["status"] == "finished"
    assert surface.losses("stopped") == pytest.approx(expected["losses"]["stopped"], rel=1e-3)


def test_a_misread_run_goes_on_with_its_stored_tokens_and_says_so(cli, copy, expected):
    with_its_store(copy, change(copy, "chats.jsonl", switch_off))
    # Only that run gets them.
    assert cli(*surface.TOKENS, "--json").json["tokens"] < expected["data"]["tokens"]
    done = cli(*RESUME)
    assert "misread its data (first: chats.jsonl, line 4)" in " ".join(done.err.split())
    assert surface.losses("stopped") == pytest.approx(expected["losses"]["stopped"], rel=1e-3)


def test_a_misread_run_whose_tokens_are_gone_says_so_and_is_left_whole(cli, copy):
    change(copy, "chats.jsonl", switch_off)
    before, done = contents(copy / "stopped"), cli(*RESUME)
    assert done.status == 2 and "such rows as chats.jsonl, line 4" in " ".join(done.err.split())
    assert contents(copy / "stopped") == before
    assert cli("export", "stopped", "--out", "exported").status == 0


def test_half_written_answers_to_misread_prompts_are_left_whole(cli, copy):
    content = change(copy, "prompts.jsonl", lambda row: row.update(instructions="Be brief."))
    path = copy / "half/.answers.jsonl.generate/state.json"
    state = orjson.loads(path.read_bytes())
    state["settings"]["data.paths"] = f"sha256:{content}"
    path.write_bytes(orjson.dumps(state))
    before, done = contents(copy / "half"), cli(*surface.ANSWERS, "--out", "half/answers.jsonl")
    assert done.status == 2 and "such rows as prompts.jsonl, line 4" in " ".join(done.err.split())
    assert (copy / "half/answers.jsonl").read_bytes() == before[copy / "half/answers.jsonl"][0]
