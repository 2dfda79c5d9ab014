"""The model-written files in `cases/`, each of which stands for a kind of misreading."""

import json
from pathlib import Path

import pytest
import transformers

from asyncdflash.base.errors import InputError
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.store.tokenise import prepare
from asyncdflash.generate.dialogue import Dialogue
from tests.data.chats import answers, assistant, read, reasons, sequences, template, user
from tests.targets import SMOLLM2

SYSTEM = {"role": "system", "content": "Answer as a harbour master."}
ASKED, NOON = user("Is the lock open?"), assistant("It opens at noon.")
LEITH = user("When is high tide in Leith?")


def case(*names, counts=None):
    return read(*(Path(__file__).parent / "cases" / f"{n}.jsonl" for n in names), counts=counts)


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
    assert reasons(store.counts) == {"MARKER": 1}


def test_token_rows_are_refused_by_another_tokenizer(tmp_path):
    with pytest.raises(InputError, match="line 1: the token ids do not fit the tokenizer"):
        prepare(case("token_rows"), template(), 99, tmp_path, Counts())
