"""Formats the table of `bpfstat compare`."""

import math
from collections.abc import Sequence

from ...model.counters import TIME
from ...render.tables import format_table
from ...text import escape_text
from .changes import Change, SavedCost


def format_comparison_table(verdicts: Sequence[tuple[Change, str]]) -> str:
    rows = [
        [
            format_title(change),
            "time (ns)" if change.event == TIME else escape_text(change.event),
            _format_cost(change.old),
            _format_cost(change.new),
            _format_change(change),
            "; ".join(filter(None, (verdict, _describe_merging(change)))),
        ]
        for change, verdict in verdicts
    ]
    header = ["PROGRAM", "PER RUN", "OLD", "NEW", "CHANGE", ""]
    return format_table(header, rows, numeric=(2, 3, 4))


def format_title(change: Change) -> str:
    return escape_text(
        (change.program or "(unnamed)") + f" ({change.detail})" * bool(change.detail)
    )


def _format_cost(cost: SavedCost | str) -> str:
    if isinstance(cost, str):
        return "-"
    return f"{cost.per_run:.2g}" if 0 < cost.per_run < 0.1 else f"{cost.per_run:.2f}"


def _format_change(change: Change) -> str:
    if change.percent is None:
        return "-"
    if math.isinf(change.percent):
        return "from 0"
    return f"{change.percent:+.1f}%" + f" +-{change.noise:.1f}%" * bool(change.noise)


def _describe_merging(change: Change) -> str:
    counts = [cost.programs for cost in change.costs]
    notes = []
    if max(counts, default=0) > 1:
        notes.append(f"merges {' and '.join(map(str, dict.fromkeys(counts)))} programs")
    if len(change.owners) > 1:
        notes.append(escape_text(f"owners: {', '.join(change.owners)}"))
    return "; ".join(notes)
