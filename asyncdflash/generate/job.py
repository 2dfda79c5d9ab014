"""Have the target write the answers that its drafter will learn from."""

import functools
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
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
from asyncdflash.generate.defaults import OFF
from asyncdflash.generate.dialogue import Dialogue, Failure, Replies, Request
from asyncdflash.generate.engines import Engine, engine_for
from asyncdflash.generate.engines.shared import SharedEngine, assist, dismiss
from asyncdflash.generate.invention import TRIES_PER_PROMPT, Seen
from asyncdflash.generate.output import CURE, Output, open_output
from asyncdflash.generate.settings import refuse_input_as_output, settings_of
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.runtime.cluster import Cluster

log = logging.getLogger(__name__)

_MOST_TRIES = 2048  # at made-up prompts, in one round
_MOST_NAMED = 20  # failed rows in the log
_NEARLY_ALL = 0.9

_SOURCES = "the number of data.paths"
_UNFIT = "too long for data.max_length or the context, or refused by the chat template"
NOTES = {
    "cut": "answers reached generate.max_new_tokens and are marked as cut",
    "empty": "answers are empty",
    "kept_calls": "tool calls are kept as recorded, since their recorded results follow",
    "kept_tokens": "rows of token ids or segments are copied, as they have no turns to rewrite",
    "ended_at_call": "conversations end at a new tool call, which has no result",
    "shortened": f"conversations end early, at a prompt that is {_UNFIT}",
    "failed": "conversations are left out, as answering them failed; the same command tries again",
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
    failed: list[str] = field(default_factory=list)  # the source of each row that failed


def generate(
    config: Config,
    out: Path,
    capture: Capture | None = None,
    for_run: bool = False,
    fixed: bool = False,
    cluster: Cluster | None = None,
) -> Generated:
    """Write the target's answers to `out`, or those that are still missing from it.

    `capture` receives the features that the target computes as it writes. With `for_run` and
    several sources of data, each row records its source, so that training can weigh them.
    A `fixed` file, which a run has trained on, keeps its rows. Under torchrun, the leader calls
    this through `generate_together`.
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
    with open_output(out, settings, fixed) as output:
        retrying = output.state.finished and not output.has_other_data
        if retrying and (fixed or not output.state.failed):
            if output.state.weights:
                output.require_weights(weights_checksum(config))
            log.info("%s is already complete", out)
        else:
            config = _as_it_began(config, output)
            weights = functools.cache(functools.partial(weights_checksum, config))
            engine = engine_for(config, capture)
            if cluster and cluster.size > 1 and not config.generate.endpoint:
                engine = SharedEngine(engine, cluster, config.generate, weights)
            try:
                with closing(engine):
                    _Job(config, engine, output, weights).run()
            except RunError as error:
                if not (retrying and output.state.finished):
                    raise
                log.warning("%s stays as it is: %s", out, error)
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
        failed=output.state.failed,
    )


def generate_together(
    cluster: Cluster,
    config: Config,
    out: Path,
    capture: Capture | None = None,
    for_run: bool = False,
    fixed: bool = False,
) -> Generated | None:
    """Run `generate` in the leader, which gets its result, with every process writing answers."""
    with cluster.together():
        if not cluster.leads:
            assist(cluster, config)
            return None
        try:
            result = generate(config, out, capture, for_run, fixed, cluster)
        except Exception:  # Not after a signal, which may have come in the middle of an exchange.
            dismiss(cluster)
            raise
        dismiss(cluster)
        return result


def _as_it_began(config: Config, output: Output) -> Config:
    """Return the config with the defaults of the release that began the file."""
    if output.has_first_rules:
        config = config.model_copy(update={"data": with_first_defaults(config.data)})
    if not output.takes_defaults:
        # A server was sent top_p, and filled in the others itself.
        off = {"top_p": 1.0} if config.generate.endpoint else OFF
        unset = {key: value for key, value in off.items() if getattr(config.generate, key) is None}
        config = config.model_copy(update={"generate": config.generate.model_copy(update=unset)})
    return config


class _Job:
    """A job takes one output file to its end, a window of conversations at a time."""

    def __init__(
        self, config: Config, engine: Engine, output: Output, weights: Callable[[], str]
    ) -> None:
        self.config, self.engine, self.output, self._weights = config, engine, output, weights
        self.state, self.journal = output.progress, output.journal
        self.began, self._entries = 0.0, config.data.entries
        self._failure: tuple[str, Failure] | None = None  # the first, with its source

    def run(self) -> None:
        """Check all the input, answer it, add the made-up prompts, and mark the file finished."""
        self.output.begin()
        total = self._check_input() + self.config.data.invent
        self.output.claim(None if self.config.generate.endpoint else self._weights())
        done = self.state.read + self.state.counts["invented"]
        if done or self.journal.has_replies:
            log.info("resuming %s", self.output.path)
        self.began = time.monotonic()
        with phase("writing answers", total, "conversations", done) as progress:
            dialogues = islice(self._dialogues(Counts()), self.state.read, None)
            while window := list(islice(dialogues, self.engine.window)):
                self._answer(window, progress)
                self.state.read += len(window)
            if self.config.data.invent:
                self._invent(progress)
        counts = self.state.counts
        answered = counts["conversations"] - counts["copied"]
        if counts["failed"] >= _NEARLY_ALL * (counts["failed"] + answered):
            self._give_up(f"{counts['failed']:,} of {counts['failed'] + answered:,} rows failed")
        if "conversations" not in counts:
            raise InputError(
                f"every prompt is {_UNFIT} (first: {self.state.first['skipped']}); "
                "raise data.max_length, or lower generate.max_new_tokens"
            )
        self.output.finish()

    def _give_up(self, what: str) -> None:
        """If any request has failed, stop with its reason."""
        if self._failure:
            source, failure = self._failure
            raise (InputError if failure.refused else RunError)(
                f"{what} (first: {source}: {failure.reason}); check the server and the generate.* "
                "settings, then run the same command to resume"
            )

    def _dialogues(self, counts: Counts) -> Iterator[Dialogue]:
        data = self.config.data
        conversations = read_conversations(data, counts) if data.paths else ()
        for number, conversation in enumerate(conversations):
            yield Dialogue(str(number), conversation, data.regenerate)

    def _check_input(self) -> int:
        """Run every conversation with dummy answers, and return how many there are.

        A bad line then fails now, and not hours into the job.
        """
        counts, total, familiar = Counts(), 0, False
        with phase("checking the prompts", unit="conversations") as progress:
            for total, dialogue in enumerate(self._dialogues(counts), 1):
                longest = None
                if self.output.has_other_data and not (familiar or dialogue.finished):
                    familiar = self.journal.knows(dialogue.request())
                while not dialogue.finished:
                    longest = dialogue.request()
                    dialogue.accept({"role": "assistant", "content": "An answer."})
                if longest and total > self.state.read:
                    self.engine.check(longest)
                if total % 100 == 0:
                    progress.advance(100)
        if self.output.has_other_data and not familiar and self.journal.has_replies:
            raise InputError(
                f"{self.output.path} was written with other content in data.paths, and answers "
                f"none of its rows; {CURE}"
            )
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
                if not state.counts["invented"]:
                    self._give_up("no prompt was made up")
                raise RunError(
                    f"data.invent: {state.tries:,} tries gave only {wanted - missing:,} whole, "
                    f"distinct prompts of {wanted:,}; pass prompts of your own with --data"
                )
            # Some will be repeats or cut off, and a spare row costs less than a further round.
            numbers = range(state.tries, state.tries + min(missing + missing // 4 + 4, _MOST_TRIES))
            requests = [Request(f"prompt {n}", f"made-up prompt {n + 1}", []) for n in numbers]
            made: Replies = {}
            with phase("making up prompts", len(requests), "tries") as trying:
                for replies in self._ask(requests):
                    made |= replies
                    trying.advance(len(replies), self._speed())
            window: list[Dialogue] = []
            for request in requests:
                if len(window) < missing and (text := seen.admit(made[request.key])):
                    asked, entry = [{"role": "user", "content": text}], len(self._entries) - 1
                    conversation = Conversation(asked, request.source, entry=entry)
                    window.append(Dialogue(request.key, conversation, regenerate=True))
            self._answer(window, progress)
            self._count(["invented" for dialogue in window if dialogue.row()], "")
            state.tries += len(requests)

    def _ask(self, requests: list[Request]) -> Iterator[Replies]:
        """Yield the replies that the journal has, and then new ones, each saved before its use."""
        known, by_key = self.journal.recall(requests), {one.key: one for one in requests}
        yield known
        if len(known) == len(requests):
            return
        with closing(self.engine.write(requests, {*known})) as arriving:
            for replies in arriving:
                self.journal.record(by_key, replies)
                for key, reply in replies.items():
                    if isinstance(reply, Failure):
                        self._failure = self._failure or (by_key[key].source, reply)
                yield replies

    def _write(self, dialogue: Dialogue) -> None:
        self._count(dialogue.events, dialogue.conversation.source)
        if dialogue.failure:
            self.state.failed.append(source := dialogue.conversation.source)
            if len(self.state.failed) <= _MOST_NAMED:
                log.warning("no answer for %s (%s)", source, dialogue.failure.reason)
        if row := dialogue.row():
            if _SOURCES in self.output.state.settings:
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
