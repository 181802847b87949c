"""List the loaded maps with their memory and fill, and each owner's memory."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable

from ..config.settings import UNLIMITED, MeasurementConfig, Settings
from ..errors import UserError
from ..model.maps import MapReport, MapRow
from ..render import map_table
from ..render.messages import build_maps_note
from ..render.tables import format_table
from ..text import escape_text
from .engines import open_engine
from .flags import add_client_flags, add_json, add_settings

EXAMPLES = """
  bpfstat maps
  bpfstat maps --group-by name           one row for all copies of a map
  bpfstat maps --json | jq '.maps[] | select(.fill_ratio > 0.9) | .name'
"""


def add_arguments(parser: ArgumentParser) -> None:
    add_json(parser, "print one object")
    help_text = "name merges clones, and shows the fill of the fullest (default: id)"
    add_settings(parser, "group_by", default="id", help=help_text)
    add_client_flags(parser)


def run(args: Namespace) -> int:
    request = MeasurementConfig(
        all_programs=False, maps=True, max_maps=sys.maxsize, group_by=args.group_by
    )
    with open_engine(args, Settings(budget=UNLIMITED)) as engine:
        handle = engine.add(request)
        engine.find_labels()
        engine.collect()
        snapshot = engine.take_snapshot(handle)
    if (report := snapshot.maps) is None:
        raise UserError(build_maps_note(snapshot))
    print(json.dumps(build_json_object(report), indent=2) if args.json else format_text(report))
    return 0


def format_map_table(rows: Iterable[MapRow], nominal: bool) -> str:
    cells = [map_table.format_cells(row, nominal) for row in rows]
    return format_table(map_table.TITLES, cells, map_table.NUMERIC)


def format_text(report: MapReport) -> str:
    owners = [
        [
            escape_text(owner) or "-",
            map_table.format_size(memory.maps, report.nominal),
            map_table.format_size(memory.programs),
            map_table.format_size(sum(memory), report.nominal),
        ]
        for owner, memory in sorted(report.owners.items(), key=lambda item: -sum(item[1]))
    ]
    parts = [
        format_map_table(report.rows, report.nominal),
        format_table(["OWNER", "MAPS", "PROGRAMS", "TOTAL"], owners, numeric={1, 2, 3}),
        "\n".join([map_table.format_totals(report), *map_table.build_notes(report)]),
    ]
    return "\n\n".join(parts)


def build_json_object(report: MapReport) -> dict[str, object]:
    return {
        "maps": [_describe_row(row) for row in report.rows],
        "owners": [
            {"owner": owner, "map_bytes": memory.maps, "program_bytes": memory.programs}
            for owner, memory in sorted(report.owners.items())
        ],
        "memory_bytes": report.memory,
        "memory_nominal": report.nominal,
        "unread": report.unread,
        "age_seconds": round(report.age_seconds, 3),
    }


def _describe_row(row: MapRow) -> dict[str, object]:
    fields = {"memory_bytes" if key == "memory" else key: v for key, v in row._asdict().items()}
    return fields | {"fill_ratio": row.fill}
