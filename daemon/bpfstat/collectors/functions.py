"""Histograms of the calls of kernel and user functions."""

import errno
import logging
import os
import time
from collections.abc import Collection, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from bpfskel.closing import Closing
from bpfskel.skeleton import Skeleton, get_struct_layout

from .. import cpus
from ..config.filters import Comparison, Filter, Operator, Term
from ..config.functions import Function
from ..config.scale import NANOSECONDS, Scale
from ..discover.kernel import Kernel
from ..errors import RESOURCE_ERRNOS
from ..model.counters import RECURSION_MISSES, RUNS, CounterKey, CounterKind, Counters
from .accumulators import Accumulators, get_accumulator_layout
from .base import Collector, CollectorContext, Demand, Plan
from .filters import FilterEncoder
from .guards import can_time_functions_by_fexit
from .probes.pair import require_main_thread

log = logging.getLogger(__name__)

_SET_BITS = 14  # for 65,536 calls in flight, in 1 MiB
_PMU_DIRECTORY = Path("/sys/bus/event_source/devices")
_RETRY_SECONDS = 60.0  # the function's module may be loaded later


class _TimerConfig(NamedTuple):
    """One function, with one measurement's options."""

    handle: int
    function: Function
    scale: Scale
    pids: tuple[int, ...]
    cpus: frozenset[int] | None
    filter: Filter | None


class FunctionTimer(Closing):
    def __init__(self, config: _TimerConfig, kernel: Kernel | None, encoder: FilterEncoder) -> None:
        require_main_thread()
        self._config, self._encoder, self._misses = config, encoder, 0
        if not config.function.path and can_time_functions_by_fexit(kernel):
            try:
                self._attach(by_fexit=True)
                return
            except OSError as error:
                log.debug("trying a kprobe on %s, after %s", config.function.name, str(error))
        # Without the PMU, libbpf would create a probe in tracefs, which outlives a killed process.
        _get_pmu_path(config.function).stat()
        self._attach(by_fexit=False)

    def close(self) -> None:
        require_main_thread()
        self._stack.close()
        del self._accumulators  # this unmaps them

    def read(self) -> Counters:
        deltas = self._accumulators.read()
        sums = deltas.get_totals()
        counters = {CounterKey(CounterKind.BUCKET, i): float(n) for i, n in deltas.buckets.items()}
        counters[CounterKey(CounterKind.BUCKET_SECONDS)] = sums["ns"] / 1e9
        counters[CounterKey(CounterKind.DROPPED)], counters[RUNS] = sums["dropped"], sums["taken"]
        _, _, misses = self._on_call.get_run_counts()
        counters[RECURSION_MISSES], self._misses = misses - self._misses, misses
        return counters

    def _attach(self, by_fexit: bool) -> None:
        _, function, scale, pids, only_cpus, call_filter = self._config
        on_call = "bpfstat_call" if by_fexit else "bpfstat_pcall"
        on_return = "bpfstat_return" if by_fexit else "bpfstat_preturn"
        in_scope = tuple(Comparison(Term.PID, Operator.EQ, pid) for pid in pids)
        with Skeleton("function") as skeleton, ExitStack() as stack:
            sums, call_set = get_accumulator_layout(0), get_struct_layout("function", "call_set")
            cpu_slots = cpus.get_slot_count()
            records = skeleton.create_array("accumulators", "bpfstat_sums", sums, cpu_slots)
            skeleton.create_array("calls", "bpfstat_calls", call_set, 1 << _SET_BITS)
            records["scale"] = tuple(scale)
            skeleton.use_map("cgroups", self._encoder.cgroups)
            skeleton.keep_only(on_call, on_return)
            skeleton.set_constants(
                {
                    "reentrant": function.path is not None,  # a uprobe can be preempted
                    "arm64": os.uname().machine == "aarch64",
                    "scope": self._encoder.encode(Filter("", (in_scope,)) if in_scope else None),
                    "filter": self._encoder.encode(call_filter),
                    "set_bits": _SET_BITS,
                }
            )
            for name in (on_call, on_return) if by_fexit else ():
                skeleton.set_attach_target(name, function.name)
            skeleton.load()
            # The links close before the programs, also if a later attachment fails.
            names = on_return, on_call
            programs = {name: stack.enter_context(skeleton.get_program(name)) for name in names}
            for name, program in programs.items():
                is_return = name == on_return
                if by_fexit:
                    stack.enter_context(program.attach())
                elif function.path:
                    for pid in pids or [-1]:
                        location = function.path, function.offset, pid
                        stack.enter_context(skeleton.attach_uprobe(name, *location, is_return))
                else:
                    stack.enter_context(skeleton.attach_kprobe(name, function.name, is_return))
            self._stack, self._on_call = stack.pop_all(), programs[on_call]
        self._accumulators = Accumulators(records, only_cpus)


class FunctionReading(NamedTuple):
    """The mappings are by measurement and function name."""

    counters: Mapping[tuple[int, str], Counters] = {}
    errors: Mapping[tuple[int, str], str] = {}


class FunctionCollector(Collector[FunctionReading]):
    """A function that cannot be timed does not affect the others."""

    name = "function"

    def __init__(self, context: CollectorContext) -> None:
        self._kernel, self._encoder = context.host.kernel, FilterEncoder()
        self._timers: dict[_TimerConfig, FunctionTimer] = {}
        self._errors: dict[_TimerConfig, tuple[str, float]] = {}  # the message and the retry time

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return any(config.functions for config in plan.measurements.values())

    def close(self) -> None:
        while self._timers:
            self._timers.popitem()[1].close()
        self._encoder.close()

    def apply_plan(self, plan: Plan) -> Collection[int]:
        self._encoder.set_cgroups(plan.measurements)
        now = time.monotonic()
        configs = [
            _TimerConfig(handle, f, m.scale or NANOSECONDS, m.pids, m.cpus, m.function_filter)
            for handle, m in plan.measurements.items()
            for f in m.functions
        ]
        for config in self._timers.keys() - configs:
            self._timers.pop(config).close()
        self._errors = {c: e for c, e in self._errors.items() if c in configs and now < e[1]}
        for config in (c for c in configs if c not in self._timers and c not in self._errors):
            try:
                self._timers[config] = FunctionTimer(config, self._kernel, self._encoder)
            except OSError as error:
                self._errors[config] = _explain_error(config.function, error), now + _RETRY_SECONDS
        return ()

    def read(self, required: Collection[int] | None) -> FunctionReading:
        return FunctionReading(
            {(c.handle, c.function.name): timer.read() for c, timer in self._timers.items()},
            {(c.handle, c.function.name): text for c, (text, _) in self._errors.items()},
        )

    def get_demand(self, busy_programs: Collection[int]) -> Demand:
        self._encoder.refresh()
        return Demand()


def _get_pmu_path(function: Function) -> Path:
    return _PMU_DIRECTORY / ("uprobe" if function.path else "kprobe")


def _explain_error(function: Function, error: OSError) -> str:
    if not (pmu := _get_pmu_path(function)).exists():
        return f"this kernel has no {pmu.name}s; use one with CONFIG_{pmu.name.upper()}_EVENTS"
    if error.errno in RESOURCE_ERRNOS:
        return f"{error.strerror}; raise the file descriptor and memory limits"
    if error.errno == errno.ESRCH:
        return "no such process; check -p"
    if function.path:
        return f"the kernel refused a uprobe on this function ({error.strerror}); try its caller"
    return (
        f"the kernel has no such function that can be probed ({error.strerror}); choose one "
        "from /sys/kernel/tracing/available_filter_functions"
    )
