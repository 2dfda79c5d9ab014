"""`bench` on llama.cpp with a drafter and without, for the last prompts of a GSM8K file.

python -m benchmarks.servers.speedup train.jsonl target.gguf [drafter.gguf] [--drafted N] [FLAG]...

Both servers get the same file and two threads. Other flags go to `bench`. With no drafter, or with
--alone, there is one server and no baseline. `make servers` installs llama.cpp.
"""

import argparse
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from benchmarks.servers.llama_server import llama_server


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("target")
    parser.add_argument("draft", nargs="?")
    parser.add_argument("--drafted", type=int, default=5)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--parallel", type=int, default=2)
    parser.add_argument("--alone", action="store_true")
    options, flags = parser.parse_known_args()
    plain = ["--model", options.target, "--threads", 2, "--log-verbosity", 1]
    plain += ["--parallel", options.parallel, "--ctx-size", 512 * options.parallel]
    servers = {"--endpoint": plain}
    if options.draft:
        drafting = ["--model-draft", options.draft, "--spec-type", "draft-dflash"]
        servers["--endpoint"] = [*plain, *drafting, "--spec-draft-n-max", options.drafted]
        servers |= {} if options.alone else {"--baseline": plain}
    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()), "prompts.jsonl")
        data.write_bytes(b"\n".join(options.data.read_bytes().splitlines()[-options.prompts :]))
        for flag, words in servers.items():
            flags += [flag, stack.enter_context(llama_server(*words)).base_url.join("v1")]
        command = ["bench", "--data", data, "--limit", options.prompts, *flags]
        subprocess.run([sys.executable, "-m", "asyncdflash_cli", *map(str, command)], check=True)


if __name__ == "__main__":
    main()
