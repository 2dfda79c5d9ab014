"""`plan`'s estimate beside the times of a run that finished on this CPU.

    python -m benchmarks.estimate runs/smollm2

Run it where `train` was run, so that the config's paths lead to the data. The estimate is made from
the run's config and input alone, as it would have been beforehand. `plan` times this CPU, so leave
it the cores that the run had, with nothing else running.
"""

import argparse
import subprocess
from pathlib import Path

from asyncdflash.config import load_config
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.outputs.metrics import read_entries
from asyncdflash.plan.estimate import Estimator
from asyncdflash.plan.planner import plan_machine
from asyncdflash.preview import workload


def answering_seconds(run: RunFolder) -> float | None:
    """From the birth of the answers' journal to their last write, if the file system tells."""
    journal = run.answers.with_name(f"{run.answers.name}.journal")
    if not journal.exists():
        return None
    born = int(subprocess.check_output(["stat", "--format=%W", journal]))
    seconds = run.answers.stat().st_mtime - born
    return seconds if born and seconds > 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("--answer-minutes", type=float, help="if writing them was interrupted")
    arguments = parser.parse_args()
    run = RunFolder(arguments.run)
    plan = plan_machine(load_config(run.config))
    expected = (estimator := Estimator(plan)).estimate(workload(estimator))
    steps = [entry["seconds"] for entry in read_entries(run.metrics) if "loss" in entry]
    answering = (
        60 * arguments.answer_minutes if arguments.answer_minutes else answering_seconds(run)
    )
    print(f"{expected.basis}\n\n| | Estimated | Recorded | Ratio |\n|---|---|---|---|")
    for name, hours, seconds in (
        ("Writing answers", expected.generate_hours, answering),
        (f"{len(steps):,} steps", expected.train_hours, sum(steps)),
    ):
        if hours and seconds:
            ratio = 3600 * hours / seconds
            print(f"| {name} | {3600 * hours:,.0f} s | {seconds:,.0f} s | {ratio:.2f} |")
        elif hours:
            print(f"| {name} | {3600 * hours:,.0f} s | not recorded; pass --answer-minutes | |")


if __name__ == "__main__":
    main()
