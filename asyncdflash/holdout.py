"""Held-out acceptance length: the figure that greedy serving will show, without decoding.

Greedy speculative decoding always writes the target's own answer. So that answer is written once,
the drafter drafts from every position of it in one pass, and the rounds are replayed.
"""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from asyncdflash.config import GenerateConfig
from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.dataset import Dataset
from asyncdflash.decoding.batched import complete
from asyncdflash.files import write_atomically
from asyncdflash.model.pretrained import stop_tokens
from asyncdflash.progress import phase

FORMAT = 1
NEW_TOKENS = 128
_TEXT_PROMPT = 32  # plain text has no prompt, so its opening serves as one


def answered(
    dataset: Dataset, model: Any, tokenizer: Any, max_length: int, path: Path
) -> list[Sample]:
    """The held-out prompts with the target's greedy answers, which `path` keeps for a resume."""
    prompts = []
    for index in dataset.held_out:
        tokens, supervised = dataset.store[index]
        start = int(supervised.argmax())
        prompts.append(
            tokens[: start if start > 1 else min(_TEXT_PROMPT, len(tokens) // 2)].tolist()
        )
    if not prompts:
        return []
    answers = _kept(path, prompts)
    if answers is None:
        with phase(f"answering {len(prompts)} held-out prompts"):
            options = GenerateConfig(max_new_tokens=min(NEW_TOKENS, max_length), batch_size=16)
            seeds = [0] * len(prompts)
            answers = complete(model, prompts, stop_tokens(model, tokenizer), options, seeds)
        write_atomically(
            path, orjson.dumps({"format": FORMAT, "prompts": prompts, "answers": answers})
        )
    samples = []
    for prompt, answer in zip(prompts, answers, strict=True):
        tokens = np.array(prompt + answer, np.int32)[:max_length]
        supervised = np.arange(len(tokens)) >= len(prompt)
        if len(anchors := possible_anchors(supervised)):
            samples.append(Sample(tokens, supervised, anchors))
    return samples


def acceptance_length(guesses: Sequence[Sequence[int]]) -> float:
    """Pooled, from each answer's count of right tokens at every anchor."""
    rounds = 0
    for right in guesses:
        position = 0
        while position < len(right):
            position += right[position] + 1
            rounds += 1
    return sum(map(len, guesses)) / rounds


def _kept(path: Path, prompts: list[list[int]]) -> list[list[int]] | None:
    with suppress(OSError, ValueError, KeyError):
        kept = orjson.loads(path.read_bytes())
        if kept["format"] == FORMAT and kept["prompts"] == prompts:
            return kept["answers"]
    return None
