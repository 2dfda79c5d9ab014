"""All that is read and checked before a run starts or resumes. It changes no earlier work."""

import tempfile
from collections.abc import Iterator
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
from asyncdflash.model.folder import Saved, load_drafter
from asyncdflash.model.pretrained import load_tokenizer
from asyncdflash.plan import Plan, make_plan
from asyncdflash.run_folder import RunFolder, Summary
from asyncdflash.runtime.cluster import Cluster, claim_gpus


@dataclass
class Start:
    plan: Plan
    run: RunFolder  # a throwaway one in every process but the leader
    tokenizer: Any
    init: Saved | None
    dataset: Dataset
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
        init = load_drafter(config.drafter.init) if config.drafter.init else None
        facts = identity.of_settings(plan)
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

        dataset = prepare_dataset(config, tokenizer, run.answers, began, cluster)
        with cluster.together():
            inputs = identity.of_inputs(plan, dataset)
        cluster.agree(identity.flatten(inputs))
        start = Start(plan, run, tokenizer, init, dataset, facts | inputs, began, finished)
        with cluster.together():
            identity.check_same(inputs, earlier.get("identity", {}), out)
            if not finished and (found := run.checkpoints.newest()):
                start.record, start.state = found
                del found  # this frame lasts as long as the run
                _check_mask_token(config, start.record, out)
        finished_as, record = cluster.from_leader(
            [x and asdict(x) for x in (finished, start.record)]
        )
        start.finished, start.record = (
            finished_as and Summary(**finished_as),
            record and Record(**record),
        )
        yield start


def _check_mask_token(config: Config, record: Record, out: Path) -> None:
    key, asked = "drafter.mask_token_id", config.drafter.mask_token_id
    if asked is not None:
        identity.check_same({key: asked}, {key: record.drafter["mask_token_id"]}, out)
