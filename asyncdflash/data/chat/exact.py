"""This module decides whether the ids that came with an answer are this target's own."""

import re
import zlib
from functools import cached_property
from typing import Any

import orjson

from asyncdflash.data.read.conversation import Message
from asyncdflash.data.read.written import WRITTEN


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
