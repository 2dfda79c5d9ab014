"""The answers that the data already has: whether the target wrote them, and how long they are."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from asyncdflash.config import Config, DataConfig, GenerateConfig
from asyncdflash.data.read.conversation import OPEN, WRITTEN, Message, is_learned
from asyncdflash.data.read.reader import first_rows
from asyncdflash.data.store.file import TokenStore
from asyncdflash.generate.batched import PREFILL_TOKENS, complete, pass_length
from asyncdflash.generate.dialogue import Dialogue
from asyncdflash.generate.kv_cache import KVCache
from asyncdflash.generate.prompts import Prompter
from asyncdflash.outputs.figures import NEW_TOKENS

C = TypeVar("C", bound=Config)
Exchange = tuple[list[int], list[int]]  # a prompt and its answer

_SAMPLED_ROWS = 256  # from the start of each of data.paths
_TEXT_PROMPT = 32  # plain text has no prompt, so its opening serves as one
_JUDGED, _FEWEST_JUDGED = 16, 4  # answers of each source
_LEAST_EXCESS = 0.1  # of surprise, in nats a token; rounding and tokenising again add less
_USUAL_TEMPERATURE = 0.8  # Logs that were sampled at up to this count as the target's own.
_ERRORS = 3  # standard errors by which the mean excess must be above zero


class Author(Protocol):
    """An author is a whole target, in whichever engine, that can write and judge a few answers."""

    def complete(
        self, prompts: list[list[int]], stop: list[int], options: GenerateConfig, seeds: list[int]
    ) -> list[list[int]]:
        """Return each prompt's new tokens, with the stop token if it was reached."""

    def logits_along(self, prompt: list[int], answer: list[int]) -> Tensor:
        """Return the logits before each token of an answer, [len(answer), V]."""


class Loaded:
    """This `Author` is a transformers model."""

    def __init__(self, model: Any) -> None:
        self.complete, self.logits_along = partial(complete, model), partial(logits_along, model)


@dataclass(frozen=True)
class Recorded:
    """The answers in the first rows of each source, as far as the target could rewrite them."""

    answers: list[list[Message]]  # for each of data.paths

    @classmethod
    def of(cls, data: DataConfig) -> "Recorded":
        """Read the first rows."""
        answers: list[list[Message]] = []
        for path in dict.fromkeys(data.paths):
            answers.append([])
            for row in first_rows(data, path, _SAMPLED_ROWS):
                if not Dialogue("", row, regenerate=True).finished:
                    answers[-1] += filter(is_learned, row.messages)
        return cls(answers)

    @property
    def marks(self) -> set[str]:
        """The checksums of the weights for which `generate` wrote some of them.

        A neighbouring checkpoint's answers hardly surprise the target, so only a mark shows them.
        """
        return {mark for source in self.answers for one in source if (mark := _mark(one))}

    def marked_by(self, weights: str) -> list[int]:
        """The sources whose answers `generate` wrote for these weights, every one."""
        marks = ({*map(_mark, source)} for source in self.answers)
        return [entry for entry, own in enumerate(marks) if own == {weights}]

    @property
    def unmarked(self) -> list[int]:
        """The sources that have answers by an author who is not known."""
        return [entry for entry, source in enumerate(self.answers) if not all(map(_mark, source))]


def _mark(answer: Message) -> str | None:
    return answer.get(WRITTEN, {}).get("weights")


def with_length(config: C, prompter: Prompter | None, most: float = math.inf) -> C:
    """Fill in `generate.max_new_tokens`, with no more than `most`.

    A target that reasons gets the whole of data.max_length. Any other gets half as much again as
    nine in ten of the data's answers have, if that is more than the usual.
    """
    if "max_new_tokens" in config.generate.model_fields_set or not prompter:
        return config
    reasons = prompter.markers.after_reasoning or OPEN in str(prompter.tokenizer.chat_template)
    # The answer must leave room in the target's context for any prompt that training takes.
    wanted = room = min(prompter.longest + 1, prompter.target.max_positions - prompter.longest)
    if not reasons or config.data.thinking is False:
        answers = [one for source in Recorded.of(config.data).answers for one in source]
        texts = [one["content"] + (one.get("reasoning_content") or "") for one in answers]
        lengths = [len(prompter.tokenizer.encode(text, verbose=False)) for text in texts]
        wanted = min(room, 256 * math.ceil(1.5 * np.percentile(lengths or [0], 90) / 256))
    length = min(max(wanted, GenerateConfig().max_new_tokens), most)
    return config.changed(generate={"max_new_tokens": length})


def first_exchange(store: TokenStore, index: int) -> Exchange:
    """A sequence's tokens up to its first answer, and that answer."""
    tokens, supervised = store[index]
    start = int(supervised.argmax())
    start = start if start > 1 else min(_TEXT_PROMPT, len(tokens) // 2)
    answer = tokens[start:][np.logical_and.accumulate(supervised[start:])]
    return tokens[:start].tolist(), answer.tolist()


def spread_over(store: TokenStore, entry: int) -> Iterator[Exchange]:
    """A few exchanges from all over one source, so that any first few of them are spread too."""
    own = np.flatnonzero(store.entries[store.conversation] == entry)
    places = [int(n * 0.618 % 1 * len(own)) for n in range(_JUDGED) if len(own)]
    return (first_exchange(store, int(own[place])) for place in dict.fromkeys(places))


def are_foreign(author: Author, exchanges: Iterable[Exchange], temperature: float) -> bool:
    """Whether these answers surprise the target clearly more than its own would.

    Its own are taken to be sampled at the run's temperature, or at the usual one if that is higher.
    At 1 the test is weak, since a calibrated model finds people's prose as likely as its samples.
    """
    excess: list[float] = []
    temperature = max(temperature, _USUAL_TEMPERATURE)

    def exceeds(errors: float) -> bool:
        error = float(np.std(excess, ddof=1)) / math.sqrt(len(excess)) if excess[1:] else math.inf
        return bool(excess) and float(np.mean(excess)) > max(_LEAST_EXCESS, errors * error)

    for count, (prompt, whole) in zip(range(1, _JUDGED + 1), exchanges, strict=False):
        if answer := whole[:NEW_TOKENS]:
            chances = author.logits_along(prompt, answer).float().log_softmax(-1)
            usual = ((chances / temperature).softmax(-1) * chances).nansum(-1)
            chosen = chances.gather(1, torch.tensor(answer, device=chances.device)[:, None])[:, 0]
            excess += (usual - chosen).tolist()
        if count >= _FEWEST_JUDGED and exceeds(_ERRORS + 2):  # An early verdict must be surer.
            break
    return exceeds(_ERRORS)


@torch.inference_mode()
def logits_along(model: Any, prompt: list[int], answer: list[int]) -> Tensor:
    """The target's logits before each token of an answer, [len(answer), V]."""
    cache, whole = KVCache(model), prompt + answer[:-1]
    last = max(0, min(len(prompt) - 1, len(whole) - pass_length(whole)))
    for start in range(0, last, PREFILL_TOKENS):
        cache.extend([whole[:last][start : start + PREFILL_TOKENS]])
    return cache.extend([whole[last:]], keep=len(answer))[0]
