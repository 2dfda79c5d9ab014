"""Messages, files, and chat templates that each have one habit of a real family."""

import json
import sys
from functools import cache

from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from tests.targets import CHAT_TEMPLATE, tiny_tokenizer


def turns(body, prompt="", after=""):
    """A template that writes `body` for each message `m`."""
    return (
        "{% for m in messages %}<|start|>{{ m.role }}:" + body + "{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant:" + prompt + "{% else %}" + after
        + "{% endif %}"
    )  # fmt: skip


LAST_ANSWER = "{% if loop.last and m.role == 'assistant' %}"
THOUGHT = LAST_ANSWER + "<think>{{ m.reasoning_content }}</think>{% endif %}"
CALLS = (
    "{% for c in m.tool_calls %}CALL {{ c.function.name }}"
    "{% for k, v in c.function.arguments.items() %} {{ k }}={{ v }}{% endfor %}{% endfor %}"
)
TEMPLATES = {
    "plain": CHAT_TEMPLATE,
    "tagged": turns("{% generation %}{{ m.content }}<|end|>{% endgeneration %}"),
    "closes_the_text": turns("{{ m.content }}<|spare|>", after="<|end|>"),
    "ends_by_next_header": turns("{{ m.content }}"),
    "drops_old_reasoning": turns(
        THOUGHT + "{{ m.content }}<|end|>",
        "{% if enable_thinking is false %}<think></think>{% endif %}",
    ),
    "opens_reasoning": turns("{{ m.content.split('</think>')[-1] }}<|end|>", "<think>"),
    "prompt_has_more": turns("{{ m.content }}<|end|>", "(quiet)"),
    "edits_answers": turns("{{ m.content.split('(end)')[-1] }}<|end|>"),
    "channels": turns(
        "{% if m.role == 'assistant' %}(final){% endif %}{{ m.content }}"
        "{% if m.role == 'assistant' and add_generation_prompt %}(history){% endif %}"
        + LAST_ANSWER
        + "<|spare|>{% else %}<|end|>{% endif %}"
    ),
    "alternates": turns(
        "{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
        "{{ raise_exception('roles must alternate') }}{% endif %}{{ m.content }}<|end|>"
    ),
    "content_parts": turns("{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>"),
    "tools": "{% for t in tools or [] %}TOOL {{ t.function.name }}{% endfor %}"
    + turns("{{ m.content }}" + CALLS + "<|end|>"),
    "complete": "{{ tools | tojson }}"
    + turns("({{ m.reasoning_content }}){{ m.content }}" + CALLS + "<|end|>"),
    "calls_alone": turns(
        "{% if m.tool_calls %}" + CALLS + "{% else %}{{ m.content }}{% endif %}<|end|>"
    ),
    "text_or_reasoning": turns(
        "{% if m.tool_calls and m.content and m.thinking %}{{ raise_exception('both') }}{% endif %}"
        "{{ m.thinking }}{{ m.content }}" + CALLS + "<|end|>"
    ),
}


@cache
def template(name="plain", thinking=None):
    return ChatTemplate(tiny_tokenizer(TEMPLATES[name]), thinking)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments='{"city": "Oslo"}'):
    return {"type": "function", "function": {"name": "weather", "arguments": arguments}}


def chat(*messages, tools=None):
    return Conversation(list(messages), "test, line 1", tools)


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(path, rows):
    path.write_bytes(jsonl(rows).encode())
    return path


def read(*paths, counts=None, **options):
    data = DataConfig(paths=[str(path) for path in paths], **options)
    return list(read_conversations(data, counts or Counts()))


def answers(sequences):
    """For each supervised run, the tokens before it and its own."""
    found = []
    for tokens, supervised in sequences:
        edges = [False, *supervised.tolist(), False]
        changes = [i for i in range(len(edges) - 1) if edges[i] != edges[i + 1]]
        for start, end in zip(changes[::2], changes[1::2], strict=True):
            found.append((tokens[:start].tolist(), tokens[start:end].tolist()))
    return found


def reasons(counts):
    return {reason.name: tally.count for reason, tally in counts.reasons.items()}


def sequences(chosen, conversation):
    """Each as its tokens, and which of them are supervised."""
    (encoded,) = chosen.encode_batch([conversation], sys.maxsize)
    assert not encoded.refusal
    return [sequence.arrays() for sequence in encoded.sequences]
