"""The stages of `train` before its first step: the plan, the answers, the tokens and the folder.

Each checks its part against what the run has saved, and only the last changes saved work.
"""

import functools
import itertools
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.conversation import ENTRY
from asyncdflash.data.read.sources import find_sources
from asyncdflash.data.store.file import by_source, source_lines
from asyncdflash.data.store.prompts import NO_KEYS, Keys, load_prompts, save_prompts
from asyncdflash.data.store.tokenise import TokenStore, content_key, open_data
from asyncdflash.data.traffic import differences
from asyncdflash.errors import InputError, Interrupted
from asyncdflash.files import expanded, mode_like, restrict
from asyncdflash.generate.batched import Capture
from asyncdflash.generate.job import ForRun, findings_of, generate_together
from asyncdflash.model.drafter.folder import Saved, load_drafter
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.pretrained import load_template, require_libraries
from asyncdflash.model.target.served import Served
from asyncdflash.outputs import migration
from asyncdflash.outputs.checkpoint import Record
from asyncdflash.outputs.folder import RunFolder, RunRecord, Summary, learned_prompts
from asyncdflash.plan.planner import Plan, make_plan, trial_plan
from asyncdflash.runtime.cluster import claim_gpus
from asyncdflash.runtime.signals import Interrupt
from asyncdflash.training import resume
from asyncdflash.training.dataset import Dataset, answers_as_data, split
from asyncdflash.training.features import KeptFeatures
from asyncdflash.training.resume import Run
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

_MANY_DUPLICATES = 0.2


@dataclass(frozen=True)
class Setup:
    """A planned run, with all that is known before its data is read."""

    run: Run
    plan: Plan
    served: Served
    template: ChatTemplate
    init: Saved | None  # the drafter that a new run starts from, if any
    kept: KeptFeatures
    weights: Callable[[], str]  # their checksum. It may download them, so the data comes first
    record: RunRecord  # with only the settings in its identity


@dataclass(frozen=True)
class Answers:
    """Where a run's answers are: in the user's data, which is then tokenised, or in its folder."""

    files: str | None  # a checksum of the data's files
    given: TokenStore | None = None
    counts: dict[str, int] = field(default_factory=dict)  # of those in its folder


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


def plan_run(given: Config, run: Run) -> Setup:
    """Plan the run, and refuse a folder that holds another run or files that are not ours."""
    cluster, config = run.cluster, run.as_it_began(given)
    with cluster.together():
        if run.finished:  # It needs no device, and a server may hold them all by now.
            plan = trial_plan(config, None)
        else:
            claim_gpus()
            plan = make_plan(config)
            plan.check_runnable()
            require_libraries(plan.config.target, plan.model_config)
        config, settings = plan.config, resume.of_settings(plan)
        served = Served.of(config.target, given.target)
        template = load_template(config, run.began)
        init = load_drafter(config.drafter.init, adapt=True) if config.drafter.init else None
    if cluster.size > 1:
        cluster.agree(resume.of_process(plan, settings))
    weights = functools.cache(functools.partial(weights_checksum, config))
    with cluster.together():
        files = _files_of(config.data, run.out)
        run.folder.mode = mode_like(files, run.out)
        if not run.finished:
            run.folder.require_ours(files)
            if init and init.folder.resolve() == run.folder.drafter.resolve():
                raise InputError(
                    f"this run would replace its drafter.init, {init.folder}; pass another --out"
                )
        if run.saved:
            resume.check_same(settings, run.saved["identity"], run.out)
        shared = run.out if run.out.exists() else run.folder.path
        kept = _kept_features(plan, shared, files, weights)
    record = RunRecord(
        target=served.model,
        served=asdict(served),
        began=str(run.began),
        identity=settings,
        defaults=run.saved["defaults"] if run.saved else {},
        files=None,
        held_out=None,
        answers={},
    )
    return Setup(run, plan, served, template, init, kept, weights, record)


@contextmanager
def summarised(setup: Setup) -> Iterator[Summary]:
    """Mark the folder as this run's, and leave a summary in it if the body is cut short."""
    run, folder = setup.run, setup.run.folder
    summary = Summary(steps=max(folder.checkpoints.steps(), default=0))
    try:
        if not run.binding:
            folder.write_record(setup.record)
        if run.cluster.leads and not run.record:
            setup.kept.discard()  # They may be of other answers, which would take up the budget.
        yield summary
    except BaseException as error:
        refused = isinstance(error, InputError)
        if refused and not (run.binding or folder.answer_files or folder.config.exists()):
            folder.drop_record()
        elif folder.begun and (folder.changed or not refused):
            folder.fail(summary, error, stopped=isinstance(error, Interrupt | Interrupted))
        raise


def write_answers(setup: Setup) -> Answers:
    """Have the target write the answers that the data lacks.

    Once a run has trained on its answers they stay as they are, so it then needs no server.
    """
    run, cluster, config = setup.run, setup.run.cluster, setup.plan.config
    data, answers, given = config.data, run.folder.answers, None
    with cluster.together():
        files = content_key(DataConfig(paths=data.paths)) if data.paths else None
        if cluster.leads and not run.saved:
            for line in differences(config, setup.template.tokenizer):
                log.warning("%s", line)
        if not (data.regenerate or data.invent):
            given = open_data(data, setup.template, Cache(config.cache.folder).tokens)
    if given is not None:
        cluster.agree({"data.paths: prompts with no answer": given.counts.prompts_only})
        if not given.counts.prompts_only:
            return Answers(files, given)
    if saved := run.saved:
        now: dict[str, Any] = {"answers": resume.of_answers(config)}
        if files and saved["files"]:  # A data set on the hub has no checksum.
            now["data.paths: files"] = files
        before = saved["identity"] | {"data.paths: files": saved["files"]}
        with cluster.together():
            resume.check_same(now, before, run.out)
        if run.finished or cluster.from_leader(answers.exists()):
            return Answers(files, None, saved["answers"])
    capture = Capture(config.tapped, setup.kept.capture) if config.train.keep_features_gb else None
    done = generate_together(cluster, config, answers, ForRun(setup.weights, capture))
    counts = done and {"conversations": done.conversations, "answers": done.answers} | done.notes
    return Answers(files, None, cluster.from_leader(counts))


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
    saved = cluster.from_leader(saved)
    with cluster.together():
        if saved:  # Its held-out rows are numbers in its own tokens, so these are checked first.
            resume.check_same(resume.of_tokens(store), saved["identity"], run.out)
            config = config.with_defaults(data={"holdout": saved["identity"]["data.holdout"]})
            dataset = split(config, store, saved["held_out"])
        else:
            dataset = split(config, store, learned=_inherited(setup))
        inputs = resume.of_tokens(store) | {"target.model: weights": setup.weights()}
        inputs["data.holdout"] = _holdout(config.data, dataset, saved)
        if answers.given is None:
            inputs["answers"] = resume.of_answers(config)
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
    }
    return replace(dataset, sources=sources, findings=findings_of(answers.counts)), record


def check_inputs(setup: Setup) -> None:
    """Refuse other data or weights for a finished run, whose answers may have been cleared away."""
    run, answers = setup.run, write_answers(setup)
    if answers.given is not None or run.cluster.from_leader(run.folder.answers.exists()):
        tokenise(setup, answers)


def begin(setup: Setup, dataset: Dataset, record: RunRecord, summary: Summary) -> Start:
    """Make the folder and the summary ready for the step after the last checkpoint."""
    run, folder, plan = setup.run, setup.run.folder, setup.plan
    last = run.last_checkpoint(plan.config)
    with run.cluster.together():
        _choose_kept(setup.kept, dataset)
    prompts = np.union1d(dataset.trained_prompts, _inherited(setup))
    if last and (earlier := load_prompts(folder.prompts)) is not None:
        prompts = np.union1d(prompts, earlier)
    folder.write_record(record)
    for path in folder.answer_files if "answers" in record["identity"] else ():
        restrict(path, folder.mode)  # The data may have been made private since they were written.
    holdout = record["identity"]["data.holdout"]
    folder.begin(plan.config.with_defaults(data={"holdout": holdout}), resumes=bool(last))
    save_prompts(folder.prompts, prompts, folder.mode)
    summary.steps = last.step if last else 0
    if last:
        log.info("resuming after step %d of %d", last.step, dataset.steps.total)
        dataset.steps.skip_to(*(last.place or dataset.steps.place(last.step)))
        summary.skipped_steps = last.step - last.updates
        summary.take_figures(last)
    folder.checkpoints.set_aside_after(summary.steps)
    folder.checkpoints.prune(plan.config.train.keep_checkpoints)
    return Start(
        plan=plan,
        run=folder,
        tokenizer=setup.template.tokenizer,
        init=setup.init,
        dataset=dataset,
        kept=setup.kept,
        identity=record["identity"],
        trained_prompts=prompts,
        record=last,
    )


def _files_of(data: DataConfig, out: Path) -> list[Path]:
    if not (data.paths or data.invent):
        raise InputError(
            "no data: pass --data PATH, or have the target make up its own prompts with "
            "--set data.invent=1000"
        )
    if any(expanded(name).resolve() == out.resolve() for name in data.paths):
        raise InputError(f"--out {out} is the data's folder; name another, such as {out / 'run'}")
    sources = find_sources(data.paths).found if data.paths else []
    return [source for source in sources if isinstance(source, Path)]


def _inherited(setup: Setup) -> Keys:
    """The prompts that drafter.init has learned, where they are known."""
    learned = learned_prompts(setup.init.folder) if setup.init else None
    return NO_KEYS if learned is None else learned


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
    if (duplicates := store.duplicates) >= _MANY_DUPLICATES * store.rows:
        log.warning(
            "%s of %s conversations repeat an earlier prompt, and teach less than new ones would; "
            "only %s prompts are distinct",
            *(f"{count:,}" for count in (duplicates, store.rows, store.rows - duplicates)),
        )


def _kept_features(
    plan: Plan, out: Path, data: list[Path], weights: Callable[[], str]
) -> KeptFeatures:
    """Processes that see the leader's folder share the features that they compute."""
    recipe, spec, folder = plan.config, plan.drafter, RunFolder(out).features
    if recipe.train.features_dir:
        parent = expanded(recipe.train.features_dir)
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"train.features_dir: {parent} is not a folder that can be written")
        folder = parent / f"asyncdflash-{zlib.crc32(bytes(out.resolve())):08x}"
    return KeptFeatures(
        folder,
        budget=int(recipe.train.keep_features_gb * 2**30),
        spare=plan.costs.all_checkpoints_bytes,
        width=len(recipe.tapped) * spec.hidden_size,
        dtype=plan.dtype,
        maker=lambda: f"{weights()} {recipe.tapped}",
        ahead=recipe.ahead,
        mode=mode_like(data, folder),
    )


def _choose_kept(kept: KeptFeatures, dataset: Dataset) -> None:
    store, steps = dataset.store, dataset.steps
    order = itertools.chain(dataset.held_out, range(dataset.trained))
    contexts = (kept.widest(*store[index]) for index in order)
    if count := kept.choose(contexts, only_captured=steps.single_epoch):
        total = len(dataset.held_out) + dataset.trained
        log.info("keeping the features of %s of %s sequences", f"{count:,}", f"{total:,}")
