"""One line of the doctor's report."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Check:
    """The outcome of one check. The detail of a failure ends with its cure."""

    name: str
    status: Literal["passed", "failed", "skipped"]
    detail: str


def judged(name: str, found: str, faults: list[str]) -> Check:
    """Make a check that fails with the faults or, with none, passes with what was `found`."""
    return Check(name, "failed", ". ".join(faults)) if faults else Check(name, "passed", found)
