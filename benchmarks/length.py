"""Peak memory of a step against the conversation's length, each in a process of its own.

python -m benchmarks.length
"""

import resource
import subprocess
import sys

from benchmarks.ours import Ours, warmed_up
from benchmarks.workloads import Workload


async def one_step(ours: Ours) -> None:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    await ours.orchestrated(range(1, 2))
    print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)


if __name__ == "__main__":
    if sys.argv[1:]:
        tokens = int(sys.argv[1])
        # The paper's share of anchors, so that slots grow with the length too.
        changes = {"data.max_length": tokens, "train.anchors": tokens // 6, "train.step_tokens": 1}
        warmed_up(Workload("tiny", None, 1, changes), one_step)
    else:
        for length in (3200, 32000):
            added = subprocess.check_output(
                [sys.executable, "-m", "benchmarks.length", str(length)]
            )
            print(f"{length:,} tokens: the step adds {int(added):,} MiB")
