"""Logs and agent traces, in more spellings than the cases have."""

import csv
import json

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from asyncdflash.data.read.counts import Counts
from asyncdflash.data.store.tokenise import prepare
from asyncdflash.errors import InputError
from asyncdflash.generate.dialogue import Dialogue
from tests.data import writers
from tests.data.chats import (
    answers,
    assistant,
    call,
    chat,
    read,
    reasons,
    save,
    sequences,
    template,
    user,
)

PAIR = [user("q"), assistant("a")]
PIECES = ["a", "é", " b", "\nc", '{"role": "user"}', "[1]", " the </think> tag", "<|end|>", "data:"]
TEXT = st.lists(st.sampled_from(PIECES), max_size=3).map(lambda pieces: "z" + "".join(pieces))
SCHEMA = {"type": "object", "properties": {"city": {"type": "string", "default": "Oslo"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]


@st.composite
def conversations(draw):
    def answer(calls):
        thought = draw(st.fixed_dictionaries({}, optional={"reasoning_content": TEXT}))
        made = [call(json.dumps({"city": draw(TEXT)})) for _ in range(calls)]
        text = draw(TEXT | st.just("") if calls else TEXT)
        return assistant(text, **thought, **({"tool_calls": made} if calls else {}))

    messages = [{"role": "system", "content": draw(TEXT)}] * draw(st.integers(0, 1))
    for _ in range(draw(st.integers(1, 2))):
        messages.append(user(draw(TEXT)))
        for calls in draw(st.lists(st.integers(1, 2), max_size=2)):
            messages += [answer(calls), *({"role": "tool", "content": draw(TEXT)},) * calls]
        messages.append(answer(0))
    messages[-1] = answer(draw(st.integers(0, 2)))
    return messages, TOOLS * draw(st.integers(0, 1))


def tokens_of(conversation):
    """Under a template that writes every part of a message, and under one that knows none."""
    return [answers(sequences(template(name), conversation)) for name in ("complete", "plain")]


@settings(max_examples=20, phases=[Phase.generate])
@given(conversations())
def test_every_layout_and_wrapper_gives_the_same_tokens(tmp_path_factory, drawn):
    messages, tools = drawn
    files = {name: [write(messages, tools)] for name, write in writers.TRAINERS.items()}
    for api in writers.APIS:
        for name, wrap in writers.WRAPPERS.items():
            files[f"{api.__name__}, {name}"] = wrap(*api(messages, tools))
    path, expected = tmp_path_factory.mktemp("logs") / "log.jsonl", {}
    wanted = tokens_of(chat(*messages, tools=tools or None))
    for name, rows in files.items():
        counts = Counts()
        (found,) = read(save(path, rows), counts=counts)
        key = repr((found.messages, found.tools, found.options))
        expected[key] = expected.get(key) or tokens_of(found)
        assert (expected[key], counts.unread) == (wanted, {}), name


@pytest.fixture
def rows(tmp_path):
    def both(*given, **options):
        counts = Counts()
        return read(save(tmp_path / "log.jsonl", given), counts=counts, **options), counts

    return both


def logged(*messages, **more):
    request, reply = writers.openai([*messages], [])
    return {"request": request, "response": reply} | more


REQUEST, REPLY = writers.openai(PAIR, [])
ERROR = {"error": {"message": "Slow down.", "type": "rate_limit_error"}}


@pytest.mark.parametrize(
    "failed",
    [
        [{"request": REQUEST, "response": ERROR}],
        [{"request": json.dumps(REQUEST), "response": json.dumps(ERROR)}],
        [{"request": REQUEST, "response": None, "error": "timeout"}],
        [{"request": REQUEST, "response": "Bad gateway", "status_code": 502}],
        [{"request": REQUEST, "response": {"status_code": 429, "body": {"detail": "Slow down."}}}],
        [{"request": REQUEST, "response": {"status": "failed", "output": []}}],
        [{"request": REQUEST, "response": writers.streamed(REPLY)[:-1]}],
        [REQUEST | {"response": {}, "status": "failure", "error_str": "timeout"}],
        [{"prompt": "q", "response": "Too many requests", "status": "429"}],
        [{"custom_id": "1", "body": REQUEST}, {"custom_id": "1", "response": None} | ERROR],
        [{"custom_id": "1", "params": REQUEST}, {"custom_id": "1", "result": {"type": "expired"}}],
    ],
)
def test_a_failed_request_is_counted_and_skipped(rows, failed):
    found, counts = rows(*failed, logged(*PAIR))
    assert ([one.messages for one in found], reasons(counts)) == ([PAIR], {"FAILED": 1})


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"prompt": "q", "answer": "a", "error": "KeyError", "status": "failed"}, PAIR),
        ({"messages": PAIR, "status": "failed"}, PAIR),
        ({"request": REQUEST, "response": "a"}, PAIR),
        ({"request": "q", "response": "a"}, PAIR),
        ({"request": json.dumps(PAIR[:1]), "response": PAIR[1]}, PAIR),
        ({"request": REQUEST, "result": '{"a": 1}'}, [user("q"), assistant('{"a": 1}')]),
        ({"question": "q", "answer": {"value": "a", "aliases": ["b"]}}, PAIR),
        ({"prompt": "q", "level": "error"}, PAIR[:1]),
        ({"request": REQUEST, "response": {"text": "a"}}, PAIR),
        ({"request": REQUEST, "response": None}, PAIR[:1]),
        ({"request": {"prompt": "q"}, "response": {"choices": [{"text": "a", "index": 0}]}}, PAIR),
        ({"input": PAIR[:1], "output": assistant("a")}, PAIR),
        ({"messages": PAIR, "response": REPLY}, PAIR),
        ({"messages": [user("q"), assistant("b")], "response": REPLY}, [PAIR[0], assistant("ba")]),
        ({"conversation": [{"human": "q", "assistant": "a"}]}, PAIR),
        ({"messages": [{"type": "human", "content": "q"}, {"type": "ai", "content": "a"}]}, PAIR),
        ({"messages": [user("q"), assistant(None, refusal="a")]}, PAIR),
        ({"prompt": "q", "chosen": json.dumps(PAIR)}, PAIR),
        ({"prompt": json.dumps(PAIR[:1]), "completion": json.dumps(PAIR[1:])}, PAIR),
        ({"one": {"problem": "q", "solution": "a"}, "two": {"problem": "r"}}, PAIR),
        (
            {
                "gen_ai.input.messages": [
                    {"role": "user", "parts": [{"type": "text", "content": "q"}]}
                ],
                "gen_ai.output.messages": json.dumps([{"role": "assistant", "parts": ["a"]}]),
            },
            PAIR,
        ),
    ],
)
def test_spellings(rows, row, messages):
    assert rows(row)[0][0].messages == messages


@pytest.mark.parametrize(
    "reply",
    [
        {"choices": [{"message": assistant("a"), "finish_reason": "length"}]},
        assistant([{"type": "text", "text": "a"}], stop_reason="max_tokens"),
        {"output": [assistant("a")], "incomplete_details": {"reason": "max_output_tokens"}},
    ],
)
def test_a_reply_that_was_cut_off(rows, reply):
    for row in ({"request": REQUEST, "response": reply}, {"prompt": "q", "response": reply}):
        assert rows(row)[0][0].messages[-1] == assistant("a", finish_reason="length")


def test_the_calls_and_results_of_vercels_sdk(rows):
    made = {"toolCallId": "c", "toolName": "weather", "input": '{"city": "Oslo"}'}
    result = {"type": "tool-result", "toolCallId": "c", "toolName": "weather", "output": "3"}
    called = assistant("", tool_calls=[call() | {"id": "c"}])
    for asked in (json.dumps(PAIR[:1]), {"prompt": "q"}):
        (found,), _ = rows({"input": asked, "output": json.dumps([made])})
        assert found.messages == [user("q"), called]
    turns = [assistant([made | {"type": "tool-call"}]), {"role": "tool", "content": [result]}]
    (found,), _ = rows({"messages": [user("q"), *turns]})
    assert found.messages[1:] == [called, {"role": "tool", "content": "3", "tool_call_id": "c"}]


def test_a_stream_that_repeats_the_name_of_its_call(rows):
    def chunk(piece, ending):
        delta = {"tool_calls": [call(piece) | {"id": "c", "index": 0}]}
        return {"choices": [{"delta": delta, "finish_reason": ending}]}

    (found,), _ = rows({"request": REQUEST, "response": [chunk("{", None), chunk("}", "stop")]})
    assert found.messages[1] == assistant("", tool_calls=[call("{}") | {"id": "c"}])


def test_a_log_saved_as_csv(tmp_path):
    with (tmp_path / "log.csv").open("w", newline="") as file:
        table = [["Time", "Request", "Response", "Status code", "Error"]]
        table += [[1, json.dumps(REQUEST), json.dumps(REPLY), 200, ""]]
        csv.writer(file).writerows([*table, [2, json.dumps(REQUEST), "", 500, "down"]])
    assert [one.messages for one in read(tmp_path / "log.csv")] == [PAIR]


def test_an_id_that_two_batches_use_is_joined_only_where_that_is_sure(rows):
    def batch(question, answer):
        return writers.WRAPPERS["a batch"](*writers.openai([user(question), assistant(answer)], []))

    first, second = batch("q", "a"), batch("r", "b")
    found, _ = rows(*first, *second)
    assert [one.messages for one in found] == [PAIR, [user("r"), assistant("b")]]
    with pytest.raises(InputError, match=r"line 3: the id '1' fits both .*line 1 and .*line 2"):
        rows(first[0], second[0], second[1], first[1])


def learned(found):
    chosen = template()
    runs = [run for one in found for _, run in answers(sequences(chosen, one))]
    return sorted(chosen.tokenizer.decode(run).removesuffix("<|end|>") for run in runs)


TURNS = [m for n in "123" for m in (user(f"q{n}"), assistant(f"a{n}"))]


@pytest.mark.parametrize("order", [(2, 4, 6), (6, 4, 2), (4, 6, 2)])
def test_a_chat_that_is_logged_at_every_turn_is_learned_once(rows, order):
    log = [logged(*TURNS[:end]) for end in order]
    found, counts = rows(*log)
    assert ([one.messages for one in found], reasons(counts)) == ([TURNS], {"RELOGGED": 2})
    assert len(rows(*log, learn_once=False)[0]) == 3
    assert len(rows(*({"messages": TURNS[:end], "ts": end} for end in order))[0]) == 1


def test_branches_and_dropped_reasoning_are_learned_once_too(rows):
    thought = assistant("a1", reasoning_content="why")
    other = [*TURNS[:4], user("q4"), assistant("a4")]
    found, _ = rows(logged(TURNS[0], thought), logged(*TURNS[:4]), logged(*TURNS), logged(*other))
    assert learned(found) == ["<think>\nwhy\n</think>\n\na1", "a2", "a3", "a4"]
    written = 0
    for one in found:
        script = Dialogue("0", one, regenerate=True)
        while not script.finished:
            script.accept(assistant("new"))
            written += 1
    assert written == 4


@pytest.mark.parametrize("wrapper", ["side by side", "flat", "a batch"])
def test_a_request_goes_on_from_the_response_that_it_names(rows, wrapper):
    log = []
    for n in range(3):
        system = {"role": "system", "content": f"s{n}"}
        request, reply = writers.responses([system, *TURNS[2 * n : 2 * n + 2]], [])
        request["previous_response_id"] = f"resp_{n - 1}" if n else None
        log += writers.WRAPPERS[wrapper](request, reply | {"id": f"resp_{n}"})
    assert [one.messages for one in rows(*log)[0]] == [[system, *TURNS]]


def test_a_request_whose_history_is_not_in_the_log_is_skipped(rows):
    found, counts = rows({"input": "q", "output": PAIR[1:], "previous_response_id": "resp_1"})
    assert (found, reasons(counts)) == ([], {"NO_HISTORY": 1})


@pytest.mark.parametrize(
    "marked",
    [
        assistant("bad", loss_scale=0),
        assistant("bad", train_detail=[{"begin_offset": 0, "end_offset": 1, "train": False}]),
        assistant([{"type": "text", "text": "b", "train": False}, {"type": "text", "text": "ad"}]),
        assistant("bad", reasoning_content=[{"type": "text", "text": "r", "weight": 0}]),
        {"role": "tool_call", "content": json.dumps(call()["function"]), "loss": False},
    ],
)
def test_a_turn_that_is_marked_is_context(rows, marked):
    assert learned(rows({"messages": [user("p"), marked, *PAIR]})[0]) == ["a"]


def test_an_answer_that_the_row_rejects_is_skipped_for_that_reason(rows, tmp_path):
    found, _ = rows(*({"messages": PAIR, "label": label} for label in (False, True, 0)))
    counts = prepare(found, template(), 99, tmp_path, Counts()).counts
    assert (counts.conversations, reasons(counts)) == (2, {"UNWANTED": 1})


@pytest.mark.parametrize(
    "switch",
    [
        {"enable_thinking": False},
        {"thinking": {"type": "disabled"}},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"chat_template_kwargs": '{"enable_thinking": false, "messages": [], "tokenize": true}'},
    ],
)
def test_a_rows_thinking_switch_reaches_the_prompt_and_survives_generate(rows, switch):
    ((found,), _), chosen = rows({"messages": PAIR[:1]} | switch), template("drops_old_reasoning")
    served = template("drops_old_reasoning", False).prompt(PAIR[:1])
    script = Dialogue("0", found, regenerate=False)
    assert chosen.prompt(PAIR[:1], None, script.request().options) == served
    script.accept(PAIR[1])
    assert answers(sequences(chosen, rows(script.row())[0][0]))[0][0] == served


@pytest.mark.parametrize("value", [REPLY, PAIR[1:], [{"type": "text", "text": "a"}]])
def test_an_answer_in_json_is_text_unless_the_setting_says_otherwise(rows, value):
    row = {"prompt": "q", "answer": json.dumps(value)}
    (found,), counts = rows(row)
    assert found.messages == [user("q"), assistant(row["answer"])]
    assert "--set data.unpack_json=true" in counts.lines()[1]
    (found,), counts = rows(row, unpack_json=True)
    assert (found.messages, counts.reasons) == (PAIR, {})


def test_a_prompt_in_json_is_messages_unless_the_setting_says_otherwise(rows):
    row = {"prompt": json.dumps(PAIR[:1]), "answer": "a"}
    assert "--set data.unpack_json=false" in rows(row)[1].lines()[1]
    assert rows(row, unpack_json=False)[0][0].messages[0] == user(row["prompt"])


@pytest.mark.parametrize(
    "text",
    [
        "Use `</think>`.",
        "Put it in <think>x</think> tags.",
        "```\n</think>\n```",
        "<think> opens it.",
    ],
)
def test_a_tag_that_is_only_mentioned_is_text(text):
    chosen = template("drops_old_reasoning")
    for given_as, thought in ((text, ""), (f"<think>why</think>{text}", "why")):
        ((_, run),) = answers(sequences(chosen, chat(user("q"), assistant(given_as))))
        assert chosen.tokenizer.decode(run) == f"<think>{thought}</think>{text}<|end|>"


def test_an_unread_column_is_named_once_with_its_setting(cli, tiny_target, tmp_path):
    row = {"id": "a b", "question": "q", "answer": "abc", "solution": "x", "notes": "two words"}
    path = save(tmp_path / "data.jsonl", [row, row, {"question": "q", "Antwort": "a"}])
    for _ in ("tokenised", "from the store"):
        text = cli("data", path, "--target", tiny_target).out
        assert text.count("--set data.columns.answer=solution") == 1
    unread = cli("data", path, "--target", tiny_target, "--json").json["unread"]
    assert {name: one["count"] for name, one in unread.items()} == {
        "solution": 2,
        "notes": 2,
        "antwort": 1,
    }


IDS = template().tokenizer.encode("<|start|>user\nq<|end|>\n<|start|>assistant\nabc<|end|>")
MASK = [0] * (len(IDS) - 4) + [1] * 4


@pytest.mark.parametrize(
    "row",
    [
        {"input_ids": IDS, "loss_mask": MASK, "text": "user\nq\nassistant\nabc"},
        {"input_ids": json.dumps(IDS), "completion_mask": json.dumps(MASK)},
        {"input_ids": IDS, "labels": [i if on else -100 for i, on in zip(IDS, MASK, strict=True)]},
        {"input_ids": [0, *IDS], "assistant_masks": [1, *MASK], "attention_mask": [0, *IDS]},
        {
            "segments": [
                {"label": False, "text": "<|start|>user\nq<|end|>\n<|start|>assistant\n"},
                {"label": True, "text": "abc<|end|>"},
            ]
        },
    ],
)
def test_a_finished_sequence_keeps_its_tokens_and_its_prompt(rows, row, tmp_path):
    (found,), _ = rows(row)
    (copied,), _ = rows(Dialogue("0", found, regenerate=True).row())
    store = prepare([found, copied, chat(*PAIR)], template(), 99, tmp_path, Counts())
    for index in (0, 1):
        assert [part.tolist() for part in store[index]] == [IDS, MASK]
    assert store.duplicates == 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"input_ids": IDS, "loss_mask": MASK[1:]}, "and loss_mask has"),
        ({"input_ids": IDS, "labels": [*IDS[1:], -100]}, "each of the labels"),
        ({"input_ids": IDS, "text": "Something else"}, "the row's text is 'Something else'"),
        ({"input_ids": template().tokenizer.encode("é")[:1] * 40}, "would write with other ids"),
        ({"request": json.dumps(REQUEST)[:30], "response": REPLY}, "request is not valid JSON"),
        ({"request": REQUEST, "response": '{"id": "chatcmpl-1", "cho'}, "reply is not valid JSON"),
        ({"response": "a"}, "data.columns.text=response"),
        ({"request": REQUEST, "response": {"words": "a"}}, "data.columns.answer=PATH"),
    ],
)
def test_refusals_name_the_cause(rows, row, cause, tmp_path):
    with pytest.raises(InputError, match=f"(?s)line 1: .*{cause}"):
        prepare(rows(row)[0], template(), 99, tmp_path, Counts())
