"""What a recipe learns in a given time: held-out acceptance length, by seed.

python -m benchmarks.recipes answers.jsonl --seconds 90 [--set KEY=VALUE]... NAME:KEY=VALUE,...

The answers are the target's own, written at `--temperature`; `--held-out` prompts are measured and
not trained on. Time is this process's CPU time on one thread, uncompiled, so two may run side by
side, and the schedules follow the clock. A seed's recipes take turns, a step at a time, so that a
drift in the machine's speed touches all alike. Features are computed beforehand, into `--features`,
as if they had been kept while the answers were written; a recipe that keeps none runs the target
again. `without=nearby`, `without=copying` and `without=scale` each leave out part of the start.
With `--seconds 0` a recipe takes its own steps, and `conversations=N` trains on only the first N.
`drafter.init` is obeyed. With several seeds, each pair's verdict is printed at the end.
A recipe may read only target layers that `--set` or the defaults name.
At a temperature, `greedy_drafts` is the acceptance length if the server does not sample its drafts.
"""

import argparse
import dataclasses
import functools
import hashlib
import itertools
import math
import re
import time
from pathlib import Path

import numpy as np
import orjson
import torch

from asyncdflash.config import GenerateConfig, load_config
from asyncdflash.data.steps import Sample, possible_anchors, seen_tokens
from asyncdflash.generate.recorded import Loaded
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
from asyncdflash.outputs.figures import compare
from asyncdflash.plan.planner import make_plan
from asyncdflash.plan.recipe import mask_token_candidates
from asyncdflash.plan.schedule import Schedule
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.training.dataset import prepare_dataset
from asyncdflash.training.holdout import acceptance_length, bars, if_above, rounds
from asyncdflash.training.loop import read_step
from asyncdflash.training.optimiser import Shard, share_tensors
from asyncdflash.training.replica import Replica, needed_output
from benchmarks.workloads import SMOLLM2

OURS = ("without=", "conversations=")
TICKS = 1000  # of the clock that the learning rate follows


class Bench:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.flags = {
            "target.model": options.target,
            "data.paths": [options.answers],
            "data.holdout": options.held_out,
            "compile.enabled": False,
            "workers.drafters": ["cpu"],
        }
        plan, dataset = self.read([])
        self.tokenizer, store = load_tokenizer(plan.config.target), dataset.store
        self.named, self.layers = plan.config.target, [*plan.drafter.target_layers]
        self.whole = [Sample(*store[i], possible_anchors(store[i][1])) for i in range(len(store))]
        self.held_out = [self.whole[index] for index in dataset.held_out]
        model = options.temperature and load_model(self.named, "cpu")
        self.sampled = [self.test_of(model, one) for one in self.held_out if model]
        self.rows = torch.load(options.features, mmap=True) if options.features.exists() else {}
        if missing := [one for one in self.whole if name_of(one) not in self.rows]:
            self.rows |= zip(map(name_of, missing), self.passes(missing, 4), strict=True)
            self.rows |= {"embedding": self.target.embedding, "head": self.target.head}
            torch.save(self.rows, options.features.with_suffix(".new"))
            options.features.with_suffix(".new").replace(options.features)
        self.embedding, self.head = self.rows["embedding"], self.rows["head"]

    @functools.cached_property
    def target(self) -> Target:
        return Target(load_model(self.named, "cpu"), [*self.layers, LAST])

    def test_of(self, model, sample: Sample):
        options, start = GenerateConfig(temperature=self.options.temperature), sample.anchors[0]
        prompt, answer = sample.tokens[:start].tolist(), sample.tokens[start:].tolist()
        return if_above(options, start, bars(Loaded(model), options, prompt, answer))

    def passes(self, samples: list[Sample], together: int) -> list[torch.Tensor]:
        contexts = [sample.read(len(sample.tokens)) for sample in samples]
        groups = (contexts[start : start + together] for start in range(0, len(contexts), together))
        return [one.clone() for group in groups for one in self.target.features(group, int)]

    def read(self, settings: list[str]):
        plan = make_plan(load_config(None, [*self.options.set, *settings], self.flags))
        return plan, prepare_dataset(plan)

    def output(self, recipe, sample: Sample):
        rows = self.rows[name_of(sample)].unflatten(1, (len(self.layers) + 1, -1))
        tapped = [[*self.layers, LAST].index(layer) for layer in recipe.tapped]
        return needed_output(recipe.spec, sample, rows[:, tapped].flatten(1))

    def replica(self, plan) -> Replica:
        candidates = mask_token_candidates(self.tokenizer, plan.drafter.vocab_size)
        mask = first_usable_row(self.embedding, candidates)
        mask = plan.drafter.mask_token_id if plan.config.origin else mask
        spec = dataclasses.replace(plan.drafter, mask_token_id=mask)
        parts = plan.placement.shapes, Kernels(), plan.config.objective, False
        return Replica(spec, self.embedding, self.head, *parts)

    def length(self, recipe, replica: Replica, *tests) -> float:
        outputs = (self.output(recipe, sample) for sample in self.held_out)
        self.guesses = [*map(replica.guess, self.held_out, outputs, *tests)]
        return round(acceptance_length(self.guesses), 3)

    def run(self, settings: list[str], seconds: float):
        """Yield the seconds spent before each step, and return the figures."""
        without = [one.removeprefix("without=") for one in settings if one.startswith("without=")]
        plan, dataset = self.read([one for one in settings if not one.startswith(OURS)])
        counts = [int(one.partition("=")[2]) for one in settings if one.startswith(OURS[1])]
        if counts and counts[0]:
            sized = plan.config.for_data(int(dataset.store.lengths[: counts[0]].sum()))
            dataset = dataclasses.replace(dataset, trained=counts[0], recipe=sized)
        recipe, replica = dataset.recipe, self.replica(plan)
        began, met, spec = time.process_time(), 0, replica.spec
        if recipe.train.vocabulary == "seen":
            replica.restrict(seen_tokens(dataset.store, dataset.trained, spec.vocab_size))
        shard = Shard(replica, share_tensors(spec.shapes(), 1), 0, recipe.train, lambda _: None)
        weights = initial_weights(spec, self.head, plan.config.seed)
        first = [self.output(recipe, sample).features for sample in self.whole[:4]]
        scale = feature_scale(first) ** ("scale" not in without)
        if recipe.origin:
            weights |= {name: one.float() for name, one in recipe.origin.load().weights.items()}
            weights["fc.weight"], without = weights["fc.weight"] / scale, ["nearby", "copying"]
        if "nearby" not in without:
            look_nearby(weights, spec, self.embedding, [one * scale for one in first])
        if "copying" not in without and initial.can_copy(spec):
            some = self.whole[: min(initial.CONVERSATIONS, dataset.trained)]
            tokens = [torch.from_numpy(sample.context) for sample in some]
            scaled = [self.output(recipe, sample).features * scale for sample in some]
            initial.copy_earlier(weights, spec, self.embedding, tokens, scaled)
        state = {f"weights/{name}": weight for name, weight in weights.items()}
        shard.restore(state | {FEATURE_SCALE: scale})

        ticks, starting = recipe.schedule(TICKS), time.process_time() - began
        total = math.inf if seconds else dataset.steps.total * (counts != [0])
        for number in itertools.count(1):
            if (spent := time.process_time() - began) >= (seconds or math.inf) or number > total:
                break
            paused = time.process_time()
            yield spent
            began += time.process_time() - paused
            if seconds:
                tick = max(1, int(TICKS * (spent - starting) / (seconds - starting)))
            schedule = AtTick(ticks, tick) if seconds else recipe.schedule(total)
            step = read_step(plan, dataset.steps, schedule, Cluster(), number)
            for micro in step.shares[0]:
                replica.learn(micro, [self.output(recipe, sample) for sample in micro])
                met += len(micro)
                if not recipe.train.keep_features_gb:
                    self.passes(micro, len(micro))
            norm = shard.reduce([shard])[1] ** 0.5 / step.weight
            shard.update(number, step.rate, min(1.0, recipe.train.clip / norm) / step.weight)
            shard.refresh([shard])

        figures = {"acceptance_length": self.length(recipe, replica)}
        if self.sampled:
            figures = {
                "greedy_drafts": figures["acceptance_length"],
                "acceptance_length": self.length(recipe, replica, self.sampled),
            }
        epochs = round(met / dataset.trained, 2)
        return figures | {"steps": number - 1, "epochs": epochs, "seconds": round(spent)}


class AtTick:
    """Gives any step the rate and the blocks that a schedule has at one tick of the clock."""

    def __init__(self, schedule: Schedule, tick: int) -> None:
        self.rate = lambda _: schedule.rate(tick)
        self.missing_slots = lambda _: schedule.missing_slots(tick)


def name_of(sample: Sample) -> str:
    return hashlib.sha256(sample.tokens[: np.flatnonzero(sample.supervised)[-1] + 1]).hexdigest()


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("answers")
    parser.add_argument("recipes", nargs="*")
    parser.add_argument("--target", default=SMOLLM2)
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
    bench, by_seed = Bench(options), {recipe: [] for recipe in options.recipes}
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
                by_seed[recipe].append([len(rounds(right)) for right in bench.guesses])
    tokens = [len(sample.anchors) for sample in bench.held_out]
    for recipe, each in by_seed.items():
        for pair in itertools.combinations(each, 2):
            value, error, verdict = compare(zip(tokens, *pair, strict=True))
            print(f"{recipe.partition(':')[0]}: {verdict}, {value:+.3f} ± {error:.3f}")


if __name__ == "__main__":
    main()
