"""What the releases saved is taken over whole. `tests/release` finishes their files as they are."""

import itertools
import os
import shutil
import zlib
from pathlib import Path

import orjson
import pytest

from asyncdflash.config import DataConfig
from asyncdflash.data.store.tokenise import content_key
from asyncdflash.generate.dialogue import Request
from tests.generate.mock import answered, arguments, echo, prompts_asked, questions
from tests.generate.rows import chat, read_rows, write_rows
from tests.release import surface

RELEASES = Path(surface.__file__).parent
HIDDEN = ".answers.jsonl.generate"
COMMAND = *surface.ANSWERS, "--out", "half/answers.jsonl", "--json"


@pytest.fixture(params=["fixtures", "second"])
def half(request, tmp_path, monkeypatch):
    """A half-written file of each release, and the tokens that it lacks."""
    shutil.copytree(RELEASES / request.param / "half", tmp_path / "half")
    shutil.copytree(RELEASES / "fixtures/target", tmp_path / "target")
    shutil.copy(RELEASES / "fixtures/prompts.jsonl", tmp_path)
    monkeypatch.chdir(tmp_path)
    return orjson.loads((RELEASES / request.param / "expected.json").read_bytes())


def test_a_migration_that_is_stopped_anywhere_loses_nothing(cli, half, tmp_path, monkeypatch):
    shutil.copytree("half", "original")

    def stopping(function, calls, number):
        def call(*arguments, **options):
            if (tmp_path / "half" / HIDDEN).exists() and next(calls) >= number:
                raise OSError("stopped")
            return function(*arguments, **options)

        return call

    for number in itertools.count():
        shutil.rmtree("half")
        shutil.copytree("original", "half")
        with monkeypatch.context() as patch:
            calls = itertools.count()
            for name in "fsync", "unlink":
                patch.setattr(os, name, stopping(getattr(os, name), calls, number))
            if not cli(*COMMAND).status:
                break
        if not number:  # The journal had not reached the disk.
            os.truncate("half/answers.jsonl.journal", 700)
        assert cli(*COMMAND).json["tokens"] == half["tokens_left_to_write"]
        assert surface.conversations("half/answers.jsonl") == half["answers"]
    assert number > 3 and sorted(os.listdir("half")) == ["answers.jsonl", "answers.jsonl.journal"]


def test_harmless_changes_may_come_with_the_upgrade(cli, half):
    changes = "data.max_length=300", "data.skip_malformed=true", "target.dtype=float32"
    done = cli(*COMMAND, *(f"--set={change}" for change in changes), "--target=./target/")
    assert done.json["tokens"] == half["tokens_left_to_write"]


def test_other_weights_do_not_get_a_releases_answers_nor_cost_them(cli, half):
    weights = shutil.copytree("target", "tuned") + "/model.safetensors"
    Path(weights).write_bytes(Path(weights).read_bytes()[:-2] + b"\0\0")
    other = cli(*COMMAND, "--target=tuned")
    assert other.status == 2 or other.json["tokens"] == 12 * 16
    assert cli(*COMMAND).json["tokens"] == half["tokens_left_to_write"]


def test_a_file_that_was_deleted_to_start_again_starts_again(cli, half):
    os.unlink("half/answers.jsonl")
    assert cli(*COMMAND).json["tokens"] == 12 * 16 and not Path("half", HIDDEN).exists()


def as_released(command, version, rows, journal, **state):
    """Leave `rows` at the command's --out, as that version of the format would have."""
    out, data = (command[command.index(flag) + 1] for flag in ("--out", "--data"))
    release = RELEASES / ("fixtures" if version == 1 else "second") / "half" / HIDDEN
    values = orjson.loads((release / "state.json").read_bytes())
    values["settings"] |= {
        "data.paths": f"sha256:{content_key(DataConfig(paths=[str(data)]))}",
        "generate.endpoint_model": "org/model",
        "generate.max_new_tokens": 512,
        "target.model": None,
    }
    content = write_rows(out, rows).read_bytes()
    values |= {"size": len(content), "checksum": zlib.crc32(content), "weights": None} | state
    (folder := out.with_name(".out.jsonl.generate")).mkdir()
    write_rows(folder / "state.json", [values])
    write_rows(folder / "journal", journal)
    return out


def test_format_1_has_its_settled_answers_in_the_file_alone(server, cli, tmp_path):
    rows = [*questions(4), chat("user: Q4", "user: Q5"), *questions(8)[6:]]
    command = arguments(tmp_path, server.url, rows)
    old = [chat(f"user: Q{n}", f"assistant: Old {n}") for n in range(8)]
    journal = [{"4.1": old[4]["messages"][1], "5.1": old[6]["messages"][1], "6.1": None}]
    out = as_released(command, 1, old[:4], journal)
    assert "other data.paths" in cli(*arguments(tmp_path, server.url, questions(9))).err
    assert cli(*arguments(tmp_path, server.url, rows)).status == 0
    assert server.asked[0][2]["top_p"] == 1 and prompts_asked(server) == ["Q5", "Q7"]
    assert [row["messages"][:2] for row in read_rows(out)[:6]] == [
        one["messages"] for one in (*old[:5], old[6])
    ]


def test_format_1_is_left_as_it_is_while_its_file_is_edited(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, questions(2))
    out = as_released(command, 1, answered(2), [], finished=True)
    out.write_bytes((written := out.read_bytes()).replace(b"Re: Q1", b"Mine"))
    assert "has changed since" in cli(*command).err
    out.write_bytes(written)
    assert (cli(*command).status, server.asked) == (0, [])


def test_format_1_gives_no_answer_to_a_row_that_may_have_moved(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, [*questions(1), {}, *questions(3)[1:]])
    out = as_released(command, 1, answered(1), [{"2.1": answered(2)[1]["messages"][1]}])
    assert "may have moved" in cli(*command).err
    assert (read_rows(out), prompts_asked(server)) == (answered(3), ["Q1", "Q2"])


def test_format_1_keeps_its_made_up_prompts(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, questions(1), "data.invent=2")
    out = as_released(command, 1, answered(3), [], finished=True, counts={"invented": 2})
    assert cli(*command, "--json").json["invented"] == 2
    assert (read_rows(out), server.asked) == (answered(3), [])


def test_format_1_goes_on_without_the_targets_penalty(cli, tmp_path, monkeypatch):
    shutil.copytree(RELEASES / "fixtures", tmp_path / "copy")
    monkeypatch.chdir(tmp_path / "copy")
    monkeypatch.setattr(
        "asyncdflash.generate.prompts.generation_config", lambda _: {"repetition_penalty": 2}
    )
    expected = orjson.loads(Path("expected.json").read_bytes())
    for tokens in expected["tokens_left_to_write"], 0:
        assert cli(*COMMAND).json["tokens"] == tokens
        assert surface.conversations("half/answers.jsonl") == expected["answers"]


def test_format_2_loses_only_its_empty_answers_and_keeps_an_edit(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, [*questions(2), *questions(1)])
    old = [chat(f"user: Q{n % 2}", f"assistant: {text}") for n, text in enumerate(["A", "", "B"])]
    journal = [
        {f"{n}.1 {Request('', '', row['messages'][:1]).digest}": row["messages"][1]}
        for n, row in enumerate(old)
    ]
    out = as_released(command, 2, old, journal[::-1], finished=True)
    out.write_bytes(edited := out.read_bytes().replace(b'"A"', b'"Mine"'))
    assert "has changed since" in cli(*command).err and out.read_bytes() == edited
    out.rename(tmp_path / "mine.jsonl")
    assert cli(*command).status == 0
    assert (read_rows(out), prompts_asked(server)) == ([old[0], answered(2)[1], old[2]], ["Q1"])


def test_a_name_that_must_now_be_given_costs_no_answer_of_a_release(server, cli, tmp_path):
    command = arguments(tmp_path, server.url, questions(3))
    out = as_released(command, 1, answered(2), [])
    server.answer = lambda body: (200, echo(body)[1] | {"model": "target.gguf"})
    assert cli(*command).status == 2
    assert cli(*command, "--set=generate.endpoint_model=target.gguf").status == 0
    assert (read_rows(out), prompts_asked(server)) == (answered(3), ["Q2"])
