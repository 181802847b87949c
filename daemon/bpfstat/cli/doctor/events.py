"""Opens perf events as probes would."""

import errno
import time
from collections.abc import Iterator

from ... import cpus
from ...collectors.cpu_events import CpuEvents
from ...config.event import Event, EventSource, Group
from ...config.events import parse_events
from ...config.tracepoints import find_tracefs_root
from ...discover.cpu_state import CpuMonitor
from ...errors import UserError
from .host import SECCOMP_REMEDY, read_sysctl
from .layout import Check, Verdict

DEFAULT_EVENTS = [
    "cpu-clock,context-switches,page-faults,cycles,instructions,branch-misses,cache-misses",
    "L1-dcache-load-misses,LLC-load-misses,dTLB-load-misses",
]
_ROTATION_SECONDS = 0.05  # long enough to schedule every multiplexed group
_NO_COUNTER_ERRNOS = {None, errno.ENOENT, errno.EOPNOTSUPP, errno.EINVAL, errno.ENODEV}


def check_events(groups: tuple[Group, ...]) -> Iterator[Check]:
    generations = CpuMonitor().read(cpus.get_isolated_cpus()).generations
    for group in groups:
        counters = tuple(event for event in group if event.source is EventSource.COUNTER)
        for event in group:
            if event not in counters:
                yield Check(event.name, Verdict.OK, "needs no counter")
        with CpuEvents(counters, opened=lambda *_: None) as cpu_events:
            cpu_events.refresh(generations)
            # A group can open and yet never fit on the PMU beside other processes' events.
            if any(event.multiplexes for event in counters) and any(cpu_events.supported):
                time.sleep(_ROTATION_SECONDS)
            cpu_events.refresh(generations, read_times=True)
            for index, event in enumerate(counters):
                if not cpu_events.supported[index]:
                    yield _build_failed_check(event, cpu_events.errors.get(event.label))
                elif event.multiplexes and not cpu_events.running[:, index].any():
                    remedy = "use smaller groups, or free a counter with kernel.nmi_watchdog=0"
                    yield Check(event.name, Verdict.NO, "it opens, but never runs", remedy)
                else:
                    yield Check(event.name, Verdict.OK)


def check_tracepoints() -> Check:
    if not find_tracefs_root():
        remedy = "run as root, after `mount -t tracefs nodev /sys/kernel/tracing`"
        return Check("tracepoints", Verdict.NO, "tracefs cannot be read", remedy)
    try:
        (check,) = check_events(parse_events(["sched:sched_switch"]))
    except UserError:
        return Check("tracepoints", Verdict.NO, "there are none", "use CONFIG_EVENT_TRACING")
    return check._replace(name="tracepoints")


def _build_failed_check(event: Event, error: OSError | None) -> Check:
    code = error.errno if error else None
    if code in _NO_COUNTER_ERRNOS:
        remedy = "in a virtual machine, have the PMU passed through; else choose other events"
        return Check(event.name, Verdict.NO, "this host has no such counter", remedy)
    remedy = "raise the limit on open files, or stop the tool that holds the counters"
    if code in (errno.EACCES, errno.EPERM):
        level = read_sysctl("kernel.perf_event_paranoid")
        remedy = f"run as root, or with CAP_SYS_ADMIN (kernel.perf_event_paranoid is {level})"
    elif code == errno.ENOSYS:
        remedy = f"allow perf_event_open, on a kernel with CONFIG_PERF_EVENTS; {SECCOMP_REMEDY}"
    return Check(event.name, Verdict.NO, str(error and error.strerror), remedy)
