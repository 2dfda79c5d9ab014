"""A row is read by a layout that accounts for it, or else it is refused with the cure."""

import csv
import json
import random
import re
import shlex

import pytest

from asyncdflash.data.read import layouts, reader
from asyncdflash.data.read.counts import Counts
from asyncdflash.errors import InputError
from tests.data import writers
from tests.data.chats import assistant, read, save, user

Q, A, S = "When does the lock open?", "It opens at noon, I am told.", "Answer as a harbour master."
PAIR = [user(Q), assistant(A)]
CHAT = [{"role": "system", "content": S}, *PAIR]
ROWS = [
    {"messages": PAIR},
    {"conversations": [{"from": "human", "value": Q}, {"from": "gpt", "value": A}]},
    {"dialog": [Q, A]},
    {"messages": PAIR[:1], "response": A},
    {"trajectory": [{"action": "ls"}], "history": CHAT},
    {"chat": {"messages": PAIR, "params": {"system": S}, "history": {"currentId": "a"}}},
    {
        "systemInstruction": {"parts": [{"text": S}]},
        "contents": [*map(writers.gemini_content, PAIR)],
    },
    {"model": "m", "contents": Q, "candidates": [{"content": {"parts": [{"text": A}]}}]},
    {"instruction": S, "input": Q, "output": A},
    {"prompt": Q},
    {"prompt": Q, "completion": A},
    {"question": Q, "answer": A, "system_prompt": S},
    {"problem": Q, "solution": A},
    {"query": Q, "response": A, "history": [[Q, A]]},
    {"model": "m", "input": Q, "output": A},
    {"user": Q, "assistant": A},
    {"input": Q, "output": A},
    {"inputs": Q, "targets": A},
    {"text": Q, "target": A},
    {"text": Q},
    {"input_ids": [5, 6, 7, 8], "loss_mask": [0, 0, 1, 1]},
    {"segments": [{"label": False, "text": Q}, {"label": True, "text": A}]},
    {"request": Q, "response": A},
    *(write(CHAT, []) for write in writers.TRAINERS.values()),
]
FILES = [[row] for row in ROWS] + [
    wrap(*api(CHAT, [])) for api in writers.APIS for wrap in writers.WRAPPERS.values()
]
# Every name that the reader knows is tried, but for the one that can only be a template's options.
NAMES = {*layouts.NAMES, *layouts.MASKS, "owner", "Ticket ID", "meta.user", "größe"}
NAMES = sorted(NAMES - {"chat_template_kwargs"})
SWITCHES = {*layouts.OF_THE_REQUEST["thinking"], *layouts.OF_THE_REQUEST["verdict"]}
WORDS = ["alice", "prod", "Jane Doe", "eu-west"]
IDS = ["someone@corp.example", "u_1842", "2026-01-05 10:00:00", "https://corp.example/a", "57"]


def bookkeeping(chance, depth=0):
    values = [*WORDS, *IDS, 57, 0.25, True, False, None, [3, 1, 4], IDS[:2], WORDS[:2]]
    if depth < 2 and chance.random() < 0.3:
        inner = {chance.choice(NAMES): bookkeeping(chance, depth + 1) for _ in range(2)}
        return chance.choice([inner, [inner], json.dumps(inner)])
    return chance.choice(values)


def outcome(path, rows):
    found = read(save(path, rows))
    # The text beside token ids is not learned. It is checked against them by the tokenizer.
    return [(one.messages, one.tools, one.pieces or one.text, one.options) for one in found]


def test_every_layout_is_among_the_samples(tmp_path):
    counts = Counts()
    read(*(save(tmp_path / f"{n}.jsonl", rows) for n, rows in enumerate(FILES)), counts=counts)
    names = {one.partition(" (")[0] for used in counts.layouts.values() for one in used}
    assert names == {layout.name for layout in (*layouts.LAYOUTS, layouts.ANSWER_ALONE)}


def added_columns(chance, rows):
    """Leave out only the columns that would be meant as what their name says."""
    added = {name: bookkeeping(chance) for name in chance.sample(NAMES, chance.randint(1, 3))}
    meant = {name for name in SWITCHES if isinstance(added.get(name), bool)}
    if {"instruction", "input"} <= {*added, *rows[0]}:  # In Alpaca's, either may be one word.
        meant |= {"instruction", "input"}
    if rows == [{"prompt": Q}]:  # An answer may be one word, too.
        meant |= {*layouts.ANSWER}
    if rows == [{"text": Q}]:  # The tokenizer refuses ids that do not spell the text beside them.
        meant |= {*layouts.TOKENS}
    if "solution" in rows[0]:  # Tables of problems have a short answer beside the worked one.
        meant |= {"answer"}
    return {name: value for name, value in added.items() if name not in meant}


def test_bookkeeping_never_gives_another_conversation(tmp_path):
    chance, path, same, tries = random.Random(0), tmp_path / "data.jsonl", 0, 1200
    expected = [outcome(path, rows) for rows in FILES]
    for _ in range(tries):
        index = chance.randrange(len(ROWS) if chance.random() < 0.6 else len(FILES))
        added = added_columns(chance, FILES[index])
        rows = [added | row for row in FILES[index]]
        try:
            found = outcome(path, rows)
        except InputError:
            continue
        assert found in (expected[index], []), rows  # A row may also say that it failed.
        same += bool(found)
    assert same > 0.7 * tries


def refusal(path, rows, **options):
    with pytest.raises(InputError) as caught:
        read(save(path, rows), **options)
    return str(caught.value)


def settings_in(message):
    """Each line of `--set` options in a refusal, as the shell would pass it on."""
    lines = [shlex.split(line)[1::2] for line in re.findall(r"(?m)^  (--set .*)", message)]
    return [dict(o.removeprefix("data.columns.").split("=", 1) for o in line) for line in lines]


@pytest.mark.parametrize(
    ("row", "readings"),
    [
        ({"user": "Jane Doe", "input": Q, "output": A}, [[f"Jane Doe\n\n{Q}", A], [Q, A]]),
        ({"user": "jane doe", "input": Q, "output": A}, [[f"jane doe\n\n{Q}", A], [Q, A]]),
        ({"user": "Sales Dept.", "input": Q, "output": A}, [[f"Sales Dept.\n\n{Q}", A], [Q, A]]),
        ({"user": "Jane Doe", "message": Q, "assistant": A}, [["Jane Doe", A]]),
        ({"prompt": Q, "answer": A, "history": [["hi", "ho"]]}, [["hi", "ho", Q, A], [Q, A]]),
        ({"prompt": Q, "answer": A, "system": "linux"}, [["linux", Q, A], [Q, A]]),
        ({"prompt": Q, "answer": A, "input": 120}, [[f"{Q}\n\n120", A], [Q, A]]),
        ({"prompt": Q, "answer": A, "output": "ok"}, [[Q, "ok"], [Q, A]]),
        ({"prompt": Q, "answer": A, "response": S}, [[Q, S], [Q, A]]),
        ({"instruction": S, "question": Q, "answer": A}, [[S, A], [Q, A], [f"{S}\n\n{Q}", A]]),
        ({"prompt": Q, "text": A}, [[Q], [A], [Q, A]]),
        ({"prompt": Q, "output": "ok", "response": "ok", "answer": A}, [[Q, "ok"], [Q, A]]),
        ({"text": Q, "target": "spam"}, [[Q, "spam"], [Q]]),
        ({"id": 1, "a": {"messages": PAIR}, "b": {"messages": CHAT}}, [[Q, A], [S, Q, A]]),
    ],
)
def test_each_possible_reading_is_shown_with_a_setting_that_gives_it(tmp_path, row, readings):
    path = tmp_path / "data.jsonl"
    message = refusal(path, [row, row], skip_malformed=True)
    assert "line 1" in message and "skip_malformed" not in message
    found = [read(path, columns=setting)[0] for setting in settings_in(message)]
    assert [[m["content"] for m in one.messages] or [one.text] for one in found] == readings
    assert all(f": {text!r}" in message for reading in readings for text in reading)


@pytest.mark.parametrize(
    "row",
    [
        {"user": "Jane Doe", "prompt": Q, "response": A},
        {"user": "Jane Doe", "model": "m", "input": Q, "output": A},
        {"user": 1842, "input": Q, "output": A, "context": [3, 1, 4]},
        {"prompt": 120, "completion": 57, "input": Q, "answer": A},
        {"prompt": Q, "response": A, "answer": "noon", "conversation": "c-1"},
        {"request.messages": PAIR[:1], "response.message": PAIR[1], "response": "200"},
        {"prompt": Q, "answer": A, "input_ids": [5, 6, 7]},
        {"instruction": Q, "output": A, "prompt": f"### Task:\n{Q}"},
        {"input": Q, "output": A, "trace": {"token_count": {"prompt": "8"}}},
    ],
)
def test_what_is_plainly_no_part_needs_no_choice(tmp_path, row):
    assert read(save(tmp_path / "data.jsonl", [row]))[0].messages == PAIR


@pytest.mark.parametrize(
    ("row", "answer", "unread"),
    [
        (
            {"problem": Q, "solution": S, "answer": "12", "messages": PAIR},
            A,
            "problem solution answer",
        ),
        ({"problem": Q, "solution": S, "answer": 12}, "12", "solution"),
        ({"prompt": Q, "chosen": CHAT, "rejected": CHAT, "messages": PAIR}, A, "prompt chosen"),
        ({"prompt": Q, "output": 12}, None, "output"),
    ],
)
def test_a_spare_answer_needs_no_choice_and_is_reported(tmp_path, row, answer, unread):
    (found,) = read(save(tmp_path / "data.jsonl", [row]), counts=(counts := Counts()))
    assert found.messages == [user(Q), assistant(answer)][: 2 if answer else 1]
    assert [*counts.unread] == unread.split()


@pytest.mark.parametrize("row", [{"chat_id": 7} | user(Q), {"text": Q, "role": "prompter"}])
def test_a_table_of_single_messages_is_no_plain_text_unless_it_is_named_so(tmp_path, row):
    message = refusal(path := tmp_path / "data.jsonl", [row])
    assert "a single message" in message
    assert read(path, columns={"text": message.rpartition("=")[2]})[0].text == Q


def test_a_column_is_judged_by_the_file_and_not_by_the_row(tmp_path):
    rows = [{"prompt": Q, "context": text, "answer": A} for text in ("1984", S)]
    found = read(save(tmp_path / "data.jsonl", rows))
    assert [one.messages[0] for one in found] == [user(f"{Q}\n\n1984"), user(f"{Q}\n\n{S}")]
    pasted = [json.dumps(PAIR), json.dumps({"messages": PAIR})]
    found = read(save(tmp_path / "data.jsonl", [{"prompt": text} for text in (*pasted, Q)]))
    assert [one.messages for one in found] == [[user(text)] for text in (*pasted, Q)]


def test_ids_are_no_text_even_in_a_column_of_texts(tmp_path):
    rows = [{"prompt": Q, "context": context} for context in (S, [3, 1, 4])]
    assert "line 2: 'context'" in refusal(tmp_path / "data.jsonl", rows)


def test_a_column_that_gave_way_does_not_stand_in_for_a_missing_prompt(tmp_path):
    rows = [{"query": A}, {"question": "", "query": A}, *[{"question": Q, "query": A}] * 2]
    found = read(save(tmp_path / "data.jsonl", rows), counts=(counts := Counts()))
    assert ([one.messages for one in found], counts.skipped) == ([PAIR[:1]] * 2, 2)


def test_a_wrappers_own_fields_are_no_row(tmp_path):
    wrapper = {"config": {"prompt": S}, "user": "al", "data": [{"question": Q, "answer": A}]}
    assert [one.messages for one in read(save(tmp_path / "data.json", [wrapper]))] == [PAIR]


def test_a_file_is_planned_once_and_refused_before_its_later_rows_are_read(tmp_path, monkeypatch):
    plans, plan_for = [], reader.plan_for
    monkeypatch.setattr(reader, "plan_for", lambda *given: plans.append(1) or plan_for(*given))
    rows = [{"prompt": Q, "answer": json.dumps({f"key {n}": n})} for n in range(2500)]
    assert (len(read(save(tmp_path / "data.jsonl", rows))), len(plans)) == (2500, 1)
    (tmp_path / "data.json").write_text(json.dumps([{"user": "al", "input": Q}] * 2500)[:-1])
    with pytest.raises(InputError, match="Choose a reading"):  # and not that the array is open
        read(tmp_path / "data.json")


@pytest.mark.parametrize(
    "row",
    [
        {
            "id": "a1",
            "event": {"payload": [{"kind": "ask", "text": Q}, {"kind": "say", "text": A}]},
        },
        {"Meine Frage": Q, "it's; $(said)": {"größe": A}, "n": 1},
        {"thread": PAIR, "title": "A talk"},
        {"sent": [Q], "output": {"choices": [{"message": PAIR[1]}]}},
        {"event": json.dumps({"said": [Q, A]})},
    ],
)
def test_the_line_in_the_refusal_of_an_unknown_layout_reads_the_file(tmp_path, row):
    path = tmp_path / "data.jsonl"
    (setting,) = settings_in(message := refusal(path, [row]))
    assert repr(Q) in message and repr(A) in message
    assert read(path, columns=setting)[0].messages == PAIR


def test_a_table_with_unknown_names_is_refused_in_the_same_way(tmp_path):
    with (path := tmp_path / "data.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Nr", "Frage", "Antwort"], [1, Q, A]])
    with pytest.raises(InputError) as caught:
        read(path)
    assert read(path, columns=settings_in(str(caught.value))[0])[0].messages == PAIR


def test_an_expression_may_filter_and_join_and_holds_only_for_files_that_have_it(tmp_path):
    log = [
        {"by": "bot", "said": A},
        {"by": "me", "said": "When does"},
        {"by": "me", "said": Q[10:]},
    ]
    odd, usual = save(tmp_path / "a.jsonl", [{"log": log}]), save(tmp_path / "b.jsonl", ROWS[:1])
    columns = {"prompt": "join(' ', log[?by=='me'].said)", "answer": "log[?by=='bot'].said | [0]"}
    assert [one.messages for one in read(odd, usual, columns=columns)] == [PAIR, PAIR]
    with pytest.raises(InputError, match=r"data.columns.prompt: no row has a column 'log\[0'"):
        read(usual, columns={"prompt": "log[0"})
