"""This module turns conversations into the bytes that the store keeps, a batch at a time.

A `Packer` does one batch. `pack_all` does them all, in child processes once the data proves large.
"""

import itertools
import logging
import os
import pickle
import sys
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from asyncdflash.child import Child
from asyncdflash.data.chat.template import ChatTemplate, Encoded, Spanned
from asyncdflash.data.chat.turns import learnable
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts, Reason
from asyncdflash.data.read.images import markers_in
from asyncdflash.data.read.row import unusable
from asyncdflash.data.store.prompts import KEY, prompt_key, text_key
from asyncdflash.errors import Error, RunError, first_line

log = logging.getLogger(__name__)

WORD = np.dtype("<u4")
# On a token: it is supervised. On a length: the sequence is not its conversation's first.
FLAG = np.uint32(1 << 31)
PROMPT = np.dtype([("unanswered", "?"), ("key", KEY), ("entry", WORD)])

_BATCH_CONVERSATIONS = 256
_BATCH_CHARACTERS = 2**18
_SAMPLE_CHARACTERS = 2**14

# About as much work as starting a child takes, so that small data never pays for one.
BATCHES_BEFORE_CHILDREN = 64
# Each holds a tokenizer, and the tokenizer's own threads use the remaining cores.
MOST_CHILDREN = 3
CHILDREN_MIB = 500  # for all of them together


@dataclass(frozen=True)
class Packed:
    """This is one batch, ready to be written to the store."""

    tokens: NDArray[np.uint32]
    lengths: NDArray[np.uint32]
    prompts: NDArray[np.void]  # a `PROMPT` for each conversation that was kept or has no answer
    counts: Counts


@dataclass(frozen=True)
class Packer:
    """A packer tokenises and packs batches, in this process or in a child."""

    template: ChatTemplate
    max_length: int
    skip_malformed: bool

    def __call__(self, conversations: list[Conversation]) -> Packed:
        answered = [conversation for conversation in conversations if not conversation.unanswered]
        counts = Counts(prompts_only=len(conversations) - len(answered))
        tokens: list[int] = []
        spans: list[tuple[int, int]] = []
        lengths: list[int] = []
        prompts = [(True, prompt_key(one), one.entry) for one in conversations if one.unanswered]
        results = self.template.encode_batch(answered, self.max_length)
        for conversation, encoded in zip(answered, results, strict=True):
            if kept := self._kept(encoded, conversation.source, counts):
                question = self.template.question_of(kept[0]) if conversation.pieces else None
                key = prompt_key(conversation) if question is None else text_key(question)
                prompts.append((False, key, conversation.entry))
            if Reason.TOO_LONG in encoded.notes:
                learned = sum(max(0, end - start) for one in kept for start, end in one.spans)
                counts.cut_tokens += max(0, self._answer_tokens(conversation) - learned)
            for number, sequence in enumerate(kept):
                spans += [(len(tokens) + start, len(tokens) + end) for start, end in sequence.spans]
                tokens += sequence.tokens
                lengths.append(len(sequence.tokens) | (int(FLAG) if number else 0))
        ids, supervised = Spanned(tokens, spans).arrays()
        words = ids.astype(WORD)
        words[supervised] |= FLAG
        counts.sequences, counts.tokens = len(lengths), len(tokens)
        counts.supervised_tokens = int(supervised.sum())
        return Packed(words, np.array(lengths, WORD), np.array(prompts, PROMPT), counts)

    def _answer_tokens(self, conversation: Conversation) -> int:
        """Estimate the tokens of all its answers, since a long one is not read to its end."""
        texts: list[Any] = [conversation.text]
        if pieces := conversation.pieces:
            texts = list(itertools.compress(pieces.values, pieces.supervised))
            if pieces.are_tokens:
                return len(texts)
        elif conversation.text is None:
            answers = [conversation.messages[i] for i in learnable(conversation.messages, set())]
            texts = [
                m.get(k) for m in answers for k in ("reasoning_content", "content", "tool_calls")
            ]
        text = "\n".join(map(str, filter(None, texts)))
        sample = text[:_SAMPLE_CHARACTERS]
        tokens = self.template.tokenizer.encode(sample, add_special_tokens=False, verbose=False)
        return len(tokens) * len(text) // max(1, len(sample))

    def _kept(self, encoded: Encoded, source: str, counts: Counts) -> list[Spanned]:
        """Return the sequences that still have an anchor once they are cut to length."""
        if encoded.refusal:
            if not self.skip_malformed:
                raise unusable(source, encoded.refusal)
            counts.note(Reason.REFUSED, source)
            return []
        kept, notes, limit = [], encoded.notes, self.max_length
        for sequence in encoded.sequences:
            if sequence.spans[-1][1] > limit:
                notes.add(Reason.TOO_LONG)
            spans = [(start, min(end, limit)) for start, end in sequence.spans]
            if any(end - max(start, 1) >= 2 for start, end in spans):
                kept.append(Spanned(sequence.tokens[:limit], spans))
        if not kept:
            short = Reason.SHORT_ANSWER if encoded.sequences else Reason.EMPTY_ANSWER
            short = Reason.UNWANTED if Reason.UNWANTED in notes else short
            counts.note(Reason.LONG_PROMPT if Reason.TOO_LONG in notes else short, source)
            return []
        counts.conversations += 1
        for reason in notes | {Reason.SPLIT} if len(kept) > 1 else notes:
            counts.note(reason, source)
        return kept


def batches(conversations: Iterable[Conversation]) -> Iterator[list[Conversation]]:
    """Group conversations by count and by size, so that long ones take no more memory."""
    batch: list[Conversation] = []
    size = 0
    for conversation in conversations:
        batch.append(conversation)
        size += len(conversation.text or "") + len(str(conversation.tools))
        size += len(str(conversation.pieces.values)) if conversation.pieces else 0
        size += sum(len(str(value)) for m in conversation.messages for value in m.values())
        if len(batch) == _BATCH_CONVERSATIONS or size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def pack_all(
    batches: Iterator[list[Conversation]], packer: Packer
) -> Generator[Packed, None, None]:
    """Pack the batches and yield them in order. Children start only once the data proves large."""
    yield from map(packer, itertools.islice(batches, BATCHES_BEFORE_CHILDREN))
    if (following := next(batches, None)) is None:
        return
    batches = itertools.chain([following], batches)
    with ExitStack() as stack:
        children = _start(packer, stack)
        if not children:
            yield from map(packer, batches)
            return
        # A child has one batch at a time. If both sides wrote at once, full sockets could deadlock.
        busy: deque[Child] = deque()
        for child, batch in zip(itertools.cycle(children), batches):
            if packer.template.dialect.sight and any(markers_in(one.messages) for one in batch):
                while busy:  # A child has no processor, since that needs torch.
                    yield _reply(busy.popleft())
                yield packer(batch)
                continue
            done = _reply(busy.popleft()) if len(busy) == len(children) else None
            child.send(batch)
            busy.append(child)
            if done:
                yield done
        for child in busy:
            yield _reply(child)


def child_count(tokenizer_bytes: int) -> int:
    """Return how many children the cores and memory allow. One gains nothing, so it gives 0."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    # Roughly the interpreter, and the tokenizer once it is loaded.
    each_mib = 100 + 22 * tokenizer_bytes // 2**20
    count = min(cores or 1, MOST_CHILDREN, CHILDREN_MIB // each_mib)
    return count if count > 1 else 0


def _serve(parent: Connection) -> None:
    """Run as a child: receive the pickled packer, then pack batches until the parent has gone."""
    # Without torch, transformers starts in a fraction of the time and memory.
    sys.modules["torch"] = None  # type: ignore[assignment]
    packer = None
    while True:
        request = parent.recv()
        reply: Packed | Error | None = None
        try:
            if packer is None:
                packer = pickle.loads(request)
            else:
                reply = packer(request)
        except Exception as error:
            failure = RunError(f"tokenising failed ({first_line(error)})")
            reply = error if isinstance(error, Error) else failure
        parent.send(reply)


def _reply(child: Child) -> Any:
    if isinstance(reply := child.receive(), Error):
        raise reply
    return reply


def _start(packer: Packer, stack: ExitStack) -> list[Child]:
    """Start the children and give each the packer. Return none if any of them fails."""
    try:
        pickled = pickle.dumps(packer)
        count = child_count(len(pickled))
        started = (Child(_serve, variables={"OPENBLAS_NUM_THREADS": "1"}) for _ in range(count))
        children = [stack.enter_context(closing(child)) for child in started]
        for child in children:
            child.send(pickled)
        for child in children:
            _reply(child)
    except Exception as error:  # a tokenizer with its own code may fail to pickle or to load
        log.warning("tokenising in one process, as others cannot start (%s)", first_line(error))
        stack.close()
        return []
    return children
