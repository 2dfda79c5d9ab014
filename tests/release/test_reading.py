"""Work that release 0.1.0 began on data that is read differently now.

Each test changes the data in a way that the release ignored, so the stored work is still its own.
"""

import orjson

from asyncdflash.config import DataConfig
from asyncdflash.data.store import tokenise as store
from tests.release import surface
from tests.runs import contents, write_rows


def change(folder, name, edit):
    rows = [*map(orjson.loads, (folder / name).read_bytes().splitlines())]
    edit(rows[3])
    write_rows(folder / name, rows)
    return store.content_key(DataConfig(paths=[name]))


def test_half_written_answers_to_misread_prompts_are_left_whole(cli, copy):
    content = change(copy, "prompts.jsonl", lambda row: row.update(instructions="Be brief."))
    path = copy / "half/.answers.jsonl.generate/state.json"
    state = orjson.loads(path.read_bytes())
    state["settings"]["data.paths"] = f"sha256:{content}"
    path.write_bytes(orjson.dumps(state))
    before, done = contents(copy / "half"), cli(*surface.ANSWERS, "--out", "half/answers.jsonl")
    assert done.status == 2 and "such rows as prompts.jsonl, line 4" in " ".join(done.err.split())
    assert (copy / "half/answers.jsonl").read_bytes() == before[copy / "half/answers.jsonl"][0]
