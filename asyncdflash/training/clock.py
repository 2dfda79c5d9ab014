"""`train.minutes`: how many answers and steps the time allows, by the rates that are measured."""

import logging
import math
import time
from collections import deque
from collections.abc import Mapping

from asyncdflash.plan.minutes import FEWEST_ANSWERS, Prices
from asyncdflash.plan.schedule import Schedule

log = logging.getLogger(__name__)

_STRETCHES = 25  # of a run's steps, between which their number can change
_FIRST_STRETCH = 2  # steps, since their time is only estimated until then
_TOLERANCE = 0.03  # of the whole time, by which the end may be early or late
_ENDING = 4  # the last measurements, in units of an ordinary one
_SAVING_RATE = 1e8  # bytes of checkpoint a second, for writing it, checking it and exporting
_OVERHEAD_SLOTS = 3  # what a step costs beside its blocks, for each of them
FEWEST_STEPS = 2 * _FIRST_STRETCH


class Clock:
    """A run's time, which earlier invocations may have `spent` some of."""

    def __init__(self, minutes: float | None, began: float, spent: float) -> None:
        """This invocation `began` at that time of day, which is the same in all its processes."""
        self.seconds = 60 * (minutes or math.inf)
        self._zero = time.monotonic() - (time.time() - began) - spent

    @property
    def spent(self) -> float:
        """The seconds that the run has taken so far."""
        return time.monotonic() - self._zero

    @property
    def left(self) -> float:
        """The seconds that remain."""
        return self.seconds - self.spent


class Rounds:
    """Tells the job that writes answers how many conversations to take next."""

    def __init__(self, clock: Clock, prices: Prices, batch: int) -> None:
        self._clock, self._prices, self._batch = clock, prices, batch
        self._asked, self._tokens, self._since = 0, 0, clock.spent
        self.sizes: list[int] = []

    def __call__(self, counts: Mapping[str, int]) -> int:
        """The next round's size, or 0. Answers that come from the journal tell nothing of speed."""
        taken, now = counts["taken"], self._clock.spent
        if asked := counts["asked"] - self._asked:
            tokens = counts["tokens"] - self._tokens
            self._prices = self._prices.measured(asked, tokens, now - self._since)
        self._asked, self._tokens, self._since = counts["asked"], counts["tokens"], now
        size = self._prices.more(self._clock.left, taken)
        if size and (asked or not taken):
            log.info("there is time to answer about %s conversations", f"{taken + size:,}")
        if not counts["asked"]:  # The rate is only an estimate so far.
            size = min(size // 2, 2 * self._batch)
        elif size > 2 * self._batch:
            size //= 2
        elif 8 * size < min(taken, 4 * self._batch):  # So small a batch would be slow.
            size = 0
        size -= size % self._batch if size > self._batch else 0
        self.sizes.append(max(size, FEWEST_ANSWERS - taken, 0))
        return self.sizes[-1]


class Stretches:
    """Moves a run's last step so that the run ends on time, but never past its `limit`."""

    def __init__(self, clock: Clock, schedule: Schedule, limit: int, checkpoint_bytes: int) -> None:
        self._clock, self._schedule, self._limit = clock, schedule, limit
        self._saving = checkpoint_bytes / _SAVING_RATE
        self._recent: deque[tuple[float, float]] = deque(maxlen=3)  # seconds and work

    def next_end(self, done: int) -> int:
        """The last step of the stretch that follows this one."""
        leg = self._schedule.legs[-1]
        if not self._recent:
            return min(done + _FIRST_STRETCH, leg.total)
        seconds, work = self._recent[-1]
        each = seconds / work * self._work(done + 1)
        # However wrong the total is, the clock is read again soon.
        size = min((leg.total - leg.origin) / _STRETCHES, self._clock.seconds / _STRETCHES / each)
        return min(done + math.ceil(size), leg.total)

    def total(self, steps: range, seconds: float, measuring: float, measurements: int) -> int:
        """The run's last step, now that these `steps` have taken `seconds`.

        So many `measurements` are still to come before the end, of `measuring` seconds each.
        """
        schedule, done = self._schedule, steps[-1]
        self._recent.append((seconds, sum(map(self._work, steps))))
        spent, work = map(sum, zip(*self._recent, strict=True))
        each = spent / work * (schedule.mean_block_size(done) + _OVERHEAD_SLOTS)
        room = self._clock.left - (measurements + _ENDING) * measuring - self._saving
        if abs(room - (schedule.total - done) * each) <= _TOLERANCE * self._clock.seconds:
            return schedule.total
        return min(done + max(1, int(room / each)), self._limit)

    def _work(self, step: int) -> int:
        return self._schedule.block_size - self._schedule.missing_slots(step) + _OVERHEAD_SLOTS
