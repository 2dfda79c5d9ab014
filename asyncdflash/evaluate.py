"""Measure a drafter by real speculative decoding, beside plain decoding and prompt lookup."""

import logging
import time
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch

from asyncdflash.config import Config
from asyncdflash.data.chat.template import Spanned, require_fit
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts, Tally, about_images
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.store.prompts import KEY, prompt_key, text_key
from asyncdflash.errors import InputError, RunError
from asyncdflash.generate.batched import complete, for_drafts
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.prompts import Prompter
from asyncdflash.generate.recorded import Loaded
from asyncdflash.generate.speculative import Draft, features_along, redraft, speculate
from asyncdflash.model.drafter.folder import Saved, check_fits, load_drafter
from asyncdflash.model.target.pretrained import load_model, with_images
from asyncdflash.outputs.figures import Answer, apart, by_position, compare, judge, pooled, replay
from asyncdflash.outputs.folder import as_trained, learned_prompts
from asyncdflash.outputs.results import EvalResult
from asyncdflash.progress import phase
from asyncdflash.runtime.devices import check_devices, default_devices, is_out_of_memory
from asyncdflash.training.holdout import bars, if_above, in_effect
from asyncdflash.training.replica import Accepts, if_likeliest

log = logging.getLogger(__name__)


class _Prompt(NamedTuple):
    """This is the prompt of one row of the data."""

    source: str
    tokens: list[int]
    key: int  # a hash, to find it among the prompts that the drafter was trained on
    entry: int  # which of data.paths it came from


def evaluate(
    config: Config,
    drafter: str,
    limit: int | None = None,
    last_turn: bool = False,
    against: str | None = None,
) -> EvalResult:
    """Decode the first `limit` prompts of `config.data`, by default as the drafter was trained.

    A conversation's prompt ends before its first answer, or with `last_turn` before its last. The
    drafter that it is set `against` is measured on the same answers.
    """
    if config.generate.endpoint:
        raise InputError("eval needs the target's features, so it cannot use generate.endpoint")
    saved, other = load_drafter(drafter), None if against is None else load_drafter(against)
    config = with_images(as_trained(saved.folder, config))
    device = (config.workers.targets or default_devices())[0]
    check_devices([device])
    prompter = Prompter(config)
    for one in filter(None, (saved, other)):
        check_fits(one.spec, prompter.target)
    prompts, left_out = _read_prompts(config, prompter, limit, last_turn)
    try:
        with phase("loading the target"):
            model = load_model(config.target, device)
        with torch.cuda.device(-1 if model.device.index is None else model.device):
            result, answers = _measure(prompter, model, saved, prompts)
            result.findings[:0] = left_out
            if other:
                _set_against(result, prompter, model, [saved, other], prompts, answers)
            return result
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        raise RunError(
            f"out of memory on {device}; choose another with --set workers.targets=cuda:N, "
            "or lower data.max_length"
        ) from None


def _read_prompts(
    config: Config, prompter: Prompter, limit: int | None, last_turn: bool
) -> tuple[list[_Prompt], list[str]]:
    """Return the usable prompts, and a finding if the figure will lack some of the others."""
    prompts: list[_Prompt] = []
    skipped: dict[str, Tally] = {}
    counts = Counts()
    data = config.data.changed(answer_last=False)  # Only the openings are decoded.
    unfit = (
        f"prompts are over {prompter.longest:,} tokens (see data.max_length) "
        "or refused by the chat template"
    )
    with phase("reading the prompts", limit, "prompts") as progress:
        for conversation in read_conversations(data, counts):
            if (prompt := _prompt(conversation, prompter, last_turn)) and prompt.tokens:
                prompts.append(prompt)
                progress.advance()
                if len(prompts) == limit:
                    break
            else:
                reason = unfit if prompt else "rows have no user's turn"
                skipped.setdefault(reason, Tally(0, conversation.source)).count += 1
    for line in counts.lines()[1:]:  # The first has totals, which only a token store knows.
        log.warning("%s", line)
    findings = about_images(counts.blind, counts.unseen)
    for reason, rows in skipped.items():
        log.warning("%s %s, and are left out (first: %s)", f"{rows.count:,}", reason, rows.first)
        if reason == unfit:
            findings.insert(0, f"The figure leaves some out: {rows.count:,} {unfit}.")
    if not prompts:
        raise InputError(
            f"found no usable prompt in {', '.join(config.data.paths)}; "
            "eval needs prompts, or conversations with a user's turn"
        )
    return prompts, findings


def _prompt(conversation: Conversation, prompter: Prompter, last_turn: bool) -> _Prompt | None:
    """Return a row's prompt, if it has one. One too long or refused has no tokens."""
    source, pieces = conversation.source, conversation.pieces
    if pieces and pieces.are_tokens and not pieces.supervised[0] and any(pieces.supervised):
        require_fit(prompter.tokenizer, pieces, conversation.text, source)
        tokens = pieces.values[: pieces.supervised.index(True)]
        key = text_key(prompter.template.question_of(Spanned(tokens, [(len(tokens),) * 2])))
        if last_turn:
            starts = np.flatnonzero(np.diff(np.array(pieces.supervised, np.int8)) > 0)
            tokens = pieces.values[: starts[-1] + 1]
        fits = len(tokens) <= prompter.longest
        return _Prompt(source, tokens if fits else [], key, conversation.entry)
    if not (messages := conversation.opening(last_turn)):
        return None
    request = Request("", source, messages, conversation.tools, options=conversation.options)
    tokens = prompter.tokens(request) or []
    return _Prompt(source, tokens, prompt_key(conversation), conversation.entry)


def _measure(
    prompter: Prompter, model: Any, saved: Saved, prompts: list[_Prompt]
) -> tuple[EvalResult, list[Answer]]:
    """Decode each prompt plainly and speculatively, and compare the two."""
    config, options, stop = prompter.config, prompter.sampling, prompter.stop
    size = saved.spec.drafted + 1
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = {name: weight.to(embedding) for name, weight in saved.weights.items()}
    # Untimed, so that neither side pays for first calls and for paging the weights in.
    brief = options.changed(max_new_tokens=min(3, options.max_new_tokens))
    speculate(model, Draft(saved.spec, weights, embedding, head), prompts[0].tokens, stop, brief, 0)
    complete(model, [prompts[0].tokens], stop, brief, [0])

    answers: list[Answer] = []
    differing = []
    plain_tokens = 0
    seconds = plain_seconds = 0.0
    with phase("decoding", len(prompts), "prompts") as progress:
        for number, (source, prompt, *_) in enumerate(prompts):
            seed = config.seed << 32 | number
            draft = Draft(saved.spec, weights, embedding, head)
            # Both end by reading tokens back from the device, so the clock needs no other sync.
            began = time.perf_counter()
            [plain] = complete(model, [prompt], stop, options, [seed])
            between = time.perf_counter()
            decoded = speculate(model, draft, prompt, stop, options, seed)
            seconds += time.perf_counter() - between
            plain_seconds += between - began
            plain_tokens += len(plain)
            lookup = replay(prompt, decoded.tokens, size)
            answers.append(Answer(decoded.tokens, decoded.rounds, lookup))
            if options.temperature == 0 and decoded.tokens != plain:
                differing.append(source)
            length = pooled([answer.rounds for answer in answers])
            progress.advance(note=f"(acceptance length {length or 0:.2f})")
    tokens = sum(len(answer.tokens) for answer in answers)
    rounds = [count for answer in answers for count in answer.rounds]
    trained, doubts = _overlap(saved, prompts)
    figures = judge(answers)
    figures.findings = doubts + figures.findings
    figures.sampling = in_effect(options)
    names = [*dict.fromkeys(config.data.paths)]
    figures.by_source = apart(answers, [one.entry for one in prompts], names)
    result = EvalResult(
        **vars(figures),
        target=config.target.model,
        device=str(embedding.device),
        dtype=str(embedding.dtype).removeprefix("torch."),
        block_size=saved.spec.block_size,
        prompts=len(prompts),
        tokens=tokens,
        verifications=len(rounds),
        acceptance_by_slot=[fmean([n > slot for n in rounds] or [0]) for slot in range(1, size)],
        tokens_per_second=tokens / seconds,
        plain_tokens_per_second=plain_tokens / plain_seconds,
        speedup=(tokens / seconds) / (plain_tokens / plain_seconds),
        identical=not differing if options.temperature == 0 else None,
        differing=differing,
        trained_prompts=trained,
        by_position=by_position(
            (len(one.tokens), answer.rounds) for one, answer in zip(prompts, answers, strict=True)
        ),
    )
    return result, answers


def _set_against(
    result: EvalResult,
    prompter: Prompter,
    model: Any,
    both: list[Saved],
    prompts: list[_Prompt],
    answers: list[Answer],
) -> None:
    """Have both drafters draft along the answers, with the same luck if the drafts are sampled."""
    options, layers = prompter.sampling, sorted({n for one in both for n in one.spec.target_layers})
    embedding, head = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    weights = [{name: w.to(embedding) for name, w in one.weights.items()} for one in both]
    counts: dict[int, Any] = defaultdict(int)  # Copies of a prompt are one piece of evidence.
    with phase("comparing the drafters", len(prompts), "prompts") as progress:
        for prompt, answer in zip(prompts, answers, strict=True):
            tokens, start = [*prompt.tokens, *answer.tokens], len(prompt.tokens)
            features = features_along(model, layers, tokens[:-1])
            accepts: Accepts = if_likeliest
            if options.temperature:
                heights = bars(Loaded(model), options, prompt.tokens, tokens[start:])
                accepts = if_above(for_drafts(options), start, heights)
            along = features, tokens, start, start + options.max_new_tokens, accepts
            ours, theirs = (
                redraft(Draft(one.spec, own, embedding, head), *along)
                for one, own in zip(both, weights, strict=True)
            )
            counts[prompt.key] += np.array([sum(ours), len(ours), len(theirs)])
            progress.advance()
    result.difference, result.difference_error, result.verdict = compare(
        one.tolist() for one in counts.values()
    )
    committed, _, verifications = np.sum([*counts.values()], 0).tolist()
    result.other_acceptance_length = committed / verifications if verifications else None
    if met := _overlap(both[1], prompts)[0]:
        result.findings.append(
            f"The other drafter's figure is too high for new prompts: it was trained on {met:,} of "
            f"these {len(prompts):,}."
        )


def _overlap(saved: Saved, prompts: list[_Prompt]) -> tuple[int | None, list[str]]:
    """Count the prompts that the drafter was trained on, and warn of those and of repeats."""
    keys, findings = np.array([prompt.key for prompt in prompts], KEY), []
    learned = learned_prompts(saved.folder)
    met = None if learned is None else np.flatnonzero(np.isin(keys, learned))
    if met is not None and len(met):
        findings.append(
            f"The figure is too high for new prompts: {len(met):,} of these {len(keys):,} were "
            f"trained on (first: {prompts[met[0]].source})."
        )
    if (distinct := len(np.unique(keys))) < len(keys):
        findings.append(
            f"Only {distinct:,} of these {len(keys):,} prompts are distinct, so the figure is less "
            "certain than its error suggests."
        )
    return None if met is None else len(met), findings
