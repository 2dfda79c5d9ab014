"""A long chat gives the tokens that each of its turns gives alone, for linear work."""

import random

import pytest

from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.chat.template import ChatTemplate
from tests.data.chats import TEMPLATES, answers, assistant, call, chat, sequences, turns, user
from tests.targets import tiny_tokenizer

# These look alike over two turns, and differ over many.
FAR_REACHING = {
    "numbers_turns": turns("{{ loop.index }} {{ m.content }}<|end|>"),
    "shortens_old_turns": turns("{{ m.content if loop.revindex < 7 else '...' }}<|end|>"),
    "counts_in_the_prompt": turns("{{ m.content }}<|end|>", "{{ '!' if messages | length > 9 }}"),
}


def long_chat(exchanges, seed=0):
    chance, messages = random.Random(seed), [user("Begin.")]
    for number in range(exchanges):
        text = chance.choice(["", "", "", "b"]) + f"answer {number}"
        answer = assistant(text, **chance.choice([{}] * 6 + [{"reasoning_content": "why"}]))
        if chance.random() < 0.3:
            messages += [answer | {"tool_calls": [call()]}, {"role": "tool", "content": "cold"}]
        else:
            messages += [answer | {"weight": int(chance.random() < 0.9)}, user(f"next {number}")]
    return messages


@pytest.mark.parametrize("name", [*TEMPLATES, *FAR_REACHING])
def test_each_turn_has_the_tokens_that_it_has_alone(name):
    tokenizer = tiny_tokenizer((TEMPLATES | FAR_REACHING)[name])
    tokenizer.add_tokens([":b", "\nb"])  # These span the seam between a prompt and its answer.
    chosen, messages = ChatTemplate(tokenizer), long_chat(14)
    alone = []
    for message in messages:
        if message["role"] == "assistant" and message.get("weight") != 0:
            context = [m if m is message else m | {"weight": 0} for m in messages]
            alone += answers(sequences(chosen, chat(*context)))
    assert answers(sequences(chosen, chat(*messages))) == alone


def test_the_work_grows_in_proportion_to_the_chat(monkeypatch):
    chosen, render, work = ChatTemplate(tiny_tokenizer(TEMPLATES["complete"])), Dialect.render, {}
    tokenise = chosen._tokenise

    def rendering(self, messages, *more, **options):
        work[size][0] += len(messages)
        return render(self, messages, *more, **options)

    def tokenising(texts, *more):
        work[size][1] += sum(map(len, set(texts)))
        return tokenise(texts, *more)

    sequences(chosen, chat(*long_chat(20)))  # The template's own probes are made once.
    monkeypatch.setattr(Dialect, "render", rendering)
    monkeypatch.setattr(chosen, "_tokenise", tokenising)
    for size in (20, 200):
        work[size] = [0, 0]
        assert len(sequences(chosen, chat(*long_chat(size)))) == 1
    assert all(long < 15 * short for short, long in zip(work[20], work[200], strict=True))
