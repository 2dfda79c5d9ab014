"""The launches of a step on eight layers of a hybrid 27B target, on a pretend H100.

python -m benchmarks.hybrid [--compiled]    with the Python of `make test-pretend`

Run it with flash-linear-attention installed, and without.
"""

import importlib.util
import sys
import tempfile
from pathlib import Path

from benchmarks.shapes import hybrid_27b
from tests.pretend.hollow import save_hollow
from tests.pretend.machine import ROOT, rehearse
from tests.runs import Run

if __name__ == "__main__":
    config, compiled = hybrid_27b(), "--compiled" in sys.argv
    config.num_hidden_layers, config.layer_types = 8, config.layer_types[:8]
    with tempfile.TemporaryDirectory() as folder:
        target = save_hollow(config, Path(folder, "target"))
        run = Run(target, ROOT / "configs/quickstart/answers.jsonl", Path(folder, "run"))
        run.values = {"drafter.mask_token_id": 3, "data.holdout": 0, "drafter.layers": 2}
        run.values |= {"train.steps": 20, "train.step_tokens": 4096, "compile.enabled": compiled}
        steps, printed = rehearse(run.arguments, "--stop-after", 6, ASYNCDFLASH_CACHE_DIR=folder)
        assert "eagerly" not in printed, printed
        tokens = sum(line["tokens"] for line in run.lines if line.get("step") in (3, 4, 5))
    launches = sum(step["counts"]["launches"] for step in steps[2:5])
    installed = "with" if importlib.util.find_spec("fla") else "without"
    print(f"launches per 1,000 tokens, {installed} fla: {1000 * launches / tokens:,.0f}")
