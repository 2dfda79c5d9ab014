"""Held-out acceptance length: the figure that serving will show, without decoding.

Speculative decoding always writes an answer that the target could have written alone. So that
answer is written once, the drafter drafts from every position of it in one pass, and the rounds are
replayed. When sampling, a token to which the target gives p and the drafter q was an accepted draft
with chance min(1, q / p). So it counts if q is above a bar, drawn once between 0 and p.
"""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from asyncdflash.config import Config, GenerateConfig
from asyncdflash.data.read.images import decoded
from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.errors import InputError
from asyncdflash.files import read_stored, write_stored
from asyncdflash.generate.batched import (
    for_drafts,
    penalised,
    probabilities,
    tally,
)
from asyncdflash.generate.prompts import stop_tokens
from asyncdflash.generate.recorded import Author, are_foreign, first_exchange
from asyncdflash.model.target.sampling import OFF, PENALTIES_OFF, generation_config, with_defaults
from asyncdflash.model.transfer import upload
from asyncdflash.outputs.figures import NEW_TOKENS, Answer, band_of, replay
from asyncdflash.progress import phase
from asyncdflash.training.dataset import Dataset
from asyncdflash.training.replica import Accepts, if_likeliest
from asyncdflash.training.start import Start

FORMAT = 1
_PLAIN, _PLAIN_TOKENS = 8, 48  # answers that are also written with plain greedy decoding


@dataclass(frozen=True)
class HeldOut:
    """The held-out prompts with the target's answers."""

    samples: list[Sample] = field(default_factory=list)
    # For each, the data's own sequence if that begins with it, since its features may be kept.
    read_as: list[Sample] = field(default_factory=list)
    foreign: bool = False  # whether the data's own answers are unlike any that the target writes
    entries: list[int] = field(default_factory=list)  # the source of each sample
    unlearned: list[bool] = field(default_factory=list)  # by this run, and by its start
    accepts: list[Accepts] = field(default_factory=list)  # the test of each sample's drafts
    sampling: dict[str, float] = field(default_factory=dict)  # with which they were answered
    doubts: list[str] = field(default_factory=list)  # about any figure that is measured on them


def sampling(config: Config) -> GenerateConfig:
    """How the target will sample in serving, and so how it answers the held-out prompts."""
    options = config.generate.changed(temperature=config.serve.temperature)
    return with_defaults(options, generation_config(config.target))


def in_effect(options: GenerateConfig) -> dict[str, float]:
    """The temperature, and the filters and penalties that change an answer."""
    keys = OFF if options.temperature else PENALTIES_OFF
    acting = {
        key: value for key in keys if (value := getattr(options, key)) not in (None, OFF[key])
    }
    return {"temperature": options.temperature} | acting


def read_kept(path: Path) -> dict[str, Any]:
    """What `answered` stored, or nothing if the file is missing or damaged."""
    with suppress(OSError, InputError):
        return read_stored(path, FORMAT, "prompts", "answers")
    return {}


def answered(start: Start, author: Author) -> HeldOut:
    """The target's answers to the held-out prompts, from the run's folder or else written there.

    Kept answers keep their sampling, so that all of a run's figures can be compared.
    """
    dataset, config, path = start.dataset, start.plan.config, start.run.holdout
    given = [first_exchange(dataset.store, index) for index in dataset.held_out]
    if not (prompts := [prompt for prompt, _ in given]):
        return HeldOut()
    kept, options, max_length = read_kept(path), sampling(config), config.data.max_length
    if (kept.get("prompts"), kept.get("temperature", 0)) != (prompts, options.temperature):
        kept = {}
    if "foreign" not in kept:
        with phase(f"answering {len(prompts)} held-out prompts"):
            longest = min(NEW_TOKENS, max_length)
            ready = [answer for _, answer in given] if _as_written(start, options) else []
            kept = kept or _answer(author, start, prompts, longest, options, ready)
            ours = config.data.regenerate and not config.generate.endpoint
            kept["foreign"] = not ours and are_foreign(author, given, config.generate.temperature)
        write_stored(path, FORMAT, kept, start.run.mode)
    # A file that does not state its sampling had no penalties, and its drafts had the filters.
    used = kept.get("sampling", in_effect(options.changed(**PENALTIES_OFF)))
    drafts = for_drafts(options) if "sampling" in kept else options
    held_out = HeldOut(foreign=kept["foreign"], sampling=used)
    learned = np.isin(dataset.store.prompts[dataset.held_out], start.trained_prompts)
    for number, (prompt, answer) in enumerate(zip(prompts, kept["answers"], strict=True)):
        tokens = np.array(prompt + answer, np.int32)[:max_length]
        supervised = np.arange(len(tokens)) >= len(prompt)
        if len(anchors := possible_anchors(supervised)):
            held_out.samples.append(Sample(tokens, supervised, anchors))
            whole = Sample(*dataset.store[dataset.held_out[number]], anchors)
            same = np.array_equal(whole.tokens[: len(tokens)], tokens)
            same &= bool(whole.supervised[len(prompt) : len(tokens)].all())
            held_out.read_as.append(whole if same else held_out.samples[-1])
            held_out.entries.append(dataset.entry(dataset.held_out[number]))
            held_out.unlearned.append(not learned[number])
            held_out.accepts.append(
                if_above(drafts, len(prompt), kept["bars"][number])
                if options.temperature
                else if_likeliest
            )
    return held_out


def _as_written(start: Start, options: GenerateConfig) -> bool:
    """Whether the run's own answers are the very ones that the held-out prompts would get."""
    how, answers = start.plan.config.generate, start.identity.get("answers", {})
    return (
        start.dataset.counts.get("mixed") == 0
        and answers["generate.max_new_tokens"] >= NEW_TOKENS
        and not (options.temperature or how.temperature or how.endpoint)
    )


def _answer(
    author: Author,
    start: Start,
    prompts: list[list[int]],
    longest: int,
    options: GenerateConfig,
    ready: list[list[int]],
) -> dict[str, Any]:
    """What `answered` stores. The target need not write the answers that are `ready`."""
    eos = generation_config(start.plan.config.target).get("eos_token_id")
    stop = stop_tokens(eos, start.tokenizer)

    def write(prompts: list[list[int]], how: GenerateConfig, most: int) -> list[list[int]]:
        how = how.changed(max_new_tokens=most, batch_size=16)
        return author.complete(prompts, stop, how, list(range(len(prompts))))

    ends = (next((n for n, token in enumerate(one, 1) if token in stop), None) for one in ready)
    answers = [one[:end][:longest] for one, end in zip(ready, ends, strict=True)]
    answers = answers or write(prompts, options, longest)
    kept: dict[str, Any] = {"prompts": prompts, "answers": answers, "sampling": in_effect(options)}
    if options.temperature:
        kept["temperature"] = options.temperature
        kept["bars"] = [*map(partial(bars, author, options), prompts, answers)]
    if kept["sampling"] != {"temperature": 0}:
        # `bench` knows the target by these, since servers differ in how they penalise.
        kept["plain"] = write(prompts[:_PLAIN], GenerateConfig(), min(_PLAIN_TOKENS, longest))
    return kept


def bars(
    author: Author, options: GenerateConfig, prompt: list[int], answer: list[int]
) -> list[float]:
    """For each token of a sampled answer, the chance that a drafter must exceed to draft it."""
    logits = author.logits_along(prompt, answer)
    logits = penalised(logits, (tally(prompt, answer[:n]) for n in range(len(answer))), options)
    chances = probabilities(logits, options)[range(len(answer)), answer].cpu().numpy()
    return (chances * np.random.RandomState(prompt + answer).rand(len(answer))).tolist()


def if_above(options: GenerateConfig, start: int, heights: list[float]) -> Accepts:
    """The test of drafts sampled by `options`, given the `bars` of an answer from `start` on."""

    def accepts(logits: Tensor, tokens: Tensor, positions: NDArray[np.int64]) -> Tensor:
        chances = probabilities(logits, options).gather(1, tokens[:, None])[:, 0]
        return chances > upload(np.take(heights, positions - start), logits.device)

    return accepts


def replayed(sample: Sample, right: Sequence[int], block_size: int) -> Answer:
    """An answer's rounds with the drafter and with prompt lookup."""
    prompt, answer = (part.tolist() for part in np.split(sample.tokens, sample.anchors[:1]))
    return Answer(answer, rounds(right), replay(prompt, answer, block_size))


def openings(dataset: Dataset, indices: Iterable[int]) -> list[Sample]:
    """These sequences with the data's own answers, and an anchor at each of their first tokens."""
    sequences = (dataset.store[index] for index in indices)
    return [Sample(*one, possible_anchors(one[1])[:NEW_TOKENS]) for one in sequences]


def in_each_band(dataset: Dataset, indices: Iterable[int]) -> list[Sample]:
    """These sequences with their own answers, and a run of anchors in each band of positions."""
    samples = []
    for tokens, supervised in (dataset.store[index] for index in indices):
        left, runs = possible_anchors(supervised), []
        while len(left):
            stop = band_of(int(left[0]))[1]
            runs.append(stretches(left[left < stop])[0][:NEW_TOKENS])
            left = left[left >= stop]
        samples.append(Sample(tokens, supervised, np.concatenate(runs)))
    return samples


def stretches(anchors: NDArray[np.int64]) -> list[NDArray[np.int64]]:
    """Split ascending anchors into runs of neighbours."""
    return np.split(anchors, np.flatnonzero(np.diff(anchors) > 1) + 1)


def rounds_by_stretch(sample: Sample, right: Sequence[int]) -> Iterator[tuple[int, list[int]]]:
    """Each run of a sample's anchors, as its first position and its rounds."""
    for run in stretches(sample.anchors):
        first = int(sample.anchors.searchsorted(run[0]))
        yield int(run[0]), rounds(right[first : first + len(run)])


def rounds(right: Sequence[int]) -> list[int]:
    """The tokens that each verification commits, from the count of right ones at every anchor."""
    committed, position = [], 0
    while position < len(right):
        committed.append(min(right[position] + 1, len(right) - position))
        position += committed[-1]
    return committed


def acceptance_length(guesses: Sequence[Sequence[int]]) -> float:
    """The tokens committed for each verification, pooled over the answers."""
    return sum(map(len, guesses)) / sum(len(rounds(right)) for right in guesses)


def by_slot(guesses: Sequence[Sequence[int]], block_size: int) -> list[float]:
    """From slot 1, the share of verifications that went on past it, as `eval` counts."""
    committed = np.concatenate([rounds(right) for right in guesses])
    return [round(float((committed > slot).mean()), 4) for slot in range(1, block_size)]


def in_rounds(sample: Sample, right: Sequence[int], tokenizer: Any) -> dict[str, Any]:
    """An answer's text, cut into what each verification took from the drafter and the target."""
    start = int(sample.anchors[0])
    ends = [start + 1]
    for count in rounds(right):
        ends += [ends[-1] + count - 1, ends[-1] + count]
    # A character may span tokens, so each piece is what the text gains by it.
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    texts = [decode(sample.tokens[start:end]).rstrip("\N{REPLACEMENT CHARACTER}") for end in ends]
    pieces = [after[len(before) :] for before, after in pairwise(texts)]
    pairs = zip(pieces[::2], pieces[1::2], strict=True)
    return {
        "format": FORMAT,
        "prompt": decoded(tokenizer, sample.tokens[:start]),
        "first": texts[0],
        "blocks": [{"drafted": drafted, "target": own} for drafted, own in pairs],
    }
