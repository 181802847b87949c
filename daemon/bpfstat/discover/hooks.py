"""Lists the kernel functions that dispatch to programs, and maps programs to them.

A stack is attributed to its innermost listed function.
"""

import os
import re
from collections.abc import Container, Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple

from ..model.program import Program


class Extent(IntEnum):
    NONE = 0
    CALLEES = 1  # The function and everything that it calls belong to the hook.
    LEAF = 2  # Only its own instructions do, because it also calls the code that is being traced.
    SHARED_LEAF = 3  # Like LEAF, once this copy has been observed calling the hook.
    HELPER = 4  # Like CALLEES, but its caller determines the programs.
    FOREIGN = 5  # It serves another user of the hook, or times a run for kernel statistics.
    INTERRUPT = 6  # Outer frames belong to the interrupted code.


class HookSite(NamedTuple):
    """A part of a hook. If `point` is empty, the site applies to every program on the hook."""

    hook: str
    point: str = ""


_SLOW_PATH, _PERF = HookSite("syscall", "slow path"), HookSite("syscall", "perf")
_NO_SITE = HookSite("")

# Each name is a regular expression, whose capture group, if any, is the site's point.
FUNCTIONS: tuple[tuple[HookSite, Extent, str], ...] = (
    (_NO_SITE, Extent.INTERRUPT, r"""
        asm_common_interrupt asm_sysvec_\w+ el[01][ht]?(?:_64)?_irq
        __do_softirq handle_softirqs"""),
    (_NO_SITE, Extent.FOREIGN, r"""
        __secure_computing __seccomp_filter __audit_syscall_(?:entry|exit) syscall_user_dispatch
        ptrace_notify ptrace_stop get_signal arch_do_signal_or_restart task_work_run __schedule
        schedule perf_tp_event perf_swevent_event ftrace_syscall_(?:enter|exit)
        trace_event_raw_event_\w+ trace_event_buffer_(?:reserve|commit)
        _*(?:k|kret|u|uret)probe_trace_func function_trace_call sched_clock"""),
    (_SLOW_PATH, Extent.CALLEES, r"""
        syscall_trace_(?:enter|exit) syscall_exit_work trace_syscall_(?:enter|exit)"""),
    # This function has a symbol only where the compiler has inlined syscall_exit_work() into it.
    (_SLOW_PATH, Extent.LEAF, "syscall_exit_to_user_mode_prepare"),
    (_PERF, Extent.CALLEES, "perf_syscall_(?:enter|exit)"),
    (HookSite("tracepoint"), Extent.CALLEES, r"""
        perf_trace_(?!run_bpf_submit|buf_|init|destroy|add|del|event_)(\w+)"""),
    (HookSite("raw_tracepoint"), Extent.CALLEES, r"__bpf_trace_\w+ bpf_trace_run\d+"),
    (HookSite("kprobe"), Extent.CALLEES, r"""
        kprobe_ftrace_handler opt(?:imized_callback|_pre_handler) k(?:ret)?probe_dispatcher
        pre_handler_kretprobe arch_rethook_trampoline_callback rethook_trampoline_handler
        trampoline_(?:probe_)?handler __kretprobe_trampoline_handler
        fprobe_(?:handler|exit_handler|entry|ftrace_entry|fgraph_entry|return)
        kprobe_multi_link_(?:exit_)?handler"""),
    (HookSite("kprobe"), Extent.LEAF, "arch_rethook_trampoline _*kretprobe_trampoline"),
    (HookSite("kprobe"), Extent.SHARED_LEAF, "ftrace_trampoline ftrace_regs_caller"),
    (HookSite("uprobe"), Extent.CALLEES, r"""
        uprobe_notify_resume asm_exc_(?:int3|debug) el0_(?:dbg|brk64|softstp)
        __x64_sys_u(?:ret)?probe"""),
    (HookSite("trampoline"), Extent.LEAF, r"bpf_trampoline_(\d+)(?:_\d+)?"),
    (HookSite("trampoline"), Extent.HELPER, r"""
        __bpf_prog_(?:enter|exit)\w* __bpf_tramp_(?:enter|exit)"""),
    (HookSite("cgroup", "cgroup_skb"), Extent.CALLEES, "__cgroup_bpf_run_filter_skb"),
    (HookSite("cgroup", "cgroup_sock"), Extent.CALLEES, "__cgroup_bpf_run_filter_sk"),
    (HookSite("cgroup", "cgroup_sock_addr"), Extent.CALLEES, "__cgroup_bpf_run_filter_sock_addr"),
    (HookSite("cgroup", "sock_ops"), Extent.CALLEES, "__cgroup_bpf_run_filter_sock_ops"),
    (HookSite("cgroup", "cgroup_sysctl"), Extent.CALLEES, "__cgroup_bpf_run_filter_sysctl"),
    (HookSite("cgroup", "cgroup_sockopt"), Extent.CALLEES, r"""
        __cgroup_bpf_run_filter_[gs]etsockopt\w*"""),
    (HookSite("cgroup", "cgroup_device"), Extent.CALLEES, "__cgroup_bpf_check_dev_permission"),
    (HookSite("cgroup", "lsm"), Extent.CALLEES, r"__cgroup_bpf_run_lsm_\w+"),
    (HookSite("tc"), Extent.LEAF, "cls_bpf_classify tcf_bpf_act _*tcf_classify tc_run"),
    (HookSite("xdp"), Extent.CALLEES, r"""
        bpf_prog_run_generic_xdp netif_receive_generic_xdp netif_skb_check_for_xdp
        veth_convert_skb_to_xdp_buff skb_cow_data_for_xdp"""),
    (HookSite("xdp"), Extent.LEAF, r"""
        do_xdp_generic bpf_dispatcher_xdp\w* veth_xdp_rcv_(?:skb|one)"""),
    (HookSite("netfilter"), Extent.CALLEES, "nf_hook_run_bpf"),
    (HookSite("netfilter"), Extent.SHARED_LEAF, "nf_hook_slow"),
)  # fmt: skip

_ROWS = [(site, extent, name) for site, extent, names in FUNCTIONS for name in names.split()]
_WITHOUT_GROUPS = [re.sub(r"\((?!\?)", "(?:", name) for _, _, name in _ROWS]
ANY_FUNCTION = "|".join(_WITHOUT_GROUPS)
_ROW_PATTERN = re.compile("|".join(f"({name})" for name in _WITHOUT_GROUPS))

ENTIRE_HOOK = "all of it"
# Scheduler, interrupt and timer tracepoints and functions that run with interrupts disabled.
_IRQS_DISABLED = re.compile(
    r":(sched_(switch|wak|stat|migrate)|irq_handler|hrtimer_|local_timer|cpu_idle|finish_task_sw"
    r"|try_to_wake_up|ttwu_|wake_up_new_task)"
)
_KERNEL_FUNCTION = 1 << 31  # set in a trampoline's key if its target is not a BPF program
_HOOK_BY_TYPE = {
    "sched_cls": "tc",
    "sched_act": "tc",
    "xdp": "xdp",
    "netfilter": "netfilter",
    "perf_event": "perf_event",
    "struct_ops": "trampoline",
}
_CGROUP_TYPES = {site.point for site, _, _ in FUNCTIONS if site.hook == "cgroup"} - {"lsm"}


def find_hook_function(symbol: str) -> tuple[HookSite, Extent] | None:
    """Return the site and extent of `symbol`, ignoring compiler suffixes such as `.isra.0`."""
    name = symbol.partition(".")[0]
    row_match = _ROW_PATTERN.fullmatch(name)
    if not row_match or not row_match.lastindex:
        return None
    site, extent, pattern = _ROWS[row_match.lastindex - 1]
    match = re.fullmatch(pattern, name)
    point = match[1] if match and match.lastindex else site.point
    if site.hook == "trampoline" and point and not int(point) & _KERNEL_FUNCTION:
        point = f"program:{int(point) >> 32}"
    return HookSite(site.hook, point), extent


def iter_sites(
    program: Program, attach_points: set[str] | None, known_sites: Container[HookSite]
) -> Iterator[HookSite]:
    """Yield the sites that dispatch to `program`. A site without a point matches the whole hook.

    If `attach_points` is None, they are unknown, and the sites are derived from the program type.
    """
    if program.probe_target_id is not None:
        yield HookSite("trampoline", f"program:{program.probe_target_id}")
    elif attach_points is None:
        yield from _get_possible_sites(program)
    else:
        for attach_point in attach_points:
            yield from _iter_attached_sites(program, *attach_point.partition(":")[::2], known_sites)


def _iter_attached_sites(
    program: Program, kind: str, name: str, known_sites: Container[HookSite]
) -> Iterator[HookSite]:
    if kind == "tracepoint":
        if name.startswith(("sys_enter", "sys_exit")):
            yield _SLOW_PATH
        if program.type != "tracepoint":
            yield HookSite("raw_tracepoint")
        elif name.startswith(("sys_enter_", "sys_exit_")):
            yield _PERF
        else:
            # The function is named after the tracepoint's class, which may have another name.
            site = HookSite("tracepoint", name)
            yield site if site in known_sites else HookSite("tracepoint")
    elif program.type == "kprobe":
        yield HookSite("uprobe" if kind.startswith("u") else "kprobe")
    elif kind == "function" and program.type == "tracing":
        yield _get_trampoline_site(program)
    elif kind != "iterator":
        yield from _get_possible_sites(program)


def _get_possible_sites(program: Program) -> list[HookSite]:
    """Omits the syscall slow path, because seccomp and audit enable it on most hosts."""
    match program.type:
        case "tracepoint":
            return [HookSite("tracepoint"), _PERF]
        case "raw_tracepoint" | "raw_tracepoint_writable":
            return [HookSite("raw_tracepoint")]
        case "kprobe":
            return [HookSite("kprobe"), HookSite("uprobe")]
        case "tracing":
            has_no_target = program.own and not program.attaches_to[0]
            return [] if has_no_target else [_get_trampoline_site(program)]
        case "lsm":
            return [_get_trampoline_site(program), HookSite("cgroup", "lsm")]
        case kind if kind in _CGROUP_TYPES:
            return [HookSite("cgroup", kind)]
        case kind:
            return [HookSite(_HOOK_BY_TYPE[kind])] if kind in _HOOK_BY_TYPE else []


def _get_trampoline_site(program: Program) -> HookSite:
    btf_id, type_id = program.attaches_to
    return HookSite("trampoline", str(btf_id << 32 | _KERNEL_FUNCTION | type_id) if btf_id else "")


def get_hook_name(site: HookSite, program: Program) -> str:
    """LSM programs run on trampolines, but users know them as a hook of their own."""
    return "lsm" if program.type == "lsm" else site.hook


def describe_unseen_part(hook: str, attach_points: Iterable[str]) -> str:
    """Describe the unsampled part of `hook`. The timer cannot fire with interrupts disabled."""
    if hook == "perf_event" or (hook == "kprobe" and os.uname().machine == "aarch64"):
        return ENTIRE_HOOK
    if any(_IRQS_DISABLED.search(point) for point in attach_points):
        return "the part with interrupts off"
    if hook == "tc" and any(point.startswith(("tcx:", "netkit:")) for point in attach_points):
        return "the dispatch of tcx and netkit"
    return {"uprobe": "a part of each trap", "xdp": "the driver's part"}.get(hook, "")
