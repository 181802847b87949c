"""Attaches programs to each kind of hook, and runs a workload that triggers them."""

import ctypes  # noqa: TID251
import fcntl
import os
import socket
import struct
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bpfskel import loaded, perf
from bpfskel.native import Descriptor, get_libbpf, libc
from bpfskel.programs import Link

from .targets import PROGRAMS, Target

WORKLOAD = PROGRAMS / "workload"
CGROUPS = Path("/sys/fs/cgroup")
TRACEFS = Path("/sys/kernel/tracing")
_SET_BPF, _ATTACH_PERF_EVENT, _ATTACH_NETFILTER = 0x40042408, 41, 45
_SYS_BPF, _PROG_LOAD, _LINK_CREATE = 321, 5, 28


def run_workload(job, milliseconds, *options, prefix=()):
    """Return the workload's operation count and elapsed seconds."""
    command = [*prefix, WORKLOAD, job, str(milliseconds), *options]
    operations, ns = map(int, subprocess.check_output(command).split())
    return operations, ns / 1e9


def build_cgroup_prefix(directory):
    """Return the argv prefix that starts a command in the cgroup at `directory`."""
    return ["sh", "-c", f'echo $$ >{directory}/cgroup.procs && exec "$@"', "-"]


@contextmanager
def create_cgroup(path):
    """Create the cgroup `path` and its missing parents, and remove them on exit."""
    (CGROUPS / "cgroup.subtree_control").write_text("+pids")  # systemd and kubelet do the same.
    created = [
        directory
        for directory in (CGROUPS / path, *(CGROUPS / path).parents)
        if not directory.exists()
    ]
    created[0].mkdir(parents=True)
    try:
        yield created[0]
    finally:
        for directory in created:
            directory.rmdir()


@contextmanager
def attach_to_perf_event(program, event, link=False):
    if link:
        with Link(get_libbpf().bpf_link_create(program.fd, event.fd, _ATTACH_PERF_EVENT, None)):
            yield
    else:
        fcntl.ioctl(event.fd, _SET_BPF, program.fd)
        yield


@contextmanager
def attach_to_tracepoint(program, name):
    """`name` is as in `syscalls/sys_enter_getppid`."""
    event_id = int((TRACEFS / "events" / name / "id").read_text())
    with perf.PerfEvent(2, event_id, cpu=0) as event, attach_to_perf_event(program, event):
        yield


@contextmanager
def attach_to_cgroup(program, directory, attach_type):
    with (
        Descriptor(os.open(directory, os.O_RDONLY)) as target,
        Link(get_libbpf().bpf_link_create(program.fd, target.fd, attach_type, None)),
    ):
        yield


@contextmanager
def attach_netfilter():
    """Accept all outgoing IPv4 packets. Uses raw syscalls, since libbpf 1.1 lacks netfilter."""
    code, license_name = map(
        ctypes.create_string_buffer, (struct.pack("QQ", 1 << 32 | 0xB7, 0x95), b"MIT")
    )
    program_type = loaded.PROGRAM_TYPES.index("netfilter")
    addresses = map(ctypes.addressof, (code, license_name))
    with ExitStack() as stack:
        load_attr = struct.pack(
            "IIQQ24x16s4xI", program_type, 2, *addresses, b"at_netfilter", _ATTACH_NETFILTER
        )
        program = stack.enter_context(
            Target(libc.syscall(_SYS_BPF, _PROG_LOAD, load_attr, len(load_attr)))
        )
        link_attr = struct.pack("IIIIIIiI", program.fd, 0, _ATTACH_NETFILTER, 0, 2, 3, 10, 0)
        stack.enter_context(Link(libc.syscall(_SYS_BPF, _LINK_CREATE, link_attr, len(link_attr))))
        yield program


@contextmanager
def enable_auditing():
    """Audit an unused system call, which puts new processes on the syscall slow path."""
    enable, add_rule, delete_rule = 1001, 1011, 1012
    syscall_mask = (1 << 169).to_bytes(256, "little") + bytes(772)
    always_at_exit, never_for_tasks = (
        struct.pack("III", *rule, 0) + syscall_mask for rule in [(4, 2), (1, 0)]
    )

    def send_message(message_type, body):
        netlink.send(struct.pack("IHHII", 16 + len(body), message_type, 5, 0, 0) + body)
        return struct.unpack_from("16xi", netlink.recv(4096))[0]

    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, 9) as netlink:
        send_message(delete_rule, never_for_tasks)
        assert send_message(enable, struct.pack("II32x", 1, 1)) >= 0
        assert send_message(add_rule, always_at_exit) == 0
        try:
            yield
        finally:
            send_message(delete_rule, always_at_exit)
            # Once audit has been on, only this rule keeps new processes off the slow path.
            send_message(add_rule, never_for_tasks)
            send_message(enable, struct.pack("II32x", 1, 0))
