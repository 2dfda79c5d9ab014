"""A drafter's model card, and the commands that serve it."""

import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.base.ownership import with_checksum
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.run.figures import NEW_TOKENS, Figures


def serving_commands(target: str, drafter: str, block_size: int) -> dict[str, str]:
    """The command that serves the drafter, for each server."""
    speculation = {"method": "dflash", "model": drafter, "num_speculative_tokens": block_size - 1}
    options = shlex.quote(orjson.dumps(speculation).decode())
    folder = shlex.quote(target) if Path(target).is_absolute() else "TARGET_FOLDER"
    target, drafter = shlex.quote(target), shlex.quote(drafter)
    return {
        "vLLM": f"vllm serve {target} --speculative-config {options}",
        "SGLang": f"python -m sglang.launch_server --model-path {target} "
        f"--speculative-algorithm DFLASH --speculative-draft-model-path {drafter} "
        f"--speculative-num-draft-tokens {block_size}",
        "llama.cpp": f"python convert_hf_to_gguf.py {drafter} --target-model-dir {folder} "
        "--outfile drafter.gguf && llama-server --model target.gguf --model-draft drafter.gguf "
        f"--spec-type draft-dflash --spec-draft-n-max {block_size - 1}",
    }


def model_card(
    target: str, spec: DrafterSpec, identity: Mapping[str, Any], step: int, figures: Figures
) -> str:
    """The README of the drafter that a run had after `step`."""
    measured = "Not measured at this step. Use `asyncdflash eval`."
    if figures.acceptance_length is not None:
        measured = (
            f"**{figures.acceptance_length:.2f}** tokens per verification, out of at most "
            f"{spec.block_size}, on {identity['data.holdout']} held-out prompts (greedy, up to "
            f"{NEW_TOKENS} new tokens, pooled)."
        )
        if beside := figures.comparisons():
            measured += f" Beside it: {', '.join(beside)}."
    measured = "\n\n".join([measured, *figures.findings])
    recipe = [
        f"| `{key}` | {value} |"
        for key, value in identity.items()
        if value is not None and not isinstance(value, dict)
    ]
    commands = [
        f"{server}:\n\n    {command}\n"
        for server, command in serving_commands(target, "DRAFTER_FOLDER", spec.block_size).items()
    ]
    base = [] if Path(target).is_absolute() else [f"base_model: {target}"]
    card = "\n".join(
        [
            *("---", *base, "tags: [dflash, speculative-decoding]", "---\n"),
            f"# A {spec.kind.title} drafter for `{target}`\n",
            f"Trained with asyncdflash for {step:,} steps. It drafts "
            f"{spec.block_size - 1} tokens at a time, and works only beside its target.\n",
            f"## Acceptance length\n\n{measured}\n",
            "## Serving\n",
            *commands,
            "`target.gguf` is the target, converted by the same script.\n",
            "## Recipe\n\n| Key | Value |\n|---|---|",
            *recipe,
            "",
        ]
    )
    return with_checksum(card)
