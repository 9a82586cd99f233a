"""Chart geometry in percent of the plot area, which the page template draws as SVG at any width."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Float

type Values = Float[np.ndarray, " n"] | list[float] | list[float | None]  # None and NaN are missing values
type MarkKind = Literal["line", "bars", "dots", "rings"]

MAX_POINTS = 240  # a line with more than twice as many is downsampled to this
COLOR_COUNT = 8  # the template's CSS classes c0 to c7
GRAY_COLOR_INDEX = 7
X_TICK_COUNT, Y_TICK_COUNT = 4, 5  # approximate
AXIS_PADDING = 0.04  # on each side, as a fraction of the data's range
BAR_WIDTH_PERCENT = 90  # of the spacing between bars


class Series(NamedTuple):
    """`low` and `high` give a line its band, and a dot its error bar."""

    x: Values
    y: Values
    low: Values | None = None
    high: Values | None = None
    label: str | None = None
    kind: MarkKind = "line"
    color_index: int = 0


class Tick(NamedTuple):
    position: float
    label: str


class Mark(NamedTuple):
    """One series in plot coordinates, in which y points downwards."""

    kind: MarkKind
    color_index: int
    line: str  # the `points` attribute of an SVG polyline
    band: str  # that of a polygon; empty without a band
    points: list[list[float]]  # rows of x, y, low and high
    bar_width: float


class ChartLayout(NamedTuple):
    marks: list[Mark]
    x_ticks: list[Tick]
    y_ticks: list[Tick]
    is_bar_chart: bool
    limits: list[float]
    legend: list[tuple[str, int]]  # labels and color indices


@dataclass
class Chart:
    title: str
    x_label: str
    series: list[Series]
    note: str = ""
    limits: list[float] = field(default_factory=list)  # x values in a bar chart, and otherwise y values

    def compute_layout(self) -> ChartLayout | None:
        """Return None if no series has a finite point."""
        tables = [(series, table) for series in self.series if len(table := _to_table(series))]
        if not tables:
            return None
        is_bar_chart, all_rows = tables[0][0].kind == "bars", np.vstack([table for _, table in tables])
        xs, ys = all_rows[:, 0], all_rows[:, 1:].ravel()
        if is_bar_chart:
            spacing = float(np.diff(xs).min(initial=np.inf)) if len(xs) > 1 else max(abs(xs[0]), 1) / 10
            xs, ys = np.concatenate([xs - spacing / 2, xs + spacing / 2, self.limits]), np.append(ys, 0)
        else:
            spacing, ys = 0, np.append(ys, self.limits)
        x_axis, y_axis = _Axis(xs, X_TICK_COUNT), _Axis(ys, Y_TICK_COUNT)
        marks = []
        for series, table in tables:
            x, (y, low, high) = x_axis.to_percent(table[:, 0]), 100 - y_axis.to_percent(table[:, 1:].T)
            band = np.append(x, x[::-1]), np.append(low, high[::-1])
            marks.append(
                Mark(
                    kind="dots" if series.kind == "line" and len(x) == 1 else series.kind,
                    color_index=series.color_index % COLOR_COUNT,
                    line=_format_points(x, y),
                    band="" if series.low is None else _format_points(*band),
                    points=np.column_stack([x, y, low, high]).round(2).tolist(),
                    bar_width=round(BAR_WIDTH_PERCENT * spacing / x_axis.span, 2),
                )
            )
        legend = ((series.label, series.color_index % COLOR_COUNT) for series, _ in tables if series.label)
        return ChartLayout(
            marks=marks,
            x_ticks=x_axis.get_ticks(),
            y_ticks=[Tick(100 - position, label) for position, label in y_axis.get_ticks()],
            is_bar_chart=is_bar_chart,
            limits=[
                float(x_axis.to_percent(limit) if is_bar_chart else 100 - y_axis.to_percent(limit))
                for limit in self.limits
            ],
            legend=list(dict.fromkeys(legend)),
        )


class _Axis:
    """A linear axis that covers `values`, with ticks at multiples of 1, 2 or 5 times a power of ten."""

    def __init__(self, values: Float[np.ndarray, " n"], tick_count: int) -> None:
        low, high = float(values.min()), float(values.max())
        if high - low > 1e-9 * abs(high):
            padding = AXIS_PADDING * (high - low)
        else:  # the values are equal
            padding = max(0.1 * abs(high), 1e-300) if high else 1.0
        starts_at_zero = low == 0 and high != 0
        self.low, self.high = low if starts_at_zero else low - padding, high + padding
        self.span = self.high - self.low
        min_spacing = self.span / tick_count
        magnitude = 10.0 ** math.floor(math.log10(min_spacing))
        self._tick_spacing = next(x * magnitude for x in (1, 2, 5, 10) if x * magnitude >= min_spacing)

    def to_percent[T: (float, np.ndarray)](self, values: T) -> T:
        return 100 * (values - self.low) / self.span

    def get_ticks(self) -> list[Tick]:
        spacing = self._tick_spacing
        values = spacing * np.arange(math.ceil(self.low / spacing), math.floor(self.high / spacing) + 1)
        half_max = np.abs(values).max(initial=0) / 2
        units = (1e9, "B"), (1e6, "M"), (1e3, "k")
        unit, suffix = next(((x, suffix) for x, suffix in units if x <= half_max < 1e3 * x), (1, ""))
        return [
            Tick(round(self.to_percent(x), 2), f"{x / unit:z.6g}{suffix if x else ''}")
            for x in values.tolist()
        ]


def _to_table(series: Series) -> Float[np.ndarray, "rows 4"]:
    """Return the rows (x, y, low, high) that are finite. A long line is downsampled by block means."""
    x, y = np.array(series.x, float), np.array(series.y, float)
    bounds = (y if bound is None else np.array(bound, float) for bound in (series.low, series.high))
    table = np.column_stack([x, y, *(np.where(np.isfinite(bound), bound, y) for bound in bounds)])
    table = table[np.isfinite(table).all(axis=1)]
    if series.kind != "line" or len(table) <= 2 * MAX_POINTS:
        return table
    return np.array([block.mean(axis=0) for block in np.array_split(table, MAX_POINTS)])


def _format_points(xs: Float[np.ndarray, " n"], ys: Float[np.ndarray, " n"]) -> str:
    return " ".join(f"{x:.2f},{y:.2f}" for x, y in zip(xs, ys, strict=True))
