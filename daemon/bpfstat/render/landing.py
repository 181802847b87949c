"""The page at `/`: the most expensive programs at present, and what is not being measured."""

import heapq
import re
import socket
from pathlib import Path

from tornado.escape import xhtml_escape
from tornado.template import Template

from .. import __version__
from ..model.display_value import MARKS
from ..model.rates import ProgramRates, Rates, sum_cpu_percent
from ..model.snapshot import Snapshot
from ..text import escape_text
from . import map_table
from .messages import build_cost_notes, list_limitations
from .program_notes import build_program_notes

_MAX_ROWS = 25
_MAX_MAP_ROWS = 10
# Read at import, because there may be no free descriptor when the page is requested.
_TEMPLATE = Template(Path(__file__).with_suffix(".html").read_text(), "landing.html")


def render_landing_page(earlier: Snapshot, later: Snapshot, telemetry_path: str) -> bytes:
    """Render the rates between two snapshots."""
    rates = Rates()
    rates.update(earlier)
    programs, totals = rates.update(later)
    notes = (
        list_limitations(later) + build_cost_notes(later.costs) + build_program_notes(later.rows)
    )
    return _TEMPLATE.generate(
        host=socket.gethostname(),
        version=__version__,
        telemetry_path=telemetry_path,
        loaded=sum(member.loaded for row in later.rows for member in row.members),
        seconds=later.taken_at - earlier.taken_at,
        programs=heapq.nlargest(_MAX_ROWS, programs, key=_get_sort_key),
        total=sum_cpu_percent(programs, totals),
        hooks={hook: percent for hook, percent in sorted(totals.hooks.items()) if percent.value},
        owners=totals.owners[:_MAX_ROWS],
        marks=MARKS,
        notes=[_format_note(line) for line in notes],
        maps=later.maps and later.maps.sort_and_cap(cap=_MAX_MAP_ROWS),
        map_table=map_table,
        format_note=_format_note,
        escape_text=escape_text,
    )


def _get_sort_key(program: ProgramRates) -> tuple[float, float]:
    return program.cpu_percent.value or 0, program.runs_per_second.value or 0


def _format_note(text: str) -> str:
    """Escape a note, and wrap text in backticks in <code>."""
    return re.sub(r"`([^`]*)`", r"<code>\1</code>", xhtml_escape(text))
