"""However a file was saved, it gives the same conversations, or an error that names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import sys
from types import SimpleNamespace

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from asyncdflash.config import DataConfig
from asyncdflash.data.read import sources
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.row import MAX_ROW_SIZE
from asyncdflash.errors import InputError
from tests.data.chats import assistant, jsonl, read, save, user

PAIRS = [("Où est le café; ici?", 'Là, "à gauche"\n\n# puis 右'), ("[1, 2]", '{"sum": 3}')]
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
CHATS = [[user(question), assistant(answer)] for question, answer in PAIRS]
GOOD = jsonl(ROWS[:1])


def table(rows, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def arrow(rows, writer):
    sink, content = io.BytesIO(), pyarrow.Table.from_pylist(rows)
    with writer(sink, content.schema) as opened:
        opened.write_table(content)
    return sink.getvalue()


TEXTS = {
    "jsonl": jsonl,
    "array": json.dumps,
    "indented array": lambda rows: json.dumps(rows, indent=2, ensure_ascii=False),
    "indented objects": lambda rows: "\n".join(json.dumps(row, indent=1) for row in rows),
    "blank lines": lambda rows: "\n \n" + jsonl(rows).replace("\n", "\n\n"),
    "commas": lambda rows: jsonl(rows).replace("\n", ",\n"),
    "pasted": lambda rows: f"```json\n// exported\n{json.dumps(rows)}\n```",
    "comments": lambda rows: f"# exported\n{jsonl(rows)}// end",
    "wrapped": lambda rows: json.dumps({"version": 1, "data": rows}),
    "by column": lambda rows: json.dumps(
        {key: {str(i): row[key] for i, row in enumerate(rows)} for key in rows[0]}
    ),
    "upper case": lambda rows: jsonl({k.upper(): v for k, v in row.items()} for row in rows),
    "rows as strings": lambda rows: jsonl(rows[:1]) + jsonl(map(json.dumps, rows[1:])),
    "csv": table,
    "semicolons": lambda rows: "sep=;\n" + table(rows, delimiter=";"),
    "tabs": lambda rows: table(rows, delimiter="\t"),
    "title": lambda rows: "My export\n\n" + table(rows, delimiter="|") + "|\n",
}
BYTES = {
    "utf-8": str.encode,
    "marked": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "unmarked utf-16": lambda text: text.encode("utf-16-be"),
    "unmarked little-endian utf-16": lambda text: text.encode("utf-16-le"),
    "utf-32": lambda text: text.encode("utf-32"),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
    "zstd": lambda text: pyarrow.compress(text.encode(), "zstd", asbytes=True),
}


def messages_in(path, content):
    path.write_bytes(content)
    return [conversation.messages for conversation in read(path)]


@pytest.mark.parametrize("form", TEXTS)
def test_every_format_in_every_encoding_under_any_extension(tmp_path, form):
    for saved, encode in BYTES.items():
        for name in ("data.jsonl", "DATA.CSV", "data"):
            assert messages_in(tmp_path / name, encode(TEXTS[form](ROWS))) == CHATS, (saved, name)


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1).map(
    "a{}".format
)


@given(
    pairs=st.lists(st.tuples(WORDS, WORDS), min_size=1, max_size=4),
    form=st.sampled_from(list(TEXTS)),
    saved=st.sampled_from(list(BYTES)),
    chunk=st.integers(1, 40),
)
def test_any_text_survives_any_format(tmp_path_factory, pairs, form, saved, chunk):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sources, "_CHUNK", chunk)  # so that values straddle the reader's window
        found = messages_in(tmp_path_factory.getbasetemp() / "any", BYTES[saved](TEXTS[form](rows)))
    assert found == [[user(prompt), assistant(answer)] for prompt, answer in pairs]


KEYS = st.sampled_from(
    [
        "messages",
        "role",
        "content",
        "from",
        "value",
        "type",
        "text",
        "prompt",
        "input",
        "answer",
        "turns",
        "history",
        "tools",
        "name",
        "function",
        "tool_calls",
        "arguments",
        "system",
        "reasoning",
        "user",
        "assistant",
        "tool",
        "tool_result",
    ]
)
JUNK = st.recursive(
    st.none() | st.integers(0, 2) | KEYS | st.sampled_from(["", "[", "{}", "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=4),
    max_leaves=8,
)


@given(junk=JUNK, key=KEYS)
def test_any_row_is_read_or_counted(tmp_path_factory, junk, key):
    rows = [ROWS[0], {key: junk}, ROWS[0] | {key: junk}]
    rows += [{"messages": [user(junk), assistant("a") | {key: junk}]}]
    path, counts = tmp_path_factory.getbasetemp() / "junk.jsonl", Counts()
    path.write_text("\n".join(map(json.dumps, rows)))
    found = read(path, counts=counts, skip_malformed=True)
    assert len(found) + counts.skipped >= len(rows)
    assert all(m["content"].encode() is not None for chat in found for m in chat.messages)


@pytest.mark.parametrize(
    "writer", [pyarrow.parquet.ParquetWriter, pyarrow.ipc.new_file, pyarrow.ipc.new_stream]
)
def test_parquet_and_arrow(tmp_path, writer):
    rows = [{"messages": messages} for messages in CHATS]
    assert messages_in(tmp_path / "data.json", arrow(rows, writer)) == CHATS
    with pytest.raises(InputError, match="damaged"):
        messages_in(tmp_path / "cut", arrow(rows, writer)[:-40])


def test_parquet_adds_no_nulls_to_a_tools_schema(tmp_path):
    tools = [
        [{"type": "function", "function": {"name": "f", "parameters": {name: {"type": "string"}}}}]
        for name in "ab"
    ]
    rows = [{"messages": CHATS[0], "tools": listed} for listed in tools]
    (tmp_path / "data").write_bytes(arrow(rows, pyarrow.parquet.ParquetWriter))
    assert [conversation.tools for conversation in read(tmp_path / "data")] == tools


@pytest.mark.parametrize("spell", [json.dumps, repr])
def test_messages_stored_as_a_string(tmp_path, spell):
    text = table([{"id": i, "messages": spell(messages)} for i, messages in enumerate(CHATS)])
    assert messages_in(tmp_path / "data.csv", text.encode()) == CHATS


def test_bare_lists_of_messages(tmp_path):
    assert messages_in(tmp_path / "lines", jsonl(CHATS).encode()) == CHATS
    assert messages_in(tmp_path / "array", json.dumps(CHATS).encode()) == CHATS
    assert messages_in(tmp_path / "one", json.dumps(CHATS[0], indent=2).encode()) == CHATS[:1]


def test_each_line_of_a_text_file_is_a_text_or_a_prompt(tmp_path):
    (tmp_path / "a.txt").write_text("Hello, user\n\n[three]\n")
    assert [row.text for row in read(tmp_path)] == ["Hello, user", "[three]"]
    assert read(tmp_path, columns={"prompt": "text"})[1].messages == [user("[three]")]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"question": "cut', "not valid JSON"),
        (b"oops", "not valid JSON"),
        ('{"question": "café"}'.encode("cp1252"), "not UTF-8"),
        (b'{"question": "\\ud83d"}', "half a character"),
        (b'{"a": 1, "b": 2}', "data.columns.prompt"),
        (b'{"messages": [{"role": "narrator", "content": "x"}]}', "unknown role 'narrator'"),
        (b'{"prompt": "a", "Prompt": "b"}', "two fields"),
        (b'{"prompt": "a", "text": "b"}', "data.columns.answer=text"),
        (b'{"prompt": "a", "x": ' + b"[" * 70 + b"]" * 70 + b"}", "limit of 64"),
        (b'{"x": ' + b"[" * 100_000, "limit of 64"),
        (b'{"text": "' + b"a" * (MAX_ROW_SIZE + 1) + b'"}', "over the limit"),
        (b'{"text": "' + b"a" * (3 * MAX_ROW_SIZE) + b'"}', "over the limit"),
    ],
    ids=lambda value: str(value[:30]),
)
@pytest.mark.parametrize("number", [1, 2])
def test_a_malformed_line_is_an_error_unless_skipped(tmp_path, line, cause, number):
    path, counts = tmp_path / "data.jsonl", Counts()
    path.write_bytes(GOOD.encode() * (number - 1) + line + b"\n" + GOOD.encode() * (3 - number))
    with pytest.raises(
        InputError, match=f"(?s)data.jsonl, line {number}: .*{cause}.*skip_malformed"
    ):
        read(path)
    assert len(read(path, counts=counts, skip_malformed=True)) == 2
    assert (counts.skipped, counts.reasons[Reason.MALFORMED].first) == (1, f"{path}, line {number}")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (f"[\n{GOOD},{{oops}},\n{GOOD}]".encode(), "line 3: not valid JSON"),
        (f"[\n{GOOD}".encode(), "ends before the array's closing"),
        (b'[{"text": "' + b"a" * (2 * MAX_ROW_SIZE), "over the limit"),
        (b'prompt,answer\na,b\nc,"d\ne,f\n', "line 3: a quote opens here"),
        (b"first,second\na,b\n", "names no known column"),
        (gzip.compress(GOOD.encode(), mtime=0)[:-12], "damaged"),
        (b"PK\3\4\0\0", "spreadsheet"),
        (b"version https://git-lfs.example/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_damage_that_hides_later_rows_is_never_skipped(tmp_path, content, cause):
    (tmp_path / "data").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read(tmp_path / "data", skip_malformed=True)


def test_csv_lines_count_the_breaks_inside_cells(tmp_path):
    (tmp_path / "data.csv").write_text('prompt,answer\na,"b\nc"\nwell, yes,d\n')
    with pytest.raises(InputError, match="line 4: the header has 2 cells and this row has 3"):
        read(tmp_path / "data.csv")


def test_folders_globs_and_the_limit(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("b.jsonl", "a[1].jsonl", "sub/c.json", ".hidden.jsonl", "notes.txt"):
        save(tmp_path / name, [{"text": name}])

    def texts(*paths, **options):
        return [row.text for row in read(*paths, **options)]

    (tmp_path / "b.jsonl.journal").write_text("not data")
    assert texts(tmp_path) == ["a[1].jsonl", "b.jsonl", "sub/c.json"]
    assert texts(tmp_path / "**/*.json", tmp_path / "a[1].jsonl") == ["sub/c.json", "a[1].jsonl"]
    assert texts(tmp_path / "[bs]*") == ["b.jsonl", "sub/c.json"]
    assert texts(tmp_path, limit=2) == ["a[1].jsonl", "b.jsonl"]


def test_a_runs_folder_is_no_data_unless_its_file_is_named(tmp_path):
    (run := tmp_path / "data/run").mkdir(parents=True)
    (tmp_path / "data/just begun").mkdir()
    save(run / "run.json", [{"format": 1, "target": "m", "began": "", "identity": {}}])
    for path in (run / "answers.jsonl", tmp_path / "data/mine.jsonl"):
        save(path, [{"text": path.stem}])
    for name, text in [
        *((name, "mine") for name in ("data", "data/*", "data/**", "data/**/*.json*")),
        *((name, "answers") for name in ("data/*/answers.jsonl", "data/run/*.jsonl")),
    ]:
        assert [row.text for row in read(tmp_path / name)] == [text], name


def test_a_name_that_is_not_utf8_is_read_and_spelled_out(tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    save(folder / "a.jsonl", ROWS[:1])
    (folder / "b.parquet").write_bytes(arrow(ROWS[1:], pyarrow.parquet.ParquetWriter))
    for given_as in (folder, tmp_path / r"caf\xe9"):  # A run's config spells it out.
        found = read(given_as)
        assert [one.messages for one in found] == CHATS
        assert found[0].source == rf"{tmp_path}/caf\xe9/a.jsonl, line 1"


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("missing.jsonl", "does not exist"),
        ("empty/typo", r"does not exist \(looked"),
        ("*.csv", "matches no file"),
        ("empty", "has no JSONL"),
        ("pipe", "not a regular file"),
        ("s3://bucket/data.jsonl", "not read from URLs"),
        ("owner/name", r"asyncdflash\[hub\]"),
    ],
)
def test_a_bad_path_fails_before_the_first_row(tmp_path, monkeypatch, name, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "datasets", None)
    (tmp_path / "empty").mkdir()
    os.mkfifo("pipe")
    paths = [str(save(tmp_path / "good.jsonl", ROWS)), name]
    with pytest.raises(InputError, match=cause):
        read_conversations(DataConfig(paths=paths), Counts())


def test_a_hub_name_gives_the_subset_and_split_with_media_undecoded(monkeypatch):
    def load_dataset(name, subset, streaming):
        assert (name, subset, streaming) == ("owner/name", "main", True)
        split = SimpleNamespace(features=ROWS[0], decode=lambda enable: [] if enable else ROWS)
        return {"train_sft": split, "test": None}

    monkeypatch.setitem(sys.modules, "datasets", SimpleNamespace(load_dataset=load_dataset))
    assert [row.messages for row in read("owner/name:main@train_sft")] == CHATS
    with pytest.raises(InputError, match="no split 'train'; add one of @train_sft, @test"):
        read("owner/name:main")
