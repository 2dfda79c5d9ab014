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
from asyncdflash.generate.dialogue import Dialogue, Replies, Request
from asyncdflash.generate.engines import Engine, engine_for
from asyncdflash.generate.invention import TRIES_PER_PROMPT, Seen
from asyncdflash.generate.journal import Output, open_output
from asyncdflash.generate.settings import refuse_input_as_output, settings_of
from asyncdflash.model.target.checksum import weights_checksum

log = logging.getLogger(__name__)

# How many conversations are in memory at once. It is not a setting, since batches are formed
# within a window, and a resumed run must form the same ones.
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
    """This is the result of `generate`. It counts the whole file, whichever runs wrote it."""

    out: str
    conversations: int
    answers: int  # turns that the target wrote
    copied: int  # conversations that were taken over as they were
    invented: int  # conversations whose prompt the target made up
    notes: dict[str, int]  # by the keys of NOTES
    tokens: int  # written by this run alone
    seconds: float


def generate(
    config: Config, out: Path, capture: Capture | None = None, for_run: bool = False
) -> Generated:
    """Write the target's answers to `out`, or those that are still missing from it.

    `capture` receives the features that the target computes as it writes. With `for_run` and
    several sources of data, each row records its source, so that training can weigh them.
    """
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
            with closing(engine_for(config, capture)) as engine:
                _Job(config, engine, output).run()
            tokens = engine.tokens
    counts = output.state.counts
    notes = {key: counts[key] for key in NOTES if key in counts}
    for key, count in notes.items():
        level = logging.INFO if key in ("cut", "kept_calls") else logging.WARNING
        log.log(level, "%s %s (first: %s)", f"{count:,}", NOTES[key], output.state.first[key])
    return Generated(
        out=str(out),
        conversations=counts["conversations"],
        answers=counts["answers"],
        copied=counts["copied"],
        invented=counts["invented"],
        notes=notes,
        tokens=tokens,
        seconds=time.monotonic() - began,
    )


class _Job:
    """A job takes one unfinished output file to its end, a window of conversations at a time."""

    def __init__(self, config: Config, engine: Engine, output: Output) -> None:
        self.config, self.engine, self.output, self.state = config, engine, output, output.state
        self.began, self._entries = 0.0, config.data.entries

    def run(self) -> None:
        """Check all the input, answer it, add the made-up prompts, and mark the file finished."""
        total = self._check_input() + self.config.data.invent
        if not self.config.generate.endpoint:
            self.output.require_weights(weights_checksum(self.config))
        done = self.state.read + self.state.counts["invented"]
        if done or self.output.known:
            log.info("resuming %s", self.output.path)
        self.began = time.monotonic()
        with phase("writing answers", total, "conversations", done) as progress:
            dialogues = islice(self._dialogues(Counts()), self.state.read, None)
            while window := list(islice(dialogues, WINDOW)):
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

    def _dialogues(self, counts: Counts) -> Iterator[Dialogue]:
        data = self.config.data
        conversations = read_conversations(data, counts) if data.paths else ()
        for number, conversation in enumerate(conversations):
            yield Dialogue(str(number), conversation, data.regenerate)

    def _check_input(self) -> int:
        """Run every conversation with dummy answers, and return how many there are.

        A bad line then fails now, and not hours into the job.
        """
        counts, total = Counts(), 0
        with phase("checking the prompts", unit="conversations") as progress:
            for total, dialogue in enumerate(self._dialogues(counts), 1):
                longest = None
                while not dialogue.finished:
                    longest = dialogue.request()
                    dialogue.accept({"role": "assistant", "content": "An answer."})
                if longest and total > self.state.read:
                    self.engine.check(longest)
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
            self.engine.check(Request("", "data.invent", []))
        elif not total:
            raise InputError(f"found no prompts in {', '.join(self.config.data.paths)}")
        return total

    def _answer(self, window: list[Dialogue], progress: Phase) -> None:
        """Finish these dialogues and write them in order. Each pass answers one turn of each."""
        progress.advance(sum(dialogue.finished for dialogue in window))
        written = 0
        while waiting := {one.request().key: one for one in window if not one.finished}:
            for replies in self._ask([dialogue.request() for dialogue in waiting.values()]):
                for key, reply in replies.items():
                    waiting[key].accept(reply)
                while written < len(window) and window[written].finished:
                    self._write(window[written])
                    written += 1
                progress.advance(sum(waiting[key].finished for key in replies), self._speed())
        for dialogue in window[written:]:
            self._write(dialogue)

    def _invent(self, progress: Phase) -> None:
        """Have the target make up prompts and answer them, until there are `data.invent`."""
        wanted, state = self.config.data.invent, self.state
        turns = (message for row in self.output.rows() for message in row.get("messages", ()))
        seen = Seen(message["content"] for message in turns if message["role"] == "user")
        while missing := wanted - state.counts["invented"]:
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
            window: list[Dialogue] = []
            for request in requests:
                if len(window) < missing and (text := seen.admit(self.output.known[request.key])):
                    asked, entry = [{"role": "user", "content": text}], len(self._entries) - 1
                    conversation = Conversation(asked, request.source, entry=entry)
                    window.append(Dialogue(request.key, conversation, regenerate=True))
            self._answer(window, progress)
            self._count(["invented" for dialogue in window if dialogue.row()], "")
            state.tries += len(requests)
            self.output.commit()

    def _ask(self, requests: list[Request]) -> Iterator[Replies]:
        """Yield the replies that the journal has, and then new ones, each saved before its use."""
        known = self.output.known
        yield {request.key: known[request.key] for request in requests if request.key in known}
        with closing(self.engine.write(requests, known)) as arriving:
            for replies in arriving:
                self.output.record(replies)
                yield replies

    def _write(self, dialogue: Dialogue) -> None:
        self._count(dialogue.events, dialogue.conversation.source)
        if row := dialogue.row():
            if _SOURCES in self.state.settings:
                row[ENTRY] = dialogue.conversation.entry
            self.output.append(row)
            self._count(["conversations"], dialogue.conversation.source)

    def _count(self, events: Iterable[str], source: str) -> None:
        for event in events:
            self.state.counts[event] += 1
            self.state.first.setdefault(event, source)

    def _speed(self) -> str:
        tokens = self.engine.tokens
        return f"({tokens:,} tokens, {tokens / (time.monotonic() - self.began):,.0f} tok/s)"
