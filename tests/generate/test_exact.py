"""What is learned is what was written: the ids, the sampling and the stop."""

import shutil

import orjson
import pytest
import torch

from asyncdflash.config import GenerateConfig, TargetConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import with_ids
from asyncdflash.generate.batched import complete, penalised, probabilities, tally
from asyncdflash.generate.prompts import stop_tokens
from asyncdflash.model.target.pretrained import load_model
from tests.data import chats
from tests.generate.rows import chat, read_rows, write_rows
from tests.targets import save_letter_target, tiny_tokenizer

ROWS = [{"prompt": f"Question {n}"} for n in range(5)] + [chat("user: One", "user: Two")]


@pytest.fixture
def write(cli, tiny_target, tmp_path):
    def call(*settings, target=tiny_target, out="out.jsonl"):
        pairs = ["generate.max_new_tokens=24", "workers.targets=cpu", *settings]
        data = write_rows(tmp_path / "data.jsonl", ROWS)
        places = "--target", target, "--data", data, "--out", tmp_path / out
        return cli("generate", *places, *(f"--set={pair}" for pair in pairs), "--json")

    return call


def changed(target, folder, **generation):
    copy = shutil.copytree(target, folder / "changed")
    (copy / "generation_config.json").write_bytes(orjson.dumps(generation))
    return copy


def ids_of(row):
    return [answer["ids"] for answer in row["answer_tokens"]["answers"]]


def test_the_ids_are_learned_unless_the_text_or_the_tokenizer_differs(
    cli, write, tiny_target, tmp_path
):
    def counted(rows, target=tiny_target):
        path = write_rows(tmp_path / "copy.jsonl", rows)
        found = cli("data", path, "--target", target, "--json").json
        assert not found["unread"]
        ids = {key: one["count"] for key, one in found["reasons"].items() if key.startswith("ids")}
        return found["supervised_tokens"], ids

    tokens, rows = write().json["tokens"], read_rows(tmp_path / "out.jsonl")
    assert counted(rows) == (tokens, {})
    from_text, _ = counted([{"messages": row["messages"]} for row in rows])
    assert from_text != tokens

    other = shutil.copytree(tiny_target, tmp_path / "other")
    tokenizer = tiny_tokenizer()
    tokenizer.add_tokens(["never written"])
    tokenizer.save_pretrained(other)
    assert counted(rows, other) == (from_text, {"ids_unfit": 6})

    rows[0]["messages"][1] = {"role": "assistant", "content": "Edited"}
    assert counted(rows) == (tokens - len(ids_of(rows[0])[0]) + 7, {"ids_edited": 1})


def test_each_answer_follows_the_prompt_that_it_was_written_for(write, tmp_path):
    write()
    template, (*_, conversation) = chats.template(), chats.read(tmp_path / "out.jsonl")
    wide = ChatTemplate(template.tokenizer, vocab_size=264)
    prompts = [template.prompt(conversation.messages[:turn]) for turn in (1, 3)]
    expected = zip(prompts, ids_of(read_rows(tmp_path / "out.jsonl")[-1]), strict=True)
    assert chats.answers(chats.sequences(wide, conversation)) == [*expected]


def test_a_servers_ids_must_spell_the_text():
    template, encode = chats.template(), tiny_tokenizer().encode
    for ids, learned in ([3, *encode("ab")], [3, *encode("ab")]), ([70, 71], [*encode("ab"), 2]):
        answer = with_ids(chats.assistant("ab"), ids, None)
        found = chats.answers(chats.sequences(template, chats.chat(chats.user("q"), answer)))
        assert found[0][1] == learned


@pytest.mark.parametrize(("thinking", "exact"), [(None, True), (False, True), (True, False)])
def test_ids_are_learned_in_the_mode_that_wrote_them(thinking, exact):
    template, ids = (
        chats.template("drops_old_reasoning", thinking),
        [*tiny_tokenizer().encode("a"), 3],
    )
    conversation = chats.chat(chats.user("q"), with_ids(chats.assistant("a"), ids, False))
    ((prompt, learned),) = chats.answers(chats.sequences(template, conversation))
    assert (learned == ids, template.tokenizer.decode(prompt).endswith("</think>")) == (
        exact,
        exact,
    )


@pytest.mark.parametrize("text", ["a<|end|>", "<think>\n\n</think>\n\na<|end|>", "call<|spare|>"])
def test_a_template_adds_nothing_to_the_ids_and_takes_nothing(text):
    """It would add an empty thinking block, drop the target's own, or swap the stop token."""
    template, ids = chats.template("drops_old_reasoning"), tiny_tokenizer().encode(text)
    content = text.partition("<|")[0].rpartition("\n")[2]
    conversation = chats.chat(chats.user("q"), with_ids(chats.assistant(content), ids, None))
    prompt = template.prompt([chats.user("q")])
    assert chats.answers(chats.sequences(template, conversation)) == [(prompt, ids)]


def test_answers_stop_at_the_templates_end_of_turn(write, tmp_path):
    target = save_letter_target(tmp_path / "letters", stops=True)
    write(target=target, out="before.jsonl")
    tuned, tokenizer = changed(target, tmp_path, eos_token_id=3), tiny_tokenizer()
    tokenizer.eos_token = "<|spare|>"
    tokenizer.save_pretrained(tuned)
    assert "also stop at <|end|>" in write(target=tuned).err
    written = [*map(ids_of, read_rows(tmp_path / "out.jsonl"))]
    assert written == [*map(ids_of, read_rows(tmp_path / "before.jsonl"))]
    assert any(ids[-1] == 2 for row in written for ids in row)


def test_a_tool_calls_own_end_token_stops_an_answer():
    ends = "{% if m.tool_calls %}<|spare|>{% else %}<|end|>{% endif %}"
    tokenizer = tiny_tokenizer(chats.turns("{{ m.content }}" + chats.CALLS + ends))
    assert stop_tokens(None, tokenizer) == [2, 3]


def test_the_targets_penalty_applies_as_in_transformers(write, tiny_target, tmp_path):
    target = changed(tiny_target, tmp_path, eos_token_id=2, repetition_penalty=1.8, top_k=5)
    assert "taking repetition_penalty = 1.8 from" in " ".join(write(target=target).err.split())
    write("generate.repetition_penalty=1", target=target, out="off.jsonl")
    rows, model = (
        read_rows(tmp_path / "out.jsonl"),
        load_model(TargetConfig(model=str(target)), "cpu"),
    )
    assert rows != read_rows(tmp_path / "off.jsonl")
    for row in rows[:5]:
        prompt = chats.template().prompt(row["messages"][:1])
        expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)
        assert ids_of(row) == [expected[0, len(prompt) :].tolist()]


def test_a_penalty_allows_a_pass_in_which_every_row_still_reads_its_prompt(tiny_target):
    model = load_model(TargetConfig(model=str(tiny_target)), "cpu")
    options, prompts = GenerateConfig(max_new_tokens=2, repetition_penalty=2), [[5], [6] * 9]
    alone = [complete(model, [prompt], [], options, [0])[0] for prompt in prompts]
    assert complete(model, prompts, [], options, [0, 0]) == alone


def test_min_p_and_the_penalties_by_count():
    logits = torch.tensor([[0.5, 0.3, 0.15, 0.05]]).log()
    chances = probabilities(logits, GenerateConfig(temperature=1, min_p=0.4))
    assert chances[0].tolist() == pytest.approx([0.625, 0.375, 0, 0])
    options = GenerateConfig(presence_penalty=1, frequency_penalty=0.25)
    lowered = logits - penalised(logits, [tally([0], [1, 2, 2])], options)
    assert lowered[0].tolist() == pytest.approx([0, 1.25, 1.5, 0])
