"""Decides which setting `bench` tries next, from the speeds that it has measured so far.

Each trial starts a server, so the search climbs to the best setting in place of sweeping them all.
Other work on a machine only ever slows a timing, so a setting counts by its fastest, and the
leaders are timed twice.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from math import sqrt
from statistics import fmean

from asyncdflash.outputs.speedup import DRAFTER, Setting

Rates = Mapping[Setting, Sequence[float]]  # tokens a second; a setting that failed has none

# With the anchor, these make the batch sizes that servers' kernels and graphs are built for.
_TOKENS = (1, 2, 3, 5, 7, 11, 15, 23, 31)
_COARSE = (1, 3, 7, 15)  # Speed is not smooth in the number, so the climb starts from their best.
_HOPELESS = 0.85  # of the best speed
_CLOSE, _LEADERS = 0.9, 3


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


def noise(rates: Rates) -> float:
    """By what share two timings of the same work typically differ: the root of the mean square."""
    repeated = [taken for taken in rates.values() if len(taken) > 1]
    return sqrt(fmean((max(taken) / min(taken) - 1) ** 2 for taken in repeated))
