"""`train`: check everything, warm up, take the steps, and leave a drafter. Or resume doing so."""

import dataclasses
import logging
import time
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any

import anyio
import torch
from torch import Tensor

from asyncdflash import holdout, identity
from asyncdflash.assembly import Assembly, compiler_for
from asyncdflash.card import serving_commands
from asyncdflash.checkpoint import FEATURE_SCALE, Record
from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config, dump_config
from asyncdflash.data.steps import Sample
from asyncdflash.dataset import Dataset, prepare_dataset
from asyncdflash.errors import Error, Interrupted, RunError, first_line
from asyncdflash.export import export
from asyncdflash.loop import Loop
from asyncdflash.metrics import Metrics
from asyncdflash.model.drafter import feature_scale, first_usable_row, initial_weights
from asyncdflash.model.folder import from_json, load_drafter
from asyncdflash.model.pretrained import load_model, load_tokenizer
from asyncdflash.model.spec import DrafterSpec
from asyncdflash.model.target import Target
from asyncdflash.plan import Plan, make_plan
from asyncdflash.recipe import mask_token_candidates
from asyncdflash.run_folder import RunFolder, Summary
from asyncdflash.runtime.signals import Interrupt, Signals
from asyncdflash_cache import CacheError

log = logging.getLogger(__name__)

_SCALE_CONVERSATIONS = 4


@dataclass(frozen=True)
class Trained:
    summary: Summary
    drafter: Path
    serve: dict[str, str]
    was_finished: bool  # before this call, which then changed nothing


def train(config: Config, out: Path) -> Trained:
    signals, started = Signals(), time.monotonic()
    try:
        with signals.handled():
            plan = make_plan(config)
            plan.check_runnable()
            run = RunFolder(out)
            with run.locked():
                return _Training(plan, run, signals, started).go()
    except Interrupt as stop:
        raise Interrupted(stop.number, "run the same command to go on") from None


class _Training:
    def __init__(self, plan: Plan, run: RunFolder, signals: Signals, started: float) -> None:
        """Reads and checks all input. Nothing that an earlier run left is changed yet."""
        self.plan, self.run, self.signals, self.started = plan, run, signals, started
        config = plan.config
        self.finished = run.finished()
        self.tokenizer = load_tokenizer(config.target)
        self.init = load_drafter(config.drafter.init) if config.drafter.init else None
        # A folder with nothing saved in it has nothing to disagree with.
        earlier = run.record() if self.finished or run.checkpoints.steps() else {}
        before = earlier.get("identity", {})
        self.began = date.fromisoformat(earlier["began"]) if earlier else date.today()
        self.identity = identity.of_settings(plan)
        identity.check_same(self.identity, before, run.path)
        self.dataset: Dataset = prepare_dataset(config, self.tokenizer, run.answers, self.began)
        self.identity |= {
            "data.holdout": len(self.dataset.held_out),
            "data.paths": {
                "content": self.dataset.store.digest[:16],
                "size": len(self.dataset.store),
            },
        }
        identity.check_same(self.identity, before, run.path)
        self.summary = Summary()
        self.held_out: list[Sample] = []
        self.stepping = False

    def go(self) -> Trained:
        config, run = self.plan.config, self.run
        folder = Path(config.target.model).expanduser()
        target = str(folder.absolute()) if folder.is_dir() else config.target.model
        serve = serving_commands(target, str(run.drafter.absolute()), self.plan.drafter.block_size)
        if self.finished:
            return Trained(self.finished, run.drafter, serve, was_finished=True)
        record, self.state = run.checkpoints.newest() or (None, {})
        if record:
            saved = {"drafter.mask_token_id": record.drafter["mask_token_id"]}
            asked = config.drafter.mask_token_id
            identity.check_same(
                {} if asked is None else dict.fromkeys(saved, asked), saved, run.path
            )
        try:
            resolved = config.with_defaults(data={"holdout": len(self.dataset.held_out)})
            run.begin(self.identity, target, self.began, dump_config(resolved))
            self._train(record)
            export(run, run.drafter)
        except BaseException as error:
            stopped = isinstance(error, Interrupt | Interrupted)
            explained = isinstance(error, Error | CacheError)
            self.summary.status = "interrupted" if stopped else "failed"
            self.summary.error = None if stopped else str(error) if explained else first_line(error)
            run.end(self.summary, None if stopped else error)
            if isinstance(error, OSError):
                raise RunError(
                    f"{error}; run the same command to go on once that is mended"
                ) from error
            raise
        self.summary.status = "finished"
        run.end(self.summary)
        return Trained(self.summary, run.drafter, serve, was_finished=False)

    def _train(self, record: Record | None) -> None:
        summary, run = self.summary, self.run
        if record:
            log.info("resuming after step %d of %d", record.step, self.dataset.steps.total)
            summary.steps, summary.skipped_steps = record.step, record.step - record.updates
            summary.acceptance_length = record.acceptance_length
        run.checkpoints.set_aside_after(summary.steps)
        run.checkpoints.prune(self.plan.config.train.keep_checkpoints)
        metrics = Metrics(run.metrics, summary.steps)
        if summary.steps == self.dataset.steps.total:
            return
        summary.cache = "miss" if self.plan.config.compile.enabled else "off"
        with compiler_for(self.plan) as compiler, self.signals.deferred():
            try:
                anyio.run(self._supervised, compiler, metrics, record)
            finally:
                metrics.flush()
                summary.compiles_after_warmup = compiler.compiles_after_warmup if compiler else 0

    async def _supervised(
        self, compiler: Compiler | None, metrics: Metrics, record: Record | None
    ) -> None:
        assembly = Assembly(self.plan, compiler)

        def tick() -> None:
            # Before the first step there is nothing to save, so a signal need not wait.
            if not self.stepping:
                self.signals.raise_if_received()

        await assembly.crew.run(lambda: self._main(assembly, metrics, record), tick)

    async def _main(self, assembly: Assembly, metrics: Metrics, record: Record | None) -> None:
        crew = assembly.crew
        await assembly.add_targets(self._load)
        worker = crew.targets[0]
        target = assembly.targets[worker.device]
        spec = await crew.alone(worker, "loading", lambda: self._spec(target, record))
        await assembly.add_drafters(spec, (target.embedding, target.head))
        self.summary.cache = await assembly.warm_up()

        loop = Loop(
            assembly,
            self.dataset.steps,
            self.held_out,
            self.run,
            metrics,
            self.summary,
            self.signals,
            self.started,
        )
        loop.event("resume" if record else "start", cache=self.summary.cache)
        if not record:
            samples = await crew.call(crew.reader, "reading", self._first_samples)
            features = [
                (await loop.orchestrator.features([sample], crew.drafters[0], None))[0]
                for sample in samples
            ]
            self.state = await crew.alone(
                worker, "loading", lambda: self._fresh(spec, target, features)
            )
            features.clear()
        await loop.orchestrator.on_drafters(
            "loading", lambda shard: shard.restore(self.state), None
        )
        scale, self.state = self.state[FEATURE_SCALE].clone(), {}
        self.stepping = True
        await loop.run(scale)

    def _load(self, device: torch.device) -> Target:
        config = self.plan.config
        assert config.data.max_length
        model = load_model(config.target, device)
        # Now, while it still has all its layers.
        self.held_out = holdout.answered(
            self.dataset, model, self.tokenizer, config.data.max_length, self.run.holdout
        )
        return Target(model, self.plan.drafter.target_layers)

    def _spec(self, target: Target, record: Record | None) -> DrafterSpec:
        spec = self.plan.drafter
        if record:
            return from_json(record.drafter)
        if self.plan.config.drafter.mask_token_id is not None:
            return spec
        candidates = mask_token_candidates(self.tokenizer, spec.vocab_size)
        return dataclasses.replace(
            spec, mask_token_id=first_usable_row(target.embedding, candidates)
        )

    def _first_samples(self) -> list[Sample]:
        steps = self.dataset.steps
        return [
            steps.sample(1, index)
            for index in range(min(_SCALE_CONVERSATIONS, self.dataset.trained))
        ]

    def _fresh(self, spec: DrafterSpec, target: Target, features: list[Any]) -> dict[str, Tensor]:
        scale = feature_scale(features)
        if self.init:
            weights = {name: weight.float() for name, weight in self.init.weights.items()}
            weights["fc.weight"] = weights["fc.weight"] / scale
        else:
            weights = initial_weights(spec, target.head, self.plan.config.seed)
        return {FEATURE_SCALE: scale} | {f"weights/{name}": w for name, w in weights.items()}
