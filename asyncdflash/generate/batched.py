"""Plain decoding: many prompts at once with no padding, and how each token is chosen.

A batch holds prompts of similar length. They are read together as far as the shortest goes; from
there each step feeds a row its next prompt token or, once those run out, the token it chose. That
takes a few more steps than padding, but needs no mask: attention keeps its fused kernel with no
copies of grouped keys, a common prefix is computed once, and sliding windows and recurrent states
are exact.

Randomness comes in as plain uniform numbers from a private `random.Random`, so a prompt's draws
depend on neither its neighbours, the device nor torch's global generator.
"""

import logging
import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from random import Random
from typing import Any

import psutil
import torch
from torch import Tensor

from asyncdflash.config import GenerateConfig
from asyncdflash.data.read.images import images_end, is_text
from asyncdflash.errors import RunError
from asyncdflash.generate.kv_cache import SPARE_POSITIONS, KVCache
from asyncdflash.model.target.features import Tap
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.outputs.figures import agreement
from asyncdflash.runtime.devices import is_out_of_memory

log = logging.getLogger(__name__)

PREFILL_TOKENS = 4096  # per forward pass, which bounds the activations
_CPU_PASS = 10**12  # tokens times parameters. More would hold up progress and Ctrl-C for minutes.
_BYTES_PER_LOGIT = 48  # Sampling holds several copies of a row's logits, in float64.
LEAST_SPREAD = 64  # Prompts that differ by no more tokens than this may always share a batch.

# Where a container's limit and its use are, in the two versions of Linux's control groups.
_PROC, _SYS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_CGROUPS = {"": ("memory.max", "anon"), "memory": ("memory.limit_in_bytes", "total_rss")}


@dataclass(frozen=True)
class Capture:
    """A capture asks for the features that the target computes anyway as it writes."""

    layers: Sequence[int]
    # It takes a conversation's name, all its tokens, and the features of all but the last token.
    keep: Callable[[str, list[int], torch.Tensor], None]


@dataclass
class _Continuation:
    """This is one row of a batch: a prompt, and what the target has written after it so far."""

    prompt: list[int]
    rng: Random
    answer: list[int] = field(default_factory=list)
    features: list[torch.Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.seen = tally(self.prompt)

    def token(self, position: int) -> int:
        """Return the token to feed at `position`: the prompt's, or else the last one chosen."""
        return self.prompt[position] if position < len(self.prompt) else self.answer[-1]


def complete(
    model: Any,
    prompts: list[list[int]],
    stop: list[int],
    options: GenerateConfig,
    seeds: list[int],
    on_step: Callable[[int, int], None] = lambda read, written: None,
    tap: Tap | None = None,
    on_features: Callable[[int, list[int], torch.Tensor], None] = lambda *_: None,
    planned: bool = False,
) -> list[list[int]]:
    """Return each prompt's new tokens, with the stop token if it was reached.

    `on_step` hears how many tokens each forward pass read and wrote, and may raise to end the work.
    With a `tap`, `on_features` gets each prompt's index, and then its tokens and their features.
    If the caller has `planned` the memory, the prompts are taken to fit.
    """
    answers: list[list[int]] = [[] for _ in prompts]
    fit = rows_that_fit(model) if len(prompts) > 1 and not planned else None
    waiting = plan_batches([*map(len, prompts)], options, fit, [*map(images_end, prompts)])
    while waiting:
        batch = waiting.pop()
        rows = [_Continuation(prompts[index], Random(seeds[index])) for index in batch]
        try:
            _decode(KVCache(model), tap, rows, set(stop), options, on_step)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            if len(batch) == 1:
                raise RunError(
                    f"out of memory on {model.device} with one prompt of {len(rows[0].prompt):,} "
                    "tokens; lower data.max_length or generate.max_new_tokens"
                ) from None
            log.warning(
                "out of memory with %d prompts at once, so halving the batch; "
                "a lower generate.batch_size saves the failed try",
                len(batch),
            )
            waiting += [batch[: len(batch) // 2], batch[len(batch) // 2 :]]
        else:
            for index, row in zip(batch, rows, strict=True):
                answers[index] = row.answer
                if tap:
                    on_features(index, row.prompt + row.answer, torch.cat(row.features))
    return answers


def plan_batches(
    lengths: Sequence[int],
    options: GenerateConfig,
    fit: Callable[[int], int] | None = None,
    ends: Sequence[int] = (),
) -> list[list[int]]:
    """Group the prompts' indices by length. `fit` says how many rows of a length there is room for.

    `ends` has where each one's images end, which must be within its batch's shortest prompt.
    Resuming relies on this being a pure function.
    """
    # Each token of difference in length costs the batch a step.
    spread = max(options.max_new_tokens, LEAST_SPREAD)
    batches: list[list[int]] = []
    for index in sorted(range(len(lengths)), key=lengths.__getitem__):
        last, size = batches[-1] if batches else [], options.batch_size
        if fit:
            size = min(size, fit(lengths[index] + options.max_new_tokens))
        if ends and last and ends[index] > lengths[last[0]]:
            size = 0
        if 0 < len(last) < size and lengths[index] - lengths[last[0]] <= spread:
            last.append(index)
        else:
            batches.append([index])
    return batches


def pass_length(tokens: Sequence[int]) -> int:
    """Return how many of one row's tokens a pass reads. With images it reads them all."""
    return len(tokens) if images_end(tokens) else PREFILL_TOKENS


def rows_that_fit(model: Any, tapped: int = 0, lanes: int = 1) -> Callable[[int], int]:
    """Return a function from a row's positions to the number of such rows that a batch may hold.

    A host that runs out of memory kills the process with no error to catch, so this is planned.
    Rows get three quarters of what is free, and a pass's activations the rest. `lanes` batches
    share the host, which also keeps the features of `tapped` layers. The number is rounded down to
    two binary digits, so that it seldom changes with the free memory.
    """
    spec, size = TargetSpec.of(model.config), model.dtype.itemsize
    head = max(spec.head_dim, getattr(model.config.get_text_config(), "qk_head_dim", 0))
    cached, kept = 2 * spec.layers * spec.kv_heads * head * size, tapped * spec.hidden_size * size
    host = free_memory(torch.device("cpu")) // lanes // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cards = {one.device for one in model.parameters() if one.device.type == "cuda"}
    room = sum(map(free_memory, cards)) if cards else host

    def fit(length: int) -> int:
        row = cached * (length + SPARE_POSITIONS) + _BYTES_PER_LOGIT * spec.vocab_size
        features = kept * length
        rows = min(room // row, host // max(features, 1)) if cards else room // (row + features)
        rows = 3 * rows // 4
        coarse = max(0, rows.bit_length() - 2)
        return rows >> coarse << coarse

    return fit


def free_memory(device: torch.device) -> int:
    """Return the bytes that this process can still take on a device, within a container's limit."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available
    for line in _PROC.read_text().splitlines() if _PROC.exists() else ():
        _, kind, own = line.split(":", 2)
        group = Path(own.lstrip("/"))
        for folder in (_SYS / kind / one for one in (group, *group.parents)):
            with suppress(KeyError, OSError, ValueError):  # This group has no limit on memory.
                limit, used = _CGROUPS[kind]
                use = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                free = min(free, int((folder / limit).read_text()) - int(use[used]))
    return max(free, 0)


@torch.inference_mode()
def _decode(
    cache: KVCache,
    tap: Tap | None,
    rows: list[_Continuation],
    stop: set[int],
    options: GenerateConfig,
    on_step: Callable[[int, int], None],
) -> None:
    def extend(tokens: list[list[int]]) -> torch.Tensor:
        """Append a row of `tokens` to each row, or one to all; return the logits [rows, V]."""
        logits = cache.extend(tokens)[:, 0]
        if tap:
            features = tap.take().cpu().expand(len(rows), -1, -1)
            for row, own in zip(rows, features, strict=True):
                row.features.append(own)
        return logits

    def prefill(readers: list[_Continuation], end: int) -> torch.Tensor:
        width = max(per_pass // len(readers), 1)
        for start in range(cache.length, end, width):
            logits = extend([row.prompt[start : min(start + width, end)] for row in readers])
            on_step(len(readers) * (cache.length - start), 0)
        return logits

    def read_apart(end: int) -> torch.Tensor:
        """Read each row alone and in one pass, as its images need, and gather the rows."""
        found = []
        for index, row in enumerate(rows):
            own = KVCache(cache.model) if index else cache
            found.append(own.extend([row.prompt[:end]])[:, 0])
            row.features += [tap.take()[0].cpu()] if tap else []
            if index:
                cache.put(index, len(rows), own)
            else:
                cache.select([0] * len(rows))
            on_step(end, 0)
        return torch.cat(found)

    per_pass = PREFILL_TOKENS
    if cache.device.type == "cpu" and len(rows) > 1:
        per_pass = min(per_pass, max(_CPU_PASS // cache.model.num_parameters(), 128))
    prompts = [row.prompt for row in rows]
    shortest = min(map(len, prompts))
    if any(map(images_end, prompts)):
        logits = read_apart(shortest)
    else:
        # What the first and last in sorted order begin with, all begin with. It is read only once.
        if len(rows) > 1 and (shared := min(agreement(min(prompts), max(prompts)), shortest - 1)):
            prefill(rows[:1], shared)
            cache.select([0] * len(rows))
        logits = prefill(rows, shortest)
    while True:
        writing = [i for i, row in enumerate(rows) if len(row.prompt) <= cache.length]
        if len(writing) < len(rows):  # The host waits for the device to take the indices.
            logits = logits[writing]
        logits = penalised(logits, [rows[i].seen for i in writing], options)
        tokens = choose(logits, options, [rows[i].rng for i in writing])
        ended = []
        for i, token in zip(writing, tokens, strict=True):
            rows[i].answer.append(token)
            rows[i].seen[token] += 1
            if token in stop or len(rows[i].answer) == options.max_new_tokens:
                ended.append(i)
        on_step(len(rows) - len(writing), len(writing))
        if len(ended) == len(rows):
            return
        if ended:
            # The last rows fill the gaps, so that the others' keys and values stay where they are.
            order = list(range(len(rows)))
            for i in reversed(ended):
                order[i] = order[-1]
                order.pop()
            cache.select(order)
            rows = [rows[i] for i in order]
        logits = extend([[row.token(cache.length)] for row in rows])


def penalised(logits: Tensor, seen: Iterable[Mapping[int, int]], options: GenerateConfig) -> Tensor:
    """Apply the penalties to logits [n, V], as vLLM defines them.

    `seen` has each row's tokens so far, with how often each is in the answer: 0 if only the prompt
    has it. It is not read if no penalty is set.
    """
    repetition = options.repetition_penalty or 1
    presence, frequency = options.presence_penalty or 0, options.frequency_penalty or 0
    if (repetition == 1 and not (presence or frequency)) or not len(logits):
        return logits
    width, logits = logits.shape[1], logits.float()
    pairs = [(i * width + token, n) for i, row in enumerate(seen) for token, n in row.items()]
    places, counts = torch.tensor(pairs, device=logits.device).T
    scores = logits.take(places)
    scores = torch.where(scores > 0, scores / repetition, scores * repetition)
    return logits.put(places, scores - frequency * counts - presence * (counts > 0))


def tally(prompt: Iterable[int], answer: Iterable[int] = ()) -> Counter[int]:
    """Return one row's `seen`, for `penalised`."""
    seen = Counter(dict.fromkeys(filter(is_text, prompt), 0))
    seen.update(answer)
    return seen


def probabilities(logits: Tensor, options: GenerateConfig) -> Tensor:
    """Turn logits [n, V] into probabilities, by temperature, min-p, top-k and top-p in turn.

    That is vLLM's order. A setting that is None is off.
    """
    scores = logits.float()
    scores = (scores - scores.amax(-1, keepdim=True)).double() / options.temperature
    if options.min_p:
        scores = scores.masked_fill(scores < math.log(options.min_p), -torch.inf)
    if options.top_k and options.top_k < scores.shape[-1]:
        least = scores.topk(options.top_k).values[:, -1:]
        scores = scores.masked_fill(scores < least, -torch.inf)
    chances = scores.softmax(-1)
    if options.top_p is None or options.top_p == 1:
        return chances
    ranked, order = chances.sort(descending=True, stable=True)
    beyond = ranked.cumsum(-1) - ranked >= options.top_p
    chances = chances.scatter(-1, order, ranked.masked_fill(beyond, 0))
    return chances / chances.sum(-1, keepdim=True)


def for_drafts(options: GenerateConfig) -> GenerateConfig:
    """Return how drafts are sampled: at the temperature alone, as in vLLM and SGLang."""
    return GenerateConfig(temperature=options.temperature)


def draw(weights: Tensor, rngs: Sequence[Random]) -> list[int]:
    """Draw one token per row of `weights` [n, V], which need not sum to one."""
    running = weights.cumsum(-1)
    # In (0, 1], so that the search can land on no token of weight zero.
    shares = running.new_tensor([1 - rng.random() for rng in rngs])[:, None]
    return torch.searchsorted(running, shares * running[:, -1:])[:, 0].tolist()


def choose(logits: Tensor, options: GenerateConfig, rngs: Sequence[Random]) -> list[int]:
    """Choose one token per row of `logits` [n, V]: the likeliest, or a sample."""
    if options.temperature == 0:
        return logits.argmax(-1).tolist()
    return draw(probabilities(logits, options), rngs)
