"""A rate or ratio with its quality flags, as formatted for `top` and the landing page."""

import math
from collections.abc import Iterable
from typing import NamedTuple

MARKS = {
    "~": "an estimate from a share of the runs, or from samples",
    "<res": "below resolution: it ran, but cost too little to measure",
    "-": "not measured",
    "+": "with the programs that it tail-calls",
}


class DisplayValue(NamedTuple):
    value: float | None = None  # None if not measured or below resolution
    estimated: bool = False
    below_resolution: bool = False

    @classmethod
    def from_value(cls, value: float | None, estimated: bool) -> DisplayValue:
        """Return `ABSENT` unless `value` is finite and non-negative."""
        return cls(value, estimated) if value is not None and 0 <= value < math.inf else ABSENT

    @classmethod
    def sum(cls, values: Iterable[DisplayValue]) -> DisplayValue:
        """Sum the `values` that were measured."""
        measured = [item for item in values if item.value is not None]
        total = sum(item.value or 0 for item in measured) if measured else None
        return cls.from_value(total, any(item.estimated for item in measured))

    def __str__(self) -> str:
        if self.value is None:
            return "<res" if self.below_resolution else "-"
        return "~" * self.estimated + format_compact(self.value)


ABSENT, BELOW_RESOLUTION = DisplayValue(), DisplayValue(below_resolution=True)


def format_compact(value: float) -> str:
    """Format a number with three significant digits, in at most five characters."""
    for suffix in ("", "k", "M", "G", "T"):
        if value < 999.5:
            decimals = 0 if value >= 99.95 or not value else 1 if value >= 9.995 else 2
            return "<0.01" if 0 < value < 0.005 else f"{value:.{decimals}f}{suffix}"
        value /= 1000
    return ">999T"
