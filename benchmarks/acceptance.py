"""A drafter's acceptance length by the authors' decoder, on the last prompts of a GSM8K file.

python -m benchmarks.acceptance DRAFTER train.jsonl [--prompts 100] [--eval]

With --eval, `asyncdflash eval` runs on the same prompts, and the two must agree: the acceptance
length within 2%, the logits, and the authors' output with plain greedy decoding.
"""

import argparse
import tempfile
from pathlib import Path
from unittest import mock

import orjson
import torch
from dflash.model import (
    DFlash2DraftModel,
    DFlashDraftModel,
    dflash_generate,
    extract_context_feature,
)

from asyncdflash.config import load_config
from asyncdflash.evaluate import evaluate
from asyncdflash.generate.prompts import stop_tokens
from asyncdflash.generate.speculative import Draft
from asyncdflash.model.drafter.folder import load_drafter
from asyncdflash.model.target.pretrained import load_model, load_tokenizer


@torch.no_grad()
def check(drafter: DFlashDraftModel, saved, target, output: torch.Tensor, start: int) -> float:
    """Fails unless `output` is greedy decoding's. Returns how far our logits are from theirs."""
    passed = target(output, output_hidden_states=True)
    assert torch.equal(passed.logits[0, start - 1 : -1].argmax(1), output[0, start:])
    features = extract_context_feature(passed.hidden_states, drafter.target_layer_ids)[:, :start]
    embedding, head = target.get_input_embeddings().weight, target.get_output_embeddings()
    block = [int(output[0, start])] + [drafter.mask_token_id] * (drafter.block_size - 1)
    positions = torch.arange(start + drafter.block_size)[None]
    hidden = drafter(positions, noise_embedding=embedding[block][None], target_hidden=features)
    ours = Draft(saved.spec, saved.weights, embedding, head.weight)
    ours.extend(features[0])
    if saved.spec.kind.name == "dflash2":
        path = drafter.propose(hidden[:, 1:], output[:, start], head, 0.0)[0]
        chosen, _ = ours.propose(block[0], len(block), lambda rows: rows.argmax(1).tolist())
        assert chosen == path[0].tolist()
    return float((ours.logits(block[0]) - drafter.compute_logits(hidden, head)[0, 1:]).abs().max())


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("drafter")
    parser.add_argument("data", type=Path)
    parser.add_argument("--prompts", type=int, default=100)
    parser.add_argument("--eval", action="store_true")
    options = parser.parse_args()
    saved = load_drafter(options.drafter)
    values = {"target.model": saved.target, "generate.max_new_tokens": 128}
    named = load_config(flags=values).target
    target, tokenizer = load_model(named, torch.device("cpu")), load_tokenizer(named)
    kind = DFlash2DraftModel if saved.spec.kind.name == "dflash2" else DFlashDraftModel
    drafter, found = kind.from_pretrained(
        options.drafter, dtype=torch.float32, output_loading_info=True
    )
    assert not any(found.values()), found

    rows, rounds, gaps = options.data.read_bytes().splitlines()[-options.prompts :], [], []
    for row in rows:
        messages = [{"role": "user", "content": orjson.loads(row)["question"]}]
        prompt = tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, return_tensors="pt"
        )["input_ids"]
        with mock.patch.object(torch.cuda, "synchronize"):
            stats = dflash_generate(
                drafter,
                target,
                prompt,
                128,
                stop_tokens(target.generation_config.eos_token_id, tokenizer),
                return_stats=True,
            )
        rounds += stats.acceptance_lengths
        if options.eval:
            gaps.append(check(drafter, saved, target, stats.output_ids.clone(), prompt.shape[1]))
    theirs = sum(rounds) / len(rounds)
    print(f"dflash: acceptance length {theirs:.4f} on {len(rows)} prompts", flush=True)
    if options.eval:
        print(
            f"dflash: outputs equal plain greedy decoding; logits within {max(gaps):.1e} of ours",
            flush=True,
        )
        assert max(gaps) < 1e-3
        with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
            Path(file.name).write_bytes(b"\n".join(rows))
            ours = evaluate(
                load_config(flags=values | {"data.paths": [file.name]}), options.drafter
            )
        print(f"eval: {ours}")
        assert abs(ours.acceptance_length / theirs - 1) < 0.02


if __name__ == "__main__":
    main()
