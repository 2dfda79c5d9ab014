"""Compare each server's results with plain decoding and with `eval`."""

import json
import sys
from pathlib import Path

TOLERANCE = 0.05


def main(work: Path, servers: list[str]) -> None:
    job = json.loads((work / "job.json").read_text())
    ours, plain = job["eval"], job["plain"]
    expected = ours["acceptance_length"]
    print(
        f"eval: acceptance length {expected:.3f} in {ours['verifications']} verifications; "
        f"{ours['prompts']} prompts, {ours['tokens']} tokens, speedup {ours['speedup']:.2f}"
    )
    faults = []
    if not ours["identical"] or ours["tokens"] != sum(map(len, plain)):
        faults.append("eval's output differs from plain decoding")
    if expected * (1 - TOLERANCE) <= 1:
        faults.append("this drafter is too weak: a server that accepted nothing would pass")
    for server in servers:
        result = json.loads((work / f"{server}.json").read_text())
        # Each verification also commits a token of the target's own.
        length = 1 + result["accepted"] / max(1, result["verifications"])
        gap = length / expected - 1
        equal = sum(a == b for a, b in zip(result["outputs"], plain, strict=True))
        print(
            f"{server} ({result['version']}): acceptance length {length:.3f} ({gap:+.1%}) in "
            f"{result['verifications']} verifications; {equal} of {len(plain)} outputs are equal"
        )
        if equal < len(plain):
            faults.append(f"{server}'s output differs from plain decoding")
        if abs(gap) > TOLERANCE:
            faults.append(f"{server}'s acceptance length is not within {TOLERANCE:.0%} of eval's")
    if faults:
        sys.exit("\n".join(f"FAILED: {fault}" for fault in faults))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])
