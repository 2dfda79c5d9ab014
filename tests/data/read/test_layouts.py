import json

import pytest

from asyncdflash.data.read.counts import Counts
from asyncdflash.errors import InputError
from tests.data.chats import assistant, call, read, reasons, save, user

PAIR = [user("q"), assistant("a")]
SYSTEM = {"role": "system", "content": "s"}
THOUGHT = [user("q"), assistant("a", reasoning_content="r")]
CUT = [user("q"), assistant("a", finish_reason="length")]
RESULT = {"role": "tool", "content": '{"degrees": 3}'}
USED = [user("q"), assistant("", tool_calls=[call()]), RESULT]
FUNCTION = {"name": "weather", "arguments": {"city": "Oslo"}}


def said(*turns):
    return {"conversations": [{"from": who, "value": what} for who, what in turns]}


@pytest.fixture
def one(tmp_path):
    return lambda row, **options: read(save(tmp_path / "data.jsonl", [row]), **options)[0]


@pytest.mark.parametrize(
    ("row", "messages"),
    [
        ({"messages": [SYSTEM, *PAIR, *PAIR]}, [SYSTEM, *PAIR, *PAIR]),
        (said(("System", "s"), ("Human", "q"), ("GPT", "a")), [SYSTEM, *PAIR]),
        ({"conversations": {"from": ["human", "gpt"], "value": ["q", "a"]}}, PAIR),
        ({"dialog": ["q", "a"]}, PAIR),
        ({"instruction": "q", "input": "", "output": "a", "text": "the two, formatted"}, PAIR),
        ({"instruction": "q", "input": "i", "output": "a"}, [user("q\n\ni"), assistant("a")]),
        ({"input": "q", "output": "a", "history": [["q", "a"]]}, PAIR * 2),
        ({"prompt": [SYSTEM, user("q")], "completion": [assistant("a")]}, [SYSTEM, *PAIR]),
        ({"prompt": "q", "chosen": PAIR, "rejected": []}, PAIR),
        ({"messages": [user("q")], "response": "a"}, PAIR),
        ({"System Prompt": "s", "question": "q", "response": "a"}, [SYSTEM, *PAIR]),
        ({"question": "q", "answer": 0}, [user("q"), assistant("0")]),
        ({"question": "q", "answer": float("nan")}, [user("q")]),
        ({"turns": ["q", "r"]}, [user("q"), user("r")]),
        ({"prompt": "q", "reasoning": "r", "answer": "a"}, THOUGHT),
        ({"messages": [user("q"), assistant("a", thinking="r", tool_calls=None)]}, THOUGHT),
        (
            {"messages": [user("q"), assistant([{"type": "thinking", "thinking": "r"}, "a"])]},
            THOUGHT,
        ),
        ({"messages": CUT}, CUT),
        ({"prompt": "q", "completion": "a", "finish_reason": "length"}, CUT),
        ({"messages": [user(json.dumps([{"type": "text", "text": "q"}])), assistant("a")]}, PAIR),
        ({"messages": [user("q"), assistant(None, tool_calls=json.dumps([call()])), RESULT]}, USED),
        ({"messages": [user("q"), assistant(None, function_call=FUNCTION), RESULT]}, USED),
        (
            said(
                ("human", "q"),
                ("function_call", json.dumps(FUNCTION)),
                ("observation", {"degrees": 3}),
            ),
            USED,
        ),
        (
            {
                "messages": [
                    user("q"),
                    assistant([{"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}}]),
                    user([{"type": "tool_result", "content": RESULT["content"]}]),
                ]
            },
            USED,
        ),
    ],
)
def test_layout(one, row, messages):
    assert one(row).messages == messages


def test_tools_in_any_spelling(one):
    function = {"name": "f", "parameters": {"type": "object"}}
    tools = [{"type": "function", "function": function}]
    for given in (
        tools,
        json.dumps([function]),
        [{"name": "f", "input_schema": '{"type":"object"}'}],
    ):
        assert one({"messages": PAIR, "tools": given}).tools == tools


def test_media_is_left_out_and_counted(one):
    counts = Counts()
    parts = [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": "q"}]
    assert (
        one({"messages": [user(parts), assistant("a")]}, counts=counts, images=False).messages
        == PAIR
    )
    assert reasons(counts) == {"MEDIA": 1}


def test_empty_rows_are_counted(tmp_path):
    counts, rows = Counts(), [{}, {"text": ""}, {"messages": []}, {"messages": [SYSTEM]}]
    assert read(save(tmp_path / "data.jsonl", rows), counts=counts) == []
    assert reasons(counts) == {"EMPTY_ROW": 4}


def test_named_columns_win(one):
    row = {"Frage": "q", "Antwort": "a", "messages": PAIR * 2, "input": "x", "output": "y"}
    assert one(row, columns={"prompt": "frage", "completion": "Antwort"}).messages == PAIR
    assert one(row, columns={"text": "Frage"}).text == "q"
    with pytest.raises(InputError, match=r"data\.columns\.answer: no row has a column 'antwrt'"):
        one(row, columns={"prompt": "Frage", "answer": "antwrt"})
    with pytest.raises(InputError, match=r"unknown key data\.columns\.Frage"):
        one(row, columns={"Frage": "prompt"})
