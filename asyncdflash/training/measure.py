"""Measuring the drafter between steps, with the doubts and the advice that go with its figure."""

import logging
import shlex
from collections.abc import Sequence
from functools import partial
from typing import Any

import anyio
import numpy as np

from asyncdflash.config import load_config
from asyncdflash.data.steps import Sample
from asyncdflash.files import write_json
from asyncdflash.generate.recorded import Recorded
from asyncdflash.model.target.sampling import generation_config
from asyncdflash.outputs.checkpoint import Record
from asyncdflash.outputs.figures import (
    FEWEST_PROMPTS,
    Answer,
    Difference,
    Figures,
    apart,
    by_position,
    compare,
    judge,
)
from asyncdflash.runtime.orchestrator import Orchestrator
from asyncdflash.training import holdout
from asyncdflash.training.assembly import Assembly
from asyncdflash.training.replica import Accepts, if_likeliest
from asyncdflash.training.resume import LENGTH, successor
from asyncdflash.training.start import Start

log = logging.getLogger(__name__)

_MOST_COMPARED = 32
# Smaller differences are within the noise of a few dozen conversations.
_FALL = 0.98
_MEMORISED = 1.15


class Measurer:
    """Measures the weights that the drafter workers hold."""

    def __init__(
        self,
        assembly: Assembly,
        orchestrator: Orchestrator,
        start: Start,
        held_out: holdout.HeldOut,
    ) -> None:
        self._crew, self._orchestrator = assembly.crew, orchestrator
        self._replicas = [shard.replica for shard in assembly.shards]
        self._start, self._dataset, self._held_out = start, start.dataset, held_out
        self.initial = start.record.initial_acceptance_length if start.record else None
        self._known: dict[tuple[Any, ...], list[int]] = {}  # the guesses of the latest step
        self.at_first = start.first_verifications  # of each held-out answer, in a warm start

    async def of_other_weights(self) -> float:
        """The acceptance length of weights that the run will not train, or 0 with no prompts."""
        guesses = await self._guesses(self._held_out.read_as, -1, self._held_out.accepts)
        return holdout.acceptance_length(guesses) if guesses else 0.0

    async def held_out(self, step: int) -> tuple[Figures, list[float]]:
        """The figures of the weights after `step`, which may be 0, and the acceptance by slot."""
        if not self._held_out.samples:
            return Figures(findings=self._held_out.doubts), []
        guesses = await self._guesses(self._held_out.read_as, step, self._held_out.accepts)
        job = partial(self._figures, guesses, step)
        return await self._crew.call(self._crew.recorder, "logging", job, step)

    def _figures(self, guesses: list[list[int]], step: int) -> tuple[Figures, list[float]]:
        held_out, size = self._held_out, self._replicas[0].spec.drafted + 1
        length = round(holdout.acceptance_length(guesses), 4)
        answers = [
            holdout.replayed(*two, size) for two in zip(held_out.samples, guesses, strict=True)
        ]
        if step:
            log.info("held-out acceptance length %.2f after step %d", length, step)
            self._write_sample(guesses[0], step)
        else:
            log.info("held-out acceptance length %.2f before the first step", length)
            self.initial = length
            if self._start.plan.config.origin:
                self.at_first = [len(answer.rounds) for answer in answers]
        found, sources = judge(answers), apart(answers, held_out.entries, [*self._dataset.sources])
        for entry, (name, one) in enumerate(self._dataset.sources.items()):
            sources[name]["share"] = round(one["share" if one["weight"] is None else "weight"], 4)
            sources[name] |= self._gain(answers, entry).as_gain() if self.at_first else {}
        gain = self._gain(answers, None)
        error, lookup = (
            value and round(value, 4)
            for value in (found.acceptance_error, found.lookup_acceptance_length)
        )
        return Figures(
            acceptance_length=length,
            acceptance_error=error,
            lookup_acceptance_length=lookup,
            initial_acceptance_length=self.initial,
            **gain.as_gain(),
            findings=held_out.doubts + found.findings + _about_gain(gain, sources, step),
            by_source=sources,
            sampling=held_out.sampling,
        ), holdout.by_slot(guesses, size)

    def _write_sample(self, right: list[int], step: int) -> None:
        run = self._start.run
        shown = holdout.in_rounds(self._held_out.samples[0], right, self._start.tokenizer)
        try:
            write_json(run.sample, shown | {"step": step}, run.mode)
        except OSError as error:
            log.warning("cannot write %s: %s", run.sample, error.strerror)

    def _gain(self, answers: Sequence[Answer], entry: int | None) -> Difference:
        """Over the run's start, on one source or on all."""
        held_out = self._held_out
        return compare(
            (sum(answers[n].rounds), len(answers[n].rounds), before)
            for n, before in enumerate(self.at_first or ())
            if held_out.unlearned[n] and entry in (None, held_out.entries[n])
        )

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
        known = self._known = {key: one for key, one in self._known.items() if key[0] == step}

        async def share(first: int) -> None:
            worker = drafters[first]
            for index in range(first, len(samples), len(drafters)):
                sample, test = samples[index], accepts[index] if accepts else if_likeliest
                key = step, test, sample.tokens.tobytes(), sample.anchors.tobytes()
                if key not in known:
                    (output,) = await self._orchestrator.features([sample], worker, step)
                    job = partial(self._replicas[first].guess, sample, output, test)
                    known[key] = await self._crew.call(worker, "the held-out pass", job, step)
                guesses[index] = known[key]

        async with anyio.create_task_group() as tasks:
            for first in range(len(drafters)):
                tasks.start_soon(share, first)
        return guesses


def _about_gain(gain: Difference, sources: dict[str, dict[str, Any]], step: int) -> list[str]:
    """The findings of a warm start. They reach its card, and so name no source."""
    if not gain.verdict:
        return []
    if gain.verdict != "better":
        how = f"it is {gain}" if step else "no step did better, so this is that drafter unchanged"
        return [f"The warm start gained nothing that can be measured against its start: {how}."]
    worse = sum(source["verdict"] == "worse" for source in sources.values())
    return [
        f"The drafter is worse than its start on {worse} of the {len(sources)} sources, which the "
        "report names. If that traffic matters, give it more data or a higher data.weights."
    ] * bool(worse)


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
    marks = (
        Recorded.of(config.data).marks if held_out.samples and not config.data.regenerate else set()
    )
    if held_out.foreign or marks - {start.identity["target.model: weights"]}:
        found.append(
            "The data's answers are not the target's own, so what the drafter gains on them will "
            "not hold in serving. The held-out figure is on the target's answers; raise it with "
            "--set data.regenerate=true."
        )
    return found


def advise(start: Start, last: Record, best: Record) -> str | None:
    """Whether more data or more epochs would help, with the command that does that."""
    if not (last.acceptance_length and best.acceptance_length and last.memorised):
        return None
    if last.acceptance_length < _FALL * best.acceptance_length:
        return (
            f"More data would help, and more epochs would not: the held-out acceptance length "
            f"fell from {best.acceptance_length:.2f} at step {best.step} to "
            f"{last.acceptance_length:.2f}. {_with_more_data(start)}"
        )
    gap = (
        f"the acceptance length on trained conversations is {last.memorised:.2f} times that on "
        "held-out ones"
    )
    if last.memorised > _MEMORISED:
        return f"More data would help more than more epochs: {gap}. {_with_more_data(start)}"
    return (
        f"More epochs would still help, and so would more data: {gap}. To go on for as long again:"
        f"\n  {_command(start)} {shlex.quote(str(start.run.path.absolute()))} {_twice(start)}"
    )


def _with_more_data(start: Start) -> str:
    new, copy = successor(start.run.path)
    command = f"{copy}{' && ' * bool(copy)}{_command(start)} {new}"
    if start.dataset.counts.get("untaken"):
        return f"To answer more of your prompts, in a new run:\n  {command} {_twice(start)}"
    paths = [*load_config(start.run.config).data.paths, "more.jsonl"]
    data = shlex.join(word for path in paths for word in ("--data", path))
    return f"With further prompts in more.jsonl, this makes a new run:\n  {command} {data}"


def _command(start: Start) -> str:
    return f"asyncdflash train {shlex.quote(str(start.run.config.absolute()))} --out"


def _twice(start: Start) -> str:
    limits = start.plan.config.values_of(LENGTH).items()
    return " ".join(f"--set {key}={2 * value}" for key, value in limits if value)
