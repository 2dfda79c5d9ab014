"""Write job.json: the prompts' tokens, the commands to serve with, and the results to match."""

import json
import subprocess
import sys
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM

from asyncdflash.config import TargetConfig, load_config
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.model.target.served import Served
from asyncdflash.outputs.serving import serving_commands

NEW_TOKENS = 128


def prompt_tokens(target: str, path: Path) -> list[list[int]]:
    """By `eval`'s own code, so that no server's chat template comes into the comparison."""
    prompter = Prompter(load_config(None, [], {"target.model": target}))
    texts = [json.loads(line)["prompt"] for line in path.read_text().splitlines()]
    return [prompter.tokens(Request("", "", [{"role": "user", "content": t}], [])) for t in texts]


def decode_plainly(target: str, prompts: list[list[int]]) -> list[list[int]]:
    """By transformers alone, which leaves an adapter unmerged. None of our decoding is trusted."""
    tokenizer = load_tokenizer(TargetConfig(model=target))
    tokenizer.padding_side = "left"
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(target, dtype=torch.float32)
    batch = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
    rows = model.generate(
        **batch, do_sample=False, repetition_penalty=1.0, max_new_tokens=NEW_TOKENS
    )
    stop = torch.tensor(model.generation_config.eos_token_id)
    answers = []
    for row in rows[:, batch["input_ids"].shape[1] :]:
        ends = torch.isin(row, stop).nonzero()
        answers.append(row[: ends[0] + 1 if len(ends) else None].tolist())
    return answers


def run_eval(drafter: Path, prompts: Path) -> dict:
    command = [Path(sys.executable).with_name("asyncdflash"), "eval", drafter, "--json"]
    command += ["--data", prompts, "--max-new-tokens", str(NEW_TOKENS)]
    command += ["--set", "target.dtype=float32", "--set", "workers.targets=cpu"]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def main(name: str, work: Path) -> None:
    drafter, spec, target = find_drafter(name)
    if not target:
        sys.exit(f"{name} does not record its target")
    drafter, folder = drafter.resolve(), target
    if not Path(target).is_dir():
        folder = snapshot_download(
            target, allow_patterns=["*.json", "*.txt", "*.model", "*.safetensors"]
        )
    prompts = prompt_tokens(target, work / "prompts.jsonl")
    job = {
        "target": folder,
        "drafter": str(drafter),
        "commands": serving_commands(Served.of(TargetConfig(model=folder)), str(drafter), spec),
        "new_tokens": NEW_TOKENS,
        "prompts": prompts,
        "plain": decode_plainly(folder, prompts),
        "eval": run_eval(drafter, work / "prompts.jsonl"),
    }
    (work / "job.json").write_text(json.dumps(job))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
