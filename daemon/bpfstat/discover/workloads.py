"""Names cgroups after the pod, container or systemd unit that they belong to."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from bpfskel import perf

from ..mounts import list_mount_points
from ..text import sanitize_label
from .resource_errors import raise_if_resource_error, suppress_unless_resource_error

# The kubelet creates a directory NAMESPACE_NAME_UID for each pod, so no API server is needed.
POD_LOGS = Path("/var/log/pods")

_POD = re.compile(r"[/-]pod([0-9a-f]{8}(?:[-_]?[0-9a-f]{4}){4}[0-9a-f]{8})(?:\.slice|/|$)")
_CONTAINER = re.compile(r"[/:-]([0-9a-f]{12})[0-9a-f]{52}(?:\.scope|/|$)")
_LXC = re.compile(r"/lxc\.payload\.([^/]+)")
_USER = re.compile(r"/(user-\d+\.slice)")
_UNIT = re.compile(r"/([^/]+\.(?:service|scope|socket|mount|swap))(?=/|$)")
_ROOT_INODE = 1
# The kernel does not escape a path, which can contain any byte but a newline.
_MEMBERSHIP = re.compile(r"^\d+:([^:\n]*):(/.*)", re.MULTILINE)


def read_cgroup_paths(pid: int | str) -> dict[str, str]:
    """Return a process's cgroup in each hierarchy, by its controllers. The key of cgroup2 is ""."""
    return parse_cgroup_paths(Path(f"/proc/{pid}/cgroup").read_bytes())


def parse_cgroup_paths(data: bytes) -> dict[str, str]:
    return dict(_MEMBERSHIP.findall(os.fsdecode(data)))


def get_workload_name(path: str) -> str:
    """Return the pod, container or service that a cgroup belongs to, or "" if there is none."""
    if pod := _POD.search(path):
        return f"pod:{_get_pod_name(pod[1].replace('_', '-'))}"
    if container := _CONTAINER.search(path) or _LXC.search(path):
        return f"container:{container[1]}"
    # A user's service manager runs unrelated units, so it is not a workload itself.
    units = [unit for unit in _UNIT.findall(path) if not unit.startswith("user@")]
    return units[0] if units and units[0].endswith(".service") else ""


def get_cgroup_name(path: str) -> str:
    """Return the label under which a cgroup is aggregated, which is stable across restarts."""
    unit = _USER.search(path) or _UNIT.search(path)
    return sanitize_label(get_workload_name(path) or (unit[1] if unit else path))


def find_host_hierarchy() -> Path | None:
    """Return the mount point of the cgroup2 root. A container's own mount is only a subtree."""
    for mount_point in list_mount_points("cgroup2"):
        with suppress(OSError):
            if mount_point.stat().st_ino == _ROOT_INODE:
                return mount_point
    return None


@cache
def can_sample_cgroups() -> bool:
    try:
        perf.PerfEvent(
            perf.TYPE_SOFTWARE, perf.DUMMY, cpu=-1, pid=0, sample_type=perf.SAMPLE_CGROUP
        ).close()
    except OSError as error:
        raise_if_resource_error(error)
        return error.errno != errno.EINVAL
    return True


def get_unknown_cgroups_reason() -> str:
    """Samples carry the cgroup of the perf_event controller, which must be that of cgroup2."""
    paths = read_cgroup_paths("self") if list_mount_points("cgroup2") else {}
    if not paths or any("perf_event" in controllers for controllers in paths):
        return "this host uses cgroup v1; boot it with systemd.unified_cgroup_hierarchy=1"
    if not can_sample_cgroups():
        return "the kernel lacks CONFIG_CGROUP_PERF; use one that has it"
    if not find_host_hierarchy():
        return "the host's cgroups are not visible; mount its /sys/fs/cgroup in this container"
    return ""


def lacks_controllers(root: Path) -> bool:
    """Until a controller is enabled, the kernel reports the root cgroup in every sample."""
    return root.stat().st_nlink > 2 and not (root / "cgroup.subtree_control").read_bytes().strip()


def walk_cgroups(root: Path) -> Iterator[tuple[int, str]]:
    """Yield the id and path of each cgroup, parents first."""
    pending = [""]
    while pending:
        path = pending.pop()
        try:
            status = os.stat(f"{root}{path}")
            yield status.st_ino, path or "/"
            # Most cgroups have no children, and listing their files would take most of the time.
            if status.st_nlink > 2:
                with os.scandir(f"{root}{path}") as entries:
                    pending += [f"{path}/{entry.name}" for entry in entries if entry.is_dir()]
        except OSError as error:
            raise_if_resource_error(error)


def _get_pod_name(uid: str) -> str:
    with suppress_unless_resource_error():
        return _read_pod_names(POD_LOGS, POD_LOGS.stat().st_mtime_ns).get(uid, uid)
    return uid


@lru_cache(maxsize=1)
def _read_pod_names(directory: Path, _mtime_ns: int) -> dict[str, str]:
    names = (name.split("_") for name in os.listdir(directory))
    return {parts[2]: f"{parts[0]}/{parts[1]}" for parts in names if len(parts) == 3}
