"""The fixed workloads that every contender runs, and the arithmetic that they need."""

import math
import tempfile
import time
from typing import Any

import numpy as np
import torch
import transformers

from asyncdflash.config import load_config
from asyncdflash.data.steps import Sample
from asyncdflash.model.target.packing import PackedRow
from asyncdflash.model.target.pretrained import load_model
from asyncdflash.model.transfer import settle
from asyncdflash.plan.planner import make_plan
from asyncdflash.training.dataset import prepare_dataset
from asyncdflash.warmup import stand_in
from benchmarks.shapes import qwen3_8b

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Steps left out at each end: the first, and those whose features the targets made in advance.
LEAD, TAIL = 1, 2

# What the peers compute too.
PLAIN = {
    "drafter.kind": "dflash",
    "train.loss": "decay",
    "train.optimizer": "adamw",
    "train.vocabulary": "full",
    "train.keep_features_gb": 0.0,
    "train.lr_hold": 0.0,
}
# What a large target gets when no key is set.
DEFAULT = {"drafter.kind": "dflash2", "train.loss": "dpace"}
CPU = {
    "target.model": SMOLLM2,
    "target.dtype": "float32",
    "drafter.layers": 2,
    "drafter.mlp_size": 1536,
    "drafter.block_size": 16,
    "drafter.target_layers": [1, 27],
    "data.regenerate": False,
    "data.holdout": 0,
    "data.limit": 400,
    "train.anchors": 32,
    "train.step_tokens": 900,  # filled to about 800
}
PAPER = {
    "data.max_length": 3072,
    "train.anchors": 512,
    "train.step_tokens": 4 * 3072,
    "workers.targets": ["cuda:0"],
    "workers.drafters": ["cuda:0"],
}
TINY = {
    "data.max_length": 256,
    "train.anchors": 16,
    "train.step_tokens": 1024,
    "train.micro_tokens": 256,
    "workers.targets": ["cpu"],
    "workers.drafters": ["cpu"],
}


class Synthetic:
    """Conversations of random tokens, all of one length; all but the first eighth is supervised."""

    def __init__(self, count: int, length: int, vocabulary: int) -> None:
        self.lengths, self._vocabulary = np.full(count, length), vocabulary

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        length = self.lengths[index]
        tokens = np.random.RandomState(index).randint(self._vocabulary, size=length)
        return tokens.astype(np.int32), np.arange(length) >= length // 8


class Workload:
    def __init__(
        self, name: str, data: str | None, steps: int, changes: dict | None = None
    ) -> None:
        """`steps` are measured. `cpu` is SmolLM2 on `data`; `gpu` and `tiny` are made up."""
        self.name, self._folder = name, tempfile.TemporaryDirectory()
        self.measured = range(LEAD + 1, LEAD + steps + 1)
        total = LEAD + steps + TAIL
        if name == "cpu":
            if not data:
                raise SystemExit("the cpu workload needs --data: GSM8K's train.jsonl")
            self.values = CPU | {"data.paths": [data]}
        else:
            (qwen3_8b() if name == "gpu" else _tiny()).save_pretrained(self._folder.name)
            self.values = {"target.model": self._folder.name} | (PAPER if name == "gpu" else TINY)
        self.values |= PLAIN | {"drafter.init": "none", "train.steps": total} | (changes or {})
        self.plan = make_plan(load_config(flags=self.values))
        self.device = torch.device(self.plan.placement.drafters[0])
        config = self.plan.config
        if name == "cpu":
            self.steps = prepare_dataset(self.plan).steps
        else:
            made_up = Synthetic(64, config.data.max_length, self.plan.drafter.vocab_size)
            self.steps = config.steps_over(made_up, 64)

    def load(self, device: str | torch.device) -> Any:
        if self.name == "cpu":
            return load_model(self.plan.config.target, device)
        return stand_in(self.plan, torch.device(device))

    def totals(self) -> dict[str, float]:
        steps = [self.steps.samples(number) for number in self.measured]
        samples = [sample for step in steps for sample in step]
        return {
            "tokens": sum(len(sample.tokens) for sample in samples),
            "slots": sum(int(s.trained(self.plan.drafter.block_size).sum()) for s in samples),
            "flops": sum(map(self._useful_flops, steps)),
        }

    def _useful_flops(self, samples: list[Sample]) -> float:
        """Only matmul work that no exact method could avoid: no padding, nothing recomputed."""
        sizes, spec = self.plan.costs, self.plan.drafter
        hidden, queries = spec.hidden_size, spec.heads * spec.head_dim
        keys = 2 * spec.kv_heads * spec.head_dim
        whole_layer = hidden * (2 * queries + keys + 3 * spec.mlp_size)
        convolutions = sum(math.prod(s) for n, s in spec.shapes().items() if "kernel_proj" in n)
        depth = max(spec.target_layers) + 1
        distinct = len(PackedRow([sample.context for sample in samples]).tokens)
        flops = distinct * (sizes.target_flops() + sizes.drafter_flops()[0])
        for sample in samples:
            blocks, trained = len(sample.anchors), int(sample.trained(spec.block_size).sum())
            rows = blocks * spec.block_size
            weights = (spec.layers - 1) * rows * whole_layer + trained * whole_layer
            weights += (rows - trained) * hidden * keys  # untrained slots are still attended to
            weights -= (rows - blocks) * hidden * (queries + keys)  # mask slots enter alike
            if spec.kind.layer.mixes_slots:  # Then no row can be spared.
                weights = rows * (spec.layers * whole_layer + convolutions)
            seen = float(sample.anchors.mean()) + spec.block_size
            flops += 6 * weights + 4 * trained * hidden * spec.vocab_size
            flops += 12 * queries * seen * ((spec.layers - 1) * rows + trained)
            flops += 2 * queries * depth * len(sample.context) ** 2
        return float(flops)

    def matmul_rate(self) -> float:
        """FLOP/s of one large product on the whole device: the best of several tries."""
        size = 8192 if self.device.type == "cuda" else 2048
        a, b = torch.randn(2, size, size, device=self.device, dtype=self.plan.dtype)
        repeats, times = 20 if self.device.type == "cuda" else 2, []
        for _ in range(8):
            start = time.perf_counter()
            for _ in range(repeats):
                torch.nn.functional.linear(a, b)
            settle(self.device)
            times.append(time.perf_counter() - start)
        return 2 * size**3 * repeats / min(times)


def _tiny() -> Any:
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "vocab_size": 2048}
    return transformers.Qwen3Config(
        num_hidden_layers=8, num_attention_heads=4, num_key_value_heads=2, **sizes
    )
