"""Runs that earlier releases stored. No other module knows how a run used to be kept.

Format 1 of `run.json` is release 0.1.0's, and the others are later ones'. Checkpoints are alike.
Any reader gets the record `upgraded`. `train` then has it `completed` from the data, and stores it
with one rename, under the folder's lock. So a migration that is cut short has changed nothing.
"""

import hashlib
import logging
import re
import struct
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import orjson

from asyncdflash.config import Config, DataConfig, TargetConfig, known_keys
from asyncdflash.data.chat.template import ChatTemplate
from asyncdflash.data.read.sources import find_sources
from asyncdflash.data.store.file import TokenStore, description
from asyncdflash.data.store.tokenise import content_key, digest
from asyncdflash.model.target.checksum import tensors_in
from asyncdflash.model.target.pretrained import weight_files
from asyncdflash.progress import phase
from asyncdflash_cache import Cache

log = logging.getLogger(__name__)

ANSWERS_FOLDER = ".answers.jsonl.generate"  # where the releases kept a run's journal
_OLD = "migrating"  # the key of what `upgraded` leaves for `completed`
_WEIGHTS = "target.model: weights"
# Release 0.1.0 had none of the keys in these two tables, and did what their values say.
_FIRST_IDENTITY = {
    "train.objective": "ce",
    "train.muon_rows": None,
    "train.first_block_size": None,
    "serve.temperature": 0.0,
    "data.weights": None,
}
_FIRST_DEFAULTS = {"answer_last": False, "learn_once": False}
_ATTENTION = {
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "head_dim": "head_dim",
}
# These choose what is learned. The other data.* keys may be needed now to read the same rows.
_CHOICES = ("limit", "thinking", "answer_last", "learn_once")
_WORKED_OUT = re.compile(
    r"workers\.(targets|drafters|processes)|compile\.target|target\.dtype|data\.(holdout|regenerate)"
    r"|train\.(lr|vocabulary|optimizer|muon_rows|first_block_size|step_tokens|micro_tokens"
    r"|checkpoint_activations|keep_features_gb)"
)
_PLAIN_PAIRS = [("prompt", "response"), ("prompt", "completion"), ("question", "answer")]


def upgraded(stored: dict[str, Any], run: Path) -> Any:
    """A run's record in today's format, as far as its folder alone can tell."""
    version = stored.pop("format")
    if version < 3:
        stored = _with_inputs(stored, version, run)
    if version < 4:
        stored = _with_recipe(stored, run)
    return stored | {"decided": {"engine": "transformers"} | stored["decided"]}


def _with_recipe(stored: dict[str, Any], run: Path) -> dict[str, Any]:
    """Spell out what a run did without a key, since today's defaults would do otherwise."""
    identity, config = stored["identity"], _read(run / "config.toml")
    saved = (_read(path).get("drafter") for path in run.glob("checkpoints/step-*/checkpoint.json"))
    drafter = next(filter(None, saved), None) or _read(run / "drafter/config.json")
    like = {} if identity["drafter.init"] else identity["target.model"]
    was = {f"drafter.{k}": drafter.get(name, like.get(k)) for k, name in _ATTENTION.items()} | {
        "drafter.causal": False,
        "data.images": False,
        "train.lr_hold": 0.0,
        "train.first_block_size": identity.get("drafter.block_size"),
        "train.muon_rows": 10**9 if identity.get("train.optimizer") == "muon" else None,
    }
    identity = identity | {key: value for key, value in was.items() if not identity.get(key)}
    origin = {"source": config.get("drafter", {}).get("init") or str(run), "config": drafter}
    decided: dict[str, Any] = {
        "origin": origin if identity["drafter.init"] and drafter else None,
        "answers": None,
        "keep_features_gb": config.get("train", {}).get("keep_features_gb"),
        "legs": [],
        "seconds": 0.0,
    }
    return stored | {"identity": identity, "decided": decided, "asked": _asked(config)}


def _asked(config: dict[str, Any]) -> list[str]:
    """The keys of a stored config that its user may have set, which the releases did not note."""
    keys = ["seed"] * ("seed" in config)
    for key, default in Config().values_of(known_keys()).items():
        section, _, name = key.partition(".")
        if name and config.get(section, {}).get(name, default) != default:
            keys += [] if _WORKED_OUT.fullmatch(key) else [key]
    return keys


def _with_inputs(stored: dict[str, Any], version: int, run: Path) -> dict[str, Any]:
    """Add what the first two formats left to other files."""
    identity, defaults = dict(stored["identity"]), {}
    if version == 1:
        identity, defaults = _FIRST_IDENTITY | identity, _FIRST_DEFAULTS
    sampled = identity.pop(_WEIGHTS, None)
    if checksum := identity.pop("target.model: all weights", None):
        identity[_WEIGHTS], sampled = checksum, None
    config = _read(run / "config.toml")
    data, generate = config.get("data", {}), config.get("generate", {})
    state = _read(run / ANSWERS_FOLDER / "state.json")
    if (run / "answers.jsonl").exists() and config:
        kept = {f"generate.{key}": generate.get(key) for key in ("max_new_tokens", "temperature")}
        identity["answers"] = kept | {"data.limit": data.get("limit")}
    elif length := state.get("settings", {}).get("generate.max_new_tokens"):
        identity["answers"] = {"generate.max_new_tokens": length}
    files = state.get("settings", {}).get("data.paths")
    return stored | {
        "served": stored.get("served", {}) | {"model": stored["target"]},
        "identity": identity,
        "defaults": defaults,
        "files": files and files.removeprefix("sha256:"),
        "held_out": None,
        "answers": state.get("counts", {}),
        _OLD: {"format": version, "sampled": sampled, "data": data | defaults},
    }


@dataclass(frozen=True)
class Reading:
    """A run's data, as it is read today."""

    data: DataConfig
    generated: bool  # whether it is the run's own answers
    template: ChatTemplate
    store: TokenStore


def completed(record: Mapping[str, Any], run: Path, config: Config, now: Reading) -> Any:
    """The record with its held-out rows, and with today's tokens if only the reading has changed.

    If the data itself has changed, the record keeps the old tokens' digest, and so refuses it.
    """
    record = dict(record)
    if not (old := record.pop(_OLD, None)):
        return record
    identity = record["identity"] = dict(record["identity"])
    if old["sampled"] and old["sampled"] != sampled_weights(config.target):
        identity[_WEIGHTS] = old["sampled"]
    if now.store.digest.startswith(before := identity["data.paths"]["content"]):
        if old["format"] == 1:  # It held out its last rows. Format 2 chose as a new run does.
            count = now.store.counts.conversations
            rows = [*range(count - identity["data.holdout"], count)]
            record["held_out"] = {"measured": rows, "withheld": rows}
        return record

    given = DataConfig.model_construct(**old["data"])
    if any(getattr(given, key) != getattr(config.data, key) for key in _CHOICES):
        return record
    if stores := _stores_of(before, Cache(config.cache.folder).tokens):
        if not {path.stem for path in stores} & _store_names(given, now):
            log.warning("the data's files, or the tokenizer, are not those that made %s", stores[0])
            return record
    elif _is_plain(now, old["format"]):
        return record
    if prompts := _read(run / "holdout.json").get("prompts"):
        if not (rows_now := _find_again(prompts, now)):
            return record
        record["held_out"] = rows_now
    identity["data.paths"] = {"content": now.store.digest[:16], "size": len(now.store)}
    log.warning(
        "the release that began this run read some rows of its data differently. The run goes on "
        "with the corrected tokens, and keeps its weights, its settings and its held-out prompts"
    )
    return record


def sampled_weights(target: TargetConfig) -> str:
    """A hash of the start of every tensor, which is all that release 0.1.0 kept of its target."""
    samples = {}
    for path in weight_files(target):
        size = path.stat().st_size
        evenly = {f"{path.name}:{i}": (size * i // 1024, size) for i in range(1024)}
        for name, file, length in tensors_in(path, evenly):
            samples[name] = hashlib.sha256(file.read(min(4096, length))).hexdigest()
    return hashlib.sha256(orjson.dumps(samples, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]


def _read(path: Path) -> dict[str, Any]:
    """The values in a JSON or TOML file, or none if it is missing or damaged."""
    try:
        return (tomllib.loads if path.suffix == ".toml" else orjson.loads)(path.read_text("utf-8"))
    except (OSError, ValueError):
        return {}


# The releases kept no checksum of the data's files in a run. But they named each token store after
# one, so a store that is still in the cache tells whether the files have changed.


def _stores_of(tokens: str, folder: Path) -> list[Path]:
    """The cache's stores whose tokens have this digest."""
    found = []
    for path in sorted(folder.glob("*.tokens")):
        with suppress(OSError, ValueError, struct.error), path.open("rb") as file:
            if description(file)["digest"].startswith(tokens):
                found.append(path)
    return found


def _store_names(given: DataConfig, now: Reading) -> set[str]:
    """What either release would call the store of today's files, under the run's first settings."""
    data = now.data.changed(skip_malformed=False) if now.generated else given
    data = data.changed(paths=now.data.paths)
    content, entries = content_key(data), find_sources(data.paths).entries
    rules = [data.answer_last, data.learn_once, data.unpack_json, now.generated]
    keys = [(1, content)] + [
        (3, digest([content, entries, rules, [first, now.template.vocabulary.size], 1]))
        for first in (False, True)
    ]
    rest = now.template.fingerprint, now.data.max_length, data.skip_malformed
    return {digest([*key, *rest])[:32] for key in keys}


def _is_plain(now: Reading, version: int) -> bool:
    """Whether the data is so simple that every release has made the same tokens of it."""
    data, openings = now.data, set()
    with_tools = "tool" in str(now.template.tokenizer.chat_template)
    if data.thinking is not None or data.columns or (version == 1 and with_tools):
        return False
    for source in find_sources(data.paths).found:
        if not (isinstance(source, Path) and source.suffix == ".jsonl"):
            return False
        with source.open("rb") as file:
            for turns in map(_plain_turns, filter(bytes.strip, file)):
                # A row that opens as another does may be a later state of the same chat.
                if not turns or (data.learn_once and hash(turns[:2]) in openings):
                    return False
                openings.add(hash(turns[:2]))
    return True


def _plain_turns(line: bytes) -> tuple[str, ...] | None:
    """A row's questions and answers, if it holds nothing else but a system prompt."""
    with suppress(ValueError, TypeError, KeyError, AttributeError, IndexError):
        row = orjson.loads(line)
        turns = next(([row[a], row[b]] for a, b in _PLAIN_PAIRS if row.keys() == {a, b}), None)
        if row.keys() == {"messages"}:
            chat = row["messages"][row["messages"][0]["role"] == "system" :]
            roles = ["user", "assistant"] * (len(chat) // 2)
            if [one["role"] for one in chat] == roles and all(len(one) == 2 for one in chat):
                turns = [one["content"] for one in chat]
        if turns and all(isinstance(turn, str) and "</" not in turn for turn in turns):
            return tuple(turns)
    return None


def _find_again(prompts: list[list[int]], now: Reading) -> dict[str, list[int]] | None:
    """Today's rows for the held-out prompts, or None if most of those are no longer in the data.

    A corrected prompt has lost or gained a part, so each goes to the row with the most like words.
    """
    store, decode = now.store, now.template.tokenizer.decode
    frame = _words(decode(now.template.prompt([{"role": "user", "content": "."}])))
    wanted = [_words(decode(prompt)) - frame for prompt in prompts]
    best = [(-1.0, False, 0)] * len(prompts)
    for number, tokens in _openings(store):
        words = _words(decode(tokens)) - frame
        for at, old in enumerate(wanted):
            shared = len(words & old)
            likeness = 2.0 if tokens == prompts[at] else shared / (len(words | old) or 1)
            best[at] = max(best[at], (likeness, 2 * shared >= min(len(words), len(old)), number))
    measured = [*dict.fromkeys(number for *_, number in best)]
    keys = set(store.keys[measured].tolist())
    count = store.counts.conversations
    withheld = [number for number, key in enumerate(store.keys[:count].tolist()) if key in keys]
    if 2 * sum(found for _, found, _ in best) < len(best) or len(withheld) == count:
        return None
    return {"measured": measured, "withheld": withheld}


def _openings(store: TokenStore) -> Iterator[tuple[int, list[int]]]:
    """Each conversation's number, with its prompt as `holdout.json` would hold it."""
    with phase("finding the held-out prompts", store.counts.conversations, "rows") as progress:
        for number in range(store.counts.conversations):
            tokens, supervised = store[int(store.conversation.searchsorted(number))]
            start = int(supervised.argmax())
            yield number, tokens[: start if start > 1 else min(32, len(tokens) // 2)].tolist()
            if number % 1000 == 999:
                progress.advance(1000)


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
