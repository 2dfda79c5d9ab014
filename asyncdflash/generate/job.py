"""Have the target write the answers that its drafter will learn from."""

import logging
import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from asyncdflash.base.errors import InputError, RunError
from asyncdflash.base.files import expanded
from asyncdflash.base.progress import Phase, phase
from asyncdflash.config import Config
from asyncdflash.data.read.conversation import ENTRY, Conversation
from asyncdflash.data.read.counts import Counts
from asyncdflash.data.read.first_release import with_first_defaults
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.decoding.batched import Capture
from asyncdflash.generate.dialogue import Replies, Request, Script, Writer
from asyncdflash.generate.engines.transformers import LocalWriter
from asyncdflash.generate.invention import TRIES_PER_PROMPT, Seen
from asyncdflash.generate.journal import Output, open_output
from asyncdflash.generate.settings import refuse_input_as_output, settings_of
from asyncdflash.model.target.checksum import weights_checksum

log = logging.getLogger(__name__)

# Conversations in memory at once. Fixed, since batches are formed within a window.
WINDOW = 2048

_SOURCES = "the number of data.paths"
_UNFIT = "too long for data.max_length or the context, or refused by the chat template"
NOTES = {
    "cut": "answers reached generate.max_new_tokens and are marked as cut",
    "empty": "answers are empty",
    "kept_calls": "tool calls are kept as recorded, since their recorded results follow",
    "kept_tokens": "rows of token ids or segments are copied, as they have no turns to rewrite",
    "ended_at_call": "conversations end at a new tool call, which has no result",
    "shortened": f"conversations end early, at a prompt that is {_UNFIT}",
    "skipped": f"conversations are left out, as their prompt is {_UNFIT}",
}


@dataclass(frozen=True)
class Generated:
    """Counts over the whole file, whichever runs wrote it."""

    out: str
    conversations: int
    answers: int  # turns that the target wrote
    copied: int  # conversations
    invented: int
    notes: dict[str, int]  # by the keys of NOTES
    tokens: int  # written by this run alone
    seconds: float


def generate(
    config: Config, out: Path, capture: Capture | None = None, for_run: bool = False
) -> Generated:
    """Write `out`, or what is missing from it. `for_run`, each row says which source it is from."""
    began = time.monotonic()
    if not (config.target.model or (config.generate.endpoint and config.generate.endpoint_model)):
        raise InputError("no target: pass --target MODEL, or set target.model in the config")
    if not (config.data.paths or config.data.invent):
        raise InputError(
            "no prompts: pass --data PATH, or have the target make some up with "
            "--set data.invent=1000"
        )
    out = expanded(out)
    refuse_input_as_output(config.data, out)
    tokens, settings = 0, settings_of(config)
    if for_run and len(config.data.entries) > 1:
        settings[_SOURCES] = len(config.data.entries)
    with open_output(out, settings) as output:
        if output.state.finished:
            if output.state.weights:
                output.require_weights(weights_checksum(config))
            log.info("%s is already complete", out)
        else:
            if output.has_first_rules:
                config = config.model_copy(update={"data": with_first_defaults(config.data)})
            writer = _writer(config, capture)
            with closing(writer):
                _Job(config, writer, output).run()
            tokens = writer.tokens
    counts = output.state.counts
    notes = {key: counts[key] for key in NOTES if key in counts}
    for key, count in notes.items():
        level = logging.INFO if key in ("cut", "kept_calls") else logging.WARNING
        log.log(level, "%s %s (first: %s)", f"{count:,}", NOTES[key], output.state.first[key])
    return Generated(
        out=str(out),
        conversations=counts["conversations"],
        answers=counts.get("answers", 0),
        copied=counts.get("copied", 0),
        invented=counts.get("invented", 0),
        notes=notes,
        tokens=tokens,
        seconds=time.monotonic() - began,
    )


def _writer(config: Config, capture: Capture | None) -> Writer:
    if not config.generate.endpoint:
        return LocalWriter(config, capture)
    from asyncdflash.generate.engines.openai import (
        EndpointWriter,  # every run would pay for aiohttp
    )

    return EndpointWriter(config)


class _Job:
    def __init__(self, config: Config, writer: Writer, output: Output) -> None:
        self.config, self.writer, self.output, self.state = config, writer, output, output.state
        self.began, self._entries = 0.0, config.data.entries

    def run(self) -> None:
        total = self._check_input() + self.config.data.invent
        if not self.config.generate.endpoint:
            self.output.require_weights(weights_checksum(self.config))
        done = self.state.read + self.state.counts.get("invented", 0)
        if done or self.output.known:
            log.info("resuming %s", self.output.path)
        self.began = time.monotonic()
        with phase("writing answers", total, "conversations", done) as progress:
            scripts = islice(self._scripts(Counts()), self.state.read, None)
            while window := list(islice(scripts, WINDOW)):
                self._answer(window, progress)
                self.state.read += len(window)
                self.output.commit()
            if self.config.data.invent:
                self._invent(progress)
        if "conversations" not in self.state.counts:
            raise InputError(
                f"every prompt is {_UNFIT} (first: {self.state.first['skipped']}); "
                "raise data.max_length, or lower generate.max_new_tokens"
            )
        self.state.finished = True
        self.output.commit()

    def _scripts(self, counts: Counts) -> Iterator[Script]:
        data = self.config.data
        for number, conversation in enumerate(
            read_conversations(data, counts) if data.paths else ()
        ):
            yield Script(str(number), conversation, data.regenerate)

    def _check_input(self) -> int:
        """Rehearse every conversation, so that a bad line cannot end the run hours from now."""
        counts, total = Counts(), 0
        with phase("checking the prompts", unit="conversations") as progress:
            for total, script in enumerate(self._scripts(counts), 1):
                longest = None
                while not script.finished:
                    longest = script.request()
                    script.accept({"role": "assistant", "content": "An answer."})
                if longest and total > self.state.read:
                    self.writer.check(longest)
                if total % 100 == 0:
                    progress.advance(100)
        if counts.misread and self.output.has_first_rules:
            raise InputError(
                f"release 0.1.0 began {self.output.path}, and read such rows as {counts.misread} "
                "in a way that has since been corrected. The file is untouched: finish it with "
                "that release, or use its rows as they are and choose another --out"
            )
        for line in counts.lines()[1:]:  # The first has totals, which only a token store knows.
            log.warning("%s", line)
        if self.config.data.invent:
            self.writer.check(Request("", "data.invent", []))
        elif not total:
            raise InputError(f"found no prompts in {', '.join(self.config.data.paths)}")
        return total

    def _answer(self, window: list[Script], progress: Phase) -> None:
        """Each pass answers one more turn of every conversation that has one."""
        progress.advance(sum(script.finished for script in window))
        written = 0
        while waiting := {s.request().key: s for s in window if not s.finished}:
            for replies in self._ask([script.request() for script in waiting.values()]):
                for key, reply in replies.items():
                    waiting[key].accept(reply)
                while written < len(window) and window[written].finished:
                    self._write(window[written])
                    written += 1
                progress.advance(sum(waiting[key].finished for key in replies), self._speed())
        for script in window[written:]:
            self._write(script)

    def _invent(self, progress: Phase) -> None:
        wanted, state = self.config.data.invent, self.state
        turns = (message for row in self.output.rows() for message in row.get("messages", ()))
        seen = Seen(message["content"] for message in turns if message["role"] == "user")
        while missing := wanted - state.counts.get("invented", 0):
            if state.tries >= TRIES_PER_PROMPT * (wanted - missing + 10):
                raise RunError(
                    f"data.invent: {state.tries:,} tries gave only {wanted - missing:,} whole, "
                    f"distinct prompts of {wanted:,}; pass prompts of your own with --data"
                )
            # Some will be repeats or cut off, and a spare row costs less than a further round.
            numbers = range(state.tries, state.tries + min(missing + missing // 4 + 4, WINDOW))
            requests = [Request(f"prompt {n}", f"made-up prompt {n + 1}", []) for n in numbers]
            with phase("making up prompts", len(requests), "tries") as trying:
                for replies in self._ask(requests):
                    trying.advance(len(replies), self._speed())
            window: list[Script] = []
            for request in requests:
                if len(window) < missing and (text := seen.admit(self.output.known[request.key])):
                    asked, entry = [{"role": "user", "content": text}], len(self._entries) - 1
                    conversation = Conversation(asked, request.source, entry=entry)
                    window.append(Script(request.key, conversation, regenerate=True))
            self._answer(window, progress)
            self._count(["invented" for script in window if script.row()], "")
            state.tries += len(requests)
            self.output.commit()

    def _ask(self, requests: list[Request]) -> Iterator[Replies]:
        """The journal's replies, then new ones, each saved before it is used."""
        known = self.output.known
        yield {request.key: known[request.key] for request in requests if request.key in known}
        with closing(self.writer.write(requests, known)) as arriving:
            for replies in arriving:
                self.output.record(replies)
                yield replies

    def _write(self, script: Script) -> None:
        self._count(script.events, script.conversation.source)
        if row := script.row():
            if _SOURCES in self.state.settings:
                row[ENTRY] = script.conversation.entry
            self.output.append(row)
            self._count(["conversations"], script.conversation.source)

    def _count(self, events: Iterable[str], source: str) -> None:
        for event in events:
            self.state.counts[event] = self.state.counts.get(event, 0) + 1
            self.state.first.setdefault(event, source)

    def _speed(self) -> str:
        tokens = self.writer.tokens
        return f"({tokens:,} tokens, {tokens / (time.monotonic() - self.began):,.0f} tok/s)"
