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
from dataclasses import asdict, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from asyncdflash.base.errors import InputError, RunError
from asyncdflash.base.files import expanded
from asyncdflash.config import Config
from asyncdflash.data.store.prompts import Keys
from asyncdflash.decoding.batched import Capture
from asyncdflash.generate.journal import begun_by_first_release
from asyncdflash.model.drafter.folder import Saved, load_drafter
from asyncdflash.model.target.checksum import weights_checksum, weights_digest
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.plan.planner import Plan, make_plan
from asyncdflash.run.checkpoint import Record
from asyncdflash.run.folder import FORMAT, RunFolder, Summary, learned_prompts
from asyncdflash.runtime.cluster import Cluster, claim_gpus
from asyncdflash.runtime.signals import Interrupt
from asyncdflash.training import identity
from asyncdflash.training.dataset import Dataset, prepare_dataset
from asyncdflash.training.features import KeptFeatures, widest_context

log = logging.getLogger(__name__)


@dataclass
class Start:
    """All that a run needs in order to take its next step."""

    plan: Plan
    run: RunFolder  # a throwaway one in every process but the leader
    tokenizer: Any
    init: Saved | None
    dataset: Dataset
    kept: KeptFeatures
    identity: dict[str, Any]
    began: date
    format: int  # of its run.json, which keeps the rules that it began with
    trained_prompts: Keys  # with those of drafter.init, where they are known
    finished: Summary | None
    record: Record | None = None  # of the checkpoint to resume from
    state: dict[str, Tensor] = field(default_factory=dict)  # its tensors, in the leader


@contextmanager
def starting(config: Config, out: Path, cluster: Cluster) -> Iterator[Start]:
    """Holds the folder's lock until it exits."""
    run = RunFolder(out)
    out = run.path
    with cluster.together():
        claim_gpus()
        plan = make_plan(config)
        plan.check_runnable()
        config = plan.config
        tokenizer = load_tokenizer(config.target)
        init = load_drafter(config.drafter.init, adapt=True) if config.drafter.init else None
        facts = identity.of_settings(plan)
    if cluster.size > 1:
        cluster.agree(identity.of_process(plan, facts))
    # With no shared disk, the run goes on from whichever machine holds the most of it.
    cluster.elect(max(run.checkpoints.steps(), default=0))

    with ExitStack() as held:
        with cluster.together():
            if not cluster.leads:
                run = RunFolder(Path(held.enter_context(tempfile.TemporaryDirectory())))
            held.enter_context(run.locked())
            finished, earlier = (run.finished(), run.record()) if run.begun else (None, {})
            if not finished:
                run.require_ours(config)
            # A folder with nothing saved in it has nothing to disagree with.
            binding = earlier.get("identity", {}) if run.holds_work else {}
            identity.check_same(facts, binding, out)
            _check_init(None if finished else init, run)
            if not binding and identity.differences(facts, earlier.get("identity", {})):
                earlier = {}
            version = earlier.get("format", 1 if _was_answering(run, config) else FORMAT)
        day = earlier.get("began", str(date.today()))
        digest = binding.get("data.paths", {}).get("content") if version == 1 else None
        version, day, digest = cluster.from_leader([version, day, digest])
        began = date.fromisoformat(day)

        # They may download the weights, so nothing calls them before the data has been checked.
        sampled = functools.cache(functools.partial(weights_digest, config.target))
        checksum = functools.cache(functools.partial(weights_checksum, config))
        # Processes that see the leader's folder share what they compute.
        with cluster.together():
            shared = RunFolder(out) if out.exists() else run
            kept = _kept_features(plan, shared, lambda: sampled() if version == 1 else checksum())
            if cluster.leads and not (run.holds_work or run.answers.exists()):
                kept.discard()  # They may be of other answers, which would take up the budget.
        capture = Capture(plan.drafter.target_layers, kept.capture)
        prepare = functools.partial(
            prepare_dataset,
            *(config, tokenizer, run.answers, began, cluster),
            capture if config.train.keep_features_gb else None,
        )
        with _preparing(run, finished, version, facts, target_name(config), began):
            dataset = prepare(version > 1, digest)
            with cluster.together():
                inputs = identity.of_inputs(sampled(), checksum(), dataset)
            changed = not binding and identity.differences(inputs, earlier.get("identity", {}))
            if cluster.from_leader(bool(changed)) and version == 1:
                version, dataset = FORMAT, prepare(True)
                inputs = identity.of_inputs(sampled(), checksum(), dataset)
            cluster.agree(identity.flatten(inputs))
            inherited = learned_prompts(init.folder) if init else None
            prompts = dataset.trained_prompts
            if inherited is not None:
                prompts = np.union1d(prompts, inherited)
            start = Start(
                plan,
                run,
                tokenizer,
                init,
                dataset,
                kept,
                facts | inputs,
                began,
                version,
                prompts,
                finished,
            )
            with cluster.together():
                identity.check_same(inputs, binding, out)
                if not finished and (found := run.checkpoints.newest()):
                    start.record, start.state = found
                    del found  # this frame lasts as long as the run
                    _check_mask_token(config, start.record, out)
                if not finished:
                    _choose_kept(kept, dataset)
        finished_as, record = cluster.from_leader(
            [x and asdict(x) for x in (finished, start.record)]
        )
        start.finished, start.record = (
            finished_as and Summary(**finished_as),
            record and Record(**record),
        )
        if start.record:
            dataset.steps.skip_to(*(start.record.place or dataset.steps.place(start.record.step)))
        yield start


def target_name(config: Config) -> str:
    """The target as a run records it: a hub name, or an absolute path."""
    folder = expanded(config.target.model)
    return str(folder.absolute()) if folder.is_dir() else config.target.model


@contextmanager
def _preparing(
    run: RunFolder,
    finished: Summary | None,
    version: int,
    facts: dict[str, Any],
    target: str,
    began: date,
) -> Iterator[None]:
    """Claim the folder before any answers are written, and leave a summary if that is cut short."""
    new = not run.begun
    try:
        if not run.holds_work and (new or version == FORMAT):
            run.write_record(version, facts, target, began)
        yield
    except InputError:
        if new and (version == 1 or not run.answers.exists()):
            run.drop_record()
        raise
    except BaseException as error:
        if run.begun and not finished:
            saved = max(run.checkpoints.steps(), default=0)
            run.fail(Summary(steps=saved), error, stopped=isinstance(error, Interrupt))
        if isinstance(error, OSError):
            raise RunError(f"{error}; mend that, and run the same command to go on") from error
        raise


def _was_answering(run: RunFolder, config: Config) -> bool:
    """Whether a run of format 1 stopped here while it wrote answers, before it had a record."""
    given = {expanded(path).resolve() for path in config.data.paths}
    own = run.answers.exists() and run.answers.resolve() not in given
    return own and not run.begun and begun_by_first_release(run.answers)


def _check_init(init: Saved | None, run: RunFolder) -> None:
    if init and init.folder.resolve() == run.drafter.resolve():
        raise InputError(
            f"this run would replace its drafter.init, {init.folder}; pass another --out"
        )


def _kept_features(plan: Plan, run: RunFolder, weights: Callable[[], str]) -> KeptFeatures:
    train, spec, folder = plan.config.train, plan.drafter, run.features
    if train.features_dir:
        parent = expanded(train.features_dir)
        if not (parent.is_dir() and os.access(parent, os.W_OK)):
            raise InputError(f"train.features_dir: {parent} is not a folder that can be written")
        folder = parent / f"asyncdflash-{zlib.crc32(bytes(run.path.resolve())):08x}"
    checkpoint = 12 * sum(map(math.prod, spec.shapes().values()))
    return KeptFeatures(
        folder,
        budget=int((train.keep_features_gb or 0) * 2**30),
        spare=(train.keep_checkpoints + 2) * checkpoint,
        width=len(spec.target_layers) * spec.hidden_size,
        dtype=plan.dtype,
        maker=lambda: f"{weights()} {spec.target_layers}",
    )


def _choose_kept(kept: KeptFeatures, dataset: Dataset) -> None:
    store, steps = dataset.store, dataset.steps
    order = itertools.chain(dataset.held_out, range(dataset.trained))
    contexts = (widest_context(*store[index]) for index in order)
    if count := kept.choose(contexts, only_captured=steps.single_epoch):
        total = len(dataset.held_out) + dataset.trained
        log.info("keeping the features of %s of %s sequences", f"{count:,}", f"{total:,}")


def _check_mask_token(config: Config, record: Record, out: Path) -> None:
    key, asked = "drafter.mask_token_id", config.drafter.mask_token_id
    if asked is not None:
        identity.check_same({key: asked}, {key: record.drafter["mask_token_id"]}, out)
