"""How soon our defaults reach the acceptance length that SpecForge has after a given time.

python -m benchmarks.race answers.jsonl --target MODEL --seconds 1200 --features FILE

Both train on the target's own answers, from features that were computed beforehand, by CPU time on
one thread. SpecForge trains its DFlash, with our drafter's layers, widths and blocks, by its own
recipe for Qwen3-8B. Its cosine follows the clock, so it ends on time. We then get a twentieth of
that time, a tenth and a fifth, until we have caught up. Our time includes the first weights.
"""

import itertools
import math
import time

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from asyncdflash.model.drafter.config_file import to_json
from benchmarks.peers import specforge_family
from benchmarks.recipes import Bench, parser

BATCH, RATE, WARMUP, CLIP, ANCHORS = 4, 6e-4, 0.04, 1.0, 512


def theirs(bench: Bench, seconds: float) -> tuple[float, int]:
    """SpecForge's acceptance length and steps."""
    plan, dataset = bench.read(["drafter.kind=dflash"])
    recipe, replica, family = plan.config, bench.replica(plan), specforge_family()
    spec = replica.spec
    torch.manual_seed(recipe.seed)
    config = transformers.Qwen3Config.from_dict(to_json(spec), attn_implementation="sdpa")
    drafter, head = family.DFlashDraftModel(config), torch.nn.Linear(1, 1, bias=False)
    head.weight = torch.nn.Parameter(bench.head, requires_grad=False)
    model = family.OnlineDFlashModel(
        drafter,
        head,
        torch.nn.Embedding.from_pretrained(bench.embedding),
        mask_token_id=spec.mask_token_id,
        block_size=spec.block_size,
        attention_backend="sdpa",
        num_anchors=ANCHORS,
        loss_decay_gamma=recipe.train.gamma,
    )
    optimiser = torch.optim.AdamW(drafter.parameters(), RATE, weight_decay=0.0)
    order = itertools.chain.from_iterable(
        torch.randperm(dataset.trained).tolist() for _ in itertools.count()
    )
    began, steps = time.process_time(), 0
    while (done := (time.process_time() - began) / seconds) < 1:
        samples = [bench.whole[index] for index in itertools.islice(order, BATCH)]
        ids, mask = (
            pad_sequence([torch.from_numpy(getattr(one, part)) for one in samples], True)
            for part in ("tokens", "supervised")
        )
        # No block sees the features of the last two tokens.
        features = pad_sequence([bench.output(recipe, one).features for one in samples], True)
        features = torch.nn.functional.pad(features, (0, 0, 0, ids.shape[1] - features.shape[1]))
        model(ids.long(), features, mask.float())[0].backward()
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), CLIP)
        rising = (time.process_time() - began) / seconds / WARMUP
        optimiser.param_groups[0]["lr"] = RATE * min(rising, (1 + math.cos(math.pi * done)) / 2)
        optimiser.step()
        optimiser.zero_grad()
        steps += 1
    replica.assign({name: drafter.state_dict()[name] for name in spec.shapes()})
    return bench.length(recipe, replica), steps


def ours(bench: Bench, seconds: float) -> dict:
    run = bench.run([], seconds)
    try:
        while True:
            next(run)
    except StopIteration as end:
        return end.value


def main() -> None:
    arguments = parser()
    arguments.description = __doc__
    options = arguments.parse_args()
    torch.set_num_threads(1)
    bench = Bench(options)
    goal, steps = theirs(bench, options.seconds)
    print(f"SpecForge: {goal} after {options.seconds:.0f} s and {steps} steps", flush=True)
    for share in (20, 10, 5):
        length, steps, _ = ours(bench, seconds := options.seconds / share).values()
        print(f"ours: {length} after {seconds:.0f} s and {steps} steps", flush=True)
        if length >= goal:
            break


if __name__ == "__main__":
    main()
