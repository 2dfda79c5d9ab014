"""CPU time of preparing the same turns as short chats and as long ones.

    python benchmarks/long_chats.py --target HuggingFaceTB/SmolLM2-135M-Instruct

It reads a file, tokenises it and writes the store, in this process, and gives the best of a few.
"""

import argparse
import random
import tempfile
import time
from pathlib import Path

import orjson
import transformers

from asyncdflash.config import DataConfig
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.tokenise import open_data

WORDS = ["the", "river", "counts", "seven", "small", "boats", "while", "we", "wait", "for", "rain"]


def write_chats(path: Path, total: int, exchanges: int) -> None:
    """The same `total` exchanges, however they are grouped."""
    chance = random.Random(0)
    turns = [
        {"role": role, "content": " ".join(chance.choices(WORDS, k=chance.randint(5, most)))}
        for _ in range(total)
        for role, most in (("user", 15), ("assistant", 40))
    ]
    size = 2 * exchanges
    chats = (turns[start : start + size] for start in range(0, len(turns), size))
    path.write_bytes(b"".join(orjson.dumps({"messages": chat}) + b"\n" for chat in chats))


def measure(template: ChatTemplate, total: int, exchanges: int) -> tuple[float, int]:
    with tempfile.TemporaryDirectory() as name:
        path = Path(name) / "chats.jsonl"
        write_chats(path, total, exchanges)
        began = time.process_time()
        store = open_data(DataConfig(paths=[str(path)], max_length=10**6), template, Path(name))
        return time.process_time() - began, store.counts.supervised_tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", required=True)
    parser.add_argument("--exchanges", type=int, nargs="+", default=[20, 200])
    parser.add_argument("--total", type=int, default=2000, help="exchanges in all")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    template = ChatTemplate(transformers.AutoTokenizer.from_pretrained(arguments.target))
    measure(template, 2, 2)  # The template is compiled and probed once.
    for exchanges in arguments.exchanges:
        results = (measure(template, arguments.total, exchanges) for _ in range(arguments.repeats))
        seconds, supervised = min(results)
        result = {
            "exchanges": exchanges,
            "cpu_seconds": round(seconds, 2),
            "supervised": supervised,
        }
        print(orjson.dumps(result).decode(), flush=True)


if __name__ == "__main__":
    main()
