"""Measuring the drafter between steps, with the doubts and the advice that go with its figure."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import anyio
import numpy as np

from asyncdflash.config import DataConfig
from asyncdflash.data.read.conversation import WRITTEN
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.steps import Sample
from asyncdflash.errors import InputError
from asyncdflash.files import write_json
from asyncdflash.model.target.sampling import generation_config
from asyncdflash.outputs.checkpoint import Record
from asyncdflash.outputs.figures import FEWEST_PROMPTS, Figures, apart, by_position, judge
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.orchestrator import Orchestrator
from asyncdflash.training import holdout
from asyncdflash.training.replica import Accepts, Replica
from asyncdflash.training.start import Start

log = logging.getLogger(__name__)

_MOST_COMPARED = 32
_MARKED_ROWS = 256  # of each of data.paths, in which to look for marks
# Smaller differences are within the noise of a few dozen conversations.
_FALL = 0.98
_MEMORISED = 1.15


class Measurer:
    """Measures the weights that the drafter workers hold."""

    def __init__(
        self,
        crew: Crew,
        orchestrator: Orchestrator,
        replicas: Sequence[Replica],
        start: Start,
        held_out: holdout.HeldOut,
    ) -> None:
        self._crew, self._orchestrator, self._replicas = crew, orchestrator, replicas
        self._start, self._dataset, self._held_out = start, start.dataset, held_out
        self.initial = start.record.initial_acceptance_length if start.record else None

    async def before_training(self) -> float | None:
        """Measure the first weights, so that later figures can be set against them."""
        if self._held_out.samples:
            guesses = await self._guesses(self._held_out.samples, 0, self._held_out.accepts)
            self.initial = round(holdout.acceptance_length(guesses), 4)
            tell = partial(log.info, "held-out acceptance length %.2f before the first step")
            await self._crew.call(self._crew.recorder, "logging", partial(tell, self.initial))
        return self.initial

    async def held_out(self, step: int) -> tuple[Figures, list[float]]:
        """The figures of the weights as they are now, and the acceptance by slot."""
        if not self._held_out.samples:
            return Figures(findings=self._held_out.doubts), []
        guesses = await self._guesses(self._held_out.samples, step, self._held_out.accepts)
        size = self._replicas[0].spec.drafted + 1
        length = round(holdout.acceptance_length(guesses), 4)

        def compare() -> Figures:
            pairs = zip(self._held_out.samples, guesses, strict=True)
            answers = [holdout.replayed(*pair, size) for pair in pairs]
            found = judge(answers, self.initial, bool(self._start.init))
            error, lookup = (
                value and round(value, 4)
                for value in (found.acceptance_error, found.lookup_acceptance_length)
            )
            sources = apart(answers, self._held_out.entries, [*self._dataset.sources])
            for name, one in self._dataset.sources.items():
                share = one["share"] if one["weight"] is None else one["weight"]
                sources[name]["share"] = round(share, 4)
            return Figures(
                acceptance_length=length,
                acceptance_error=error,
                lookup_acceptance_length=lookup,
                initial_acceptance_length=self.initial,
                findings=self._held_out.doubts + found.findings,
                by_source=sources,
                sampling=self._held_out.sampling,
            )

        def tell() -> None:
            run = self._start.run
            log.info("held-out acceptance length %.2f after step %d", length, step)
            shown = holdout.in_rounds(self._held_out.samples[0], guesses[0], self._start.tokenizer)
            try:
                write_json(run.sample, shown | {"step": step}, run.mode)
            except OSError as error:
                log.warning("cannot write %s: %s", run.sample, error.strerror)

        await self._crew.call(self._crew.recorder, "logging", tell, step)
        figures = await self._crew.call(self._crew.recorder, "logging", compare, step)
        return figures, holdout.by_slot(guesses, size)

    async def memorised(self, step: int) -> float:
        """The acceptance length on trained conversations over that on held-out ones.

        Both are on the data's own answers, which need not be the target's.
        """
        dataset, crew, lengths = self._dataset, self._crew, []
        trained = range(0, dataset.trained, -(-dataset.trained // _MOST_COMPARED))
        for indices in (trained, dataset.held_out[:_MOST_COMPARED]):
            read = partial(holdout.openings, dataset, indices)
            samples = await crew.call(crew.reader, "reading", read, step)
            lengths.append(holdout.acceptance_length(await self._guesses(samples, step)))
        return round(lengths[0] / lengths[1], 4)

    async def by_position(self, step: int) -> list[dict[str, Any]]:
        """The acceptance length by position, which needs the held-out conversations whole."""
        dataset, crew = self._dataset, self._crew
        held_out = sorted(dataset.held_out, key=lambda index: -dataset.store.lengths[index])
        read = partial(holdout.in_each_band, dataset, held_out[:_MOST_COMPARED])
        samples = await crew.call(crew.reader, "reading", read, step)
        pairs = zip(samples, await self._guesses(samples, step), strict=True)
        return by_position(one for pair in pairs for one in holdout.rounds_by_stretch(*pair))

    async def _guesses(
        self, samples: Sequence[Sample], step: int, accepts: Sequence[Accepts] = ()
    ) -> list[list[int]]:
        drafters = self._crew.drafters
        guesses: list[list[int]] = [[] for _ in samples]

        async def share(first: int) -> None:
            worker = drafters[first]
            for index in range(first, len(samples), len(drafters)):
                (output,) = await self._orchestrator.features([samples[index]], worker, step)
                job = partial(
                    self._replicas[first].guess, samples[index], output, *accepts[index : index + 1]
                )
                guesses[index] = await self._crew.call(worker, "the held-out pass", job, step)

        async with anyio.create_task_group() as tasks:
            for first in range(len(drafters)):
                tasks.start_soon(share, first)
        return guesses


def doubts(start: Start, held_out: holdout.HeldOut) -> list[str]:
    """The findings that follow from the data and the target, whatever the drafter's weights are."""
    dataset, config = start.dataset, start.plan.config
    if config.data.holdout == 0:
        return dataset.findings
    prompts, found = dataset.store.prompts, [*dataset.findings]
    measured = prompts[dataset.held_out]
    if (count := min(len(np.unique(measured)), len(held_out.samples))) < FEWEST_PROMPTS:
        found.append(
            "The run has too few distinct prompts to tell how the drafter will do on new ones: it "
            f"is measured on {count}, of {len(np.unique(prompts)):,} in the data. Add prompts or "
            "raise data.holdout, or run `asyncdflash eval` on new ones."
        )
    if leaked := int(np.isin(measured, start.trained_prompts).sum()):
        found.append(
            f"The figure is too high: {leaked:,} of the {len(measured):,} held-out prompts were "
            "trained on, in this run or for its drafter.init. Run `asyncdflash eval` on new ones."
        )
    usual = generation_config(config.target).get("temperature")
    if held_out.samples and usual and not config.serve.temperature:
        found.append(
            f"The figure is for greedy decoding, but a server samples this target at temperature "
            f"{usual} unless a request says otherwise, and then accepts fewer guesses. To train "
            f"for that, start a run with --set serve.temperature={usual}."
        )
    if held_out.samples and held_out.sampling != holdout.in_effect(holdout.sampling(config)):
        found.append(
            "The figure keeps the sampling that the run began with, which is not how the target "
            "will now be served. Run `asyncdflash eval` for the figure in serving."
        )
    marks = _marked_weights(config.data) if held_out.samples else set()
    if held_out.foreign or marks - {start.identity["target.model: weights"]}:
        found.append(
            "The data's answers are not the target's own, so what the drafter gains on them will "
            "not hold in serving. The held-out figure is on the target's answers; raise it with "
            "--set data.regenerate=true."
        )
    return found


def _marked_weights(data: DataConfig) -> set[str]:
    """The checksums of the weights for which `generate` wrote the data's first answers.

    A neighbouring checkpoint's answers hardly surprise the target, so only this mark shows them.
    """
    marks, limit = set(), min(data.limit or _MARKED_ROWS, _MARKED_ROWS)
    for path in [] if data.regenerate else data.paths:
        first = DataConfig(paths=[path], limit=limit, skip_malformed=True)
        with suppress(InputError):  # It needs data.columns, so `generate` did not write it.
            for row in read_conversations(first, Counts()):
                marks |= {one.get(WRITTEN, {}).get("weights") for one in row.messages}
    return marks - {None}


def advise(last: Record, best: Record) -> str | None:
    """Whether more data or more epochs would help."""
    if not (last.acceptance_length and best.acceptance_length and last.memorised):
        return None
    if last.acceptance_length < _FALL * best.acceptance_length:
        return (
            f"More data would help, and more epochs would not: the held-out acceptance length "
            f"fell from {best.acceptance_length:.2f} at step {best.step} to "
            f"{last.acceptance_length:.2f}."
        )
    gap = (
        f"the acceptance length on trained conversations is {last.memorised:.2f} times that on "
        "held-out ones"
    )
    if last.memorised > _MEMORISED:
        return f"More data would help more than more epochs: {gap}."
    return f"More epochs would still help, and so would more data: {gap}."
