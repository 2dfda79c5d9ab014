"""This module tokenises conversations, and marks the tokens that the model itself would write.

Every supervised turn follows exactly the tokens that a server would feed the model for it. Turns
share a sequence for as long as that holds; where the template rewrites an earlier turn, as Qwen3
does when it drops old reasoning, a new sequence starts.

Ids that a file brings along stand in for its text, but only if they are this target's own.
"""

import hashlib
import itertools
import logging
import re
import sys
import zlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from asyncdflash.data.chat.dialect import Dialect, Seeing, Tools, adapt
from asyncdflash.data.chat.turns import Chain, chains, learnable
from asyncdflash.data.read.conversation import WRITTEN, Conversation, Message, Pieces, without_ids
from asyncdflash.data.read.counts import Reason
from asyncdflash.data.read.images import MARKER
from asyncdflash.data.read.row import Malformed
from asyncdflash.errors import InputError, printable

log = logging.getLogger(__name__)

Tokens = NDArray[np.int32]
Mask = NDArray[np.bool_]

_SEAM = 32  # characters of the prompt that an answer is tokenised behind
_CHARACTERS_PER_TOKEN = 16  # generous: a text is tokenised this far first, and whole only if short

_MOST_CHECKED = 512  # of a row's own ids
# Ids are decoded and tokenised again, and the neighbouring pairs that changed are counted. A prompt
# came from the tokenizer, so it changes only where texts were joined. An answer was sampled, and
# may split some words in another way. Another tokenizer's ids change in 5 to 20% of the pairs.
_SEAMS, _ODD_IN_A_PROMPT, _ODD_IN_AN_ANSWER = 4, 0.03, 0.25


@dataclass
class Spanned:
    """This is one sequence of tokens, with the [start, end) of each answer in it."""

    tokens: list[int]
    spans: list[tuple[int, int]]

    def arrays(self) -> tuple[Tokens, Mask]:
        """Return the tokens [T], and which of them are supervised [T]."""
        supervised = np.zeros(len(self.tokens), np.bool_)
        for start, end in self.spans:
            supervised[start:end] = True
        return np.array(self.tokens, np.int32), supervised


@dataclass
class Encoded:
    """This holds one conversation's sequences and notes, or the template's refusal of it."""

    sequences: list[Spanned] = field(default_factory=list)
    notes: set[Reason] = field(default_factory=set)
    refusal: Malformed | None = None


# An encoder yields the texts that it needs and is sent their tokens, so that `encode_batch` can
# serve many conversations with one call of the tokenizer.
_Encoder = Generator[list[str], list[list[int]], None]


class ChatTemplate:
    """This turns conversations into the tokens that a server of the target would use."""

    def __init__(
        self,
        tokenizer: Any,
        thinking: bool | None = None,
        today: date | None = None,
        *,
        vocab_size: int | None = None,
        sight: Seeing | None = None,
    ) -> None:
        """`today` is for templates that print the date: a run keeps the one that it began on.

        `vocab_size` is the target's, and so is the `sight` if it takes images.
        """
        self.tokenizer, self.thinking, self._sight = tokenizer, thinking, sight
        self.vocabulary = Vocabulary(tokenizer, vocab_size)
        self._modes = {one: Dialect(tokenizer, one, today, sight) for one in (None, True, False)}
        self.dialect = self._modes[thinking]
        switched = thinking is not None and tokenizer.chat_template
        if switched and not (self.dialect.has_thinking_switch or self.dialect.adds_empty_thought):
            log.warning(
                "data.thinking has no effect: the target's chat template has no such switch"
            )

    def prompt(
        self,
        messages: list[Message],
        tools: Tools = None,
        options: Mapping[str, Any] | None = None,
        expanded: bool = True,
    ) -> list[int]:
        """Return the tokens that a server feeds the model to get the next assistant turn.

        Unless they are `expanded`, an image is the one token that a server's own processor takes.
        """
        dialect = self.dialect.given(options or {})
        for as_text in (False, True):
            try:
                adapted = adapt(messages, tools, dialect, set(), as_text)
                text = dialect.render(*adapted, prompt=True)
                if self._sight and not expanded:
                    text = self._sight.placeholder.join(MARKER.split(text)[::4])
                return self._tokenise([text])[0]
            except Malformed as problem:
                refusal = problem
        raise InputError(printable(f"cannot build a prompt: {refusal}"))

    def question_of(self, sequence: Spanned) -> str:
        """Return a sequence's first user's turn, or else all the text before its first answer."""
        start = sequence.spans[0][0]
        text = self.tokenizer.decode(sequence.tokens[:start] if start > 1 else sequence.tokens)
        return self.dialect.first_question(text) or text

    def encode_batch(self, conversations: Sequence[Conversation], max_length: int) -> list[Encoded]:
        """Encode the conversations together, so that they share the tokenizer's calls.

        Sequences are correct up to `max_length` tokens. The caller cuts what lies beyond.
        """
        results = [Encoded() for _ in conversations]
        encoders = [
            self._encode(conversation, max_length, result)
            for conversation, result in zip(conversations, results, strict=True)
        ]
        waiting = [(encoder, texts) for encoder in encoders if (texts := next(encoder, None))]
        while waiting:
            tokens = iter(self._tokenise([t for _, texts in waiting for t in texts], max_length))
            served, waiting = waiting, []
            for encoder, texts in served:
                with suppress(StopIteration):
                    waiting.append((encoder, encoder.send([next(tokens) for _ in texts])))
        return results

    @cached_property
    def fingerprint(self) -> str:
        """Return a digest of all in the tokenizer and the template that can change the tokens."""
        tokenizer = self.tokenizer
        if backend := getattr(tokenizer, "backend_tokenizer", None):
            # Each call of the tokenizer sets these two anew, so they must not count.
            rules = orjson.loads(backend.to_str()) | {"padding": None, "truncation": None}
        else:
            rules = tokenizer.get_vocab()
        parts = [rules, tokenizer.chat_template, tokenizer.special_tokens_map, self.thinking]
        parts += [self._text_start, getattr(tokenizer, "split_special_tokens", False)]
        if "strftime_now" in str(tokenizer.chat_template):
            parts.append(self.dialect.today)
        return hashlib.sha256(orjson.dumps(parts, str, orjson.OPT_SORT_KEYS)).hexdigest()

    def _encode(self, conversation: Conversation, max_length: int, result: Encoded) -> _Encoder:
        if pieces := conversation.pieces:
            if pieces.are_tokens:
                require_fit(self.tokenizer, pieces, conversation.text, conversation.source)
                each = [[token] for token in pieces.values]
            else:
                each = yield pieces.values
            if (sequence := _end_to_end(each, pieces)).spans:
                result.sequences.append(sequence)
            else:
                result.notes.add(Reason.UNWANTED)
            return
        if conversation.text is not None:
            (tokens,) = yield [conversation.text]
            start = self._text_start
            tokens = tokens if tokens[: len(start)] == start else start + tokens
            if conversation.text.strip():
                result.sequences.append(Spanned(tokens, [(1, len(tokens))]))
            return
        # A template that knows tools may still fail on these, say on arguments that are not JSON.
        for as_text in (False, True):
            result.sequences, result.notes = [], set()
            try:
                yield from self._encode_turns(conversation, as_text, max_length, result)
            except Malformed as problem:
                result.refusal = result.refusal or problem
            else:
                result.refusal = None
                return

    def _encode_turns(
        self, conversation: Conversation, as_text: bool, max_length: int, result: Encoded
    ) -> _Encoder:
        notes = result.notes
        dialect, messages = self._as_written(conversation, notes)
        messages, tools = adapt(messages, conversation.tools, dialect, notes, as_text)
        if dialect.spells_a_special_token(conversation.messages):
            notes.add(Reason.MARKER)
        for chain in chains(messages, learnable(messages, notes), tools, dialect):
            if not (yield from self._encode_chain(chain, max_length, result)):
                notes.add(Reason.TOO_LONG)
                return

    def _as_written(
        self, conversation: Conversation, notes: set[Reason]
    ) -> tuple[Dialect, list[Message]]:
        """Return the dialect of this chat's prompts, and its messages less any ids that are unfit.

        Unless `data.thinking` or the row says so, thinking is as it was when the ids were written.
        """
        options, messages = conversation.options, conversation.messages
        dialect = self.dialect.given(options)
        if written := [message[WRITTEN] for message in messages if WRITTEN in message]:
            theirs = self._modes[written[-1].get("thinking")].given(options)
            dialect = theirs if self.thinking is None else dialect
            same = theirs.opening == dialect.opening
            fit = [WRITTEN not in m or (same and self.vocabulary.wrote(m)) for m in messages]
            if not all(fit):
                notes.add(Reason.IDS_UNFIT)
            pairs = zip(messages, fit, strict=True)
            return dialect, [message if ok else without_ids(message) for message, ok in pairs]
        return dialect, messages

    def _encode_chain(
        self, chain: Chain, max_length: int, result: Encoded
    ) -> Generator[list[str], list[list[int]], bool]:
        """Add a chain's answers to the sequences. Return False if a prompt fills `max_length`.

        Each answer, and each gap of prompt between two answers, is tokenised behind the last
        characters before it (its seam), so that the work stays linear. A gap is used only if it
        agrees with the tokens of the whole text; otherwise that answer's prompt is tokenised whole.
        """
        texts, end = [chain.text, chain.text[: chain.answers[0].start]], chain.answers[0].start
        for answer in chain.answers:
            for start, text in ((end, chain.text[end : answer.start]), (answer.start, answer.text)):
                seam = chain.text[max(start - _SEAM, 0) : start]
                texts += [seam, seam + text]
            end = answer.start + len(answer.text)
        served, first, *seams = yield texts
        pieces = map(_behind, seams[::2], seams[1::2])
        sequences, in_step = result.sequences, False  # whether the last sequence begins `served`
        for answer, gap, tokens in zip(chain.answers, pieces, pieces, strict=True):
            result.notes |= answer.notes
            end = sequences[-1].spans[-1][1] if sequences else 0
            goes_on = in_step and gap is not None and served[end : end + len(gap)] == gap
            if not goes_on:
                if answer is chain.answers[0]:
                    prompt = first
                else:
                    (prompt,) = yield [chain.text[: answer.start]]
                in_step = served[: len(prompt)] == prompt
                goes_on = bool(sequences) and prompt[:end] == sequences[-1].tokens[:end]
                gap, end = (prompt[end:], end) if goes_on else (prompt, 0)
            assert gap is not None
            if (start := end + len(gap)) >= max_length:
                return False
            closed = answer.closed
            if answer.ids and answer.ids != tokens:
                # A server tokenises the history from its text, so the next prompt starts afresh.
                tokens, in_step, closed = answer.ids, False, False
            if tokens is None:
                # A token spans the seam, but the model was given the prompt's own last token.
                tokens = self._continuation(answer.text, max_length)
            if not goes_on:
                sequences.append(Spanned([], []))
            sequences[-1].tokens[end:] = gap + tokens + (self._trailer if closed else [])
            sequences[-1].spans.append((start, start + len(tokens)))
            in_step = in_step and served[start : start + len(tokens)] == tokens
        return True

    def _tokenise(self, texts: list[str], max_length: int = sys.maxsize) -> list[list[int]]:
        """Tokenise each text, correctly for its first `max_length` tokens.

        A huge text is cut first to save time, but always keeps more than `max_length` tokens.
        """
        enough = max_length + 64  # the last few tokens of a cut text may be wrong
        size = enough * _CHARACTERS_PER_TOKEN
        distinct = list(dict.fromkeys(texts))
        cut, sight = [text[:size] for text in distinct], self._sight
        batch = self.tokenizer(
            [MARKER.sub(sight.spelled, text) for text in cut] if sight else cut,
            add_special_tokens=False,
            return_attention_mask=False,
            return_token_type_ids=False,
            verbose=False,
        )["input_ids"]
        for index, text in enumerate(cut):
            if sight and (markers := [*MARKER.finditer(text)]):
                batch[index] = sight.signed(batch[index], markers)
        found = dict(zip(distinct, batch, strict=True))
        for text, tokens in found.items():
            if len(text) > size and len(tokens) < enough:
                (found[text],) = self._tokenise([text], max_length * 4)
        return [found[text] for text in texts]

    def _continuation(self, text: str, max_length: int) -> list[int]:
        """Tokenise text as in mid-sequence, where SentencePiece would add no leading space."""
        for lead in ("0", "\n"):
            if (tokens := _behind(*self._tokenise([lead, lead + text], max_length))) is not None:
                return tokens
        return self._tokenise([text], max_length)[0]

    @cached_property
    def _trailer(self) -> list[int]:
        """Return the tokens of the line break that many templates put after the end token."""
        generated, trailer, _ = self.dialect.ending
        if not generated or trailer.strip():
            return []
        end, both = self._tokenise([generated, generated + trailer])
        return both[len(end) :]

    @cached_property
    def _text_start(self) -> list[int]:
        """Return the tokens that a completions endpoint puts before plain text."""
        bos = self.tokenizer.bos_token_id
        return [bos] if self.tokenizer("a")["input_ids"][:1] == [bos] else []


def _behind(seam: list[int], both: list[int]) -> list[int] | None:
    """Return the tokens of `both` that follow the seam's, or None if one token spans the two."""
    return both[len(seam) :] if both[: len(seam)] == seam else None


def _end_to_end(each: list[list[int]], pieces: Pieces) -> Spanned:
    """Join the pieces' tokens into a sequence. The first has no context, so is not learned."""
    sequence = Spanned([], [])
    labelled = zip(pieces.supervised, each, strict=True)
    for learned, group in itertools.groupby(labelled, lambda pair: pair[0]):
        start = max(len(sequence.tokens), 1)
        sequence.tokens += [token for _, tokens in group for token in tokens]
        if learned and start < len(sequence.tokens):
            sequence.spans.append((start, len(sequence.tokens)))
    return sequence


class Vocabulary:
    """A vocabulary is a tokenizer's tokens, and the `size` of the embedding, which may be more."""

    def __init__(self, tokenizer: Any, size: int | None = None) -> None:
        self.tokenizer, self.size = tokenizer, size or len(tokenizer)

    @cached_property
    def name(self) -> str:
        """Return a checksum of every token and its id."""
        table = orjson.dumps(self.tokenizer.get_vocab(), option=orjson.OPT_SORT_KEYS)
        return f"{zlib.crc32(table):08x}"

    def wrote(self, answer: Message) -> bool:
        """Say whether an answer's ids are from this vocabulary.

        A server does not name its vocabulary, so its ids must spell the answer's text.
        """
        entry = answer[WRITTEN]
        if min(entry["ids"]) < 0 or max(entry["ids"]) >= self.size:
            return False
        if entry.get("vocabulary"):
            return entry["vocabulary"] == self.name
        spelled = self.tokenizer.decode(entry["ids"], clean_up_tokenization_spaces=False)
        texts = [answer["content"], answer.get("reasoning_content", "")]
        texts += [call["function"]["name"] for call in answer.get("tool_calls", ())]
        spelled, *texts = (self._ignored.sub("", text) for text in (spelled, *texts))
        return all(text in spelled for text in texts)

    @cached_property
    def _ignored(self) -> re.Pattern[str]:
        """Match what servers may drop or add: special tokens, spaces and broken characters."""
        added = self.tokenizer.added_tokens_decoder.values()
        special = [re.escape(token.content) for token in added if token.special]
        return re.compile("|".join([*special, "[\\s\N{REPLACEMENT CHARACTER}]+"]))


def require_fit(tokenizer: Any, pieces: Pieces, text: str | None, source: str) -> None:
    """Refuse ids that the tokenizer lacks, that do not spell `text`, or that it would not write."""
    if problem := _problem(tokenizer, pieces, text):
        raise InputError(
            printable(
                f"{source}: the token ids do not fit the tokenizer of {tokenizer.name_or_path}: "
                f"{problem}. Use the target that they were made for, or give the rows as messages"
            )
        )


def _problem(tokenizer: Any, pieces: Pieces, text: str | None) -> str | None:
    ids = pieces.values
    if max(ids) >= len(tokenizer):
        return f"it has {len(tokenizer):,} tokens, and the row has the id {max(ids):,}"
    ids = ids[:_MOST_CHECKED]
    spelled = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if text and (wanted := _letters(text)):
        # Either may have been cut short, and the text may lack the special tokens.
        for found in map(_letters, (spelled, tokenizer.decode(ids, skip_special_tokens=True))):
            if found and (wanted.startswith(found) or found.startswith(wanted)):
                return None
        return f"they spell {spelled[:60]!r}, and the row's text is {text[:60]!r}"
    own = {*itertools.pairwise(tokenizer.encode(spelled, add_special_tokens=False, verbose=False))}
    odd = [pair not in own for pair in itertools.pairwise(ids)]
    prompt = odd[: [*pieces.supervised, True].index(True)]
    for some, share in ((prompt, _ODD_IN_A_PROMPT), (odd, _ODD_IN_AN_ANSWER)):
        if sum(some) > _SEAMS + share * len(some):
            return f"they spell {spelled[:60]!r}, which it would write with other ids"
    return None


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text)
