"""This module puts conversations together from the parts that a plan has found in the rows.

`Reading.conversation` is the way through: the prompt, the answer, and then what the row's facts say
about them. Token ids and segments, which need no chat template, come last.

In a log, one conversation may span rows. A request and its reply may be two halves, a request may
go on from an earlier response, and a chat may be logged again at every turn.
"""

import functools
import hashlib
import operator
import re
from array import array
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import compress
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from asyncdflash.data.read.conversation import (
    WRITTEN,
    Conversation,
    Message,
    Pieces,
    attach_ids,
    is_learned,
    reasoning_end,
)
from asyncdflash.data.read.counts import Counts, Reason, Skipped
from asyncdflash.data.read.images import PLACEHOLDER, is_media
from asyncdflash.data.read.layouts import MASKS, MEDIA, OF_THE_REPLY, REQUEST
from asyncdflash.data.read.messages import MessageReader, is_chat, opened, role_of
from asyncdflash.data.read.recognise import Plan
from asyncdflash.data.read.row import EMPTY, Fields, Malformed, as_json, listed, nested, text_of

_IGNORED = -100  # in `labels`
_FAILED = re.compile(r"fail(ed|ure)?|error(ed)?|cancell?ed|expired|timeout|timed_out")
_CUT = re.compile(r"length|max_(output_)?tokens|window_exceeded|content_filter|abort|safety|recit")
_ON, _OFF = ("on", "true", "enabled", "adaptive"), ("off", "false", "disabled")
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh")
_REMEMBERED = 4096  # responses


class Reading(MessageReader):
    """A reading is one row on its way to a conversation, with the values of its parts and facts."""

    def __init__(self, source: str, entry: int, cells: Fields, plan: Plan, unpack: bool | None):
        super().__init__(unpack, {*plan.notes}, plan.layout.html)
        self.source, self.entry, self.cells, self.plan = source, entry, cells, plan
        paths = (plan.parts | plan.facts).items()
        self.values = {part: [cells[path] for path in found] for part, found in paths}
        self.replied = plan.replied
        self.problem: Malformed | None = None  # one that was found before its parts were read
        self.earlier: list[Message] = []  # the turns of the response that it goes on from

    def first(self, part: str) -> Any:
        """Return the value of a part or a fact, or None if the row has none."""
        return self.values[part][0] if part in self.values else None

    def stated(self, fact: str) -> list[str]:
        """Return every value of a fact, as a text in lower case."""
        return [str(value).lower() for value in self.values.get(fact, ())]

    @property
    def failed(self) -> bool:
        """Say whether the row is of a request that got no reply."""
        statuses = self.stated("status") + (self.stated("level") if self.plan.wrapped else [])
        errors = {*self.stated("error")} - {"none", "null", "false", "0", "{}"}
        succeeded = "false" not in self.stated("success")
        if succeeded and not errors and not any(map(_FAILED.fullmatch, statuses)):
            return any(re.fullmatch(r"[45]\d\d(\.0)?", code) for code in self.stated("status"))
        # Beside an answer that is no log's, `error` and `status` may be about anything.
        turns, answered = listed(self.first("messages")), bool(self.first("answer"))
        complete = len(turns) > 1 and role_of(turns[-1]) not in ("user", "tool")
        return self.plan.wrapped or (answered or not complete if turns else not answered)

    def conversation(self) -> Conversation:
        """Return the conversation in the row, or raise `Malformed` or `Skipped`."""
        values, plan = self.values, self.plan
        if self.problem:
            raise self.problem
        if not values.keys().isdisjoint(("text", "tokens", "segments")):
            if plan.refusal:
                raise Malformed(plan.refusal)
            self._place_images([])
            text = text_of(self.first("text"), "the text") if "text" in values else None
            return Conversation([], self.source, text=text, pieces=self._pieces())
        if plan.facts and self.failed:
            raise Skipped(Reason.FAILED)
        if plan.readings:
            raise Malformed(plan.refusal)
        if "previous" in values and not self.earlier:
            raise Skipped(Reason.NO_HISTORY)
        for tools in values.get("tools", ()):
            self.offer(tools)
        asked, structured = self._asked()
        answer = self._answer(asked, structured)
        if plan.refusal and not (answer and answer[0]["role"] != "assistant"):
            raise Malformed(plan.refusal)
        messages = self.joined(self.earlier + asked + answer)
        messages = self._place_images(messages)
        said = [m for m in messages if m["role"] != "system"]
        if all(m["role"] == "user" and not m["content"] for m in said):
            raise Skipped(Reason.EMPTY_ROW)
        if len(messages) == 1 and len(messages[0]) == 2 and messages[0]["role"] == "assistant":
            self.notes.add(Reason.LONE_ANSWER)
            return Conversation([], self.source, text=messages[0]["content"])
        for path in plan.parts.get("system", ()):
            if messages[0]["role"] != "system" or "instructions" in path:
                system = self.cells[path]
                as_chat = role_of(system) or is_chat(system)
                turns = self.chat(system) if as_chat else self.said("system", system)
                messages[:0] = [turn | {"role": "system"} for turn in turns]
        if messages[-1]["role"] == "assistant" and ("ending" in values or "verdict" in values):
            if any(map(_CUT.search, self.stated("ending"))):
                messages[-1]["finish_reason"] = "length"
            if "false" in self.stated("verdict"):
                messages[-1]["weight"] = 0
        if (ids := nested(self.cells.get(WRITTEN))) and not attach_ids(ids, messages):
            self.notes.add(Reason.IDS_EDITED)
        logged = bool(plan.wrapped or "log" in values or self.earlier or (structured and answer))
        served = {fact: self.first(fact) for fact in ("temperature", "length")}
        return Conversation(
            messages,
            self.source,
            self.tools or None,
            options=self._options(),
            logged=logged,
            served=served if logged or "temperature" in values else None,
        )

    def _place_images(self, messages: list[Message]) -> list[Message]:
        """Put the columns' images at their placeholders, or else before the first question."""
        columns = filter(self.cells.__contains__, MEDIA)
        cells = [(name, one) for name in columns for one in listed(self.cells[name])]
        media = [
            {"type": name, "value": one} for name, one in cells if is_media(one, bool(self.images))
        ]
        awaited, markers = self.awaited, [self.shown(one, "user") for one in media]
        if not (any(markers) or awaited):
            return messages
        messages = [*map(dict, messages)]  # A log's later rows go on from the same ones.
        asked = [one for one in messages if one["role"] != "assistant"]
        places = sum(one["content"].count(PLACEHOLDER) for one in asked)
        first = next((one for one in asked if one["role"] == "user"), None)
        if not first or self.awaited > awaited or places not in (0, len(markers)):
            raise Skipped(Reason.IMAGE_ASTRAY)
        if not places:
            first["content"] = f"{PLACEHOLDER}\n" * len(markers) + first["content"]
        for one in asked:
            one["content"] = re.sub(PLACEHOLDER, lambda _: markers.pop(0), one["content"])
        return messages

    def _asked(self) -> tuple[list[Message], bool]:
        """Return the messages before the answer, and whether they came as messages."""
        if "prompt" not in self.values:
            return self.chat(self.first("messages") or []), True
        prompt, history = self.first("prompt"), self.chat(self.first("history") or [])
        if isinstance(prompt, str) and is_chat(nested(prompt, "[")):
            prompt = self.unpacked(prompt, self.plan.packed)
        elif self.plan.main == "turns":
            prompt = nested(prompt)
        elif self.plan.main in REQUEST and re.match(r'\s*\[?\{\s*"', str(prompt)):
            raise Malformed(f"the {self.plan.main} is not valid JSON; the log may have cut it")
        if role_of(prompt) or is_chat(prompt):
            return history + self.chat(prompt), True
        prompts = prompt if _are_texts(prompt) else [prompt]
        turns = [message for one in prompts for message in self.said("user", one)]
        for path in self.plan.parts.get("input", ()):
            value, what = self.cells[path], f"{path!r}, unless you --set data.columns.input=,"
            texts = [text_of(one, what) for one in (value if _are_texts(value) else [value])]
            turns[-1]["content"] += "".join(f"\n\n{text}" for text in texts if text.strip())
        return history + turns, False

    def _answer(self, asked: list[Message], structured: bool) -> list[Message]:
        """Return the turns that follow `asked`, and remove from `asked` whatever they repeat."""
        value, complete = self.first("answer"), bool(asked) and asked[-1]["role"] == "assistant"
        spare = "prompt" not in self.values and (complete or value in EMPTY)  # such as a reference
        if value is None or (spare and not self.replied):
            return []
        if self.replied or structured:
            value, ending = opened(value, self.replied, self.notes)
            if ending is None:
                raise Skipped(Reason.FAILED)
            self.values.setdefault("ending", []).append(ending)
        if isinstance(value, str) and is_chat(inner := nested(value, "[")):
            value = self.unpacked(value, _goes_on(asked, inner, structured or self.plan.wrapped))
        if role_of(value) or is_chat(value):
            turns = self.chat(value)
        elif isinstance(value, dict) and value and "content" not in value:
            cure = "name the one that holds its text with --set data.columns.answer=PATH"
            raise Malformed(f"the answer has the fields {[*value]!r:.120}; {cure}")
        else:
            turns = self.said("assistant", value)
            if (thought := self.first("reasoning")) and switch_of(thought) is None:
                turns[-1]["reasoning_content"] = text_of(thought, "the reasoning")
        if turns and turns[0]["role"] in ("system", "user"):
            asked.clear()  # Preference data repeats the prompt at the start of the chosen answer.
        elif complete and turns and self.replied:
            # The log has added the reply to the request, or the request began the answer.
            begun, whole = asked.pop()["content"], self.joined(turns)[0]["content"]
            turns[0]["content"] = ("" if whole.startswith(begun) else begun) + turns[0]["content"]
        return turns

    def _options(self) -> Fields:
        """Return the variables that a server would give the chat template for this request."""
        options: Fields = {}
        for value in self.values.get("thinking", ()):
            options |= switch_of(value) or {}
        for given in map(nested, self.values.get("options", ())[:1]):
            if not (as_json(given) and isinstance(given, dict)):
                raise Malformed(f"chat_template_kwargs should be an object, not {given!r:.60}")
            options |= {name: value for name, value in given.items() if value is not None}
        return options

    def _pieces(self) -> Pieces | None:
        """Read axolotl's segments, or token ids. A token is supervised if no mask excludes it."""
        if segments := listed(self.first("segments")):
            if not all(isinstance(s, dict) and s.get("label") in (0, 1) for s in segments):
                raise Malformed('each of the segments should be like {"label": true, "text": ...}')
            texts = [text_of(one.get("text"), "a segment") for one in segments]
            return Pieces(texts, [bool(one["label"]) for one in segments])
        if not (ids := _numbers(self.first("tokens"), "the token ids", 0)):
            return None
        flags = {"attention_mask": [True] * len(ids)}
        for mask in (name for name in MASKS if self.cells.get(name, "") not in EMPTY):
            if len(values := _numbers(self.cells[mask], mask, _IGNORED)) != len(ids):
                raise Malformed(f"the row has {len(ids):,} tokens, and {mask} has {len(values):,}")
            flags[mask] = [value != (_IGNORED if mask == "labels" else 0) for value in values]
            if mask == "labels" and any(compress(map(operator.ne, values, ids), flags[mask])):
                raise Malformed(f"each of the labels should be {_IGNORED}, or its token's id")
        present, supervised = flags["attention_mask"], map(all, zip(*flags.values(), strict=True))
        if not any(present):
            raise Skipped(Reason.EMPTY_ROW)
        return Pieces([*compress(ids, present)], [*compress(supervised, present)])


def switch_of(value: Any) -> Fields | None:
    """Return the options that a thinking switch stands for, or None if the value is no switch."""
    if isinstance(inner := nested(value), dict):
        switches = (switch_of(inner.get(key)) for key in ("effort", "type", "enabled"))
        return next(filter(None, switches), None)
    if (word := str(value).strip().lower()) in _ON + _OFF:
        return dict.fromkeys(("enable_thinking", "thinking"), word in _ON)  # Templates differ.
    return {"reasoning_effort": word} if word in _EFFORTS else None


def _goes_on(asked: list[Message], turns: list[Any], structured: bool) -> bool:
    """Say whether messages in an answer's JSON continue this chat, and are not merely its text."""
    with suppress(Malformed):
        chats = asked, MessageReader(None, set()).chat(turns)
        before, after = ([m["content"] for m in chat if m["role"] == "user"] for chat in chats)
        return after[: len(before)] == before if after else structured
    return False


def _are_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _numbers(value: Any, what: str, least: int) -> list[int]:
    values = listed(value)
    if all(isinstance(v, int | float) and v % 1 == 0 and v >= least for v in values):
        return list(map(int, values))
    raise Malformed(f"{what} should be whole numbers from {least} up, not {value!r:.60}")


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
