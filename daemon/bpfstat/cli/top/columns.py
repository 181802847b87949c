"""Formats rates as table cells, and chooses the columns that fit a width."""

import math
import re
from collections.abc import Callable, Collection, Sequence
from itertools import accumulate
from typing import NamedTuple

from ...model.display_value import ABSENT
from ...model.rates import HISTORY, ProgramRates
from ...render.tables import format_table, get_text_width, pad_text
from ...text import escape_text

_MIN_TEXT_WIDTH = 8
_PREFERRED_TEXT_WIDTH = 16
_GAP = " "
# A number with its marks and unit. Digits inside an identifier, as in `eth0`, do not match.
_NUMBER = re.compile(r"(?<!\w)[~<>+x]*\d+(?:[,.:]\d+)*[kMGT]?%?(?: (?:[KMGT]i)?B\b)?")
# Shown even when empty, as before the first refresh, so that the table does not shift.
_ALWAYS_SHOWN = {"NAME", "CPU%", "RUNS/S", "NS/RUN", "HISTORY"}


class Glyphs(NamedTuple):
    bars: str = "▁▂▃▄▅▆"  # Taller bars would merge with the row above.
    ellipsis: str = "…"


ASCII = Glyphs("_.-=*#", ">")


class Column(NamedTuple):
    title: str
    get_value: Callable[[ProgramRates], object]
    numeric: bool = False
    sort: str = ""
    optional: bool = False  # shown only if the terminal is wide enough

    def format_cell(self, rates: ProgramRates) -> str:
        return escape_text(str(self.get_value(rates) or "-"))


def draw_sparkline(history: Sequence[float | None], width: int, bars: str) -> str:
    """Draw bars with the latest on the right, scaled to the largest value that is shown."""
    shown = history[-width:]
    peak = max((value or 0 for value in shown), default=0)
    return "".join(
        bars[max(math.ceil(value / peak * len(bars)) - 1, 0)] if value else " " for value in shown
    ).rjust(width)


def build_columns(programs: Sequence[ProgramRates]) -> list[Column]:
    events = sorted({event for rates in programs for event in rates.per_run})
    return [
        Column("ID", lambda r: r.row.identity.id, True, "id"),
        Column("NAME", lambda r: r.row.identity.name, sort="name"),
        Column("TYPE", lambda r: r.row.identity.type, optional=True),
        Column("METHOD", _format_method, optional=True),
        Column("CPU%", lambda r: r.cpu_text, True, "cpu"),
        Column("RUNS/S", lambda r: r.runs_per_second, True, "runs"),
        Column("NS/RUN", lambda r: r.ns_per_run, True, "ns"),
        Column("IPC", lambda r: r.ipc, True, "ipc"),
        *map(_build_event_column, events),
        Column("OWNER", lambda r: r.row.owner, sort="owner"),
        Column("ATTACHED", lambda r: r.attached_text, sort="attached"),
    ]


def fit_columns(
    programs: Sequence[ProgramRates], width: int, glyphs: Glyphs, sort: str
) -> list[tuple[Column, int]]:
    """Choose the columns and their widths. An empty column is dropped, unless it is sorted by."""
    bar_count = min(max(width // 10, len("HISTORY")), HISTORY)
    columns = build_columns(programs)
    columns.insert(
        -2, Column("HISTORY", lambda c: draw_sparkline(c.history, bar_count, glyphs.bars))
    )
    columns = [
        column
        for column in columns
        if column.title in _ALWAYS_SHOWN
        or column.sort == sort
        or any(column.format_cell(c) != "-" for c in programs)
    ]
    widths = {
        # Numeric columns start at their usual maximum width, so that the table does not shift.
        column: max(
            6 * (column.numeric and column.sort != "id"),
            *map(get_text_width, [column.title, *map(column.format_cell, programs)]),
        )
        for column in columns
    }
    weights = {c: _get_weight(c.title) for c in columns if c.sort and not c.numeric}
    optional = [column for column in columns if column.optional]
    optional.sort(key=lambda column: (column.title != "TYPE", not column.numeric))
    _shrink_columns(widths, width, weights, 30, optional)
    _shrink_columns(widths, width, weights, _MIN_TEXT_WIDTH, columns[::-1])
    return list(widths.items())


def fit_table(
    header: Sequence[str],
    rows: Sequence[Sequence[str]],
    numeric: Collection[int],
    width: int,
    glyphs: Glyphs,
    drop_order: Sequence[int],
) -> list[str]:
    """Format a table within `width` cells: shorten texts, then drop columns in `drop_order`."""
    widths = dict(enumerate(max(map(get_text_width, c)) for c in zip(header, *rows, strict=True)))
    if sum(widths.values()) + 2 * (len(widths) - 1) <= width:
        return format_table(header, rows, numeric).split("\n")
    weights = {i: _get_weight(title) for i, title in enumerate(header) if i not in numeric}
    optional = [index for index in drop_order[:1] if index not in numeric]
    _shrink_columns(widths, width, weights, _PREFERRED_TEXT_WIDTH, optional)
    _shrink_columns(widths, width, weights, _MIN_TEXT_WIDTH, drop_order)
    return [
        _GAP.join(_fit_cell(row[i], size, i in numeric, glyphs) for i, size in widths.items())
        for row in (header, *rows)
    ]


def _get_weight(title: str) -> int:
    """The name identifies a row, so it keeps twice the width of other texts."""
    return 2 if title == "NAME" else 1


def _shrink_columns[Key](
    widths: dict[Key, int],
    table_width: int,
    text_weights: dict[Key, int],
    min_text_width: int,
    drop_order: Sequence[Key],
) -> None:
    """Reduce `widths` in place to `table_width`. Numeric columns can only be dropped."""

    def get_excess(min_width: float = math.inf) -> float:
        sizes = [min(n, min_width) if key in text_weights else n for key, n in widths.items()]
        return sum(sizes) + len(_GAP) * (len(sizes) - 1) - table_width

    for key in drop_order:
        if get_excess(min_text_width) > 0:
            widths.pop(key, None)
    while get_excess() > 0 and (
        wide := [key for key in text_weights if widths.get(key, 0) > min_text_width]
    ):
        widths[max(wide, key=lambda key: widths[key] / text_weights[key])] -= 1


def truncate_text(text: str, width: int, glyphs: Glyphs, keep_end: bool = False) -> str:
    """Pad or shorten text to exactly `width` terminal cells. A number is never split."""
    if get_text_width(text) > width:
        cell_counts = accumulate(map(get_text_width, text[::-1] if keep_end else text))
        length = sum(used < width for used in cell_counts)
        index = len(text) - length if keep_end else length
        for number in _NUMBER.finditer(text):
            if number.start() < index < number.end():
                index = number.end() if keep_end else number.start()
        text = glyphs.ellipsis + text[index:] if keep_end else text[:index] + glyphs.ellipsis
    return pad_text(text, width)


def format_cells(
    texts: Sequence[str], layout: Sequence[tuple[Column, int]], glyphs: Glyphs
) -> list[str]:
    """Fit a row's texts to their columns."""
    return [
        _fit_cell(text, width, column.numeric, glyphs) + _GAP
        for text, (column, width) in zip(texts, layout, strict=True)
    ]


def _fit_cell(text: str, width: int, is_numeric: bool, glyphs: Glyphs) -> str:
    # A path keeps its end, which distinguishes it. A ranked list of shares keeps its start.
    keep_end = "/" in text and "%" not in text
    return text.rjust(width) if is_numeric else truncate_text(text, width, glyphs, keep_end)


def _build_event_column(event: str) -> Column:
    return Column(
        escape_text(f"{event}/run"), lambda r: r.per_run.get(event, ABSENT), True, "", True
    )


def _format_method(rates: ProgramRates) -> str:
    return (rates.row.method or "none") + "!" * bool(rates.row.unprobed)
