"""A target that vLLM runs, in processes of its own, with its own kernels and parallelism.

Stock vLLM gives a request's hidden states as a file. The files are in a private folder in memory,
and each is deleted as it is read, so there are never more than the orchestrator has on order.
"""

import itertools
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from asyncdflash.config import GenerateConfig
from asyncdflash.data.read import images
from asyncdflash.errors import InputError, RunError
from asyncdflash.generate.engines import vllm_process
from asyncdflash.generate.engines.vllm_process import Copies, Inbox, Message
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.target.features import Tokens
from asyncdflash.model.target.pretrained import sight_of
from asyncdflash.model.target.span import devices_of
from asyncdflash.model.target.tables import load_tables
from asyncdflash.outputs.figures import NEW_TOKENS
from asyncdflash.plan.placement import gb
from asyncdflash.plan.planner import Plan

MEMORY = "/dev/shm"
_MOST_REQUESTS = 256  # in one pass. A hybrid target keeps a state for each.
_MOST_ERROR = 0.5  # in nats, between our chances of the likeliest tokens and vLLM's own


def require_vllm(plan: Plan) -> str:
    """Return the Python that has vLLM, or refuse a run that it could not serve here."""
    python = vllm_process.python_with_vllm(plan.config.generate.python)
    if why := vllm_process.why_no_vllm(plan.config.target, bool(python)):
        raise InputError(f"target.engine: {why}; or pass --set target.engine=transformers")
    if plan.config.ahead or plan.config.serve.temperature:
        _require_logits(plan, 'train a greedy DFlash 2, with train.objective = "ce"')
    # Each lane has one micro-batch on order, with the last hidden state beside the features.
    row = (len(plan.drafter.target_layers) + 1) * plan.drafter.hidden_size * plan.dtype.itemsize
    needed = plan.processes * len(plan.lanes) * plan.placement.shapes.tokens * row
    if (free := shutil.disk_usage(MEMORY).free if os.path.isdir(MEMORY) else 0) < needed:
        raise InputError(
            f"vLLM hands over features in {MEMORY}, which needs {gb(needed)} and has {gb(free)} "
            "free. In Docker, pass --ipc=host or a larger --shm-size"
        )
    return str(python)


def _gives_logits(plan: Plan) -> bool:
    """Of several residual streams, vLLM gives only the mean, which is not what the head reads."""
    return not getattr(plan.model_config.get_text_config(), "hc_mult", None)


def _require_logits(plan: Plan, cure: str) -> None:
    if not _gives_logits(plan):
        raise InputError(
            f"vLLM does not give the last hidden state of a {plan.costs.target.model_type} target; "
            f"{cure}, or pass --set target.engine=transformers"
        )


class VllmTarget:
    """All of one process's copies of vLLM, as one target. Threads may share it."""

    def __init__(self, plan: Plan, with_images: bool) -> None:
        """It loads nothing until `start`. Without images, vLLM leaves out any vision tower."""
        self._plan, self._keys = plan, itertools.count()
        self._sight = sight_of(plan.config.target, plan.model_config) if with_images else None
        self._copies = Copies(require_vllm(plan), "target.engine")
        self.close = self._copies.close

    def start(self) -> None:
        """Read the target's ends, start the copies, and check that the two agree."""
        plan, spec = self._plan, self._plan.costs.target
        tables = load_tables(plan.config.target, plan.model_config, plan.dtype)
        self.embedding, self.head, self._norm = tables.embedding, tables.head, tables.norm
        self._head = Head(tables.head, spec.logit_multiplier, spec.logit_cap)
        groups = [
            [int(name.removeprefix("cuda:")) for name in devices_of(place) if name != "cpu"]
            for place in dict.fromkeys(plan.placement.targets)
        ]
        scratch = partial(tempfile.mkdtemp, prefix="asyncdflash-", dir=MEMORY)
        self._copies.start(self.options(), groups, scratch)
        if _gives_logits(plan):
            self._check()

    def options(self) -> dict[str, Any]:
        """Return the arguments of vLLM's `LLM`."""
        plan, spec, tokens = self._plan, self._plan.costs.target, self._plan.placement.shapes.tokens
        length = min(plan.config.data.max_length + NEW_TOKENS + 2, spec.max_positions)
        # vLLM counts the embedding's output as 0. The last state comes before the final norm.
        layers = [*(index + 1 for index in plan.drafter.target_layers), spec.layers]
        options = vllm_process.model_options(plan.config.target, plan.dtype, length) | {
            "speculative_config": {
                "method": "extract_hidden_states",
                "num_speculative_tokens": 1,
                "draft_model_config": {"hf_config": {"eagle_aux_hidden_state_layer_ids": layers}},
            },
            "max_num_batched_tokens": max(tokens, length, 2 * _MOST_REQUESTS),
            "max_num_seqs": _MOST_REQUESTS,
            "enable_prefix_caching": False,  # Or a step's rounding would depend on earlier steps.
            "enforce_eager": True,  # Its graphs are for decoding, and take minutes to make.
            "language_model_only": not self._sight,
        }
        if "cpu" in plan.placement.targets:
            cache = plan.costs.vllm_cache(max(tokens, length), 1)
            return options | {
                "kv_cache_memory_bytes": max(cache, 2**27),
                "gpu_memory_utilization": 0.05,
            }
        options |= vllm_process.split_over(plan.placement.span, spec)
        # A checkpoint may ask for an FP8 cache, in which vLLM cannot keep hidden states.
        options |= {"kv_cache_dtype": "bfloat16"} if plan.dtype == torch.bfloat16 else {}
        return options | {"gpu_memory_utilization": _share_of_memory(plan)}

    def features(
        self, conversations: Sequence[Tokens], pad: Callable[[int], int] = int
    ) -> list[Tensor]:
        """Return each conversation's features on the host, [tokens, K * H]. Nothing is padded."""
        states = [state for _, state in self._run(conversations)]
        if not self._plan.config.ahead:
            return [state[:, :-1].flatten(1) for state in states]
        return [torch.cat((one[:, :-1].flatten(1), self._norm(one[:, -1])), 1) for one in states]

    def logits_along(self, prompt: list[int], answer: list[int]) -> Tensor:
        """Return the logits before each token of an answer, [len(answer), V]."""
        _require_logits(self._plan, "set data.regenerate = true")
        ((_, states),) = self._run([np.array(prompt + answer[:-1])])
        return self._head.logits(self._norm(states[-len(answer) :, -1]))

    def complete(
        self, prompts: list[list[int]], stop: list[int], options: GenerateConfig, seeds: list[int]
    ) -> list[list[int]]:
        """Return each prompt's new tokens, with the stop token if it was reached."""
        answers: list[list[int]] = []
        for start in range(0, len(prompts), size := options.batch_size):
            sampling = (
                vllm_process.sampling_params(options, stop, n) for n in seeds[start:][:size]
            )
            rows = [*map(np.array, prompts[start:][:size])]
            answers += [result["ids"] for result, _ in self._run(rows, [*sampling])]
        return answers

    def _run(
        self, rows: Sequence[Tokens], sampling: Sequence[Message] = ()
    ) -> list[tuple[Message, Tensor]]:
        """Give each row's result, and its hidden states [tokens, K + 1, H]."""
        copy, inbox, keys = self._copies.emptiest, Inbox(), [str(next(self._keys)) for _ in rows]
        sampling = sampling or [{"temperature": 0, "max_tokens": 1}] * len(rows)
        orders = []
        for key, tokens, how in zip(keys, rows, sampling, strict=True):
            orders.append({"key": key, "prompt": tokens.tolist(), "sampling": how})
            if self._sight and (shown := images.keys_in(tokens)):
                orders[-1]["prompt"] = self._sight.collapsed(tokens)
                orders[-1]["images"] = [images.as_url_part(k)["image_url"]["url"] for k in shown]
        copy.send(orders, inbox)
        results = {result["key"]: result for result in self._results(inbox, len(rows))}
        pairs = zip(keys, rows, strict=True)
        return [(results[key], _taken(results[key], tokens)) for key, tokens in pairs]

    def _results(self, inbox: Inbox, count: int) -> Iterator[Message]:
        seconds, heard = self._plan.config.workers.timeout_seconds, time.monotonic()
        while count:
            if results := self._copies.arrived(inbox):
                count, heard = count - len(results), time.monotonic()
                yield from results
            elif time.monotonic() - heard > seconds:
                raise RunError(
                    f"vLLM has hung: it gave nothing for {seconds:.0f} seconds. Run the same "
                    "command to go on. If it was only slow, raise workers.timeout_seconds"
                )

    def _check(self) -> None:
        """Refuse to train unless our head and norm give vLLM's own chances from its last state."""
        how = {"temperature": 0, "max_tokens": 1, "logprobs": 5}
        ((result, states),) = self._run([np.arange(10, 42, dtype=np.int32)], [how])
        ours = self._head.logits(self._norm(states[-1:, -1]))[0].log_softmax(0)
        error = np.mean([abs(float(ours[token]) - theirs) for token, theirs in result["likeliest"]])
        if not error < _MOST_ERROR:
            raise RunError(
                f"vLLM's hidden states do not give its own logits for a "
                f"{self._plan.costs.target.model_type} target (they differ by {error:.2g}), so "
                "they cannot be trusted. Pass --set target.engine=transformers"
            )


def _taken(result: Message, tokens: Tokens) -> Tensor:
    """Read a result's hidden states, and delete their file. The memory lasts as long as they do."""
    try:
        found = safetensors.torch.load_file(path := result["file"])
    except (OSError, safetensors.SafetensorError):
        raise RunError(
            f"vLLM could not write its features; make room in {MEMORY}, and run the same command"
        ) from None
    Path(path).unlink()
    text, read = ~images.are_images(tokens), found["token_ids"][: len(tokens)].numpy()
    if len(read) < len(tokens) or (read != tokens)[text].any():
        raise RunError(
            "vLLM gave an image other tokens than the target's processor does. Pass "
            "--set target.engine=transformers, or use the text alone with --set data.images=false"
        )
    return found["hidden_states"][: len(tokens)]


def _share_of_memory(plan: Plan) -> float:
    """What vLLM may take of each of its GPUs: what the plan gives it, and half of what is spare."""
    needs, shares = plan.placement.needs(plan.costs), []
    for name in itertools.chain(*map(devices_of, plan.placement.targets)):
        gpu, need = plan.gpus[name], needs[name]
        shares.append((need.target + (gpu.free - need.total) / 2) / gpu.total)
    return round(min(shares), 3)
