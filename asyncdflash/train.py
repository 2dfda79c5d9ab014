"""`train`: check everything, warm up, take the steps, and leave a drafter. Or resume doing so."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import anyio

from asyncdflash.base.errors import Interrupted, RunError
from asyncdflash.base.stored import Damaged
from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config, dump_config
from asyncdflash.data.store.prompts import save_prompts
from asyncdflash.export import Diverged, export
from asyncdflash.run.bench import load_bench
from asyncdflash.run.figures import Figures, against_lookup
from asyncdflash.run.folder import RunFolder, Summary
from asyncdflash.run.metrics import Metrics, open_metrics
from asyncdflash.run.serving import serving_commands
from asyncdflash.runtime.cluster import Cluster, joined
from asyncdflash.runtime.signals import Interrupt, Signals
from asyncdflash.training.advice import advise
from asyncdflash.training.assembly import assembled, compiler_for
from asyncdflash.training.loop import Loop
from asyncdflash.training.models import drafter_spec, load_targets, load_weights
from asyncdflash.training.start import Start, starting

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """The result of `train`."""

    summary: Summary
    drafter: Path
    serve: dict[str, str]
    was_finished: bool  # before this call, which then changed nothing


def train(config: Config, out: Path) -> Trained | None:
    """Run or resume a training in `out`. Of several processes, only the leader gets a result."""
    signals, started = Signals(), time.monotonic()

    async def take_steps(compiler: Compiler | None, metrics: Metrics) -> list[str]:
        async with assembled(plan, compiler, cluster, start.kept) as assembly:
            # Before the first step there is nothing to save, so a signal need not wait.
            assembly.crew.on_tick = signals.raise_if_received
            held_out = await load_targets(assembly, start)
            await assembly.add_drafters(await drafter_spec(assembly, start))
            summary.cache = await assembly.warm_up()
            loop = Loop(assembly, start, held_out, metrics, summary, signals)
            loop.event("resume" if start.record else "start", cache=summary.cache)
            feature_scale = await load_weights(assembly, loop.orchestrator, start)
            if not start.record:
                await loop.measure_first_weights()
            assembly.crew.on_tick = None
            await loop.run(feature_scale, started)
        return loop.doubts

    with _stoppable(signals), joined() as cluster, starting(config, out, cluster) as start:
        plan, run = start.plan, start.run
        drafter = str(run.drafter.absolute())
        measured = load_bench(run.path) if start.finished else None
        serve = serving_commands(
            start.served, drafter, plan.drafter, plan.recipe.temperature, measured
        )
        if start.finished:
            return Trained(start.finished, run.drafter, serve, True) if cluster.leads else None
        with _summarised(start) as summary:
            doubts = []
            with open_metrics(run.metrics, summary.steps, plan.config, cluster.leads) as metrics:
                if summary.steps < start.dataset.steps.total:
                    with _compiling(start, cluster, summary) as compiler, signals.deferred():
                        doubts = anyio.run(take_steps, compiler, metrics)
            if cluster.leads:
                _export_best(run, summary, doubts)
            start.kept.discard()
        return Trained(summary, run.drafter, serve, False) if cluster.leads else None


@contextmanager
def _stoppable(signals: Signals) -> Iterator[None]:
    try:
        with signals.handled():
            yield
    except Interrupt as stop:
        raise Interrupted(stop.number, "run the same command to go on") from None


@contextmanager
def _summarised(start: Start) -> Iterator[Summary]:
    """Make the folder ready for the next step, and write its summary however the body ends."""
    config, run, summary = start.plan.config, start.run, Summary()
    try:
        run.write_record(start.format, start.identity, start.served, start.began)
        resolved = config.with_defaults(data={"holdout": len(start.dataset.held_out)})
        run.begin(dump_config(resolved), resumes=bool(start.record))
        save_prompts(run.prompts, start.trained_prompts)
        if record := start.record:
            log.info("resuming after step %d of %d", record.step, start.dataset.steps.total)
            summary.steps, summary.skipped_steps = record.step, record.step - record.updates
            vars(summary).update(vars(Figures.of(record)))
        run.checkpoints.set_aside_after(summary.steps)
        run.checkpoints.prune(start.plan.recipe.keep_checkpoints)
        yield summary
    except BaseException as error:
        run.fail(summary, error, stopped=isinstance(error, Interrupt | Interrupted))
        raise
    summary.status = "finished"
    run.end(summary)


@contextmanager
def _compiling(start: Start, cluster: Cluster, summary: Summary) -> Iterator[Compiler | None]:
    """Open the run's compiler, and count in the summary what it compiles after warmup."""
    plan = start.plan
    summary.cache = "miss" if plan.config.compile.enabled else "off"
    cluster.open_gradient_groups(len(plan.placement.drafters), plan.backend)
    with compiler_for(plan, cluster) as compiler:
        try:
            yield compiler
        finally:
            summary.compiles_after_warmup = compiler.compiles_after_warmup if compiler else 0


def _export_best(run: RunFolder, summary: Summary, doubts: list[str]) -> None:
    """Export the checkpoint with the best held-out figure, and say what the figures mean."""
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
    lookup = last.lookup_acceptance_length
    if length and lookup and not summary.lookup_acceptance_length:
        # The best step was measured by a release whose checkpoints lacked these figures.
        summary.lookup_acceptance_length = lookup
        summary.findings += doubts + against_lookup(length, lookup)
    for finding in summary.findings:
        log.warning("%s", finding)
    if best and (advice := advise(last, best)):
        summary.advice = advice
        log.info("%s", advice)
