"""Whose answers a run learns from: the data's, or those that the target writes now."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import Any

from asyncdflash.config import DataConfig
from asyncdflash.data.store.tokenise import TokenStore, content_key, open_data
from asyncdflash.data.traffic import differences
from asyncdflash.files import expanded
from asyncdflash.generate.batched import Capture
from asyncdflash.generate.job import ForRun, generate_together
from asyncdflash.generate.prompts import Prompter
from asyncdflash.generate.recorded import (
    Author,
    Loaded,
    Recorded,
    are_foreign,
    spread_over,
    with_length,
)
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.outputs.folder import run_of
from asyncdflash.plan.estimate import Workload, expected_workload
from asyncdflash.progress import phase
from asyncdflash.runtime.devices import release_memory
from asyncdflash.training import resume
from asyncdflash.training.clock import Rounds
from asyncdflash.training.setup import Setup
from asyncdflash.training.vllm_target import VllmTarget
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Choice:
    """What a run has decided about its answers."""

    writes: bool  # whether it has a file of its own answers
    rewrites: bool  # whether the data's answers are replaced there
    rounds: list[int] | None = None  # how many conversations the clock allowed at each turn
    keeps: list[int] = field(default_factory=list)  # the sources whose answers are its own already


@dataclass(frozen=True)
class Answers:
    """Where a run's answers are: in the user's data, which is then tokenised, or in its folder."""

    files: str | None  # a checksum of the data's files
    choice: Choice
    given: TokenStore | None = None
    counts: dict[str, int] = field(default_factory=dict)  # of those in its folder
    identity: dict[str, Any] = field(default_factory=dict)  # likewise


def write_answers(setup: Setup, choice: Choice | None = None) -> Answers:
    """Have the target write the answers that the data lacks, unless the `choice` has been made.

    Once a run has trained on its answers they stay as they are, so it then needs no server.
    """
    run, cluster, config = setup.run, setup.run.cluster, setup.plan.config
    data, answers, given = config.data, run.folder.answers, None
    if run.saved and run.saved["decided"]["answers"]:
        choice = Choice(**run.saved["decided"]["answers"])
    with cluster.together():
        files = content_key(DataConfig(paths=data.paths)) if data.paths else None
        if cluster.leads and not run.saved:
            for line in differences(config, setup.template.tokenizer):
                log.warning("%s", line)
        if data.paths and not (data.rewrites or (choice and choice.writes)):
            given = open_data(data, setup.template, Cache(config.cache.folder).tokens)
    if given is not None:
        cluster.agree({"data.paths: prompts with no answer": given.counts.prompts_only})
    with cluster.together():
        choice = choice or (_choose(setup, given) if cluster.leads else None)
    choice = Choice(**cluster.from_leader(choice and vars(choice)))
    if not choice.writes:
        return Answers(files, choice, given)
    with cluster.together():
        if not run.saved:
            config = with_length(config, Prompter(config, run.began), config.longest_answer)
        identity = resume.of_answers(config)
    if saved := run.saved:
        now: dict[str, Any] = {"answers": identity}
        if files and saved["files"]:  # A data set on the hub has no checksum.
            now["data.paths: files"] = files
        before = saved["identity"] | {"data.paths: files": saved["files"]}
        with cluster.together():
            resume.check_same(now, before, run.out)
        if run.finished or cluster.from_leader(answers.exists()):
            return Answers(files, choice, None, saved["answers"], identity)
    with cluster.together():
        more = _rounds(setup, choice) if cluster.leads else None
    capture = Capture(config.tapped, setup.kept.capture) if config.train.keep_features_gb else None
    origin = run_of(expanded(config.origin.source)) if config.origin else None
    earlier = origin.answers if origin else None
    shared = ForRun(setup.weights, capture, choice.rewrites, more, Counter(), choice.keeps, earlier)
    done = generate_together(cluster, config, answers, shared)
    counts = done and done.notes | {
        key: shared.counts[key]
        for key in ("conversations", "answers", "mixed", "untaken", "blind", "unseen")
    }
    rounds = more.sizes if isinstance(more, Rounds) else choice.rounds
    counts, rounds = cluster.from_leader([counts, rounds])
    return Answers(files, replace(choice, rounds=rounds), None, counts, identity)


def _choose(setup: Setup, given: TokenStore | None) -> Choice:
    data = setup.plan.config.data
    if given is None:
        return Choice(writes=True, rewrites=True)
    lacks = bool(given.counts.prompts_only or data.invent)
    if not data.regenerate:
        return Choice(writes=lacks, rewrites=False)
    recorded = Recorded.of(data)
    if not given.counts.conversations:  # There is nothing to judge, and nothing to lose.
        return Choice(writes=lacks or any(recorded.answers), rewrites=True)
    if foreign := _foreign(setup, given, recorded):
        keeps = [n for n, answers in enumerate(recorded.answers) if answers and n not in foreign]
        log.info(
            "the %s are not the target's own, so it writes them again; "
            "data.regenerate = false would keep them",
            f"answers in {', '.join(data.entries[n] for n in foreign)}"
            if keeps
            else "data's answers",
        )
        return Choice(writes=True, rewrites=True, keeps=keeps)
    if not any(recorded.answers):
        return Choice(writes=lacks, rewrites=False)
    log.info("the data's answers are the target's own, so they are kept")
    if setup.plan.config.train.minutes and not lacks:
        prices = setup.prices(Workload(given, len(given), setup.plan.config))
        lacks = 2 * prices.more(setup.clock.left, given.rows) > given.rows
    return Choice(writes=lacks, rewrites=False)


def _foreign(setup: Setup, given: TokenStore, recorded: Recorded) -> list[int]:
    """The sources that have answers by another model, or by a person."""
    config = setup.plan.config
    if recorded.marks and recorded.marks != {setup.weights()}:
        # Unmarked answers may be that other checkpoint's too, and no test would tell.
        own = recorded.marked_by(setup.weights())
        return [n for n, answers in enumerate(recorded.answers) if answers and n not in own]
    shares = config.data.shares
    if not (entries := [entry for entry in recorded.unmarked if not shares or shares[entry]]):
        return []
    author: Author
    with phase("testing whether the data's answers are the target's own"), ExitStack() as held:
        if config.by_vllm:
            author = held.enter_context(closing(VllmTarget(setup.plan, bool(given.counts.images))))
            author.start()
        else:
            author = Loaded(
                load_model(config.target, setup.plan.placement.targets[0], config.depth)
            )
        heat = config.generate.temperature
        foreign = [n for n in entries if are_foreign(author, spread_over(given, n), heat)]
    del author
    release_memory()
    return foreign


def _rounds(setup: Setup, choice: Choice) -> Callable[[Mapping[str, int]], int] | None:
    """What tells the job how many conversations to take, if a clock limits that."""
    if choice.rounds is not None:
        sizes = iter(choice.rounds)
        return lambda _: next(sizes, 0)
    if setup.run.saved or not setup.plan.config.train.minutes:
        return None
    prices = setup.prices(expected_workload(setup.plan, choice.rewrites))
    return Rounds(setup.clock, prices, setup.plan.config.generate.batch_size)
