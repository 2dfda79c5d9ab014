"""Drafters' acceptance lengths on the last prompts of a GSM8K file, by replaying the rounds.

python -m benchmarks.replay train.jsonl DRAFTER...

The target answers each prompt once, greedily and up to 128 tokens, for all the drafters. That is
far quicker than `benchmarks.acceptance`. The drafters must read the same target layers.
"""

import sys
from pathlib import Path

import numpy as np
import orjson

from asyncdflash.compile.shapes import Shapes
from asyncdflash.config import GenerateConfig, TargetConfig
from asyncdflash.data.steps import Sample, possible_anchors
from asyncdflash.generate.batched import complete
from asyncdflash.generate.prompts import stop_tokens
from asyncdflash.model.drafter.folder import load_drafter
from asyncdflash.model.drafter.layers import Kernels
from asyncdflash.model.drafter.loss import Objective
from asyncdflash.model.target.features import Target
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
from asyncdflash.model.transfer import TargetOutput
from asyncdflash.training.holdout import acceptance_length
from asyncdflash.training.replica import Replica

PROMPTS = 100


def answered(data: Path, model, tokenizer) -> list[Sample]:
    prompts = []
    for line in data.read_bytes().splitlines()[-PROMPTS:]:
        chat = [{"role": "user", "content": orjson.loads(line)["question"]}]
        prompts.append(tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"])
    stop = stop_tokens(model.generation_config.eos_token_id, tokenizer)
    options = GenerateConfig(max_new_tokens=128, batch_size=50)
    samples = []
    answers = complete(model, prompts, stop, options, [0] * len(prompts))
    for prompt, answer in zip(prompts, answers, strict=True):
        supervised = np.arange(len(prompt + answer)) >= len(prompt)
        tokens = np.array(prompt + answer, np.int32)
        samples.append(Sample(tokens, supervised, possible_anchors(supervised)))
    return [sample for sample in samples if len(sample.anchors)]


if __name__ == "__main__":
    drafters = [load_drafter(name) for name in sys.argv[2:]]
    (layers,) = {saved.spec.target_layers for saved in drafters}
    named = TargetConfig(model=drafters[0].target)
    model = load_model(named, "cpu")
    samples = answered(Path(sys.argv[1]), model, load_tokenizer(named))
    target = Target(model, layers)
    features = [TargetOutput(target.features([sample.context], int)[0]) for sample in samples]
    for saved in drafters:
        unused = Shapes(1, 1, False, 1024), Kernels(), Objective("dpace", 1, saved.spec.block_size)
        replica = Replica(saved.spec, target.embedding, target.head, *unused, False)
        replica.assign(saved.weights)
        guesses = [replica.guess(*pair) for pair in zip(samples, features, strict=True)]
        print(f"{saved.folder}: {acceptance_length(guesses):.3f}")
