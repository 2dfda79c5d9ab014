import gc
import threading
import time
import weakref

import anyio
import psutil
import pytest
from blockbuster import blockbuster_ctx

from asyncdflash.model.target.features import Target
from asyncdflash.runtime.crew import Crew
from asyncdflash.runtime.orchestrator import Orchestrator, Step
from asyncdflash.training.optimiser import Shard
from tests.faults import inject


class Features:
    def __init__(self, sample):
        self.sample, self.maker = sample, threading.current_thread().name


class Recorder:
    """Stands in for both roles, and notes what ran where."""

    def __init__(self, alive):
        self.alive, self.learned, self.most_alive = alive, [], 0

    def extract(self, micro):
        made = [Features(sample) for sample in micro]
        self.alive.update(made)
        return made

    def learn(self, samples, features):
        time.sleep(0.0005)  # the targets could run far ahead
        self.most_alive = max(self.most_alive, len(self.alive))
        assert [one.sample for one in features] == list(samples)
        self.learned += [
            (threading.current_thread().name, one.maker, one.sample) for one in features
        ]

    def reduce(self, shards):
        return 1.0, 1.0

    def update(self, number, rate, gradient_scale):
        pass

    def refresh(self, shards):
        pass


def simulate(targets, drafters, steps, monkeypatch):
    monkeypatch.setattr("asyncdflash.runtime.devices.enter", lambda *_: None)
    monkeypatch.setattr("asyncdflash.runtime.crew.settle", lambda *_: None)
    alive = weakref.WeakSet()
    learners = [Recorder(alive) for _ in drafters]

    def read(number):
        shares = [[[(number, d, m)] for m in range(2)] for d in range(len(drafters))]
        return Step(number, shares, weight=1.0, rate=0.1)

    async def after(step, outcome):
        assert outcome.loss == len(drafters)

    async def main():
        crew = Crew(targets, drafters, threads=1, cores=64, timeout_seconds=60, seal=None)
        extractors = [Recorder(alive).extract for _ in targets]
        orchestrator = Orchestrator(crew, extractors, learners, 1.0, 0, print)
        async with crew.running():
            await orchestrator.run(range(1, steps + 1), read, after)

    anyio.run(main)
    return learners


def test_fast_targets_run_only_a_bounded_way_ahead_of_a_slow_drafter(monkeypatch):
    (learner,) = simulate(["cpu"] * 3, ["cpu"], 300, monkeypatch)
    assert 2 <= learner.most_alive <= 4
    assert [sample for *_, sample in learner.learned] == [
        (n, 0, m) for n in range(1, 301) for m in (0, 1)
    ]
    assert {maker for _, maker, _ in learner.learned} == {"target-0", "target-1", "target-2"}


def test_features_stay_on_their_device_when_each_has_both_roles(monkeypatch):
    devices = [f"cuda:{index}" for index in range(4)]
    for index, learner in enumerate(simulate(devices[::-1], devices, 10, monkeypatch)):
        assert {entry[:2] for entry in learner.learned} == {
            (f"drafter-{index}", f"target-{3 - index}")
        }


def test_nothing_blocks_the_event_loop(tiny_run, monkeypatch):
    changes = {"train.checkpoint_every": 2, "data.holdout": 1, "train.timeline": True}
    with blockbuster_ctx() as buster:
        for name in ("threading.Lock.acquire", "threading.Lock.acquire_lock"):
            buster.functions[name].can_block_in(
                "asyncdflash/runtime/crew.py", "run"
            )  # thread start
        assert tiny_run.but(changes).train().summary["status"] == "finished"


def test_cpu_workers_never_outnumber_the_cores(tiny_run, monkeypatch):
    running, counts = set(), []

    def counted(function):
        def wrapper(*arguments, **options):
            running.add(threading.get_ident())
            counts.append(len(running))
            try:
                return function(*arguments, **options)
            finally:
                running.discard(threading.get_ident())

        return wrapper

    monkeypatch.setattr(Shard, "learn", counted(Shard.learn))
    monkeypatch.setattr(Target, "features", counted(Target.features))
    monkeypatch.setattr("asyncdflash.plan.planner.torch.get_num_threads", lambda: 2)
    tiny_run.but({"workers.targets": ["cpu"] * 4, "workers.drafters": ["cpu"] * 4}).train()
    assert max(counts) == 2


@pytest.mark.slow
def test_memory_is_flat_over_2000_steps_with_a_slow_drafter(tiny_run, monkeypatch, caplog):
    caplog.set_level("WARNING", "asyncdflash")  # pytest keeps every record that is logged.
    sizes, learn = [], Shard.learn
    monkeypatch.setattr(Shard, "learn", lambda *call: (time.sleep(0.01), learn(*call))[1])

    def measure(*_):
        gc.collect()
        sizes.append((psutil.Process().memory_info().rss, len(gc.get_objects())))

    for step in (400, 2000):
        inject("sum", 2 * step, measure, monkeypatch.setattr)
    tiny_run.but({"train.steps": 2000, "train.checkpoint_every": 150, "train.lr": 1e-3}).train()
    print(f"bytes and objects at steps 400 and 2000: {sizes}")
    # One step's features are 0.2 MB, so a leak of them would be over 300 MB.
    assert sizes[1][0] - sizes[0][0] < 16 * 2**20
    assert sizes[1][1] - sizes[0][1] < 1000
