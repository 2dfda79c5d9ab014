"""`train`: from a target and some data to a drafter. The same call again resumes."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path

import anyio

from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config
from asyncdflash.errors import RunError
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.metrics import Metrics
from asyncdflash.outputs.results import Summary
from asyncdflash.outputs.serving import serving_commands
from asyncdflash.outputs.speedup import load_bench
from asyncdflash.outputs.trackers import open_metrics
from asyncdflash.plan.origin import afresh
from asyncdflash.plan.shape import as_keys
from asyncdflash.runtime.cluster import Cluster, joined
from asyncdflash.runtime.devices import release_memory
from asyncdflash.runtime.signals import Signals
from asyncdflash.serve.export import Diverged, export
from asyncdflash.training.answers import Choice, write_answers
from asyncdflash.training.assembly import assembled, compiler_for
from asyncdflash.training.loop import Loop
from asyncdflash.training.measure import advise
from asyncdflash.training.models import drafter_spec, load_targets, load_weights
from asyncdflash.training.resume import open_run
from asyncdflash.training.setup import Setup, plan_run, summarised
from asyncdflash.training.start import Start, begin, check_inputs, tokenise

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Trained:
    """The result of `train`."""

    summary: Summary
    drafter: Path
    serve: dict[str, str]
    was_finished: bool  # before this call, which then changed nothing


def train(
    config: Config, out: Path, began: float | None = None, choice: Choice | None = None
) -> Trained | None:
    """Run or resume a training in `out`. Of several processes, only the leader gets a result.

    `train.minutes` count from when the command `began`. `prepare` may have made the `choice`.
    """
    signals, started, began = Signals(), time.monotonic(), began or time.time()
    with signals.handled(), joined() as cluster:
        while True:  # A second time only if a published drafter turns out to be of no help.
            with open_run(out, cluster, config) as run:
                setup = plan_run(config, run, began)
                if run.finished:
                    check_inputs(setup)
                    return _result(setup, run.finished)
                with summarised(setup) as summary:
                    answers = write_answers(setup, choice)
                    dataset, record = tokenise(setup, answers)
                    start = begin(setup, dataset, record, summary)
                    if not take_steps(start, cluster, summary, signals, started):
                        config, choice = _without_origin(config, start), answers.choice
                        continue
                    if cluster.leads:
                        export_drafter(start, summary)
                start.kept.discard()
                if start.plan.config.train.minutes:
                    start.save_schedule()
                run.folder.finish(summary)
                return _result(setup, summary)


def _without_origin(config: Config, start: Start) -> Config:
    """The config of a fresh start. If it may not compile, it keeps the shape of its bundle."""
    release_memory()
    if config.cache.require:
        config = config.with_defaults(drafter=as_keys(start.plan.drafter))
    name = start.plan.config.drafter.init
    return afresh(config, f"{name} measures no better than those on this target")


def prepare(config: Config, out: Path, began: float) -> Choice:
    """Do in this process alone what comes before the steps, for several that will take them."""
    with Signals().handled(), open_run(out, Cluster(), config) as run:
        setup = plan_run(config, run, began)
        with summarised(setup):
            tokenise(setup, answers := write_answers(setup))
    return answers.choice


def take_steps(
    start: Start, cluster: Cluster, summary: Summary, signals: Signals, started: float
) -> bool:
    """Take the steps that are left, unless the drafter that we chose to start from is no help."""
    plan = start.plan
    with open_metrics(start.run.metrics, summary.steps, plan.config, cluster.leads) as metrics:
        if summary.steps >= start.schedule.total:
            return True
        summary.cache = "miss" if plan.config.compile.enabled else "off"
        cluster.open_gradient_groups(len(plan.placement.drafters), plan.backend)
        with compiler_for(plan, cluster) as compiler, signals.deferred():
            try:
                parts = start, cluster, compiler, metrics, summary, signals, started
                return anyio.run(_on_workers, *parts)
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
) -> bool:
    """Put the models on the workers, warm them up, and run the loop."""
    async with assembled(start.plan, compiler, cluster, start.kept) as assembly:
        # Before the first step there is nothing to save, so a signal need not wait.
        assembly.crew.on_tick = signals.raise_if_received
        held_out = await load_targets(assembly, start)
        await assembly.add_drafters(await drafter_spec(assembly, start))
        summary.cache = await assembly.warm_up()
        await assembly.start_gradient_groups()
        loop = Loop(assembly, start, held_out, metrics, summary, signals)
        loop.event("resume" if start.record else "start", cache=summary.cache)
        origin, bar = start.plan.config.origin, 0.0
        if origin and origin.automatic and start.dataset.held_out and not start.record:
            await load_weights(assembly, loop.orchestrator, start, fresh=True)
            bar = await loop.measure_other_weights()
        feature_scale = await load_weights(assembly, loop.orchestrator, start)
        if not (start.record or await loop.measure_first_weights(feature_scale, bar)):
            return False
        assembly.crew.on_tick = None
        await loop.run(feature_scale, started)
    return True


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
    if start.timed and start.clock.left < -0.1 * start.clock.seconds:
        summary.findings.append(
            f"The run took {start.clock.spent / 60:.1f} minutes, since train.minutes is too few to "
            "start it and to measure it on this machine. Its steps had little time, so raise that."
        )
    for finding in summary.findings:
        log.warning("%s", finding)
    best = run.checkpoints.best()
    if best and (advice := advise(start, run.checkpoints.records()[-1], best)):
        summary.advice = advice
        log.info("%s", advice)


def _result(setup: Setup, summary: Summary) -> Trained | None:
    run, plan = setup.run, setup.plan
    if not run.cluster.leads:
        return None
    drafter, measured = run.folder.drafter, load_bench(run.out) if run.finished else None
    served = Served.recorded(run.saved) if run.finished and run.saved else setup.served
    serve = serving_commands(
        served, str(drafter.absolute()), plan.drafter, plan.config.serve.temperature, measured
    )
    return Trained(summary, drafter, serve, was_finished=bool(run.finished))
