"""Formats one refresh as plain text or JSON."""

import json
import time
from collections.abc import Sequence
from typing import NamedTuple

from ...model.costs import CostRates
from ...model.counters import Method
from ...model.display_value import DisplayValue
from ...model.rates import ProgramRates, sum_cpu_percent
from ...model.snapshot import Snapshot
from ...render.messages import build_cost_notes, build_method_notes
from ...render.program_notes import build_program_notes
from ...render.tables import format_table
from . import groups
from .columns import build_columns
from .view import View


class Frame(NamedTuple):
    source: str
    time: float  # seconds since the epoch
    snapshot: Snapshot
    costs: Sequence[ProgramRates]
    error: str = ""  # why the source failed; `costs` is then empty
    totals: CostRates = CostRates()


def format_headline(frame: Frame, by: str = "program") -> str:
    """The total is the sum of the rows of the view `by`."""
    loaded = [rates.row for rates in frame.costs if rates.loaded]
    total = (
        sum_cpu_percent(frame.costs, frame.totals) if by == "program" else frame.totals.cpu_percent
    )
    fields = [
        f"programs: {len(loaded)}",
        f"probed: {sum(row.method is Method.PROBE for row in loaded)}",
        "BPF: -" if total.value is None else f"BPF: {total}% of one CPU",
    ]
    clock = time.strftime("%H:%M:%S", time.localtime(frame.time))
    return "  ".join([clock, *([] if frame.error else fields), frame.source])


def format_hooks_line(frame: Frame) -> list[str]:
    """Return a line with the part of the total that is in no program's row, if there is any."""
    hooks = ", ".join(groups.format_shares(frame.totals.hooks))
    return [f"Of that, in hooks: {hooks}"] if hooks else []


def build_frame_notes(frame: Frame, view: View) -> list[str]:
    cost_notes = build_cost_notes(frame.snapshot.costs, with_cgroups=view.by == "cgroup")
    return build_method_notes(frame.snapshot) + cost_notes


def format_text(frame: Frame, view: View) -> str:
    notes = build_frame_notes(frame, view)
    if view.by == "program":
        programs = view.sort_programs(frame.costs)
        columns = build_columns(programs)
        table = format_table(
            [column.title for column in columns],
            [[column.format_cell(rates) for column in columns] for rates in programs],
            numeric={index for index, column in enumerate(columns) if column.numeric},
        )
        notes += build_program_notes(rates.row for rates in programs)
    else:
        table = format_table(*groups.build_cells(groups.sort_groups(frame.totals, view), view.by))
    header = [format_headline(frame, view.by), *format_hooks_line(frame)]
    return "\n".join([*header, table, *(f"! {note}" for note in notes), ""])


def format_json(frame: Frame, view: View) -> str:
    costs = frame.snapshot.costs
    if view.by == "program":
        rows = [_describe_program(rates) for rates in view.sort_programs(frame.costs)]
    else:
        rows = [groups.describe_group(g, view.by) for g in groups.sort_groups(frame.totals, view)]
    unavailable = {str(method): reason for method, reason in frame.snapshot.unavailable.items()}
    if view.by == "cgroup" and costs.cgroups_absent:
        unavailable["cgroups"] = costs.cgroups_absent
    return json.dumps(
        {
            "time": round(frame.time, 3),
            "unavailable": unavailable,
            "hooks": {hook: v.value for hook, v in frame.totals.hooks.items()},
            "hooks_unseen": dict(costs.unseen),
            f"{view.by}s": rows,
        }
    )


def _describe_program(rates: ProgramRates) -> dict[str, object]:
    row = rates.row
    values = {name: v for name, v in rates._asdict().items() if isinstance(v, DisplayValue)}
    return {
        **row.identity._asdict(),
        "method": row.method or "none",
        "owner": row.owner,
        "attached_to": row.attached_to,
        "loaded": rates.loaded,
        **{name: v.value for name, v in values.items()},
        "events_per_run": {event: v.value for event, v in rates.per_run.items()},
        "estimated": [name for name, v in (values | rates.per_run).items() if v.estimated],
        "below_resolution": [name for name, v in values.items() if v.below_resolution],
        "cpu_includes_callees": row.cpu_includes_callees,
        "unprobed": row.unprobed,
        "runs_absent": row.runs_absent,
    }
