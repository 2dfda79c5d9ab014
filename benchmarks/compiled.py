"""The compiled step beside the eager one, taking each step both ways in one process.

python -m benchmarks.compiled train.jsonl
"""

import statistics
import sys

from asyncdflash.model.drafter.layers import Kernels
from benchmarks.ours import Ours, warmed_up
from benchmarks.step import ONE_LANE, PARTS
from benchmarks.workloads import Workload

STEPS = 10


async def compare(ours: Ours) -> None:
    regions, drafter = ours.assembly.compiler.regions, ours.assembly.shards[0].replica._drafter
    (target,) = ours.assembly.targets.values()
    await ours.plain_loop(range(1, 2))
    splits = {True: [], False: []}
    for number in range(1, STEPS + 1):
        for compiled in (True, False)[:: -1 if number % 2 else 1]:
            for part in (drafter, *drafter.layers):
                part.kernels = regions.kernels if compiled else Kernels()
            (regions.compile_layers if compiled else regions.restore_layers)(target.layers)
            split = await ours.plain_loop(range(number, number + 1))
            splits[compiled].append(split | {"step": sum(split.values())})
    for part in (*PARTS, "step"):
        ratios = [a[part] / b[part] for a, b in zip(splits[True], splits[False], strict=True)]
        print(f"{part}: compiled takes {statistics.median(ratios):.2f} of the eager time")


if __name__ == "__main__":
    warmed_up(Workload("cpu", sys.argv[1], STEPS, ONE_LANE), compare)
