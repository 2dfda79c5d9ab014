import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

from asyncdflash.model.target import span


@pytest.fixture
def layers(monkeypatch):
    """Six layers on three devices, as far as a relay can tell."""
    layers = nn.ModuleList(nn.Identity() for _ in range(6))
    places = {layer: torch.device("cpu", index // 2) for index, layer in enumerate(layers)}
    monkeypatch.setattr(span, "_device_of", places.get)
    return layers


def passes(layers, count):
    relay = span.Relay(layers)

    def run(number):
        with relay.passing():
            nn.Sequential(*layers)(number)

    with ThreadPoolExecutor(count) as threads:
        return [threads.submit(run, number) for number in range(count)]


def test_passes_that_begin_together_come_to_use_every_device_at_once(layers):
    inside, most, full = [set(), set(), set()], [], threading.Barrier(3, timeout=20)
    order = []

    def leave(stage, number):
        inside[stage].add(number)
        order.extend([number] * (stage == 0))
        # The first pass waits on the last device until the next two hold the others.
        if order.index(number) + stage == 2:
            full.wait()
        most.append(len(inside[stage]))
        inside[stage].remove(number)

    for stage in range(3):
        layers[2 * stage + 1].register_forward_hook(lambda _, x, __, n=stage: leave(n, x[0]))
    assert [job.exception() for job in passes(layers, 4)] == [None] * 4
    assert most == [1] * 12


def test_a_pass_that_fails_gives_up_its_device(layers):
    layers[3].register_forward_hook(lambda _, x, __: 1 // x[0])
    assert [type(job.exception()) for job in passes(layers, 3)][:2] == [
        ZeroDivisionError,
        type(None),
    ]
