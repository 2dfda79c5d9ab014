"""`bench --server`: starts a server with one setting after another, and reports the best line.

The settings are chosen on some prompts, and the reported figures come from the others. Each trial
starts a server, so the search climbs to the best setting in place of sweeping them all. Other work
on a machine only ever slows a timing, so a setting counts by its fastest, and the leaders are timed
twice.
"""

import logging
import os
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from functools import partial
from math import ceil, sqrt
from pathlib import Path
from statistics import fmean

import anyio

from asyncdflash.config import Config, load_config
from asyncdflash.data.read.conversation import Conversation
from asyncdflash.errors import InputError, RunError
from asyncdflash.files import expanded
from asyncdflash.model.target.families import LLAMA_CPP
from asyncdflash.model.target.pretrained import with_images
from asyncdflash.outputs.folder import RunFolder, run_of
from asyncdflash.outputs.serving import PROGRAMS
from asyncdflash.outputs.speedup import (
    DRAFTER,
    MTP,
    NGRAM,
    PAYS,
    PLAIN,
    Bench,
    Setting,
    Trial,
    require_free,
    save_bench,
)
from asyncdflash.progress import Phase, phase
from asyncdflash.serve import BenchOptions, bench, instance
from asyncdflash.serve.comparison import Trained, differences
from asyncdflash.serve.lines import GgufLines, Lines
from asyncdflash.serve.server import Server, Tally, Turn
from asyncdflash.serve.timing import TURNS, rate, time_loads, time_once

log = logging.getLogger(__name__)

_ONE_IN = 4  # of the prompts choose the settings
_OWN_TOKENS = {NGRAM: (3, 7), MTP: (1, 3)}  # that a server's own drafting is tried with
_NOISY = 0.1
_READING = {"paths", "columns", "skip_malformed", "unpack_json", "images", "image_folder"}
# With the anchor, these make the batch sizes that servers' kernels and graphs are built for.
_TOKENS = (1, 2, 3, 5, 7, 11, 15, 23, 31)
_COARSE = (1, 3, 7, 15)  # Speed is not smooth in the number, so the climb starts from their best.
_HOPELESS = 0.85  # of the best speed
_CLOSE, _LEADERS = 0.9, 3

Rates = Mapping[Setting, Sequence[float]]  # tokens a second; a setting that failed has none


def tune(config: Config, place: Path, name: str, options: BenchOptions) -> Bench:
    """Find the fastest way to serve a run's drafter in the server of this `name`."""
    server = next((one for one in PROGRAMS if one.lower() == name.lower()), None)
    if not server:
        raise InputError(f"--server {name}: it should be {', '.join(PROGRAMS).lower()}")
    if options.target_gguf and server != LLAMA_CPP:
        raise InputError(f"--target-gguf is for llama.cpp, and {server} loads the target itself")
    run = run_of(expanded(place)) or RunFolder(place)
    run.record()
    if not (run.drafter / "config.json").is_file():
        raise InputError(f"{run.path} has no drafter yet; finish that run first")
    require_free(run.path)
    trained = Trained(str(run.drafter), _with_its_data(config, run))
    config = with_images(trained.config)
    lines = (GgufLines if server == LLAMA_CPP else Lines)(server, run, config, options)
    chats = bench.read_prompts(config, options, trained.prompts)
    if len(chats) < _ONE_IN:
        raise InputError(
            f"bench needs {_ONE_IN} prompts or more that the drafter was not trained on, and read "
            f"{len(chats)}; pass others as --data" + ", or raise --limit" * bool(options.limit)
        )
    with run.locked("wait until it has ended"), lines.ready():
        contest = _Contest(lines, trained, config, chats, options.concurrencies)
        result = anyio.run(contest.hold)
        save_bench(run.path, result)
    return result


def _with_its_data(config: Config, run: RunFolder) -> Config:
    """With no data, or with the run's own, the files are read as the run read them, but whole."""
    own, given = load_config(run.config).data, config.data
    if not {os.path.abspath(expanded(name)) for name in given.paths} <= {*own.paths}:
        return config
    kept = own.model_dump(include=_READING)
    return config.changed(data=kept | given.model_dump(exclude_unset=True))


class _Contest:
    """The settings' timings, each in an instance of its own."""

    def __init__(
        self,
        lines: Lines,
        trained: Trained,
        config: Config,
        chats: list[Conversation],
        concurrencies: list[int],
    ) -> None:
        self._lines, self._trained, self._concurrencies = lines, trained, concurrencies
        # The line sets the thinking switch, so the requests leave it alone, as a client's would.
        client = config.changed(data={"thinking": None})
        self._clients = [bench.as_a_client(chat, client) for chat in chats]
        asks = [ask.sampled(trained.sampling) for ask in self._clients]
        self._choosing = asks[_ONE_IN - 1 :: _ONE_IN]
        self._reporting = [ask for at, ask in enumerate(asks, 1) if at % _ONE_IN]
        self._grid = Grid(trained.spec.drafted, lines.vocabularies, lines.quantisations)
        self._own = [NGRAM, MTP] if lines.has_mtp else [NGRAM]
        self._turns: dict[Setting, list[Turn]] = {}
        self._errors: dict[Setting, str] = {}
        self._seconds_to_start = 0.0

    @property
    def _rates(self) -> Rates:
        return {one: [rate([turn]) for turn in turns] for one, turns in self._turns.items()}

    @asynccontextmanager
    async def _started(self, setting: Setting) -> AsyncIterator[Server]:
        lines, patience = self._lines, self._trained.sampling.timeout_seconds
        options, endpoint = instance.local_options(lines.server)
        line, began = lines.line(setting, options), time.monotonic()
        async with instance.running(
            lines.server, lines.program, line, endpoint, lines.output, patience
        ) as server:
            await server.introduce(None, bool(lines.target.base))
            self._seconds_to_start = time.monotonic() - began
            yield server

    async def hold(self) -> Bench:
        """Choose the best setting of each method, and then time those on the other prompts."""
        await self._choose()
        best, plain = ranked(self._rates, DRAFTER)[0], Setting(PLAIN)
        rivals = [one for method in self._own for one in ranked(self._rates, method)[:1]]
        self._lines.keep(best)
        finalists = [best, plain, *rivals]
        # Finer turns cancel more of a machine's drift, but each needs the server started again.
        visits = TURNS if self._seconds_to_start < self._turns[plain][0].seconds else 2
        starts = [partial(self._started, one) for one in finalists]
        timings = await time_loads(self._concurrencies, starts, self._reporting, visits)
        with phase("comparing the server with the drafter's training"):
            async with self._started(best) as server:
                found = await differences(server, self._trained, self._clients, timings[0].tally)
        result = bench.summed_up(
            self._lines.server, timings, len(self._reporting), self._trained.sampling, found
        )
        speedups = dict(zip(finalists, timings[0].speedups, strict=True))
        tried = {one: self._trial(one, speedups.get(one)) for one in self._turns}
        return _judged(
            replace(
                result,
                tried=[*tried.values()],
                noise=_noise(self._rates),
                drafted_tokens=best.drafted_tokens,
                best_drafted_tokens=best.drafted_tokens,
                best_speedup_estimate=tried[best].speedup,
            ),
            tried[best],
            max((tried[one] for one in rivals), key=lambda t: t.final_speedup or 0, default=None),
        )

    async def _choose(self) -> None:
        own = [Setting(method, tokens) for method in self._own for tokens in _OWN_TOKENS[method]]
        expected = self._grid.usual_trials + len(own) + 2
        with phase("choosing the settings", expected, "trials") as progress:
            await self._try(Setting(PLAIN), progress)
            self._say_how_long(expected)
            while setting := self._grid.next_trial(self._rates):
                progress.total = max(expected, progress.done + len(own) + 2)
                await self._try(setting, progress)
            progress.total = progress.done + len(own) + 1
            for setting in [*own, Setting(PLAIN)]:
                await self._try(setting, progress)

    async def _try(self, setting: Setting, progress: Phase) -> None:
        """Time a setting. A failure ends `bench` unless the baseline and a drafter have run."""
        turns = self._turns.setdefault(setting, [])
        try:
            async with self._started(setting) as server:
                turns.append(await time_once(server, self._choosing, self._concurrencies[0]))
            speedup = rate(turns[-1:]) / rate(self._turns[Setting(PLAIN)])
            log.info("%s: %.1f tokens a second (%.2f)", setting, rate(turns[-1:]), speedup)
        except RunError as error:
            if setting.method == PLAIN or not ranked(self._rates, DRAFTER):
                raise
            log.warning("leaving out %s, since %s", setting, error)
            self._errors[setting] = str(error).partition(":")[0]  # The rest may quote a prompt.
            turns.clear()
        progress.advance(quietly=True)

    def _say_how_long(self, trials: int) -> None:
        finals = (2 + len(self._own)) * len({*self._concurrencies})
        work = (trials + finals * (_ONE_IN - 1) + 2) * self._turns[Setting(PLAIN)][0].seconds
        seconds = work + (trials + 2 * finals + 1) * self._seconds_to_start
        log.info(
            "this will take about %d min; a lower --limit or --max-new-tokens is quicker",
            ceil(seconds / 60),
        )

    def _trial(self, setting: Setting, final: float | None) -> Trial:
        rates, plain = self._rates[setting], max(self._rates[Setting(PLAIN)])
        # A round in which no n-gram matched is not counted, so its length would mislead.
        tally = Tally.total(t.tally for t in self._turns[setting] if setting.method != NGRAM)
        return Trial(
            **vars(setting),
            timings=len(rates),
            tokens_per_second=max(rates) if rates else None,
            speedup=max(rates) / plain if rates else None,
            acceptance_length=tally.length,
            final_speedup=final,
            command=self._lines.line(setting) if final else None,
            error=self._errors.get(setting),
        )


class Grid:
    """The settings of a drafter that drafts at `most` so many tokens."""

    def __init__(
        self, most: int, vocabularies: Sequence[int | None], quantisations: Sequence[str | None]
    ) -> None:
        tokens = [count for count in _TOKENS if count < most] + [most]
        self.axes: dict[str, Sequence[object]] = {
            "draft_vocab": vocabularies,
            "quantize": quantisations,
            "drafted_tokens": tokens,
        }
        self._coarse = [Setting(DRAFTER, n) for n in tokens if n in (*_COARSE, most)]

    @property
    def usual_trials(self) -> int:
        """About how many trials a search takes."""
        return sum(map(len, self.axes.values())) + _LEADERS

    def next_trial(self, rates: Rates) -> Setting | None:
        """The setting to time now, or None once the best is known."""
        order = ranked(rates, DRAFTER)
        top = max(rates[order[0]]) if order else 0.0
        for setting in self._coarse:
            if setting not in rates:
                return setting
            past_the_best = order and setting.drafted_tokens > order[0].drafted_tokens
            if past_the_best and max(rates[setting], default=0) < _HOPELESS * top:
                break
        untried = (one for best in order[:1] for one in self._around(best) if one not in rates)
        close = (one for one in order[:_LEADERS] if max(rates[one]) > _CLOSE * top)
        return next(untried, None) or next((one for one in close if len(rates[one]) < 2), None)

    def _around(self, setting: Setting) -> Iterator[Setting]:
        for name, values in self.axes.items():
            at = values.index(getattr(setting, name))
            for value in [*values[at + 1 : at + 2], *values[max(at - 1, 0) : at]]:
                yield replace(setting, **{name: value})  # type: ignore[arg-type]


def ranked(rates: Rates, method: str) -> list[Setting]:
    """The settings of a method that have run, with the fastest first."""
    ran = [setting for setting, taken in rates.items() if taken and setting.method == method]
    return sorted(ran, key=lambda setting: -max(rates[setting]))


def _noise(rates: Rates) -> float:
    """By what share two timings of the same work typically differ: the root of the mean square."""
    repeated = [taken for taken in rates.values() if len(taken) > 1]
    return sqrt(fmean((max(taken) / min(taken) - 1) ** 2 for taken in repeated))


def _judged(result: Bench, best: Trial, rival: Trial | None) -> Bench:
    """Give the result the drafter's line, or else the reason not to use it."""
    speedup, noise = best.final_speedup or 0.0, result.noise or 0.0
    other = (rival and rival.final_speedup) or 0.0
    bar, differed = max(PAYS, other), f"two timings of the same work differed by {noise:.0%}"
    lowest, *_, highest = sorted([*(result.speedup_range or [speedup]), best.speedup or speedup])
    if noise > _NOISY and lowest < bar < highest:
        reason = (
            f"This machine is too noisy to judge: {differed}. Its speed-ups ran from "
            f"{lowest:.2f} to {highest:.2f}, and a drafter needs {bar:.2f}. Stop other work here, "
            "or raise --limit, and run `bench` again."
        )
        return replace(result, reason=reason)
    rough = f"The figures are rough, as {differed}. For a surer choice, stop other work here."
    findings = result.findings + bench.about_gain(result) + [rough] * (noise > _NOISY)
    result = replace(result, findings=findings)
    if speedup >= bar:
        return replace(result, command=best.command)
    reason = f"Do not use a drafter here: at its best it runs at {speedup:.2f} times plain speed"
    if rival and other >= PAYS:
        reason += f", and {result.server}'s own {rival.title} runs at {other:.2f}."
    else:
        reason += f", and a drafter is worth serving from {PAYS}."
    return replace(result, reason=reason)
