"""vLLM's engine, started by the printed line, drafts the blocks that we do.

Both sides run in float32. Rounding to bf16 changes many of a random drafter's blocks, and most of a
LiLiCorr's, since every score of its block depends on the order of all the candidates.
"""

from itertools import pairwise

import pytest
import torch

from asyncdflash.model.target.families import VLLM
from tests.servers.cases import COMPARED, PROMPTS, split

pytestmark = pytest.mark.slow
NEW_TOKENS = 9


def decoded(engine, case, dtype="float32"):
    """Each prompt's tokens with its answer's and its anchors, and all the blocks drafted there."""
    words, sequences, blocks = [*split(case.line(VLLM))[1], "--dtype", dtype], [], []
    for tokens, drafted in engine("decode", words, PROMPTS, NEW_TOKENS):
        # It need not draft once an answer is whole.
        used = {anchor: block for anchor, block in drafted if anchor < len(tokens) - 1}
        sequences.append((tokens, [*used]))
        blocks += used.values()
    return sequences, blocks


@pytest.mark.parametrize(("kind", "target", "drafter", "tokens"), COMPARED)
def test_its_blocks_are_ours(vllm_engine, cases, kind, target, drafter, tokens):
    case = cases(kind, target, drafter, tokens)
    sequences, blocks = decoded(vllm_engine, case)
    for answer, _ in sequences:
        best = case.model(torch.tensor([answer[:-1]])).logits[0].argmax(1)
        assert best[-NEW_TOKENS:].tolist() == answer[-NEW_TOKENS:]
    case.check(sequences, blocks)
    if (kind, target, drafter) == ("dflash2", "plain", "full"):  # Some follow an accepted draft.
        assert any(b - a > 1 for _, anchors in sequences for a, b in pairwise(anchors))
