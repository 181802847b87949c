"""The text that `maps`, `top` and the landing page show for maps."""

import math

from ..model.maps import OTHER, MapReport, MapRow
from ..text import escape_text, truncate_list

TITLES = ("ID", "NAME", "TYPE", "MEMORY", "ENTRIES", "MAX", "FILL", "OWNER", "PROGRAMS")
NUMERIC = {0, 3, 4, 5, 6}


def format_size(size: float | None, nominal: bool = False) -> str:
    if size is None:
        return "-"
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if size < 1024 or unit == "TiB":
            break
        size /= 1024
    return f"{'~' * nominal}{size:.{int(unit != 'B')}f} {unit}"


def format_percent(fill: float) -> str:
    """Only a full map shows 100%, and only an empty one 0%."""
    return "<1%" if 0 < fill < 0.01 else f"{math.floor(round(fill * 100, 9))}%"


def format_cells(row: MapRow, nominal: bool) -> list[str]:
    unknown = "?" if row.uncounted else "-"
    return [
        str(row.id or "-"),
        escape_text(row.name) + (f" x{row.instances}" if row.instances > 1 else ""),
        row.type or "-",
        format_size(row.memory, nominal),
        unknown if row.entries is None else f"{row.entries:,}",
        "-" if row.max_entries is None else f"{row.max_entries:,}",
        unknown if row.fill is None else format_percent(row.fill),
        escape_text(row.owner) or "-",
        escape_text(",".join(truncate_list(row.programs))) or "-",
    ]


def format_totals(report: MapReport) -> str:
    return f"maps: {report.loaded:,}  memory: {format_size(report.memory, report.nominal)}"


def build_notes(report: MapReport) -> list[str]:
    lines = []
    if report.age_seconds:  # First, since `top` shows only the first notes.
        age_seconds = math.ceil(report.age_seconds)
        lines.append(
            f"these values are up to {age_seconds:,} s old: reading maps has reached its CPU limit"
        )
    lines += [
        f"? marks maps without a count ({count:,}): {reason.explanation}"
        for reason, count in report.uncounted.items()
    ]
    if report.nominal:
        lines.append("~ before Linux 6.4 the kernel computes memory from capacity, not from use")
    if report.over_cap:
        lines.append(f"{OTHER} sums the smaller and emptier maps; `bpfstat maps` lists them all")
    if report.unread:
        lines.append(
            f"maps are left out ({report.unread:,}): without BPF iterators, a map is read only "
            "if a program, a pin or a visible process holds it"
        )
    return lines
