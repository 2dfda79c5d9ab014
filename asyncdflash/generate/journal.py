"""The journal beside a file of answers keeps every answer, under its prompt and its author.

An author is a model with its sampling. The engine, the dtype, the devices and the batches are no
part of one, as they change only rounding.

The journal only grows, by a line of JSON at a time. After its heading, a line is one of these:

- An `author`, with the short name that later lines know it `by`.
- A `reply`, with its author and its `key`.
- The checksum of a `file` that was made from it, and which may therefore be replaced.
- `defaults` that its answers began under, for sampling settings that the user leaves unset.

A line that a kill or a power cut has spoiled is passed over, and its answer is asked for again.
"""

import fcntl
import hashlib
import logging
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import date
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import orjson

from asyncdflash.config import Config
from asyncdflash.data.read.conversation import WRITTEN, Message, with_ids
from asyncdflash.errors import InputError, RunError
from asyncdflash.files import as_text, expanded, require_format, restrict
from asyncdflash.generate.endpoint import is_name_for, same_name
from asyncdflash.generate.prompts import Prompter
from asyncdflash.model.target.sampling import FILTERS_OFF, OFF

log = logging.getLogger(__name__)

WEIGHTS, ALIAS = "weights", "generate.endpoint_model"
_ONLY_IF_SAMPLED = {"seed", *(f"generate.{key}" for key in FILTERS_OFF)}

FORMAT = 3
_HEADING = b'{"journal":"asyncdflash",'


@dataclass(frozen=True)
class Author:
    """An author has the facts that are known. A server without the target's files leaves gaps."""

    name: str  # the model's, which stands in for its weights where those are not known
    facts: dict[str, Any]
    chosen: list[str]  # the facts that the user set, and which a gap therefore does not match

    def differences(self, saved: "Author", inventing: bool = False) -> list[str]:
        """Name what keeps the answers of a `saved` author from being this one's, if anything.

        Made-up prompts have a sampling of their own, so only the model and the seed count for them.
        """
        keys = self.facts.keys() & saved.facts.keys() | {*self.chosen, *saved.chosen}
        if inventing:
            keys &= {WEIGHTS, ALIAS, "seed"}
        elif not self.facts["generate.temperature"]:
            keys -= _ONLY_IF_SAMPLED
        found = [key for key in sorted(keys) if self.facts.get(key) != saved.facts.get(key)]
        if WEIGHTS not in keys and not same_name(self.name, saved.name):
            found.append("target.model")
        return found


def author_of(config: Config, prompter: Prompter | None, weights: Callable[[], str]) -> Author:
    """Describe who answers under this config. There is no `prompter` without the target's files."""
    options, name = config.generate, model_name(config)
    sampling = prompter.sampling if prompter else options
    values = sampling.model_dump(include={"temperature", *OFF}, exclude_none=True)
    facts = {"seed": config.seed} | {f"generate.{key}": value for key, value in values.items()}
    if prompter:
        rope = [prompter.target.rope.get(key) for key in ("rope_type", "rope_theta", "factor")]
        facts |= {"stop tokens": prompter.stop, "RoPE": rope}
    if not options.endpoint:
        facts[WEIGHTS] = weights()
    else:
        facts[ALIAS] = alias_of(config)
        if config.target.model and expanded(config.target.model).is_dir():
            with suppress(InputError):  # A server needs none of the target's files.
                facts[WEIGHTS] = weights()
    chosen = [f"generate.{key}" for key in OFF if getattr(options, key) is not None]
    return Author(name, facts, chosen)


def model_name(config: Config) -> str:
    """Return the target's name, or the server's for it if that is the only one."""
    return as_text(config.target.model or config.generate.endpoint_model)


def alias_of(config: Config) -> str:
    """Return the server's name for the model, or nothing if that is the target's own."""
    alias = as_text(config.generate.endpoint_model or model_name(config))
    return "" if is_name_for(alias, model_name(config)) else os.path.normpath(alias)


class Key(NamedTuple):
    """A key says which prompt an answer is for."""

    tokens: str | None  # a hash of the prompt's tokens, if the target's tokenizer is here
    chat: str  # a hash of the messages, which with `thinking` stands in for the tokens otherwise
    thinking: bool | None
    copy: int  # how many earlier rows have the same prompt, since each gets its own sample
    limit: int  # on the answer's tokens


class Journal:
    """A journal is an open file, of which only an index is held in memory."""

    def __init__(self, out: Path, file: BinaryIO) -> None:
        self.out, self.path, self._file = out, journal_of(out), file
        self.authors: dict[str, Author] = {}
        self.failed = 0  # rows that the newest file lacks
        self.defaults: dict[str, Any] = {}
        self.files: set[str] = set()  # the checksums of those that were made from it
        self._offsets: dict[tuple[str, int], list[int]] = {}  # of replies, by a hash and a copy
        self.began = self._read_heading()
        line, offset = b"\n", file.tell()
        for line in file:
            with suppress(ValueError, TypeError, KeyError):
                self._index(orjson.loads(line), offset)
            offset += len(line)
        if not line.endswith(b"\n") and file.writable():
            file.write(b"\n")

    @property
    def is_empty(self) -> bool:
        """Tell whether it has neither an answer nor a file to its name."""
        return not (self._offsets or self.files)

    def find(self, key: Key, author: Author, inventing: bool) -> Message | None:
        """Return the first answer that this author could have given to this request."""
        for digest in filter(None, (key.chat, key.tokens)):
            for offset in self._offsets.get((digest, key.copy), ()):
                self._file.seek(offset)
                line = orjson.loads(self._file.readline())
                saved, reply = Key(*line["key"]), line["reply"]
                both = saved.tokens and key.tokens
                if (
                    (saved.tokens == key.tokens if both else saved.thinking == key.thinking)
                    and _holds_within(key.limit, reply, saved.limit)
                    and not author.differences(self.authors[line["by"]], inventing)
                ):
                    if saved.thinking != key.thinking and (ids := reply.get(WRITTEN)):
                        ids.pop("thinking", None)  # Either setting gives these tokens.
                        reply[WRITTEN] = with_ids(reply, ids["ids"], key.thinking)[WRITTEN] | ids
                    return reply
        return None

    def add(self, key: Key, author: Author, reply: Message) -> None:
        """Add an answer. It is safe after `sync`."""
        by = f"{zlib.crc32(orjson.dumps(author)):08x}"
        if by not in self.authors:
            self.note(author=vars(author), by=by)
        self.note(by=by, key=[*key], reply=reply)

    def note(self, **line: Any) -> None:
        """Add a line of any kind."""
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(orjson.dumps(line, option=orjson.OPT_APPEND_NEWLINE))
        self._index(line, offset)

    def require_ours(self) -> None:
        """Refuse to replace a file that we did not write, or that was edited since."""
        if (
            self.out.exists()
            and self.out.stat().st_size
            and checksum_of(self.out) not in self.files
        ):
            if self.is_empty:
                raise InputError(
                    f"{self.out} exists, and generate has no record of it; choose another --out, "
                    "or if it is a copy, copy its whole folder with `cp -a FOLDER/.`"
                )
            raise InputError(
                f"{self.out} has changed since generate wrote it; give it another name, and the "
                "same command writes it again from the answers that are saved"
            )

    def sync(self) -> None:
        """Force the journal to the disk."""
        self._file.flush()
        os.fsync(self._file.fileno())

    def _read_heading(self) -> date:
        """Return the journal's first day, which stays the date for templates that print one."""
        self._file.seek(0)
        line = self._file.readline()
        if not line.endswith(b"\n") and _HEADING.startswith(line.rstrip(b"\0")[: len(_HEADING)]):
            line = _HEADING + f'"format":{FORMAT},"began":"{date.today()}"}}\n'.encode()
            self._file.truncate(0)
            self._file.write(line)
        if not line.startswith(_HEADING):
            raise InputError(f"{self.path} is not a journal of ours; choose another --out")
        heading = orjson.loads(line)
        require_format(self.path, heading["format"], FORMAT)
        self._file.seek(len(line))
        return date.fromisoformat(heading["began"])

    def _index(self, line: dict[str, Any], offset: int) -> None:
        if "author" in line:
            self.authors[line["by"]] = Author(**line["author"])
        elif "file" in line:
            self.files.add(line["file"])
            self.failed = line["failed"]
        elif "defaults" in line:
            self.defaults = line["defaults"]
        elif line["by"] in self.authors:
            key = Key(*line["key"])
            for digest in filter(None, (key.chat, key.tokens)):
                self._offsets.setdefault((digest, key.copy), []).append(offset)


def _holds_within(limit: int, reply: Message, first: int) -> bool:
    """Tell whether an answer that had a `first` limit on its tokens is right under this one."""
    if reply.get("finish_reason") == "length":
        return limit == first
    return limit >= (min(len(reply[WRITTEN]["ids"]), first) if WRITTEN in reply else first)


def journal_of(out: Path) -> Path:
    """Return the path of a file's journal. It is not hidden, so that `cp -r run/*` takes it too."""
    return out.parent / f"{out.name}.journal"


def checksum_of(path: Path) -> str:
    """Return the checksum by which a journal knows a file."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def read_journal(out: Path | None) -> Iterator[Journal | None]:
    """Open another file's journal, only to find answers in it. Yield None if it cannot be read."""
    with ExitStack() as stack:
        journal = None
        with suppress(OSError, InputError, ValueError):
            journal = Journal(out, stack.enter_context(journal_of(out).open("rb"))) if out else None
        yield journal


@contextmanager
def open_journal(out: Path, mode: int) -> Iterator[Journal]:
    """Open or begin the journal of `out`, and hold its lock. One that stays empty is removed."""
    path = journal_of(out)
    try:
        if out.exists() and not out.is_file():
            raise InputError(f"--out {out} is not a file; name one, such as answers.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, mode)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}; change --out") from None
    try:
        with open(descriptor, "a+b") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"another process is writing {out}; wait for it to end") from None
            except OSError:
                log.warning("the disk of %s has no locks; start no second job on it", out)
            journal = Journal(out, file)
            restrict(path, mode)
            try:
                yield journal
            finally:
                if journal.is_empty:
                    path.unlink()
    except OSError as error:
        raise RunError(f"while writing {out}: {error}; the same command resumes") from error
