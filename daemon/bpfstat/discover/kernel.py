"""Detects the running kernel's features, and its fixes for known bugs."""

import os
import re
from functools import cache
from typing import NamedTuple

from bpfskel.btf import Btf
from bpfskel.skeleton import Skeleton

from .resource_errors import raise_if_resource_error, require_descriptors

Version = tuple[int, ...]


class Kernel(NamedTuple):
    """Distributions backport features, bugs and fixes, so a low version is inconclusive."""

    version: Version
    machine: str = "x86_64"
    has_trampolines: bool = True  # on arm64 since 6.0
    jumps_to_trampolines: bool = True  # on x86-64 since 6.19
    frees_trampolines_safely: bool = True  # commit "bpf: Fix fexit trampoline."
    keeps_trampoline_flags: bool = True  # fix for CVE-2026-92485
    frees_probes_safely: bool = True  # fixes for CVE-2026-98799 and CVE-2026-98800
    verifies_probes_as_tracing: bool = True  # Before 5.18 a probe took its target's type.
    checks_main_prototype: bool = True  # Since 6.8 a nonstandard prototype is not trusted.
    traces_tracing_programs: bool = True  # since 6.8
    times_counters_reliably: bool = True  # commit "perf: Fix perf_event_read_local() time"
    guards_against_recursion: bool = True  # A program cannot interrupt itself.
    types_the_task: bool = True  # has bpf_get_current_task_btf()
    unwinds_by_frame_pointer: bool = False  # x86-64 without the ORC unwinder
    sums_map_elements: bool = True  # has bpf_map_sum_elem_count(), since 6.6
    switch_offsets: tuple[int, int] = (0, 0)  # of nvcsw and nivcsw in task_struct


def parse_version(release: str) -> Version:
    return tuple(map(int, re.split(r"[^\d.]", release)[0].strip(".").split(".")))


@cache
def get_running_kernel() -> Kernel:
    """Needs no privileges. Raises OSError without kernel BTF, or on a resource error."""
    require_descriptors()
    uname = os.uname()
    with Btf.from_kernel() as btf:
        return detect_kernel(btf, parse_version(uname.release), uname.machine)


def detect_kernel(btf: Btf, version: Version, machine: str) -> Kernel:
    """`version` is used only to prove that a change is present, in case its symbol is renamed."""
    has_function, get_members = btf.has_function, btf.get_member_offsets
    task_members, aux_members = get_members("task_struct"), get_members("bpf_prog_aux")
    is_x86 = machine == "x86_64"
    # The patch before the one that made trampolines jump gave this function a fifth parameter.
    poke_id = btf.find_function_id("bpf_arch_text_poke")
    has_old_poke = poke_id is not None and btf.get_prototype(poke_id).parameters == 4
    # The fix of perf_event_read_local() added this member, which later moved into a struct.
    has_time_fix = "timeoffset" in get_members("perf_event_context") or get_members("perf_time_ctx")
    # The patch that added the prototype check needs this member, and removed the function below.
    caches_args = "args_cached" in get_members("bpf_subprog_info")
    return Kernel(
        version,
        machine,
        has_trampolines=machine != "aarch64" or version >= (6, 0) or bool(get_members("bpf_plt")),
        jumps_to_trampolines=is_x86 and (version >= (6, 19) or not has_old_poke),
        frees_trampolines_safely=version >= (5, 12) or has_function("__bpf_tramp_image_put_rcu"),
        keeps_trampoline_flags=version >= (7, 2, 6) or has_function("bpf_trampoline_set_flags"),
        frees_probes_safely="tramp_linked" in aux_members,
        verifies_probes_as_tracing=version >= (5, 18) or _refuses_nonzero_fentry(),
        checks_main_prototype=version >= (6, 8)
        or (caches_args and not has_function("btf_check_subprog_arg_match")),
        traces_tracing_programs=version >= (6, 8) or "attach_tracing_prog" in aux_members,
        times_counters_reliably=version >= (5, 17) or bool(has_time_fix),
        guards_against_recursion="active" in get_members("bpf_prog"),
        types_the_task=has_function("bpf_get_current_task_btf"),
        unwinds_by_frame_pointer=is_x86 and "full_regs" not in get_members("unwind_state"),
        sums_map_elements=has_function("bpf_map_sum_elem_count"),
        switch_offsets=(task_members["nvcsw"], task_members["nivcsw"]),
    )


def _refuses_nonzero_fentry() -> bool:
    """Return whether the verifier checks a probe's return code by its own type, not the target's.

    The fix added no symbol. The bug is harmless when the target is a socket filter, as it is here.
    """
    try:
        with Skeleton("features") as target, Skeleton("features") as probe:
            target.keep_only("bpfstat_target")
            target.load()
            probe.keep_only("bpfstat_return1")
            with target.get_program("bpfstat_target") as program:
                probe.set_attach_target("bpfstat_return1", "bpfstat_target", program)
                probe.load()
    except OSError as error:
        raise_if_resource_error(error)
        return "should have been in" in str(error)
    return False
