"""The geometry of a line chart. The template draws it as SVG, and so does all the escaping."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")
Point = tuple[float, float]

WIDTH, HEIGHT = 460, 190
LEFT, RIGHT, TOP, BOTTOM = 44, 444, 10, 166
MOST_POINTS = 200
_MOST_DOTS = 30
_TICKS = 4


@dataclass(frozen=True)
class Line:
    name: str
    path: str
    dots: list[tuple[float, float, str]]  # x, y, and what hovering says


@dataclass(frozen=True)
class Chart:
    lines: list[Line]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def buckets(items: Sequence[T]) -> Iterator[Sequence[T]]:
    """Runs of neighbours, few enough to draw one point for each."""
    count = min(len(items), MOST_POINTS)
    for index in range(count):
        yield items[index * len(items) // count : (index + 1) * len(items) // count]


def chart(
    series: Mapping[str, Sequence[Point]],
    last_step: int,
    *,
    floor: float = 0.0,
    ceiling: float | None = None,
    unit: str = "",
) -> Chart | None:
    """Over steps. What lies above `ceiling` leaves the top of the picture."""
    series = {name: points for name, points in series.items() if points}
    if not series:
        return None
    if ceiling is None:
        ceiling = max(value for points in series.values() for _, value in points)
    pitch = _pitch(ceiling - floor)
    rows = max(1, math.ceil((ceiling - floor) / pitch - 1e-9))

    def x(step: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * step / max(1, last_step), 1)

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * min((value - floor) / (rows * pitch), 100), 1)

    lines = [
        Line(
            name,
            " ".join(f"{x(step)},{y(value)}" for step, value in points),
            [
                (x(step), y(value), f"step {step:,.0f}: {value:,.2f}{unit}")
                for step, value in (points if len(points) <= _MOST_DOTS else [])
            ],
        )
        for name, points in series.items()
    ]
    steps = range(0, last_step + 1, max(1, int(_pitch(last_step))))
    values = (floor + row * pitch for row in range(rows + 1))
    return Chart(
        lines,
        [(x(step), _short(step)) for step in steps],
        [(y(value), _short(value) + unit) for value in values],
    )


def _pitch(span: float) -> float:
    """A round distance between ticks."""
    rough = (span if span > 1e-6 else 1.0) / (_TICKS + 1)
    power = 10.0 ** math.floor(math.log10(rough))
    return next(power * times for times in (1, 2, 5, 10) if power * times >= rough)


def _short(value: float) -> str:
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if value >= size:
            return f"{value / size:.4g}{suffix}"
    return f"{value:.4g}"
