"""The geometry of a line chart. The template draws it as SVG, and so does all the escaping."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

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


class Series:
    """Values over steps. A long series is drawn by groups of neighbouring steps."""

    def __init__(self) -> None:
        self._steps, self._values, self._weights = array("q"), array("d"), array("d")

    def add(self, step: int, value: float | None, weight: float = 1.0) -> None:
        """Add a step's value, if it has one. A mean is the values' sum over the weights' sum."""
        if value is not None:
            self._steps.append(step)
            self._values.append(value)
            self._weights.append(weight)

    @property
    def total(self) -> float:
        """The sum of all the values."""
        return sum(self._values)

    @property
    def weight(self) -> float:
        """The sum of all the weights."""
        return sum(self._weights)

    @property
    def mean(self) -> float | None:
        """The mean over the whole run."""
        return self.total / self.weight if self.weight else None

    @property
    def peak(self) -> float | None:
        """The largest value of all."""
        return max(self._values, default=None)

    def means(self, scale: float = 1.0) -> list[Point]:
        """Return a point for the mean of each group."""
        sums = (
            (step, sum(self._values[at]), sum(self._weights[at])) for step, at in self._groups()
        )
        return [(step, scale * total / weight) for step, total, weight in sums if weight]

    def peaks(self) -> list[Point]:
        """Return a point for the largest value in each group."""
        return [(step, max(self._values[at])) for step, at in self._groups()]

    def weight_by(self, step: float) -> float:
        """Return the sum of the weights up to a step."""
        return sum(self._weights[: bisect_right(self._steps, step)])

    def _groups(self) -> Iterator[tuple[int, slice]]:
        """Yield each group's last step, and its place in the series."""
        width = len(self._steps) // _MOST_POINTS + 1
        for start in range(0, len(self._steps), width):
            at = slice(start, start + width)
            yield self._steps[at][-1], at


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
