"""DFlash 2's selector: it re-ranks a slot's best candidates, given the token before the slot."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from asyncdflash.model.drafter.spec import PREDECESSORS, SELECTOR_PROJECTION, SUCCESSORS


def bonus(
    weights: Mapping[str, Tensor], hidden: Tensor, previous: Tensor, candidates: Tensor
) -> Tensor:
    """hidden [slots, H], previous [slots] -> what the logits of candidates [slots, K] gain."""
    query = F.embedding(previous, weights[PREDECESSORS])
    query = query * F.linear(hidden, weights[SELECTOR_PROJECTION])
    return (F.embedding(candidates, weights[SUCCESSORS]) @ query[:, :, None])[:, :, 0].float()


def reranked(
    weights: Mapping[str, Tensor], top_k: int, hidden: Tensor, previous: Tensor, logits: Tensor
) -> Tensor:
    """logits [slots, V] as the selector has them: -inf for all but the candidates."""
    best, candidates = logits.topk(top_k)
    scores = best + bonus(weights, hidden, previous, candidates)
    return torch.full_like(logits, -torch.inf).scatter_(1, candidates, scores)
