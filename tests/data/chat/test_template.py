"""The supervised span, and that what precedes it is the serving prompt."""

import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.errors import InputError
from tests.data.chats import CALLS, answers, assistant, call, chat, sequences, template, turns, user
from tests.targets import SMOLLM2, tiny_tokenizer

TOOLS = [{"type": "function", "function": {"name": "weather"}}]
RESULT = {"role": "tool", "content": "cold"}


def served(tokenizer, messages, thinking=None):
    options = {} if thinking is None else {"enable_thinking": thinking}
    return tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def learned(chosen, *messages, tools=None):
    """The text of each supervised run, and the names of the notes."""
    (encoded,) = chosen.encode_batch([chat(*messages, tools=tools)], 10_000)
    runs = answers(draft.arrays() for draft in encoded.sequences)
    return [chosen.tokenizer.decode(run) for _, run in runs], {note.name for note in encoded.notes}


# With pieces of the templates' own text, which fool a search for headers or for the answer.
TEXT = st.lists(st.sampled_from(["a", "é", " ", "\n", "assistant:", "<|end|>", "<|start|>"])).map(
    lambda pieces: "".join(pieces) + "z"
)


@pytest.mark.parametrize(
    ("name", "thinking", "written"),
    [
        ("plain", None, "{}<|end|>"),
        ("tagged", None, "{}<|end|>"),
        ("closes_the_text", None, "{}<|spare|>"),
        ("ends_by_next_header", None, "{}<|start|>"),
        ("drops_old_reasoning", True, "<think></think>{}<|end|>"),
        ("drops_old_reasoning", False, "{}<|end|>"),
        ("opens_reasoning", None, "\n</think>\n\n{}<|end|>"),
        ("prompt_has_more", None, "{}<|end|>"),
        ("channels", None, "(final){}<|spare|>"),
    ],
)
@settings(max_examples=20)
@given(pairs=st.lists(st.tuples(TEXT, TEXT), min_size=1, max_size=3))
def test_each_answer_follows_its_serving_prompt(name, thinking, written, pairs):
    chosen = template(name, thinking)
    messages = [m for question, answer in pairs for m in (user(question), assistant(answer))]
    found = answers(sequences(chosen, chat(*messages)))
    assert [chosen.tokenizer.decode(run) for _, run in found] == [
        written.format(a) for _, a in pairs
    ]
    for number, (before, _) in enumerate(found):
        history = messages[: 2 * number + 1]
        assert before == served(chosen.tokenizer, history, thinking) == chosen.prompt(history)


def test_turns_share_a_sequence_while_the_history_stays_as_served():
    messages = [user("q"), assistant("a"), user("r"), assistant("b")]
    ((tokens, _),) = sequences(template(), chat(*messages))
    assert tokens.tolist() == template().tokenizer.apply_chat_template(messages, return_dict=False)
    assert len(sequences(template("drops_old_reasoning"), chat(*messages))) == 2


@pytest.mark.parametrize(
    "answer", [assistant("a", reasoning_content="why"), assistant("<think>\nwhy\n</think>\n\na")]
)
@pytest.mark.parametrize(
    ("name", "thinking", "written"),
    [
        ("drops_old_reasoning", True, "<think>why</think>a<|end|>"),
        ("drops_old_reasoning", False, "a<|end|>"),
        ("opens_reasoning", None, "why\n</think>\n\na<|end|>"),
        ("plain", None, "<think>\nwhy\n</think>\n\na<|end|>"),
    ],
)
def test_reasoning_is_learned_in_every_turn_unless_thinking_is_off(answer, name, thinking, written):
    chosen, messages = template(name, thinking), [user("q"), answer, user("r"), answer]
    texts, notes = learned(chosen, *messages)
    assert texts == [written, written]
    assert ("REASONING_OFF" in notes) == (thinking is False)
    assert ("REASONING_AS_TEXT" in notes) == (thinking is None and "reasoning_content" in answer)
    first, second = (before for before, _ in answers(sequences(chosen, chat(*messages))))
    assert first == served(chosen.tokenizer, messages[:1], thinking)
    assert second == chosen.prompt(messages[:3])


@pytest.mark.parametrize(
    ("name", "fields", "written"),
    [
        ("plain", {"content": "so far"}, "so far"),
        ("closes_the_text", {"content": "so far"}, "so far"),
        ("drops_old_reasoning", {"content": "<think>so far"}, "<think>so far"),
        ("drops_old_reasoning", {"content": "", "reasoning_content": "so far"}, "<think>so far"),
        ("opens_reasoning", {"content": "so far"}, "so far"),
    ],
)
def test_nothing_closes_an_answer_that_was_cut_off(name, fields, written):
    answer = assistant(**fields, finish_reason="length")
    assert learned(template(name), user("q"), answer) == ([written], {"UNFINISHED"})


@pytest.mark.parametrize(("thinking", "notes"), [(None, {"EMPTY_THOUGHT"}), (False, set())])
def test_an_empty_thinking_block_is_counted(thinking, notes):
    assert learned(template("drops_old_reasoning", thinking), user("q"), assistant("a"))[1] == notes


@pytest.mark.parametrize(("thinking", "written"), [(True, "(why)a<|end|>"), (False, "a<|end|>")])
def test_reasoning_that_a_template_shows_only_before_a_call_keeps_its_marks(thinking, written):
    thought = "{% if m.tool_calls and m.thinking %}({{ m.thinking }}){% endif %}"
    text = turns(
        thought + CALLS + "{{ m.content }}<|end|>", "{% if not enable_thinking %}(){% endif %}"
    )
    chosen = ChatTemplate(tiny_tokenizer(text), thinking)
    assert learned(chosen, user("q"), assistant("a", reasoning_content="why"))[0] == [written]


def test_what_a_template_strips_from_an_answer_is_still_learned():
    texts, _ = learned(template("edits_answers"), user("q"), assistant("why(end)a"))
    assert texts == ["why(end)a<|end|>"]


@pytest.mark.parametrize(("name", "warned"), [("plain", True), ("drops_old_reasoning", False)])
def test_a_thinking_switch_that_does_nothing_is_reported(caplog, name, warned):
    ChatTemplate(template(name).tokenizer, thinking=False)
    assert ("data.thinking has no effect" in caplog.text) == warned


def test_a_template_that_needs_content_parts_gets_them():
    assert learned(template("content_parts"), user("q"), assistant("a"))[0] == ["a<|end|>"]


def test_turns_that_are_only_context():
    messages = [
        assistant("hello"),
        user("q"),
        assistant("bad", weight=0),
        user("q"),
        assistant("a"),
    ]
    assert learned(template(), *messages, user("r")) == (
        ["a<|end|>"],
        {"UNLEARNED_TURN", "LAST_TURNS"},
    )


def test_tools_go_through_a_template_that_knows_them():
    messages = [user("q"), assistant("", tool_calls=[call()]), RESULT, assistant("a")]
    chosen = template("tools")
    assert learned(chosen, *messages, tools=TOOLS) == (
        ["CALL weather city=Oslo<|end|>", "a<|end|>"],
        set(),
    )
    assert chosen.tokenizer.decode(chosen.prompt(messages[:1], TOOLS)).startswith("TOOL weather")


@pytest.mark.parametrize(
    ("name", "arguments"), [("plain", "{}"), ("alternates", "{}"), ("tools", "{")]
)
def test_tools_become_text_where_the_template_cannot_express_them(name, arguments):
    chosen = template(name)
    messages = [user("q"), assistant("", tool_calls=[call(arguments)]), RESULT, RESULT]
    texts, notes = learned(chosen, *messages, assistant("a"), tools=TOOLS)
    assert texts[0].startswith('<tool_call>\n{"name": "weather", "arguments": ')
    assert "TOOLS_AS_TEXT" in notes
    before, _ = answers(sequences(chosen, chat(*messages, assistant("a"), tools=TOOLS)))[-1]
    assert before == chosen.prompt(messages, TOOLS)
    text = chosen.tokenizer.decode(before)
    assert "<tools>" in text
    assert text.count("<tool_response>\ncold") == 2


def test_text_beside_a_call_is_never_lost_silently():
    answer = assistant("wait", tool_calls=[call("{}")])
    assert learned(template("calls_alone"), user("q"), answer)[1] == {"TEXT_BESIDE_CALL"}
    assert learned(
        template("text_or_reasoning"), user("q"), answer | {"reasoning_content": "r"}
    ) == (
        ["r\n\nwaitCALL weather<|end|>"],
        {"TEXT_AS_REASONING"},
    )


def test_a_system_turn_joins_the_users_where_there_is_none():
    chosen = template("alternates")
    prompt = chosen.prompt([{"role": "system", "content": "s"}, user("q")])
    assert prompt == served(chosen.tokenizer, [user("s\n\nq")])


def test_a_token_never_spans_the_prompt_and_the_answer():
    symbols = ["<|start|>", "<|end|>", "▁", *"0:abeinqrstu", ":a"]
    core = Tokenizer(models.BPE({symbol: i for i, symbol in enumerate(symbols)}, [(":", "a")]))
    core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    core.add_special_tokens(symbols[:2])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=turns("{{ m.content }}<|end|>")
    )
    ((before, run),) = answers(sequences(ChatTemplate(tokenizer), chat(user("q"), assistant("ab"))))
    assert before == served(tokenizer, [user("q")])
    assert tokenizer.convert_ids_to_tokens(run) == ["a", "b", "<|end|>"]


def test_only_plain_text_works_with_no_chat_template():
    bare = ChatTemplate(tiny_tokenizer(None))
    ((tokens, supervised),) = sequences(bare, Conversation([], "test", text="abc"))
    assert (bare.tokenizer.decode(tokens), supervised.tolist()) == ("abc", [False, True, True])
    with pytest.raises(InputError, match="has no chat template"):
        bare.prompt([user("q")])
    with pytest.raises(InputError, match="has no chat template"):
        sequences(bare, chat(user("q"), assistant("a")))


@pytest.mark.hub
def test_a_real_tokenizer_and_template():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    messages = [user("Hi"), assistant("\nHello there"), user("Again"), assistant("Là-bas.")]
    found = answers(sequences(ChatTemplate(tokenizer), chat(*messages)))
    assert [before for before, _ in found] == [served(tokenizer, messages[:n]) for n in (1, 3)]
    texts = [tokenizer.decode(run) for _, run in found]
    assert texts == ["\nHello there<|im_end|>", "Là-bas.<|im_end|>"]
