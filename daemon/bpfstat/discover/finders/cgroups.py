"""Finds the programs that are attached to cgroups."""

import os

from bpfskel.attached import query_attached_programs

from ...mounts import list_mount_points
from ..resource_errors import raise_if_resource_error
from . import Finding, Findings, LabelKind, Programs

# The values of `enum bpf_attach_type` for each program type.
_ATTACH_TYPES = {
    "cgroup_skb": (0, 1),
    "cgroup_sock": (2, 12, 13, 34),
    "sock_ops": (3,),
    "cgroup_device": (6,),
    "cgroup_sock_addr": (8, 9, 10, 11, 14, 15, 19, 20, 29, 30, 31, 32, 49, 50, 51, 52, 53),
    "cgroup_sysctl": (18,),
    "cgroup_sockopt": (21, 22),
}
TYPES = set(_ATTACH_TYPES)


def find_attachments(requested: Programs, _programs: Programs) -> Findings:
    hooks = {hook for program in requested.values() for hook in _ATTACH_TYPES[program.type]}
    for root in list_mount_points("cgroup2")[:1]:
        for path, _, _, fd in os.fwalk(root, onerror=raise_if_resource_error):
            name = path.removeprefix(str(root)) or "/"
            for program_id in {i for hook in hooks for i in query_attached_programs(fd, hook)}:
                yield Finding(program_id, LabelKind.ATTACHED, f"cgroup:{name}")
            yield None
