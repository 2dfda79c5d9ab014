"""What is known of a drafter's training. This is the only part of `bench` that imports torch."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.base.errors import InputError
from asyncdflash.base.stored import read_stored
from asyncdflash.config import Config, TargetConfig, load_config
from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.prompts import load_prompts
from asyncdflash.generate.defaults import PENALTIES_OFF, generation_config, with_defaults
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.run.folder import RunFolder
from asyncdflash.run.history import read_entries, step_of
from asyncdflash.training import holdout

log = logging.getLogger(__name__)


@dataclass
class Trained:
    """A drafter's target and settings. What has a default is known only from its run."""

    target: str
    is_adapter: bool
    vocab_size: int
    drafted: int  # the most tokens that it drafts
    templates: list[ChatTemplate]  # those that it may have been trained with
    run: Path | None = None
    temperatures: list[float] = field(default_factory=list)  # the held-out figure's comes first
    penalties: dict[str, float] = field(default_factory=dict)
    prompts: set[int] = field(default_factory=set)  # the keys of those that it learned
    held_out: list[list[int]] = field(default_factory=list)  # prompts that it did not learn
    answers: list[list[int]] = field(default_factory=list)  # the target's greedy ones to those
    by_slot: list[float] = field(default_factory=list)  # its acceptance on those


def read_training(drafter: str, asked: TargetConfig) -> Trained:
    """Read a drafter's config, its target's tokenizer and, if it lies in a run, the run's files."""
    folder, spec, model = find_drafter(drafter)
    run = RunFolder(folder.resolve().parent)
    in_run = run.drafter == folder.resolve() and run.begun
    config = load_config(run.config) if in_run else Config()
    ours = orjson.loads((folder / "config.json").read_bytes()).get("asyncdflash", {})
    keys: dict[str, Any] = {key: ours.get(key) for key in ("revision", "base", "base_revision")}
    if not (asked.model or model):
        raise InputError(f"{drafter} does not record its target; pass --set target.model=MODEL")
    keys = {} if asked.model else keys | {"model": model}
    # A run's folder may be somebody else's, so only the command can trust a target's code.
    target = asked.model_copy(update=keys | asked.model_dump(exclude_defaults=True))
    tokenizer = load_tokenizer(target)
    switches = Dialect(tokenizer, None).has_thinking_switch
    modes = [config.data.thinking] if in_run or not switches else [None, True, False]
    templates = [ChatTemplate(tokenizer, mode) for mode in modes]
    trained = Trained(
        target.model, bool(ours.get("base")), spec.vocab_size, spec.drafted, templates
    )
    if ours:
        trained.temperatures = [ours.get("temperature", 0.0)]
    if in_run:
        trained.run = run.path
        trained.temperatures.append(config.generate.temperature)
        sampling = with_defaults(config.generate, generation_config(target) or {})
        trained.penalties = sampling.model_dump(include={*PENALTIES_OFF})
        if (learned := load_prompts(run.prompts)) is not None:
            trained.prompts = {*learned.tolist()}
    if in_run and config.data.holdout != 0 and run.holdout.exists():
        kept = read_stored(run.holdout, holdout.FORMAT, "prompts", "answers")
        trained.held_out = kept["prompts"]
        trained.answers = [] if kept.get("temperature") else kept["answers"]
        summary = run.finished()
        for entry in read_entries(run.metrics):
            if summary and entry.get("event") == "holdout" and step_of(entry) == summary.best_step:
                trained.by_slot = entry.get("by_slot") or []
    if not trained.answers:
        log.warning(
            "%s has no greedy answers to held-out prompts beside it, so `bench` cannot tell "
            "whether the server has the target's weights%s",
            drafter,
            "" if trained.held_out else ", nor whether the traffic is like the training data",
        )
    return trained
