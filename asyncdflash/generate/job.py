"""Have the target write the answers that its drafter will learn from.

Every run goes through all the input. Each answer comes from the journal, or else from an engine and
into the journal. The file is put in place at the end, so it is either whole or as it was before.
"""

import hashlib
import heapq
import logging
import os
import sys
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, count, islice
from pathlib import Path

import orjson

from asyncdflash.config import Config, DataConfig
from asyncdflash.data.read.conversation import ENTRY, WRITTEN, Conversation, Message
from asyncdflash.data.read.counts import Counts, about_images
from asyncdflash.data.read.images import shelved_files
from asyncdflash.data.read.reader import read_conversations
from asyncdflash.data.read.sources import find_sources
from asyncdflash.errors import InputError, RunError
from asyncdflash.files import expanded, is_run, mode_like, write_atomically
from asyncdflash.generate.batched import Capture
from asyncdflash.generate.dialogue import (
    TRIES_PER_PROMPT,
    Dialogue,
    Failure,
    Replies,
    Request,
    Seen,
    sampling_for,
)
from asyncdflash.generate.engines import engine_for
from asyncdflash.generate.engines.shared import END, SharedEngine, assist
from asyncdflash.generate.journal import (
    WEIGHTS,
    Journal,
    Key,
    author_of,
    journal_of,
    open_journal,
    read_journal,
)
from asyncdflash.generate.migration import migrate
from asyncdflash.generate.prompts import Prompter, prompter_for
from asyncdflash.generate.recorded import with_length
from asyncdflash.model.target.checksum import weights_checksum
from asyncdflash.model.target.pretrained import with_images
from asyncdflash.outputs.results import GenerateResult
from asyncdflash.progress import Phase, phase
from asyncdflash.runtime.cluster import Cluster

log = logging.getLogger(__name__)

_MOST_TRIES = 2048  # at made-up prompts, in one round
_MOST_NAMED = 20  # failed rows in the log
_MAY_FAIL_SHARE, _MAY_FAIL_ROWS = 0.02, 2  # whichever is more, unless generate.max_failed is set

_UNFIT = "too long for data.max_length or the context, or refused by the chat template"
NOTES = {
    "failed": "conversations lack answers, as the engine or the server failed on them",
    "skipped": f"conversations are left out, as their prompt is {_UNFIT}",
    "shortened": f"conversations end early, at a prompt that is {_UNFIT}",
    "cut": "answers reached generate.max_new_tokens and are marked as cut",
    "empty": "answers are empty",
    "kept_calls": "tool calls are kept as recorded, since their recorded results follow",
    "kept_tokens": "rows of token ids or segments are copied, as they have no turns to rewrite",
    "ended_at_call": "conversations end at a new tool call, which has no result",
}


@dataclass(frozen=True)
class ForRun:
    """This is what a run that will learn from the answers shares with the job."""

    weights: Callable[[], str]  # returns the checksum of the target's weights
    capture: Capture | None  # receives the features that the target computes as it writes
    rewrites: bool  # whether the data's answers are written again
    # Given the counts so far, it says how many conversations to take next, if time is limited.
    more: Callable[[Mapping[str, int]], int] | None
    counts: Counter[str]  # the job keeps its counts here
    keeps: Collection[int] = ()  # the sources whose answers are not written again all the same
    earlier: Path | None = None  # another file of answers, whose journal may have some of these


def generate(
    config: Config, out: Path, run: ForRun | None = None, cluster: Cluster | None = None
) -> GenerateResult:
    """Write the target's answers to `out`, and ask only for those that its journal lacks."""
    began, data, out = time.monotonic(), config.data, expanded(out)
    if not (config.target.model or (config.generate.endpoint and config.generate.endpoint_model)):
        raise InputError("no target: pass --target MODEL, or set target.model in the config")
    if not (data.paths or data.invent):
        raise InputError(
            "no prompts: pass --data PATH, or have the target make some up with "
            "--set data.invent=1000"
        )
    sources = find_sources(data.paths).found if data.paths else []
    _refuse_input_as_output(data, [one for one in sources if isinstance(one, Path)], out)
    mode = mode_like([*sources, *filter(os.path.exists, (out, journal_of(out)))], out.parent)
    with open_journal(out, mode) as journal, read_journal(run.earlier if run else None) as earlier:
        migrate(config, journal)
        journal.require_ours()
        job = _Job(config, journal, earlier, run, cluster)
        with closing(job.engine):
            # Rows record their source, so that a run can weigh the sources.
            lines = job.lines(with_sources=bool(run) and len(data.entries) > 1)
            write_atomically(out.resolve(), lines, mode & mode_like(shelved_files(), out.parent))
    counts = job.counts
    notes = {key: counts[key] for key in NOTES if key in counts}
    for key, number in notes.items():
        level = logging.INFO if key == "kept_calls" else logging.WARNING
        log.log(level, "%s %s (first: %s)", f"{number:,}", NOTES[key], job.first[key])
    return GenerateResult(
        out=str(out),
        conversations=counts["conversations"],
        answers=counts["answers"],
        copied=counts["copied"],
        invented=counts["invented"],
        notes=notes,
        tokens=job.engine.tokens,
        seconds=time.monotonic() - began,
        failed=[source for source, _ in job.failed],
        findings=findings_of(counts),
    )


def generate_together(
    cluster: Cluster, config: Config, out: Path, run: ForRun | None = None
) -> GenerateResult | None:
    """Run `generate` in the leader, which gets its result, with every process writing answers."""
    with cluster.together():
        if not cluster.leads:
            assist(cluster, config)
            return None
        try:
            return generate(config, out, run, cluster)
        finally:
            # A signal may have come in the middle of an exchange, and then no other can follow.
            if isinstance(sys.exception(), Exception | None):
                with suppress(RunError):  # If a process has died, the next exchange says so.
                    cluster.gather(END)


def findings_of(counts: Mapping[str, int]) -> list[str]:
    """Say what a drafter misses that learns from answers with these counts. No row is named."""
    rows = sum(counts.get(key, 0) for key in ("conversations", "failed", "skipped"))
    lost = (key for key in ("failed", "skipped", "shortened") if counts.get(key))
    found = [f"{counts[key]:,} of {rows:,} {NOTES[key]}." for key in lost]
    if counts.get("cut"):
        found.append(
            f"{counts['cut']:,} of the {counts['answers']:,} answers were cut at the token limit, "
            "so the drafter does not learn how they go on. Raise generate.max_new_tokens."
        )
    return found + about_images(counts.get("blind", 0), counts.get("unseen", 0))


def _refuse_input_as_output(data: DataConfig, files: list[Path], out: Path) -> None:
    """Refuse an `out` that is one of the inputs, or that would become one once it exists."""
    place, named = out.resolve(), [expanded(name).resolve() for name in data.paths]
    # In a pattern, `**` stands for any number of folders.
    patterns = [str(p).replace("/**", "/*" * n) for p in named for n in range(len(place.parts))]
    inside = any(map(place.is_relative_to, named)) or any(map(place.match, patterns))
    if (inside and not is_run(out.parent)) or (
        os.path.exists(out) and any(map(out.samefile, files))
    ):
        raise InputError(f"--out {out} is among the files that --data names; write it elsewhere")


class _Job:
    """A job makes the lines of one file, a window of conversations at a time."""

    def __init__(
        self,
        config: Config,
        journal: Journal,
        earlier: Journal | None,
        run: ForRun | None,
        cluster: Cluster | None,
    ) -> None:
        """Fill in the config's defaults, choose the engine and check the input."""
        config = config.with_defaults(generate=journal.defaults)
        prompter = prompter_for(config, journal.began)
        # A server whose target is not here is given the images, and refuses them if it must.
        config = with_images(config) if prompter else config.with_defaults(data={"images": True})
        if (sized := with_length(config, prompter)) is not config:
            config, prompter = sized, Prompter(sized, journal.began)
        self.config, self.prompter, self.journal, self.earlier = config, prompter, journal, earlier
        # A server has its own template and context. Ours count only if a run learns the file.
        self.strict = bool(prompter and (run or not config.generate.endpoint))
        self.run = run or ForRun(
            partial(weights_checksum, config), None, config.data.rewrites, None, Counter()
        )
        self.counts = self.run.counts
        self.engine = engine_for(config, prompter, self.run.capture)
        self.rows = self._check_input()
        self.author = author_of(config, prompter, self.run.weights)
        if cluster and cluster.size > 1 and not config.generate.endpoint:
            self.engine = SharedEngine(self.engine, cluster, config, self.author.facts[WEIGHTS])
        self.first: dict[str, str] = {}  # the source of each count's first case
        self.failed: list[tuple[str, Failure]] = []
        self._copies: Counter[str] = Counter()  # of each prompt so far
        self._seen, self._began = Seen(), time.monotonic()

    def _dialogues(self, counts: Counts, again: bool = False) -> Iterator[Dialogue]:
        data = self.config.data
        for number, one in enumerate(read_conversations(data, counts) if data.paths else ()):
            rewrites = again or (self.run.rewrites and one.entry not in self.run.keeps)
            yield Dialogue(str(number), one, rewrites)

    def _check_input(self) -> Counter[int]:
        """Count each source's rows. A bad one fails now, and not hours into the job."""
        data, prompter = self.config.data, self.prompter if self.strict else None
        counts, rows = Counts(), Counter[int]()
        with phase("checking the prompts", unit="conversations") as progress:
            for number, dialogue in enumerate(self._dialogues(counts), 1):
                rows[dialogue.conversation.entry] += 1
                if prompter and not dialogue.finished:
                    prompter.tokens(dialogue.rehearse())
                if number % 100 == 0:
                    progress.advance(100)
        for line in counts.lines()[1:]:  # The first has totals, which only a token store knows.
            log.warning("%s", line)
        self.counts.update(blind=counts.blind, unseen=counts.unseen)
        if not (rows or data.invent):
            raise InputError(f"found no prompts in {', '.join(data.paths)}")
        if prompter and data.invent:
            prompter.render(Request("", "data.invent", []))
        return rows

    def lines(self, with_sources: bool) -> Iterator[bytes]:
        """Yield the file's lines, and raise at the end if the file should not be kept."""
        changes = [self.author.differences(saved) for saved in self.journal.authors.values()]
        deleted = self.journal.files and not self.journal.out.exists()
        if changes and all(changes):
            log.warning(
                "the answers in %s were written with other %s, so the target answers anew; they "
                "stay there, and are used again if you undo the change",
                *(self.journal.path, " and ".join(changes[-1])),
            )
        elif deleted and WEIGHTS not in self.author.facts:
            log.warning(
                "%s is written again from the answers in %s. If the server has had other weights "
                "since, under the same name, pass another --out",
                *(self.journal.out, self.journal.path),
            )
        elif changes:
            log.info("resuming %s", self.journal.out)
        checksum, total = hashlib.sha256(), self.rows.total() + self.config.data.invent
        with phase(
            "writing answers", None if self.run.more else total, "conversations"
        ) as progress:
            stages = [self._answered(self._in_order(), progress), self._invented(progress)]
            stages += [self._answered(self._again(), progress)] if self.run.more else []
            for dialogue in chain(*stages):
                if row := self._counted(dialogue):
                    row |= {ENTRY: dialogue.conversation.entry} if with_sources else {}
                    line = orjson.dumps(row, option=orjson.OPT_APPEND_NEWLINE)
                    checksum.update(line)
                    yield line
        self.counts["untaken"] = max(0, total - self.counts["taken"])
        self._require_enough(self.counts["taken"] - self.counts["copied"])
        self.journal.require_ours()  # Hours may have passed.
        # Noted before the file is in place, so that it is known as ours after a kill.
        self.journal.note(file=checksum.hexdigest(), failed=len(self.failed))
        self.journal.sync()

    def _counted(self, dialogue: Dialogue) -> dict[str, object] | None:
        """Count what became of a finished dialogue, and return its row if it has one."""
        source, row = dialogue.conversation.source, dialogue.row()
        for event in dialogue.events + ["conversations"] * bool(row):
            self.counts[event] += 1
            self.first.setdefault(event, source)
        self.counts["mixed"] += not dialogue.as_served
        if failure := dialogue.failure:
            self.failed.append((source, failure))
            if len(self.failed) <= _MOST_NAMED:
                log.warning("no answer for %s (%s%s)", source, failure.reason, failure.said)
        return row

    def _require_enough(self, asked: int) -> None:
        if self.failed:
            share = self.config.generate.max_failed
            share = max(_MAY_FAIL_SHARE, _MAY_FAIL_ROWS / asked) if share is None else share
            if len(self.failed) / asked > share or not self.counts["conversations"]:
                source, failure = self.failed[0]
                raise (InputError if failure.refused else RunError)(
                    f"{len(self.failed):,} of {asked:,} rows failed (first: {source}: "
                    f"{failure.reason}). The other answers are saved: mend that and run the same "
                    "command to resume, or raise generate.max_failed to go on without these rows"
                )
        if not self.counts["conversations"]:
            raise InputError(
                f"every prompt is {_UNFIT} (first: {self.first['skipped']}); "
                "raise data.max_length, or lower generate.max_new_tokens"
            )

    def _in_order(self, again: bool = False) -> Iterator[Dialogue]:
        """The input's dialogues. If time may run out, the sources take turns by their sizes."""
        if not self.run.more:
            return self._dialogues(Counts(), again)

        def of(entry: int, rows: int) -> Iterator[tuple[float, int, Dialogue]]:
            every = self._dialogues(Counts(), again)
            own = (one for one in every if one.conversation.entry == entry)
            return ((n / rows, entry, one) for n, one in zip(range(rows), own, strict=False))

        return (one for *_, one in heapq.merge(*(of(*pair) for pair in self.rows.items())))

    def _again(self) -> Iterator[Dialogue]:
        """The input's prompts over and over, each time for another sampled answer."""
        names, sampled = count(self.rows.total()), bool(self.config.generate.temperature)
        any_left = self.counts["taken"] >= self.rows.total()  # New prompts come first.
        while any_left:
            any_left = False
            for one in self._in_order(again=True):
                if not one.finished:
                    any_left = True
                    yield Dialogue(str(next(names)), one.conversation, True, varied=not sampled)

    def _more(self, otherwise: int) -> int:
        """How many conversations to take next."""
        self.counts["tokens"] = self.engine.tokens
        return self.run.more(self.counts) if self.run.more else otherwise

    def _answered(self, dialogues: Iterator[Dialogue], progress: Phase) -> Iterator[Dialogue]:
        """Yield these dialogues, finished and in order, for as long as there is time."""
        most = self.engine.window
        while window := list(islice(dialogues, min(self._more(most), most))):
            if self.config.data.invent:
                for dialogue in window:
                    self._seen.add(dialogue.conversation.messages)
            self._finish(window, progress)
            yield from window

    def _invented(self, progress: Phase) -> Iterator[Dialogue]:
        """Yield a dialogue for each of the first `data.invent` usable prompts that are made up."""
        wanted = missing = self.config.data.invent
        tries, entry = 0, len(self.config.data.entries) - 1
        while missing:
            if tries >= TRIES_PER_PROMPT * (wanted - missing + 10):
                raise RunError(
                    f"data.invent: {tries:,} tries gave only {wanted - missing:,} whole, distinct "
                    f"prompts of {wanted:,}; lower it, or pass prompts of your own with --data"
                )
            if not (now := min(missing, self._more(missing))):
                return
            # Some will be repeats or cut off, and a spare try costs less than a further round.
            numbers = range(tries, tries + min(now + now // 4 + 4, _MOST_TRIES))
            requests = [Request(f"prompt {n}", f"made-up prompt {n + 1}", []) for n in numbers]
            made = {one.key: self._saved(one) for one in map(self._with_prompt, requests)}
            window: list[Dialogue] = []
            while requests and len(window) < now:
                if not made[requests[0].key]:
                    with phase("making up prompts", len(numbers), "tries") as trying:
                        for replies in self._ask([*requests]):
                            made |= replies
                            trying.advance(len(replies), self._speed())
                request, tries = requests.pop(0), tries + 1
                reply = made[request.key]
                if (text := self._seen.admit(reply)) or isinstance(reply, Failure):
                    asked = [{"role": "user", "content": text}]
                    conversation = Conversation(asked, request.source, entry=entry)
                    window.append(Dialogue(request.key, conversation, regenerate=True))
                    if isinstance(reply, Failure):  # It keeps its place for a later run.
                        window[-1].accept(reply)
            self._finish(window, progress)
            self.counts["invented"] += sum(bool(dialogue.messages) for dialogue in window)
            missing -= sum("skipped" not in dialogue.events for dialogue in window)
            yield from window

    def _finish(self, window: list[Dialogue], progress: Phase) -> None:
        """Finish these dialogues. Each pass answers one turn of each."""
        self.counts["taken"] += len(window)
        progress.advance(sum(dialogue.finished for dialogue in window))
        while window := [dialogue for dialogue in window if not dialogue.finished]:
            requests = [*map(self._next_request, window)]
            waiting = {request.key: one for request, one in zip(requests, window, strict=True)}
            for replies in self._ask(requests):
                for key, reply in replies.items():
                    waiting[key].accept(reply)
                progress.advance(sum(waiting[key].finished for key in replies), self._speed())

    def _next_request(self, dialogue: Dialogue) -> Request:
        digest = (request := dialogue.request()).digest
        self._copies[digest] += 1
        copies = self._copies[digest]
        return replace(request, copy=-copies if dialogue.varied else copies - 1)

    def _ask(self, requests: list[Request]) -> Iterator[Replies]:
        """Yield each request's reply, from the journal, or from the engine once it is saved."""
        ready: Replies = {}
        asked: dict[str, Request] = {}

        def prepared() -> Iterator[Request]:
            """Tokenise only as the engine takes requests, so that its devices do not wait."""
            for request in map(self._with_prompt, requests):
                if self.strict and not request.prompt:
                    ready[request.key] = None
                elif saved := self._saved(request):
                    ready[request.key] = saved
                    yield replace(request, saved=True)
                else:
                    asked[request.key] = request
                    self.counts["asked"] += request.last
                    yield request

        pending = prepared()
        try:
            with closing(self.engine.write(pending)) as arriving:
                for replies in arriving:
                    for key, reply in replies.items():
                        self._save(asked.pop(key), reply)
                    if replies:
                        self.journal.sync()
                    yield replies | ready
                    ready.clear()
        except RunError as error:
            # The server is often stopped to free its GPUs. That costs nothing if all that is left
            # to ask are rows that the file has done without before.
            list(pending)
            spared = 0 < len(self.failed) + len(asked) <= self.journal.failed
            if not (spared and self.config.generate.endpoint):
                raise
            ready |= dict.fromkeys(asked, Failure(str(error)))
        yield ready

    def _with_prompt(self, request: Request) -> Request:
        if self.prompter and self.strict:
            return replace(request, prompt=self.prompter.tokens(request))
        with suppress(InputError):  # The server's template may take what ours refuses.
            return replace(request, prompt=self.prompter.render(request) if self.prompter else None)
        return request

    def _key(self, request: Request) -> Key:
        limit = sampling_for(request, self.config.generate).max_new_tokens
        thinking = self.config.data.thinking
        return Key(request.tokens_digest, request.digest, thinking, request.copy, limit)

    def _saved(self, request: Request) -> Message | Failure | None:
        key, inventing = self._key(request), not request.messages
        found = self.journal.find(key, self.author, inventing)
        if not found and self.earlier and (found := self.earlier.find(key, self.author, inventing)):
            self.journal.add(key, self.author, found)
        return found

    def _save(self, request: Request, reply: Message | Failure | None) -> None:
        if isinstance(reply, dict):
            if WRITTEN in reply and WEIGHTS in self.author.facts:
                # By this mark, a run for another checkpoint knows that the answer is not its own.
                reply[WRITTEN][WEIGHTS] = self.author.facts[WEIGHTS]
            self.journal.add(self._key(request), self.author, reply)

    def _speed(self) -> str:
        if tokens := self.engine.tokens:
            return f"({tokens:,} tokens, {tokens / (time.monotonic() - self._began):,.0f} tok/s)"
        return f"(read {self.engine.read:,} tokens of prompts)" if self.engine.read else ""
