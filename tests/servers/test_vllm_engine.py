"""vLLM's engine, started by the printed line, drafts the blocks that we do.

Both sides run in float32. Rounding to bf16 changes many of a random drafter's blocks, and most of a
LiLiCorr's, since every score of its block depends on the order of all the candidates.
"""

from itertools import pairwise

import pytest
import torch

from asyncdflash.config import Config, DataConfig, GenerateConfig
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.generate.batched import complete
from asyncdflash.model.target.families import VLLM
from asyncdflash.model.target.pretrained import load_template
from tests.pictures import asking, png, save_seeing_target, url
from tests.runs import write_rows
from tests.servers.cases import COMPARED, PROMPTS, SIZES, split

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


def test_its_blocks_after_an_image_are_ours(vllm_engine, cases, tmp_path):
    """Qwen3-VL's RoPE counts fewer positions for an image, and its first layers get more of it."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}
    rope["mrope_interleaved"] = True  # as in every published config; transformers assumes it
    save_seeing_target(cases.folder / "seeing", "qwen3_vl", **SIZES, rope_parameters=rope)
    case, shown = cases("dflash2", "seeing"), [[png(0)], [png(1, (96, 32)), png(2)]]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": [asking("What?", *s)]} for s in shown])
    chats = [
        one.messages for one in read_conversations(DataConfig(paths=[str(rows)], images=True), None)
    ]
    template = load_template(Config(target=case.target))
    words = [*split(case.line(VLLM))[1], "--dtype", "float32"]
    bare = [template.prompt(chat, expanded=False) for chat in chats]
    replies = vllm_engine("decode", words, bare, NEW_TOKENS, [[*map(url, one)] for one in shown])
    sequences, blocks = [], []
    for chat, (tokens, drafted) in zip(chats, replies, strict=True):
        prompt, greedy = template.prompt(chat), GenerateConfig(max_new_tokens=NEW_TOKENS)
        assert complete(case.model, [prompt], [], greedy, [0]) == [tokens[len(prompt) :]]
        used = {anchor: block for anchor, block in drafted if anchor < len(tokens) - 1}
        sequences.append((prompt + tokens[len(prompt) :], [*used]))
        blocks += used.values()
    case.check(sequences, blocks)
