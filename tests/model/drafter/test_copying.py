import dataclasses
import logging

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asyncdflash.generate.speculative import Draft
from asyncdflash.model.drafter.initial import can_copy, copy_earlier, initial_weights, look_nearby
from tests.model.drafter.parts import spec_for
from tests.targets import tiny_config

WIDE = {"hidden_size": 256, "head_dim": 64, "rope_parameters": {"rope_theta": 1e5}}


def features_of(tokens, embedding, layers):
    """A stand-in target, whose features mix each token with the one before and with noise."""
    own = embedding[tokens]
    both = torch.cat((own, own.roll(1, 0), torch.ones_like(own)), 1)
    mix = torch.randn(768, 256 * layers, generator=torch.Generator().manual_seed(0)) / 768**0.5
    return both @ mix + 0.1 * torch.randn(len(tokens), 256 * layers)


def fitted(kind, distinct):
    torch.manual_seed(0)
    spec = spec_for(tiny_config(**WIDE), kind=kind, block_size=3)
    embedding = torch.randn(264, 256)
    tokens = list(torch.randint(4, 4 + distinct, (30, 100)))
    features = [features_of(one, embedding, len(spec.target_layers)) for one in tokens]
    before = initial_weights(spec, embedding, 0)
    look_nearby(before, spec, embedding, features)
    after = {name: weight.clone() for name, weight in before.items()}
    copy_earlier(after, spec, embedding, tokens, features)
    return spec, embedding, before, after


@pytest.mark.parametrize("kind", ["dflash2", "dspark", "lilicorr"])
@pytest.mark.parametrize("cut", [False, True], ids=["narrow", "wide"])
def test_an_untrained_drafter_guesses_what_followed_its_anchor_before(kind, cut, monkeypatch):
    if cut:  # As for a wide target, the fit takes only some features and some of the embedding.
        monkeypatch.setattr("asyncdflash.model.drafter.initial._MOST_FEATURES", 600)
        monkeypatch.setattr("asyncdflash.model.drafter.initial._MOST_AXES", 192)
    spec, embedding, before, after = fitted(kind, 260)
    tokens = torch.randperm(260)[:60] + 4
    features = features_of(tokens, embedding, len(spec.target_layers))

    def share_copied(weights):
        draft = Draft(spec, weights, embedding, F.normalize(embedding))
        draft.extend(features)
        # An untrained slot also echoes its own input, which training soon puts right.
        logits = [draft.logits(int(t))[0].index_fill(0, torch.tensor([3, t]), -9) for t in tokens]
        return np.mean([int(a.argmax()) == b for a, b in zip(logits, tokens[1:], strict=False)])

    assert can_copy(spec)
    assert share_copied(before) < 0.1 and share_copied(after) > 0.8


def test_too_few_distinct_tokens_leave_the_weights_alone_and_say_so(caplog):
    with caplog.at_level(logging.INFO, "asyncdflash"):
        *_, before, after = fitted("dflash2", 20)
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert "20 distinct tokens are too few" in caplog.text


@pytest.mark.parametrize(
    "change", [{"layers": 1}, {"hidden_size": 120}, {"rope": {"rope_theta": 100.0}}], ids=str
)
def test_a_drafter_with_no_room_for_it_does_not_copy(change):
    spec = spec_for(tiny_config(**WIDE), kind="dflash2")
    assert can_copy(spec) and not can_copy(dataclasses.replace(spec, **change))
    assert not can_copy(spec_for(tiny_config(**WIDE), kind="dflash"))
