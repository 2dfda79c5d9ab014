import errno
import io
import os
import pickle
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.store import pack
from asyncdflash.data.store.tokenise import default_max_length, open_data, prepare
from asyncdflash.errors import InputError
from tests.data.chats import assistant, chat, reasons, save, sequences, template, user
from tests.targets import tiny_config, tiny_tokenizer

CHATS = [chat(user(f"q{i}"), assistant("a" * (i + 1))) for i in range(20)]
ROWS = [{"messages": conversation.messages} for conversation in CHATS]


def build(folder, conversations=CHATS, name="plain", max_length=64, key=None, **options):
    return prepare(conversations, template(name), max_length, folder, Counts(), key, **options)


def opened(path, chosen=None, **options):
    data = DataConfig(paths=[str(path)], **{"max_length": 64} | options)
    return open_data(data, chosen or template(), path.parent / "tokens")


def untouched():
    raise AssertionError("the conversations were read")
    yield


def test_the_store_gives_back_what_was_encoded_in_order(tmp_path):
    store = build(tmp_path)
    expected = [sequences(template(), conversation)[-1] for conversation in CHATS]
    for (tokens, supervised), pair in zip(store, expected, strict=True):
        assert (tokens.dtype, supervised.dtype) == (np.int32, np.bool_)
        np.testing.assert_array_equal((tokens, supervised), pair)
    assert store.lengths.tolist() == [len(tokens) for tokens, _ in expected]
    assert store.counts.supervised_tokens == sum(range(2, 22))
    assert list(tmp_path.iterdir()) == []


def test_empty_one_token_and_truncated_answers_are_skipped_and_counted(tmp_path):
    # The prompt is 19 tokens and its text; each character is a token.
    rows = [
        [user("q"), assistant("a")],  # with its end token, the shortest that has an anchor
        [user("q"), assistant(" \n")],
        [user("q"), assistant("a", finish_reason="length")],
        [user("q" * 5000), assistant("abc")],
        [user("q" * 44), assistant("abc")],  # room for one token
        [user("q" * 43), assistant("abc")],  # room for two
        [user("q")],
    ]
    path = save(tmp_path / "data.jsonl", [{"messages": messages} for messages in rows])
    store = opened(path)
    counts = store.counts
    assert [int(supervised.sum()) for _, supervised in store] == [2, 2]
    assert (counts.conversations, counts.prompts_only, counts.skipped) == (2, 1, 4)
    assert reasons(counts) == {
        "EMPTY_ANSWER": 1,
        "SHORT_ANSWER": 1,
        "LONG_PROMPT": 2,
        "TOO_LONG": 1,
    }
    assert counts.reasons[Reason.LONG_PROMPT].first == f"{path}, line 4"


def test_a_huge_answer_is_cut_to_its_own_first_tokens(tmp_path):
    conversation = chat(user("q"), assistant("abc" * 9000))
    store = build(tmp_path, [conversation])
    np.testing.assert_array_equal(store[0][0], sequences(template(), conversation)[-1][0][:64])


def test_split_conversations_are_told_apart(tmp_path):
    conversations = [chat(*CHATS[0].messages * 2), CHATS[1]]
    store = build(tmp_path, conversations, "drops_old_reasoning", 100)
    assert store.conversation.tolist() == [0, 0, 1]
    assert (store.counts.conversations, reasons(store.counts)) == (
        2,
        {"SPLIT": 1, "EMPTY_THOUGHT": 2},
    )


def test_an_empty_store_is_valid_and_kept(tmp_path):
    assert len(build(tmp_path, [], key="k")) == len(build(tmp_path, untouched(), key="k")) == 0


def test_a_refusal_by_the_template_is_an_error_unless_skipped(tmp_path):
    conversations = [chat(user("q"), user("r"), assistant("a")), CHATS[0]]
    with pytest.raises(InputError, match=r"test, line 1: .*roles must alternate"):
        build(tmp_path, conversations, "alternates", key="k")
    assert [path.suffix for path in tmp_path.iterdir()] in ([], [".lock"])
    store = build(tmp_path, conversations, "alternates", skip_malformed=True)
    assert (len(store), reasons(store.counts)) == (1, {"REFUSED": 1})


def test_a_kept_store_is_reused_with_its_counts(tmp_path):
    first, counts = build(tmp_path, max_length=30, key="k"), Counts()
    again = prepare(untouched(), ChatTemplate(tiny_tokenizer()), 30, tmp_path, counts, "k")
    assert (again.digest, again.counts) == (first.digest, first.counts)
    assert again.counts.reasons


def test_whatever_changes_the_tokens_changes_the_store(tmp_path):
    path = save(tmp_path / "data.jsonl", [{"question": "q", "answer": "abc", "b": "x"}, *ROWS])
    larger = tiny_tokenizer()
    larger.add_tokens(["aaa"])
    stores = [opened(path), opened(path, limit=2), opened(path, max_length=30)]
    stores += [opened(path, columns={"answer": "b"}), opened(path, ChatTemplate(larger))]
    stores += [opened(path, template("opens_reasoning")), opened(save(path, ROWS))]
    assert len({store.digest for store in stores}) == len(stores)
    on, off = (opened(path, template("drops_old_reasoning", on)) for on in (True, False))
    assert on.lengths.tolist() == off.lengths.tolist()
    assert on.digest != off.digest  # only the masks differ


def test_moved_data_finds_its_store_and_counts_name_the_new_place(tmp_path):
    path = save(tmp_path / "old.jsonl", [*ROWS, {}])
    opened(path)
    moved = path.rename(tmp_path / "new.jsonl")
    assert opened(moved).counts.reasons[Reason.EMPTY_ROW].first == f"{moved}, line 21"
    assert len(list(tmp_path.glob("tokens/*.tokens"))) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda b: b"",
        lambda b: b[:-1],
        lambda b: b"\7" + b[1:],
        lambda b: b.replace(b":20,", b":21,"),
    ],
)
def test_a_damaged_store_is_rebuilt(tmp_path, caplog, damage):
    build(tmp_path, key="k")
    (path,) = tmp_path.glob("*.tokens")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    build(tmp_path, key="k")
    assert path.read_bytes() == whole
    assert "damaged" in caplog.text


def test_of_two_at_once_one_tokenises_and_the_other_waits(tmp_path):
    readers = []

    def slowly():
        readers.append(1)
        time.sleep(0.3)
        yield from CHATS

    def run(_):
        return prepare(slowly(), ChatTemplate(tiny_tokenizer()), 64, tmp_path, Counts(), "k").digest

    with ThreadPoolExecutor(2) as pool:
        assert len(set(pool.map(run, range(2)))) == len(readers) == 1


def test_a_folder_that_cannot_be_written_costs_one_warning(tmp_path, caplog):
    (tmp_path / "file").touch()
    assert build(tmp_path / "file" / "tokens", key="k").digest == build(tmp_path).digest
    assert caplog.text.count("temporary file") == 1


def test_a_disk_that_fills_midway_loses_nothing(tmp_path, caplog, monkeypatch):
    class Filling(io.FileIO):
        def write(self, content):
            if self.tell() >= 1001:
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return super().write(content[: 1001 - self.tell()])

    expected, real = build(tmp_path), Path.open
    monkeypatch.setattr(
        Path,
        "open",
        lambda path, *a: Filling(path, "w+") if path.suffix == ".partial" else real(path, *a),
    )
    store = build(tmp_path, key="k")
    assert [t.tolist() for t, _ in store] == [t.tolist() for t, _ in expected]
    assert caplog.text.count("No space left") == 1
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".lock"]


def test_children_give_the_same_store(tmp_path, monkeypatch, caplog):
    expected, others = build(tmp_path, max_length=30), set(psutil.Process().children())
    monkeypatch.setattr(pack, "_BATCH_CONVERSATIONS", 3)
    monkeypatch.setattr(pack, "BATCHES_BEFORE_CHILDREN", 1)
    monkeypatch.setattr(pack, "child_count", lambda size: 2)
    children = set()

    def watching():
        yield from CHATS
        children.update(set(psutil.Process().children()) - others)

    store = build(tmp_path, watching(), max_length=30)
    assert (store.digest, store.counts) == (expected.digest, expected.counts)
    assert len(children) == 2
    assert not any(child.is_running() for child in children)
    assert "one process" not in caplog.text


def test_large_tokenizers_get_fewer_children(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    assert [pack.child_count(mib * 2**20) for mib in (2, 5, 15)] == [3, 2, 0]


KILLED = """
import contextlib, pickle, sys, time
sys.modules["torch"] = None
from asyncdflash.data.store import pack
pack.child_count = lambda size: 1
stack = contextlib.ExitStack()
(child,) = pack._start(pickle.loads(sys.stdin.buffer.read()), stack)
print(child.process.pid, flush=True)
time.sleep(600)
"""


def test_children_do_not_outlive_a_killed_parent():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED], **pipes) as parent:
        try:
            parent.stdin.write(pickle.dumps("never called"))
            parent.stdin.close()
            child = psutil.Process(int(parent.stdout.readline()))
            assert child.status() != psutil.STATUS_ZOMBIE
        finally:
            parent.kill()
    deadline = time.monotonic() + 60
    with pytest.raises(psutil.NoSuchProcess):
        while time.monotonic() < deadline:
            if child.status() == psutil.STATUS_ZOMBIE:  # where nothing reaps orphans
                raise psutil.NoSuchProcess(child.pid)
            time.sleep(0.02)


def test_the_default_length_is_capped_by_the_targets_context():
    assert default_max_length(tiny_config("qwen3_5")) == 2048
    assert default_max_length(tiny_config(max_position_embeddings=40960)) == 3072
