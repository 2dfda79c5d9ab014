"""Drafters on the hub: which one is published for a base model, and how one is fetched."""

import functools
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from asyncdflash.errors import InputError, first_line

Shape = tuple[str, int, int]  # a text model's family, layers and width

_WEIGHTS = "model*.safetensors"
_PATIENCE_SECONDS = 10


class Published(NamedTuple):
    """A base model's name without its owner, its drafter, and the shape that tells it unnamed."""

    base: str
    drafter: str
    shape: Shape | None = None


# From the pages of z-lab's dflash and of Red Hat's speculators. Of the models that share a shape,
# the first is taken for a target that names none.
TABLE = (
    Published("Qwen3-4B", "z-lab/Qwen3-4B-DFlash-b16", ("qwen3", 36, 2560)),
    Published("Qwen3-8B", "z-lab/Qwen3-8B-DFlash-b16", ("qwen3", 36, 4096)),
    Published("Qwen3-30B-A3B", "RedHatAI/Qwen3-30B-A3B-speculator.dflash", ("qwen3_moe", 48, 2048)),
    Published(
        "Qwen3-30B-A3B-Instruct-2507", "RedHatAI/Qwen3-30B-A3B-Instruct-2507-speculator.dflash"
    ),
    Published("Qwen3-Coder-30B-A3B", "z-lab/Qwen3-Coder-30B-A3B-DFlash"),
    Published("Qwen3-Coder-Next", "z-lab/Qwen3-Coder-Next-DFlash", ("qwen3_next", 48, 2048)),
    Published("Qwen3.5-4B", "z-lab/Qwen3.5-4B-DFlash", ("qwen3_5", 32, 2560)),
    Published("Qwen3.5-9B", "z-lab/Qwen3.5-9B-DFlash", ("qwen3_5", 32, 4096)),
    Published("Qwen3.5-27B", "z-lab/Qwen3.5-27B-DFlash", ("qwen3_5", 64, 5120)),
    Published("Qwen3.6-27B", "z-lab/Qwen3.6-27B-DFlash"),
    Published("Qwen3.8-27B", "z-lab/Qwen3.8-27B-DFlash2"),
    Published("Qwen3.5-35B-A3B", "z-lab/Qwen3.5-35B-A3B-DFlash", ("qwen3_5_moe", 40, 2048)),
    Published("Qwen3.6-35B-A3B", "z-lab/Qwen3.6-35B-A3B-DFlash"),
    Published("Qwen3.5-122B-A10B", "z-lab/Qwen3.5-122B-A10B-DFlash", ("qwen3_5_moe", 48, 3072)),
    Published("Llama-3.1-8B", "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat", ("llama", 32, 4096)),
    Published("gpt-oss-20b", "z-lab/gpt-oss-20b-DFlash", ("gpt_oss", 24, 2880)),
    Published("gpt-oss-120b", "z-lab/gpt-oss-120b-DFlash", ("gpt_oss", 36, 2880)),
    Published("gemma-4-31B", "z-lab/gemma-4-31B-it-DFlash", ("gemma4", 60, 5376)),
    Published("Muse-Glimmer-30B", "z-lab/Muse-Glimmer-30B-DFlash2"),
    Published("Kimi-K2.5", "z-lab/Kimi-K2.5-DFlash"),
    Published("Kimi-K3", "RedHatAI/Kimi-K3-speculator.dspark"),
    Published("GLM-5.2", "RedHatAI/GLM-5.2-speculator.dspark"),
    Published("Mistral-Small-4-119B", "RedHatAI/Mistral-Small-4-119B-2603.dflash"),
)


def published_for(names: Sequence[str], shape: Shape) -> str | None:
    """The drafter of the first of these names that holds a base model's, or else of the shape."""
    longest_first = sorted(TABLE, key=lambda one: -len(one.base))
    named = (
        one
        for name in names
        for one in longest_first
        if re.search(rf"(?<![a-z\d]){re.escape(one.base)}(?![a-z\d])", name, re.IGNORECASE)
    )
    found = next(named, None) or next((one for one in TABLE if one.shape == shape), None)
    return found.drafter if found else None


@functools.cache
def hub_entry(name: str, anonymous: bool) -> Any:
    """What the hub says about `OWNER/NAME[@REVISION]`, or None if it does not answer."""
    from huggingface_hub import HfApi

    repository, _, revision = name.partition("@")
    with suppress(Exception):  # The library passes on its HTTP client's errors.
        hub = HfApi(token=False if anonymous else None)
        return hub.model_info(repository, revision=revision or None, timeout=_PATIENCE_SECONDS)
    return None


def download(name: str, anonymous: bool = False, weights: bool = True) -> Path:
    """The folder of `OWNER/NAME[@REVISION]` in the hub's cache, which is named after its commit.

    An `anonymous` request carries no token. If the hub does not answer it, the drafter counts as
    there only if its weights are, so that a plan never takes one that the run cannot have.
    """
    from huggingface_hub import snapshot_download

    missing = f"there is no drafter at {name}"
    if name.count("/") != 1 or name.startswith((".", "/")) or Path(name).parent.is_dir():
        raise InputError(f"{missing}; name the folder that holds its config.json")
    repository, _, revision = name.partition("@")
    offline = anonymous and not hub_entry(name, anonymous)
    try:
        folder = snapshot_download(
            repository,
            revision=revision or None,
            allow_patterns=["config.json", *[_WEIGHTS] * (weights or offline)],
            token=False if anonymous else None,
            local_files_only=offline,
        )
        if not offline or any(Path(folder).glob(_WEIGHTS)):
            return Path(folder)
    except Exception as error:
        if not offline:
            why = first_line(error)
            raise InputError(f"{missing}, as a folder or on the hub ({why})") from error
    raise InputError("the hub does not give it, and it has not been downloaded")
