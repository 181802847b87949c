"""Lists the loaded programs, and whether each could be probed."""

import sys
from typing import Any

from ..config.selectors import parse_selectors
from ..config.settings import MeasurementConfig, Rule
from ..model.snapshot import ProgramStatus
from .engines import AnyEngine


def build_inventory(engine: AnyEngine, labels: bool = True) -> list[dict[str, Any]]:
    """Return the objects of `list --json`."""
    rules = (Rule(parse_selectors(["all"])),)
    handle = engine.add(
        MeasurementConfig(rules, dry_run=True, labels=labels, max_programs=sys.maxsize)
    )
    try:
        engine.find_labels()
        rows = engine.take_snapshot(handle).rows
        return [_describe_program(status) for row in rows for status in row.loaded]
    finally:
        engine.remove(handle)


def _describe_program(status: ProgramStatus) -> dict[str, Any]:
    program, reason = status.program, status.unprobed
    return {
        "id": program.id,
        "name": program.name,
        "type": program.type,
        "tag": program.tag,
        "owner": status.owner,
        "attached_to": status.attached_to,
        "memory_bytes": program.memory,
        "probe": reason is None,
        "reason": reason,
        "explanation": reason and reason.explanation,
    }
