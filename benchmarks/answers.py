"""Write answers with our vLLM engine and with vLLM's own batch call, in turns, and compare.

    python benchmarks/answers.py gsm8k_train.jsonl --python .tools/vllm/bin/python

Both get the same prompts and options. The clocks start once vLLM has loaded the target. Ours then
also tokenises, journals, writes the file and ends vLLM. Last, the transformers engine writes the
same answers, and the target's logits are read wherever the two engines part.
"""

import argparse
import itertools
import json
import logging
import subprocess
import tempfile
import time
from pathlib import Path

import psutil
import torch

from asyncdflash.config import load_config
from asyncdflash.generate.dialogue import Request
from asyncdflash.generate.engines.vllm_engine import VllmEngine
from asyncdflash.generate.engines.vllm_process import environment
from asyncdflash.generate.job import generate
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.pretrained import load_model

PEER = """
import json, sys, time
from vllm import LLM, SamplingParams
options, prompts, limit = json.load(sys.stdin)
model = LLM(**options)
began = time.perf_counter(), time.process_time()
sampling = SamplingParams(temperature=0, max_tokens=limit)
outputs = model.generate([{"prompt_token_ids": p} for p in prompts], sampling, use_tqdm=False)
tokens = sum(len(one.outputs[0].token_ids) for one in outputs)
print("\\nresult", tokens, time.perf_counter() - began[0], time.process_time() - began[1])
"""


def clocks() -> tuple[float, float]:
    """Return the time, and the CPU seconds of this process and its children, dead or alive."""
    me = psutil.Process()
    return time.perf_counter(), sum(sum(p.cpu_times()[:4]) for p in [me, *me.children(True)])


class Loaded(logging.Handler):
    """This reads the clocks when an engine has loaded the target."""

    def emit(self, record: logging.LogRecord) -> None:
        phase = getattr(record, "phase", None)
        if phase and phase.ended and phase.name in ("starting vLLM", "loading the target"):
            self.clocks = clocks()


def ours(settings: list[str], engine: str) -> tuple[tuple[float, ...], list[list[int]]]:
    """Return the tokens, seconds and CPU seconds of `generate`, and its answers."""
    logger, loaded = logging.getLogger("asyncdflash"), Loaded()
    logger.handlers = [loaded]
    logger.setLevel(logging.DEBUG)
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "answers.jsonl")
        tokens = generate(load_config(None, [*settings, f"generate.engine={engine}"]), out).tokens
        spent = [after - before for before, after in zip(loaded.clocks, clocks(), strict=True)]
        rows = map(json.loads, out.read_bytes().splitlines())
        return (tokens, *spent), [row["answer_tokens"]["answers"][0]["ids"] for row in rows]


def theirs(python: str, job: list[object]) -> tuple[float, ...]:
    """Return the same three figures for vLLM's `LLM.generate`."""
    options = {"env": environment(python, []), "capture_output": True, "text": True, "check": True}
    done = subprocess.run([python, "-c", PEER], input=json.dumps(job), **options)
    return tuple(map(float, done.stdout.rpartition("\nresult ")[2].split()[:3]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="GSM8K, as JSONL")
    parser.add_argument("--python", required=True, help="the Python that has a CPU build of vLLM")
    parser.add_argument("--target", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompts", type=int, default=256)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    python = str(Path(arguments.python).absolute())
    settings = [f"target.model={arguments.target}", f"data.paths={arguments.data}"]
    settings += [f"data.limit={arguments.prompts}", "data.regenerate=true", "workers.targets=cpu"]
    settings += [f"generate.max_new_tokens={arguments.new_tokens}", f"generate.python={python}"]
    settings += ["data.max_length=512"]
    config = load_config(None, settings)
    prompter = Prompter(config)
    with arguments.data.open() as file:
        rows = map(json.loads, itertools.islice(file, arguments.prompts))
        chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    prompts = [prompter.tokens(Request("", "", chat)) for chat in chats]
    job = [VllmEngine(prompter, python).options(), prompts, arguments.new_tokens]

    figures: dict[str, list[tuple[float, ...]]] = {"ours": [], "vLLM": [], "transformers": []}
    answers = {}
    turns = itertools.cycle([("ours", "vLLM"), ("vLLM", "ours")])
    for side in [*itertools.chain(*itertools.islice(turns, arguments.rounds)), "transformers"]:
        if side == "vLLM":
            found = theirs(python, job)
        else:
            found, answers[side] = ours(settings, "vllm" if side == "ours" else side)
        figures[side].append(found)
        print("{}: {:.0f} tokens, {:.1f} s, {:.1f} CPU s".format(side, *found), flush=True)
    totals = {side: torch.tensor(found).sum(0) for side, found in figures.items()}
    rates = {side: total[0] / total[1:] for side, total in totals.items()}
    for side, rate in rates.items():
        line = "{}: {:.0f} tokens/s, {:.0f} a CPU second; {:.2f} and {:.2f} of vLLM's"
        print(line.format(side, *rate, *rate / rates["vLLM"]))

    model, gaps = load_model(config.target, "cpu"), []
    for prompt, one, other in zip(prompts, answers["ours"], answers["transformers"], strict=True):
        if one != other:
            at = next(i for i, (a, b) in enumerate(zip(one, other, strict=False)) if a != b)
            logits = model(torch.tensor([prompt + one[:at]])).logits[0, -1]
            gaps.append(abs(float(logits[one[at]] - logits[other[at]])))
    print(f"{len(prompts) - len(gaps)} of {len(prompts)} answers are equal")
    if gaps:
        print(f"where the others part, the two tokens' logits differ by at most {max(gaps):.1e}")


if __name__ == "__main__":
    main()
