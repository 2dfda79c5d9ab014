"""`train`: from a target and some data to a drafter. The same call again resumes."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import anyio

from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config
from asyncdflash.errors import RunError
from asyncdflash.outputs.folder import Summary
from asyncdflash.outputs.metrics import Metrics, open_metrics
from asyncdflash.outputs.serving import serving_commands
from asyncdflash.outputs.speedup import load_bench
from asyncdflash.runtime.cluster import Cluster, joined
from asyncdflash.runtime.signals import Signals
from asyncdflash.serve.export import Diverged, export
from asyncdflash.training.assembly import assembled, compiler_for
from asyncdflash.training.loop import Loop
from asyncdflash.training.measure import advise
from asyncdflash.training.models import drafter_spec, load_targets, load_weights
from asyncdflash.training.resume import open_run
from asyncdflash.training.start import (
    Setup,
    Start,
    begin,
    check_inputs,
    plan_run,
    summarised,
    tokenise,
    write_answers,
)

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
    with signals.handled(), joined() as cluster, open_run(out, cluster) as run:
        setup = plan_run(config, run)
        if run.finished:
            check_inputs(setup)
            return _result(setup, run.finished)
        with summarised(setup) as summary:
            answers = write_answers(setup)
            dataset, record = tokenise(setup, answers)
            start = begin(setup, dataset, record, summary)
            take_steps(start, cluster, summary, signals, started)
            if cluster.leads:
                export_drafter(start, summary)
        start.kept.discard()
        run.folder.finish(summary)
        return _result(setup, summary)


def prepare(config: Config, out: Path) -> None:
    """Do in this process alone what comes before the steps, for several that will take them."""
    with Signals().handled(), open_run(out, Cluster()) as run:
        setup = plan_run(config, run)
        with summarised(setup):
            tokenise(setup, write_answers(setup))


def take_steps(
    start: Start, cluster: Cluster, summary: Summary, signals: Signals, started: float
) -> None:
    """Take the steps that are left, with the log and the compiler open."""
    plan = start.plan
    with open_metrics(start.run.metrics, summary.steps, plan.config, cluster.leads) as metrics:
        if summary.steps >= start.dataset.steps.total:
            return
        summary.cache = "miss" if plan.config.compile.enabled else "off"
        cluster.open_gradient_groups(len(plan.placement.drafters), plan.backend)
        with compiler_for(plan, cluster) as compiler, signals.deferred():
            try:
                anyio.run(_on_workers, start, cluster, compiler, metrics, summary, signals, started)
            finally:
                summary.compiles_after_warmup = compiler.compiles_after_warmup if compiler else 0


async def _on_workers(
    start: Start,
    cluster: Cluster,
    compiler: Compiler | None,
    metrics: Metrics,
    summary: Summary,
    signals: Signals,
    started: float,
) -> None:
    """Put the models on the workers, warm them up, and run the loop."""
    async with assembled(start.plan, compiler, cluster, start.kept) as assembly:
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


def export_drafter(start: Start, summary: Summary) -> None:
    """Export the checkpoint with the best held-out figure, and say what the figures mean."""
    run = start.run
    try:
        exported = export(run, run.drafter)
    except Diverged as error:
        raise RunError(f"no drafter was exported, as {error}") from None
    summary.take_figures(exported)
    summary.best_step = exported.step
    summary.findings = [*dict.fromkeys(summary.findings + start.dataset.findings)]
    for finding in summary.findings:
        log.warning("%s", finding)
    best = run.checkpoints.best()
    if best and (advice := advise(run.checkpoints.records()[-1], best)):
        summary.advice = advice
        log.info("%s", advice)


def _result(setup: Setup, summary: Summary) -> Trained | None:
    run, plan = setup.run, setup.plan
    if not run.cluster.leads:
        return None
    drafter, measured = run.folder.drafter, load_bench(run.out) if run.finished else None
    serve = serving_commands(
        setup.served, str(drafter.absolute()), plan.drafter, plan.config.serve.temperature, measured
    )
    return Trained(summary, drafter, serve, was_finished=bool(run.finished))
