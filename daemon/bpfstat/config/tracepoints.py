"""Finds tracepoints in tracefs."""

import os
from fnmatch import fnmatchcase
from pathlib import Path

from ..errors import UserError
from .suggestions import format_suggestion

ROOTS = (Path("/sys/kernel/tracing/events"), Path("/sys/kernel/debug/tracing/events"))


def find_tracefs_root() -> Path | None:
    return next((root for root in ROOTS if os.access(root, os.R_OK | os.X_OK)), None)


def find_tracepoints(pattern: str) -> dict[str, int]:
    """Return the id of each tracepoint that `subsystem:name` matches, by name."""
    if not (root := find_tracefs_root()):
        raise UserError(
            "tracepoints need tracefs, which cannot be read; "
            "run as root, after `mount -t tracefs nodev /sys/kernel/tracing`"
        )
    subsystems, _, names = pattern.partition(":")
    ids_by_name = {
        _get_tracepoint_name(file): int(file.read_text())
        for subsystem in sorted(root.iterdir())
        if fnmatchcase(subsystem.name, subsystems)
        for file in sorted(subsystem.glob("*/id"))
        if fnmatchcase(file.parent.name, names)
    }
    if not ids_by_name:
        remedy = format_suggestion(
            pattern, map(_get_tracepoint_name, root.glob("*/*/id")), f"they are listed in {root}"
        )
        raise UserError(f"no such tracepoint; {remedy}")
    return ids_by_name


def _get_tracepoint_name(id_file: Path) -> str:
    return ":".join(id_file.parts[-3:-1])
