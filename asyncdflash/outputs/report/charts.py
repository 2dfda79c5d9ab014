"""The geometry of a line chart. The template draws it as SVG, and so does all the escaping."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

Point = tuple[float, float]

WIDTH, HEIGHT = 460, 190
LEFT, RIGHT, TOP, BOTTOM = 44, 444, 10, 166
_MOST_POINTS = 256
_MOST_DOTS = 30
_TICKS = 4


@dataclass(frozen=True)
class Line:
    """One line of a chart, in the picture's coordinates."""

    name: str
    colour: int  # its place among the chart's series, whether or not those before it have points
    path: str
    dots: list[tuple[float, float, str]]  # x, y, and what hovering says


@dataclass(frozen=True)
class Chart:
    """A chart's lines, and the position and label of each tick on its axes."""

    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    along: str  # "step", or a unit of time


@dataclass(slots=True)
class _Bucket:
    """The values of some neighbouring steps, which are drawn as one point."""

    step: int = 0  # the last
    count: int = 0
    total: float = 0.0
    weight: float = 0.0
    peak: float = -math.inf

    def add(self, step: int, count: int, total: float, weight: float, peak: float) -> None:
        """Take in a value, or another bucket's fields."""
        self.step, self.count, self.peak = step, self.count + count, max(self.peak, peak)
        self.total, self.weight = self.total + total, self.weight + weight


class Series:
    """Values over steps. Neighbours are merged as they come, so there are always few to draw."""

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._width = 1

    def add(self, step: int, value: float | None, weight: float = 1.0) -> None:
        """Add a step's value, if it has one. A mean is the values' sum over the weights' sum."""
        if value is None:
            return
        buckets = self._buckets
        if not buckets or buckets[-1].count == self._width:
            if len(buckets) == _MOST_POINTS:
                for left, right in zip(buckets[::2], buckets[1::2], strict=True):
                    left.add(*astuple(right))
                del buckets[1::2]
                self._width *= 2
            buckets.append(_Bucket())
        buckets[-1].add(step, 1, value, weight, value)

    @property
    def total(self) -> float:
        """The sum of all the values."""
        return sum(one.total for one in self._buckets)

    @property
    def weight(self) -> float:
        """The sum of all the weights."""
        return sum(one.weight for one in self._buckets)

    @property
    def mean(self) -> float | None:
        """The mean over the whole run."""
        return self.total / self.weight if self.weight else None

    @property
    def peak(self) -> float | None:
        """The largest value of all."""
        return max((one.peak for one in self._buckets), default=None)

    def means(self, scale: float = 1.0) -> list[Point]:
        """Return a point for the mean of each group of neighbouring steps."""
        return [(one.step, scale * one.total / one.weight) for one in self._buckets if one.weight]

    def running_weights(self) -> list[Point]:
        """Return a point for the sum of the weights up to the end of each group."""
        sums = itertools.accumulate(one.weight for one in self._buckets)
        return [(one.step, weight) for one, weight in zip(self._buckets, sums, strict=True)]

    def peaks(self) -> list[Point]:
        """Return a point for the largest value in each group of neighbouring steps."""
        return [(one.step, one.peak) for one in self._buckets]


def chart(
    series: Mapping[str, Sequence[Point]],
    end: float,
    *,
    along: str = "step",
    floor: float = 0.0,
    ceiling: float | None = None,
    unit: str = "",
) -> Chart | None:
    """Lay the named lines out from 0 to `end`, or return None if none has a point.

    A value above `ceiling` goes off the top of the picture.
    """
    if not any(series.values()):
        return None
    if ceiling is None:
        ceiling = max(value for points in series.values() for _, value in points)
    pitch = _pitch(ceiling - floor)
    rows = max(1, math.ceil((ceiling - floor) / pitch - 1e-9))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / (end or 1), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min((value - floor) / (rows * pitch), 100), 1)

    def at(step: float) -> str:
        return f"step {step:,.0f}" if along == "step" else f"{step:,.1f} {along}"

    lines = [
        Line(
            name,
            colour,
            " ".join(f"{x(step)},{y(value)}" for step, value in points),
            [
                (x(step), y(value), f"{at(step)}: {value:,.2f}{unit}")
                for step, value in (points if len(points) <= _MOST_DOTS else [])
            ],
        )
        for colour, (name, points) in enumerate(series.items())
        if points
    ]
    stride = max(1.0, _pitch(end)) if along == "step" else _pitch(end)
    steps = (index * stride for index in range(int(end / stride) + 1))
    values = (floor + row * pitch for row in range(rows + 1))
    return Chart(
        lines,
        [(x(step), _short(step)) for step in steps],
        [(y(value), _short(value) + unit) for value in values],
        along,
    )


def _pitch(span: float) -> float:
    """Choose a round distance between ticks."""
    rough = (span if span > 1e-6 else 1.0) / (_TICKS + 1)
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * times for times in (1, 2, 5, 10) if power * times >= rough)


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
