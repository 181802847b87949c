"""Lists and describes all BPF objects in the kernel."""

import ctypes
import errno
import os
import struct
from collections.abc import Iterable, Iterator
from ctypes import addressof, byref, c_char, c_uint8, c_uint32, c_uint64
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from .native import Descriptor, check_result, decode_text, get_libbpf, get_libbpf_holding_gil

# In the order of `enum bpf_prog_type`, and spelt as bpftool spells them.
PROGRAM_TYPES = (
    "unspec", "socket_filter", "kprobe", "sched_cls", "sched_act", "tracepoint", "xdp",
    "perf_event", "cgroup_skb", "cgroup_sock", "lwt_in", "lwt_out", "lwt_xmit", "sock_ops",
    "sk_skb", "cgroup_device", "sk_msg", "raw_tracepoint", "cgroup_sock_addr", "lwt_seg6local",
    "lirc_mode2", "sk_reuseport", "flow_dissector", "cgroup_sysctl", "raw_tracepoint_writable",
    "cgroup_sockopt", "tracing", "struct_ops", "ext", "lsm", "sk_lookup", "syscall", "netfilter",
)  # fmt: skip

# In the order of `enum bpf_map_type`.
MAP_TYPES = (
    "unspec", "hash", "array", "prog_array", "perf_event_array", "percpu_hash", "percpu_array",
    "stack_trace", "cgroup_array", "lru_hash", "lru_percpu_hash", "lpm_trie", "array_of_maps",
    "hash_of_maps", "devmap", "sockmap", "cpumap", "xskmap", "sockhash", "cgroup_storage",
    "reuseport_sockarray", "percpu_cgroup_storage", "queue", "stack", "sk_storage", "devmap_hash",
    "struct_ops", "ringbuf", "inode_storage", "task_storage", "bloom_filter", "user_ringbuf",
    "cgrp_storage", "arena", "insn_array", "rhash",
)  # fmt: skip

TRUNCATED_NAME_LENGTH = 15  # Outside BTF, the kernel keeps this many characters of a name.
_STATS_RUN_TIME = 0
_LINE_INFO_SIZE = 16
_FILE_NAME_FIELDS = ("name", "path")  # in the fdinfo of uprobe and uprobe_multi links


class ObjectKind(Enum):
    PROGRAM = "prog"
    MAP = "map"
    LINK = "link"
    BTF = "btf"


class _ProgramInfo(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("id", c_uint32),
        ("tag", c_uint8 * 8),
        ("jited_prog_len", c_uint32),
        ("xlated_prog_len", c_uint32),
        ("jited_prog_insns", c_uint64),
        ("xlated_prog_insns", c_uint64),
        ("load_time", c_uint64),
        ("created_by_uid", c_uint32),
        ("nr_map_ids", c_uint32),
        ("map_ids", c_uint64),
        ("name", c_char * 16),
        ("ifindex", c_uint32),
        ("gpl_compatible", c_uint32),
        ("netns", c_uint64 * 2),
        ("nr_jited_ksyms", c_uint32),
        ("nr_jited_func_lens", c_uint32),
        ("jited_ksyms", c_uint64),
        ("jited_func_lens", c_uint64),
        ("btf_id", c_uint32),
        ("func_info_rec_size", c_uint32),
        ("func_info", c_uint64),
        ("nr_func_info", c_uint32),
        ("nr_line_info", c_uint32),
        ("line_info", c_uint64),
        ("jited_line_info", c_uint64),
        ("nr_jited_line_info", c_uint32),
        ("line_info_rec_size", c_uint32),
        ("jited_line_info_rec_size", c_uint32),
        ("tags", c_uint32 * 3),
        ("run_time_ns", c_uint64),
        ("run_cnt", c_uint64),
        ("recursion_misses", c_uint64),
        ("verified_insns", c_uint32),
        ("attach_btf_obj_id", c_uint32),
        ("attach_btf_id", c_uint32),
    )


class _MapInfo(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("id", c_uint32),
        ("key_size", c_uint32),
        ("value_size", c_uint32),
        ("max_entries", c_uint32),
        ("map_flags", c_uint32),
        ("name", c_char * 16),
        ("ifindex", c_uint32),
    )


class MapInfo(NamedTuple):
    id: int
    type: str
    name: str  # truncated to 15 characters
    max_entries: int
    key_size: int = 0
    value_size: int = 0
    flags: int = 0
    offloaded: bool = False


class ProgramInfo(NamedTuple):
    id: int
    type: str
    tag: str
    name: str  # truncated to 15 characters
    loaded_at: float  # seconds of CLOCK_BOOTTIME
    map_ids: tuple[int, ...]
    btf_id: int
    main_type_id: int  # 0 without function information
    jited: bool
    code: tuple[tuple[int, int], ...]  # each function's start and end; none if they are hidden
    memory: int
    attaches_to: tuple[int, int]  # a function's BTF and type id; zeros before Linux 6.0


class ProgramDump(NamedTuple):
    """The kernel's copy of a program's code. A hidden part is empty or all zeros."""

    translated: bytes  # the instructions as rewritten by the verifier
    jited: bytes  # the concatenated machine code of all functions
    line_info: bytes  # `struct bpf_line_info` records
    line_addresses: bytes  # the 64-bit machine code address of each record


# (nanoseconds, runs, recursion misses): a plain tuple, because thousands are read each second.
RunCounts = tuple[int, int, int]


def iter_ids(kind: ObjectKind) -> Iterator[int]:
    get_next_id = getattr(get_libbpf_holding_gil(), f"bpf_{kind.value}_get_next_id")
    next_id = c_uint32()
    next_id_pointer, current_id = byref(next_id), 0
    while (status := get_next_id(current_id, next_id_pointer)) == 0:
        current_id = next_id.value
        yield current_id
    if status != -errno.ENOENT:
        check_result(status)


def open_by_id(kind: ObjectKind, object_id: int) -> Descriptor:
    """Raises FileNotFoundError if freed. The descriptor holds a reference: close it promptly."""
    return Descriptor(getattr(get_libbpf(), f"bpf_{kind.value}_get_fd_by_id")(object_id))


def open_pinned(path: Path) -> Descriptor:
    """Opens any pinned object. The caller must check that `path` is not a program array."""
    return Descriptor(get_libbpf().bpf_obj_get(os.fsencode(path)))


def _read_info(fd: int, info: ctypes.Structure) -> None:
    size = c_uint32(ctypes.sizeof(info))
    check_result(get_libbpf().bpf_obj_get_info_by_fd(fd, byref(info), byref(size)))


def read_fdinfo(fd: int | str, pid: int | str = "self") -> dict[str, str]:
    """Return a descriptor's fields in /proc, such as the `prog_id` of a program or a link."""
    with open(f"/proc/{pid}/fdinfo/{fd}", "rb", buffering=0) as file:
        return parse_fdinfo(file.readall())


def parse_fdinfo(data: bytes) -> dict[str, str]:
    """Return the fields before the first file name, which is unescaped and can forge later ones."""
    fields = {}
    for line in decode_text(data).split("\n"):
        key, _, value = line.partition(":")
        if key in _FILE_NAME_FIELDS:
            break
        fields[key] = value.strip()
    return fields


def _query_program(fd: int, **requests: int) -> _ProgramInfo:
    """Read a program's information. `requests` has the length and address of each array to fill."""
    info = _ProgramInfo(**requests)
    _read_info(fd, info)
    return info


def get_program_info(fd: int) -> ProgramInfo:
    info = _query_program(fd)
    map_ids = (c_uint32 * info.nr_map_ids)()
    starts = (c_uint64 * info.nr_jited_ksyms)()
    lengths = (c_uint32 * info.nr_jited_func_lens)()
    main_func_info = (c_uint32 * 2)()
    _query_program(
        fd,
        nr_map_ids=len(map_ids),
        map_ids=addressof(map_ids),
        nr_jited_ksyms=len(starts),
        jited_ksyms=addressof(starts),
        nr_jited_func_lens=len(lengths),
        jited_func_lens=addressof(lengths),
        nr_func_info=min(info.nr_func_info, 1),
        func_info_rec_size=ctypes.sizeof(main_func_info),
        func_info=addressof(main_func_info),
    )
    functions = zip(starts, lengths, strict=False)
    return ProgramInfo(
        id=info.id,
        type=PROGRAM_TYPES[info.type] if info.type < len(PROGRAM_TYPES) else f"type_{info.type}",
        tag=bytes(info.tag).hex(),
        name=decode_text(info.name),
        loaded_at=info.load_time / 1e9,
        map_ids=tuple(map_ids),
        btf_id=info.btf_id,
        main_type_id=main_func_info[1],
        # `lengths` is hidden along with the addresses. An offloaded program has an ifindex.
        jited=info.jited_prog_len > 0 and not info.ifindex,
        code=tuple((start, start + size) for start, size in functions if start and size),
        memory=get_memlock(fd),
        attaches_to=(info.attach_btf_obj_id, info.attach_btf_id),
    )


def get_function_types(fd: int) -> list[int]:
    """Return the BTF type of each of a program's functions, in the order of their code."""
    count = _query_program(fd).nr_func_info
    records = (c_uint32 * 2 * count)()
    _query_program(fd, nr_func_info=count, func_info_rec_size=8, func_info=addressof(records))
    return [type_id for _, type_id in records]


def dump_program(fd: int) -> ProgramDump:
    info = _query_program(fd)
    sizes = (
        info.xlated_prog_len,
        info.jited_prog_len,
        info.nr_line_info * _LINE_INFO_SIZE,
        info.nr_jited_line_info * 8,
    )
    translated, jited, lines, addresses = parts = [(c_char * size)() for size in sizes]
    _query_program(
        fd,
        xlated_prog_len=len(translated),
        xlated_prog_insns=addressof(translated),
        jited_prog_len=len(jited),
        jited_prog_insns=addressof(jited),
        nr_line_info=info.nr_line_info,
        line_info_rec_size=_LINE_INFO_SIZE,
        line_info=addressof(lines),
        nr_jited_line_info=info.nr_jited_line_info,
        jited_line_info_rec_size=8,
        jited_line_info=addressof(addresses),
    )
    return ProgramDump(*map(bytes, parts))


def get_map_type(value: int) -> str:
    return MAP_TYPES[value] if value < len(MAP_TYPES) else f"type_{value}"


def get_map_info(fd: int) -> MapInfo:
    info = _MapInfo()
    _read_info(fd, info)
    sizes = info.max_entries, info.key_size, info.value_size
    map_type, name = get_map_type(info.type), decode_text(info.name)
    return MapInfo(info.id, map_type, name, *sizes, info.map_flags, bool(info.ifindex))


def get_memlock(fd: int) -> int:
    """Return the memory of a map or program. Faster than parsing all of `fdinfo`."""
    with Descriptor(os.open(f"/proc/self/fdinfo/{fd}", os.O_RDONLY)) as file:
        return int(os.read(file.fd, 4096).partition(b"memlock:")[2].partition(b"\n")[0])


def get_run_counts(fd: int) -> RunCounts:
    info = _query_program(fd)
    return info.run_time_ns, info.run_cnt, info.recursion_misses


def read_run_counts(program_ids: Iterable[int]) -> dict[int, RunCounts]:
    """Return the kernel's statistics for those of the programs that are still loaded."""
    library = get_libbpf_holding_gil()
    open_program, read_info = library.bpf_prog_get_fd_by_id, library.bpf_obj_get_info_by_fd
    zeros = bytes(ctypes.sizeof(_ProgramInfo))
    info = bytearray(zeros)
    info_pointer, size_pointer = byref(_ProgramInfo.from_buffer(info)), byref(c_uint32(len(info)))
    unpack = struct.Struct(f"{_ProgramInfo.run_time_ns.offset}xQQQ").unpack_from
    counts = {}
    for program_id in program_ids:
        if (fd := open_program(program_id)) >= 0:
            info[:] = zeros  # The kernel would treat stale lengths as buffer sizes.
            if read_info(fd, info_pointer, size_pointer) == 0:
                counts[program_id] = unpack(info)
            os.close(fd)
        elif fd != -errno.ENOENT:
            check_result(fd)
    return counts


def enable_statistics() -> Descriptor:
    """Enable run counts and run times for all programs, until the descriptor is closed."""
    return Descriptor(get_libbpf().bpf_enable_stats(_STATS_RUN_TIME))
