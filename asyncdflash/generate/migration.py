"""This module moves the answers that earlier releases saved into the journal.

Those kept a hidden folder beside the file. Its `state.json` has the settings, and the size and
CRC-32 of the file's settled rows. Its `journal` has lines of `{"<request's key> <digest>": reply}`
and `{"<offset> row": CRC-32}`. Format 1 had no digests, and dropped the replies of settled rows.

The folder goes only once the journal has all that it held, so an interruption only repeats this.
"""

import hashlib
import logging
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.read.conversation import Conversation, Message
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.store.tokenise import content_key
from asyncdflash.errors import InputError
from asyncdflash.files import expanded, read_stored
from asyncdflash.generate.dialogue import MAX_PROMPT_TOKENS, Dialogue, Request, Seen, is_empty
from asyncdflash.generate.endpoint import same_name
from asyncdflash.generate.journal import (
    ALIAS,
    WEIGHTS,
    Author,
    Journal,
    Key,
    alias_of,
    checksum_of,
    model_name,
)
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.sampling import OFF

log = logging.getLogger(__name__)

_MODEL_FILES = ("*config.json", "tokenizer*", "chat_template*", "*.safetensors", "*.bin")
_CURE = "run the command once as it was then, which keeps its answers, or choose another --out"


def migrate(config: Config, journal: Journal) -> None:
    """If an earlier release began the journal's file, take over all that it saved."""
    folder = journal.out.parent / f".{journal.out.name}.generate"
    if not (folder / "state.json").exists():
        return
    state = read_stored(folder / "state.json", 2, "settings", "size", "checksum", "finished")
    with FileLock(folder / "lock", timeout=0):
        if journal.out.exists():  # To delete the file was those releases' way to start again.
            _take_over(config, journal, state, folder)
        for name in ("journal", "next", "lock", "state.json"):
            (folder / name).unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()


def _take_over(config: Config, journal: Journal, state: dict[str, Any], folder: Path) -> None:
    out, settings, entries = journal.out, state["settings"], _entries(folder / "journal")
    defaults = {"max_new_tokens": settings["generate.max_new_tokens"]}
    if "generate.min_p" not in settings:  # Format 1 took no sampling from the target's files.
        off = {"top_p": 1.0} if settings[ALIAS] else OFF
        if settings[ALIAS]:
            settings["generate.top_k"] = settings["generate.top_k"] or None
        settings = {f"generate.{key}": value for key, value in off.items()} | settings
        defaults |= off
    journal.note(defaults=defaults)
    if state["format"] == 1 or state["undigested_data"]:
        entries = chain(_of_format_1(config, out, state, folder), entries)
    author, copies, vouched = _author(config, out, settings, state), Counter[str](), set()
    packed = [(name, orjson.dumps(reply)) for name, reply in entries]  # which saves memory
    for name, text in sorted(packed, key=lambda one: one[0].partition(".")[0].rjust(20)):
        (key, _, digest), reply = name.rpartition(" "), orjson.loads(text)
        row, _, turn = key.partition(".")
        if digest == "row":
            vouched.add(reply)
        elif row not in ("", "prompt"):
            limit = settings["generate.max_new_tokens"] if turn else MAX_PROMPT_TOKENS
            prompt = Key(None, digest, settings["data.thinking"], copies[digest], limit)
            copies[digest] += 1
            if not (settings[ALIAS] and is_empty(reply)):  # That was the server's trouble.
                journal.add(prompt, author, reply)
    if _is_unedited(out, state, vouched):
        journal.note(file=checksum_of(out), failed=len(state.get("failed", ())))
    journal.sync()


def _entries(path: Path) -> Iterator[tuple[str, Any]]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        for line in file:
            with suppress(ValueError):  # A kill tore it.
                yield from orjson.loads(line).items()


def _author(config: Config, out: Path, settings: dict[str, Any], state: dict[str, Any]) -> Author:
    chosen = [f"generate.{key}" for key in OFF if settings.get(f"generate.{key}") is not None]
    facts = {key: settings[key] for key in ("seed", "generate.temperature", *chosen)}
    if served := settings[ALIAS]:  # It is the target's name, unless that key was set.
        if alias_of(config) and same_name(served, alias_of(config)):
            return Author(model_name(config), facts | {ALIAS: alias_of(config)}, chosen)
        # No release read the name in a reply, so these hold whichever the user must now give.
        return Author(served, facts, chosen)
    name, weights = settings["target.model"], state.get("weights")
    if name.startswith("sha256:") and not weights:
        if name != _folder_key(expanded(config.target.model)):
            raise InputError(f"release 0.1.0 began {out} with another target.model; {_CURE}")
        weights = weights_checksum(config)
    return Author(name, facts | ({WEIGHTS: weights} if weights else {}), chosen)


def _folder_key(folder: Path) -> str:
    """Return the hash of samples of a target's files, by which format 1 knew it."""
    digest = hashlib.sha256()
    for path in sorted({p for name in _MODEL_FILES for p in folder.glob(name) if p.is_file()}):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode())
        with path.open("rb") as file:
            for start in range(0, size, max(size // 64, 1 << 16)):
                file.seek(start)
                digest.update(file.read(1 << 16))
    return f"sha256:{digest.hexdigest()}"


def _of_format_1(
    config: Config, out: Path, state: dict[str, Any], folder: Path
) -> Iterator[tuple[str, Message]]:
    """Go through the data again, to find the prompt of each answer in the file or the journal."""
    settings, content, paths = state["settings"], out.read_bytes(), config.data.paths
    base = state if state["format"] == 1 else state["base"]
    key = paths and content_key(DataConfig(paths=paths))
    if key and f"sha256:{key}" != (state.get("undigested_data") or settings["data.paths"]):
        raise InputError(f"release 0.1.0 began {out} with other data.paths; {_CURE}")
    if zlib.crc32(content[: base["size"]]) != base["checksum"]:
        raise InputError(f"{out} has changed since release 0.1.0 wrote it; choose another --out")
    given = {name: settings[f"data.{name}"] for name in ("limit", "columns", "skip_malformed")}
    data = DataConfig(paths=paths, answer_last=False, learn_once=False, **given)
    counts = Counts()
    read = enumerate(read_conversations(data, counts) if paths else ())
    dialogues = [Dialogue(str(n), one, settings["data.regenerate"]) for n, one in read]
    rows = [orjson.loads(line) for line in content[: base["size"]].splitlines()]
    settled: dict[str, list[Message]] = defaultdict(list)  # by the digest of what comes before
    for row in rows:
        for turn, message in enumerate(messages := row.get("messages", [])):
            settled[Request("", "", messages[:turn], row.get("tools")).digest].append(message)
    numbered = dict(_entries(folder / "journal"))
    # That release skipped other rows than we do, and a data set on the hub may have changed.
    if numbered and (data.skip_malformed or counts.skipped or key is None):
        log.warning("%s: its last answers are asked for again, as its rows may have moved", out)
        numbered = {}
    for number, row in enumerate(rows[len(rows) - base["counts"].get("invented", 0) :]):
        numbered[f"prompt {number}"] = row["messages"][0]
    for key, reply in numbered.items():
        if key.removeprefix("prompt ").isdigit() and reply:
            yield f"{key} {Request(key, '', []).digest}", reply
            asked = [{"role": "user", "content": Seen().admit(reply) or ""}]
            dialogues.append(Dialogue(key, Conversation(asked, ""), regenerate=True))
    for dialogue in dialogues:
        while not dialogue.finished:
            written = settled[(request := dialogue.request()).digest]
            if reply := written.pop(0) if written else numbered.get(request.key):
                yield f"{request.key} {request.digest}", reply
            dialogue.accept(reply)


def _is_unedited(out: Path, state: dict[str, Any], vouched: set[int]) -> bool:
    """Tell whether the file is as it was written. Format 1 did not vouch for unsettled rows."""
    with out.open("rb") as file:
        checksum = 0
        while file.tell() < state["size"] and (line := file.readline()):
            checksum = zlib.crc32(line, checksum)
        later = (line for line in file if line.endswith(b"\n") or state["finished"])
        unchecked = state["format"] == 1 and not state["finished"]
        return checksum == state["checksum"] and (
            unchecked or all(zlib.crc32(line) in vouched for line in later)
        )
