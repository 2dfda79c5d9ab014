import fcntl
import gc
import logging
import os
import re
import shutil
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from types import SimpleNamespace

import psutil
import pytest
import torch

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.errors import InputError, RunError
from asyncdflash.generate import batched, dialogue, prompts
from asyncdflash.generate.dialogue import Seen
from asyncdflash.generate.engines import transformers_engine
from asyncdflash.generate.job import generate
from asyncdflash.generate.prompts import Markers
from asyncdflash.model.target.pretrained import load_model
from tests.generate.mock import arguments, echo, questions
from tests.generate.plain import logits_of
from tests.generate.rows import CALL, TOOLS, chat, read_rows, write_rows
from tests.targets import CHAT_TEMPLATE, save_tiny_target, tiny_tokenizer

PROMPTS = [{"prompt": f"Question {n}" + "?" * (n * 7 % 5)} for n in range(7)]


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(transformers_engine, "default_devices", lambda: ["cpu"])


@pytest.fixture
def run(tiny_target, tmp_path):
    data = write_rows(tmp_path / "data.jsonl", PROMPTS)

    def call(*settings, out="out.jsonl"):
        base = [f"target.model={tiny_target}", f"data.paths={data}", "generate.max_new_tokens=4"]
        return generate(load_config(None, [*base, *settings]), tmp_path / out)

    return call


@pytest.fixture
def no_weights(monkeypatch):
    return lambda: monkeypatch.setattr(
        transformers_engine, "load_model", lambda *_: pytest.fail("loaded")
    )


def test_the_command_rewrites_each_turn_after_its_own_earlier_ones(cli, tiny_target, tmp_path):
    rows = [
        chat("system: Be brief.", "user: One", "assistant: OLD", "user: Two", "assistant: OLD"),
        {"text": "Plain text."},
        chat("user: First", "user: Second"),
    ]
    data, out = write_rows(tmp_path / "data.jsonl", rows), tmp_path / "new" / "out.jsonl"
    flags = "--set", "generate.max_new_tokens=3", "--json"
    result = cli("generate", "--target", tiny_target, "--data", data, "--out", out, *flags).json
    assert [result[key] for key in ("conversations", "answers", "copied")] == [3, 4, 1]
    assert result["notes"] == {"cut": 4}
    first, text, second = read_rows(out)
    assert text == rows[1]
    model = load_model(TargetConfig(model=str(tiny_target)), torch.device("cpu"))
    tokenizer = tiny_tokenizer()
    for messages in first["messages"], second["messages"]:
        assert [message["role"] for message in messages[-4:]] == ["user", "assistant"] * 2
        for turn in -3, -1:
            tokens = tokenizer.apply_chat_template(messages[:turn], add_generation_prompt=True)
            tokens = tokens["input_ids"]
            for _ in range(3):
                tokens.append(logits_of(model, tokens)[-1].argmax().item())
            expected = tokenizer.decode(tokens[-3:]).rstrip("\ufffd")
            assert messages[turn] == {
                "role": "assistant",
                "content": expected,
                "finish_reason": "length",
            }


def test_answered_conversations_are_copied_with_no_weights(run, tmp_path, no_weights):
    no_weights()
    rows = [chat("user: Add", CALL, "tool: 2", "assistant: Two") | {"tools": TOOLS}] * 2
    write_rows(tmp_path / "data.jsonl", rows)
    assert run().copied == 2
    assert read_rows(tmp_path / "out.jsonl") == rows


def test_calls_with_results_and_greetings_are_kept(run, tmp_path):
    row = chat("assistant: Hi", "user: Add", CALL, "tool: 2", "assistant: OLD", "user: Again", CALL)
    write_rows(tmp_path / "data.jsonl", [row | {"tools": TOOLS}])
    result = run("data.regenerate=true")
    [written] = read_rows(tmp_path / "out.jsonl")
    kept = [old == new for old, new in zip(row["messages"], written["messages"], strict=True)]
    assert kept == [True, True, True, True, False, True, False]
    assert (written["tools"], result.notes["kept_calls"]) == (TOOLS, 1)


def test_long_prompts_are_counted(run, tmp_path, caplog):
    rows = [PROMPTS[0], {"prompt": "x" * 99}, chat("user: Short", "user: " + "x" * 99)]
    write_rows(tmp_path / "data.jsonl", rows)
    notes = run("data.max_length=80").notes
    assert (notes["skipped"], notes["shortened"]) == (1, 1)
    assert [len(row["messages"]) for row in read_rows(tmp_path / "out.jsonl")] == [2, 2]
    assert "line 2" in caplog.text and "line 3" in caplog.text
    with pytest.raises(InputError, match="every prompt is too long"):
        run("data.max_length=8", out="none.jsonl")
    assert not list(tmp_path.glob("*none*"))


@pytest.mark.parametrize("crash_at", [1, 2, 5])
def test_a_resumed_run_meets_the_same_batches(run, tmp_path, monkeypatch, crash_at):
    monkeypatch.setattr(transformers_engine, "WINDOW", 4)
    monkeypatch.setattr(dialogue, "MAX_PROMPT_TOKENS", 6)
    monkeypatch.setattr(prompts, "stop_tokens", lambda *_: list(range(2, 50)))
    monkeypatch.setattr(
        transformers_engine, "cpu_lanes", lambda _: ["cpu"]
    )  # so that batches have an order
    settings = "generate.batch_size=3", "generate.temperature=1.0", "data.invent=2"
    real, batches, crashes = transformers_engine.complete, [], []

    def complete(model, prompts, stop, options, seeds, *rest):
        if len(batches) in crashes:
            raise KeyboardInterrupt
        batches.append(seeds)
        return real(model, prompts, stop, options, seeds, *rest)

    monkeypatch.setattr(transformers_engine, "complete", complete)
    whole = run(*settings, out="whole.jsonl")
    unbroken, batches, crashes = batches, [], [crash_at]
    with pytest.raises(KeyboardInterrupt):
        run(*settings)
    with (tmp_path / "out.jsonl.journal").open("ab") as file:
        file.write(b'{"by":"')
    crashes.clear()
    resumed = run(*settings)
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "whole.jsonl").read_bytes()
    assert batches == unbroken
    assert (resumed.conversations, resumed.invented, resumed.notes) == (9, 2, whole.notes)


def test_a_finished_file_returns_at_once_wherever_the_inputs_moved(
    run, tiny_target, tmp_path, no_weights
):
    first = run()
    no_weights()
    target = shutil.copytree(tiny_target, tmp_path / "moved")
    data = (tmp_path / "data.jsonl").rename(tmp_path / "moved.jsonl")
    again = run(f"target.model={target}", f"data.paths={data}", "generate.concurrency=1")
    assert (again.answers, again.tokens, first.tokens) == (7, 0, 28)


def test_other_weights_or_sampling_get_new_answers_and_cost_none(run, tmp_path, caplog, no_weights):
    run()
    before = (tmp_path / "out.jsonl").read_bytes()
    changes = {
        "generate.temperature=0.5": "generate.temperature",
        "generate.repetition_penalty=1.5": "generate.repetition_penalty",
        f"target.model={save_tiny_target(tmp_path / 'tuned', seed=1)}": "weights",
    }
    for number, (setting, cause) in enumerate(changes.items()):
        caplog.clear()
        assert run(setting).tokens == run(setting, out=f"{number}.jsonl").tokens > 0
        assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / f"{number}.jsonl")
        assert cause in caplog.text.partition("were written with other")[2]
    no_weights()
    (tmp_path / "out.jsonl").unlink()
    run()
    assert (tmp_path / "out.jsonl").read_bytes() == before


@pytest.mark.parametrize(
    ("first", "then", "new"),
    [
        ("data.max_length=80", "data.max_length=200", 1),
        ("data.limit=3", "data.skip_malformed=true", 5),
        ("target.dtype=float32", "target.dtype=bfloat16", 0),
        ("seed=1", "generate.top_k=5", 0),  # Neither changes a greedy answer.
        ("generate.repetition_penalty=1", "data.thinking=true", 0),  # The template has no switch.
    ],
)
def test_a_change_that_leaves_an_answer_right_keeps_it(run, tmp_path, first, then, new):
    write_rows(tmp_path / "data.jsonl", [*PROMPTS, {"prompt": "x" * 99}])
    run(first)
    assert run(then).tokens == 4 * new
    if "dtype" not in then:
        run(then, out="clean.jsonl")
        assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "clean.jsonl")


def test_another_token_limit_asks_only_for_the_answers_that_it_changes(run, tmp_path, monkeypatch):
    asked = []

    def complete(model, prompts, stop, options, *_):
        asked.extend(prompts)  # The answers have 1 to 5 tokens.
        return [([70] * (len(one) % 5) + [2])[: options.max_new_tokens] for one in prompts]

    monkeypatch.setattr(transformers_engine, "complete", complete)
    write_rows(tmp_path / "data.jsonl", [{"prompt": "x" * n} for n in range(1, 6)])
    for limit, count in (3, 5), (9, 2), (4, 1), (3, 0), (2, 3):
        asked.clear()
        run(f"generate.max_new_tokens={limit}")
        assert len(asked) == count
        run(f"generate.max_new_tokens={limit}", out=f"{limit}.jsonl")
        assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / f"{limit}.jsonl")


def test_a_server_and_our_own_engine_share_their_answers(run, server, tiny_target, tmp_path):
    run("data.limit=3")
    run("data.limit=5", f"generate.endpoint={server.url}", f"target.model={tiny_target}/")
    assert len(server.asked) == 2
    assert run().tokens == 2 * 4


def test_the_prompts_tokens_decide_and_their_date_stays(run, tiny_target, tmp_path, monkeypatch):
    dated = shutil.copytree(tiny_target, tmp_path / "dated")
    tiny_tokenizer("{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE).save_pretrained(dated)
    run()
    assert run(f"target.model={dated}").tokens > 0
    later = type("Date", (date,), {"today": staticmethod(lambda: date(2099, 1, 1))})
    for module in "generate.journal", "data.chat.dialect":
        monkeypatch.setattr(f"asyncdflash.{module}.date", later)
    assert run(f"target.model={dated}").tokens == 0


def test_a_copy_of_the_visible_files_has_all_the_answers(run, tmp_path):
    run("data.limit=3", out="first/out.jsonl")
    shutil.copytree(tmp_path / "first", tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    assert run(out="copy/out.jsonl").tokens == 4 * 4


def test_the_file_and_its_journal_are_as_private_as_the_data(run, tmp_path):
    run("data.limit=1")
    (tmp_path / "data.jsonl").chmod(0o600)
    run()
    assert [path.stat().st_mode & 0o777 for path in tmp_path.glob("out.*")] == [0o600] * 2


def test_a_folder_may_have_a_latin_1_name(cli, server, tmp_path):
    (folder := tmp_path / os.fsdecode(b"caf\xe9")).mkdir()
    server.answer = lambda body: (500, {}) if "Q1" in str(body) else echo(body)
    command = arguments(folder, server.url, questions(3), "generate.retries=0")
    done = cli(*command, "--target", folder, "--json")
    assert (done.json["answers"], len(done.json["failed"])) == (2, 1)


def test_the_first_check_is_linear_in_turns(run, tmp_path, monkeypatch):
    copied = []
    monkeypatch.setattr(dialogue, "without_ids", lambda message: copied.append(1) or message)
    write_rows(tmp_path / "data.jsonl", [chat(*["user: a", "assistant: b"] * 500)])
    assert run("data.max_length=40", "data.regenerate=true").notes["shortened"] == 1
    assert 0 < len(copied) < 1000


def test_progress_shows_the_prompts_being_read(run, monkeypatch, caplog):
    real, shown = transformers_engine.complete, threading.Event()

    def complete(model, prompts, stop, options, seeds, on_step, *rest):
        def step(read, written):
            assert not written or shown.wait(10)
            on_step(read, written)

        return real(model, prompts, stop, options, seeds, step, *rest)

    def watch(record):
        if re.search(r"read [1-9]\d* tokens of prompts", record.getMessage()):
            shown.set()

    monkeypatch.setattr(transformers_engine, "complete", complete)
    monkeypatch.setattr(logging.getLogger("asyncdflash.progress"), "filters", [watch])
    with caplog.at_level(logging.DEBUG, "asyncdflash"):
        assert run().tokens == 28


def test_a_batch_fits_the_memory_whatever_its_size(run, tmp_path, monkeypatch):
    write_rows(tmp_path / "data.jsonl", [{"prompt": f"Question {n:02}"} for n in range(64)])
    run(out="whole.jsonl")
    real, sizes, free = batched.KVCache.extend, [], 2**21

    def extend(cache, *arguments):
        logits = real(cache, *arguments)
        sizes.append(sum(store.nbytes for layer in cache.inner.layers for store in layer._stores))
        return logits

    monkeypatch.setattr(batched.KVCache, "extend", extend)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
    monkeypatch.setattr(transformers_engine, "cpu_lanes", lambda _: ["cpu", "cpu"])
    run("generate.batch_size=1000")
    assert free / 4 < max(sizes) <= 3 * free / 4  # One lane takes all that there is
    assert read_rows(tmp_path / "out.jsonl") == read_rows(tmp_path / "whole.jsonl")


def test_other_files_are_never_overwritten(run, tmp_path):
    mine = write_rows(tmp_path / "mine.jsonl", [{"text": "precious"}])
    (tmp_path / "link.jsonl").hardlink_to(tmp_path / "data.jsonl")
    with pytest.raises(InputError, match="no record of it"):
        run(out=mine.name)
    for paths, out in [
        ("data.jsonl", "data.jsonl"),
        ("data.jsonl", "link.jsonl"),
        ("", "new.jsonl"),
        ("*.jsonl", "new.jsonl"),
        ("**/*.jsonl", "a/b/new.jsonl"),
    ]:
        with pytest.raises(InputError, match="among the files"):
            run(f"data.paths={tmp_path / paths}", out=out)
    assert read_rows(mine) == [{"text": "precious"}]
    assert read_rows(tmp_path / "data.jsonl") == PROMPTS


@pytest.mark.parametrize("out", [".", "x" * 254, "data.jsonl/out.jsonl"])
def test_an_out_that_cannot_be_written_is_refused(cli, tiny_target, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    data = write_rows(tmp_path / "data.jsonl", PROMPTS)
    done = cli("generate", "--target", tiny_target, "--data", data, "--out", out)
    assert done.status == 2 and "--out" in done.err and os.listdir() == ["data.jsonl"]


def test_an_edited_busy_or_newer_output_is_refused(run, tmp_path):
    run()
    out, journal = tmp_path / "out.jsonl", tmp_path / "out.jsonl.journal"
    with journal.open() as held, pytest.raises(InputError, match="another process"):
        fcntl.flock(held, fcntl.LOCK_EX)
        run()
    written = out.read_bytes()
    for edited in written.replace(b"Question", b"Guestion"), written + b"{}\n", written[:-9]:
        out.write_bytes(edited)
        with pytest.raises(InputError, match="has changed since"):
            run()
        assert out.read_bytes() == edited
    out.rename(tmp_path / "edited.jsonl")
    assert (run().tokens, out.read_bytes()) == (0, written)
    journal.write_bytes(journal.read_bytes().replace(b'"format":3', b'"format":4'))
    with pytest.raises(InputError, match="has format 4; upgrade"):
        run()


def test_a_bad_last_row_fails_before_the_weights_load(run, tiny_target, tmp_path, no_weights):
    strict = shutil.copytree(tiny_target, tmp_path / "strict")
    refusal = "{% if messages | length > 2 %}{{ raise_exception('one turn only') }}{% endif %}"
    tiny_tokenizer(refusal + CHAT_TEMPLATE).save_pretrained(strict)
    data = write_rows(tmp_path / "data.jsonl", [*PROMPTS, chat("user: a", "user: b")])
    lenient = run(f"target.model={strict}", "data.skip_malformed=true", out="lenient.jsonl")
    assert lenient.notes["shortened"] == 1
    no_weights()
    with pytest.raises(InputError, match=r"line 8.*one turn only"):
        run(f"target.model={strict}")
    data.write_bytes(data.read_bytes() + b"{broken\n")
    with pytest.raises(InputError, match="line 9"):
        run()
    with pytest.raises(InputError, match="no prompts"):
        run("data.paths=[]")
    assert not (tmp_path / "out.jsonl").exists()


def test_devices_work_together_and_are_freed(run, tmp_path, monkeypatch):
    run("generate.batch_size=4", out="one.jsonl")
    models, real, both = [], transformers_engine.complete, threading.Barrier(2, timeout=60)

    def load(*arguments):
        model = load_model(*arguments)
        models.append(weakref.ref(model))
        return model

    def complete(*arguments):
        both.wait()
        return real(*arguments)

    monkeypatch.setattr(transformers_engine, "default_devices", lambda: ["cpu", "cpu:0"])
    monkeypatch.setattr(transformers_engine, "check_devices", lambda names: None)
    monkeypatch.setattr(transformers_engine, "load_model", load)
    monkeypatch.setattr(transformers_engine, "complete", complete)
    gc.disable()
    try:
        run("generate.batch_size=4")
    finally:
        gc.enable()
    assert [model() for model in models] == [None, None]
    assert (tmp_path / "out.jsonl").read_bytes() == (tmp_path / "one.jsonl").read_bytes()


def test_two_lanes_on_one_model_write_what_one_does(run, tmp_path, monkeypatch):
    cores, written = torch.get_num_threads(), []
    for lanes in (1, 2):
        monkeypatch.setattr(
            transformers_engine, "cpu_lanes", lambda _, lanes=lanes: ["cpu"] * lanes
        )
        run("generate.batch_size=2", out=f"{lanes}.jsonl")
        written.append((tmp_path / f"{lanes}.jsonl").read_bytes())
    assert written[0] == written[1]
    with ThreadPoolExecutor() as later:
        assert later.submit(torch.get_num_threads).result() == cores


def test_invention_continues_a_users_turn_and_gives_up_on_repeats(run, monkeypatch):
    asked = []

    def complete(model, prompts, *_):
        asked.extend(prompts)
        return [[70, 2]] * len(prompts)

    monkeypatch.setattr(transformers_engine, "complete", complete)
    with pytest.raises(RunError, match="gave only 1 whole, distinct prompts of 3"):
        run("data.paths=[]", "data.invent=3")
    assert tiny_tokenizer().decode(asked[0]) == "<|start|>user\n"


def test_made_up_prompts_must_be_whole_and_new():
    seen = Seen()
    seen.add(chat("user: What is 2 + 2?")["messages"])
    texts = ["what is  2+2", " ", " Why? ", "why"]
    assert [seen.admit({"content": text}) for text in texts] == [None, None, "Why?", None]
    assert seen.admit({"content": "How", "finish_reason": "length"}) is None


THINKS = "<think>\n{{ m.reasoning_content }}\n</think>\n\n"
CHANNELS = "{% if m.thinking %}<|a|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}<|f|>"


@pytest.mark.parametrize(
    ("lead", "opened", "text", "cut", "reasoning", "content"),
    [
        ("", "", "<think>R</think>C", False, None, "<think>R</think>C"),
        (THINKS, "", "<think>\nR\n</think>\n\nC", False, "R", "C"),
        (THINKS, "", "<think>\nR", True, "R", ""),
        (THINKS, "", "C", True, None, "C"),
        (THINKS, "<think>\n", "R\n</think>\n\nC", False, "R", "C"),
        (THINKS, "<think>\n", "R", True, "R", ""),
        (THINKS, "<think>\n\n</think>\n\n", "C", True, None, "C"),
        (CHANNELS, "", "<|a|>R<|end|><|start|>assistant<|f|>C", False, "R", "C"),
        (CHANNELS, "", "<|f|>C", False, None, "C"),
    ],
)
def test_reasoning_is_split_as_the_template_marks_it(lead, opened, text, cut, reasoning, content):
    template = CHAT_TEMPLATE.replace(
        "{{ m['content'] }}", "{% if m.role == 'assistant' %}" + lead + "{% endif %}{{ m.content }}"
    ).replace("assistant\n{% endif %}", "assistant\n" + opened + "{% endif %}")
    fields = Markers.of(Dialect(tiny_tokenizer(template), None)).split(text, cut)
    assert (fields.get("reasoning_content"), fields["content"]) == (reasoning, content)
