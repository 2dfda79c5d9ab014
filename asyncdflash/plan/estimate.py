"""What a run will read and write, and so its hours and its disk.

docs/gpus.md gives the method, and benchmarks/estimate.py sets it beside a real run.
"""

import importlib.util
import itertools
import math
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

import numpy as np

from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.steps import Sample, Steps
from asyncdflash.data.store.tokenise import TokenStore, prepare
from asyncdflash.errors import InputError
from asyncdflash.generate.dialogue import Dialogue
from asyncdflash.generate.engines.vllm_engine import cards_per_copy
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.features import devices_of
from asyncdflash.model.target.source import locate
from asyncdflash.outputs.figures import agreement
from asyncdflash.plan.gpus import Rental, cpu_rates, gpu_rates
from asyncdflash.plan.placement import MOST_GIL_SHARE, host_ms
from asyncdflash.plan.planner import Plan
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
    """A run's tokens, of which it trains on the first `trained` sequences in these `steps`."""

    store: TokenStore
    trained: int
    steps: Steps
    answers: Answers | None = None  # if so, the store is a sample, repeated, with filler in it


@dataclass(frozen=True)
class Estimate:
    """What a run should cost. A time is None if it cannot be known, and `basis` then says why."""

    generate_hours: float | None
    train_hours: float | None
    disk_gb: float
    basis: str


def expected_workload(plan: Plan) -> Workload:
    """Answer a sample of the data with filler of the greatest length, and scale that up."""
    config, prompter = plan.config, Prompter(plan.config)
    filler, length = (
        prompter.tokenizer.encode(_FILLER, add_special_tokens=False),
        config.generate.max_new_tokens,
    )
    made_up = prompter.tokenizer.decode(np.resize(filler, _MADE_UP_PROMPT).tolist())
    sample, total = _sample(
        plan, Conversation([{"role": "user", "content": made_up}], "data.invent")
    )
    prompts, answered = [], []
    for conversation in sample:
        dialogue = Dialogue("", conversation, config.data.regenerate)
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
    trained = max(1, len(store) - (config.data.holdout or 0))
    count, prompts = len(prompts) * scale, prompts or [[]]
    # The stand-ins for made-up prompts are all alike, and real ones are not.
    shared = 0 if config.data.invent else agreement(min(prompts), max(prompts))
    answers = Answers(count, length, sum(map(len, prompts)) / len(prompts), shared)
    return Workload(store, trained, config.steps_over(store, trained), answers)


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


def estimate(plan: Plan, work: Workload | None, rental: Rental | None = None) -> Estimate:
    """Estimate a run on this machine or on a `rental`."""
    return _Estimator(plan, rental).estimate(work)


class _Estimator:
    """Holds the sizes and rates that the parts of an estimate share."""

    def __init__(self, plan: Plan, rental: Rental | None) -> None:
        self.plan, self.machines = plan, rental.machines if rental else 1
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
            f"It takes {answers.count:,.0f} answers to have all the {answers.tokens:,} tokens of "
            "generate.max_new_tokens, so shorter ones cost less."
        )
        if self.plan.config.generate.endpoint:
            basis.append("A server writes them, at a speed that is not known here.")
            return None
        hours = self._decoding_seconds(answers, self.by_vllm) / 3600
        if self.by_vllm:
            slow = self._decoding_seconds(answers, False) / 3600
            basis.append(f"vLLM writes them; transformers would take {slow:,.1f} hours.")
        else:
            basis.append("transformers writes them.")
        return hours

    def _decoding_seconds(self, answers: Answers, by_vllm: bool) -> float:
        """Each step reads the weights and its answers' keys and values, and does its matmuls."""
        plan, target = self.plan, self.plan.costs.target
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
            span = cards_per_copy(weights, memory, target.heads, len(gpus))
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
        kept = min(1, plan.config.train.keep_features_gb * 2**30 / features) * (
            not steps.single_epoch
        )
        computed = 1 - kept + kept * min(1, tokens / in_all)
        times = np.array([self._step_seconds(step, computed) for step in sampled])
        seconds = float(times.max(1).mean())
        limit = "the interpreter" if times.sum(0).argmax() else "arithmetic"
        basis.append(f"Training is {steps.total:,} steps of {seconds:.2f} s, limited by {limit}.")
        return steps.total * seconds / 3600, kept * features

    def _step_seconds(self, step: list[Sample], computed: float) -> tuple[float, float]:
        """A step's matmuls over the devices' rate, and its launches over the interpreters'."""
        plan, placement, recipe = self.plan, self.plan.placement, self.plan.config
        tokens = sum(len(one.tokens) for one in step)
        slots = sum(len(one.anchors) for one in step) * plan.drafter.block_size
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
            count = self.machines if "cpu" in places else processes * len({*places})
            rate = min(self.rates[devices_of(place)[0]].flops for place in places)
            return flops / rate * math.ceil(len(step) / count) / len(step)

        roles = shared(target, placement.targets), shared(drafter, placement.drafters)
        arithmetic = sum(roles) if {*placement.targets} & {*placement.drafters} else max(roles)
        batches = max(tokens / placement.budget.tokens, slots / placement.shapes.slots) / processes
        each = host_ms(recipe, placement, bool(plan.config.compile.target)) / 1000 / MOST_GIL_SHARE
        return arithmetic, max(batches, len(placement.drafters)) * each if plan.gpus else 0.0
