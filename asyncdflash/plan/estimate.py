"""What a run will read and write, and so its hours and its disk.

docs/gpus.md gives the method, and benchmarks/estimate.py sets it beside a real run.
"""

import importlib.util
import itertools
import math
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random
from statistics import fmean

import numpy as np

from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.steps import Mix, Steps
from asyncdflash.data.store.prompts import usual_holdout
from asyncdflash.data.store.tokenise import TokenStore, prepare
from asyncdflash.errors import InputError
from asyncdflash.generate.dialogue import Dialogue
from asyncdflash.generate.engines.vllm_engine import cards_per_copy
from asyncdflash.generate.prompts import Prompter
from asyncdflash.generate.recorded import with_length
from asyncdflash.model.target.features import devices_of
from asyncdflash.model.target.source import locate
from asyncdflash.outputs.figures import agreement
from asyncdflash.plan.gpus import Rental, cpu_rates, gpu_rates
from asyncdflash.plan.placement import MOST_GIL_SHARE, host_ms
from asyncdflash.plan.planner import Plan
from asyncdflash.plan.recipe import Recipe
from asyncdflash.progress import phase
from asyncdflash_cache import Cache

_SAMPLED = 200  # conversations
_FILLER = " the answer is"
_MADE_UP_PROMPT = 64  # tokens

_SAMPLED_STEPS = 32
_SEEN_TOKENS = 8000  # about as many as a small run's answers use
_EAGER_LAYER_SECONDS = 0.001  # of the interpreter, for the 57 launches of a layer that decodes
_VLLM_REQUESTS, _VLLM_MEMORY = 1024, 0.9
_ANSWER_BYTES = 24  # for a token's text and id, in the file and in its journal


@dataclass(frozen=True)
class Answers:
    """The answers that the target is to write."""

    count: float
    tokens: int  # of each
    prompt: float  # the mean length of their prompts
    shared: int  # tokens that all the prompts begin with, which are read only once


@dataclass(frozen=True)
class Workload:
    """A run's tokens, of which it trains on the first `trained` sequences."""

    store: TokenStore
    trained: int
    recipe: Recipe
    answers: Answers | None = None  # if so, the store is a sample, repeated, with filler in it
    mix: Mix | None = None

    @cached_property
    def steps(self) -> Steps:
        """The steps of the run."""
        return self.recipe.steps_over(self.store, self.trained, self.mix)

    def resized(self, count: int) -> "Workload":
        """The same work on so many sequences, of which as many are held out as before."""
        store = self.store.reordered(np.resize(np.arange(len(self.store)), count))
        held_out = min(len(self.store) - self.trained, count // (5 if self.recipe.origin else 10))
        answers = self.answers and replace(
            self.answers, count=self.answers.count * count / len(self.store)
        )
        return Workload(store, count - held_out, self.recipe, answers)


@dataclass(frozen=True)
class Estimate:
    """What a run should cost. A time is None if it cannot be known, and `basis` then says why."""

    generate_hours: float | None
    train_hours: float | None
    disk_gb: float
    basis: str


def expected_workload(plan: Plan, rewrites: bool) -> Workload:
    """Answer a sample of the data with filler, and scale that up.

    The filler has all of a length that the user or the time has set, and half of any other.
    """
    config = with_length(plan.config, Prompter(plan.config), plan.config.longest_answer)
    prompter, length = Prompter(config), config.generate.max_new_tokens
    if config is not plan.config and length < config.longest_answer:
        length //= 2
    filler = prompter.tokenizer.encode(_FILLER, add_special_tokens=False)
    made_up = prompter.tokenizer.decode(np.resize(filler, _MADE_UP_PROMPT).tolist())
    sample, total = _sample(
        plan, Conversation([{"role": "user", "content": made_up}], "data.invent")
    )
    prompts, answered = [], []
    for conversation in sample:
        dialogue = Dialogue("", conversation, rewrites)
        while not dialogue.finished:
            request, reply = dialogue.request(), None
            if prompt := prompter.tokens(request):
                prompts.append(prompt)
                reply = prompter.answer(request, np.resize(filler, length).tolist())
            dialogue.accept(reply)
        if dialogue.row():
            answered.append(replace(conversation, messages=dialogue.messages, answer_last=False))
    folder, skip = Cache(config.cache.folder).tokens, config.data.skip_malformed
    store = prepare(
        answered, prompter.template, config.data.max_length, folder, Counts(), skip_malformed=skip
    )
    if not len(store):
        raise InputError(
            f"nothing to learn in {', '.join(config.data.entries)}: a prompt must leave room for "
            "its answer; raise data.max_length, or lower generate.max_new_tokens"
        )
    scale = total / len(sample)
    store = store.reordered(np.resize(np.arange(len(store)), round(len(store) * scale)))
    usual = usual_holdout(len(store), bool(config.origin))
    trained = max(1, len(store) - (usual if config.data.holdout is None else config.data.holdout))
    count, prompts = len(prompts) * scale, prompts or [[]]
    # The stand-ins for made-up prompts are all alike, and real ones are not.
    shared = 0 if config.data.invent else agreement(min(prompts), max(prompts))
    answers = Answers(count, length, sum(map(len, prompts)) / len(prompts), shared)
    return Workload(store, trained, config, answers)


def _sample(plan: Plan, made_up: Conversation) -> tuple[list[Conversation], int]:
    """Draw conversations evenly from all the data, in one pass, and count them all."""
    data, random, total = plan.config.data, Random(0), 0
    sample: list[Conversation] = []
    given = read_conversations(data, Counts()) if data.paths else ()
    with phase("reading the prompts"):
        for total, one in enumerate(
            itertools.chain(given, itertools.repeat(made_up, data.invent)), 1
        ):
            if len(sample) < _SAMPLED:
                sample.append(one)
            elif (place := random.randrange(total)) < _SAMPLED:
                sample[place] = one
    return sample, total


class Estimator:
    """Holds the sizes and rates that the parts of an estimate share."""

    def __init__(self, plan: Plan, rental: Rental | None = None, machines: int = 1) -> None:
        """`machines` counts those that each run the whole plan, unless there is a `rental`."""
        self.plan, self.machines = plan, rental.machines if rental else machines
        costs, spec, options = plan.costs, plan.drafter, plan.config.generate
        self.rates = {
            device: gpu_rates(gpu.name, plan.dtype) for device, gpu in plan.machine_gpus.items()
        }
        if "cpu" in plan.placement.devices:
            self.rates["cpu"] = cpu_rates(plan.dtype)
        self.on_gpus = "cpu" not in plan.placement.targets
        installed = rental or options.python or importlib.util.find_spec("vllm")
        self.by_vllm = options.engine == "vllm" or (
            options.engine == "auto"
            and bool(self.on_gpus and installed and not locate(plan.config.target).adapter)
        )
        # Whether features are kept as the answers are written.
        self.captures = bool(plan.config.train.keep_features_gb) and not (
            self.by_vllm or options.endpoint or plan.processes * self.machines > 1
        )
        self.weights = costs.need("", [""], [""], plan.placement.shapes, False).loading
        self.layer_flops = costs.target_flops() / plan.config.depth
        self.head_flops = 2 * spec.vocab_size * spec.hidden_size

    def estimate(self, work: Workload | None) -> Estimate:
        """Put the parts together, with a sentence on the basis of each."""
        plan, basis = self.plan, ["This is an estimate, not a measurement."]
        disk = {
            "the target": float(plan.costs.stored_bytes),
            "checkpoints": plan.costs.all_checkpoints_bytes + 2 * plan.costs.parameters,
        }
        writing = training = None
        if not work:
            basis.append("The hours depend on the data: pass --data.")
        else:
            sources = dict.fromkeys(rates.source for rates in self.rates.values())
            basis.append(f"It counts on {', and on '.join(sources)}.")
            basis += ["It has not been checked on a GPU."] * bool(plan.gpus)
            if "cpu" in self.rates and plan.config.target.dtype == "bfloat16":
                basis.append("In bfloat16, a CPU can take several times as long.")
            writing = self._writing_hours(work.answers, basis) if work.answers else 0.0
            training, disk["kept features"] = self._training_hours(work, basis)
            tokens = int(work.store.lengths.sum())
            disk["data"] = tokens * (4 + _ANSWER_BYTES * bool(work.answers))
            basis.append("Starting, compiling, the optimiser and checkpoints come on top.")
        parts = (f"{size / 2**30:,.1f} GB for {use}" for use, size in disk.items() if size > 2**26)
        basis.append(f"The disk holds {', '.join(parts) or 'little'}.")
        writing, training = (hours and float(f"{hours:.3g}") for hours in (writing, training))
        return Estimate(writing, training, round(sum(disk.values()) / 2**30, 2), " ".join(basis))

    def _writing_hours(self, answers: Answers, basis: list[str]) -> float | None:
        basis.append(
            f"It takes {answers.count:,.0f} answers to have {answers.tokens:,} tokens each. If you "
            "know their usual length, set generate.max_new_tokens to that here."
        )
        if self.plan.config.generate.endpoint:
            basis.append("A server writes them, at a speed that is not known here.")
            return None
        hours = self.decoding_seconds(answers) / 3600
        if self.by_vllm and hours:
            slow = self.decoding_seconds(answers, slowly=True) / 3600
            basis.append(
                f"vLLM writes them; transformers would take {slow / hours:.0f} times as long."
            )
        else:
            basis.append("transformers writes them.")
        return hours

    def decoding_seconds(self, answers: Answers, slowly: bool = False) -> float:
        """Each step reads the weights and its answers' keys and values, and does its matmuls.

        `slowly` prices transformers, even where vLLM would write.
        """
        plan, target, by_vllm = self.plan, self.plan.costs.target, self.by_vllm and not slowly
        gpus = list(plan.machine_gpus.values()) if self.on_gpus else []
        rates = min(self.rates[device] for device in (plan.machine_gpus if gpus else ["cpu"]))
        per_position = 2 * target.kv_heads * target.head_dim * plan.dtype.itemsize
        per_position *= target.layer_types.count("full_attention")
        weights = self.weights
        if by_vllm and gpus:  # It keeps quantised weights as they are stored.
            weights = min(weights, plan.costs.stored_bytes)
        batch, span = float(plan.config.generate.batch_size), 1
        if gpus:
            memory = min(gpu.total for gpu in gpus)
            span = cards_per_copy(weights, memory, target.heads, target.kv_heads, len(gpus))
            room = _VLLM_MEMORY * memory * span - weights
            held = room / max(1, per_position * (answers.prompt + answers.tokens))
            batch = min(_VLLM_REQUESTS if by_vllm else batch, held)
        copies = max(1, len(gpus) // span) * self.machines
        count = answers.count / copies
        written, steps = count * answers.tokens, math.ceil(count / max(1, batch)) * answers.tokens
        read = written + count * (answers.prompt - answers.shared)
        flops = read * self.layer_flops * target.layers + written * self.head_flops
        moved = steps * weights + written * per_position * (answers.prompt + answers.tokens / 2)
        seconds = flops / rates.flops + moved / rates.memory
        if by_vllm or not gpus:
            return seconds / span
        # One interpreter launches the kernels of all a machine's GPUs.
        return max(seconds, steps * copies / self.machines * target.layers * _EAGER_LAYER_SECONDS)

    def _training_hours(self, work: Workload, basis: list[str]) -> tuple[float, float]:
        """The hours of all the steps, from a sample of them, and the bytes of kept features."""
        plan, spec, steps = self.plan, self.plan.drafter, work.steps
        sampled = [steps.samples(n) for n in range(1, min(steps.total, _SAMPLED_STEPS) + 1)]
        tokens = int(work.store.lengths[: work.trained].sum())
        in_all = steps.total * fmean(sum(len(one.tokens) for one in step) for step in sampled)
        features = tokens * len(plan.config.tapped) * spec.hidden_size * plan.dtype.itemsize
        captured = bool(work.answers) and self.captures
        kept = min(1, (plan.config.train.keep_features_gb or 0) * 2**30 / features)
        kept *= captured or not steps.single_epoch(steps.total)
        computed = 1 - kept + kept * (not captured) * min(1, tokens / in_all)
        block_size = work.recipe.schedule(steps.total).mean_block_size(0)
        slots = (block_size * sum(len(one.anchors) for one in step) for step in sampled)
        sizes = [(len(step), sum(len(one.tokens) for one in step)) for step in sampled]
        pairs = zip(sizes, slots, strict=True)
        times = np.array([self._step_seconds(*size, own, computed) for size, own in pairs])
        seconds = float(times.max(1).mean())
        limit = "the interpreter" if times.sum(0).argmax() else "arithmetic"
        basis.append(f"Training is {steps.total:,} steps of {seconds:.2f} s, limited by {limit}.")
        return steps.total * seconds / 3600, kept * features

    def learning_seconds(self, tokens: float, answer: float, computed: float) -> float:
        """One epoch on a conversation, if the target is run for a `computed` share of them."""
        recipe, many = self.plan.config, 4096
        slots = min(answer, recipe.train.anchors) * recipe.spec.block_size
        return max(self._step_seconds(many, many * tokens, many * slots, computed)) / many

    def _step_seconds(
        self, count: int, tokens: float, slots: float, computed: float
    ) -> tuple[float, float]:
        """A step's matmuls over the devices' rate, and its launches over the interpreters'."""
        plan, placement, recipe = self.plan, self.plan.placement, self.plan.config
        vocabulary = plan.drafter.vocab_size
        if recipe.train.vocabulary == "seen":
            vocabulary = min(_SEEN_TOKENS, vocabulary)
        per_token, per_slot = plan.costs.drafter_flops(vocabulary)
        target = computed * tokens * plan.costs.target_flops()
        drafter = (tokens * per_token + slots * per_slot) * (
            4 / 3 if placement.checkpointing else 1
        )
        processes = plan.processes * self.machines

        def shared(flops: float, places: list[str]) -> float:
            """Workers on one device share it, and a conversation is never split."""
            lanes = self.machines if "cpu" in places else processes * len({*places})
            rate = min(self.rates[devices_of(place)[0]].flops for place in places)
            return flops / rate * math.ceil(count / lanes) / count

        roles = shared(target, placement.targets), shared(drafter, placement.drafters)
        arithmetic = sum(roles) if {*placement.targets} & {*placement.drafters} else max(roles)
        batches = max(tokens / placement.budget.tokens, slots / placement.shapes.slots) / processes
        each = host_ms(recipe, placement, bool(plan.config.compile.target)) / 1000 / MOST_GIL_SHARE
        return arithmetic, max(batches, len(placement.drafters)) * each if plan.gpus else 0.0
