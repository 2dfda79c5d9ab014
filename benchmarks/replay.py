"""Drafters' acceptance lengths on the last prompts of a GSM8K file, by replaying the rounds.

python -m benchmarks.replay train.jsonl DRAFTER... [--keep FILE] [--authors]

The target answers each prompt once, greedily and up to 128 tokens, for all the drafters. That is
far quicker than `benchmarks.acceptance`. `--keep` saves the answers and their features for later.
With `--authors`, the DFlash authors' decoder does the drafting and the counting.
"""

import argparse
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import orjson
import torch
import torch.nn.functional as F
from dflash.model import DFlash2DraftModel, DFlashDraftModel, dflash_generate

from asyncdflash.compile.shapes import Shapes
from asyncdflash.config import GenerateConfig, TargetConfig
from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.generate.batched import complete
from asyncdflash.generate.kv_cache import with_onednn
from asyncdflash.generate.prompts import stop_tokens
from asyncdflash.model.drafter.folder import load_drafter
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.target.features import Tap
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
from asyncdflash.model.transfer import TargetOutput
from asyncdflash.training.holdout import rounds
from asyncdflash.training.replica import Replica

PROMPTS, NEW_TOKENS = 100, 128


def answered(data: Path, model, tokenizer, layers: list[int]) -> list[dict]:
    """Each prompt's length, its tokens with the answer, and each layer's features."""
    prompts, rows = [], []
    for line in data.read_bytes().splitlines()[-PROMPTS:]:
        chat = [{"role": "user", "content": orjson.loads(line)["question"]}]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])

    def keep(index: int, tokens: list[int], features: torch.Tensor) -> None:
        by_layer = dict(zip(layers, features.chunk(len(layers), 1), strict=True))
        rows.append({"start": len(prompts[index]), "tokens": tokens, "features": by_layer})

    stop = stop_tokens(model.generation_config.eos_token_id, tokenizer)
    options = GenerateConfig(max_new_tokens=NEW_TOKENS, batch_size=PROMPTS)
    complete(model, prompts, stop, options, [0] * PROMPTS, tap=Tap(model, layers), on_features=keep)
    return rows


def by_us(saved, model, rows: list[dict]) -> list[list[int]]:
    unused = Shapes(1, 1, False, 1024), Kernels(), Objective("dpace", 1, saved.spec.block_size)
    tables = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    replica, found = Replica(saved.spec, *tables, *unused, False), []
    replica.assign(saved.weights)
    for row in rows:
        supervised = np.arange(len(row["tokens"])) >= row["start"]
        sample = Sample(np.array(row["tokens"], np.int32), supervised, possible_anchors(supervised))
        features = torch.cat([row["features"][layer] for layer in saved.spec.target_layers], 1)
        found.append(rounds(replica.guess(sample, TargetOutput(features[: len(sample.context)]))))
    return found


class Recording:
    """Stands in for the target, by giving its recorded tokens and features at each position.

    The decoder uses neither past the first wrong guess, so it counts as with the target itself.
    """

    def __init__(self, model, row: dict) -> None:
        self.device, self.config, self.lm_head = model.device, model.config, model.lm_head
        self.get_input_embeddings, self._row = model.get_input_embeddings, row

    def __call__(self, ids, position_ids, past_key_values, logits_to_keep=0, **_):
        tokens = torch.tensor(self._row["tokens"])
        at = position_ids.clamp(max=len(tokens) - 2)
        logits = F.one_hot(tokens[at + 1][:, -logits_to_keep:], self.config.vocab_size).float()
        past_key_values.update(*torch.zeros(2, 1, 1, ids.shape[1], 1), 0)
        past_key_values.crop = past_key_values.layers[0].crop
        states = {layer + 1: one[at] for layer, one in self._row["features"].items()}
        return SimpleNamespace(logits=logits, hidden_states=states)


@torch.inference_mode()
def by_the_authors(saved, model, rows: list[dict]) -> list[list[int]]:
    kind = DFlash2DraftModel if saved.spec.kind.name == "dflash2" else DFlashDraftModel
    drafter, found = with_onednn(kind.from_pretrained(saved.folder, dtype=torch.float32)), []
    for row in rows:
        prompt, length = torch.tensor([row["tokens"][: row["start"]]]), len(row["tokens"])
        with mock.patch.object(torch.cuda, "synchronize"):
            stats = dflash_generate(
                drafter,
                Recording(model, row),
                prompt,
                length - row["start"],
                None,
                return_stats=True,
            )
        assert stats.output_ids[0].tolist() == row["tokens"]
        found.append(stats.acceptance_lengths)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--keep", type=Path)
    parser.add_argument("--authors", action="store_true")
    options = parser.parse_args()
    drafters = [load_drafter(name) for name in options.drafters]
    named = TargetConfig(model=drafters[0].target)
    model = with_onednn(load_model(named, "cpu"))
    if options.keep and options.keep.exists():
        rows = torch.load(options.keep, mmap=True)
    else:
        layers = sorted({layer for saved in drafters for layer in saved.spec.target_layers})
        rows = answered(options.data, model, load_tokenizer(named), layers)
        if options.keep:
            torch.save(rows, options.keep)
    rows = [row for row in rows if len(row["tokens"]) > row["start"] + 1]
    for saved in drafters:
        found = (by_the_authors if options.authors else by_us)(saved, model, rows)
        tokens, counts = np.array([(sum(one), len(one)) for one in found]).T
        length = tokens.sum() / counts.sum()
        error = np.std(tokens - length * counts, ddof=1) * len(rows) ** 0.5 / counts.sum()
        print(f"{saved.folder}: {length:.3f}, with a standard error of {error:.3f}", flush=True)


if __name__ == "__main__":
    main()
