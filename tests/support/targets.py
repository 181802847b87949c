"""Target programs for bpfstat to measure, and load generators for them."""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from bpfskel import loaded
from bpfskel.closing import Closing
from bpfskel.native import check_result, get_libbpf
from bpfskel.perf import PerfEvent
from bpfskel.programs import Link, ProgramFd
from bpfskel.skeleton import Skeleton

PROGRAMS = Path(__file__).parents[2] / "build/programs"
DEVICE_BOUND = 1 << 6
SET_BPF = 0x40042408


class Target(ProgramFd):
    """A loaded program that the test owns."""

    def __init__(self, fd):
        super().__init__(fd)
        self.id = int(loaded.read_fdinfo(fd)["prog_id"])

    def run_on(self, cpu, times):
        with pin_to_cpus(cpu):
            return self.run(times)

    def attach_to_device(self, name, attach_type):
        index = socket.if_nametoindex(name)
        return Link(get_libbpf().bpf_link_create(self.fd, index, attach_type, None))

    def pin(self, path):
        check_result(get_libbpf().bpf_obj_pin(self.fd, os.fsencode(path)))


def duplicate_program(skeleton, name):
    with skeleton.get_program(name) as program:
        return Target(os.dup(program.fd))


def load(name, source="targets", replaces=None, device=0, directory=PROGRAMS):
    """For an extension, `replaces` is the target program and the function to replace."""
    with Skeleton(source, directory) as skeleton:
        skeleton.keep_only(name)
        if device:
            get_libbpf().bpf_program__set_ifindex(skeleton._programs[name], device)
            get_libbpf().bpf_program__set_flags(skeleton._programs[name], DEVICE_BOUND)
        if replaces:
            skeleton.set_attach_target(name, replaces[1], replaces[0])
        skeleton.load()
        return duplicate_program(skeleton, name)


def load_without_btf(name=""):
    """`r0 = 0; exit`, as a tc program."""
    code = struct.pack("QQ", 0xB7, 0x95)
    program_type = loaded.PROGRAM_TYPES.index("sched_cls")
    return Target(get_libbpf().bpf_prog_load(program_type, name.encode(), b"MIT", code, 2, None))


class Chain(Closing):
    def __init__(self):
        with Skeleton("chain", PROGRAMS) as skeleton:
            skeleton.load()
            self.entry, self.callee = (
                duplicate_program(skeleton, n) for n in ("chain_entry", "chain_callee")
            )
            self.stages = skeleton.get_map("stages")
        self.stages.put(1500, self.callee)

    def close(self):
        for resource in (self.entry, self.callee, self.stages):
            resource.close()


def is_loaded(object_id, kind=loaded.ObjectKind.PROGRAM):
    return object_id in loaded.iter_ids(kind)


def list_kernel_objects():
    return {kind: set(loaded.iter_ids(kind)) for kind in loaded.ObjectKind}


def set_online(cpu, online):
    Path(f"/sys/devices/system/cpu/cpu{cpu}/online").write_text(str(int(online)))


@contextmanager
def pin_to_cpus(*cpus):
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def spawn_python(code, *arguments, pass_fds=(), cpu=None):
    """Run `code` in a Python subprocess until exit. Waits for its first line of output."""
    command = [sys.executable, "-S", "-u", "-c", code, *map(str, arguments)]
    with subprocess.Popen(command, pass_fds=pass_fds, stdout=subprocess.PIPE, text=True) as child:
        try:
            if cpu is not None:
                os.sched_setaffinity(child.pid, {cpu})
            child.stdout.readline()
            yield child
        finally:
            child.kill()


@contextmanager
def mount_private_bpffs():
    with tempfile.TemporaryDirectory() as mount_point:
        run_shell(f"mount -t bpf bpf {mount_point}")
        try:
            yield Path(mount_point)
        finally:
            run_shell(f"umount -l {mount_point}")


def run_shell(command):
    result = subprocess.run(command, shell=True, capture_output=True, text=True)
    assert result.returncode == 0, f"{command}: {result.stderr}"
    return result.stdout


def open_tracing_event(event_type, config, symbol=b""):
    """Open a tracepoint, or a kprobe on `symbol`."""
    name = np.frombuffer(symbol + b"\0", np.uint8)
    return PerfEvent(event_type, config, cpu=0, config1=name.ctypes.data if symbol else 0)


def attach_to_event(program, *event):
    """Attach `program` to `open_tracing_event(*event)`, until the returned event is closed."""
    event = open_tracing_event(*event)
    fcntl.ioctl(event.fd, SET_BPF, program.fd)
    return event


def build_transient_program_command(name, pause):
    """Return a command that loads `name`, and runs it 100 times and after `pause` 900 times."""
    code = f"""if True:
        import sys, time
        sys.path[:] = sys.argv[1:]
        from tests.support.targets import load
        with load({name!r}) as program:
            program.run(100)
            time.sleep({pause})
            program.run(900)
    """
    return [sys.executable, "-c", code, *sys.path]
