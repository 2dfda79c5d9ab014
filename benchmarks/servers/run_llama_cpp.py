"""Decode job.json's prompts in llama-server, by running the model card's command."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from llama_server import EXACT, complete, counters, llama_server


def main(work: Path, installed: Path, python: str) -> None:
    os.chdir(work)  # The card's GGUF paths are relative.
    job = json.loads(Path("job.json").read_text())
    command = job["commands"]["llama.cpp"]
    *steps, serve = (shlex.split(part, comments=True) for part in command.split(" && "))
    if "--outfile target.gguf" not in command:  # Only an adapter's command converts the target.
        convert = ["python", "convert_hf_to_gguf.py", job["target"], "--outfile", "target.gguf"]
        steps.insert(0, convert)
    for words in steps:
        if words[0] == "python":
            words = [python, installed / "source" / words[1], *words[2:], "--outtype", "f32"]
        else:
            words[0] = Path(sys.executable).with_name(words[0])
        subprocess.run(words, check=True)

    with llama_server(*serve[1:], *EXACT, installed=installed) as server:
        outputs = [complete(server, one, job["new_tokens"])["tokens"] for one in job["prompts"]]
        verifications, accepted = counters(server)
    result = {
        "version": f"from llama-cpp-python {(installed / 'stamp').read_text().strip()}",
        "outputs": outputs,
        "verifications": verifications,
        "accepted": accepted,
    }
    Path("llama.cpp.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
