"""Reads the attach points of programs from their links."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from bpfskel import loaded, perf
from bpfskel.btf import Btf
from bpfskel.links import LinkInfo, get_link_info, get_link_target

from ...config.known_events import get_event_label
from ...model.program import Program
from ..resource_errors import suppress_unless_resource_error
from . import PERF_EVENT, Finding, Findings, LabelKind, Programs

TYPES = {
    "raw_tracepoint", "raw_tracepoint_writable", "tracing", "lsm",
    "kprobe", "tracepoint", "perf_event", "netfilter",
}  # fmt: skip
_PMU_DIRECTORY, _FIRST_DYNAMIC_PMU = Path("/sys/bus/event_source/devices"), 6


def find_attachments(requested: Programs, programs: Programs) -> Findings:
    with ExitStack() as stack:

        @cache
        def get_btf(btf_id: int) -> Btf:
            return stack.enter_context(Btf.from_id(btf_id))

        for link_id in loaded.iter_ids(loaded.ObjectKind.LINK):
            finding = None
            with (
                suppress_unless_resource_error(),
                loaded.open_by_id(loaded.ObjectKind.LINK, link_id) as link,
            ):
                info = get_link_info(link.fd)
                if program := requested.get(info.program_id):
                    finding = _build_finding(program, link.fd, info, programs, get_btf)
            yield finding


def _build_finding(
    program: Program,
    link_fd: int,
    info: LinkInfo,
    programs: Programs,
    get_btf: Callable[[int], Btf],
) -> Finding:
    if info.attach_point:
        return Finding(program.id, LabelKind.ATTACHED, info.attach_point)
    if program.type == "ext":
        target_id, type_id = get_link_target(link_fd)
        if target := programs.get(target_id):
            text, is_main = f"program:{target.name}", type_id == target.function_id
            return Finding(program.id, LabelKind.ATTACHED, text, (target_id,), is_main)
    btf_id, type_id = program.attaches_to
    if btf_id:
        function = get_btf(btf_id).get_prototype(type_id).name
        return Finding(program.id, LabelKind.ATTACHED, f"function:{function}")
    text = f"perf_event:{_get_event_name(*info.event)}" if info.event else ""
    # Before Linux 6.6 a link does not describe its perf event.
    text = text or (PERF_EVENT if program.type == "perf_event" else "")
    return Finding(program.id, LabelKind.ATTACHED if text else LabelKind.LINK, text)


def _get_event_name(event_type: int, config: int) -> str:
    """The kernel moves the two software clocks to PMUs of their own, which sysfs does not list."""
    pmu_types = (int(path.read_bytes()) for path in _PMU_DIRECTORY.glob("*/type"))
    is_clock = event_type >= _FIRST_DYNAMIC_PMU and event_type not in pmu_types
    return get_event_label(perf.TYPE_SOFTWARE if is_clock else event_type, config)
