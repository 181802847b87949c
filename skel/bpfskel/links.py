"""Decodes `struct bpf_link_info`."""

import ctypes
import struct
from ctypes import addressof, byref, c_uint32
from typing import NamedTuple

from .native import check_result, decode_text, get_libbpf

_PERF_EVENT, _KPROBE_MULTI, _NETFILTER, _UPROBE_MULTI = 7, 8, 10, 12
_NAMED_TARGETS = {1: "tracepoint", 4: "iterator"}  # by link type
_PROBE_KINDS = {1: "uprobe", 2: "uretprobe", 3: "kprobe", 4: "kretprobe", 5: "tracepoint"}
_SAMPLING = 6
_INFO_SIZE = 64
_SIZE_WITH_MISSES = 56  # The struct grew to this size in Linux 6.7, which added `missed`.
_FAMILIES = {2: "ipv4", 10: "ipv6"}
_CHAINS = ("prerouting", "input", "forward", "output", "postrouting")


class LinkInfo(NamedTuple):
    program_id: int
    attach_point: str = ""
    misses: int | None = None  # Only kprobe links count the events that they lose.
    event: tuple[int, int] | None = None  # the type and config of a sampling event


def get_link_info(fd: int) -> LinkInfo:
    info = _read_info(fd)
    link_type, program_id = struct.unpack_from("I4xI", info)
    has_misses = len(info) >= _SIZE_WITH_MISSES
    if kind := _NAMED_TARGETS.get(link_type):
        return LinkInfo(program_id, f"{kind}:{_read_name(fd, '16xQI')}")
    if link_type == _NETFILTER:
        family, chain = struct.unpack_from("16xII", info)
        return LinkInfo(program_id, f"netfilter:{_FAMILIES.get(family, family)}:{_CHAINS[chain]}")
    if link_type == _KPROBE_MULTI and has_misses:
        count, flags, misses = struct.unpack_from("24xIIQ", info)
        kind = "kretprobe" if flags & 1 else "kprobe"
        return LinkInfo(program_id, f"{kind}:({count} functions)", misses)
    if link_type == _UPROBE_MULTI and len(info) == _INFO_SIZE:
        kind = "uretprobe" if struct.unpack_from("56xI", info)[0] & 1 else "uprobe"
        return LinkInfo(program_id, f"{kind}:{_read_name(fd, '16xQ24xI')}")
    if link_type == _PERF_EVENT:
        # Linux 5.15 has these links, but a struct that ends before these fields.
        subtype, config, event_type = struct.unpack_from("16xI4xQI", info.ljust(_INFO_SIZE, b"\0"))
        if subtype == _SAMPLING:
            return LinkInfo(program_id, event=(event_type, config))
        if kind := _PROBE_KINDS.get(subtype, ""):
            misses = struct.unpack_from("48xQ", info)[0] if kind[0] == "k" and has_misses else None
            return LinkInfo(program_id, f"{kind}:{_read_name(fd, '24xQI')}", misses)
    return LinkInfo(program_id)


def get_link_target(fd: int) -> tuple[int, ...]:
    """Return a tracing link's target program or BTF, and function. Both are 0 before 5.13."""
    return struct.unpack_from("20xII", _read_info(fd).ljust(_INFO_SIZE, b"\0"))


def _read_name(fd: int, layout: str) -> str:
    """Read a link's string. `layout` gives the offsets of the buffer's address and size."""
    name = ctypes.create_string_buffer(4096)
    _read_info(fd, struct.pack(layout, addressof(name), len(name)))
    return decode_text(name.value)


def _read_info(fd: int, request: bytes = b"") -> bytes:
    info, size = ctypes.create_string_buffer(request, _INFO_SIZE), c_uint32(_INFO_SIZE)
    check_result(get_libbpf().bpf_obj_get_info_by_fd(fd, info, byref(size)))
    return info.raw[: size.value]
