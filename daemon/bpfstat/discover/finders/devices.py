"""Finds XDP, tc, tcx and netkit programs in every network namespace."""

import os
import socket
import struct
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bpfskel.attached import enter_network_namespace, query_attached_programs

from ...mounts import list_mount_points
from ..resource_errors import raise_if_resource_error, suppress_unless_resource_error
from . import Finding, Findings, LabelKind, Programs
from .processes import get_owner_name, list_pids

TYPES = {"xdp", "sched_cls"}

_GET_LINK, _GET_FILTER, _DUMP_REQUEST = 18, 46, 0x301
_ERROR, _DONE = 2, 3
_IFLA_XDP, _IFLA_XDP_PROGRAM_IDS = 43, (4, 5, 6, 7)  # IFLA_XDP_PROG_ID, then one for each mode
_TCA_KIND, _TCA_OPTIONS, _TCA_BPF_ID = 1, 2, 11
_CLSACT = {"ingress": 0xFFFFFFF2, "egress": 0xFFFFFFF3}
_HOOKS = {46: "tcx:{}:ingress", 47: "tcx:{}:egress", 54: "netkit:{}", 55: "netkit:{}:peer"}
_HEADER = struct.Struct("IHHII")
_LINK_MESSAGE, _TC_MESSAGE = struct.Struct("4xi8x"), struct.Struct("4xi4xI4x")


def find_attachments(requested: Programs, _programs: Programs) -> Findings:
    types = {program.type for program in requested.values()}
    own_inode = os.stat("/proc/thread-self/ns/net").st_ino
    seen_inodes = set()
    for path, get_name in _iter_namespaces():
        with suppress_unless_resource_error():
            if (inode := os.stat(path).st_ino) not in seen_inodes:
                seen_inodes.add(inode)
                # The host's namespace comes first, and its devices need no suffix.
                suffix = f"@{get_name()}" if len(seen_inodes) > 1 else ""
                if inode == own_inode:
                    yield from _scan_devices(types, suffix)
                else:
                    # Do not yield while this thread is in another namespace.
                    with enter_network_namespace(path):
                        findings = list(_scan_devices(types, suffix))
                    yield from findings
        yield None


def _iter_namespaces() -> Iterator[tuple[str, Callable[[], str]]]:
    """Yield each network namespace's path and a function that names it. Duplicates occur."""
    yield "/proc/1/ns/net", str
    yield "/proc/thread-self/ns/net", partial(get_owner_name, os.getpid())
    mounts = list_mount_points("nsfs")
    # A pod's name is more informative than the mount name that its runtime generated.
    yield from ((str(path), partial(str, path.name)) for path in mounts if not _is_generated(path))
    yield from ((f"/proc/{pid}/ns/net", partial(get_owner_name, pid)) for pid in list_pids())


def _is_generated(mount: Path) -> bool:
    return mount.parent != Path("/run/netns") or mount.name.startswith(("cni-", "netns-"))


def _scan_devices(types: set[str], suffix: str) -> Findings:
    devices = {index: name + suffix for index, name in socket.if_nameindex()}
    if "xdp" in types:
        for message in _dump_netlink(_GET_LINK, _LINK_MESSAGE.pack(0)):
            (index,) = _LINK_MESSAGE.unpack_from(message)
            attributes = _parse_attributes(message[_LINK_MESSAGE.size :])
            xdp = _parse_attributes(attributes.get(_IFLA_XDP, b""))
            for key in _IFLA_XDP_PROGRAM_IDS:
                if key in xdp and index in devices:
                    program_id = int.from_bytes(xdp[key], "little")
                    yield Finding(program_id, LabelKind.ATTACHED, f"xdp:{devices[index]}")
    if "sched_cls" in types:
        for index, name in devices.items():
            for hook, template in _HOOKS.items():
                for program_id in query_attached_programs(index, hook):
                    yield Finding(program_id, LabelKind.ATTACHED, template.format(name))
            for direction, parent in _CLSACT.items():
                for program_id in _iter_classifier_ids(index, parent):
                    yield Finding(program_id, LabelKind.ATTACHED, f"tc:{name}:{direction}")
            yield None


def _iter_classifier_ids(ifindex: int, parent: int) -> Iterator[int]:
    for message in _dump_netlink(_GET_FILTER, _TC_MESSAGE.pack(ifindex, parent)):
        attributes = _parse_attributes(message[_TC_MESSAGE.size :])
        options = _parse_attributes(attributes.get(_TCA_OPTIONS, b""))
        if attributes.get(_TCA_KIND) == b"bpf\0" and _TCA_BPF_ID in options:
            yield int.from_bytes(options[_TCA_BPF_ID], "little")


def _dump_netlink(request: int, body: bytes) -> list[bytes]:
    messages: list[bytes] = []
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, socket.NETLINK_ROUTE) as netlink:
        netlink.send(_HEADER.pack(_HEADER.size + len(body), request, _DUMP_REQUEST, 0, 0) + body)
        while True:
            data = netlink.recv(1 << 16)
            while data:
                length, message_type, *_ = _HEADER.unpack_from(data)
                if message_type in (_ERROR, _DONE):
                    (status,) = struct.unpack_from("i", data, _HEADER.size)
                    raise_if_resource_error(OSError(-status, os.strerror(-status)))
                    return messages
                messages.append(data[_HEADER.size : length])
                data = data[_align_length(length) :]


def _parse_attributes(data: bytes) -> dict[int, bytes]:
    attributes = {}
    while len(data) >= 4:
        length, attribute_type = struct.unpack_from("HH", data)
        attributes[attribute_type & 0x3FFF] = data[4:length]  # The top bits are flags.
        data = data[_align_length(max(length, 4)) :]
    return attributes


def _align_length(length: int) -> int:
    return (length + 3) & ~3
