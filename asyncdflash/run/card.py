"""A drafter's model card."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from asyncdflash.base.files import as_text
from asyncdflash.base.ownership import with_checksum
from asyncdflash.model.drafter.spec import DrafterSpec
from asyncdflash.model.target.served import Served
from asyncdflash.run.bench import gain_in_words
from asyncdflash.run.figures import NEW_TOKENS, Figures, sampling_in_words
from asyncdflash.run.serving import serving_commands


def model_card(
    served: Served,
    spec: DrafterSpec,
    identity: Mapping[str, Any],
    step: int,
    figures: Figures,
    sampling: Mapping[str, float],
) -> str:
    """The README of the drafter that a run had after `step`. `sampling` is that of the figures."""
    measured = "Not measured at this step. Use `asyncdflash eval`."
    temperature = identity.get("serve.temperature", 0.0)
    if figures.acceptance_length is not None:
        measured = (
            f"**{figures.acceptance_length:.2f}** tokens per verification, out of at most "
            f"{spec.drafted + 1}, on {identity['data.holdout']} held-out prompts "
            f"({sampling_in_words(temperature, sampling)}, up to "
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
        for server, command in serving_commands(served, "DRAFTER_FOLDER", spec, temperature).items()
    ]
    target = served.model
    base = [] if Path(target).is_absolute() else [f"base_model: {target}"]
    card = "\n".join(
        [
            *("---", *base, "tags: [dflash, speculative-decoding]", "---\n"),
            f"# A {spec.kind.title} drafter for `{target}`\n",
            f"Trained with asyncdflash for {step:,} steps. It drafts "
            f"{spec.drafted} tokens at a time, and works only beside its target.\n",
            f"## Acceptance length\n\n{measured}\n",
            f"## Serving\n\n{gain_in_words(None)}\n",
            *commands,
            "`target.gguf` is the target, as llama.cpp's `convert_hf_to_gguf.py` writes it.\n",
            "## Recipe\n\n| Key | Value |\n|---|---|",
            *recipe,
            "",
        ]
    )
    return with_checksum(as_text(card))
