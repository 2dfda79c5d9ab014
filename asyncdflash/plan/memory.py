"""How much memory and arithmetic each role needs, from configs alone."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from asyncdflash.compile.shapes import Shapes
from asyncdflash.model.target.features import decoder_of, piece_length, why_never_packed
from asyncdflash.model.target.pretrained import empty_model
from asyncdflash.model.target.quantised import bytes_per_weight, stored_bytes_per_weight
from asyncdflash.model.target.span import devices_of
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.plan.gpus import Rates
from asyncdflash.plan.recipe import Recipe
from asyncdflash.runtime.orchestrator import lookahead

# What torch's allocator does not see: the CUDA context, cuBLAS, NCCL, and Triton's kernels.
OUTSIDE_TORCH = 2 * 2**30
_VLLM_OWN = 2 * 2**30  # its workspaces, its sampler's logits and its buffers for sums
_VLLM_LANES = 3  # A micro-batch is being computed, one is being copied out, and one is waiting.
_FRAGMENTATION = 0.1  # of the activations; what is allocated once leaves no gaps
_MERGES = ("spatial_merge_size", "pooling_kernel_size", "scale_factor")  # patches to a token's side
_STATELESS = ("linear_attention", "conv", "mlp", "moe")  # layers that keep nothing for each token
_BOUNDED = ("sliding_attention", "chunked_attention", *_STATELESS)


class _Copies(NamedTuple):
    """How many values of each width a slot holds, as measured on the allocator."""

    hidden: int  # for each layer's backward pass, as are the next two
    attended: int
    mlp: int
    logits: int  # of one tile, in the loss
    whole: int  # of a whole distribution, in a loss that needs one


_COMPILED, _UNCOMPILED = _Copies(4, 3, 3, 2, 6), _Copies(10, 6, 4, 7, 22)


@dataclass(frozen=True)
class Need:
    """The bytes that a run needs on one device."""

    target: int
    drafter: int
    activations: int
    loading: int  # the whole target, before its unused layers go and the drafter comes

    @property
    def tensors(self) -> int:
        """The most that tensors take at one time, while loading or while training."""
        return max(self.loading, self.target + self.drafter + self.activations)

    @property
    def total(self) -> int:
        """The tensors, with room for fragmentation and for what torch does not allocate."""
        return self.tensors + int(self.activations * _FRAGMENTATION) + OUTSIDE_TORCH


def lanes_for(targets: Sequence[str], drafters: Sequence[str], by_vllm: bool) -> list[str]:
    """The place of each target worker, each of which has one micro-batch under way.

    A span has one for each of its devices. vLLM's only fetch, and so sit beside the drafters.
    """
    if not by_vllm:
        return [place for place in targets for _ in dict.fromkeys(devices_of(place))]
    if "cpu" in targets:  # One at a time, so that a run repeats bit for bit.
        return [drafters[0]]
    return [*drafters] * math.ceil(_VLLM_LANES * len(targets) / len(drafters))


class Costs:
    """The memory and the arithmetic that a target and its drafter take."""

    def __init__(self, model_config: Any, recipe: Recipe, dtype: torch.dtype) -> None:
        self._config, self._recipe, self.dtype = model_config, recipe, dtype
        self.target, self.drafter = TargetSpec.of(model_config), recipe.spec
        self._bytes = dtype.itemsize
        self.parameters = sum(map(math.prod, recipe.spec.shapes().values()))  # the drafter's
        tables = sum(math.prod(recipe.spec.shapes()[name]) for name in recipe.spec.kind.tables)
        # For each parameter. AdamW keeps two moments, and Muon one for all but the tables.
        self._moment_bytes = (
            8 if recipe.train.optimizer == "adamw" else 4 + 4 * tables / self.parameters
        )
        self.checkpoint_bytes = 12 * self.parameters  # at most: float32 weights and two moments
        # A run holds the kept ones, the best, and the one that is being written.
        self.all_checkpoints_bytes = (recipe.train.keep_checkpoints + 2) * self.checkpoint_bytes

    @property
    def anchor_cost(self) -> float:
        """A drafter's work for one anchor, in units of its work for one context token."""
        per_token, per_slot = self.drafter_flops()
        return self.drafter.block_size * per_slot / per_token

    def drafter_flops(self, tokens: float | None = None) -> tuple[int, int]:
        """Matmul work, forward and backward, per context token and per slot; attention aside.

        The softmax is over so many `tokens`, or else over the whole vocabulary.
        """
        spec = self.drafter
        mix = math.prod(spec.shapes()["fc.weight"])
        keys = 2 * spec.layers * spec.hidden_size * spec.kv_heads * spec.head_dim
        layers = self.parameters - mix - sum(map(math.prod, spec.kind.shapes(spec).values()))
        # At most, a soft label takes the head once more, and again if a kind reads `surprise`.
        heads = 2 + self._recipe.objective.soft * (1 + spec.kind.reads_surprise)
        spec = replace(spec, vocab_size=int(tokens or spec.vocab_size))
        head = 2 * heads * spec.vocab_size * spec.hidden_size
        return 4 * mix + 6 * keys, 6 * (layers + spec.kind.slot_costs(spec)[0]) + head

    def target_flops(self) -> int:
        """Matmul work per token, attention aside."""
        return 2 * self._counts["active"]

    def target_seconds(self, rates: Rates, cards: int) -> float:
        """What a token takes a target whose work is divided among so many devices.

        In vLLM, each layer has its devices sum their outputs twice, around a ring.
        """
        ring = 2 * (cards - 1) / cards * self.target.hidden_size * self._bytes
        sent = 2 * self.target.layers * ring * self._recipe.by_vllm
        return self.target_flops() / cards / rates.flops + sent / rates.link

    @property
    def loaded_bytes(self) -> int:
        """What the whole target's weights take once they are loaded."""
        return self._weight_bytes("all")

    def vllm_cache(self, tokens: int, cards: int) -> int:
        """What two micro-batches take in the cache of each of a copy's devices.

        Each device has a share of the keys and values, and all of the hidden states.
        """
        target = self.target
        layers = sum(kind not in _STATELESS for kind in target.layer_types)
        keys = 2 * layers * math.ceil(target.kv_heads / cards) * target.head_dim
        states = (len(self.drafter.target_layers) + 1) * target.hidden_size
        return 2 * tokens * (keys + states) * self._bytes

    @property
    def stored_bytes(self) -> int:
        """What the target's files take, going by the dtype and the quantisation in its config."""
        dtype = self._config.dtype or torch.bfloat16
        layers = self._counts["all layers"] * stored_bytes_per_weight(self._config, dtype)
        return int(layers + self._counts["all rest"] * dtype.itemsize)

    def need(
        self,
        device: str,
        targets: Sequence[str],
        drafters: Sequence[str],
        shapes: Shapes,
        checkpointing: bool,
    ) -> Need:
        """What one device needs when the workers are in these places."""
        spec, size = self.drafter, self._bytes
        spans = [span for span in map(devices_of, targets) if device in span]
        here_drafters = drafters.count(device)
        share = sum(1 / len(span) for span in set(map(tuple, spans)))
        # The last hidden state comes with the features, and its needed rows are copied out.
        taps = len(spec.target_layers) + 2 * bool(self._recipe.ahead)
        features = shapes.tokens * taps * spec.hidden_size * size
        lanes = lanes_for(targets, drafters, self._recipe.by_vllm)
        here_lanes = sum(devices_of(lane)[0] == device for lane in lanes)
        waiting = here_lanes * lookahead(len(lanes), len(drafters)) * len(drafters) / len(lanes)
        target_pass = self._target_pass(shapes.tokens) + self._tower_pass(shapes.tokens)
        # Compute weights and float32 gradients, then a share of the moments, of the masters,
        # and of the copy from which other replicas take the new weights.
        owned = self._moment_bytes + (4 if size < 4 else 0) + (size if len(drafters) > 1 else 0)
        state = size + 4 + owned / len(drafters)
        tables = 2 * spec.vocab_size * spec.hidden_size * size * bool(here_drafters)
        drafter = int(here_drafters * self.parameters * state)
        passes = waiting * features
        passes += here_drafters * (features + self._drafter_pass(shapes, checkpointing))
        if self._recipe.by_vllm:  # It is another program, which takes all its memory as it starts.
            held = int(share * self.loaded_bytes) + bool(spans) * (
                self.vllm_cache(shapes.tokens, len(devices_of(targets[0])))
                + shapes.tokens * self._per_token
                + 3 * features
                + _VLLM_OWN * (device != "cpu")
            )
            own = OUTSIDE_TORCH * bool(spans and here_drafters and device != "cpu")
            return Need(held, drafter + tables + own, int(passes), held)
        has_tables = any(span[0] == device for span in spans)
        # Each lane of a span has its own stream on every device, and so its own memory there.
        passes += sum(len({*span}) * target_pass + features for span in spans)
        return Need(
            target=int(share * self._weight_bytes("kept")) + (0 if has_tables else tables),
            drafter=drafter,
            activations=int(passes),
            loading=int(share * self.loaded_bytes),
        )

    @property
    def _per_token(self) -> int:
        """The most that a layer of the target holds for each token."""
        target, text = self.target, self._config.get_text_config()
        expert = getattr(text, "moe_intermediate_size", None) or target.mlp_size
        # Each of a token's experts gets its own copy of it.
        routed = (
            self._experts_per_token * (2 * target.hidden_size + 3 * expert) * bool(target.experts)
        )
        mlp = (6 * target.hidden_size + max(3 * target.mlp_size, routed)) * self._bytes
        # transformers' own rule for a linear-attention layer keeps many copies, in float32.
        values = (
            getattr(text, f"linear_{key}", 0) for key in ("num_value_heads", "value_head_dim")
        )
        return max(mlp, 16 * 4 * math.prod(values))

    @property
    def _experts_per_token(self) -> int:
        return getattr(self._config.get_text_config(), "num_experts_per_tok", None) or 1

    def _target_pass(self, tokens: int) -> int:
        """The most that a target takes for a row, whether it reads that whole or in pieces."""
        target, holds_scores = self.target, bool(self._counts["holds scores"])
        per_token = self._per_token
        piece = piece_length(target, tokens, holds_scores)
        # The scores are held in the compute dtype, and in float32 for the softmax.
        scores = holds_scores * target.heads * piece * tokens * (2 * self._bytes + 4)
        if piece == tokens:
            return tokens * per_token + scores
        # Sliding and recurrent layers keep little. One layer's keys are spread to all its heads.
        growing = [
            kind for kind in target.layer_types[: self._recipe.depth] if kind not in _BOUNDED
        ]
        cache = 2 * tokens * target.head_dim * (len(growing) * target.kv_heads + target.heads)
        in_pieces = piece * per_token + scores + (cache + piece * tokens) * self._bytes
        return in_pieces if why_never_packed(target) else max(in_pieces, tokens * per_token)

    def _tower_pass(self, tokens: int) -> int:
        """The most that the vision tower takes, which is for a conversation that is all image."""
        if not self._recipe.data.images:
            return 0
        tower = self._config.vision_config
        width = getattr(tower, "embed_dim", None) or getattr(tower, "hidden_size", 0)
        merged = (getattr(part, key, 0) for part in (tower, self._config) for key in _MERGES)
        patches = min(tokens, self._recipe.data.max_length) * (max(merged) or 4) ** 2
        return (
            patches * 18 * width * self._bytes
        )  # as a decoder layer whose MLP is four times as wide

    def _drafter_pass(self, shapes: Shapes, checkpointing: bool) -> int:
        spec, size, rows = self.drafter, self._bytes, shapes.slots
        queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        hidden, attended, mlp, logits, whole = _COMPILED if shapes.sparse else _UNCOMPILED
        hidden += spec.kind.layer.extra_activations[not shapes.sparse]
        per_slot = hidden * spec.hidden_size + attended * (queries + keys) + mlp * spec.mlp_size
        layer = (rows * per_slot + shapes.tokens * attended * keys) * size
        kept = spec.layers * (rows * spec.hidden_size * size if checkpointing else layer)
        tile = min(shapes.vocabulary_tile, spec.vocab_size)
        held = rows * logits * tile * size
        if self._recipe.objective.soft or spec.kind.biased:
            held = shapes.slot_tile * spec.vocab_size * whole * size
        loss = max(held, rows * spec.kind.slot_costs(spec)[1] * size) + rows * 8 * spec.hidden_size
        # Going backward, each layer's activations give way to its gradients.
        gradients, scratch = self.parameters * size, rows * 4 * spec.mlp_size * size
        return max(kept + loss, kept + scratch, gradients + layer + scratch)

    def _weight_bytes(self, which: str) -> int:
        counts = self._counts
        per_weight = stored_bytes_per_weight if self._recipe.by_vllm else bytes_per_weight
        each = per_weight(self._config, self.dtype)  # Only the layers are quantised.
        return int(counts[f"{which} layers"] * each + counts[f"{which} rest"] * self._bytes)

    @functools.cached_property
    def _counts(self) -> dict[str, int]:
        trusted = self._recipe.target.trust_remote_code
        model = empty_model(self._config, torch.device("meta"), self.dtype, trusted)
        decoder, layers = decoder_of(model)
        kept = layers[: self._recipe.depth]
        text = torch.nn.ModuleList([decoder, model.get_output_embeddings()])
        experts = sum(p.numel() for name, p in kept.named_parameters() if ".experts." in name)
        chosen = self._experts_per_token
        return {
            "holds scores": model.config.get_text_config()._attn_implementation == "eager",
            "all layers": _count(layers),
            "all rest": _count(model) - _count(layers),
            "kept layers": _count(kept),
            "kept rest": _count(model if self._recipe.data.images else text) - _count(layers),
            "active": _count(kept) - experts + experts * chosen // max(1, self.target.experts),
        }


def _count(module: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())
