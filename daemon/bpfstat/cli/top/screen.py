"""The interactive table's keys and lines. It does not use curses, so tests need no terminal."""

import textwrap
from enum import Enum, auto

from ...model.display_value import MARKS
from ...model.rates import ProgramRates
from ...render.program_notes import build_program_notes
from ...text import escape_text
from . import groups
from .columns import Glyphs, fit_columns, format_cells, truncate_text
from .feed import SnapshotSource
from .profile import ProfilePane
from .report import Frame, build_frame_notes, format_headline, format_hooks_line
from .view import GROUPINGS, SORT_KEYS, View, get_scroll_step

_SORT_SHORTCUTS = dict(zip("dpcrnioa", SORT_KEYS, strict=True))
_DETAIL_LINES = 3
_ENTER = "\n", "KEY_ENTER"
_HINTS = "q quit  / search  < > sort  g group  Enter profile  m maps  ? help  ~ estimate"
_PROFILE_HINTS = "Esc back  Up Down scroll     all values are estimates from samples"
_MARKS = "\n".join(f"  {mark:10}{meaning}" for mark, meaning in MARKS.items())
_HELP = f"""\
Keys
  < >  Left Right     sort by another column
  c r n i             sort by CPU%, RUNS/S, NS/RUN, IPC; again to reverse
  d p o a             sort by id, name, owner, attach point
  g                   group by program, by owner, or by charged cgroup
  /                   search; Enter keeps the search, Esc clears it
  Up Down PgUp PgDn   select the program whose details are shown; also Home, End
  m                   show maps; s and f sort them by memory and by fill
  Enter, q            show the selected program's live profile; quit

Terms
  hook      kernel code that calls programs, such as a tracepoint or a kprobe
  probed    selected with -b, and measured by an fentry/fexit pair
  method    the source of a program's values: probe, kernel (the kernel's
            run-time statistics) or sample (stack samples)

Columns
  CPU%      of one CPU
  NS/RUN    from entry to return, tail calls included
  IPC       instructions per cycle; needs a PMU, and is hidden while empty
  HISTORY   CPU% at each refresh, scaled to the program's own peak
  PROGRAMS  CPU% in an owner's BPF programs; for a map, the programs that use it
  HOOKS     CPU% in the hooks that call an owner's programs
  PROCESS   CPU% of an owner's pod, container, service or processes
  FILL      a map's ENTRIES as a percentage of its MAX

Marks
{_MARKS}
  !         beside METHOD: selected with -b, but not probed; the details say why"""
_HELP_HINTS = "Up Down PgUp PgDn scroll  any other key returns"


class Style(Enum):
    PLAIN = auto()
    BOLD = auto()
    HEADER = auto()
    SORTED = auto()
    SELECTED = auto()


ScreenLine = list[tuple[str, Style]]


class Screen:
    def __init__(
        self, view: View, frame: Frame, glyphs: Glyphs, source: SnapshotSource | None = None
    ) -> None:
        self._source = source or SnapshotSource()
        self.profile: ProfilePane | None = None
        self.frame, self._view, self._glyphs = frame, view, glyphs
        self._is_searching = self._showing_help = False
        self._cursor = self._first_row = self._first_help_row = 0
        self._page_size = 1

    def handle_key(self, key: str) -> bool:
        """Handle a character or a curses key name. Return False to quit."""
        view, page = self._view, self._page_size
        steps = {"<": -1, "KEY_LEFT": -1, ">": 1, "KEY_RIGHT": 1}
        if self._showing_help:
            step = get_scroll_step(key, page)
            self._showing_help = bool(step)
            self._first_help_row = max(self._first_help_row + step, 0) if step else 0
        elif self.profile:
            self.profile.scroll(key, page)
            if key in (*_ENTER, "\x1b", "q"):
                self.profile.close()
                self.profile = None
        elif lines := get_scroll_step(key, page):
            self._cursor = max(self._cursor + lines, 0)
        elif key == "\x1b":
            view.search, self._is_searching = "", False
        elif self._is_searching:
            self._edit_search(key)
        elif key in _ENTER and view.by == "program":
            for rates in view.sort_programs(self.frame.costs)[self._cursor :][:1]:
                self.profile = ProfilePane(self._source, rates.row.identity.id)
        elif key in steps:
            names = list(SORT_KEYS)
            self._sort_by(names[(names.index(view.sort) + steps[key]) % len(names)])
        elif key == "g":
            view.by, self._cursor = GROUPINGS[(GROUPINGS.index(view.by) + 1) % len(GROUPINGS)], 0
        elif key in _SORT_SHORTCUTS:
            self._sort_by(_SORT_SHORTCUTS[key])
        else:
            self._is_searching, self._showing_help = key == "/", key in ("?", "h")
            return key != "q"
        return True

    def build_lines(self, width: int, height: int) -> list[ScreenLine]:
        def make_line(text: str, style: Style = Style.PLAIN) -> ScreenLine:
            return [(truncate_text(text, width, self._glyphs), style)]

        if self._showing_help:
            help_lines, self._page_size = _HELP.splitlines(), max(height - 1, 1)
            self._first_help_row = max(
                min(self._first_help_row, len(help_lines) - self._page_size), 0
            )
            shown = [make_line(text) for text in help_lines[self._first_help_row :]]
            more = "More below  " * (len(shown) > self._page_size)
            return [*_pad_lines(shown, height - 1), make_line(more + _HELP_HINTS, Style.HEADER)]
        if self.profile:
            shown = [make_line(text) for text in self.profile.render_page(width, height - 1)]
            return [*_pad_lines(shown, height - 1), make_line(_PROFILE_HINTS, Style.HEADER)]
        by_program = self._view.by == "program"
        programs = self._view.sort_programs(self.frame.costs) if by_program else []
        totals = [] if by_program else groups.sort_groups(self.frame.totals, self._view)
        count = len(programs) + len(totals)
        detail_lines = _DETAIL_LINES if height >= 12 and by_program else 0
        notes = format_hooks_line(self.frame) + build_frame_notes(self.frame, self._view)
        notes = [self.frame.error] if self.frame.error else notes
        notes = [line for note in notes for line in _wrap_text(note, width)][: height // 4] or [""]
        self._page_size = max(height - 3 - len(notes) - detail_lines, 1)
        self._cursor = max(min(self._cursor, count - 1), 0)
        self._first_row = min(self._first_row, self._cursor, max(count - self._page_size, 0))
        self._first_row = max(self._first_row, self._cursor - self._page_size + 1)

        if by_program:
            rows = self._build_table(programs, width)
        else:
            header, *texts = groups.fit_groups(totals, self._view.by, width, self._glyphs)
            rows = [make_line(header, Style.HEADER)] + [
                make_line(text, Style.SELECTED if index == self._cursor else Style.PLAIN)
                for index, text in enumerate(
                    texts[self._first_row : self._first_row + self._page_size], self._first_row
                )
            ]
        if by_program and not programs and not self.frame.error:
            message = "No program matches." if self.frame.costs else "No program is loaded."
            rows.append(make_line(message))
        details = _format_details(programs[self._cursor], width) if programs else []
        return [
            make_line(format_headline(self.frame, self._view.by), Style.BOLD),
            *(make_line(note, Style.BOLD if self.frame.error else Style.PLAIN) for note in notes),
            *_pad_lines(rows, self._page_size + 1),
            *_pad_lines([make_line(text) for text in details], detail_lines),
            make_line(self._format_prompt(count), Style.HEADER),
        ][:height]

    def _build_table(self, programs: list[ProgramRates], width: int) -> list[ScreenLine]:
        layout = fit_columns(programs, width, self._glyphs, self._view.sort)
        columns = [column for column, _ in layout]
        titles = format_cells([column.title for column in columns], layout, self._glyphs)
        styles = [Style.SORTED if c.sort == self._view.sort else Style.HEADER for c in columns]
        lines = [[*zip(titles, styles, strict=True), (" " * width, Style.HEADER)]]
        for index, rates in enumerate(
            programs[self._first_row : self._first_row + self._page_size], self._first_row
        ):
            row = format_cells([c.format_cell(rates) for c in columns], layout, self._glyphs)
            lines.append([("".join(row), Style.SELECTED if index == self._cursor else Style.PLAIN)])
        return lines

    def _format_prompt(self, match_count: int) -> str:
        if self._is_searching:
            return f"Search: {self._view.search}_"
        if self._view.search:
            suffix = f"of {len(self.frame.costs)}" if self._view.by == "program" else "found"
            return f"Search: {self._view.search}  ({match_count} {suffix}; Esc clears)"
        return _HINTS

    def _sort_by(self, name: str) -> None:
        view = self._view
        view.reverse, view.sort, self._cursor = view.sort == name and not view.reverse, name, 0

    def _edit_search(self, key: str) -> None:
        if key in _ENTER:
            self._is_searching = False
        elif key in ("\x7f", "\b", "KEY_BACKSPACE"):
            self._view.search = self._view.search[:-1]
        elif len(key) == 1 and key.isprintable():
            self._view.search, self._cursor = self._view.search + key, 0


def _format_details(rates: ProgramRates, width: int) -> list[str]:
    """Describe a program with its notes, and the labels that its row may have truncated."""
    row = rates.row
    sentences = [
        f"{row.identity.name or '-'}: {row.identity.type}, method {row.method or 'none'}.",
        "" if rates.loaded else "It has been unloaded.",
        *(f"{note[0].upper()}{note[1:]}." for note in build_program_notes([row])),
        f"Owner: {row.owner}." if row.owner else "",
        f"Attached to: {row.attached_to}." if row.attached_to else "",
    ]
    return _wrap_text(" ".join(filter(None, sentences)), width)


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(escape_text(text), width, break_on_hyphens=False)


def _pad_lines(lines: list[ScreenLine], length: int) -> list[ScreenLine]:
    return (lines + [[]] * length)[:length]
