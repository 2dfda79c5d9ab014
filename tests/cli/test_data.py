import json
from pathlib import Path

import pytest

from asyncdflash.config import load_config
from asyncdflash.data.traffic import differences
from tests.data import writers
from tests.data.chats import assistant, save, template, user


def test_counts_lengths_and_samples(cli, tiny_target, tmp_path):
    rows = [{"prompt": "q", "answer": "abc"}, {"prompt": "q"}, {"prompt": "q", "answer": ""}]
    path = save(tmp_path / "data.jsonl", rows)
    result = cli("data", path, "--target", tiny_target, "--json").json
    expected = {"conversations": 1, "prompts_only": 1, "skipped": 1, "supervised_tokens": 4}
    assert result.items() >= (expected | {"tokens": 25, "max_length": 2048}).items()
    text = cli("data", path, "--target", tiny_target).out
    assert f"1 skipped: no answer has any text to learn (first: {path}, line 3)" in text
    assert "median 25" in text
    assert "assistant\n[[abc<|end|>]]" in text


def test_data_cannot_steer_the_terminal(cli, tiny_target, tmp_path):
    messages = [user("[red]q[/oops] :smile:"), assistant("\x1b]0;title\x07\x9b2J\r")]
    path = save(tmp_path / "\x1b[2J.jsonl", [{"messages": messages}, {}])
    text = cli("data", path, "--target", tiny_target).out
    assert "[red]q[/oops] :smile:" in text
    assert r"\x1b]0;title\x07\x9b2J\r" in text
    assert text.replace("\n", "").isprintable()


def test_bad_input_is_status_2(cli, tiny_target, tmp_path):
    outcome = cli("data", save(tmp_path / "data.jsonl", [{"x": 1}]), "--target", tiny_target)
    assert (outcome.status, outcome.out) == (2, "")
    assert "data.jsonl, line 1" in outcome.err


def pairs_of(row):
    """The roles and texts of a row of the real files, read with no help from the package."""
    if "question" in row:
        return [("user", row["question"]), ("assistant", row["answer"])]
    if "instruction" in row:
        prompt = "\n\n".join(text for text in (row["instruction"], row["input"]) if text.strip())
        return [("user", prompt), ("assistant", row["output"])]
    roles = {"human": "user", "gpt": "assistant"}
    return [(roles[turn["from"]], turn["value"]) for turn in row["conversations"]]


@pytest.fixture
def real(cli, tiny_target, shared_data):
    def both(name):
        text = (shared_data / name).read_text(encoding="utf-8")
        rows = json.loads(text if text[0] == "[" else "[" + text.strip().replace("\n", ",") + "]")
        options = ["--target", tiny_target, "--set", "data.max_length=20000", "--show", 99]
        options += ["--set", "data.images=false"]  # They are URLs, and this target takes none.
        return rows, cli("data", shared_data / name, *options, "--json").json

    return both


@pytest.mark.parametrize(
    "name",
    ["gsm8k_train.jsonl", "sharegpt_fastchat_dummy.json", "alpaca_layout_self_instruct.json"],
)
def test_real_files_match_a_count_of_their_bytes(real, name):
    rows, result = real(name)
    turns = [(role, len(text.encode())) for row in rows for role, text in pairs_of(row)]
    # A token a byte, and four around each turn.
    assert result["tokens"] == sum(len(role) + size + 4 for role, size in turns)
    assert result["supervised_tokens"] == sum(n + 1 for role, n in turns if role == "assistant")
    assert (result["conversations"], result["skipped"]) == (len(rows), 0)


def test_real_prompts_alone(real):
    rows, result = real("mt_bench_question.jsonl")
    assert (result["prompts_only"], result["conversations"], result["skipped"]) == (len(rows), 0, 0)


@pytest.mark.parametrize(
    "name", ["specforge_tool_use.jsonl", "torchspec_kimi_multimodal_tools.jsonl"]
)
def test_real_tool_calls_and_images(real, name):
    rows, result = real(name)
    answers = [m for row in rows for m in row["conversations"] if m["role"] == "assistant"]
    runs = [run["text"] for sample in result["samples"] for run in sample if run["supervised"]]
    for answer, run in zip(answers, runs, strict=True):
        assert run.startswith(answer["content"])
        assert all(call["function"]["name"] in run for call in answer.get("tool_calls", []))
    assert result["supervised_tokens"] == sum(len(r.replace("<|end|>", ".").encode()) for r in runs)
    assert (result["conversations"], result["skipped"]) == (len(rows), 0)


def test_the_layout_of_each_source_is_named(cli, tiny_target, tmp_path):
    cases = Path(__file__).parents[1] / "data/cases"
    paths = [str(cases / name) for name in ("user_id.csv", "gemini_tuning.jsonl")]
    layouts = ["input (input, output)", "Gemini (contents, system_instruction)"]
    text = cli("data", *paths, "--target", tiny_target).out
    assert all(
        f"{p} is read in the layout: {one}" in text for p, one in zip(paths, layouts, strict=True)
    )
    result = cli("data", *paths, "--target", tiny_target, "--json").json  # from the store
    assert [result["by_source"][path]["layout"] for path in paths] == layouts


def log_rows(count):
    """Requests at temperature 0.7, but for one. Only the last reply says how long it was."""
    rows = []
    for n in range(count):
        request, reply = writers.openai([user(f"question {n}"), assistant("abc")], [])
        rows.append({"request": request | {"temperature": 0.7 if n else 0}, "response": reply})
    rows[-1]["response"]["usage"] = {"completion_tokens": 900}
    return rows


def test_a_logs_temperature_and_answer_lengths_are_reported(cli, tiny_target, tmp_path):
    path = save(tmp_path / "log.jsonl", log_rows(4))
    assert cli("data", path, "--target", tiny_target, "--json").json["log"] == {
        "requests": 4,
        "temperature": 0.7,
        "at_temperature": 3,
        "answer_tokens": {"median": 3, "p90": 900, "max": 900},
    }
    assert "4 sampled, 3 at temperature 0.7" in cli("data", path, "--target", tiny_target).out


def test_a_log_is_reported_beside_a_source_whose_columns_are_named(cli, tiny_target, tmp_path):
    log = save(tmp_path / "log.jsonl", log_rows(4))
    other = save(tmp_path / "other.jsonl", [{"Frage": "q", "answer": "abc"}])
    named = "--set", "data.columns.prompt=Frage"
    result = cli("data", log, other, "--target", tiny_target, *named, "--json").json
    assert result["log"]["requests"] == 4


def test_train_says_where_its_settings_differ_from_the_logs(tiny_run, tmp_path, caplog):
    paths = [str(save(tmp_path / "log.jsonl", log_rows(4)))]
    tiny_run.but({"data.paths": paths, "train.steps": 1}).train()
    assert "--set serve.temperature=0.7" in caplog.text

    def said(*settings):
        return differences(load_config(None, settings, {"data.paths": paths}), template().tokenizer)

    assert said("serve.temperature=0.7") == []
    (line,) = said("serve.temperature=0.7", "data.regenerate=true")
    assert line.endswith("--set generate.max_new_tokens=900")
