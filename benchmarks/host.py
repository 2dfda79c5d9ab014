"""What the host spends on a token at Qwen3-8B's shape, on a pretend H100.

python -m benchmarks.host train.jsonl    with the Python of `make test-pretend`

It runs the real `train` with the default recipe, on GSM8K's rows as they are and joined into long
chats.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import orjson
import transformers

from benchmarks.shapes import qwen3_8b
from benchmarks.workloads import SMOLLM2
from tests.pretend.hollow import save_hollow
from tests.pretend.machine import rehearse
from tests.runs import chat, write_rows

EXCHANGES = {"short": 1, "long": 12}
# The first step starts the counters, and the targets run ahead during the second.
MEASURED = range(3, 9)
H100_FLOPS = 0.6 * 798e12  # the share of the card's matmul rate that we aim for
COLUMNS = {
    "GIL ms per 1,000 tokens": "{:.1f}",
    "CPU ms per 1,000 tokens": "{:.1f}",
    "Launches per 1,000 tokens": "{:,.0f}",
    "Launches with the GIL held, a step": "{:,.0f}",
    "H100s that fill the GIL": "{:.1f}",
    "Peak GiB": "{:.1f}",
}


def write_chats(data: Path, exchanges: int, path: Path) -> Path:
    rows = [orjson.loads(line) for line in data.read_bytes().splitlines()]
    turns = [text for row in rows for text in (row["question"], row["answer"])]
    size = 2 * exchanges
    return write_rows(path, [chat(*turns[i : i + size]) for i in range(0, len(turns), size)])


def measure(target: Path, data: Path, settings: list[str]) -> list[float]:
    """The figures of `COLUMNS`, over the measured steps of one run."""
    keys = ["drafter.mask_token_id=3", "data.holdout=0", "train.steps=20", *settings]
    with tempfile.TemporaryDirectory() as out:
        command = ["train", "--target", target, "--data", data, "--out", out]
        command += [word for key in keys for word in ("--set", key)]
        steps, _ = rehearse(command, "--stop-after", MEASURED.stop)
        lines = map(orjson.loads, Path(out, "metrics.jsonl").read_bytes().splitlines())
        thousands = sum(line["tokens"] for line in lines if line.get("step") in MEASURED) / 1000
    steps = [step for step in steps if step["step"] in MEASURED]
    gil, cpu = (sum(step[key] for step in steps) for key in ("gil_seconds", "cpu_seconds"))
    launches, held, flop = (
        sum(step["counts"].get(key, 0) for step in steps)
        for key in ("launches", "launches with the GIL held", "gemm flop")
    )
    per_thousand = [figure / thousands for figure in (1000 * gil, 1000 * cpu, launches)]
    peak = steps[-1]["peak_reserved"][0] / 2**30
    return [*per_thousand, held / len(steps), flop / H100_FLOPS / gil, peak]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--set", action="append", default=[], help="a config key, as for train")
    options = parser.parse_args()
    print("| Chats | " + " | ".join(COLUMNS) + " |\n" + "|---" * (1 + len(COLUMNS)) + "|")
    with tempfile.TemporaryDirectory() as folder:
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
        target = save_hollow(qwen3_8b(), Path(folder, "target"), tokenizer)
        for length, exchanges in EXCHANGES.items():
            data = write_chats(options.data, exchanges, Path(folder, f"{length}.jsonl"))
            results = [measure(target, data, options.set) for _ in range(options.rounds)]
            means = map(statistics.mean, zip(*results, strict=True))
            cells = map(str.format, COLUMNS.values(), means)
            print(f"| {length} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
