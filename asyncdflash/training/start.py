"""All that is read and checked before a run starts or resumes. It changes no saved work."""

import functools
import itertools
import logging
import math
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from asyncdflash.base.errors import InputError, RunError
from asyncdflash.base.files import expanded
from asyncdflash.config import Config
from asyncdflash.data.store.prompts import Keys
from asyncdflash.decoding.batched import Capture
from asyncdflash.model.drafter.folder import Saved, load_drafter
from asyncdflash.model.target.checksum import weights_checksum, weights_digest
from asyncdflash.model.target.pretrained import load_tokenizer, require_libraries
from asyncdflash.model.target.served import Served
from asyncdflash.plan.planner import Plan, make_plan
from asyncdflash.run.checkpoint import Record
from asyncdflash.run.folder import FORMAT, RunFolder, Summary, learned_prompts
from asyncdflash.runtime.cluster import Cluster, claim_gpus
from asyncdflash.runtime.signals import Interrupt
from asyncdflash.training import identity
from asyncdflash.training.dataset import Dataset, prepare_dataset
from asyncdflash.training.features import KeptFeatures
from asyncdflash.training.resume import Earlier, at_recorded_commit, last_checkpoint, read_folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Start:
    """All that a run needs in order to take its next step."""

    plan: Plan
    served: Served
    run: RunFolder  # a throwaway one in every process but the leader
    tokenizer: Any
    init: Saved | None  # the drafter that a new run starts from, if any
    dataset: Dataset
    kept: KeptFeatures
    identity: dict[str, Any]
    began: date
    format: int  # of its run.json, which decides the rules that it follows
    trained_prompts: Keys  # with those of drafter.init, where they are known
    finished: Summary | None
    record: Record | None  # of the checkpoint to resume from


@contextmanager
def starting(config: Config, out: Path, cluster: Cluster) -> Iterator[Start]:
    """Plan the run, check its folder and prepare its data. The folder is locked for the body."""
    given, config = config.target, at_recorded_commit(config, out, cluster)
    with cluster.together():
        claim_gpus()
        plan = make_plan(config)
        plan.check_runnable()
        config, out = plan.config, expanded(out)
        require_libraries(config.target, plan.model_config)
        served = Served.of(config.target, given)
        tokenizer = load_tokenizer(config.target)
        init = load_drafter(config.drafter.init, adapt=True) if config.drafter.init else None
        settings = identity.of_settings(plan)
    if cluster.size > 1:
        cluster.agree(identity.of_process(plan, settings))

    with _own_folder(out, cluster) as run:
        earlier = read_folder(run, config, settings, init, cluster)
        version, began = earlier.format, earlier.began
        # These may download the weights, so nothing calls them before the data has been checked.
        sampled = functools.cache(functools.partial(weights_digest, config.target))
        checksum = functools.cache(functools.partial(weights_checksum, config))
        with cluster.together():
            # Processes that see the leader's folder share the features that they compute.
            shared = RunFolder(out) if out.exists() else run
            kept = _kept_features(plan, shared, lambda: sampled() if version == 1 else checksum())
            if cluster.leads and not (run.holds_work or run.answers.exists()):
                kept.discard()  # They may be of other answers, which would take up the budget.
        capture = Capture(plan.recipe.tapped, kept.capture)

        def prepare(by_prompt: bool, digest: str | None) -> tuple[Dataset, dict[str, Any]]:
            wanted = capture if plan.recipe.keep_features_gb else None
            parts = plan, tokenizer, run.answers, began, cluster, wanted
            dataset = prepare_dataset(*parts, by_prompt, digest, earlier.binding)
            with cluster.together():
                return dataset, identity.of_inputs(sampled(), checksum(), dataset)

        with _claimed(run, earlier, settings, served):
            dataset, inputs = prepare(version > 1, earlier.first_digest)
            changed = cluster.from_leader(bool(identity.differences(inputs, earlier.identity)))
            if changed and version == 1 and not earlier.binding:
                version = FORMAT  # It is a new run after all, and so follows today's rules.
                dataset, inputs = prepare(True, None)
            cluster.agree(identity.flatten(inputs))
            with cluster.together():
                identity.check_same(inputs, earlier.identity if earlier.binding else {}, out)
            record = None
            if not earlier.finished:
                record = last_checkpoint(run, config, out, cluster)
                with cluster.together():
                    _choose_kept(kept, dataset)

        prompts = dataset.trained_prompts
        if init and (inherited := learned_prompts(init.folder)) is not None:
            prompts = np.union1d(prompts, inherited)
        if record:
            dataset.steps.skip_to(*(record.place or dataset.steps.place(record.step)))
        about = settings | inputs, began, version, prompts
        yield Start(
            plan, served, run, tokenizer, init, dataset, kept, *about, earlier.finished, record
        )


@contextmanager
def _own_folder(out: Path, cluster: Cluster) -> Iterator[RunFolder]:
    """Choose the leader, which gets `out`. Each other process gets a temporary folder."""
    # With no shared disk, the run goes on from whichever machine holds the most of it.
    cluster.elect(max(RunFolder(out).checkpoints.steps(), default=0))
    with ExitStack() as held:
        with cluster.together():
            path = out if cluster.leads else Path(held.enter_context(tempfile.TemporaryDirectory()))
            run = RunFolder(path)
            held.enter_context(run.locked())
        try:
            yield run
        except OSError as error:
            raise RunError(f"{error}; mend that, and run the same command to go on") from error


@contextmanager
def _claimed(
    run: RunFolder, earlier: Earlier, settings: dict[str, Any], target: Served
) -> Iterator[None]:
    """Claim the folder before any answers are written, and leave a summary if that is cut short."""
    new = not run.begun
    try:
        if not run.holds_work and (new or earlier.format == FORMAT):
            run.write_record(earlier.format, settings, target, earlier.began)
        yield
    except InputError:
        if new and (earlier.format == 1 or not run.answers.exists()):
            run.drop_record()
        raise
    except BaseException as error:
        if run.begun and not earlier.finished:
            saved = max(run.checkpoints.steps(), default=0)
            run.fail(Summary(steps=saved), error, stopped=isinstance(error, Interrupt))
        raise


def _kept_features(plan: Plan, run: RunFolder, weights: Callable[[], str]) -> KeptFeatures:
    recipe, spec, folder = plan.recipe, plan.drafter, run.features
    if plan.config.train.features_dir:
        parent = expanded(plan.config.train.features_dir)
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"train.features_dir: {parent} is not a folder that can be written")
        folder = parent / f"asyncdflash-{zlib.crc32(bytes(run.path.resolve())):08x}"
    checkpoint = 12 * sum(map(math.prod, spec.shapes().values()))
    return KeptFeatures(
        folder,
        budget=int(recipe.keep_features_gb * 2**30),
        spare=(recipe.keep_checkpoints + 2) * checkpoint,
        width=len(recipe.tapped) * spec.hidden_size,
        dtype=plan.dtype,
        maker=lambda: f"{weights()} {recipe.tapped}",
        ahead=recipe.ahead,
    )


def _choose_kept(kept: KeptFeatures, dataset: Dataset) -> None:
    store, steps = dataset.store, dataset.steps
    order = itertools.chain(dataset.held_out, range(dataset.trained))
    contexts = (kept.widest(*store[index]) for index in order)
    if count := kept.choose(contexts, only_captured=steps.single_epoch):
        total = len(dataset.held_out) + dataset.trained
        log.info("keeping the features of %s of %s sequences", f"{count:,}", f"{total:,}")
