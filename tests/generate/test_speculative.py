import itertools
from collections import Counter
from contextlib import closing
from random import Random
from types import SimpleNamespace

import pytest
import torch

from asyncdflash.config import GenerateConfig
from asyncdflash.generate import kv_cache, speculative
from asyncdflash.generate.batched import choose, complete, for_drafts, probabilities
from asyncdflash.generate.speculative import accept, speculate
from asyncdflash.model.target.features import Tap
from asyncdflash.outputs.figures import propose, replay
from tests.generate.plain import assert_greedy, logits_of, tiny_model
from tests.targets import FAMILIES

PROMPT = list(range(40, 51))
SPEC = SimpleNamespace(drafted=3, target_layers=(0, 2))


class Oracle:
    """A drafter that knows the answer, and gets a planned number of slots right in each round."""

    spec = SPEC

    def __init__(self, text, plan):
        self.text, self.plan, self.features = text + [0] * 4, iter(plan), []

    def extend(self, features):
        self.features += features

    def propose(self, anchor, size, choose):
        start = len(self.features)
        assert anchor == self.text[start]
        tokens = torch.tensor(self.text[start + 1 : start + size])
        tokens[next(self.plan) :] += 1
        logits = torch.nn.functional.one_hot(tokens % 264, 264).float()
        return choose(logits), logits


@pytest.mark.parametrize("family", FAMILIES)
def test_partial_acceptance_leaves_the_output_and_the_features_exact(family, monkeypatch):
    monkeypatch.setattr(kv_cache, "SPARE_POSITIONS", 3)
    monkeypatch.setattr(speculative, "MOST_PENDING", 5)
    plan = [1, 3, 0, 2, 2, 1, 0, 3, 3, 1]
    model, options = tiny_model(family), GenerateConfig(max_new_tokens=1 + len(plan) + sum(plan))
    [answer] = complete(model, [PROMPT], [], options, [0])
    assert_greedy(model, PROMPT, answer, [], options.max_new_tokens)
    draft = Oracle(PROMPT + answer, plan)
    decoded = speculate(model, draft, PROMPT, [], options, 0)
    assert decoded.tokens == answer
    assert decoded.rounds == [right + 1 for right in plan]
    with closing(Tap(model, SPEC.target_layers)) as tap:
        logits_of(model, PROMPT + answer)
        expected = tap.take()[0, : len(draft.features)]
    torch.testing.assert_close(torch.stack(draft.features), expected, atol=1e-3, rtol=1e-3)


def test_a_stop_token_inside_an_accepted_block_ends_the_answer():
    model, options = tiny_model("qwen3"), GenerateConfig(max_new_tokens=12)
    [answer] = complete(model, [PROMPT], [], options, [0])
    decoded = speculate(model, Oracle(PROMPT + answer, [3] * 3), PROMPT, [answer[6]], options, 0)
    assert (decoded.tokens, decoded.rounds) == (answer[:7], [4, 2])


def test_penalties_apply_to_a_verified_block_as_to_plain_decoding():
    model, plain = tiny_model("qwen3"), GenerateConfig(max_new_tokens=24)
    options = plain.model_copy(update={"repetition_penalty": 2, "frequency_penalty": 2})
    [answer] = complete(model, [PROMPT], [], options, [0])
    assert [answer] != complete(model, [PROMPT], [], plain, [0])
    oracle = Oracle(PROMPT + answer, [3, 1] * 12)
    assert speculate(model, oracle, PROMPT, [], options, 0).tokens == answer


def assert_drawn_from(samples, chances):
    """Each outcome's count is within four standard deviations; impossible ones never occur."""
    counts, total = Counter(samples), len(samples)
    assert counts.keys() <= {outcome for outcome, chance in chances.items() if chance}
    for outcome, chance in chances.items():
        assert abs(counts[outcome] - total * chance) <= 4 * (total * chance * (1 - chance)) ** 0.5


@pytest.mark.parametrize("cut", [{}, {"top_k": 3}, {"top_p": 0.8}])
def test_each_slot_keeps_the_targets_distribution(cut):
    options, rng = GenerateConfig(temperature=0.8, **cut), Random(0)
    logits = torch.tensor([[1.0, 0.5, 0, -1], [-1, 0.2, 0, 0.8], [0, 1, -0.5, 0.3]])
    draft_logits = torch.tensor([[0.0, 1, -1, 0.5], [1, 0, 0.6, 0.3]])
    rounds = [
        accept(
            choose(draft_logits, for_drafts(options), [rng] * 2), draft_logits, logits, options, rng
        )
        for _ in range(1500)
    ]
    for slot, chances in enumerate(probabilities(logits, options).tolist()):
        reached = [tokens[slot] for tokens in rounds if len(tokens) > slot]
        assert len(reached) > 150
        assert_drawn_from(reached, dict(enumerate(chances)))


def test_sampled_answers_keep_the_targets_distribution():
    model = tiny_model("qwen3", vocab_size=4, num_hidden_layers=1)
    options = GenerateConfig(max_new_tokens=3, temperature=2.0, top_k=2)

    def propose(anchor, size, choose):
        logits = torch.tensor([0.0, 1, -1, 0.5]).roll(anchor).expand(size - 1, 4)
        return choose(logits), logits

    draft = SimpleNamespace(
        spec=SimpleNamespace(drafted=2, target_layers=(0,)),
        extend=lambda features: None,
        propose=propose,
    )
    chances = {}
    for answer in itertools.product(range(4), repeat=3):
        steps = probabilities(logits_of(model, [1, 3, *answer])[1:-1], options)
        chances[answer] = steps[range(3), answer].prod().item()
    decoded = [speculate(model, draft, [1, 3], [], options, seed) for seed in range(300)]
    assert {len(one.rounds) for one in decoded} == {1, 2}
    assert_drawn_from([tuple(one.tokens) for one in decoded], chances)


def test_lookup_prefers_the_longest_match_and_then_the_latest():
    assert propose([1, 2, 7, 7, 9, 2, 8, 1, 2], 2) == [7, 7]
    assert propose([2, 7, 2, 8, 1, 2], 5) == [8, 1, 2]
    assert propose([1, 2, 3], 2) == []


def test_lookup_rounds_count_the_targets_own_token():
    # 2 3 4 and 5 are committed at once; 6 is proposed but 9 follows; then no match; then the end.
    assert replay([1, 2, 3, 4, 5, 6], [1, 2, 3, 4, 5, 9, 3, 4], 4) == [4, 1, 1, 1]
