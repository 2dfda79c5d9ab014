"""What a recipe learns in a given time: held-out acceptance length, by seed.

python -m benchmarks.recipes answers.jsonl --seconds 90 [--set KEY=VALUE]... NAME:KEY=VALUE,...

The answers are the target's own, written at `--temperature`; `--held-out` prompts are measured and
not trained on. Time is this process's CPU time on one thread, uncompiled, so two may run side by
side, and the schedules follow the clock. A seed's recipes take turns, a step at a time, so that a
drift in the machine's speed touches all alike. Features are computed beforehand, into `--features`,
as if they had been kept while the answers were written; a recipe that keeps none runs the target
again. `without=nearby`, `without=copying` and `without=scale` each leave out part of the start.
At a temperature, `greedy_drafts` is the acceptance length if the server does not sample its drafts.
"""

import argparse
import dataclasses
import itertools
import re
import time
from pathlib import Path

import orjson
import torch

from asyncdflash.config import GenerateConfig, load_config
from asyncdflash.data.steps import Sample, possible_anchors, seen_tokens
from asyncdflash.model.drafter import initial
from asyncdflash.model.drafter.initial import (
    feature_scale,
    first_usable_row,
    initial_weights,
    look_nearby,
)
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.target.features import LAST, Target
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
from asyncdflash.outputs.checkpoint import FEATURE_SCALE
from asyncdflash.plan.planner import make_plan
from asyncdflash.plan.recipe import mask_token_candidates
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.training.dataset import prepare_dataset
from asyncdflash.training.holdout import acceptance_length, bars, if_above
from asyncdflash.training.loop import read_step
from asyncdflash.training.optimiser import Shard, learning_rate, share_tensors
from asyncdflash.training.replica import Replica, needed_output
from benchmarks.workloads import SMOLLM2

LAYERS = [8, 15, 22, 28]
TICKS = 1000  # of the clock that the learning rate follows


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.flags = {
            "target.model": SMOLLM2,
            "data.paths": [options.answers],
            "data.holdout": options.held_out,
            "train.steps": 10**6,
            "drafter.target_layers": LAYERS,
            "compile.enabled": False,
            "workers.drafters": ["cpu"],
        }
        config = load_config(None, options.set, self.flags).target
        self.tokenizer = load_tokenizer(config)
        model, store = load_model(config, "cpu"), (dataset := self.read([])[1]).store
        self.whole = [Sample(*store[i], possible_anchors(store[i][1])) for i in range(len(store))]
        self.held_out = [self.whole[index] for index in dataset.held_out]
        self.sampled = [self.test_of(model, one) for one in self.held_out if options.temperature]
        self.target = Target(model, [*LAYERS, LAST])
        if not options.features.exists():
            torch.save(self.passes(self.whole, 4), options.features)
        rows = torch.load(options.features, mmap=True)
        self.rows = {s.tokens.tobytes(): one for s, one in zip(self.whole, rows, strict=True)}

    def test_of(self, model, sample: Sample):
        options, start = GenerateConfig(temperature=self.options.temperature), sample.anchors[0]
        prompt, answer = sample.tokens[:start].tolist(), sample.tokens[start:].tolist()
        return if_above(options, start, bars(model, options, prompt, answer))

    def passes(self, samples: list[Sample], together: int) -> list[torch.Tensor]:
        contexts = [sample.read(len(sample.tokens)) for sample in samples]
        groups = (contexts[start : start + together] for start in range(0, len(contexts), together))
        return [one.clone() for group in groups for one in self.target.features(group, int)]

    def read(self, settings: list[str]):
        plan = make_plan(load_config(None, [*self.options.set, *settings], self.flags))
        return plan, prepare_dataset(plan)

    def output(self, recipe, sample: Sample):
        width = len(recipe.tapped) * recipe.spec.hidden_size
        return needed_output(recipe.spec, sample, self.rows[sample.tokens.tobytes()][:, :width])

    def run(self, settings: list[str], seconds: float):
        """Yield the seconds spent before each step, and return the figures."""
        without = [one.removeprefix("without=") for one in settings if one.startswith("without=")]
        plan, dataset = self.read([one for one in settings if not one.startswith("without=")])
        recipe, target = plan.config, self.target
        candidates = mask_token_candidates(self.tokenizer, plan.drafter.vocab_size)
        mask = first_usable_row(target.embedding, candidates)
        spec = dataclasses.replace(plan.drafter, mask_token_id=mask)
        tables = target.embedding, target.head
        replica = Replica(spec, *tables, plan.placement.shapes, Kernels(), recipe.objective, False)
        if recipe.train.vocabulary == "seen":
            replica.restrict(seen_tokens(dataset.store, dataset.trained, spec.vocab_size))
        shard = Shard(replica, share_tensors(spec.shapes(), 1), 0, recipe.train, lambda _: None)
        weights = initial_weights(spec, target.head, plan.config.seed)
        first = [self.output(recipe, sample).features for sample in self.whole[:4]]
        scale = feature_scale(first) ** ("scale" not in without)
        if "nearby" not in without:
            look_nearby(weights, spec, target.embedding, [one * scale for one in first])
        began, met = time.process_time(), 0
        if "copying" not in without and initial.can_copy(spec):
            some = self.whole[: initial.CONVERSATIONS]
            tokens = [torch.from_numpy(sample.context) for sample in some]
            scaled = [self.output(recipe, sample).features * scale for sample in some]
            initial.copy_earlier(weights, spec, target.embedding, tokens, scaled)
        state = {f"weights/{name}": weight for name, weight in weights.items()}
        shard.restore(state | {FEATURE_SCALE: scale})

        for number in itertools.count(1):
            if (spent := time.process_time() - began) >= seconds:
                break
            paused = time.process_time()
            yield spent
            began += time.process_time() - paused
            dataset.steps.total = int(number * seconds / max(spent, 1e-3)) + 1  # for the blocks
            step = read_step(plan, dataset.steps, Cluster(), number)
            for micro in step.shares[0]:
                replica.learn(micro, [self.output(recipe, sample) for sample in micro])
                met += len(micro)
                if not recipe.train.keep_features_gb:
                    self.passes(micro, len(micro))
            norm = shard.reduce([shard])[1] ** 0.5 / step.weight
            tick = int(TICKS * spent / seconds) + 1
            rate = learning_rate(tick, TICKS, recipe.train.lr, recipe.train.lr_warmup)
            shard.update(number, rate, min(1.0, recipe.train.clip / norm) / step.weight)
            shard.refresh([shard])

        def length(*tests) -> float:
            outputs = [self.output(recipe, sample) for sample in self.held_out]
            return round(
                acceptance_length([*map(replica.guess, self.held_out, outputs, *tests)]), 3
            )

        figures = {"greedy_drafts" if self.sampled else "acceptance_length": length()}
        if self.sampled:
            figures["acceptance_length"] = length(self.sampled)
        return figures | {
            "steps": number - 1,
            "epochs": round(met / dataset.trained, 2),
        }


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("answers")
    parser.add_argument("recipes", nargs="*")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--seconds", type=float, default=90)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1])
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--held-out", type=int, default=40)
    parser.add_argument("--features", type=Path, default=Path("runs/features.pt"))
    return parser


def main() -> None:
    options = parser().parse_args()
    torch.set_num_threads(1)
    bench = Bench(options)
    for seed in options.seeds:
        runs = {}
        for recipe in options.recipes:
            changes = re.split(r",(?=[a-z])", recipe.partition(":")[2])
            runs[recipe] = bench.run([*filter(None, changes), f"seed={seed}"], options.seconds)
        spent = dict.fromkeys(runs, 0.0)
        while spent:
            recipe = min(spent, key=spent.get)
            try:
                spent[recipe] = next(runs[recipe])
            except StopIteration as end:
                del spent[recipe]
                result = {"name": recipe.partition(":")[0], "seed": seed, **end.value}
                print(orjson.dumps(result).decode(), flush=True)


if __name__ == "__main__":
    main()
