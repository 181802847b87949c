"""Checks the kernel, privileges and limits, which requires neither root nor libbpf."""

import mmap
import os
import resource
from collections.abc import Iterator
from pathlib import Path

from bpfskel.native import LibraryError, get_libbpf

from ... import cpus
from ...discover import access
from ...discover.kernel import parse_version
from ...errors import UserError
from .layout import Check, Verdict

# Each capability's bit, and what it is needed for.
_CAPABILITIES = {
    "CAP_SYS_ADMIN": (21, "listing and measuring programs"),
    "CAP_SYSLOG": (34, "the code addresses that samples are matched to"),
    "CAP_NET_ADMIN": (12, "attach points on cgroups, tcx and netkit"),
    "CAP_SYS_PTRACE": (19, "owners among other users' processes"),
    "CAP_DAC_OVERRIDE": (1, "other users' descriptors and pins"),
}
# The kernel gives its initial namespaces fixed inode numbers.
_HOST_NAMESPACES = {
    "user": (0xEFFFFFFD, Verdict.NO, "capabilities have no effect", "--userns=host"),
    "pid": (0xEFFFFFFC, Verdict.LIMITED, "owners outside it are not found", "--pid=host"),
}
_MIN_OPEN_FILES = 4096
_MIN_MEMLOCK_BYTES = 64 << 20
_CAP_IPC_LOCK_BIT = 14
# `profile` at its default rate maps a ring for samples and one for load events, with a page each.
_RING_BYTES_PER_CPU = (256 << 10) + max(8 << 10, mmap.PAGESIZE) + 2 * mmap.PAGESIZE
SECCOMP_REMEDY = "under CRI-O or Podman, grant CAP_PERFMON, without which seccomp may refuse it"


def read_sysctl(name: str) -> str:
    """Return the sysctl's value, or "unknown"."""
    try:
        return Path("/proc/sys", *name.split(".")).read_text().strip()
    except OSError:
        return "unknown"


def check_listing() -> Check:
    try:
        access.require_access()
    except UserError as error:
        cause, _, remedy = str(error).rpartition("; ")
        return Check("listing programs", Verdict.NO, cause, remedy)
    return Check("listing programs", Verdict.OK)


def check_kernel() -> Iterator[Check]:
    uname = os.uname()
    supported = parse_version(uname.release) >= (5, 10) and uname.machine in ("x86_64", "aarch64")
    remedy = "use Linux 5.10.28 or later, on x86-64 or arm64"
    yield _build_check("kernel", supported, f"Linux {uname.release} on {uname.machine}", remedy)
    has_btf = os.path.exists("/sys/kernel/btf/vmlinux")
    remedy = "for probes, use a kernel with CONFIG_DEBUG_INFO_BTF, and mount /sys"
    yield _build_check("kernel BTF", has_btf, "", remedy)
    try:
        version = f"{get_libbpf().libbpf_major_version()}.{get_libbpf().libbpf_minor_version()}"
        yield Check("libbpf", Verdict.OK, version)
    except LibraryError:
        yield Check("libbpf", Verdict.NO, "version 1.1 or later is needed")


def _read_process_status() -> dict[str, str]:
    lines = Path("/proc/self/status").read_text(errors="replace").split("\n")
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}


def _has_capability(bit: int) -> bool:
    return bool(int(_read_process_status()["CapEff"], 16) >> bit & 1)


def check_privileges() -> Iterator[Check]:
    for name, (bit, purpose) in _CAPABILITIES.items():
        remedy = "run as root, or grant the missing capabilities"
        yield _build_check(name, _has_capability(bit), f"for {purpose}", remedy)
    for kind, (inode, verdict, effect, flag) in _HOST_NAMESPACES.items():
        path = Path("/proc/self/ns", kind)
        if path.exists() and path.stat().st_ino != inode:
            remedy = f"run in the host's, as a container does with {flag}"
            yield Check(f"{kind} namespace", verdict, f"not the host's, so {effect}", remedy)
    if _read_process_status().get("Seccomp", "0") != "0":
        remedy = f"if a method is refused, allow bpf and perf_event_open; {SECCOMP_REMEDY}"
        yield Check("seccomp", Verdict.LIMITED, "a filter is active", remedy)


def check_limits() -> Iterator[Check]:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    cpu_count = len(cpus.get_online_cpus())
    detail = f"{limit}; a probe takes 4, and an event 1 on each of {cpu_count} CPUs"
    remedy = "to probe many programs, raise the hard limit (ulimit -Hn, LimitNOFILE=)"
    yield _build_check("open files", limit >= _MIN_OPEN_FILES, detail, remedy, Verdict.LIMITED)
    yield _check_locked_memory()
    if read_sysctl("kernel.kptr_restrict") == "2":
        detail = "2, which hides addresses even with CAP_SYSLOG: no hooks, cgroups or profiles"
        remedy = "set it to 1 (on Talos, in machine.sysctls)"
        yield Check("kernel.kptr_restrict", Verdict.LIMITED, detail, remedy)
    if isolated := cpus.get_isolated_cpus():
        detail = f"{len(isolated)}, on which nothing is sampled or counted"
        yield Check("isolated CPUs", Verdict.LIMITED, detail, "--isolated-cpus includes them")
    if read_sysctl("kernel.bpf_stats_enabled") == "1":
        detail = "on, so every run is timed whatever the budget"
        remedy = "set it to 0; bpfstat turns the statistics on by itself"
        yield Check("kernel.bpf_stats_enabled", Verdict.LIMITED, detail, remedy)


def _check_locked_memory() -> Check:
    name, (limit, _) = "locked memory", resource.getrlimit(resource.RLIMIT_MEMLOCK)
    remedy = "raise the hard limit (ulimit -Hl, LimitMEMLOCK=)"
    if limit == resource.RLIM_INFINITY:
        return Check(name, Verdict.OK, "unlimited")
    if parse_version(os.uname().release) < (5, 11) and limit < _MIN_MEMLOCK_BYTES:
        detail = f"{limit >> 10} KiB, which this kernel charges maps to"
        return Check(name, Verdict.LIMITED, detail, remedy)
    if _has_capability(_CAP_IPC_LOCK_BIT) or read_sysctl("kernel.perf_event_paranoid") == "-1":
        return Check(name, Verdict.OK, f"{limit >> 10} KiB, from which perf rings are exempt")
    # All processes of a user share kernel.perf_event_mlock_kb, so none of it may be left.
    ring_bytes = _RING_BYTES_PER_CPU * len(cpus.get_online_cpus())
    detail = (
        f"{limit >> 10} KiB; a profile's perf rings take {ring_bytes >> 10} KiB of it if this "
        "user's other processes have used up kernel.perf_event_mlock_kb"
    )
    remedy = f"grant CAP_IPC_LOCK, or {remedy}"
    return _build_check(name, limit >= ring_bytes, detail, remedy, Verdict.LIMITED)


def _build_check(
    name: str, passed: bool, detail: str, remedy: str, failure: Verdict = Verdict.NO
) -> Check:
    return Check(name, Verdict.OK, detail) if passed else Check(name, failure, detail, remedy)
