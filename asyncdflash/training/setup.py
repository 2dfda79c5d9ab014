"""The first stage of `train`: its plan, held against the run that its folder may already have."""

import functools
import os
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.sources import find_sources
from asyncdflash.errors import InputError, Interrupted
from asyncdflash.files import expanded, mode_like
from asyncdflash.model.drafter.folder import Saved
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.pretrained import load_template, require_libraries
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.folder import Decided, RunFolder, RunRecord
from asyncdflash.outputs.results import Summary
from asyncdflash.plan.estimate import Estimator, Workload
from asyncdflash.plan.minutes import Prices, compiled_if_worth_it
from asyncdflash.plan.origin import afresh
from asyncdflash.plan.planner import Plan, make_plan, trial_plan
from asyncdflash.runtime.cluster import claim_gpus
from asyncdflash.runtime.signals import Interrupt
from asyncdflash.training import resume
from asyncdflash.training.clock import Clock
from asyncdflash.training.features import KeptFeatures
from asyncdflash.training.resume import Run
from asyncdflash.training.vllm_target import require_vllm


@dataclass(frozen=True)
class Setup:
    """A planned run, with all that is known before its data is read."""

    run: Run
    plan: Plan
    served: Served
    template: ChatTemplate
    init: Saved | None  # the drafter that a new run starts from, if any, in the leader
    kept: KeptFeatures
    weights: Callable[[], str]  # their checksum. It may download them, so the data comes first
    record: RunRecord  # with only the settings in its identity
    clock: Clock

    def prices(self, work: Workload) -> Prices:
        """What a conversation of this work should cost on all the run's devices."""
        return Prices.of(Estimator(self.plan, machines=self.run.cluster.size), work)


def plan_run(given: Config, run: Run, began: float) -> Setup:
    """Plan the run, and refuse a folder that holds another run or files that are not ours.

    `began` is the time of day at which the command was given.
    """
    cluster = run.cluster
    with cluster.together():
        config = run.as_it_began(given)
        if run.finished:  # It needs no device, and a server may hold them all by now.
            plan = trial_plan(config, None)
        else:
            claim_gpus()
            plan = make_plan(config)
            plan.check_runnable()
            if plan.config.by_vllm:
                require_vllm(plan)
            else:
                require_libraries(plan.config.target, plan.model_config)
            plan = compiled_if_worth_it(plan) if cluster.size == 1 else plan
        room = _room_for_features(plan, run)
        init, trouble = _load_origin(plan, run)
    if why := _why_not_chosen(plan, run, trouble):
        return plan_run(given if given.drafter.warm else afresh(given, why), run, began)
    if config.train.keep_features_gb is None:
        kept_gb = {"keep_features_gb": cluster.from_leader(room)}
        plan = replace(plan, config=plan.config.changed(train=kept_gb))
    with cluster.together():
        config, settings = plan.config, resume.of_settings(plan)
        served = Served.of(config.target, given.target, plan.placement.span)
        template = load_template(config, run.began)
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
            resume.check_same(resume.but_length(settings), run.saved["identity"], run.out)
        shared = run.out if run.out.exists() else run.folder.path
        kept = _kept_features(plan, shared, files, weights)
    record = RunRecord(
        target=served.model,
        served=asdict(served),
        began=str(run.began),
        identity=settings,
        asked=run.saved["asked"] if run.saved else given.asked,
        defaults=run.saved["defaults"] if run.saved else {},
        files=None,
        held_out=None,
        answers={},
        decided=Decided(
            origin=asdict(config.origin) if config.origin else None,
            answers=None,
            keep_features_gb=config.train.keep_features_gb,
            engine=config.target.engine,
            legs=[],
            seconds=0.0,
        ),
    )
    clock = Clock(config.train.minutes, began, run.saved["decided"]["seconds"] if run.saved else 0)
    return Setup(run, plan, served, template, init, kept, weights, record, clock)


def _load_origin(plan: Plan, run: Run) -> tuple[Saved | None, str | None]:
    """The drafter that a new run starts from, or else why the one that we chose cannot be had."""
    if not (origin := plan.config.origin) or run.saved or not run.cluster.leads:
        return None, None
    try:
        return origin.load(), None
    except InputError as error:
        if not origin.automatic:
            raise
        return None, f"{origin.source} cannot be used: {error}"


def _why_not_chosen(plan: Plan, run: Run, trouble: str | None) -> str | None:
    """Why every process gives up the published drafter, if any of them must."""
    origin = plan.config.origin
    found = run.cluster.gather([origin.source if origin and origin.automatic else None, trouble])
    if len({source for source, _ in found}) > 1:
        return "the processes did not all find the same published drafter"
    return found[run.cluster.leader][1]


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


def _room_for_features(plan: Plan, run: Run) -> float:
    """The GiB that the plan would keep, within half of the free disk."""
    train = plan.config.train
    folder = expanded(train.features_dir) if train.features_dir else run.folder.path
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    return min(train.keep_features_gb or 0.0, round(free / 2**31, 1))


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
        budget=int((recipe.train.keep_features_gb or 0) * 2**30),
        spare=plan.costs.all_checkpoints_bytes,
        width=len(recipe.tapped) * spec.hidden_size,
        dtype=plan.dtype,
        maker=lambda: f"{weights()} {recipe.tapped}",
        ahead=recipe.ahead,
        mode=mode_like(data, folder),
    )
