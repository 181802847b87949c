"""Maps the cgroup ids in samples to names."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ..rate_limiter import CpuRateLimiter
from .workloads import (
    find_host_hierarchy,
    get_cgroup_name,
    get_unknown_cgroups_reason,
    get_workload_name,
    lacks_controllers,
    read_cgroup_paths,
    walk_cgroups,
)

_MAX_NEW_CGROUPS = 256  # After this many new cgroups, a walk evicts the deleted ones.


class CgroupIndex:
    """Holds the cgroups of the last walk, and those that the kernel has reported since."""

    def __init__(self) -> None:
        self._root, self._absence_reason = find_host_hierarchy(), get_unknown_cgroups_reason()
        self._paths: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._new_count = 0
        self._rate_limiter = CpuRateLimiter()

    def get_absence_reason(self) -> str:
        """Return why samples cannot currently be attributed to cgroups, or "" if they can."""
        with suppress(OSError):
            if not self._absence_reason and self._root and lacks_controllers(self._root):
                return "no cgroup controller is enabled; write +pids to cgroup.subtree_control"
        return self._absence_reason

    def register_cgroups(self, paths: Mapping[int, str]) -> None:
        """Record new cgroups, which may be deleted before their samples are read."""
        if self._new_count > _MAX_NEW_CGROUPS * 16:  # Walks lag or are unavailable.
            self._paths, self._names, self._new_count = {}, {}, 0
        self._paths |= paths
        self._new_count += len(paths)

    def get_names(self, cgroup_ids: Collection[int]) -> dict[int, str]:
        """Return the names of those cgroups that can be found."""
        names = self._lookup_names(cgroup_ids)
        if len(names) < len(cgroup_ids) or self._new_count > _MAX_NEW_CGROUPS:
            self._walk_hierarchy()
            names = self._lookup_names(cgroup_ids) | names
        return names

    def get_directory(self, pid: int) -> Path | None:
        """Return the top-level cgroup of the pod, container or service that contains `pid`."""
        path = Path(read_cgroup_paths(pid).get("", "/"))
        name = get_workload_name(str(path))
        if not name or not self._root:
            return None
        top_level = [p for p in (path, *path.parents) if get_workload_name(str(p)) == name][-1]
        if ".." in top_level.parts:  # The path is relative to our own cgroup namespace.
            self._walk_hierarchy()
            paths = (p for p in self._paths.values() if p.endswith(f"/{top_level.name}"))
            top_level = Path(next(paths, top_level))
        directory = self._root / top_level.relative_to("/")
        return directory if ".." not in top_level.parts and directory.is_dir() else None

    def _lookup_names(self, cgroup_ids: Collection[int]) -> dict[int, str]:
        for i in self._paths.keys() & (set(cgroup_ids) - self._names.keys()):
            self._names[i] = get_cgroup_name(self._paths[i])
        return {i: self._names[i] for i in cgroup_ids if i in self._names}

    def _walk_hierarchy(self) -> None:
        if self._root and self._rate_limiter.is_available():
            with self._rate_limiter.measure():
                self._paths, self._names, self._new_count = dict(walk_cgroups(self._root)), {}, 0
