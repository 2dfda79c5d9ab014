"""Features are the outputs of a few of the target's layers, which the drafter reads.

In shapes, K is the number of those layers and H is the target's hidden size.
"""

import copy
import inspect
import threading
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from asyncdflash.data.read.images import images_end
from asyncdflash.errors import InputError, first_line
from asyncdflash.model.target import packing, recurrent
from asyncdflash.model.target.span import Relay
from asyncdflash.model.target.spec import TargetSpec
from asyncdflash.model.transfer import upload

Tokens = NDArray[np.int32]

LAST = -1  # Among the ids of layers, this is the last hidden state, which the head reads.
PIECE_TOKENS = 8192  # A longer conversation is read in pieces, unless the layers are compiled.
MOST_SCORES = 2**29  # of one layer in one piece, where attention holds them all at once
_ATTENTION = {"full_attention", "sliding_attention"}


class Tap:
    """A tap keeps some layers' outputs through forward hooks, apart for each thread.

    transformers' own `output_hidden_states` is not safe across threads, and its meaning differs
    between versions.
    """

    def __init__(self, model: Any, layer_ids: Sequence[int]) -> None:
        decoder, layers = decoder_of(model)
        self._layers = [decoder if index == LAST else layers[index] for index in layer_ids]
        self._local = threading.local()
        self._text = model.config.get_text_config()
        self._device = model.get_input_embeddings().weight.device
        self._hooks = [layer.register_forward_hook(self._keep) for layer in self._layers]
        # Qwen3-VL adds more of an image after its first layers, and servers give a drafter the sum.
        tower = getattr(model.config, "vision_config", None)
        for index in {*layer_ids} & {*range(len(getattr(tower, "deepstack_visual_indexes", ())))}:
            for following in layers[index + 1 : index + 2]:
                hook = partial(self._keep, layers[index])
                self._hooks.append(following.register_forward_pre_hook(hook))

    def _keep(self, layer: nn.Module, inputs: Any, output: Any) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        vars(self._local)[str(id(layer))] = _one_stream(hidden, self._text)

    def take(self) -> Tensor:
        """Return the features of this thread's last pass, [batch, tokens, K * H]."""
        outputs = (vars(self._local).pop(str(id(layer))) for layer in self._layers)
        return torch.cat([output.to(self._device) for output in outputs], -1)

    def close(self) -> None:
        """Take the hooks off the model."""
        for hook in self._hooks:
            hook.remove()


def _one_stream(hidden: Tensor, text: Any) -> Tensor:
    """Reduce a layer's output to [batch, tokens, H], where a family has several residual streams.

    Servers take the mean of hyper-connections' streams. Gemma 3n computes with one of its own.
    """
    if hasattr(text, "altup_active_idx") and hidden.ndim == 4:
        return hidden[text.altup_active_idx]
    if hidden.shape[2:] == (text.hidden_size,):
        return hidden
    return hidden.reshape(*hidden.shape[:2], -1, text.hidden_size).mean(2)


def decoder_of(model: Any) -> tuple[Any, nn.ModuleList]:
    """Find the module that runs a model's decoder layers, and its list of them."""
    depth = model.config.get_text_config().num_hidden_layers
    outer = model.get_decoder()
    for holder in (outer, *outer.children()):  # Llama 4 gives the model with its head.
        for child in holder.children():
            if isinstance(child, nn.ModuleList) and len(child) == depth:
                return holder, child
    raise InputError(
        f"target.model: found no list of {depth} decoder layers in {type(model).__name__}, "
        "so its features cannot be taken"
    )


def decoder_layers(model: Any) -> nn.ModuleList:
    """Find the list of a model's decoder layers, whatever its family calls it."""
    return decoder_of(model)[1]


def piece_length(spec: TargetSpec, tokens: int, holds_scores: bool) -> int:
    """Return how many tokens of a conversation an uncompiled target reads in one pass."""
    if spec.rope_follows_length:  # Each piece would get other angles.
        return tokens
    fitting = max(1, MOST_SCORES // (spec.heads * tokens)) if holds_scores else tokens
    return min(tokens, PIECE_TOKENS, fitting)


class _Enough(Exception):
    """This ends a pass after the last layer that gives features."""


def _end_pass(*_: Any) -> None:
    raise _Enough


def _tapped(model: Any, layer_ids: Sequence[int]) -> Tap:
    """Tap a model, and drop its layers after the last one that gives features."""
    tap, layers = Tap(model, layer_ids), decoder_layers(model)
    if LAST not in layer_ids:
        del layers[max(layer_ids) + 1 :]
        layers[-1].register_forward_hook(_end_pass)  # Some decoders count their layers.
    return tap


class _Twin:
    """A twin shares a model's weights, and reads a conversation that has images as it is served.

    Its layers are never packed or compiled, since images need the family's own masks and positions.
    """

    def __init__(self, model: Any, layer_ids: Sequence[int]) -> None:
        shared = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
        self._sight, self._model = model.sight, copy.deepcopy(model, shared)
        self._tap = _tapped(self._model, layer_ids)

    def features(self, tokens: Tokens) -> Tensor:
        """Return a conversation's features, [tokens, K * H]."""
        inputs = self._sight.inputs(self._model, tokens)
        with suppress(_Enough):
            self._model(**inputs, use_cache=False, logits_to_keep=1)
        return self._tap.take()[0]


class Target:
    """A target computes features for training. Threads may share one.

    It takes the model over, and drops the layers after the last one that gives features.
    """

    def __init__(self, model: Any, layer_ids: Sequence[int], images: bool = False) -> None:
        """Without `images`, it lets go of any vision tower."""
        self._twin = _Twin(model, layer_ids) if images else None
        self.spec = TargetSpec.of(model.config)
        self.embedding: Tensor = model.get_input_embeddings().weight.detach()
        self.head: Tensor = model.get_output_embeddings().weight.detach()
        self.device = self.embedding.device
        self._decoder, self.layers = decoder_of(model)
        self._tap = _tapped(model, layer_ids)
        accepted = inspect.signature(self._decoder.forward).parameters
        names = (name for name in ("cache", "past_key_values", "cache_params") if name in accepted)
        self._cache_argument = next(names, None)
        self._relay = Relay(self.layers)
        # Such a RoPE changes its own state in each pass, so threads must take turns.
        self._lock = threading.Lock() if self.spec.rope_follows_length else nullcontext()
        self.sparse = False  # whether its layers are compiled with flex attention
        self._windows: set[int | None] = set()  # of its layers; None is full attention
        self._recurrent = self.spec.model_type in recurrent.PACKED_FAMILIES
        # Why conversations cannot share a row, or None if they can.
        self.why_unpacked = why_never_packed(self.spec) or self._probe_packing()

    @torch.no_grad()
    def features(self, conversations: Sequence[Tokens], pad: Callable[[int], int]) -> list[Tensor]:
        """Return each conversation's features, [tokens, K * H].

        `pad` rounds up a row's length for compiled layers, and is `int` for others. Compiled layers
        take a long conversation whole, which needs about as much memory as its cache would.
        """
        if self._twin and any(shown := [bool(images_end(one)) for one in conversations]):
            texts = [one for one, seen in zip(conversations, shown, strict=True) if not seen]
            packed = iter(self.features(texts, pad) if texts else ())
            pairs = zip(conversations, shown, strict=True)
            return [self._twin.features(one) if seen else next(packed) for one, seen in pairs]
        long = pad is int and max(map(len, conversations)) > PIECE_TOKENS
        if self.why_unpacked or long:
            return [self._alone(tokens) for tokens in conversations]
        return self._packed(conversations, pad)

    def _alone(self, tokens: Tokens) -> Tensor:
        """Read one conversation. A long one goes in pieces, with a cache of what came before."""
        from transformers import DynamicCache

        config, row = self._decoder.config, upload(tokens[None].astype(np.int64), self.device)
        piece = piece_length(self.spec, len(tokens), config._attn_implementation == "eager")
        if piece == len(tokens) or not self._cache_argument:
            with self._lock:
                return self._pass(row, use_cache=False)
        cache = {self._cache_argument: DynamicCache(config=config), "use_cache": True}
        positions, whole = torch.arange(len(tokens), device=self.device)[None], None
        for part in (slice(start, start + piece) for start in range(0, len(tokens), piece)):
            features = self._pass(row[:, part], position_ids=positions[:, part], **cache)
            whole = features.new_empty(len(tokens), features.shape[1]) if whole is None else whole
            whole[part] = features
        assert whole is not None
        return whole

    def _packed(
        self, conversations: Sequence[Tokens], pad: Callable[[int], int], **options: Any
    ) -> list[Tensor]:
        row = packing.PackedRow(conversations, shares=not self._recurrent)
        tokens, positions = row.padded(pad(len(row.tokens)))
        if self.sparse:
            options["row_masks"] = {
                window: [upload(x, self.device) for x in packing.row_mask(positions[0], window)]
                for window in sorted(self._windows, key=str)
            }
        else:
            # A graph takes only a tensor, which accelerate would move to each GPU of a span.
            options["host_positions"] = positions if pad is int else torch.from_numpy(positions)
        options |= {"position_ids": upload(positions, self.device), "use_cache": False}
        if self._recurrent:
            options["row_positions"] = options["position_ids"].clone()
        return row.split(self._pass(upload(tokens, self.device), **options))

    def _pass(self, tokens: Tensor, **options: Any) -> Tensor:
        """tokens [1, length] -> features [length, K * H]."""
        with self._relay.passing(), suppress(_Enough):
            self._decoder(tokens, **options)
        return self._tap.take()[0]

    @torch.no_grad()
    def _probe_packing(self) -> str | None:
        """Switch to packed attention if it leaves the features as they are, or else say why not."""
        first = np.arange(10, 22, dtype=np.int32)
        second = np.array([10, 31, 32, 33], dtype=np.int32)
        # Some configs work this list out and do not store it. A faint leak could pass for rounding.
        if self._recurrent:
            recurrent.separate_conversations(self._decoder)
        elif set(getattr(self._decoder.config, "layers_block_type", None) or ()) - _ATTENTION:
            return "it has recurrent layers"
        alone = self._alone(second).float()
        config = self._decoder.config
        stock = config._attn_implementation
        packing.register()
        config._attn_implementation = packing.ATTENTION
        try:
            packed = self._packed([first, second], int, windows_seen=self._windows)[1].float()
            error = float(((packed - alone).norm(dim=1) / alone.norm(dim=1))[1:].mean())
            tolerance = 1e-3 if self.embedding.dtype == torch.float32 else 0.05
            reason = None if error < tolerance else "conversations in one row affect each other"
        except (NotImplementedError, KeyError, TypeError, ValueError, RuntimeError) as failure:
            reason = f"it does not take packed attention ({first_line(failure)})"
        if reason:
            config._attn_implementation = stock
        return reason


def why_never_packed(spec: TargetSpec) -> str | None:
    """Give a reason not to pack this target that a short trial would miss, if there is one."""
    separable = {"linear_attention"} if spec.model_type in recurrent.PACKED_FAMILIES else set()
    if others := set(spec.layer_types) - _ATTENTION - separable:
        return f"it has {min(others)} layers"
    if spec.model_type == "llama4_text":
        return "its attention is scaled by a token's place in the row"
    if spec.model_type == "gemma3n_text":
        return "its layers take several streams at once, which is not a shape that is compiled"
    if spec.rope_follows_length:
        return f"its {spec.rope['rope_type']} RoPE depends on the row's length"
    return None
