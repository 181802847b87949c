"""Resolves a cgroup's path to its directory, which need not exist yet."""

import os
from pathlib import Path

from ..errors import UserError
from ..mounts import list_mount_points

_MAX_PATH_BYTES = 4095


def resolve_directory(text: str) -> Path:
    """Accept a path from the root of the hierarchy, or one that starts at its mount point."""
    root = _find_mount_point()
    path = root / _get_relative_path(root, text)
    if ".." in path.parts:
        raise UserError("a cgroup's path cannot contain ..; /proc/PID/cgroup shows a process's")
    if len(os.fsencode(path)) > _MAX_PATH_BYTES or os.path.isfile(path):
        raise UserError("this cannot be a cgroup; /proc/PID/cgroup shows a process's path")
    return path


def parse_listed_cgroup(text: str) -> Path:
    """Find a cgroup by comparing names, so that no client-supplied path is resolved."""
    directory = _find_mount_point()
    for name in _get_relative_path(directory, text).parts:
        with os.scandir(directory) as entries:
            match = next((e for e in entries if e.name == name and e.is_dir()), None)
        if not match:
            raise UserError("no such cgroup; /proc/PID/cgroup shows a process's path")
        directory = Path(match.path)
    return directory


def _get_relative_path(root: Path, text: str) -> Path:
    path = Path(text)
    return path.relative_to(root) if path.is_relative_to(root) else Path(text.lstrip("/"))


def _find_mount_point() -> Path:
    for mount_point in list_mount_points("cgroup2"):
        return mount_point
    raise UserError("cgroup2 is not mounted; mount it, or filter by pid or comm")
