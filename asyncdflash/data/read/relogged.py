"""This module learns each answer only once, where a log repeats a chat at every turn.

An answer is logged again if one row ends with it and another goes on after it. Rows that are
simply the same are separate requests, and all stay.
"""

import functools
import hashlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import orjson
from numpy.typing import NDArray

from asyncdflash.data.read.conversation import Conversation, is_learned
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.fields import nested
from asyncdflash.data.read.thoughts import reasoning_end


def learned_once(
    conversations: Iterable[Conversation],
    again: Callable[[], Iterable[Conversation]],
    counts: Counts,
) -> Iterator[Conversation]:
    """Yield the conversations, with each repeated answer marked as context in all rows but one.

    A row with nothing left to learn is dropped. `again` reads the same data from its start, and is
    called only if the data has a log.
    """
    repeats = functools.cache(lambda: _repeats(again()))
    for number, conversation in enumerate(conversations):
        bounds = [number, number + 1]
        start, end = repeats()[0].searchsorted(bounds) if conversation.logged else (0, 0)
        if start == end:
            yield conversation
            continue
        messages = [*conversation.messages]
        for index in repeats()[1, start:end]:
            messages[index] = messages[index] | {"weight": 0}
        if conversation.unanswered or any(map(is_learned, messages)):
            counts.note(Reason.PARTLY_RELOGGED, conversation.source)
            yield replace(conversation, messages=messages)
        else:
            counts.note(Reason.RELOGGED, conversation.source)


def _repeats(conversations: Iterable[Conversation]) -> NDArray[np.int64]:
    """Return the answers to skip, as [2, N]: ascending conversation numbers, and indices."""
    table = array("q")
    for number, conversation in enumerate(conversations):
        if conversation.logged:
            for key, index, more in _answers(conversation):
                table.extend((key, number, index, more, len(conversation.messages)))
    keys, numbers, indices, whole, sizes = np.array(table, np.int64).reshape(-1, 5).T
    last = indices == sizes - 1
    (again,) = np.isin(keys, np.intersect1d(keys[last], keys[~last])).nonzero()
    # The longest row learns it, unless the client sent the answer back with less than it had.
    ranked = again[np.lexsort((-sizes[again], -whole[again], keys[again]))]
    skipped = np.sort(ranked[1:][keys[ranked[1:]] == keys[ranked[:-1]]])
    return np.stack([numbers[skipped], indices[skipped]])


def _answers(conversation: Conversation) -> Iterator[tuple[int, int, bool]]:
    """Yield for each answer a hash of the chat up to it, its index, and a flag.

    The flag says that the answer has more than its text: reasoning, or the mark that it was cut
    off.

    The hash leaves out what clients drop or reword when they send an answer back, and the system
    turn and tools, which agents change on the way.
    """
    chat = hashlib.blake2b(conversation.entry.to_bytes(4), digest_size=8)
    for index, message in enumerate(conversation.messages):
        if message["role"] == "system":
            continue
        end = reasoning_end(message) if message["role"] == "assistant" else 0
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [[one["name"], repr(nested(one["arguments"]))] for one in functions]
        chat.update(orjson.dumps([message["role"], message["content"][end:].strip(), calls]))
        if is_learned(message):
            more = end or "reasoning_content" in message or message.get("finish_reason") == "length"
            yield int.from_bytes(chat.digest(), signed=True), index, bool(more)
