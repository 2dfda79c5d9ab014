"""`train --from`: a new run's config from an earlier run, with some of that run's prompts.

The rest is any warm start's work. It reuses the answers that are still the target's own.
"""

import heapq
import logging
import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.config import Config, DataConfig, load_config
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.data.read.images import shelved_files
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.sources import find_sources
from asyncdflash.data.store.prompts import NO_KEYS, USUAL_HOLDOUT, load_prompts, prompt_key
from asyncdflash.errors import InputError
from asyncdflash.files import expanded, mode_like, write_atomically
from asyncdflash.model.target.pretrained import with_images
from asyncdflash.model.target.source import locate
from asyncdflash.outputs.folder import RunFolder
from asyncdflash.progress import phase
from asyncdflash.training.dataset import answers_as_data

log = logging.getLogger(__name__)

_EARLIER_SHARE = 0.5  # old conversations for each new one; docs/evidence.md has what it keeps
_OF_THE_DATA = ("data.paths", "data.weights", "data.limit", "data.invent")
_OF_THE_WEIGHTS = ("target.model", "target.revision", "target.base", "target.base_revision")
# Neither trust nor a server that has the old weights carries over to a target of another name.
_OF_THE_NAME = ("target.trust_remote_code", "generate.endpoint", "generate.endpoint_model")


def refreshed(
    earlier: Path, out: Path, settings: Sequence[str], flags: Mapping[str, Any]
) -> Config:
    """The config of a run in `out` that goes on from the `earlier` one, with these changes.

    It has the keys that the user set for that run. Those that the run worked out are worked out
    anew, since the best values for a warm start on other data are not the same.
    """
    run, out, now = RunFolder(earlier), expanded(out), load_config(None, settings, flags)
    record = run.record()
    if out.resolve() == run.path.resolve():
        raise InputError(f"--out {out} is the run that --from names; pass another --out")
    if not (run.drafter / "config.json").is_file():
        raise InputError(f"--from: {run.path} has no drafter yet; finish that run first")
    before = load_config(run.config)
    keys = {key for key in record["asked"] if not key.startswith("drafter.")}
    keys = (keys | {*_OF_THE_DATA, *_OF_THE_WEIGHTS}) - {*_OF_THE_DATA * bool(now.data.paths)}
    if before.generate.temperature == before.serve.temperature:
        keys.discard("generate.temperature")  # It goes on following the other.
    if name := now.target.model:
        same = before.target.model in (name, str(expanded(name).absolute()))
        keys -= {*_OF_THE_WEIGHTS, *_OF_THE_NAME * (not same)}
    kept = before.values_of(keys) | {"drafter.init": str(run.drafter.absolute())}
    if length := record["identity"].get("answers", {}).get("generate.max_new_tokens"):
        kept["generate.max_new_tokens"] = length  # An answer that was cut holds only at its length.
    config = load_config(None, settings, flags, under=kept)
    locate(config.target)  # A mistyped name fails before anything is written.
    if not now.data.paths:
        return config
    mixed = _mixed(with_images(config).data, run, before, out)
    return config.changed(data=mixed.model_dump(include={"paths", "limit", "weights"}))


def _mixed(data: DataConfig, run: RunFolder, before: Config, out: Path) -> DataConfig:
    """The data with a file of the earlier run's conversations in front, which is written now."""
    keys = load_prompts(run.prompts)
    learned = {*(NO_KEYS if keys is None else keys).tolist()}
    with phase("choosing earlier prompts to mix in"):
        given = [*map(_key, read_conversations(data, None))]
        again = sum(key in learned for key in given)
        wanted = math.ceil(_EARLIER_SHARE * (len(given) + data.invent - again)) - again
        try:
            earlier = before.data.changed(images=data.images)
            chosen, files = _sample(run, earlier, {*given}, learned, max(0, wanted))
            if wanted > 0 and learned and learned.isdisjoint(map(_key, chosen)) and not again:
                raise InputError("its data files no longer hold them")
        except InputError as error:
            log.warning(
                "the prompts of %s cannot be mixed in (%s). If their traffic still matters, stop "
                "and add them with a further --data",
                *(run.path, error),
            )
            return data
    if not chosen:
        return data
    rows = (orjson.dumps(one.as_row(), option=orjson.OPT_APPEND_NEWLINE) for one in chosen)
    content = b"".join(rows)
    # It is named after its content, so it replaces nothing, and the same command resumes.
    path = out.absolute() / f"earlier-{zlib.crc32(content):08x}.jsonl"
    try:
        out.mkdir(parents=True, exist_ok=True)
        if not path.exists():
            write_atomically(
                path, content, mode_like(chain(files, shelved_files()), out), alone=False
            )
    except OSError as error:
        raise InputError(f"cannot write to {out} ({error.strerror}); pass another --out") from None
    log.info("mixing in %s conversations of %s", f"{len(chosen):,}", run.path)
    weight = sum(data.weights.values()) * len(chosen) / max(1, len(given) + data.invent)
    return data.changed(
        paths=[str(path), *data.paths],
        limit=data.limit and data.limit + len(chosen),
        weights=data.weights and {str(path): weight} | data.weights,
    )


def _sample(
    run: RunFolder, data: DataConfig, given: set[int], learned: set[int], count: int
) -> tuple[list[Conversation], list[Any]]:
    """A few conversations that the run held out, then `count` others, and the files they are from.

    The others are those with the highest hashes, so after many refreshes they are still an even
    sample of all the earlier runs' prompts.
    """
    shares, generated = data.shares, run.answers.exists()
    data = answers_as_data(run.answers, data) if generated else data.changed(regenerate=False)

    def rows(skipped: set[int]) -> Iterator[Conversation]:
        for one in read_conversations(data, None, generated):
            if _key(one) not in skipped and (not shares or shares[one.entry]):
                yield one

    held_out = heapq.nsmallest(USUAL_HOLDOUT, rows(given | learned), key=_key)
    others = heapq.nlargest(count, rows(given | {*map(_key, held_out)}), key=_key)
    return held_out + others, find_sources(data.paths).found


def _key(conversation: Conversation) -> int:
    """A row of token ids has no prompt until it is tokenised, so it stands for itself."""
    if conversation.pieces:
        return zlib.crc32(orjson.dumps(conversation.pieces.values))
    return prompt_key(conversation)
