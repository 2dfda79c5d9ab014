import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from asyncdflash.data.steps import Budget, Steps, share_out


class Numbered:
    """Conversation i is made of the token i, and its second half is supervised."""

    def __init__(self, lengths):
        self.lengths = np.array(lengths)

    def __getitem__(self, index):
        length = self.lengths[index]
        return np.full(length, index, np.int32), np.arange(length) >= length // 2


def steps_of(lengths, step_tokens, anchors=5, seed=0):
    options = {"step_tokens": step_tokens, "anchors": anchors, "steps": None, "epochs": 2}
    return Steps(Numbered(lengths), len(lengths), seed=seed, **options)


def anchors_of(steps, epoch):
    numbers = [n for n in range(1, steps.total + 1) if steps.epoch(n) == epoch]
    return sorted((s.tokens[0], s.anchors.tolist()) for n in numbers for s in steps.samples(n))


LENGTHS = st.lists(st.integers(4, 90), min_size=1, max_size=30)


@given(LENGTHS, st.integers(1, 300))
def test_each_epoch_has_every_conversation_once_within_the_budget(lengths, budget):
    steps = steps_of(lengths, budget)
    for epoch in (1, 2):
        assert [index for index, _ in anchors_of(steps, epoch)] == list(range(len(lengths)))
    for number in range(1, steps.total + 1):
        samples = steps.samples(number)
        assert len(samples) == 1 or sum(len(s.tokens) for s in samples) <= budget
        for sample in samples:
            assert sample.supervised[sample.anchors].all()
            assert sample.supervised[sample.anchors + 1].all()
            assert len(set(sample.anchors)) == min(5, sample.supervised.sum() - 1)


def test_packed_and_unpacked_data_get_the_same_anchors_and_each_epoch_new_ones():
    lengths = [60, 80, 70, 90]
    alone, packed = steps_of(lengths, 1), steps_of(lengths, 1000)
    assert (alone.total, packed.total) == (8, 2)
    assert anchors_of(alone, 1) == anchors_of(packed, 1) != anchors_of(packed, 2)
    assert anchors_of(steps_of(lengths, 1, seed=1), 1) != anchors_of(alone, 1)


def test_epochs_are_worked_out_only_as_steps_reach_them():
    steps = Steps(Numbered([9, 9]), 2, seed=0, step_tokens=9, anchors=1, steps=10**12, epochs=None)
    assert (steps.total, steps.epoch(7), len(steps.samples(7))) == (10**12, 4, 1)


def test_the_draw_is_frozen_because_stored_runs_resume_on_it():
    samples = steps_of([60, 80, 70, 90], 160, anchors=2, seed=7).samples(1)
    assert [(s.tokens[0], s.anchors.tolist()) for s in samples] == [(2, [49, 68]), (3, [51, 76])]


@given(LENGTHS, st.integers(1, 5), st.integers(1, 200), st.integers(5, 30))
def test_shares_hold_every_sample_once_within_the_budget(lengths, replicas, tokens, anchors):
    samples = steps_of(lengths, 10**6).samples(1)
    shares = share_out(samples, replicas, Budget(tokens, anchors), 10.0)
    micros = [micro for share in shares for micro in share]
    assert sorted(id(s) for micro in micros for s in micro) == sorted(map(id, samples))
    assert sum(map(bool, shares)) == min(replicas, len(samples))
    for micro in micros:
        assert len(micro) == 1 or sum(len(s.context) for s in micro) <= tokens
        assert sum(len(s.anchors) for s in micro) <= anchors
