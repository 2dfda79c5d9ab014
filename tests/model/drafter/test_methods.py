"""The objectives against speculators, DSpark against speculators, and LiLiCorr against ModelOpt."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from asyncdflash.data.steps import Sample
from asyncdflash.generate.speculative import Draft
from asyncdflash.model.drafter.dflash2 import DFlash2
from asyncdflash.model.drafter.initial import initial_weights
from asyncdflash.model.drafter.kinds import DFlash
from asyncdflash.training.replica import needed_output
from tests import judges
from tests.model.drafter.parts import (
    GAMMA,
    random_outputs,
    random_sample,
    random_weights,
    replica_for,
    spec_for,
)
from tests.model.drafter.test_drafter import build
from tests.reference import authors_model, block_hidden, features_of, selector_losses, slot_weights

KINDS = {
    "dflash": {},
    "dflash2": {"kind": "dflash2"},
    "dspark": {"kind": "dspark", "markov_rank": 8},
    "dspark after the anchor": {"kind": "dspark", "markov_rank": 8, "sample_from_anchor": False},
    "lilicorr": {"kind": "lilicorr", "lilicorr_hidden_size": 16, "block_size": 4},
    "lilicorr as wide as the target": {"kind": "lilicorr", "lilicorr_hidden_size": 32},
}


def built(kind, case="plain"):
    target, _ = build(case)
    spec = spec_for(target.config, **KINDS[kind])
    if spec.kind.name == "lilicorr":
        spec = dataclasses.replace(spec, kind=dataclasses.replace(spec.kind, lilicorr_num_layers=2))
    return target, spec


class Judge:
    """A drafter made of other people's modules, with our weights."""

    def __init__(self, target, spec, weights):
        self.target, self.spec, kind = target, spec, spec.kind
        if kind.name == "lilicorr":
            kind = DFlash2(kind.conv_kernel_size, kind.conv_group_size, 4, 4)
        backbone = dataclasses.replace(spec, kind=DFlash() if kind.name == "dspark" else kind)
        self.model = authors_model(
            backbone,
            random_weights(backbone)
            | {name: weights[name] for name in backbone.shapes() if name in weights},
        )
        self.own = torch.nn.ModuleDict()
        if spec.kind.name == "dspark":
            self.own.update(judges.dspark_heads(spec))
        elif spec.kind.name == "lilicorr":
            self.own["lilicorr"] = judges.lilicorr_head(spec)
        self.own.load_state_dict({n: weights[spec.kind.our_name(n)] for n in self.own.state_dict()})

    def gradients(self):
        named = (*self.model.named_parameters(), *self.own.named_parameters())
        return {self.spec.kind.our_name(n): w.grad for n, w in named if w.grad is not None}

    def forward(self, sample):
        """The features, each guess's hidden state and logits, and the tokens before and after."""
        spec, tokens = self.spec, torch.tensor(sample.tokens).long()
        features = features_of(self.target, sample.tokens, spec.target_layers)
        hidden = block_hidden(self.model, self.target, features, sample.tokens, sample.anchors)
        hidden = hidden[:, -spec.drafted :]
        logits = self.model.compute_logits(hidden, self.target.get_output_embeddings())
        at = (torch.tensor(sample.anchors)[:, None] + torch.arange(spec.drafted)).clamp(
            max=len(tokens) - 2
        )
        if spec.kind.name == "dspark":
            logits = logits + self.own["markov_head"].block_bias(
                prev_token_ids=tokens[at], hidden_states=hidden
            )
        return features, hidden, logits, at, tokens

    def lattice(self):
        return judges.lilicorr_trainer(self.own["lilicorr"], self.model, self.target)

    def loss(self, sample, objective, weighting, seen):
        features, hidden, logits, at, tokens = self.forward(sample)
        with torch.no_grad():
            whole = self.target(tokens[None]).logits
        # Finite, since the judges multiply a log-probability by its probability.
        unseen = torch.where(torch.isin(torch.arange(logits.shape[2]), torch.tensor(seen)), 0, -1e4)
        logits, taught = logits + unseen, whole[0, at] + unseen
        previous, labels = tokens[at], tokens[at + 1]
        trained = torch.tensor(sample.trained(self.spec.drafted + 1))
        hard = F.cross_entropy(logits.mT, labels, reduction="none")
        eager = judges.speculators_losses()
        losses = {
            "ce": hard,
            "kl": eager.kl_div_loss(logits, taught),
            "lk": eager.lk_hybrid_loss(logits, taught),
            "l1": 0.1 * hard + 1.8 * eager.tv_loss(logits, taught),
        }[objective]
        if self.spec.kind.name == "dspark":
            overlap = (-hard).exp() if objective == "ce" else 1 - eager.tv_loss(logits, taught)
            read = torch.cat((hidden, self.own["markov_head"].prev_embeddings(previous)), 2)
            odds = self.own["confidence_head"](read)
            losses = losses + F.binary_cross_entropy_with_logits(
                odds, overlap.detach(), reduction="none"
            )
        total = 0
        for block, count in enumerate(trained.sum(1)):
            own = block, slice(count)
            total += losses[own] @ slot_weights(hard[own], weighting, GAMMA)
            if self.spec.kind.name == "dflash2":
                parts = hidden[own], logits[own], previous[own], labels[own]
                chosen = selector_losses(self.model.candidate_selector, *parts)
                total += chosen @ slot_weights(chosen, weighting, GAMMA)
        if self.spec.kind.name == "lilicorr":
            with_anchor = partial(F.pad, pad=(0, 0, 1, 0))
            mean, _, _ = self.lattice()._compute_lilicorr_loss(
                logits=with_anchor(logits),
                target_ids=F.pad(labels, (1, 0))[None],
                slot_mask=trained[None],
                anchor_positions=torch.tensor(sample.anchors)[None],
                draft_hidden=with_anchor(hidden),
                target_hidden=features[None],
                base_outputs=SimpleNamespace(taught=whole[0, at]),
            )
            hits = (logits.topk(8).indices == labels[..., None]).any(2).cumprod(1)
            # ModelOpt divides by the slots that count, and we by the step's divisor.
            total += mean * (counted := hits[trained.all(1)].sum())
            self.counted = getattr(self, "counted", 0) + counted
        return total


def outputs_of(target, spec, samples, last):
    outputs = []
    for sample in samples:
        parts = [features_of(target, sample.tokens, spec.target_layers)]
        if last:
            parts.append(target.model(torch.tensor(sample.tokens)[None].long())[0][0])
        outputs.append(needed_output(spec, sample, torch.cat(parts, 1)))
    return outputs


def narrow(sample):
    """With so few tokens, the true one is often among a random drafter's likeliest."""
    return dataclasses.replace(sample, tokens=sample.tokens % 17 + 4)


@pytest.mark.parametrize(
    ("kind", "objective", "weighting", "case"),
    [
        *(
            ("dflash", name, "decay", "capped logits, scaled embedding")
            for name in ("kl", "lk", "l1")
        ),
        *(("dflash2", name, "dpace", "plain") for name in ("kl", "lk", "l1")),
        ("dspark", "l1", "decay", "plain"),
        ("dspark", "ce", "dpace", "plain"),
        ("dspark after the anchor", "lk", "dpace", "capped logits, scaled embedding"),
        ("lilicorr", "ce", "decay", "plain"),
        ("lilicorr", "lk", "dpace", "capped logits, scaled embedding"),
        ("lilicorr as wide as the target", "kl", "decay", "plain"),
    ],
)
def test_the_loss_and_its_gradients_equal_the_judges(kind, objective, weighting, case):
    target, spec = built(kind, case)
    samples = [random_sample(190, 90), random_sample(4, 1, seed=1), random_sample(40, 99, seed=2)]
    seen = np.arange(spec.vocab_size)
    if kind != "dflash":
        samples, seen = [*map(narrow, samples)], np.array([0, *range(4, 21), 50, 51])
    judge = Judge(target, spec, random_weights(spec))
    expected = sum(judge.loss(sample, objective, weighting, seen) for sample in samples)
    expected.backward()

    replica = replica_for(spec, target, loss=weighting, name=objective)
    replica.restrict(seen)
    last = objective != "ce" or spec.kind.reads_target
    replica.learn(samples, outputs_of(target, spec, samples, last))

    assert sum(s.trained(spec.drafted + 1).sum() for s in samples) > replica.shapes.slot_tile
    assert spec.kind.name != "lilicorr" or judge.counted > 20
    assert replica.loss.item() == pytest.approx(expected.item(), rel=1e-5)
    gradients = judge.gradients()
    assert gradients.keys() == replica.gradients.keys()
    for name, gradient in gradients.items():
        assert (replica.gradients[name] - gradient).norm() < 2e-4 * gradient.norm() + 1e-6, name


def drafted_by(target, spec, weights, sample):
    draft = Draft(
        spec, weights, target.get_input_embeddings().weight, target.get_output_embeddings().weight
    )
    (anchor,) = sample.anchors
    draft.extend(features_of(target, sample.tokens, spec.target_layers)[:anchor])
    return draft.propose(
        int(sample.tokens[anchor]), spec.drafted + 1, lambda x: x.argmax(1).tolist()
    )


@pytest.mark.parametrize("kind", [*KINDS][2:])
def test_drafts_have_the_judges_scores_and_the_held_out_pass_accepts_them(kind):
    target, spec = built(kind)
    weights, tokens = random_weights(spec), random_sample(31 + spec.drafted, 1).tokens
    sample = Sample(tokens, np.arange(len(tokens)) >= 30, np.array([30]))
    tokens[31:], logits = drafted_by(target, spec, weights, sample)

    judge = Judge(target, spec, weights)
    with torch.no_grad():
        features, hidden, expected, _, _ = judge.forward(sample)
        if spec.kind.name == "lilicorr":
            chances, candidates = expected.log_softmax(2).topk(8)
            start, pairs = judge.lattice().dflash_module.score_lattice(
                candidate_token_ids=candidates[None],
                candidate_log_probs=chances[None],
                pass_hidden=hidden[None],
                embed_tokens=lambda ids: F.embedding(ids, target.get_input_embeddings().weight),
                target_hidden=features[None],
                anchor_positions=torch.tensor([[30]]),
            )
            start, pairs = judge.own["lilicorr"].compose_log_factors(
                start_scores=start, pair_scores=pairs
            )
            scores = [start[0, 0]]
            for pair in pairs[0, 0]:
                scores.append(pair[scores[-1].argmax()])
            assert any(one.argmax() for one in scores)
            expected = torch.full_like(expected, -torch.inf).scatter(
                2, candidates, torch.stack(scores)[None]
            )
    torch.testing.assert_close(logits, expected[0], atol=1e-4, rtol=1e-4)

    replica = replica_for(spec, target)
    (output,) = outputs_of(target, spec, [sample], False)
    assert replica.guess(sample, output) == [spec.drafted]
    tokens[33] += 1
    assert replica.guess(sample, output) == [2]


@pytest.mark.parametrize("kind", ["dflash2", "dspark after the anchor", *[*KINDS][4:]])
def test_a_dflash_that_grows_into_another_kind_drafts_as_it_did(kind):
    target, spec = built(kind)
    plain = dataclasses.replace(spec, kind=DFlash())
    weights = random_weights(plain)
    grown = initial_weights(spec, target.get_output_embeddings().weight, 0) | weights
    for seed in range(5):
        sample = random_sample(40, 1, seed)
        assert (
            drafted_by(target, spec, grown, sample)[0]
            == drafted_by(target, plain, weights, sample)[0]
        )


@pytest.mark.parametrize("kind", ["dspark", "lilicorr"])
def test_every_new_tensor_learns_within_two_steps(kind):
    target, spec = built(kind)
    replica, samples = replica_for(spec, target), [narrow(random_sample(90, 60))]
    replica.restrict(np.array([0, *range(4, 21)]))
    replica.assign(initial_weights(spec, target.get_output_embeddings().weight, 0))
    for _ in range(2):
        replica.learn(samples, random_outputs(spec, samples, last=True))
        replica.assign(
            {n: w - 0.01 * replica.gradients[n].sign() for n, w in replica.weights.items()}
        )
    assert [name for name, gradient in replica.gradients.items() if not gradient.any()] == []


@pytest.mark.parametrize(("kind", "objective"), [("dspark", "l1"), ("lilicorr", "lk")])
def test_a_pass_leaves_no_tensor_on_the_host_and_reads_no_value(kind, objective):
    target, spec = built(kind)
    replica = replica_for(spec, target.to("meta", torch.bfloat16), loss="dpace", name=objective)
    samples = [random_sample(60, 9)]
    replica.learn(samples, random_outputs(spec, samples, last=True))
    assert {g.device.type for g in replica.gradients.values()} == {"meta"}
