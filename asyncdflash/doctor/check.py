"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """What was found. The detail of a failure ends with its cure."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


def judged(name: str, found: str, faults: list[str]) -> Check:
    """A check that passes with what was `found`, unless there are faults."""
    return Check(name, "failed", ". ".join(faults)) if faults else Check(name, "passed", found)
