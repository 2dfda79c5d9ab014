"""Opening a run's folder, and what a resume must agree on with the run that it holds."""

import hashlib
import importlib.metadata
import itertools
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass
from datetime import date
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.config import Config
from asyncdflash.config.schema import ANSWERS, LOCAL, RESUME, by_section, known_keys
from asyncdflash.data.read.sources import HubSet, find_sources
from asyncdflash.data.store.file import TokenStore
from asyncdflash.errors import InputError, RunError
from asyncdflash.files import as_text, expanded
from asyncdflash.model.target.pretrained import load_model_config
from asyncdflash.model.target.served import Served
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.outputs.checkpoint import Record
from asyncdflash.outputs.folder import RunFolder, RunRecord
from asyncdflash.outputs.results import Summary
from asyncdflash.plan.origin import Origin, starting_from
from asyncdflash.plan.planner import Plan
from asyncdflash.runtime.cluster import Cluster
from asyncdflash_cache import redact

LENGTH = ("train.steps", "train.epochs", "train.minutes")
# The keys whose defaults a run works out for itself, and keeps from then on.
_FILLED_IN = [
    key
    for key, default in Config().values_of(known_keys(RESUME)).items()
    if default in (None, "auto") and key not in (*LENGTH, "drafter.init")
]


@dataclass(frozen=True)
class Run:
    """An open run. An empty folder holds a new one."""

    out: Path
    folder: RunFolder  # at `out` in the leader, and a throwaway one in every other process
    cluster: Cluster
    record: RunRecord | None  # if the folder holds any work, be it only answers
    binding: bool  # whether there is a checkpoint or a drafter, so that nothing may change
    finished: Summary | None  # unless it is now to go on
    lengthened: bool  # whether this invocation gives it more epochs, steps or minutes

    @property
    def saved(self) -> RunRecord | None:
        """The record that this invocation must agree with, if any."""
        return self.record if self.binding else None

    @property
    def began(self) -> date:
        """The day on which the work in the folder was begun."""
        return date.fromisoformat(self.record["began"]) if self.record else date.today()

    def as_it_began(self, config: Config) -> Config:
        """The config at the run's own commit of the target, and with the run's own defaults."""
        if not self.record:
            return config
        config = config.changed(target=Served.recorded(self.record).resumed(config.target))
        identity = self.record["identity"] | self.record["identity"].get("answers", {})
        given = {k: v for k, v in config.values_of(_FILLED_IN).items() if v not in (None, "auto")}
        target = _sizes(TargetSpec.of(load_model_config(config.target)))
        origin, automatic = self.record["decided"]["origin"], config.drafter.init == "auto"
        given["drafter.init"] = bool(origin) if automatic else config.drafter.warm
        given["target.model"] = target
        given |= config.values_of(["serve.temperature"])
        length = config.values_of(LENGTH)
        if self.binding:
            # Now, or the run's value of one key might be refused beside a new value of another.
            lower = {k: v for k, v in length.items() if v and v < (identity.get(k) or 0)}
            check_same(given | lower, identity, self.out)
            config = config.changed(data=self.record["defaults"])
        elif lengthens(config, self.record) or any(
            value != identity.get(key) for key, value in given.items()
        ):
            return config  # It has only answers so far, which another run may take over.
        if automatic or (origin and self.binding):
            config = starting_from(config, Origin(**origin) if origin else None)
        kept = {key: identity[key] for key in _FILLED_IN if key in identity}
        kept |= length if self.lengthened else length_of(identity)
        unsaid = {
            "generate.max_new_tokens": identity.get("generate.max_new_tokens"),
            "train.keep_features_gb": self.record["decided"]["keep_features_gb"],
            "target.engine": self.record["decided"]["engine"],
        }
        config = config.with_keys(kept)
        return config.with_defaults(
            **by_section({k: v for k, v in unsaid.items() if v is not None})
        )

    def last_checkpoint(self, config: Config) -> Record | None:
        """The record of the leader's newest whole checkpoint, in every process."""
        with self.cluster.together():
            record, key = self.folder.checkpoints.newest(), "drafter.mask_token_id"
            if record and (asked := config.drafter.mask_token_id) is not None:
                check_same({key: asked}, {key: record.drafter["mask_token_id"]}, self.out)
        values = self.cluster.from_leader(record and asdict(record))
        return Record(**values) if values else None


@contextmanager
def open_run(out: Path, cluster: Cluster, config: Config) -> Iterator[Run]:
    """Choose the leader, which locks `out` and reads it for all."""
    out = expanded(out)
    # With no shared disk, the run goes on from whichever machine holds the most of it.
    cluster.elect(max(RunFolder(out).checkpoints.steps(), default=0))
    with ExitStack() as held:
        with cluster.together():
            path = out if cluster.leads else Path(held.enter_context(tempfile.TemporaryDirectory()))
            folder = RunFolder(path)
            held.enter_context(folder.locked())
            binding = folder.begun and folder.holds_work
            record = folder.record() if binding or (folder.begun and folder.answer_files) else None
            finished = folder.finished() if binding else None
        record, binding, ended = cluster.from_leader(as_text([record, binding, finished]))
        try:
            longer = binding and lengthens(config, record)
            finished = Summary(**ended) if ended and not longer else None
            yield Run(out, folder, cluster, record, binding, finished, longer)
        except OSError as error:
            raise RunError(f"{error}; mend that, and run the same command to go on") from error


def _sizes(target: TargetSpec) -> dict[str, Any]:
    sizes = {key: value for key, value in asdict(target).items() if key != "max_positions"}
    return orjson.loads(orjson.dumps(sizes))


def as_stored(config: Config, folder: RunFolder) -> Config:
    """The config with the defaults of any run that the folder holds, to plan it before `train`."""
    if not (folder.begun and folder.holds_work):
        return config
    record = folder.record()
    run = Run(folder.path, folder, Cluster(), record, True, None, lengthens(config, record))
    return run.as_it_began(config)


def lengthens(config: Config, record: RunRecord) -> bool:
    """Whether the config gives the run a length that it did not have."""
    before = length_of(record["identity"])
    return any(value not in (None, before[key]) for key, value in config.values_of(LENGTH).items())


def length_of(identity: Mapping[str, Any]) -> dict[str, Any]:
    """The keys that say when a run ends."""
    return {key: identity.get(key) for key in LENGTH}


def but_length(identity: Mapping[str, Any]) -> dict[str, Any]:
    """All the other keys."""
    return {key: value for key, value in identity.items() if key not in LENGTH}


def of_settings(plan: Plan) -> dict[str, Any]:
    """The part of the identity that is known before the data is read."""
    config, shares = plan.config, plan.config.data.shares
    # Files may move, so a path is never part of it.
    values = config.values_of(known_keys(RESUME)) | {
        "target.model": _sizes(plan.costs.target),
        "drafter.init": bool(config.origin),
        "data.weights": shares and [round(share, 9) for share in shares],
    }
    return orjson.loads(orjson.dumps(values))


def of_answers(config: Config) -> dict[str, Any]:
    """What a run that trains on the target's answers must also agree on."""
    data = config.data
    sources = find_sources(data.paths).found if data.paths else []
    on_hub = [(one.name, one.subset, one.split) for one in sources if isinstance(one, HubSet)]
    return config.values_of(known_keys(ANSWERS)) | {
        "data.columns": str(sorted(data.columns.items())),
        "data.paths: on the hub": str(on_hub),
    }


def of_tokens(store: TokenStore) -> dict[str, Any]:
    """The part of the identity that stands for the data."""
    return {"data.paths": {"content": store.digest[:16], "size": len(store)}}


def of_process(plan: Plan, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What the processes of a run must agree on. Paths, caches and cards may differ."""
    package = Path(__file__).parents[1]
    source = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(package.rglob("*.py"))))
    local = known_keys(LOCAL)
    return {
        "asyncdflash's source": source.hexdigest()[:16],
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers")},
        "the number of workers.drafters": len(plan.placement.drafters),
        "the gradients' backend": plan.backend,
        **plan.config.values_of(key for key in known_keys() if key not in local),
        "generate.endpoint": redact(plan.config.generate.endpoint or ""),
        **flatten(settings),
    }


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values with no nested tables, under keys such as `outer: inner`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        inner = flatten(value) if isinstance(value, dict) else None
        flat |= {key: value} if inner is None else {f"{key}: {k}": v for k, v in inner.items()}
    return flat


def check_same(now: Mapping[str, Any], before: Mapping[str, Any], run: Path) -> None:
    """Refuse to go on with the run in a folder as if it were this one.

    A key that only one side has says nothing about the run.
    """
    now, before = flatten(now), flatten(before)
    changes = [
        f"{key} is {_shown(now[key])} now, and was {_shown(before[key])}"
        for key in now
        if key in before and now[key] != before[key]
    ]
    if changes:
        raise InputError(
            f"{run} holds a run that differs from this one:\n  " + "\n  ".join(changes) + "\n"
            "Undo the change to resume it, or pass another --out. To train further from its "
            f"drafter, add --set drafter.init={run / 'drafter'} (see `asyncdflash export`)"
            + _how_to_keep_answers(run)
        )


def _how_to_keep_answers(run: Path) -> str:
    new, copy = successor(run)
    return copy and (
        f".\nSo that no answer is written twice, run this first, and then pass --out {new}\n"
        f"  {copy}"
    )


def successor(run: Path) -> tuple[str, str]:
    """A free folder for a new run, and the command that gives it any answers that this one has."""
    names = (f"{os.path.abspath(run)}-{number}" for number in itertools.count(2))
    new = shlex.quote(next(name for name in names if not os.path.lexists(name)))
    answers = shlex.join(str(one.absolute()) for one in RunFolder(run).answer_files)
    return new, answers and f"mkdir {new} && cp -a {answers} {new}"


def _shown(value: Any) -> Any:
    return "unset" if value is None else value
