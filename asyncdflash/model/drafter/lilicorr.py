"""LiLiCorr, in which a small transformer chooses among the likeliest tokens of a whole block.

Each of the K candidates of each of the S guesses is a node. The transformer gives a node two unit
vectors, and a candidate scores by how its first agrees with the second of the one taken before it.
The backbone has DFlash 2's convolutions, unless it was trained elsewhere without them.
"""

import math
import re
from dataclasses import dataclass
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.config.schema import DrafterConfig
from asyncdflash.model.drafter import convolution
from asyncdflash.model.drafter.backbone import Drafter, under
from asyncdflash.model.drafter.kind import Guessing, Kind, Rank, TrainedSlots, Weights
from asyncdflash.model.drafter.layers import Layer, rms_norm
from asyncdflash.model.drafter.loss import Head
from asyncdflash.model.drafter.spec import DrafterSpec

_PREFIX = "lilicorr."
_LOSS_WEIGHT = 0.25  # of the cross-entropy, and of the penalty
_FEATURES = 5
# ModelOpt numbers these modules, and servers name them.
_NUMBERED = {
    r"feature_mlp\.0\.": "feature_norm.",
    r"(feature_mlp\.)1\.|(\.mlp\.)0\.": r"\1\2up_proj.",
    r"(feature_mlp\.)3\.|(\.mlp\.)2\.": r"\1\2down_proj.",
}


@dataclass(frozen=True)
class LiLiCorr(Kind):
    """The kind whose transformer scores a lattice of candidates."""

    lilicorr_hidden_size: int
    lilicorr_factor_dim: int
    lilicorr_num_layers: int
    lilicorr_num_heads: int
    lilicorr_candidate_topk: int
    lilicorr_mlp_ratio: float
    lilicorr_logit_scale: float
    lilicorr_vector_eps: float
    conv_kernel_size: int | None = None
    conv_group_size: int | None = None

    name, title, architecture = "lilicorr", "LiLiCorr", "LiLiCorrDraftModel"
    keys, shaped, reads_target, reads_surprise = ("lilicorr_hidden_size",), False, True, True
    constants: ClassVar = {"projector_type": "lilicorr", "lilicorr_enabled": True}

    @classmethod
    def sized(cls, asked: DrafterConfig, hidden_size: int, scale: float) -> Self:
        """The authors' sizes, but narrower at a small scale, and shallower for a narrow target."""
        width = asked.lilicorr_hidden_size or 64 * 2 ** int(4 * scale)
        # llama.cpp refuses a transformer that is deeper than the backbone.
        layers, heads = (1, 2) if hidden_size < 1024 else (min(2, asked.layers or 2), 8)
        return cls(width, width, layers, heads, 8, 2.0, 8.0, 1e-4, 2, math.gcd(16, hidden_size))

    @property
    def layer(self) -> type[Layer]:
        """The layer with convolutions, if it has them."""
        return convolution.ConvolvedLayer if self.conv_kernel_size else Layer

    @property
    def candidates(self) -> int:
        """The K likeliest tokens are among the true one and the K likeliest others."""
        return self.lilicorr_candidate_topk + 1

    def our_name(self, tensor: str) -> str:
        """The name that servers load, given one that ModelOpt may have saved."""
        for numbered, named in _NUMBERED.items():
            tensor = re.sub(numbered, named, tensor)
        return tensor

    def shapes(self, spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
        """The convolutions, and the transformer."""
        width, heads = self.lilicorr_hidden_size, self.lilicorr_num_heads
        inner = int(width * self.lilicorr_mlp_ratio)
        inputs = ["pass_hidden_proj.", "context_proj."] + ["token_proj."] * (
            width != spec.hidden_size
        )
        factors = ("out_head.", "in_head.", "anchor_out_head.")
        biased: dict[str, tuple[int, ...]] = {
            **dict.fromkeys(inputs, (width, spec.hidden_size)),
            **dict.fromkeys(factors, (self.lilicorr_factor_dim, width)),
            "feature_norm.": (_FEATURES,),
            "feature_mlp.up_proj.": (width, _FEATURES),
            "feature_mlp.down_proj.": (width, width),
            "factor_input_proj.": (width, 3 * width),
        }
        norms = ["output_norm", "anchor_norm"]
        for layer in (f"layers.{index}" for index in range(self.lilicorr_num_layers)):
            norms += [f"{layer}.attn_norm", f"{layer}.mlp_norm"]
            biased[f"{layer}.attn.in_proj_"] = (3 * width, width)
            biased[f"{layer}.attn.out_proj."] = (width, width)
            biased[f"{layer}.mlp.up_proj."] = (inner, width)
            biased[f"{layer}.mlp.down_proj."] = (width, inner)
        own: dict[str, tuple[int, ...]] = {
            **{f"{name}weight": shape for name, shape in biased.items()},
            **{f"{name}bias": shape[:1] for name, shape in biased.items()},
            **{f"{name}.weight": (width,) for name in norms},
            "slot_embedding": (1, 1, spec.block_size - 1, 1, width),
            "rank_embedding": (1, 1, 1, self.lilicorr_candidate_topk, width),
            "relative_slot_bias": (heads, 2 * spec.block_size - 1),
            "same_slot_bias": (heads,),
        }
        taps, group = self.conv_kernel_size, self.conv_group_size
        shapes = convolution.shapes(spec, taps, group) if taps and group else {}
        return shapes | {_PREFIX + name: shape for name, shape in own.items()}

    def slot_costs(self, spec: DrafterSpec) -> tuple[int, int]:
        """Most of the transformer runs once for each candidate."""
        sizes = {name: math.prod(shape) for name, shape in self.shapes(spec).items()}
        by_node = re.compile(r"lilicorr\.(token_proj|layers|feature|factor|in_head|out_head)")
        count, width = self.lilicorr_candidate_topk, self.lilicorr_hidden_size
        weights = sum(size * (count if by_node.match(name) else 1) for name, size in sizes.items())
        scores = 3 * self.lilicorr_num_heads * count * spec.drafted
        node = spec.hidden_size + 16 * width + self.lilicorr_num_layers * (13 * width + scores)
        return weights, count * node

    def initial_weights(
        self, spec: DrafterSpec, head: Tensor, generator: torch.Generator
    ) -> dict[str, Tensor]:
        """A transformer that takes each slot's likeliest token, by its channel 0 alone."""
        weights = {name: torch.zeros(shape) for name, shape in self.shapes(spec).items()}
        convolution.pass_on(weights)
        own = under(_PREFIX, weights)
        for name, weight in own.items():
            if name.endswith("norm.weight"):
                weight.fill_(1.0)
            elif name.endswith("weight") and not name.endswith("out_head.weight"):
                weight.normal_(std=0.02, generator=generator)[0] = 0.0
        # With no projection, the embeddings reach that channel too, and must be outweighed.
        embedded = 0.0 if "token_proj.weight" in own else float(head[:, 0].abs().max())
        own["rank_embedding"][..., 0, 0] = 0.5 + 3 * embedded
        own["factor_input_proj.weight"][0, 0] = 1.0
        own["in_head.weight"][0, 0] = 0.25
        own["in_head.bias"][1] = own["out_head.bias"][0] = own["anchor_out_head.bias"][0] = 1.0
        return weights

    def look_nearby(self, weights: Weights) -> None:
        """Let the convolutions take some of the slot before."""
        convolution.look_nearby(weights)

    def extra_loss(self, drafter: Drafter, head: Head, slots: TrainedSlots) -> Tensor:
        """The cross-entropy along the true path, and a penalty on what the target finds unlikely.

        A guess counts if its true token is a candidate, as were all before it in a whole block.
        """
        whole = slots.whole()
        raw = slots.raw[whole]
        chances = raw - raw[..., :1] - slots.surprise[whole][..., None]
        chances, order = chances.topk(self.lilicorr_candidate_topk)
        tokens = slots.candidates[whole].gather(2, order)
        scores = self._scores(drafter, tokens, chances, slots.hidden[whole], slots.context)
        true = (order == 0).int().argmax(2, keepdim=True)
        before = true.roll(1, 1)[..., None].expand(-1, -1, 1, tokens.shape[2])
        chosen = scores.gather(2, before)[:, :, 0].log_softmax(2)
        taught = slots.taught(head, whole, tokens)
        penalty = (chosen.exp() * (taught.gather(2, true) - taught).relu()).sum(2)
        counts = (order == 0).any(2).cumprod(1) * (slots.whole_ends > 0)[:, None]
        losses = (penalty - chosen.gather(2, true)[..., 0]) * counts
        return _LOSS_WEIGHT * losses.sum(dtype=torch.float64)

    def ranker(self, drafter: Drafter, blocks: Guessing) -> Rank:
        """The transformer's scores for the candidates, and -inf for every other token."""
        count, guesses, _ = blocks.hidden.shape
        every = torch.arange(count, device=blocks.hidden.device)
        best = [
            blocks.logits(every, guess).log_softmax(1).topk(self.lilicorr_candidate_topk)
            for guess in range(guesses)
        ]
        chances, tokens = (torch.stack(part, 1) for part in zip(*best, strict=True))
        scores = self._scores(drafter, tokens, chances, blocks.hidden, blocks.context)

        def rank(which: Tensor, guess: int, previous: Tensor) -> Tensor:
            before = (tokens[which, guess - 1] == previous[:, None]).int().argmax(1)
            logits = scores.new_full((len(which), drafter.spec.vocab_size), -torch.inf)
            return logits.scatter_(1, tokens[which, guess], scores[which, guess, before])

        return rank

    def _scores(
        self, drafter: Drafter, tokens: Tensor, chances: Tensor, hidden: Tensor, context: Tensor
    ) -> Tensor:
        score = drafter.kernels.by_slot(score_lattice, 4, drafter.spec.block_size)
        embedded, weights = F.embedding(tokens, drafter.embedding), under(_PREFIX, drafter.weights)
        return score(embedded, chances, hidden, context, weights, self, drafter.spec.norm_eps)


def score_lattice(
    embedded: Tensor,
    chances: Tensor,
    hidden: Tensor,
    context: Tensor,
    weights: Weights,
    kind: LiLiCorr,
    eps: float,
) -> Tensor:
    """Score each candidate after each one of the guess before, [blocks, S, K before, K].

    The candidates have embeddings [blocks, S, K, H] and falling log-probabilities [blocks, S, K].
    `hidden` is [blocks, S, H], and `context` is [blocks, H]. The first guess's rows are all alike.
    """

    def linear(name: str, x: Tensor, dot: str = ".") -> Tensor:
        return F.linear(x, weights[f"{name}{dot}weight"], weights[f"{name}{dot}bias"])

    def norm(name: str, x: Tensor) -> Tensor:
        return rms_norm(x, weights[f"{name}.weight"], eps)

    def mlp(name: str, x: Tensor) -> Tensor:
        return linear(f"{name}.down_proj", F.silu(linear(f"{name}.up_proj", x)))

    def unit(name: str, x: Tensor) -> Tensor:
        return F.normalize(linear(name, x).float(), dim=-1, eps=kind.lilicorr_vector_eps)

    _, guesses, count = chances.shape
    rank = torch.arange(count, device=chances.device).expand_as(chances)
    gap = chances - chances[..., :1]
    features = torch.stack((chances, chances.exp(), gap, rank / max(count - 1, 1), rank == 0), -1)
    features = F.layer_norm(features, (_FEATURES,)).to(hidden.dtype)
    features = features * weights["feature_norm.weight"] + weights["feature_norm.bias"]
    x = linear("token_proj", embedded) if "token_proj.weight" in weights else embedded
    x = x + linear("pass_hidden_proj", hidden)[:, :, None] + mlp("feature_mlp", features)
    x = x + weights["slot_embedding"][0, :, :guesses] + weights["rank_embedding"][0]

    relative, slot = weights["relative_slot_bias"], torch.arange(guesses, device=x.device)
    apart = slot[:, None] - slot
    bias = relative[:, apart + relative.shape[1] // 2]
    bias = bias + weights["same_slot_bias"][:, None, None] * (apart == 0)
    bias = bias[:, :, None, :, None].expand(-1, -1, count, -1, count).flatten(3).flatten(1, 2)
    x = x.flatten(1, 2)
    for layer in (f"layers.{index}" for index in range(kind.lilicorr_num_layers)):
        projected = linear(f"{layer}.attn.in_proj", norm(f"{layer}.attn_norm", x), "_")
        q, k, v = projected.unflatten(2, (3, len(bias), -1)).permute(2, 0, 3, 1, 4)
        shares = ((q @ k.mT).float() * q.shape[3] ** -0.5 + bias).softmax(3).to(v.dtype)
        x = x + linear(f"{layer}.attn.out_proj", (shares @ v).transpose(1, 2).flatten(2))
        x = x + mlp(f"{layer}.mlp", norm(f"{layer}.mlp_norm", x))

    x = norm("output_norm", x).unflatten(1, (guesses, count))
    anchor = norm("anchor_norm", linear("context_proj", context))[:, None, None]
    x = F.silu(linear("factor_input_proj", torch.cat((x, anchor.expand_as(x), x * anchor), 3)))
    start = unit("anchor_out_head", anchor).expand(-1, -1, count, -1)
    before = torch.cat((start, unit("out_head", x[:, :-1])), 1)
    return kind.lilicorr_logit_scale * before @ unit("in_head", x).mT
