"""What the orchestrator costs.

python -m benchmarks.orchestrator simulated             sixteen workers on eight sleeping devices
python -m benchmarks.orchestrator overhead --data FILE  the CPU workload beside a plain loop
"""

import argparse
import statistics
import threading
import time
from typing import Any
from unittest import mock

import anyio

from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.orchestrator import Orchestrator, Step
from benchmarks.ours import Ours, warmed_up
from benchmarks.step import ONE_LANE
from benchmarks.workloads import Workload

# About what one 3,072-token conversation of Qwen3-8B costs an H100, by arithmetic.
TARGET, DRAFTER, SUM, UPDATE, COPY = 0.100, 0.160, 0.010, 0.003, 0.005


class Device:
    """It does one thing at a time, and stands in for both of its workers' jobs."""

    def __init__(self) -> None:
        self.lock, self.spans = threading.Lock(), []

    def work(self, seconds: float, result: Any = None) -> Any:
        with self.lock:
            start = time.perf_counter()
            time.sleep(seconds)
            self.spans.append((start, start + seconds))
        return result

    def extract(self, micro: Any) -> Any:
        return self.work(TARGET, micro)

    def learn(self, *_: Any) -> None:
        self.work(DRAFTER)

    def reduce(self, _: Any) -> Any:
        return self.work(SUM, (1.0, 1.0))

    def update(self, *_: Any) -> None:
        self.work(UPDATE)

    def refresh(self, _: Any) -> None:
        self.work(COPY)


async def simulated(steps: int = 30) -> None:
    devices, names, ends = [Device() for _ in range(8)], [f"cuda:{i}" for i in range(8)], []
    crew = Crew(names, names, threads=1, cores=1, timeout_seconds=60, seal=None)
    orchestrator = Orchestrator(
        crew, [device.extract for device in devices], devices, 1.0, 0, print
    )

    async def after(*_: Any) -> None:
        ends.append(time.perf_counter())

    def read(number: int) -> Step:
        return Step(number, [[[0], [1]]] * 8, weight=1.0, rate=0.0)

    with mock.patch.multiple("asyncdflash.runtime.devices", enter=lambda *_: 0, settle=lambda _: 0):
        async with crew.running():
            await orchestrator.run(range(1, steps + 1), read, after)
    start, stop = ends[0], ends[-3]
    for name, device in zip(names, devices, strict=True):
        busy = sum(max(0, min(b, stop) - max(a, start)) for a, b in device.spans)
        print(f"{name}: {busy / (stop - start):.1%} busy")


async def overhead(ours: Ours, rounds: int = 19) -> None:
    """Each step is taken both ways, in alternating order, since a shared machine's speed drifts."""
    await ours.plain_loop(range(1, 2))
    await ours.orchestrated(range(1, 2))
    ratios, idle = [], []
    workers = ours.assembly.crew.workers
    for number in range(1, rounds + 1):
        seconds = {}
        for way in (ours.plain_loop, ours.orchestrated)[:: -1 if number % 2 else 1]:
            start, busy = time.perf_counter(), sum(worker.busy_seconds for worker in workers)
            await way(range(number, number + 1))
            seconds[way.__name__] = time.perf_counter() - start
            if way == ours.orchestrated:
                busy = sum(worker.busy_seconds for worker in workers) - busy
                idle.append(1 - busy / seconds["orchestrated"])
        ratios.append(seconds["orchestrated"] / seconds["plain_loop"] - 1)
    low, median, high = statistics.quantiles(ratios)
    print(f"overhead: median {median:+.1%}, quartiles {low:+.1%} and {high:+.1%}")
    print(f"time between jobs: {statistics.mean(idle):.2%}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("which", choices=["simulated", "overhead"])
    parser.add_argument("--data")
    options = parser.parse_args()
    if options.which == "simulated":
        anyio.run(simulated)
    else:
        warmed_up(Workload("cpu", options.data, 16, ONE_LANE), overhead)
