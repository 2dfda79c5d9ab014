import json

import pytest

from tests.data.chats import assistant, save, user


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
