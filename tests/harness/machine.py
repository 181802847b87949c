"""Boots a guest to run one command."""

import codecs
import os
import platform
import re
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from . import CHECKOUT, HarnessError, images, prometheus, qemu
from .guests import GUESTS

_KERNEL_ERROR = re.compile(
    r"^\[ *[\d.]+\] (BUG:|kernel BUG|WARNING: (CPU|.* at )|Oops|Internal error:|Kernel panic"
    r"|watchdog: BUG|general protection fault|Unable to handle kernel|UBSAN:|Call [Tt]race:)",
    re.MULTILINE,
)
_SYSTEMD_MASKS = (
    "systemd-tmpfiles-setup",  # it would empty /tmp
    "systemd-udevd",  # it would bring offline CPUs online, and rename links
    "systemd-udev-trigger",
    "systemd-journal-flush",
    "systemd-random-seed",
    "systemd-sysctl",  # the host's settings
    "systemd-binfmt",
    "systemd-modules-load",
    "systemd-timesyncd",
)


class Result(NamedTuple):
    status: int
    output: str  # stdout and stderr together


def run_in_guest(name, command, *, timeout=600, echo=False, **overrides):
    """Run a command as root in a guest. Overrides are fields of Guest, such as `isolcpus=None`.

    Raises HarnessError if the kernel logs an error, the guest dies or `timeout` real seconds pass.
    """
    deadline = time.monotonic() + timeout
    with boot_guest(replace(GUESTS[name], **overrides), command) as machine:
        is_running = True
        while is_running:
            is_running = machine.poll_running() and time.monotonic() < deadline
            if echo:
                print(machine.read_appended("output"), end="", flush=True)
        status = machine.read("status")
        if not status or has_kernel_error(machine.read("console")):
            timed_out = time.monotonic() >= deadline
            cause = (
                f"did not finish in {timeout} s"
                if timed_out
                else "crashed or its kernel logged an error"
            )
            raise HarnessError(f"Guest {name} {cause}.\n{machine.read_log_tail()}")
        return Result(int(status), machine.read("output"))


def has_kernel_error(console):
    return _KERNEL_ERROR.search(console) is not None


def get_search_path():
    """Return the PATH of tests, on the host and in guests."""
    directories = (Path(sys.executable).parent, prometheus.BIN_DIRECTORY)
    return ":".join(map(str, (*directories, "/usr/sbin:/usr/bin:/sbin:/bin", os.environ["PATH"])))


class Machine:
    """A running guest shares the directory `job` with the host, as /.job."""

    def __init__(self, process, job):
        self._process = process
        self.job = job
        self._read_states = {}

    def poll_running(self):
        """Sleep 50 ms, then return whether the guest is running and its command has not exited."""
        time.sleep(0.05)
        status = self.job / "status"
        return self._process.poll() is None and not (status.exists() and status.read_text())

    def read(self, name, start=0, end=None):
        return (self.job / name).read_bytes()[start:end].decode(errors="replace")

    def read_appended(self, name):
        """Return what has been added to a file since the last call."""
        new_decoder = codecs.getincrementaldecoder("utf-8")
        offset, decoder = self._read_states.get(name) or (0, new_decoder("replace"))
        with open(self.job / name, "rb") as file:
            file.seek(offset)
            appended = file.read()
        self._read_states[name] = (offset + len(appended), decoder)
        return decoder.decode(appended)

    def read_log_tail(self):
        return "\n".join(
            f"--- {name} ---\n{text[-12000:]}"
            for name in ("qemu", "console", "output")
            if (text := self.read(name).strip())
        )


@contextmanager
def boot_guest(guest, command, *, cwd=None, files=None):
    """Start the command in a new guest, with `files` (name: text) in /.job."""
    if platform.machine() != "x86_64":
        raise HarnessError("The guests share the host's programs, so they need an x86-64 host.")
    images.precompile_sources()
    with tempfile.TemporaryDirectory(prefix="bpf-guest-") as name:
        job = Path(name)
        contents = dict.fromkeys(("console", "output", "status"), "") | (files or {})
        contents["run"] = _build_script(guest, command, cwd or Path.cwd())
        if guest.systemd:
            contents["systemd"] = ""
        if guest.arch == "arm64":
            contents["checkout"] = str(CHECKOUT)
        for file, text in contents.items():
            (job / file).write_text(text)
        # QEMU must not outlive a harness that is killed.
        argv = ["setpriv", "--pdeathsig", "KILL", *_build_qemu_command(guest, job)]
        with open(job / "qemu", "w") as log:
            process = subprocess.Popen(argv, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        try:
            yield Machine(process, job)
        finally:
            process.kill()
            process.wait()


def _build_script(guest, command, cwd):
    environment = {
        "BPFSTAT_GUEST": guest.name,
        "HOME": "/root",
        "LANG": "C.UTF-8",
        "OPENBLAS_NUM_THREADS": "1",
        "PATH": get_search_path() if guest.arch == "amd64" else "/usr/sbin:/usr/bin:/sbin:/bin",
        "PYTHONPATH": f"{CHECKOUT}:{CHECKOUT}/daemon:{CHECKOUT}/skel",
        "XDG_CACHE_HOME": images.fetch_kernel_tree(guest).parents[1],
    }
    exports = shlex.join(f"{key}={value}" for key, value in environment.items())
    return (
        f"export {exports}\n"
        f"(cd {shlex.quote(str(cwd))} && exec {shlex.join(map(str, command))})"
        " </dev/null >>/.job/output 2>&1\n"
        "echo $? >/.job/status\n"
        # The host kills QEMU. If PID 1 exited instead, the kernel would panic.
        "exec /busybox sleep 2147483647\n"
    )


def _build_qemu_command(guest, job):
    shares = {"root": images.ensure_root(guest), "job": job}
    argv = qemu.build_command(guest.arch)
    if guest.arch == "arm64":
        argv += ["-M", "virt", "-cpu", "cortex-a57,pmu=on"]
        shares["checkout"] = CHECKOUT
    else:
        argv += ["-M", "q35", "-cpu", guest.cpu_model]
    # All CPUs share one thread, which counting instructions needs, so a guest takes one core.
    argv += ["-accel", "tcg,thread=single", "-m", str(guest.memory), "-smp", str(guest.cpus)]
    argv += ["-nodefaults", "-nic", "none", "-display", "none", "-no-reboot"]
    argv += ["-serial", f"file:{job}/console", "-append", _build_kernel_arguments(guest)]
    argv += ["-kernel", images.find_kernel_image(guest)]
    argv += ["-initrd", images.write_initramfs(guest, job / "initramfs")]
    if guest.tap:
        argv += ["-netdev", f"tap,id=eth0,ifname={guest.tap},script=no,downscript=no"]
        argv += ["-device", "virtio-net-pci,netdev=eth0,romfile="]
    if guest.icount:
        # Idle time stays real: with sleep=off, each wait for a file would skip to the next timer.
        argv += ["-icount", "shift=0,sleep=on"]
    for tag, path in shares.items():
        access = "" if tag == "job" else ",readonly=on,multidevs=remap"
        argv += ["-virtfs", f"local,path={path},mount_tag={tag},security_model=none{access}"]
    return argv


def _build_kernel_arguments(guest):
    console = "ttyAMA0" if guest.arch == "arm64" else "ttyS0"
    arguments = [f"console={console}", "loglevel=5", "printk.time=1", "printk.devkmsg=on"]
    arguments += ["oops=panic", "panic=-1", "cryptomgr.notests", "no_timer_check"]
    if guest.jiffies:
        arguments += ["clocksource=jiffies", "tsc=unstable"]
    else:
        arguments += ["tsc=reliable"]  # Older kernels would fall back on the slow HPET.
    arguments += [f"maxcpus={guest.cpus - guest.offline}"]
    if guest.isolcpus:
        arguments += [f"isolcpus={guest.isolcpus}"]
    if not guest.icount:  # where instructions are counted, keep a production kernel's overheads
        arguments += ["mitigations=off", "nokaslr", "init_on_alloc=0"]
    if guest.systemd:
        arguments += ["systemd.show_status=0"]
        arguments += [f"systemd.mask={unit}.service" for unit in _SYSTEMD_MASKS]
    return " ".join(arguments)
