"""Compares a few compiled steps on each device with eager ones on the CPU, on a made-up target.

Each GPU has a process of its own, in which it is cuda:0, so GPUs of one kind compile only once.
"""

import logging
import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import numpy as np
import torch
import transformers
from torch import Tensor

from asyncdflash.child import Call
from asyncdflash.compile.compiler import Compiler
from asyncdflash.config import Config, load_config
from asyncdflash.data.steps import Sample
from asyncdflash.doctor import Check
from asyncdflash.model.drafter.initial import initial_weights
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.outputs.checkpoint import FEATURE_SCALE
from asyncdflash.plan.planner import Plan, make_plan
from asyncdflash.plan.recipe import recipe_for
from asyncdflash.process import how_it_ended, kill_own_group
from asyncdflash.progress import phase
from asyncdflash.runtime.cluster import Cluster
from asyncdflash.runtime.devices import visible_names
from asyncdflash.runtime.orchestrator import Outcome, Step
from asyncdflash.training.assembly import assembled, compiler_for
from asyncdflash.training.optimiser import Shard

_WIDTH, _TOKENS, _ANCHORS = 256, 256, 24
_VOCABULARY = 20_000  # more than one tile of logits, on a GPU too
_CEILINGS = {
    **dict.fromkeys(("vocab_size", "vocab_size_per_layer_input"), _VOCABULARY),
    **dict.fromkeys(("intermediate_size", "shared_expert_intermediate_size"), _WIDTH),
    **dict.fromkeys(("moe_intermediate_size", "sliding_window"), 64),
    "num_kv_shared_layers": 0,
}
# The recipe of a large target, at a small size.
_RECIPE = {
    "drafter.init": "none",
    "data.max_length": _TOKENS,
    "drafter.layers": 2,
    "drafter.block_size": 16,
    "drafter.mask_token_id": 3,
    "train.micro_tokens": _TOKENS,
    "train.anchors": _ANCHORS,
    "train.optimizer": "adamw",
    "train.vocabulary": "full",
    "train.lr": 1e-3,
}

STEPS = 3

# The largest relative errors that pass, by dtype. docs/evidence.md has the errors that
# rounding alone gives.
_LIMITS = {
    "float32": {"loss": 1e-3, "gradient norm": 1e-3, "gradients": 0.02},
    "bfloat16": {"loss": 0.02, "gradient norm": 0.1, "gradients": 0.3},
}
_MOST_SECONDS = 900
_CURE = (
    "Try another release of torch. If only this device fails, have it checked, and leave it out "
    "with CUDA_VISIBLE_DEVICES"
)


@dataclass(frozen=True)
class Trial:
    """What the steps computed."""

    dtype: str
    losses: list[float]
    norms: list[float]  # of each step's gradients, before they are clipped
    gradients: dict[str, Tensor]  # each tensor's running mean, as the optimiser keeps it


def save_target(like: Any, folder: Path) -> Config:
    """Write a target with the kinds of layer and the heads of the config `like`, or else Qwen3's.

    Returns the config of a run on it.
    """
    like = like or transformers.Qwen3Config(num_attention_heads=4, num_key_value_heads=2)
    small = _shrunk(like.get_text_config())
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.float32)
    for module in model.modules():
        # Gemma 4 learns its attention's scale. Left at 1, it magnifies rounding into a failure.
        if getattr(module, "scaling", None) == 1 and hasattr(module, "q_norm"):
            module.q_norm.weight.data /= module.head_dim**0.5
    # So that every device holds exactly the same weights.
    model.to(torch.bfloat16).save_pretrained(folder / "target")
    places = {"target.model": str(folder / "target"), "cache.dir": str(folder / "cache")}
    # These are named, since a CPU would otherwise get a narrower drafter than a GPU.
    drafter = recipe_for(load_config(flags=_RECIPE), small, on_gpus=True).drafter
    shape = {f"drafter.{key}": value for key, value in drafter}
    shape["drafter.target_layers"] = [0, small.num_hidden_layers - 2]
    return load_config(flags=_RECIPE | places | shape)


def _shrunk(text: Any) -> Any:
    spec, values = TargetSpec.of(text), text.to_dict()
    # The last layer gives no features, so each kind must come before it.
    depth = min(spec.layers, 2 + max(1, *map(spec.layer_types.index, spec.layer_types)))
    unit = math.lcm(spec.heads, 16)
    for key, value in values.items():
        if isinstance(value, list) and len(value) == spec.layers and "layer" in key:
            values[key] = value[:depth]
        elif isinstance(value, int) and key in _CEILINGS:
            values[key] = min(value, _CEILINGS[key])
        elif key.endswith("_token_id"):
            values[key] = None
    changes = {
        "num_hidden_layers": depth,
        "hidden_size": math.ceil(_WIDTH / unit) * unit,
        "head_dim": spec.head_dim,
        "initializer_range": _WIDTH**-0.5,
    }
    if "num_hidden_layers" not in values:  # Nemotron-H counts its list of layers.
        del changes["num_hidden_layers"]
    values |= {text.attribute_map.get(key, key): value for key, value in changes.items()}
    for key in ("quantization_config", "auto_map", "per_layer_config"):
        values.pop(key, None)
    return type(text).from_dict(values)


def first_state(spec: DrafterSpec) -> dict[str, Tensor]:
    """Weights with no zeros, so that every tensor has a gradient from the first step."""
    generator = torch.Generator().manual_seed(0)
    head = torch.randn(spec.vocab_size, spec.hidden_size, generator=generator) * _WIDTH**-0.5
    state = {FEATURE_SCALE: torch.ones(len(spec.target_layers) * spec.hidden_size)}
    for name, weight in initial_weights(spec, head, seed=1).items():
        noise = 0.02 * torch.randn(weight.shape, generator=generator)
        state[f"weights/{name}"] = (weight + noise).bfloat16().float()
    return state


def micro_batches(step: int) -> list[list[Sample]]:
    """Two packed conversations, then one long one. They use few tokens, so the loss soon falls."""
    random = np.random.RandomState(step)

    def conversation(length: int) -> Sample:
        tokens = random.choice(np.linspace(4, 255, 16).astype(np.int32), length)
        anchors = np.sort(random.choice(np.arange(8, length - 1), _ANCHORS, replace=False))
        return Sample(tokens, np.arange(length) >= 8, anchors)

    return [[conversation(40 + 9 * step), conversation(150)], [conversation(_TOKENS - step)]]


def on_device(config: Config, device: str, compiled: bool) -> Config:
    """The same run, with a target and a drafter on this device."""
    workers = {"targets": [device], "drafters": [device]}
    return config.changed(workers=workers, compile={"enabled": compiled})


def take_steps(config: Config) -> Trial:
    """Take the steps in this process."""
    plan = make_plan(config)
    with compiler_for(plan, Cluster()) as compiler:
        return anyio.run(_steps, plan, compiler)


async def _steps(plan: Plan, compiler: Compiler | None) -> Trial:
    spec, outcomes = plan.drafter, []

    async def after(_: Step, outcome: Outcome) -> None:
        outcomes.append(outcome)

    async with assembled(plan, compiler, Cluster()) as assembly:
        await assembly.add_targets(partial(load_model, plan.config.target))
        await assembly.add_drafters(spec)
        await assembly.warm_up()
        orchestrator, state = assembly.orchestrator(0, lambda *_, **__: None), first_state(spec)
        await orchestrator.on_drafters("loading", lambda shard: shard.restore(state), None)
        await orchestrator.run(range(1, STEPS + 1), partial(_read, plan), after)
        (saved,) = await orchestrator.on_drafters("the checkpoint copy", Shard.snapshot, STEPS)
    return Trial(
        plan.config.target.dtype,
        [outcome.loss for outcome in outcomes],
        [outcome.gradient_norm for outcome in outcomes],
        {name: saved[f"first_moments/{name}"] for name in spec.shapes()},
    )


def _read(plan: Plan, number: int) -> Step:
    share, size = micro_batches(number), plan.drafter.block_size
    slots = sum(int(sample.trained(size).sum()) for micro in share for sample in micro)
    return Step(number, [share], slots, plan.config.train.lr)


def check_steps(config: Config, expected: Trial, devices: list[str], folder: Path) -> list[Check]:
    """Return a check for each device. They all run at once, and keep their logs in `folder`."""
    names = [""] if devices == ["cpu"] else visible_names()
    config, checks = on_device(config, devices[0], compiled=True), []
    with ExitStack() as stack, phase("compiling and stepping", len(devices), "devices") as progress:
        attempts = [
            stack.enter_context(closing(_Attempt(config, names[index], folder / f"{index}.log")))
            for index in range(len(devices))
        ]
        for device, attempt in zip(devices, attempts, strict=True):
            outcome = attempt.outcome()
            check = Check(f"steps on {device}", "failed", f"{outcome}. {_CURE}")
            if isinstance(outcome, Trial):
                check = compare(check.name, outcome, expected)
            notes = "".join(f". Warning: {warning}" for warning in attempt.warnings)
            checks.append(Check(check.name, check.status, check.detail + notes))
            progress.advance()
    return checks


def compare(name: str, found: Trial, expected: Trial) -> Check:
    """Compare each step's loss and gradient norm, and each tensor's gradients, with the CPU's."""
    by_tensor = [_error(found.gradients[key], one) for key, one in expected.gradients.items()]
    errors = {
        "loss": (torch.tensor(found.losses) / torch.tensor(expected.losses) - 1).abs(),
        "gradient norm": (torch.tensor(found.norms) / torch.tensor(expected.norms) - 1).abs(),
        "gradients": torch.stack(by_tensor),
    }
    worst = {what: float(each.max()) for what, each in errors.items()}  # NaN, if any is
    limits = _LIMITS[found.dtype]
    figures = ", ".join(f"{what} {worst[what]:.1e} (limit {limits[what]:g})" for what in limits)
    steps = f"{STEPS} compiled steps in {found.dtype}"
    if all(worst[what] <= limit for what, limit in limits.items()):
        return Check(name, "passed", f"{steps} agree with the CPU's eager ones: {figures}")
    tensor = list(expected.gradients)[int(errors["gradients"].argmax())]
    return Check(
        name,
        "failed",
        f"{steps} disagree with the CPU's eager ones: {figures}, at worst in {tensor}. The first "
        f"loss is {found.losses[0]:.4f}, and should be {expected.losses[0]:.4f}. {_CURE}",
    )


def _error(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    return (found - expected).norm() / expected.norm()


class _Attempt:
    """One device's steps, in a process of their own so that a crash or a hang is a finding."""

    def __init__(self, config: Config, gpu: str, log: Path) -> None:
        self.warnings: list[str] = []
        self._log, self._deadline = log, time.monotonic() + _MOST_SECONDS
        with log.open("wb") as file:
            self._call = Call(
                take_steps,
                config,
                on_log=self._note,
                when_orphaned=kill_own_group,
                variables={"CUDA_VISIBLE_DEVICES": gpu},
                stderr=file,
            )

    def outcome(self) -> Trial | str:
        """Wait for what the steps computed, or for the reason why they failed."""
        if not self._call.wait(self._deadline - time.monotonic()):
            return f"they did not end within {_MOST_SECONDS} seconds"
        if self._call.raised:
            return str(self._call.error()).partition("\nRun `asyncdflash doctor`")[0]
        if (status := self._call.process.returncode) == 0:
            return self._call.result()
        last = self._log.read_text(errors="replace").strip().rpartition("\n")[2]
        return f"their process {how_it_ended(status)}" + (f" ({last})" if status > 0 else "")

    def close(self) -> None:
        """Kill the process if it is still running, and wait until it has gone."""
        self._call.kill()
        self._call.wait()

    def _note(self, record: logging.LogRecord) -> None:
        # The trial's cache is thrown away, so its warnings say nothing about a real run.
        if record.levelno >= logging.WARNING and not record.name.startswith("asyncdflash_cache"):
            self.warnings.append(record.getMessage())
