"""This module decides whether the token ids in a file are this target's own."""

import re
import zlib
from functools import cached_property
from itertools import pairwise
from typing import Any

import orjson

from asyncdflash.data.read.conversation import WRITTEN, Message, Pieces
from asyncdflash.errors import InputError, printable

_MOST_TOKENS = 512
# Ids are decoded and tokenised again, and the neighbouring pairs that changed are counted. A prompt
# came from the tokenizer, so it changes only where texts were joined. An answer was sampled, and
# may split some words in another way. Another tokenizer's ids change in 5 to 20% of the pairs.
_SEAMS, _ODD_IN_A_PROMPT, _ODD_IN_AN_ANSWER = 4, 0.03, 0.25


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
    ids = ids[:_MOST_TOKENS]
    spelled = tokenizer.decode(ids, clean_up_tokenization_spaces=False)
    if text and (wanted := _letters(text)):
        # Either may have been cut short, and the text may lack the special tokens.
        for found in map(_letters, (spelled, tokenizer.decode(ids, skip_special_tokens=True))):
            if found and (wanted.startswith(found) or found.startswith(wanted)):
                return None
        return f"they spell {spelled[:60]!r}, and the row's text is {text[:60]!r}"
    own = {*pairwise(tokenizer.encode(spelled, add_special_tokens=False, verbose=False))}
    odd = [pair not in own for pair in pairwise(ids)]
    prompt = odd[: [*pieces.supervised, True].index(True)]
    for some, share in ((prompt, _ODD_IN_A_PROMPT), (odd, _ODD_IN_AN_ANSWER)):
        if sum(some) > _SEAMS + share * len(some):
            return f"they spell {spelled[:60]!r}, which it would write with other ids"
    return None


def _letters(text: str) -> str:
    return re.sub(r"[\W_]+", "", text)
