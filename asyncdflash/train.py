"""`train`: check everything, warm up, take the steps, and leave a drafter. Or resume doing so."""

import dataclasses
import logging
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import anyio
from torch import Tensor

from asyncdflash.base.errors import Interrupted, RunError
from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config, dump_config
from asyncdflash.data.steps import seen_tokens
from asyncdflash.data.store.prompts import save_prompts
from asyncdflash.export import Diverged, export
from asyncdflash.model.drafter.description import from_json
from asyncdflash.model.drafter.initial import (
    feature_scale,
    first_usable_row,
    initial_weights,
    look_nearby,
)
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.features import Target
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.plan.recipe import mask_token_candidates
from asyncdflash.run.card import serving_commands
from asyncdflash.run.checkpoint import FEATURE_SCALE, Damaged
from asyncdflash.run.figures import Figures, against_lookup
from asyncdflash.run.folder import Summary
from asyncdflash.run.metrics import Metrics, open_metrics
from asyncdflash.runtime.cluster import Cluster, joined
from asyncdflash.runtime.orchestrator import Orchestrator
from asyncdflash.runtime.signals import Interrupt, Signals
from asyncdflash.training import holdout
from asyncdflash.training.advice import advise, doubts
from asyncdflash.training.assembly import Assembly, compiler_for
from asyncdflash.training.loop import Loop
from asyncdflash.training.start import Start, starting, target_name

log = logging.getLogger(__name__)

_SCALE_CONVERSATIONS = 4


@dataclass(frozen=True)
class Trained:
    """The result of `train`."""

    summary: Summary
    drafter: Path
    serve: dict[str, str]
    was_finished: bool  # before this call, which then changed nothing


def train(config: Config, out: Path) -> Trained | None:
    """Under torchrun, only the process that wrote `out` gets a result."""
    signals, started = Signals(), time.monotonic()
    try:
        with signals.handled(), joined() as cluster, starting(config, out, cluster) as start:
            result = _Training(start, cluster, signals, started).go()
            return result if cluster.leads else None
    except Interrupt as stop:
        raise Interrupted(stop.number, "run the same command to go on") from None


class _Training:
    def __init__(self, start: Start, cluster: Cluster, signals: Signals, started: float) -> None:
        self.start, self.cluster, self.signals, self.started = start, cluster, signals, started
        self.plan, self.run = start.plan, start.run
        self.summary = Summary()
        self.held_out = holdout.HeldOut()
        self.stepping = False

    def go(self) -> Trained:
        start, config, run = self.start, self.plan.config, self.run
        target = target_name(config)
        serve = serving_commands(target, str(run.drafter.absolute()), self.plan.drafter.block_size)
        if start.finished:
            return Trained(start.finished, run.drafter, serve, was_finished=True)
        try:
            resolved = config.with_defaults(data={"holdout": len(start.dataset.held_out)})
            run.write_record(start.format, start.identity, target, start.began)
            run.begin(dump_config(resolved), resumes=bool(start.record))
            save_prompts(run.prompts, start.trained_prompts)
            self._train()
            if self.cluster.leads:
                self._export()
            start.kept.discard()
        except BaseException as error:
            run.fail(self.summary, error, stopped=isinstance(error, Interrupt | Interrupted))
            if isinstance(error, OSError):
                raise RunError(f"{error}; mend that, and run the same command to go on") from error
            raise
        self.summary.status = "finished"
        run.end(self.summary)
        return Trained(self.summary, run.drafter, serve, was_finished=False)

    def _export(self) -> None:
        run, summary = self.run, self.summary
        best = run.checkpoints.best()
        try:
            try:
                exported = export(run, run.drafter, best.step if best else None)
            except Damaged as error:
                log.warning("%s; exporting the last step in place of the best", error)
                exported = export(run, run.drafter)
        except Diverged as error:
            raise RunError(f"no drafter was exported, as {error}") from None
        vars(summary).update(vars(Figures.of(exported)), best_step=exported.step)
        last, length = run.checkpoints.records()[-1], summary.acceptance_length
        if length and not summary.lookup_acceptance_length and self.held_out.samples:
            # The best step was measured before checkpoints had these figures.
            lookup = summary.lookup_acceptance_length = last.lookup_acceptance_length
            start = self.start
            summary.findings += doubts(
                start.dataset, start.trained_prompts, self.held_out, self.plan.config
            )
            summary.findings += against_lookup(length, lookup)
        for finding in summary.findings:
            log.warning("%s", finding)
        if best and (advice := advise(last, best)):
            summary.advice = advice
            log.info("%s", advice)

    def _train(self) -> None:
        summary, run, total = self.summary, self.run, self.start.dataset.steps.total
        config = self.plan.config
        if record := self.start.record:
            log.info("resuming after step %d of %d", record.step, total)
            summary.steps, summary.skipped_steps = record.step, record.step - record.updates
            vars(summary).update(vars(Figures.of(record)))
        run.checkpoints.set_aside_after(summary.steps)
        run.checkpoints.prune(config.train.keep_checkpoints)
        with open_metrics(run.metrics, summary.steps, config, self.cluster.leads) as metrics:
            if summary.steps < total:
                self._take_steps(metrics)

    def _take_steps(self, metrics: Metrics) -> None:
        summary = self.summary
        summary.cache = "miss" if self.plan.config.compile.enabled else "off"
        self.cluster.open_gradient_groups(len(self.plan.placement.drafters), self.plan.backend)
        with compiler_for(self.plan, self.cluster) as compiler, self.signals.deferred():
            try:
                anyio.run(self._supervised, compiler, metrics)
            finally:
                summary.compiles_after_warmup = compiler.compiles_after_warmup if compiler else 0

    async def _supervised(self, compiler: Compiler | None, metrics: Metrics) -> None:
        assembly = Assembly(self.plan, compiler, self.cluster, self.start.kept)

        def tick() -> None:
            # Before the first step there is nothing to save, so a signal need not wait.
            if not self.stepping:
                self.signals.raise_if_received()

        await assembly.crew.run(partial(self._main, assembly, metrics), tick)

    async def _main(self, assembly: Assembly, metrics: Metrics) -> None:
        crew, start = assembly.crew, self.start
        await assembly.add_targets(self._load)
        target = assembly.targets[crew.targets[0]]
        spec = await crew.alone(crew.targets[0], "loading", partial(self._spec, target))
        await assembly.add_drafters(spec, (target.embedding, target.head))
        self.summary.cache = await assembly.warm_up()

        summary = self.summary
        loop = Loop(assembly, start, self.held_out, metrics, summary, self.signals)
        loop.event("resume" if start.record else "start", cache=summary.cache)
        if self.cluster.leads and not start.record:
            start.state = await self._first_state(assembly, loop.orchestrator, spec)
        share = partial(self.cluster.share_tensors, start.state)
        start.state = await crew.call(crew.network, "sharing the weights", share, slow=True)
        await loop.orchestrator.on_drafters("loading", lambda one: one.restore(start.state), None)
        if self.plan.config.train.vocabulary == "seen":
            find = partial(seen_tokens, start.dataset.store, start.dataset.trained, spec.vocab_size)
            seen = await crew.call(crew.reader, "reading", find, slow=True)
            await loop.orchestrator.on_drafters("loading", lambda s: s.replica.restrict(seen), None)
        scale, start.state, start.init = start.state[FEATURE_SCALE].clone(), {}, None
        del share
        if not start.record:
            await loop.measure_first_weights()
        self.stepping = True
        await loop.run(scale, self.started)

    def _load(self, place: str) -> Target:
        config, layers = self.plan.config, self.plan.drafter.target_layers
        assert config.data.max_length
        model = load_model(config.target, place, depth=max(layers) + 1)
        if self.cluster.leads:
            # Now, while it still has all its layers.
            self.held_out = holdout.answered(
                self.start.dataset,
                model,
                self.start.tokenizer,
                config.data.max_length,
                self.run.holdout,
                ours=config.data.regenerate and not config.generate.endpoint,
            )
        return Target(model, layers)

    def _spec(self, target: Target) -> DrafterSpec:
        spec = self.plan.drafter
        if self.start.record:
            return from_json(self.start.record.drafter)
        if self.plan.config.drafter.mask_token_id is not None:
            return spec
        candidates = mask_token_candidates(self.start.tokenizer, spec.vocab_size)
        return dataclasses.replace(
            spec, mask_token_id=first_usable_row(target.embedding, candidates)
        )

    async def _first_state(
        self, assembly: Assembly, orchestrator: Orchestrator, spec: DrafterSpec
    ) -> dict[str, Tensor]:
        crew, dataset, init = assembly.crew, self.start.dataset, self.start.init
        features = []
        for index in range(min(_SCALE_CONVERSATIONS, dataset.trained)):
            sample = await crew.call(
                crew.reader, "reading", partial(dataset.steps.sample, 1, index)
            )
            features += await orchestrator.features([sample], crew.drafters[0], None)

        def make() -> dict[str, Tensor]:
            scale = feature_scale(features)
            target = assembly.targets[crew.targets[0]]
            weights = initial_weights(spec, target.head, self.plan.config.seed)
            if init:
                weights |= {name: weight.float() for name, weight in init.weights.items()}
                weights["fc.weight"] = weights["fc.weight"] / scale
            else:
                look_nearby(weights, spec, target.embedding, [f.cpu() * scale for f in features])
            return {FEATURE_SCALE: scale} | {f"weights/{name}": w for name, w in weights.items()}

        return await crew.alone(crew.targets[0], "loading", make)
