"""The model-written files in `cases/`, each of which stands for a kind of misreading."""

import json
from pathlib import Path

import pytest
import transformers

from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.store.tokenise import prepare
from asyncdflash.errors import InputError
from asyncdflash.generate.dialogue import Dialogue
from tests.data.chats import answers, assistant, read, reasons, sequences, template, user
from tests.targets import SMOLLM2, tiny_tokenizer

CASES = Path(__file__).parent / "cases"
SYSTEM = {"role": "system", "content": "Answer as a harbour master."}
ASKED, NOON = user("Is the lock open?"), assistant("It opens at noon.")
LEITH = user("When is high tide in Leith?")


def case(*names, **options):
    return read(*(next(CASES.glob(f"{name}.*")) for name in names), **options)


def calling(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}


def tool(name, argument, kind):
    properties = {argument: {"type": kind, "description": argument}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    function = {"name": name, "description": f"Run {name}.", "parameters": parameters}
    return {"type": "function", "function": function}


def result(text, **more):
    return {"role": "tool", "content": text, **more}


def learned(conversation, name="plain"):
    chosen = template(name)
    return [chosen.tokenizer.decode(run) for _, run in answers(sequences(chosen, conversation))]


TIDE, LAMP = tool("tide", "port", "string"), tool("lamp", "level", "integer")
CALL = calling("tide", port="Leith")
AS_SENT = {
    "id": "c1",
    "type": "function",
    "function": {"name": "tide", "arguments": '{"port":"Leith"}'},
}
PORTS = {
    "type": "function",
    "function": {
        "name": "tide",
        "description": "Gives the next high tide.",
        "parameters": {"type": "object", "properties": {"port": {"type": "string"}}},
    },
}
EXPECTED = {
    "gateway_logs": (None, [[SYSTEM, ASKED, NOON]] * 3),
    "batch_request": (None, [[ASKED]]),
    "batch_request batch_result": (None, [[ASKED, NOON]]),
    "batch_result batch_request": (None, [[ASKED, NOON]]),
    "responses_plain": (None, [[SYSTEM, ASKED, NOON]]),
    "responses_reasoning": (None, [[ASKED, NOON | {"reasoning_content": "The log says noon."}]]),
    "responses_call": (
        [TIDE],
        [
            [
                LEITH,
                assistant("", tool_calls=[AS_SENT]),
                result("06:10", tool_call_id="c1"),
                assistant("High tide is at 06:10."),
            ]
        ],
    ),
    "split_turn": (
        [TIDE],
        [
            [
                user("When is high tide in Leith and in Oban?"),
                assistant("I will look both up.", tool_calls=[CALL, calling("tide", port="Oban")]),
                result("06:10"),
                result("07:45"),
                assistant("Leith at 06:10, Oban at 07:45."),
            ]
        ],
    ),
    "call_as_part": (
        [TIDE],
        [
            [
                LEITH,
                assistant("", reasoning_content="I need the table.", tool_calls=[CALL]),
                result("06:10"),
                assistant("High tide is at 06:10.", reasoning_content="It says 06:10."),
            ]
        ],
    ),
    "null_padded_tools": (
        [TIDE, LAMP],
        [
            [user("Tide in Leith?"), assistant("", tool_calls=[CALL])],
            [user("Dim it to three."), assistant("", tool_calls=[calling("lamp", level=3)])],
        ],
    ),
    "user_id": (None, [[user("Why is ice slippery?"), assistant("A film of water.")]]),
    "ollama": (None, [[user("Why?"), assistant("Because of water.", finish_reason="length")]]),
    "schemas_as_tool_turns": (
        [PORTS],
        [[user("Which ports do you know?"), assistant("Name any port and I will look it up.")]],
    ),
    "webui_reasoning": (
        None,
        [
            [
                {"role": "system", "content": "Answer like a teacher."},
                user("Is 91 prime?"),
                assistant(
                    "No, it is 7 times 13.", reasoning_content="7 times 13 is 91.\nSo it isn't."
                ),
            ]
        ],
    ),
    "bedrock_invoke": (
        [PORTS],
        [
            [
                user("When is high tide at Brill?"),
                assistant(
                    "I will look.", tool_calls=[{"id": "u1"} | calling("tide", port="Brill")]
                ),
            ]
        ],
    ),
    "gemini_tuning": (
        None,
        [
            [
                {"role": "system", "content": "You are a gardener."},
                user("When do I sow peas?"),
                assistant("In early spring."),
            ]
        ],
    ),
    "input_and_context": (
        None,
        [
            [
                user(
                    "Answer from the notice.\n\nIs the lock open?\n\n"
                    "Notice: the lock opens at noon."
                ),
                NOON,
            ]
        ],
    ),
}


@pytest.mark.parametrize("names", EXPECTED)
def test_the_conversations(names):
    tools, expected = EXPECTED[names]
    counts = Counts()
    found = case(*names.split(), counts=counts)
    assert [one.messages for one in found] == expected
    assert all(one.tools == tools for one in found)
    assert (counts.skipped, counts.unread) == (0, {})


def test_an_agents_trajectory_is_its_history_once():
    (conversation,) = case("steps_with_history")
    assert not conversation.unanswered
    assert learned(conversation, "tools") == [
        "First I list the files.CALL sh line=ls<|end|>",
        "Now I read the clock.CALL sh line=cat clock.py<|end|>",
    ]


def test_an_answer_gives_way_to_no_row_that_puts_more_before_it(tmp_path):
    store = prepare(case("growing_system"), template(), 400, tmp_path, Counts())
    runs = [template().tokenizer.decode(run) for _, run in answers(store)]
    assert runs == ["Page 1 is about tides.<|end|>", "Page 2 is about tides.<|end|>"]


def test_the_lines_of_a_text_are_prompts_if_answers_are_to_be_written():
    lines = (CASES / "prompts.txt").read_text().splitlines()
    assert [one.messages for one in case("prompts", regenerate=True)] == [[user(q)] for q in lines]
    assert [one.text for one in case("prompts")] == lines


@pytest.mark.parametrize(
    ("thinking", "block", "counted"),
    [(None, "<think>\n\n</think>\n\n", {"EMPTY_THOUGHT": 1}), (False, "", {})],
)
def test_an_empty_thought_is_counted_or_removed(thinking, block, counted, tmp_path, caplog):
    text = (CASES / "empty_thought.jinja").read_text().replace("im_start", "start")
    chosen = ChatTemplate(tiny_tokenizer(text.replace("im_end", "end")), thinking)
    store = prepare(case("user_id"), chosen, 99, tmp_path, Counts())
    ((_, run),) = answers(store)
    assert chosen.tokenizer.decode(run) == f"{block}A film of water.<|end|>"
    assert reasons(store.counts) == counted
    assert "has no effect" not in caplog.text


def test_a_column_beside_a_lone_question_is_offered_as_its_answer():
    (asked,) = case("question_and_query", counts=(counts := Counts()))
    assert asked.messages == [user("How many boats are moored?")]
    assert counts.lines()[1].endswith("--set data.columns.answer=query")
    (answered,) = case("question_and_query", columns={"answer": "query"})
    assert answered.messages[1] == assistant("SELECT count(*) FROM boats WHERE moored")


def test_results_alone_ask_for_their_requests():
    with pytest.raises(InputError, match="line 1: the row is a reply with no request"):
        case("batch_result")


def test_rewriting_a_split_turn_keeps_its_calls():
    (conversation,) = case("split_turn")
    assert (
        Dialogue("0", conversation, regenerate=True).request().messages == conversation.messages[:4]
    )


def test_not_to_learn():
    assert [learned(one) for one in case("not_to_learn")] == [["Seven is prime.<|end|>"]] * 4


def test_reasoning_flag():
    off, on = case("reasoning_flag")
    assert learned(off, "drops_old_reasoning") == ["It opens at noon.<|end|>"]
    assert learned(on, "drops_old_reasoning") == [
        "<think>The log says noon.</think>Yes, until noon.<|end|>"
    ]


@pytest.mark.parametrize("thinking", [None, True])
def test_row_thinking_off(thinking):
    chosen, (conversation,) = template("drops_old_reasoning", thinking), case("row_thinking_off")
    ((before, run),) = answers(sequences(chosen, conversation))
    assert before == chosen.tokenizer.apply_chat_template(
        [ASKED], add_generation_prompt=True, return_dict=False, enable_thinking=False
    )
    assert chosen.tokenizer.decode(run) == "It opens at noon.<|end|>"


@pytest.mark.parametrize("regenerate", [False, True])
def test_ends_on_question(regenerate):
    (conversation,) = case("ends_on_question")
    script = Dialogue("0", conversation, regenerate)
    while not script.finished:
        script.accept(assistant("New."))
    texts = [message["content"] for message in script.row()["messages"]]
    assert texts[1:] == [
        "New." if regenerate else "It is 4.",
        "What is the capital of Peru?",
        "New.",
    ]


@pytest.mark.parametrize("name", ["plain", "drops_old_reasoning", "opens_reasoning"])
def test_text_stays_text(name):
    path = Path(__file__).parent / "cases/text_stays_text.jsonl"
    rows = map(json.loads, path.read_text().splitlines())
    lead = {"drops_old_reasoning": "<think></think>", "opens_reasoning": "\n</think>\n\n"}
    for row, conversation in zip(rows, case("text_stays_text"), strict=True):
        assert conversation.messages[0] == user(row["prompt"])
        assert learned(conversation, name) == [lead.get(name, "") + row["answer"] + "<|end|>"]


@pytest.mark.hub
def test_token_rows_and_markers_with_their_own_tokenizer(tmp_path):
    chosen = ChatTemplate(transformers.AutoTokenizer.from_pretrained(SMOLLM2))
    (row,) = case("token_rows")
    ((tokens, supervised),) = prepare([row], chosen, 99, tmp_path, Counts())
    assert tokens.tolist() == row.pieces.values
    assert chosen.tokenizer.decode(tokens[supervised]) == "It opens at noon.<|im_end|>"
    assert supervised.sum() == 6

    store = prepare(case("text_stays_text"), chosen, 999, tmp_path, Counts())
    tokens, supervised = store[2]
    assert tokens[supervised].tolist().count(chosen.tokenizer.eos_token_id) == 2
    assert reasons(store.counts) == {"MARKER": 1, "TAG_AS_TEXT": 1}


def test_token_rows_are_refused_by_another_tokenizer(tmp_path):
    with pytest.raises(InputError, match="line 1: the token ids do not fit the tokenizer"):
        prepare(case("token_rows"), template(), 99, tmp_path, Counts())
