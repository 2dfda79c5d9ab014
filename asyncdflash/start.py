"""All that is read and checked before a run starts or resumes. It changes no earlier work."""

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

from torch import Tensor

from asyncdflash import identity
from asyncdflash.checkpoint import Record
from asyncdflash.config import Config
from asyncdflash.dataset import Dataset, prepare_dataset
from asyncdflash.decoding.batched import Capture
from asyncdflash.errors import InputError
from asyncdflash.features import KeptFeatures, widest_context
from asyncdflash.model.folder import Saved, load_drafter
from asyncdflash.model.pretrained import load_tokenizer
from asyncdflash.plan import Plan, make_plan
from asyncdflash.run_folder import RunFolder, Summary
from asyncdflash.runtime.cluster import Cluster, claim_gpus

log = logging.getLogger(__name__)


@dataclass
class Start:
    plan: Plan
    run: RunFolder  # a throwaway one in every process but the leader
    tokenizer: Any
    init: Saved | None
    dataset: Dataset
    kept: KeptFeatures
    identity: dict[str, Any]
    began: date
    finished: Summary | None
    record: Record | None = None  # of the checkpoint to resume from
    state: dict[str, Tensor] = field(default_factory=dict)  # its tensors, in the leader


@contextmanager
def starting(config: Config, out: Path, cluster: Cluster) -> Iterator[Start]:
    """Holds the folder's lock until it exits."""
    run = RunFolder(out)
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
            finished = run.finished()
            # A folder with nothing saved in it has nothing to disagree with.
            earlier = run.record() if finished or run.checkpoints.steps() else {}
            identity.check_same(facts, earlier.get("identity", {}), out)
        began = date.fromisoformat(cluster.from_leader(earlier.get("began", str(date.today()))))

        # It may download the weights, so nothing calls it before the data has been checked.
        weights = functools.cache(functools.partial(identity.weights_digest, config.target))
        # Processes that see the leader's folder share what they compute.
        with cluster.together():
            kept = _kept_features(plan, RunFolder(out) if out.exists() else run, weights)
        capture = Capture(plan.drafter.target_layers, kept.capture)
        dataset = prepare_dataset(
            config,
            tokenizer,
            run.answers,
            began,
            cluster,
            capture if config.train.keep_features_gb else None,
        )
        with cluster.together():
            inputs = identity.of_inputs(weights(), dataset)
        cluster.agree(identity.flatten(inputs))
        start = Start(plan, run, tokenizer, init, dataset, kept, facts | inputs, began, finished)
        with cluster.together():
            identity.check_same(inputs, earlier.get("identity", {}), out)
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
        yield start


def _kept_features(plan: Plan, run: RunFolder, weights: Callable[[], str]) -> KeptFeatures:
    train, spec, folder = plan.config.train, plan.drafter, run.features
    if train.features_dir:
        parent = Path(train.features_dir).expanduser()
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
    if count := kept.choose(contexts, only_captured=steps.epoch(steps.total) == 1):
        total = len(dataset.held_out) + dataset.trained
        log.info("keeping the features of %s of %s sequences", f"{count:,}", f"{total:,}")


def _check_mask_token(config: Config, record: Record, out: Path) -> None:
    key, asked = "drafter.mask_token_id", config.drafter.mask_token_id
    if asked is not None:
        identity.check_same({key: asked}, {key: record.drafter["mask_token_id"]}, out)
