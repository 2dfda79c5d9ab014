"""Measuring the drafter between steps, on the workers that train it."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import anyio

from asyncdflash import holdout
from asyncdflash.data.steps import Sample
from asyncdflash.dataset import Dataset
from asyncdflash.files import write_json
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.orchestrator import Orchestrator
from asyncdflash.step import Replica

log = logging.getLogger(__name__)

_MOST_COMPARED = 32


class Measurer:
    def __init__(
        self,
        crew: Crew,
        orchestrator: Orchestrator,
        replicas: Sequence[Replica],
        dataset: Dataset,
        answered: Sequence[Sample],
        tokenizer: Any,
        sample: Path,
    ) -> None:
        self._crew, self._orchestrator, self._replicas = crew, orchestrator, replicas
        self._dataset, self._answered = dataset, answered
        self._tokenizer, self._sample = tokenizer, sample

    async def held_out(self, step: int) -> dict[str, Any] | None:
        """The figures of the weights as they are now, on the target's own answers."""
        if not self._answered:
            return None
        guesses = await self._guesses(self._answered, step)
        length = round(holdout.acceptance_length(guesses), 4)

        def tell() -> None:
            log.info("held-out acceptance length %.2f after step %d", length, step)
            shown = holdout.in_rounds(self._answered[0], guesses[0], self._tokenizer)
            try:
                write_json(self._sample, shown | {"step": step})
            except OSError as error:
                log.warning("cannot write %s: %s", self._sample, error.strerror)

        await self._crew.call(self._crew.recorder, "logging", tell, step)
        by_slot = holdout.by_slot(guesses, self._replicas[0].spec.block_size)
        return {"acceptance_length": length, "by_slot": by_slot}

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

    async def _guesses(self, samples: Sequence[Sample], step: int) -> list[list[int]]:
        drafters = self._crew.drafters
        guesses: list[list[int]] = [[] for _ in samples]

        async def share(first: int) -> None:
            worker = drafters[first]
            for index in range(first, len(samples), len(drafters)):
                (features,) = await self._orchestrator.features([samples[index]], worker, step)
                job = partial(self._replicas[first].guess, samples[index], features)
                guesses[index] = await self._crew.call(worker, "the held-out pass", job, step)

        async with anyio.create_task_group() as tasks:
            for first in range(len(drafters)):
                tasks.start_soon(share, first)
        return guesses
