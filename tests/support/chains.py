"""Tail-call chains attached to kernel events, as in security agents."""

import platform
from contextlib import ExitStack
from pathlib import Path

from bpfskel.closing import Closing
from bpfskel.skeleton import Skeleton

from .targets import PROGRAMS, attach_to_event, duplicate_program

KINDS = ("tracepoint", "kprobe", "raw_tp", "tp_btf", "sched_switch")
_GETPPID = {"x86_64": (110, b"__x64_sys_getppid"), "aarch64": (173, b"__arm64_sys_getppid")}
_TYPE_TRACEPOINT = 2


class TracingChain(Closing):
    """`entry` tail-calls `light` (2,000 instructions), which tail-calls `heavy` (6,000).

    The chain runs at each getppid(), or for `sched_switch` at each task switch, until it is closed.
    The entries of `raw_tp` and `tp_btf` also run, and return at once, at every other system call.
    """

    def __init__(self, kind):
        names = [f"{kind}_{stage}" for stage in ("entry", "light", "heavy")]
        syscall_number, symbol = _GETPPID[platform.machine()]
        with Skeleton("tracing_chains", PROGRAMS) as skeleton, ExitStack() as stack:
            enter = stack.enter_context
            skeleton.keep_only(*names)
            skeleton.set_constants({"getppid_number": syscall_number})
            skeleton.load()
            self.entry, self.light, self.heavy = (
                enter(duplicate_program(skeleton, name)) for name in names
            )
            self.stages = enter(skeleton.get_map("stages"))
            self.stages.put(0, self.light)
            self.stages.put(1, self.heavy)
            if kind == "tracepoint":
                event_id = Path(
                    "/sys/kernel/tracing/events/syscalls/sys_enter_getppid/id"
                ).read_text()
                enter(attach_to_event(self.entry, _TYPE_TRACEPOINT, int(event_id)))
            elif kind == "kprobe":
                pmu_type = Path("/sys/bus/event_source/devices/kprobe/type").read_text()
                enter(attach_to_event(self.entry, int(pmu_type), 0, symbol))
            else:
                enter(self.entry.attach("sys_enter" if kind == "raw_tp" else None))
            self._stack = stack.pop_all()

    def close(self):
        self._stack.close()
