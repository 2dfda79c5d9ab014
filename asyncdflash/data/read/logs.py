"""This module handles the rows of a log that belong together: halves, sequels and repeats."""

import functools
import hashlib
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
import orjson
from numpy.typing import NDArray

from asyncdflash.data.read.assemble import Reading
from asyncdflash.data.read.conversation import Conversation, Message, is_learned, reasoning_end
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.layouts import OF_THE_REPLY
from asyncdflash.data.read.row import Malformed, nested

_REMEMBERED = 4096  # responses


def with_halves_joined(rows: Iterable[Reading]) -> Iterator[Reading]:
    """Yield the rows, with each request joined to the reply in another row that has its id.

    A half waits in memory for the other. Those that find none come last, in their order.
    """
    waiting: defaultdict[tuple[str, bool], list[Reading]] = defaultdict(list)
    for row in rows:
        name, asks = str(row.first("batch")), bool(row.plan.main)
        answered = "batch" in row.values and bool(row.first("answer") or row.failed)
        if "batch" not in row.values or asks == answered or (asks and not row.plan.wrapped):
            yield row
        elif len(others := waiting[name, not asks]) > 1:
            problem = f"the id {name!r:.60} fits both {others[0].source} and {others[1].source}"
            row.problem = Malformed(f"{problem}; list the files of each batch together")
            yield row
        elif others := waiting.pop((name, not asks)):
            request, reply = (row, others[0]) if asks else (others[0], row)
            facts = reply.values.keys() & {"answer", *OF_THE_REPLY}
            request.values |= {fact: reply.values[fact] for fact in facts}
            request.replied = reply.replied
            yield request
        else:
            waiting[name, asks].append(row)
    for halves in waiting.values():
        yield from halves


class Responses(OrderedDict[str, list[Message]]):
    """These are the chats behind a log's latest responses, for `previous_response_id`."""

    def remember(self, reading: Reading, conversation: Conversation) -> None:
        """Keep the chat, less its instructions, which the API does not carry over."""
        for name in (str(one) for one in reading.values.get("id", ()) if "resp" in str(one)):
            self[name] = conversation.messages["system" in reading.values :]
            if len(self) > _REMEMBERED:
                self.popitem(last=False)


def learned_once(
    conversations: Iterable[Conversation],
    again: Callable[[], Iterable[Conversation]],
    counts: Counts,
) -> Iterator[Conversation]:
    """Yield the conversations, with each repeated answer marked as context in all rows but one.

    An answer is repeated if one row ends with it and another goes on after it. `again` reads the
    same data from its start, and is called only if the data has a log.
    """
    repeats = functools.cache(lambda: _repeats(again()))
    for number, one in enumerate(conversations):
        start, end = repeats()[0].searchsorted([number, number + 1]) if one.logged else (0, 0)
        if start < end:
            context = {*repeats()[1, start:end].tolist()}
            messages = [
                m | {"weight": 0} if i in context else m for i, m in enumerate(one.messages)
            ]
            one = replace(one, messages=messages)
            if not (one.unanswered or any(map(is_learned, messages))):
                counts.note(Reason.RELOGGED, one.source)
                continue
            counts.note(Reason.PARTLY_RELOGGED, one.source)
        yield one


def _repeats(conversations: Iterable[Conversation]) -> NDArray[np.int64]:
    """Return the answers to skip, as [2, N]: ascending conversation numbers, and indices."""
    table = array("q")
    for number, conversation in enumerate(conversations):
        for key, index, *rank in _answers(conversation) if conversation.logged else ():
            table.extend((key, number, index, *rank, len(conversation.messages)))
    keys, numbers, indices, whole, setup, sizes = np.array(table, np.int64).reshape(-1, 6).T
    last = indices == sizes - 1
    (again,) = np.isin(keys, np.intersect1d(keys[last], keys[~last])).nonzero()
    # The longest row learns it, unless the client sent the answer back with less than it had, or
    # put more before it, which might push it past `data.max_length`.
    ranked = again[np.lexsort((-sizes[again], setup[again], -whole[again], keys[again]))]
    skipped = np.sort(ranked[1:][keys[ranked[1:]] == keys[ranked[:-1]]])
    return np.stack([numbers[skipped], indices[skipped]])


def _answers(conversation: Conversation) -> Iterator[tuple[int, int, bool, int]]:
    """Yield each answer's hash, its index, whether it has more than its text, and its setup's size.

    The hash is of the chat so far. It leaves out what clients drop or reword when they send an
    answer back, and the setup (the system turns and tools), which agents change on the way.
    """
    chat = hashlib.blake2b(conversation.entry.to_bytes(4), digest_size=8)
    setup = len(str(conversation.tools))
    for index, message in enumerate(conversation.messages):
        if message["role"] == "system":
            setup += len(message["content"])
            continue
        end = reasoning_end(message) if message["role"] == "assistant" else 0
        functions = [call["function"] for call in message.get("tool_calls", ())]
        calls = [[one["name"], repr(nested(one["arguments"]))] for one in functions]
        chat.update(orjson.dumps([message["role"], message["content"][end:].strip(), calls]))
        if is_learned(message):
            more = end or "reasoning_content" in message or message.get("finish_reason") == "length"
            yield int.from_bytes(chat.digest(), signed=True), index, bool(more), setup
