"""This module tells reasoning inside an answer's text from a mere mention of its tags."""

import re

from asyncdflash.data.read.conversation import Message

OPEN, CLOSE = "<think>", "</think>"

_IN_A_SENTENCE = re.compile(r"""\S[ \t]+\Z|[`'"(\[\u2018\u201c]\Z""")


def reasoning_end(message: Message) -> int:
    """Return how many characters at the start of the content are reasoning, with its tags.

    The rest is plain text, whatever tags it holds.
    """
    content = message["content"]
    if message.get("reasoning_content") or "think>" not in content:
        return 0
    before, closed, after = content.partition(CLOSE)
    if content.lstrip().startswith(OPEN):
        cut = message.get("finish_reason") == "length"
        mentioned = not (closed or cut) and content.lstrip().startswith(f"{OPEN} ")
        return 0 if mentioned else len(before + closed)
    # Where the prompt opens the reasoning, the answer has only the closing tag.
    in_a_sentence = _IN_A_SENTENCE.search(before[-80:]) and not after.startswith("\n\n")
    if not closed or OPEN in before or before.count("```") % 2 or in_a_sentence:
        return 0
    return len(before + closed)
