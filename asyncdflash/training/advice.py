"""What casts doubt on a run's figure, and what would make its drafter better."""

import numpy as np

from asyncdflash.config import Config
from asyncdflash.data.store.prompts import Keys
from asyncdflash.run.checkpoint import Record
from asyncdflash.run.figures import FEWEST_PROMPTS
from asyncdflash.training.dataset import Dataset
from asyncdflash.training.holdout import HeldOut

# Smaller differences are within the noise of a few dozen conversations.
_FALL = 0.98
_MEMORISED = 1.15


def doubts(dataset: Dataset, trained: Keys, held_out: HeldOut, config: Config) -> list[str]:
    """The findings that follow from the data, whatever the weights are."""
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
    if leaked := int(np.isin(measured, trained).sum()):
        found.append(
            f"The figure is too high: {leaked:,} of the {len(measured):,} held-out prompts were "
            "trained on, in this run or for its drafter.init. Run `asyncdflash eval` on new ones."
        )
    if held_out.outdated:
        found.append(
            "The figure keeps the sampling that the run began with, which is not how the target "
            "will now be served. Run `asyncdflash eval` for the figure in serving."
        )
    if held_out.foreign:
        found.append(
            "The data's answers are not the target's own, so what the drafter gains on them will "
            "not hold in serving. The held-out figure is on the target's answers; raise it with "
            "--set data.regenerate=true."
        )
    return found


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
