"""A LoRA fine-tune of SmolLM2 on GSM8K's own answers, as a target for warm starts.

python -m benchmarks.tune train.jsonl ADAPTER

It learns the 40 rows before the file's last 200, a row a step, at rank 16 in every linear layer.
"""

import sys
from pathlib import Path

import orjson
import peft
import torch

from asyncdflash.config import TargetConfig
from asyncdflash.model.target.pretrained import load_model, load_tokenizer
from benchmarks.workloads import SMOLLM2


def main(data: str, out: str) -> None:
    torch.manual_seed(0)
    named = TargetConfig(model=SMOLLM2)
    lora = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model, tokenizer = peft.get_peft_model(load_model(named, "cpu"), lora), load_tokenizer(named)
    optimiser = torch.optim.Adam([one for one in model.parameters() if one.requires_grad], 1e-3)
    for row in map(orjson.loads, Path(data).read_bytes().splitlines()[-240:-200]):
        turns = zip(("user", "assistant"), (row["question"], row["answer"]), strict=True)
        messages = [{"role": role, "content": text} for role, text in turns]
        ids = tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"]
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    model.save_pretrained(out)


if __name__ == "__main__":
    main(*sys.argv[1:])
