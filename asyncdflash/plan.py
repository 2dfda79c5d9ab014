"""All that is decided before any weights are loaded: the recipe, the layout and the bundle."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from asyncdflash import recipe
from asyncdflash.compile import fingerprint
from asyncdflash.compile.compiler import remote_of
from asyncdflash.config import Config
from asyncdflash.errors import InputError
from asyncdflash.model.objective import Objective
from asyncdflash.model.pretrained import dtype_for, load_model_config
from asyncdflash.model.spec import DrafterSpec, TargetSpec
from asyncdflash.model.target import why_never_packed
from asyncdflash.runtime import devices
from asyncdflash.runtime.gpus import Card, visible_cards
from asyncdflash.runtime.memory import Sizes
from asyncdflash.runtime.placement import Layout, check_free, place

log = logging.getLogger(__name__)

# Model types for which vLLM, SGLang or llama.cpp hand features to a DFlash drafter.
_SERVED = ("llama", "qwen2", "qwen3", "gemma4", "gpt_oss")


@dataclass(frozen=True)
class Plan:
    config: Config  # resolved
    model_config: Any
    drafter: DrafterSpec
    dtype: torch.dtype
    sizes: Sizes
    layout: Layout
    cards: dict[str, Card]
    cores: int

    @property
    def threads(self) -> int:
        """Per worker. CPU workers share the cores out; one that drives a GPU needs only one."""
        lanes = max(role.count("cpu") for role in (self.layout.targets, self.layout.drafters))
        return max(1, self.cores // lanes) if lanes else 1

    @property
    def objective(self) -> Objective:
        train = self.config.train
        assert train.loss and train.gamma
        return Objective(train.loss, train.gamma, self.drafter.block_size)

    @property
    def backend(self) -> str:
        """For the gradients between processes. NCCL can deadlock with two groups on one GPU."""
        drafters = self.layout.drafters
        return "nccl" if "cpu" not in drafters and len(set(drafters)) == len(drafters) else "gloo"

    @property
    def runnable(self) -> bool:
        return self.layout.devices == ["cpu"] or torch.cuda.is_available()

    def check_runnable(self) -> None:
        if not self.runnable:
            raise InputError(
                f"this machine has a GPU, but torch {torch.__version__} cannot use it. Install a "
                "CUDA build that suits the driver, or train on the CPU with CUDA_VISIBLE_DEVICES="
            )

    def key_fields(self) -> dict[str, str]:
        layout, compile_target = self.layout, self.config.compile.target
        compiled_on = layout.devices if compile_target else layout.drafters
        fields = fingerprint.machine_fields(compiled_on, self.threads)
        fields |= fingerprint.drafter_fields(
            self.drafter, layout.shapes, self.dtype, layout.drafters
        )
        if compile_target:
            depth = max(self.drafter.target_layers) + 1
            fields |= fingerprint.target_fields(self.model_config, depth, layout.targets)
        return fields


def make_plan(config: Config) -> Plan:
    remote_of(config.cache)
    if config.cache.require and not config.compile.enabled:
        raise InputError("cache.require needs compile.enabled = true; drop one of the two")
    model_config = load_model_config(config.target)
    config, drafter = recipe.resolve(config, model_config)
    target = TargetSpec.of(model_config)
    if not target.model_type.startswith(_SERVED):
        log.warning(
            "no server is known to run a DFlash drafter for a %s target; check yours before a "
            "long run",
            target.model_type,
        )

    named = [*(config.workers.targets or []), *(config.workers.drafters or [])]
    cards = {} if named and "cuda" not in "".join(named) else visible_cards()
    devices.check_devices(named, len(cards))
    dtype = dtype_for(config.target, torch.device("cuda" if cards else "cpu"))
    sizes = Sizes(model_config, drafter, dtype, config.target.trust_remote_code)
    cores = torch.get_num_threads()
    layout = place(config, sizes, cards, cores)
    check_free(layout, sizes, cards)
    if layout.spans and not config.workers.targets:
        log.info("the target does not fit on one GPU, so it spans %s", " and ".join(layout.targets))
    if cards and not layout.shapes.sparse:
        log.info("flex attention needs compiled drafters, all on GPUs; using slower attention")

    config = config.with_defaults(
        workers={"targets": layout.targets, "drafters": layout.drafters},
        train={
            "micro_tokens": layout.budget.tokens,
            "checkpoint_activations": layout.checkpointing,
        },
    )
    config = config.model_copy(
        update={
            "target": config.target.model_copy(update={"dtype": str(dtype).removeprefix("torch.")}),
            "compile": config.compile.model_copy(
                update={"target": _compile_target(config, target, layout)}
            ),
        }
    )
    cards = {device: card for device, card in cards.items() if device in layout.devices}
    plan = Plan(config, model_config, drafter, dtype, sizes, layout, cards, cores)
    if config.workers.reduce == "nccl" and plan.backend != "nccl":
        raise InputError(
            'workers.reduce = "nccl" needs each drafter on a GPU of its own; drop the key'
        )
    return plan


def _compile_target(config: Config, target: TargetSpec, layout: Layout) -> bool:
    if not config.compile.enabled or config.compile.target is False:
        return False
    reason = "it is quantised" if target.quantised else why_never_packed(target)
    if layout.spans:
        reason = "it spans several devices"
    if target.experts and config.compile.target is None:
        reason = reason or "it routes tokens to experts (compile.target = true tries anyway)"
    if reason:
        log.info("the target runs eagerly: %s", reason)
    return not reason
