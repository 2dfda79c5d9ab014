"""The stages of `train` between the answers and the first step: tokens, length and folder.

Each checks its part against what the run has saved, and only the last changes saved work.
"""

import itertools
import logging
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import orjson

from asyncdflash.config import DataConfig
from asyncdflash.data.read.conversation import ENTRY
from asyncdflash.data.read.counts import about_images
from asyncdflash.data.store.file import by_source, source_lines
from asyncdflash.data.store.prompts import Keys, load_prompts, save_prompts
from asyncdflash.data.store.tokenise import TokenStore, open_data
from asyncdflash.errors import InputError
from asyncdflash.files import restrict
from asyncdflash.generate.job import findings_of
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.outputs import migration
from asyncdflash.outputs.checkpoint import Record
from asyncdflash.outputs.folder import RunFolder, RunRecord
from asyncdflash.outputs.results import Summary
from asyncdflash.plan.estimate import Workload
from asyncdflash.plan.minutes import Prices
from asyncdflash.plan.planner import Plan
from asyncdflash.plan.recipe import FROM_THE_DATA
from asyncdflash.plan.schedule import Leg, Schedule
from asyncdflash.training import resume
from asyncdflash.training.answers import Answers, write_answers
from asyncdflash.training.clock import FEWEST_STEPS, Clock
from asyncdflash.training.dataset import Dataset, answers_as_data, inherited, split
from asyncdflash.training.features import KeptFeatures
from asyncdflash.training.resume import Run
from asyncdflash.training.setup import Setup
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

_MANY_DUPLICATES = 0.2


@dataclass(frozen=True)
class Start:
    """All that a run needs in order to take its next step."""

    plan: Plan
    run: RunFolder  # a throwaway one in every process but the leader
    tokenizer: Any
    init: Saved | None
    dataset: Dataset
    kept: KeptFeatures
    identity: dict[str, Any]
    trained_prompts: Keys  # with those of drafter.init, where they are known
    record: Record | None  # of the checkpoint to resume from
    first_verifications: list[int] | None  # of each held-out answer, if a warm start resumes
    stored: RunRecord
    schedule: Schedule
    clock: Clock
    timed: bool  # whether the clock may still move the last step. A mere resume keeps it

    def save_schedule(self) -> None:
        """Store the schedule as it stands, with the time that has been spent."""
        spent = round(self.clock.spent, 1) if self.plan.config.train.minutes else 0.0
        self.stored["decided"].update({"legs": [*map(list, self.schedule.legs)], "seconds": spent})
        self.run.write_record(self.stored)


def tokenise(setup: Setup, answers: Answers) -> tuple[Dataset, RunRecord]:
    """Tokenise and split the data. Returns it with the run's whole record."""
    run, cluster, config = setup.run, setup.run.cluster, setup.plan.config
    data: DataConfig = config.data
    store, saved = answers.given, run.saved
    if store is None:
        cluster.share_file(run.folder.answers)
    with cluster.together():
        if store is None:
            data = answers_as_data(run.folder.answers, data)
            store = open_data(data, setup.template, Cache(config.cache.folder).tokens, True)
        if saved and cluster.leads:
            reading = migration.Reading(data, answers.given is None, setup.template, store)
            saved = migration.completed(saved, run.out, config, reading)
        affordable = None
        if config.train.minutes and len(store):
            affordable = _prices(setup, store, answers).affordable(setup.clock.left)
    saved, affordable = cluster.from_leader([saved, affordable])
    with cluster.together():
        if saved:  # Its held-out rows are numbers in its own tokens, so these are checked first.
            resume.check_same(resume.of_tokens(store), saved["identity"], run.out)
            config = config.with_defaults(data={"holdout": saved["identity"]["data.holdout"]})
            dataset = split(config, store, saved["held_out"])
        else:
            dataset = split(config, store, learned=inherited(config), affordable=affordable)
        inputs = resume.of_tokens(store) | {"target.model: weights": setup.weights()}
        inputs["data.holdout"] = _holdout(config.data, dataset, saved)
        if answers.given is None:
            inputs["answers"] = answers.identity
        inputs |= dataset.recipe.values_of(FROM_THE_DATA)
    cluster.agree(resume.flatten(inputs))
    with cluster.together():
        resume.check_same(inputs, saved["identity"] if saved else {}, run.out)
    sources = by_source(config.data, store) if _has_sources(config.data, answers, run) else {}
    _describe(store, sources)
    record = setup.record | {
        "identity": setup.record["identity"] | inputs,
        "files": answers.files,
        "held_out": dataset.rows,
        "answers": answers.counts,
        "decided": setup.record["decided"] | {"answers": vars(answers.choice)},
    }
    found = findings_of(answers.counts) + about_images(store.counts.blind, store.counts.unseen)
    return replace(
        dataset, sources=sources, findings=found, counts=answers.counts, affordable=affordable
    ), record


def check_inputs(setup: Setup) -> None:
    """Refuse other data or weights for a finished run, whose answers may have been cleared away."""
    run, answers = setup.run, write_answers(setup)
    if answers.given is not None or run.cluster.from_leader(run.folder.answers.exists()):
        tokenise(setup, answers)


def begin(setup: Setup, dataset: Dataset, record: RunRecord, summary: Summary) -> Start:
    """Make the folder and the summary ready for the step after the last checkpoint."""
    run, folder = setup.run, setup.run.folder
    settled = dataset.recipe.values_of(FROM_THE_DATA)
    plan = replace(setup.plan, config=setup.plan.config.with_keys(settled))
    last = run.last_checkpoint(plan.config)
    with run.cluster.together():
        schedule = _schedule(run, dataset, last.step if last else 0)
        _choose_kept(setup.kept, dataset, max(leg.total for leg in schedule.legs))
    prompts = np.union1d(dataset.trained_prompts, inherited(plan.config))
    if last and (earlier := load_prompts(folder.prompts)) is not None:
        prompts = np.union1d(prompts, earlier)
    records = folder.checkpoints.records() if last else []
    start = Start(
        plan=plan,
        run=folder,
        tokenizer=setup.template.tokenizer,
        init=setup.init,
        dataset=dataset,
        kept=setup.kept,
        identity=record["identity"],
        trained_prompts=prompts,
        record=last,
        first_verifications=next((one.verifications for one in records if not one.step), None),
        stored=record,
        schedule=schedule,
        clock=setup.clock,
        timed=bool(plan.config.train.minutes) and (run.lengthened or not last),
    )
    start.save_schedule()
    for path in folder.answer_files if "answers" in record["identity"] else ():
        restrict(path, folder.mode)  # The data may have been made private since they were written.
    holdout = record["identity"]["data.holdout"]
    folder.begin(plan.config.with_defaults(data={"holdout": holdout}), resumes=bool(last))
    save_prompts(folder.prompts, prompts, folder.mode)
    summary.steps = last.step if last else 0
    if last:
        log.info("resuming after step %d of %d", last.step, schedule.total)
        dataset.steps.skip_to(*(last.place or dataset.steps.place(last.step)))
        summary.skipped_steps = last.step - last.updates
        summary.take_figures(last)
    folder.checkpoints.set_aside_after(summary.steps)
    folder.checkpoints.prune(plan.config.train.keep_checkpoints)
    return start


def _prices(setup: Setup, store: TokenStore, answers: Answers) -> Prices:
    prices = setup.prices(Workload(store, len(store), setup.plan.config))
    return replace(prices, captured=answers.choice.rewrites and prices.estimator.captures)


def _schedule(run: Run, dataset: Dataset, done: int) -> Schedule:
    """The run's schedule, with a new leg if it has taken `done` steps and is to take more."""
    recipe, steps, saved = dataset.recipe, dataset.steps, run.saved
    total = steps.total
    if dataset.affordable is not None:
        more = steps.for_tokens(dataset.affordable)
        total = min(total, done + (more if done else max(more, FEWEST_STEPS)))
    schedule = recipe.schedule(total)
    if run.lengthened and not done:
        raise InputError(
            f"{run.out} has no whole checkpoint left to go on from. To train further from its "
            f"drafter, pass another --out and --set drafter.init={run.folder.drafter}"
        )
    if not (saved and done):
        return schedule
    before = recipe.with_keys(resume.length_of(saved["identity"]))
    legs = saved["decided"]["legs"] or [[0, 0, dataset.steps_of(before).total]]
    schedule.legs = [Leg(*leg) for leg in legs]
    if run.lengthened and steps.total < schedule.total:
        resume.check_same(recipe.values_of(resume.LENGTH), saved["identity"], run.out)
    if run.lengthened and total > done:
        schedule.end_at(total, done)
    return schedule


def _holdout(data: DataConfig, dataset: Dataset, saved: RunRecord | None) -> int | None:
    """How many prompts this invocation asks to hold out, unless the data has too few for that."""
    lowered = (data.holdout or 0) >= len(np.unique(dataset.store.prompts))
    return data.holdout if saved and not lowered else len(dataset.held_out)


def _has_sources(data: DataConfig, answers: Answers, run: Run) -> bool:
    """Whether there are several sources. Answers begun outside a run do not say theirs."""
    if len(data.entries) < 2 or answers.given is not None:
        return len(data.entries) > 1
    with run.folder.answers.open("rb") as file:
        return ENTRY in orjson.loads(file.readline())


def _describe(store: TokenStore, sources: dict[str, dict[str, Any]]) -> None:
    for line in store.counts.lines() + source_lines(sources):
        log.info("%s", line)
    if store.counts.images:
        log.info("a conversation that has images is read alone, by the target's uncompiled layers")
    if (duplicates := store.duplicates) >= _MANY_DUPLICATES * store.rows:
        log.warning(
            "%s of %s conversations repeat an earlier prompt, and teach less than new ones would; "
            "only %s prompts are distinct",
            *(f"{count:,}" for count in (duplicates, store.rows, store.rows - duplicates)),
        )


def _choose_kept(kept: KeptFeatures, dataset: Dataset, total: int) -> None:
    store, steps = dataset.store, dataset.steps
    order = itertools.chain(dataset.held_out, range(dataset.trained))
    contexts = (kept.widest(*store[index]) for index in order)
    if count := kept.choose(contexts, only_captured=steps.single_epoch(total)):
        total = len(dataset.held_out) + dataset.trained
        log.info("keeping the features of %s of %s sequences", f"{count:,}", f"{total:,}")
