"""Queries the programs that are attached to a hook or a perf event."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_uint32, c_uint64

from .loaded import get_map_info
from .native import Descriptor, check_result, decode_text, get_libbpf

_MAX_PROGRAMS_PER_HOOK = 64
_PERF_KINDS = ("tracepoint", "tracepoint", "kprobe", "kretprobe", "uprobe", "uretprobe")


def query_attached_programs(target: int, attach_type: int) -> list[int]:
    """Return the program ids on `target`, a cgroup fd or an ifindex; [] if it lacks the hook."""
    program_ids, count = (c_uint32 * _MAX_PROGRAMS_PER_HOOK)(), c_uint32(_MAX_PROGRAMS_PER_HOOK)
    status = get_libbpf().bpf_prog_query(
        target, attach_type, 0, byref(c_uint32()), program_ids, byref(count)
    )
    return list(program_ids[: count.value]) if _has_succeeded(status) else []


def query_perf_event_program(pid: int, fd: int) -> tuple[int, str, str] | None:
    """Return the id of the program on a process's perf event, with the event's kind and name.

    For a sampling event the kernel reports only that a program is attached, so the id is 0.
    """
    name = ctypes.create_string_buffer(4096)
    size, program_id, kind = c_uint32(len(name)), c_uint32(), c_uint32()
    results = map(byref, (size, program_id, kind, c_uint64(), c_uint64()))
    status = get_libbpf().bpf_task_fd_query(pid, fd, 0, name, *results)
    if status == -errno.EOPNOTSUPP:
        return 0, "perf_event", ""
    if not _has_succeeded(status):
        return None
    return program_id.value, _PERF_KINDS[kind.value], decode_text(name.value)


def read_struct_ops_words(fd: int) -> set[int]:
    """Return the words of a struct_ops map's value, whose function slots hold program ids."""
    value = ctypes.create_string_buffer(get_map_info(fd).value_size)
    check_result(get_libbpf().bpf_map_lookup_elem(fd, byref(c_uint32()), value))
    # The first word holds the map's reference count and state.
    return set(memoryview(value.raw[8 : len(value) & ~7]).cast("Q"))


@contextmanager
def enter_network_namespace(path: str) -> Iterator[None]:
    """Move the calling thread into the network namespace at `path` until the block exits."""
    with (
        Descriptor(os.open("/proc/thread-self/ns/net", os.O_RDONLY)) as original,
        Descriptor(os.open(path, os.O_RDONLY)) as target,
    ):
        os.setns(original.fd, os.CLONE_NEWNET)  # Check first that the thread may return.
        try:
            os.setns(target.fd, os.CLONE_NEWNET)
            yield
        finally:
            os.setns(original.fd, os.CLONE_NEWNET)


def _has_succeeded(status: int) -> bool:
    """ENOMEM raises OSError, because it does not imply that nothing is attached."""
    if status == -errno.ENOMEM:
        check_result(status)
    return status == 0
