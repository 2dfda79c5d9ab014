"""What a run will read and write. Where answers are still to be written, it is foreseen."""

import itertools
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from asyncdflash.base.errors import InputError
from asyncdflash.base.progress import phase
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.steps import Steps
from asyncdflash.data.store.tokenise import TokenStore, prepare
from asyncdflash.generate.dialogue import Dialogue
from asyncdflash.generate.prompts import Prompter
from asyncdflash.plan.planner import Plan
from asyncdflash.run.figures import agreement
from asyncdflash_cache import Cache

_SAMPLED = 200  # conversations
_FILLER = " the answer is"
_MADE_UP_PROMPT = 64  # tokens


@dataclass(frozen=True)
class Answers:
    """The answers that the target is to write."""

    count: float
    tokens: int  # of each
    prompt: float  # the mean length of their prompts
    shared: int  # tokens that all the prompts begin with, which are read only once


@dataclass(frozen=True)
class Workload:
    """A run's tokens, of which it trains on the first `trained` sequences in these `steps`."""

    store: TokenStore
    trained: int
    steps: Steps
    answers: Answers | None = None  # if so, the store is a sample, repeated, with filler in it


def expected_workload(plan: Plan) -> Workload:
    """Answer a sample of the data with filler of the greatest length, and scale that up."""
    config, recipe, prompter = plan.config, plan.recipe, Prompter(plan.config)
    filler, length = (
        prompter.tokenizer.encode(_FILLER, add_special_tokens=False),
        config.generate.max_new_tokens,
    )
    made_up = prompter.tokenizer.decode(np.resize(filler, _MADE_UP_PROMPT).tolist())
    sample, total = _sample(
        plan, Conversation([{"role": "user", "content": made_up}], "data.invent")
    )
    prompts, answered = [], []
    for conversation in sample:
        dialogue = Dialogue("", conversation, config.data.regenerate)
        while not dialogue.finished:
            request, reply = dialogue.request(), None
            if prompt := prompter.tokens(request):
                prompts.append(prompt)
                reply = prompter.answer(request, np.resize(filler, length).tolist())
            dialogue.accept(reply)
        if dialogue.row():
            answered.append(replace(conversation, messages=dialogue.messages, answer_last=False))
    folder, skip = Cache(config.cache.folder).tokens, config.data.skip_malformed
    store = prepare(
        answered, prompter.template, recipe.max_length, folder, Counts(), skip_malformed=skip
    )
    if not len(store):
        raise InputError(
            f"nothing to learn in {', '.join(config.data.entries)}: a prompt must leave room for "
            "its answer; raise data.max_length, or lower generate.max_new_tokens"
        )
    scale = total / len(sample)
    store = store.reordered(np.resize(np.arange(len(store)), round(len(store) * scale)))
    trained = max(1, len(store) - (config.data.holdout or 0))
    steps = Steps(
        store,
        trained,
        seed=recipe.seed,
        step_tokens=recipe.step_tokens,
        anchors=recipe.anchors,
        steps=recipe.duration if recipe.unit == "steps" else None,
        epochs=recipe.duration if recipe.unit == "epochs" else None,
    )
    count, prompts = len(prompts) * scale, prompts or [[]]
    # The stand-ins for made-up prompts are all alike, and real ones are not.
    shared = 0 if config.data.invent else agreement(min(prompts), max(prompts))
    answers = Answers(count, length, sum(map(len, prompts)) / len(prompts), shared)
    return Workload(store, trained, steps, answers)


def _sample(plan: Plan, made_up: Conversation) -> tuple[list[Conversation], int]:
    """Draw conversations evenly from all the data, in one pass, and count them all."""
    data, random, total = plan.config.data, Random(0), 0
    sample: list[Conversation] = []
    given = read_conversations(data, Counts()) if data.paths else ()
    with phase("reading the prompts"):
        for total, one in enumerate(
            itertools.chain(given, itertools.repeat(made_up, data.invent)), 1
        ):
            if len(sample) < _SAMPLED:
                sample.append(one)
            elif (place := random.randrange(total)) < _SAMPLED:
                sample[place] = one
    return sample, total
