"""Finds the processes that hold programs, and the programs attached to perf events."""

import os
from collections import deque
from collections.abc import Collection, Mapping
from pathlib import Path

from bpfskel import loaded
from bpfskel.attached import query_perf_event_program, read_struct_ops_words
from bpfskel.skeleton import LOADER_FLAG

from ..iterators import ProgramIterator
from ..resource_errors import raise_if_resource_error, suppress_unless_resource_error
from ..workloads import get_workload_name, read_cgroup_paths
from . import PERF_EVENT, Finding, Findings, LabelKind, Programs

PROCESS_NAME = "bpfstat"  # the comm of every bpfstat process

_PROGRAM_FILES = ("anon_inode:bpf-prog", "anon_inode:bpf_link", "anon_inode:bpf-link")
_PERF_EVENT_FILE = "anon_inode:[perf_event]"
_MAP_FILE = "anon_inode:bpf-map"
_MAX_CHECKED_FDS = 16  # per owner and call

Members = Mapping[int, Collection[int]]  # the program ids in each struct_ops map


class ProcessFinder:
    """Scans known owners first, and stops once every requested program is found."""

    def __init__(self, iterator: ProgramIterator | None) -> None:
        self._iterator = iterator
        self._members: Members = {}
        self._owners: dict[int, deque[tuple[str, int]]] = {}  # (fd, program id) by pid

    def __call__(self, requested: Programs, programs: Programs) -> Findings:
        members: Members = {}
        if any(program.type == "struct_ops" for program in requested.values()):
            yield from self._read_struct_ops(programs)
            members = self._members
        missing = set(requested)
        # Among the other processes, a recent one is most likely to have loaded a new program.
        for pid in sorted(list_pids(), key=lambda pid: (pid not in self._owners, -pid)):
            held, has_sampling_event = {}, False
            with suppress_unless_resource_error():
                for fd in os.listdir(f"/proc/{pid}/fd"):
                    program_ids, attach_point = _inspect_descriptor(pid, fd, members)
                    has_sampling_event |= attach_point == PERF_EVENT
                    matching_ids = missing.intersection(program_ids)
                    if matching_ids and _is_held_for_measurement(pid, fd):
                        matching_ids.clear()
                    for program_id in matching_ids:
                        held[program_id] = fd
                        if attach_point:
                            yield Finding(program_id, LabelKind.ATTACHED, attach_point)
                    yield None
                # The kernel does not report which program is attached to a sampling event.
                for program_id in held if has_sampling_event else ():
                    if requested[program_id].type == "perf_event":
                        yield Finding(program_id, LabelKind.ATTACHED, PERF_EVENT)
                if held:
                    name = get_owner_name(pid)
                    previous = self._owners.get(pid, ())
                    retained = [(fd, i) for fd, i in previous if i in programs and i not in held]
                    self._owners[pid] = deque(retained + [(fd, i) for i, fd in held.items()])
                    missing -= held.keys()
                    yield from (Finding(i, LabelKind.OWNER, name, pid=pid) for i in held)
            if not missing:
                return
            yield None

    def find_released(self, programs: Programs) -> set[int]:
        """Return, once, all programs of an owner that has exited or closed one of them.

        Each call checks the next few descriptors of each owner, so its cost stays low.
        """
        changed_pids = []
        for pid, held in self._owners.items():
            for _ in range(min(len(held), _MAX_CHECKED_FDS)):
                fd, program_id = held[0]
                if program_id not in programs:
                    held.popleft()
                elif program_id in _inspect_descriptor(pid, fd, self._members)[0]:
                    held.rotate(-1)
                else:
                    changed_pids.append(pid)
                    break
        self._owners = {pid: held for pid, held in self._owners.items() if held}
        return {program_id for pid in changed_pids for _, program_id in self._owners.pop(pid)}

    def _read_struct_ops(self, programs: Programs) -> Findings:
        """A struct_ops map references its programs, so the map's holder is their owner."""
        candidates = {p.id for p in programs.values() if p.type == "struct_ops"}
        members, names = {}, {}
        for map_id in self._iterator.read_struct_ops_maps() if self._iterator else ():
            with (
                suppress_unless_resource_error(),
                loaded.open_by_id(loaded.ObjectKind.MAP, map_id) as file,
            ):
                names[map_id] = loaded.get_map_info(file.fd).name
                members[map_id] = read_struct_ops_words(file.fd) & candidates
        self._members = members
        for map_id, held in members.items():
            yield from (Finding(i, LabelKind.ATTACHED, f"struct_ops:{names[map_id]}") for i in held)


def _inspect_descriptor(pid: int, fd: str, members: Members) -> tuple[Collection[int], str]:
    """Return the ids of the programs that `fd` holds, and its attach point if a perf event."""
    try:
        target = os.readlink(f"/proc/{pid}/fd/{fd}")
        if target in _PROGRAM_FILES or (members and target == _MAP_FILE):
            fields = loaded.read_fdinfo(fd, pid)
            if "prog_id" in fields:
                return (int(fields["prog_id"]),), ""
            return members.get(int(fields.get("map_id", 0)), ()), ""
        if target == _PERF_EVENT_FILE and (result := query_perf_event_program(pid, int(fd))):
            program_id, kind, name = result
            return ((program_id,), f"{kind}:{name}") if program_id else ((), PERF_EVENT)
    except OSError as error:
        raise_if_resource_error(error)
    return (), ""


def _is_held_for_measurement(pid: int, fd: str) -> bool:
    """Return whether `pid` is a bpfstat that did not itself load the program of `fd`.

    Loaded programs are marked, not measured ones, which would be unmarked just after each open.
    """
    if read_comm(pid) != PROCESS_NAME:
        return False
    with suppress_unless_resource_error():
        return not int(loaded.read_fdinfo(fd, pid)["flags"], 8) & LOADER_FLAG
    return True  # The descriptor has been closed.


def list_pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def get_owner_name(pid: int) -> str:
    """Return the process's pod, container or systemd service, or else its command."""
    paths = reversed(read_cgroup_paths(pid).values())
    return next(filter(None, map(get_workload_name, paths)), "") or read_comm(pid)


def read_comm(pid: int) -> str:
    return os.fsdecode(Path(f"/proc/{pid}/comm").read_bytes().removesuffix(b"\n"))
