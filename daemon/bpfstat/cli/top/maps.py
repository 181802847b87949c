"""The view of maps, on a terminal and as plain text or JSON."""

import json

from ...model.maps import MapReport
from ...render import map_table
from ...render.messages import build_maps_note
from ..maps import build_json_object, format_map_table
from .columns import fit_table, truncate_text
from .report import Frame, format_headline
from .screen import Screen, ScreenLine, Style
from .view import View, get_scroll_step

_HINTS = "q quit  m programs  / search  s by memory  f by fill  ? help"
_MAX_NOTE_LINES = 3
# A narrow terminal drops the last of these columns first.
_PRIORITY = ("FILL", "NAME", "MEMORY", "ENTRIES", "ID", "MAX", "TYPE", "OWNER", "PROGRAMS")
_DROP_ORDER = [map_table.TITLES.index(title) for title in reversed(_PRIORITY)]


def _filter_report(frame: Frame, view: View) -> MapReport | None:
    """Return the frame's report, with only the rows that the view shows, in its order."""
    if frame.error or not (report := frame.snapshot.maps):
        return None
    rows = [r for r in report.rows if view.matches(r.id, r.name, r.type, r.owner, *r.programs)]
    if view.maps_by_fill:
        rows.sort(key=lambda row: 1 if row.fill is None else -row.fill)
    return report._replace(rows=tuple(rows))


def _build_notes(frame: Frame) -> list[str]:
    if frame.error or not (report := frame.snapshot.maps):
        return [frame.error or build_maps_note(frame.snapshot)]
    return [map_table.format_totals(report), *map_table.build_notes(report)]


def format_maps_text(frame: Frame, view: View) -> str:
    report = _filter_report(frame, view)
    table = [format_map_table(report.rows, report.nominal)] if report else []
    return "\n".join([format_headline(frame), *table, *_build_notes(frame), ""])


def format_maps_json(frame: Frame, view: View) -> str:
    report = _filter_report(frame, view)
    fields: dict[str, object] = {"time": round(frame.time, 3)}
    if report:
        return json.dumps(fields | build_json_object(report))
    return json.dumps(fields | {"maps": None, "unavailable": _build_notes(frame)[0]})


class ScreenWithMaps(Screen):
    """Adds the map view, which `m` toggles."""

    _first_map = 0

    def handle_key(self, key: str) -> bool:
        view = self._view
        if self._showing_help or self._is_searching or self.profile:
            return super().handle_key(key)
        if key == "m":
            view.maps = not view.maps
        elif not view.maps or key in ("q", "/", "?", "h", "\x1b"):
            return super().handle_key(key)
        elif key in ("s", "f"):
            view.maps_by_fill, self._first_map = key == "f", 0
        else:
            self._first_map = max(self._first_map + get_scroll_step(key, self._page_size), 0)
        return True

    def build_lines(self, width: int, height: int) -> list[ScreenLine]:
        if self._showing_help or not self._view.maps:
            return super().build_lines(width, height)
        report = _filter_report(self.frame, self._view) or MapReport()
        notes = _build_notes(self.frame)[:_MAX_NOTE_LINES]
        self._page_size = max(height - 3 - len(notes), 1)
        self._first_map = first = max(min(self._first_map, len(report.rows) - self._page_size), 0)
        visible_rows = report.rows[first : first + self._page_size]
        cells = [map_table.format_cells(row, report.nominal) for row in visible_rows]
        titles, *rows = fit_table(
            map_table.TITLES, cells, map_table.NUMERIC, width, self._glyphs, _DROP_ORDER
        )
        search = f"Search: {self._view.search}{'_' if self._is_searching else '  (Esc clears)'}"
        lines = [
            (format_headline(self.frame), Style.BOLD),
            *((note, Style.PLAIN) for note in notes),
            (titles, Style.HEADER),
            *((row, Style.PLAIN) for row in rows + [""] * (self._page_size - len(rows))),
            (search if self._is_searching or self._view.search else _HINTS, Style.HEADER),
        ]
        return [
            [(truncate_text(text, width, self._glyphs), style)] for text, style in lines[:height]
        ]
