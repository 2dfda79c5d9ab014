"""The training step beside its peers, interleaved, each in a process of its own.

python -m benchmarks.step cpu --data train.jsonl    SmolLM2 on GSM8K, through the real `train`
python -m benchmarks.step gpu                       Qwen3-8B's shape, with both recipes
python -m benchmarks.step tiny                      the gpu benchmark's code, small, on the CPU
"""

import argparse
import resource
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import orjson
import torch

from asyncdflash.config import load_config
from asyncdflash.train import train
from benchmarks import peers
from benchmarks.ours import Ours, warmed_up
from benchmarks.workloads import DEFAULT, Workload

PARTS = ("target", "layers", "loss", "optimiser")
ONE_LANE = {"workers.targets": ["cpu"], "workers.drafters": ["cpu"]}
PEERS = {
    "specforge": peers.specforge,
    "specforge-fastest": partial(peers.specforge, objective_chunk_blocks=0),
    "plain": peers.plain,
}


def contend(name: str, options: argparse.Namespace) -> dict[str, Any]:
    changes = DEFAULT if name == "default" else {}
    if options.workload == "cpu" and name in ("loop", "loop-eager"):
        changes = ONE_LANE | {"compile.enabled": name == "loop"}
    workload = Workload(options.workload, options.data, options.steps, changes)
    first, last = workload.measured[0], workload.measured[-1]

    async def in_process(ours: Ours) -> tuple[float, dict[str, float]]:
        if name in ("paper", "default"):
            ends = await ours.orchestrated(range(1, workload.steps.total + 1))
            if options.profile:
                await ours.profile(range(first, first + 1), options.profile / name)
            return ends[last] - ends[first - 1], await ours.plain_loop(workload.measured)
        await ours.plain_loop(range(1, first))
        split = await ours.plain_loop(workload.measured)
        return sum(split.values()), split

    if name == "rate":
        return {"rate": workload.matmul_rate(), **workload.totals()}
    if name in PEERS:
        split = peers.measure(workload, PEERS[name])
        seconds = sum(split.values())
    elif name == "train":
        with tempfile.TemporaryDirectory() as out:
            train(load_config(flags=workload.values), Path(out))
            lines = map(orjson.loads, Path(out, "metrics.jsonl").read_bytes().splitlines())
            ends = {line["step"]: line["time"] for line in lines if "loss" in line}
        seconds, split = ends[last] - ends[first - 1], {}
    else:
        seconds, split = warmed_up(workload, in_process)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if workload.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    return {"seconds": seconds, "split": split, "peak": peak, "flops": workload.totals()["flops"]}


def run(name: str) -> dict[str, Any] | None:
    command = [sys.executable, "-m", "benchmarks.step", *sys.argv[1:], "--contender", name]
    done = subprocess.run(command, capture_output=True, check=False)
    if done.returncode:
        print(f"{name} failed:\n{done.stderr.decode()[-1500:]}", file=sys.stderr)
        return None
    print(f"{name}: {done.stdout.decode().strip()}", file=sys.stderr)
    return orjson.loads(done.stdout)


def compare(options: argparse.Namespace) -> None:
    if options.workload == "cpu":
        if not peers.SPECFORGE.exists():
            raise SystemExit("SpecForge is not installed: run `make peers`")
        names = ["train", "specforge", "loop", "specforge-fastest", "loop-eager"]
    else:
        peer = ["specforge", "specforge-fastest"] if peers.SPECFORGE.exists() else []
        names = ["paper", "default", *peer]
    names = options.only or names
    results, limits = defaultdict(list), []
    for _ in range(options.rounds):
        limits.append(run("rate"))
        for name in names:
            if result := run(name):
                results[name].append(result)
    if options.workload != "cpu" and not options.only and not results.keys() & PEERS.keys():
        print("SpecForge did not run (see `make peers`); the peer is the plain step")
        results["plain"] = list(filter(None, [run("plain")]))
    if results.get(names[0]) and all(limits):
        report({name: runs for name, runs in results.items() if runs}, limits, options.steps)
    if not all(limits) or not all(results.get(name) for name in names if name not in PEERS):
        raise SystemExit(1)


def report(results: dict[str, list[Any]], limits: list[Any], steps: int) -> None:
    rate, work = max(limit["rate"] for limit in limits), limits[0]
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{where}, {rate / 1e9:,.0f} GFLOP/s; {work['tokens'] / steps:.0f} tokens a step\n")
    columns = ["", "slots/s", "tokens/s", "s/step", *PARTS, "peak MiB", "of matmul rate"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    whole, drafter = {}, {}
    for name, runs in results.items():
        seconds = whole[name] = sum(one["seconds"] for one in runs) / len(runs)
        split = sum((Counter(one["split"]) for one in runs), Counter())
        if split:
            drafter[name] = (split.total() - split["target"]) / len(runs)
        cells = [name, f"{work['slots'] / seconds:,.0f}", f"{work['tokens'] / seconds:,.0f}"]
        cells += [f"{seconds / steps:.3f}"]
        cells += [f"{split[p] / steps / len(runs):.3f}" if split[p] else "" for p in PARTS]
        cells += [f"{max(one['peak'] for one in runs) / 2**20:,.0f}"]
        print("| " + " | ".join(cells) + f" | {runs[0]['flops'] / seconds / rate:.0%} |")
    ours, our_drafter = next(iter(whole.values())), drafter.get("loop") or drafter.get("paper")
    for name in (name for name in results if name in PEERS):
        alone = f"; the drafter alone {drafter[name] / our_drafter:.2f}" if our_drafter else ""
        print(f"\n{whole[name] / ours:.2f} times {name}{alone}", end="")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workload", choices=["cpu", "gpu", "tiny"])
    parser.add_argument("--data")
    parser.add_argument("--steps", type=int, default=8, help="measured steps a round")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--only", nargs="+", help="contenders, ours first")
    parser.add_argument("--profile", type=Path, help="a folder for a trace of each recipe's step")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.contender:
        print(orjson.dumps(contend(options.contender, options)).decode())
    else:
        compare(options)


if __name__ == "__main__":
    main()
