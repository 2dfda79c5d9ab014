"""Draws pictures of shapes with questions about them, and a SmolVLM that reads each as one tile.

    python -m benchmarks.pictures FOLDER

It leaves FOLDER/train.jsonl, FOLDER/new.jsonl and FOLDER/target. SmolVLM usually cuts a picture
into 17 tiles, which a CPU takes half a minute to read.
"""

import argparse
import json
import shutil
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.pictures import draw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTIONS = (
    "Describe this image.",
    "What is shown in this picture? Answer in a few sentences.",
    "Describe the shape and its colour.",
    "Can you describe what you see?",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    files = snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.txt"])
    settings = shutil.copytree(files, folder / "target") / "preprocessor_config.json"
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": 512}}
    settings.write_text(json.dumps(json.loads(settings.read_text()) | one_tile))
    for name, seeds in {"train": range(100), "new": range(100, 124)}.items():
        with (folder / f"{name}.jsonl").open("w") as rows:
            for seed in seeds:
                image, colour, shape = draw(seed, (256, 256))
                image.save(folder / (file := f"{seed}-{colour}-{shape}.png"))
                print(json.dumps({"prompt": QUESTIONS[seed % 4], "image": file}), file=rows)


if __name__ == "__main__":
    main()
