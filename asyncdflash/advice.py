"""What would make a finished run's drafter better."""

from asyncdflash.checkpoint import Record

# Smaller differences are within the noise of a few dozen conversations.
_FALL = 0.98
_MEMORISED = 1.15


def advise(last: Record, best: Record) -> str | None:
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
