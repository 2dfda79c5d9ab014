"""The stand-in's hidden states. They are zeros, which suit any head, and need no torch."""

import json
import math
import os
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file


class Features:
    def __init__(self, options):
        self.config = json.loads(Path(options["model"], "config.json").read_text())
        extra = options["kv_transfer_config"]["kv_connector_extra_config"]
        self.folder = Path(extra["shared_storage_path"])
        (self.layers,) = options["speculative_config"]["draft_model_config"]["hf_config"].values()
        self.bfloat16 = options["dtype"] == "bfloat16"
        cards = os.environ["CUDA_VISIBLE_DEVICES"]
        with open(os.environ["STAND_IN"] + ".options", "a") as file:
            print(json.dumps(options | {"cards": cards, "folder": str(self.folder)}), file=file)

    def add_to(self, output, prompt, sampling):
        path = self.folder / f"{output.request_id}.safetensors"
        shape = len(prompt), len(self.layers), self.config["hidden_size"]
        states = np.zeros(shape, np.uint16 if self.bfloat16 else np.float32)
        save_file({"hidden_states": states, "token_ids": np.array(prompt)}, path)
        if self.bfloat16:  # which numpy lacks
            content = path.read_bytes()
            size = int.from_bytes(content[:8], "little")
            header = content[8 : 8 + size].replace(b'"U16"', b'"BF16"') + b" " * 7
            path.write_bytes(len(header).to_bytes(8, "little") + header + content[8 + size :])
        Path(f"{path}.lock").touch()
        output.kv_transfer_params = {"hidden_states_path": str(path)}
        if sampling.get("logprobs"):
            chance = float(os.environ.get("STAND_IN_CHANCE", 1 / self.config["vocab_size"]))
            output.outputs[0].logprobs = [{68: SimpleNamespace(logprob=math.log(chance))}]
