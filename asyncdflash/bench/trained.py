"""What is known of a drafter's training. It imports torch, which `bench` otherwise does not."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from asyncdflash.config import Config, GenerateConfig, load_config
from asyncdflash.data.chat.dialect import Dialect
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.store.prompts import load_prompts
from asyncdflash.generate.defaults import generation_config, with_defaults
from asyncdflash.model.drafter.folder import find_drafter
from asyncdflash.model.target.pretrained import load_tokenizer
from asyncdflash.run.history import read_entries, step_of
from asyncdflash.run.origin import as_trained, run_of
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
    sampling: GenerateConfig  # training's, but for what the command sets
    run: Path | None = None
    temperatures: list[float] = field(default_factory=list)  # the held-out figure's comes first
    prompts: set[int] = field(default_factory=set)  # the keys of those that it learned
    held_out: list[list[int]] = field(default_factory=list)  # prompts that it did not learn
    answers: list[list[int]] = field(default_factory=list)  # plain greedy ones, to the first few
    by_slot: list[float] = field(default_factory=list)  # its acceptance on the held-out prompts
    held_out_sampling: tuple[float, dict[str, float]] | None = None  # that it was measured with


def read_training(drafter: str, asked: Config) -> Trained:
    """Read a drafter's config, its target's tokenizer and, if it lies in a run, the run's files."""
    folder, spec, _ = find_drafter(drafter)
    run, config = run_of(folder), as_trained(folder, asked)
    ours = orjson.loads((folder / "config.json").read_bytes()).get("asyncdflash", {})
    own = as_trained(folder, Config(target=asked.target))
    tokenizer = load_tokenizer(config.target)
    known = run or own.data.thinking is not None or not Dialect(tokenizer, None).has_thinking_switch
    modes = [own.data.thinking] if known else [None, True, False]
    trained = Trained(
        target=config.target.model,
        is_adapter=bool(ours.get("base")),
        vocab_size=spec.vocab_size,
        drafted=spec.drafted,
        templates=[ChatTemplate(tokenizer, mode) for mode in modes],
        sampling=with_defaults(config.generate, generation_config(config.target) or {}),
        temperatures=[own.generate.temperature] if ours else [],
    )
    if run:
        trained.run = run.path
        trained.temperatures.append(load_config(run.config).generate.temperature)
        if (learned := load_prompts(run.prompts)) is not None:
            trained.prompts = {*learned.tolist()}
    if run and (kept := holdout.read_kept(run.holdout)):
        temperature, others = kept.get("temperature", 0.0), kept.get("sampling", {})
        trained.held_out = kept["prompts"]
        trained.held_out_sampling = temperature, others
        trained.answers = kept.get("plain", [] if temperature else kept["answers"])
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
