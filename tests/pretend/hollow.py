"""Targets of any size that take no room on disk: their weights are a sparse file of zeros."""

import struct

import orjson
import torch
import transformers

from tests.targets import tiny_tokenizer


def save_hollow(config, folder, tokenizer=None):
    config.save_pretrained(folder)
    (tokenizer or tiny_tokenizer()).save_pretrained(folder)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    index, end = {}, 0
    for name, weight in model.state_dict().items():
        span = [end, end := end + 2 * weight.numel()]
        index[name] = {"dtype": "BF16", "shape": list(weight.shape), "data_offsets": span}
    header = orjson.dumps(index)
    header += b" " * (-len(header) % 8)
    with open(folder / "model.safetensors", "wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        file.truncate(8 + len(header) + end)
    return folder
